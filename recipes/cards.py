"""Compute the tables of docs/models.md. Only the `left-out` part may choose a setting."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from anger.data.audio import read_utterance
from anger.data.manifest import read_with_durations
from anger.data.utterance import Utterance
from anger.evaluation.eer import compute_eer
from anger.inference.recalibration import fit_site_baseline
from anger.models.detector import NO_SPEECH_SCORE
from anger.models.serialization import SHIPPED_MODELS, load_model
from anger.reporting.tables import Table, format_markdown_table, format_percent
from anger.simulation.channel import Condition
from recipes import corpora
from recipes.study import format_path_override, read_csv, run_anger

_LEFT_OUT_CORPORA = ("emodb", "cremad", "banglaser", "resd")
_PREVALENCE = 0.02
_METRIC_NAMES = ["EER %", "false alarms %", "recall %", "precision % at 2% prevalence"]
_TELEPHONE = Condition("telephone", "gsm")
_SHORT_SECONDS = 2.5


class Verdict(NamedTuple):
    """The score and decision for one utterance, and the subsets that it belongs to."""

    score: float
    is_flagged: bool
    is_angry: bool
    subsets: dict[str, str]


@dataclass
class Card:
    """The measurements of `model`, with `python` as the interpreter of `anger detect`."""

    model: str
    data: Path
    directory: Path
    python: str

    def detect_left_out_corpora(self) -> Iterator[Table]:
        """Retrain the shipped config without each corpus in turn, and test on that corpus."""
        models, verdicts = {}, {}
        for name in _LEFT_OUT_CORPORA:
            manifests = self.directory / f"manifests-without-{name}"
            shutil.copytree(self.directory / "manifests", manifests, dirs_exist_ok=True)
            # Training skips test rows. Deleting them would change the feature cache's shards.
            manifest = manifests / name / "train.csv"
            corpora.write_rows(manifest, [row | {"split": "test"} for row in read_csv(manifest)])
            models[name] = model = str(self.directory / f"{self.model}-without-{name}")
            overrides = corpora.build_shipped_overrides(self.model, manifests)
            run_anger(
                "train", *overrides, "overwrite=true", format_path_override("output_dir", model)
            )
            verdicts[name] = replace(self, model=model)._detect_utterances(manifest, _TELEPHONE)
        yield _build_table("Each corpus left out", verdicts)
        yield _build_baseline_table(verdicts, models)

    def detect_unseen_corpora(self) -> Iterator[Table]:
        """Test the shipped weights on RAVDESS and nEMO."""
        verdicts = {
            name: self._detect_utterances(self.data / name / "manifest.csv", _TELEPHONE)
            for name in ("ravdess", "nemo")
        }
        yield _build_table("Test-only corpora", verdicts)
        yield _build_baseline_table(verdicts, dict.fromkeys(verdicts, self.model))
        yield from (_build_emotion_table(name, verdicts[name]) for name in verdicts)

    def detect_test_actors(self) -> Iterator[Table]:
        """Test the shipped weights on the held-out CREMA-D actors."""
        manifest = self.directory / "manifests" / "cremad" / "test.csv"
        factory, babble = (str(self.data / "noisex" / f"{n}.wav") for n in ("factory1", "babble"))
        conditions = [
            _TELEPHONE,
            Condition("wideband", None),
            Condition("MP3 at 8 kbit/s", "mp3_8kbps"),
            Condition("factory noise, 10 dB", "gsm", factory, 10),
            Condition("babble, 0 dB", "gsm", babble, 0),
        ]
        verdicts = {x.name: self._detect_utterances(manifest, x) for x in conditions}
        telephone = verdicts[_TELEPHONE.name]
        verdicts |= _group_verdicts(telephone, "sex") | _group_verdicts(telephone, "duration")
        yield _build_table("Held-out CREMA-D actors", verdicts)
        yield _build_emotion_table("cremad", telephone)

    def detect_polite_callers(self) -> Iterator[Table]:
        """Count the flagged callers and turns of Harper Valley Bank's test calls."""
        rows = read_csv(self.directory / "manifests" / "harper" / "test.csv")
        results = self._run_detect(*dict.fromkeys(row["path"] for row in rows), "--channel=1")
        flags = {
            "callers": [result["angry"] for result in results],
            "turns": [turn["angry"] for result in results for turn in result["turns"]],
        }
        cells = [[name, str(sum(values)), str(len(values))] for name, values in flags.items()]
        yield Table("Polite calls", ["", "flagged", "of"], cells)

    def cross_validate_preset(self) -> Iterator[Table]:
        """Cross-validate `experiment=MODEL` on EmoDB. The shipped weights are not used."""
        common = [f"experiment={self.model}", "data=emodb", "overwrite=true"]
        common += [format_path_override("data.root", self.data / "emodb")]
        noise = format_path_override("channel.noise_dir", self.data / "noisex")
        eers: dict[str, float] = {}
        for name, channel in {"clean": [], "grid": ["channel=noise_grid", noise]}.items():
            output = self.directory / f"{self.model}-{name}"
            run_anger("evaluate", *common, *channel, format_path_override("output_dir", output))
            metrics = json.loads((output / "metrics.json").read_bytes())
            eers |= {key: values["eer"] for key, values in metrics["conditions"].items()}
        eers["mean of the grid"] = metrics["mean_eer"]
        yield Table("EER (%) on EmoDB", list(eers), [list(map(format_percent, eers.values()))])

    def _detect_utterances(self, manifest: Path, condition: Condition) -> list[Verdict]:
        """Write each utterance through `condition` to a file, and run `anger detect` on them."""
        rows, rng = read_with_durations(manifest), np.random.default_rng(0)
        with tempfile.TemporaryDirectory() as directory:
            for index, (utterance, _) in enumerate(rows):
                audio = condition.apply(*read_utterance(utterance), rng)
                soundfile.write(Path(directory, f"{index:07}.wav"), *audio, subtype="FLOAT")
            results = self._run_detect(directory)
        return [_create_verdict(result, *row) for result, row in zip(results, rows, strict=True)]

    def _run_detect(self, *arguments: str) -> list[dict]:
        # -P: the working directory may hold another version of the package.
        command = [self.python, "-P", "-m", "anger", "detect", f"--model={self.model}"]
        output = subprocess.check_output([*command, "--format=jsonl", *arguments])
        return [json.loads(line) for line in output.splitlines()]


