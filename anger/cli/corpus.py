"""`anger corpus`: check manifests and print their statistics."""

import argparse
from pathlib import Path

from anger.cli.options import add_positive_option, check_output_path
from anger.cli.terminal import print_result
from anger.errors import AngerError
from anger.files import write_bytes

_DEFAULT_FIGURE = Path("dialog-lengths.png")


def main(argv: list[str]) -> None:
    """Run the command with the arguments `argv`."""
    arguments = _build_parser().parse_intermixed_args(argv)

    from anger.data.labels import describe_labels, get_target_name
    from anger.data.manifest import read_with_durations
    from anger.reporting import corpus_report
    from anger.reporting.plots import plot_dialog_lengths
    from anger.reporting.tables import format_text_table

    corpus = read_with_durations(arguments.manifest, arguments.positive)
    utterances = [utterance for utterance, _ in corpus]
    target = get_target_name(arguments.positive)
    tables = [corpus_report.build_size_table(corpus, "emotion", "label", target)]
    if dialogs := corpus_report.encode_dialogs(utterances):
        tables += corpus_report.build_dialog_tables(utterances, dialogs)
    elif any(utterance.speaker for utterance in utterances):
        tables.append(corpus_report.build_size_table(corpus, "speaker", "speaker", target))
    print_result(
        "\n\n".join([describe_labels(utterances, target), *map(format_text_table, tables)])
    )

    if dialogs:
        path = arguments.figure or _DEFAULT_FIGURE
        manifests = (manifest.expanduser() for manifest in arguments.manifest)
        inputs = {*manifests, *(utterance.path for utterance in utterances)}
        check_output_path(path, arguments.overwrite, model="", inputs=inputs)
        write_bytes(path, plot_dialog_lengths(corpus_report.compute_length_distributions(dialogs)))
        print_result(f"\nDialog lengths are plotted in {path}")
    elif arguments.figure:
        raise AngerError(f"--figure {arguments.figure} needs rows with a `dialog` and a `turn`")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="anger corpus",
        description="Check manifests, and count their utterances and hours. With `dialog` and "
        "`turn` columns, also print dialog statistics and plot the dialog lengths.",
    )
    parser.add_argument(
        "manifest", nargs="+", type=Path, metavar="MANIFEST", help="one CSV file or several"
    )
    add_positive_option(parser)
    parser.add_argument(
        "--figure",
        type=Path,
        metavar="FILE.png",
        help=f"the plot of the dialog lengths (default: {_DEFAULT_FIGURE})",
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the figure if it exists")
    return parser
