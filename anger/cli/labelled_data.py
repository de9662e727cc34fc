"""What `anger calibrate` and `anger adapt` share: reading labels, and saving the new model."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from anger.cli.interrupts import defer_signals
from anger.cli.options import check_output_path, parse_path
from anger.cli.terminal import print_result, print_status
from anger.errors import AngerError
from anger.pretrained import SHIPPED_MODELS, locate_model

if TYPE_CHECKING:
    from anger.data.utterance import Utterance
    from anger.inference.labelled_turns import WindowedTurn
    from anger.inference.recalibration import Sample
    from anger.models.detector import Detector

_PROBABILITY_COLUMN = "inclusion_probability"


def add_output_options(parser: argparse.ArgumentParser) -> None:
    """Add `--output` and `--overwrite`."""
    parser.add_argument(
        "--output", type=parse_path, required=True, metavar="FILE", help="the new model"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing output")


def parse_fraction(text: str) -> float:
    """Convert an argument to a number strictly between 0 and 1."""
    try:
        if 0 < float(text) < 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a number between 0 and 1; 2% is 0.02")


def check_model_output(arguments: argparse.Namespace, audio_paths: Sequence[str | Path]) -> None:
    """Raise an `AngerError` unless `--output` may be written."""
    inputs = [*arguments.data, locate_model(arguments.model), *audio_paths]
    check_output_path(arguments.output, arguments.overwrite, arguments.model, inputs)
    if str(arguments.output) in SHIPPED_MODELS:
        raise AngerError(
            f"--output {arguments.output} is the name of a shipped model, which --model would "
            f"load instead; use {arguments.output}.safetensors"
        )


def save_output(model: "Detector", arguments: argparse.Namespace) -> None:
    """Write `model` to `--output`."""
    from anger.models.serialization import save_model

    check_model_output(arguments, [])  # another process may have created the file by now
    with defer_signals():
        save_model(model, arguments.output)
    print_result(f"Saved {arguments.output}, with its threshold at {float(model.threshold):+.2f}")


def read_labelled_data(
    model: "Detector", arguments: argparse.Namespace
) -> tuple[list["Utterance"], "Sample"]:
    """Read the manifests except their `test` rows. `--positive` becomes the target of `model`."""
    import numpy as np

    from anger.data.folds import assign_speaker_groups
    from anger.data.labels import describe_labels, get_target_name
    from anger.data.manifest import read_with_durations
    from anger.inference.recalibration import Sample

    if model.class_names:
        raise AngerError(
            f"--model {arguments.model} has {len(model.class_names)} classes, and only a binary "
            "model can be fitted to labels; use `anger train`"
        )
    if arguments.positive:
        model.target_labels = arguments.positive
        model.target_name = get_target_name(arguments.positive)
    # The review page labels a positive turn with the target's name.
    positive = arguments.positive or (
        model.target_labels and [*model.target_labels, model.target_name]
    )
    rows = read_with_durations(arguments.data, positive, require_all=bool(arguments.positive))
    check_model_output(arguments, [utterance.path for utterance, _ in rows])
    utterances = [utterance for utterance, _ in rows if utterance.split != "test"]
    if not utterances:
        raise AngerError(f"the split of all {len(rows):,} rows is `test`, so none can be used")
    if test_count := len(rows) - len(utterances):
        print_status(f"Excluded {test_count:,} rows whose split is `test`.")
    print_status(describe_labels(utterances, model.target_name))
    labels = np.array([u.angry for u in utterances], bool)
    weights = np.array([_parse_sampling_weight(utterance) for utterance in utterances])
    return utterances, Sample(labels, assign_speaker_groups(utterances), weights)


def print_no_speech_count(turns: Sequence[Sequence["WindowedTurn"]]) -> None:
    """Print how many utterances have no `turns`, if any."""
    if count := sum(not utterance_turns for utterance_turns in turns):
        print_status(f"{count:,} utterances have no speech; positives count as misses.")


def print_assumptions(
    model: "Detector", utterances: Sequence["Utterance"], sample: "Sample | None"
) -> None:
    """Print the class balance of `sample`, and whether `model` has been fitted to `utterances`."""
    import numpy as np

    from anger.data.digests import compute_audio_digests
    from anger.experiments.provenance import find_overlap

    if sample:
        prior = np.average(sample.labels, weights=sample.weights)
        print_result(f"The precision assumes that {prior:.0%} of turns are {model.target_name}.")
    for note in find_overlap(model.provenance, utterances, compute_audio_digests(utterances))[1]:
        print_result(note)


def _parse_sampling_weight(utterance: "Utterance") -> float:
    """Return 1 if the manifest has no inclusion probabilities, and 0 for a blank one."""
    from anger.data.rows import clear_missing_value

    if (cell := dict(utterance.attributes).get(_PROBABILITY_COLUMN)) is None:
        return 1
    if not clear_missing_value(cell):
        return 0
    try:
        if 1e-9 <= (probability := float(cell.replace(",", "."))) <= 1:
            return 1 / probability
    except ValueError:
        pass
    raise AngerError(
        f"{utterance.corpus}: {_PROBABILITY_COLUMN} {cell!r} of {utterance.name} is not a number "
        "above 0 and at most 1; leave it blank for a turn that was not drawn at random"
    )