def _create_verdict(result: dict, utterance: Utterance, seconds: float) -> Verdict:
    score = NO_SPEECH_SCORE if result["score"] is None else result["score"]
    duration = f"{'under' if seconds < _SHORT_SECONDS else 'over'} {_SHORT_SECONDS} s"
    subsets = dict(utterance.attributes, emotion=utterance.emotion, duration=duration)
    return Verdict(score, result["angry"], utterance.angry, subsets)


def _group_verdicts(verdicts: Sequence[Verdict], key: str) -> dict[str, list[Verdict]]:
    groups = defaultdict(list)
    for verdict in verdicts:
        groups[verdict.subsets[key]].append(verdict)
    return dict(sorted(groups.items()))


def _build_table(title: str, verdicts_by_name: dict[str, list[Verdict]]) -> Table:
    rows = []
    for name, verdicts in verdicts_by_name.items():
        scores, flagged, labels, _ = map(np.array, zip(*verdicts, strict=True))
        false_alarm_rate, recall = flagged[~labels].mean(), flagged[labels].mean()
        alarm_rate = _PREVALENCE * recall + (1 - _PREVALENCE) * false_alarm_rate
        precision = _PREVALENCE * recall / max(alarm_rate, 1e-9)
        metrics = compute_eer(scores, labels), false_alarm_rate, recall, precision
        rows.append([name, *map(format_percent, metrics)])
    return Table(title, ["", *_METRIC_NAMES], rows)


def _build_baseline_table(verdicts: dict[str, list[Verdict]], models: dict[str, str]) -> Table:
    """Apply `anger calibrate --baseline` to each corpus, as a site with `_PREVALENCE` of anger."""
    rows = []
    for name, model_name in models.items():
        scores, _, labels, _ = map(np.array, zip(*verdicts[name], strict=True))
        model, angry_count = load_model(model_name), round(_PREVALENCE * (~labels).sum())
        angry = np.random.default_rng(0).choice(scores[labels], angry_count, replace=False)
        site = np.concatenate([scores[~labels], angry])
        site = site[site > NO_SPEECH_SCORE]
        fit_site_baseline(model, site, np.arange(len(site)))
        flagged = scores > float(model.threshold)
        rows.append([name, *(format_percent(flagged[mask].mean()) for mask in (~labels, labels))])
    return Table("With the site's baseline", ["", *_METRIC_NAMES[1:3]], rows)


def _build_emotion_table(corpus: str, verdicts: Sequence[Verdict]) -> Table:
    groups = _group_verdicts([verdict for verdict in verdicts if not verdict.is_angry], "emotion")
    rates = (float(np.mean([v.is_flagged for v in group])) for group in groups.values())
    return Table(f"False alarms (%), {corpus}", list(groups), [list(map(format_percent, rates))])


def main() -> None:
    parts: dict[str, Callable[[Card], Iterator[Table]]] = {
        "left-out": Card.detect_left_out_corpora,
        "unseen": Card.detect_unseen_corpora,
        "actors": Card.detect_test_actors,
        "callers": Card.detect_polite_callers,
        "emodb": Card.cross_validate_preset,
    }
    parser = argparse.ArgumentParser(prog="python -m recipes.cards", description=__doc__)
    parser.add_argument("model", choices=SHIPPED_MODELS)
    parser.add_argument("data", type=Path, help=corpora.DATA_HELP)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--output", type=Path, default=Path("outputs/shipped"))
    parser.add_argument("--python", default=sys.executable, help="that of another release")
    arguments = parser.parse_args()
    corpora.write_manifests(arguments.data, arguments.output / "manifests")
    card = Card(arguments.model, arguments.data, arguments.output, arguments.python)
    for part in arguments.parts:
        for table in parts[part](card):
            print(format_markdown_table(table), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
