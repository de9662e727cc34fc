"""Time `neiberg2008_gmm` on perturbed CREMA-D audio, at the size of that paper's corpus."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from anger.audio.resample import resample
from anger.data.audio import read_utterance
from anger.data.corpora import read_cremad
from anger.files import write_text
from anger.parallel import parallel_map
from anger.text import format_csv
from benchmarks.commands import build_result, measure_releases
from benchmarks.timing import BenchmarkResult
from recipes.study import format_path_override

UTTERANCE_COUNT, DIALOG_COUNT, ANGRY_FRACTION = 61_078, 20_807, 0.022


def write_corpus(cremad: Path, directory: Path) -> list[list[object]]:
    """Write 8 kHz µ-law files of about 2 s with random speed, gain and noise.

    Returns:
        One manifest row (path, label, dialog) per file.
    """
    originals = read_cremad(str(cremad))[::3]
    clips = parallel_map(lambda u: resample(*read_utterance(u), 8000), originals)
    pools = [np.flatnonzero([u.angry == angry for u in originals]) for angry in (False, True)]
    rng, rows = np.random.default_rng(0), []
    for index in range(UTTERANCE_COUNT):
        angry = rng.random() < ANGRY_FRACTION
        perturbed = resample(clips[rng.choice(pools[angry])], int(rng.integers(18, 23)), 20)
        samples = np.resize(perturbed[2000:], rng.integers(12_000, 20_000)) * rng.uniform(0.3, 1)
        samples += rng.normal(0, 1e-3, len(samples))
        soundfile.write(directory / f"{index}.wav", samples.clip(-1, 1), 8000, "ULAW")
        dialog = index * DIALOG_COUNT // UTTERANCE_COUNT
        rows.append([f"{index}.wav", "negative" if angry else "neutral", dialog])
    return rows


def benchmark_scale(cremad: Path, baseline: Path | None) -> Iterator[BenchmarkResult]:
    """Measure time and peak memory on a tenth of the corpus, then on all of it."""
    with tempfile.TemporaryDirectory() as directory:
        rows, manifest = write_corpus(cremad, Path(directory)), Path(directory, "manifest.csv")
        arguments = ["evaluate", "experiment=neiberg2008_gmm", "folds=holdout", "output_dir=out"]
        arguments += ["data=manifest", format_path_override("data.path", manifest)]
        for size in (UTTERANCE_COUNT // 10, UTTERANCE_COUNT):
            write_text(manifest, format_csv([["path", "label", "dialog"], *rows[:size]]))
            runs = measure_releases(arguments, baseline, rounds=1)
            yield build_result(f"neiberg2008_gmm, {size:,} utterances", runs)
