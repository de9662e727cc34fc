"""`anger adapt`: move a model's weights towards labelled turns, and set its threshold."""

import argparse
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
from anger.cli.options import ArgumentParser, add_model_options, add_positive_option, parse_path
from anger.cli.terminal import print_result
from anger.errors import AngerError

if TYPE_CHECKING:
    from anger.experiments.site_adaptation import Comparison


@exit_on_signal()
def main(argv: list[str]) -> None:
    """Run the command with the arguments `argv`."""
    arguments = _build_parser().parse_intermixed_args(argv)
    check_model_output(arguments, [])

    from anger.data.digests import compute_audio_digests
    from anger.experiments.provenance import add_training_digests
    from anger.experiments.site_adaptation import adapt_model, check_label_counts
    from anger.inference.call_detector import load
    from anger.inference.labelled_turns import score_utterances
    from anger.inference.weight_update import list_adaptable_backends

    model, rate = load(arguments.model, arguments.device).model, arguments.false_alarms
    backends = list_adaptable_backends(model)
    if not backends and not model.class_names:  # `read_labelled_data` refuses multi-class models
        raise AngerError(
            f"--model {arguments.model} has no linear back end, such as logistic or lda, to "
            "adapt; use `anger calibrate` for its threshold, or `anger train`"
        )
    utterances, sample = read_labelled_data(model, arguments)
    check_label_counts(sample.labels, model.target_name)
    turns = score_utterances(model, utterances, backends)
    print_no_speech_count(turns)
    comparison = adapt_model(model, turns, sample, rate)
    _print_comparison(comparison, len(utterances), model.target_name)
    if comparison.is_grouped and not all(utterance.speaker for utterance in utterances):
        print_result(
            "Calls count as different people. If many share a caller, add a `speaker` column, "
            "or the figures and the threshold are optimistic."
        )
    print_assumptions(model, utterances, None if comparison.unsampled_labels else comparison.sample)

    history = [model.provenance.pop("adapted")] if "adapted" in model.provenance else []
    history.append(
        f"from {Path(arguments.model).name} on {len(utterances):,} utterances "
        f"({sample.labels.sum():,} {model.target_name}), with a cross-validated EER of "
        f"{comparison.estimates['adapted']['EER']}"
    )
    digests = compute_audio_digests(utterances)
    model.provenance = add_training_digests(model.provenance, utterances, digests) | {
        "adapted": "; then ".join(map(str, history)),
        "calibrated": f"for {100 * rate:g}% false alarms on {len(comparison.sample.labels):,} "
        "utterances",
    }
    save_output(model, arguments)


def _print_comparison(comparison: "Comparison", utterance_count: int, target: str) -> None:
    from anger.reporting.tables import Table, format_text_table

    columns, sample = comparison.estimates, comparison.sample
    names = ["EER", "false alarms", "recall"] + ["precision"] * (not comparison.unsampled_labels)
    rows = [[name, *(str(rates.get(name, "-")) for rates in columns.values())] for name in names]
    unit = "speaker or call" if comparison.is_grouped else "utterance"
    title = f"Cross-validated by {unit} on {len(sample.labels):,} utterances, with 95% intervals:"
    print_result(format_text_table(Table(title, ["", *columns], rows)))

    change, low, high = comparison.eer_change
    amount = (
        f"the EER changes by {100 * change:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"
    )
    if high < 0:
        print_result(f"The adapted model is better: {amount}.")
    elif change < 0:
        print_result(f"The adapted model may be no better: {amount}. More labels would decide.")
    else:
        print_result(
            f"The adapted model is no better: {amount}. Label more turns, or set only the "
            "threshold with `anger calibrate`."
        )

    if not comparison.is_grouped:
        print_result("The speakers or calls are too few to hold out: the figures are optimistic.")
    if sample.weights.min() < sample.weights.max():
        print_result("The figures and the threshold are weighted by the inclusion probabilities.")
    elif not comparison.unsampled_labels:
        print_result("The figures assume that the utterances were not chosen for their scores.")
    if unused_count := utterance_count - len(sample.labels):
        print_result(f"{unused_count:,} freely chosen turns were used for the weights only.")
    for label in comparison.unsampled_labels:
        name, rate = (target, "recall") if label else (f"not {target}", "false alarm rate")
        print_result(
            f"Too few turns that are {name} were drawn at random, so the EER and the {rate} "
            "describe only the marked turns, not your calls. Label the page's suggested turns."
        )


def _build_parser() -> argparse.ArgumentParser:
    parser = ArgumentParser(
        prog="anger adapt",
        description="Write a copy of a model whose weights and threshold are adapted to your "
        "labelled turns, and print its cross-validated error rates.",
        epilog="example: anger adapt labelled.csv --model accurate --output mine.safetensors",
    )
    parser.add_argument(
        "data",
        nargs="+",
        type=parse_path,
        metavar="MANIFEST",
        help="the review page's export, or any labelled manifest",
    )
    parser.add_argument(
        "--false-alarms",
        type=parse_fraction,
        default=0.05,
        metavar="FRACTION",
        help="the fraction of negative turns that may be flagged (default: 0.05)",
    )
    add_output_options(parser)
    add_positive_option(parser)
    add_model_options(parser)
    return parser
