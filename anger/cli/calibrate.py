"""`anger calibrate`: refit a model's calibration and threshold on a deployment's own calls."""

import argparse
import sys
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING

from anger.cli.interrupts import exit_on_signal
from anger.cli.labelled_data import (
    add_output_options,
    check_model_output,
    parse_fraction,
    print_assumptions,
    print_no_speech_count,
    read_labelled_data,
    save_output,
)
from anger.cli.options import (
    ArgumentParser,
    add_detector_options,
    add_positive_option,
    add_speaker_option,
    find_audio_inputs,
    parse_path,
    print_file_error,
)
from anger.cli.terminal import print_result, print_status
from anger.errors import AngerError

if TYPE_CHECKING:
    from anger.inference.call_detector import CallDetector
    from anger.inference.results import Result


@exit_on_signal()
def main(argv: list[str]) -> None:
    """Run the command with the arguments `argv`."""
    arguments = _build_parser().parse_intermixed_args(argv)
    _check_arguments(arguments)

    from anger.inference.call_detector import load

    detector, error_count = load(arguments.model, arguments.device), 0
    if arguments.false_alarms:
        _calibrate_on_manifests(detector, arguments)
    else:
        error_count = _calibrate_on_recordings(detector, arguments)
    save_output(detector.model, arguments)
    if error_count:
        print_status(f"error: the calibration excludes {error_count:,} unreadable inputs")
        sys.exit(1)


def _calibrate_on_manifests(detector: "CallDetector", arguments: argparse.Namespace) -> None:
    import numpy as np

    from anger.inference.labelled_turns import score_utterances
    from anger.inference.recalibration import (
        check_class_counts,
        compute_utterance_score,
        fit_labelled_scores,
    )
    from anger.models.detector import NO_SPEECH_SCORE

    model, rate = detector.model, arguments.false_alarms
    utterances, sample = read_labelled_data(model, arguments)
    if excluded_count := int((sample.weights == 0).sum()):
        print_status(f"Excluded {excluded_count:,} rows without an inclusion probability.")
        utterances = list(compress(utterances, sample.weights))
        sample = sample.select_rows(sample.weights > 0)
    check_class_counts(sample.labels, rate, model.target_name)
    turns = score_utterances(model, utterances)
    print_no_speech_count(turns)
    scores = np.array([compute_utterance_score(utterance_turns) for utterance_turns in turns])
    has_speech = scores > NO_SPEECH_SCORE
    check_class_counts(sample.labels[has_speech], rate, model.target_name)
    if scores[has_speech & sample.labels].mean() <= scores[has_speech & ~sample.labels].mean():
        raise AngerError(
            f"the {model.target_name} utterances score no higher than the others; check the labels"
        )
    estimates = fit_labelled_scores(model, scores, sample, rate)
    model.provenance["calibrated"] = (
        f"for {100 * rate:g}% false alarms on {len(scores):,} utterances"
    )
    print_result("Expected on similar turns, with 95% intervals:")
    for name, estimate in estimates.items():
        print_result(f"  {name:14}{estimate}")
    print_assumptions(model, utterances, sample)


def _calibrate_on_recordings(detector: "CallDetector", arguments: argparse.Namespace) -> int:
    """Set the threshold from unlabelled calls, and return the number of unreadable inputs."""
    import numpy as np

    from anger.inference.batch import detect_files
    from anger.inference.recalibration import (
        check_baseline,
        fit_site_baseline,
        fit_unlabelled_scores,
    )

    model = detector.model
    if arguments.baseline:
        check_baseline(model)
    names = find_audio_inputs(map(str, arguments.data))
    paths = list({Path(name).resolve(): name for name in names}.values())  # count each file once
    check_model_output(arguments, paths)
    results: list[Result] = []

    def handle_result(result: "Result") -> None:
        print_file_error(result)
        results.append(result)

    detect_files(detector, paths, arguments.channel, handle_result, arguments.speaker)
    if two_sided_count := sum(len(result.speakers or result.channels) > 1 for result in results):
        print_status(
            f"All channels or speakers of {two_sided_count:,} two-sided files were used; "
            "give --channel or --speaker to exclude the agent."
        )
    scores = np.array([turn.score for result in results for turn in result.turns])
    groups = np.repeat(np.arange(len(results)), [len(result.turns) for result in results])
    if arguments.baseline:
        previous, objective = float(model.baseline), "the median"
        estimate = fit_site_baseline(model, scores, groups)
        print_result(f"The median score is {model.baseline:+.2f}; the model's was {previous:+.2f}.")
    else:
        objective = f"flag {100 * arguments.alarm_rate:g}%"
        estimate = fit_unlabelled_scores(model, scores, groups, arguments.alarm_rate)
    model.provenance["calibrated"] = f"to {objective} of {len(scores):,} unlabelled turns"
    print_result(f"Turns flagged in similar calls, with a 95% interval: {estimate}")
    print_result("Recall and precision cannot be estimated without labels.")
    return sum(result.status == "error" for result in results)


def _check_arguments(arguments: argparse.Namespace) -> None:
    if arguments.false_alarms:
        if arguments.channel or arguments.speaker or any(map(Path.is_dir, arguments.data)):
            raise AngerError(
                "directories, --channel and --speaker require --alarm-rate or --baseline; "
                "--false-alarms takes a manifest, which may have a `channel` column"
            )
    elif arguments.positive or any(path.suffix.lower() == ".csv" for path in arguments.data):
        raise AngerError("manifests and --positive require --false-alarms")
    check_model_output(arguments, [])


def _build_parser() -> argparse.ArgumentParser:
    parser = ArgumentParser(
        prog="anger calibrate",
        description="Write a copy of a model with its calibration refitted on your data.",
        epilog="example: anger calibrate labels.csv --false-alarms 0.02 --output mine.safetensors",
    )
    parser.add_argument(
        "data", nargs="+", type=parse_path, metavar="DATA", help="manifests, or audio to search"
    )
    objective = parser.add_mutually_exclusive_group(required=True)
    objective.add_argument(
        "--false-alarms",
        type=parse_fraction,
        metavar="FRACTION",
        help="from labelled manifests: the fraction of negative turns that may be flagged",
    )
    objective.add_argument(
        "--alarm-rate",
        type=parse_fraction,
        metavar="FRACTION",
        help="from unlabelled files and directories: the fraction of all turns to flag",
    )
    objective.add_argument(
        "--baseline",
        action="store_true",
        help="from unlabelled files and directories: move the threshold with their median score",
    )
    add_output_options(parser)
    add_positive_option(parser)
    add_detector_options(parser)
    add_speaker_option(parser)
    return parser
