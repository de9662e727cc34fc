"""Fit the weights that decide between one speaker and two, on speakers that the encoder lacks."""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from anger.inference.call_detector import load
from anger.inference.diarisation import embed_cells
from anger.inference.recording import MIN_DIALOG_SECONDS, find_turn_windows
from anger.inference.speaker_clustering import Cells, partition_cells
from anger.models.detector import Detector
from anger.simulation.band import TELEPHONE_SAMPLE_RATE, apply_telephone_band
from anger.simulation.calls import assemble_call
from anger.simulation.codecs import apply_codec
from recipes.speaker_data import read_clips, read_harper_calls, read_split

ACTED_CORPORA = ("cremad", "emodb")
_CALLS_PER_KIND = 60  # for each corpus
# Sample weights that set the trade-off between splitting and merging. Other kinds have 1.
_KIND_WEIGHTS = {"an outburst": 8, "harper, mixed": 8, "harper, one side": 3}

type Speech = list[Cells]
type Actor = dict[str, list[Speech]]  # utterances by emotion
type Example = tuple[str, int, Speech]  # the kind of call, its speaker count, and its windows


def embed_channel(model: Detector, samples: np.ndarray) -> Speech:
    """Embed the windows that `model` finds in (samples,) at 8 kHz."""
    blocks = [(samples[None].astype(np.float32), TELEPHONE_SAMPLE_RATE)]
    turns = find_turn_windows(model, blocks, None, 1)
    clips = [window.samples for turn in turns for window in turn if window.samples is not None]
    return [embed_cells(clip, model.sample_rate) for clip in clips]


def embed_actors(model: Detector, data: Path, corpus: str, rng: np.random.Generator) -> list[Actor]:
    """Embed the neutral and angry utterances of a corpus's `dev` speakers, through GSM."""
    rows = [
        row for row in read_split(data, corpus, "dev") if row["emotion"] in ("neutral", "anger")
    ]
    actors: dict[str, Actor] = defaultdict(dict)
    for clip in read_clips(data, corpus, rows):
        samples = apply_telephone_band(clip.samples, TELEPHONE_SAMPLE_RATE)
        speech = embed_channel(model, apply_codec(assemble_call([(1, samples)], rng)[0][0], "gsm"))
        actors[clip.speaker].setdefault(clip.emotion, []).append(speech)
    return [actor for actor in actors.values() if len(actor) == 2]


def sample_examples(actors: list[Actor], rng: np.random.Generator) -> Iterator[Example]:
    """Yield calls of one and of two `actors`."""

    def sample_turns(actor: Actor, emotion: str, count: int) -> list[Speech]:
        return [actor[emotion][i] for i in np.resize(rng.permutation(len(actor[emotion])), count)]

    def sample_outbursts(actor: Actor, count: int, outburst_count: int) -> list[Speech]:
        turns = sample_turns(actor, "neutral", count)
        for index in sorted(rng.integers(1, count + 1, outburst_count), reverse=True):
            turns[index:index] = sample_turns(actor, "anger", int(rng.integers(2, 6)))
        return turns

    def alternate_turns(first: list[Speech], second: list[Speech], size: int = 1) -> list[Speech]:
        pairs = zip(batched(first, size), batched(second, size), strict=False)
        return [turn for pair in pairs for run in pair for turn in run]

    for _ in range(_CALLS_PER_KIND):
        first, second = (actors[index] for index in rng.permutation(len(actors))[:2])
        count, side_count = int(rng.integers(4, 12)), int(rng.integers(3, 9))
        calm_side = sample_turns(second, "neutral", side_count)
        long_side, run_size = sample_turns(second, "neutral", 12), int(rng.integers(2, 4))
        one_speaker = {
            "one emotion": sample_turns(first, str(rng.choice(["neutral", "anger"])), count),
            "an outburst": sample_outbursts(first, count, 1),
            "long, with outbursts": sample_outbursts(first, 20, int(rng.integers(1, 4))),
        }
        two_speakers = {
            "both calm": alternate_turns(calm_side, sample_turns(first, "neutral", side_count)),
            "one angry": alternate_turns(calm_side, sample_turns(first, "anger", side_count)),
            "one outburst": alternate_turns(calm_side, sample_outbursts(first, 3, 1)),
            "long turns": alternate_turns(long_side, sample_turns(first, "anger", 12), run_size),
        }
        for kind, turns in (one_speaker | two_speakers).items():
            yield kind, 1 + (kind in two_speakers), [cells for turn in turns for cells in turn]


def embed_harper_examples(model: Detector, data: Path) -> Iterator[Example]:
    """Yield each `dev` call mixed to mono, and each of its sides."""
    for channels, _ in read_harper_calls(data, "dev"):
        yield "harper, mixed", 2, embed_channel(model, channels.mean(axis=0))
        for samples in channels:
            yield "harper, one side", 1, embed_channel(model, samples)


def fit_weights(examples: list[Example]) -> np.ndarray:
    """Return `EVIDENCE_WEIGHTS`, and print the fraction of each kind of call that they split."""
    rows = [
        (kind, speaker_count == 2, partition.evidence)
        for kind, speaker_count, speech in examples
        if sum(cells.seconds for cells in speech) >= MIN_DIALOG_SECONDS
        and (partition := partition_cells(speech))
    ]
    kinds, targets, inputs = map(np.array, zip(*rows, strict=True))
    regression = LogisticRegression(alpha=1e-6, fit_intercept=False, solver="newton-cholesky")
    regression.fit(inputs, targets, [_KIND_WEIGHTS.get(kind, 1) for kind in kinds])
    for kind in dict.fromkeys(kinds):
        print(f"{kind}: {regression.predict(inputs[kinds == kind]).mean():.0%} split")
    return regression.coef_[0].round(2)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m recipes.speaker_decision", description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA", help="has NAME/manifest.csv per corpus")
    data, model = parser.parse_args().data, load("compact", "cpu").model
    examples = list(embed_harper_examples(model, data))
    for corpus in ACTED_CORPORA:
        actors = embed_actors(model, data, corpus, np.random.default_rng(0))
        examples += sample_examples(actors, np.random.default_rng(1))
    print(f"EVIDENCE_WEIGHTS = np.array({fit_weights(examples).tolist()})")


if __name__ == "__main__":
    main()
