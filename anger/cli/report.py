"""`anger report`: build the review page from the results of `anger detect --output`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from anger.cli.interrupts import defer_signals, exit_on_signal
from anger.cli.options import ArgumentParser, check_output_path, parse_path
from anger.cli.terminal import print_status
from anger.errors import AngerError
from anger.files import write_text
from anger.inference.result_file import Record, read_records


@exit_on_signal()
def main(argv: list[str]) -> None:
    """Run the command with the arguments `argv`."""
    parser = ArgumentParser(
        prog="anger report",
        description="Build a page in which to play the calls and to label their turns.",
        epilog="example: anger report results.jsonl --output calls.html",
    )
    parser.add_argument(
        "results", type=parse_path, metavar="RESULTS", help="the file of `anger detect --output`"
    )
    parser.add_argument(
        "--output", type=parse_path, required=True, metavar="PAGE.html", help="the page"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing page")
    arguments = parser.parse_args(argv)
    page, results = arguments.output, arguments.results
    check_page_path("--output", page, arguments.overwrite, "", [results])
    records = read_records(results)
    check_output_path(page, arguments.overwrite, "", [r["source"]["path"] for r in records])
    write_page(records, page, arguments.overwrite, results.parent)


def check_page_path(
    option: str, page: Path, overwrite: bool, model: str, inputs: Iterable[str | Path]
) -> None:
    """Raise an `AngerError` unless `page`, the value of `option`, may be written as HTML."""
    if page.suffix.lower() not in (".html", ".htm"):
        raise AngerError(f"{option} must be an HTML file name, such as calls.html, not {page}")
    check_output_path(page, overwrite, model, inputs)


def write_page(
    records: Sequence[Record], page: Path, overwrite: bool, base_directory: Path
) -> None:
    """Write the page and its audio directory; see `build_calls_report`."""
    from anger.reporting.call_audio import AudioDirectory
    from anger.reporting.calls_report import build_calls_report

    audio_directory = AudioDirectory(page)
    html, linked_keys = build_calls_report(records, audio_directory, base_directory)
    check_output_path(page, overwrite, "", [])  # another process may have created the file by now
    with defer_signals():
        write_text(page, html)
        audio_directory.remove_unused(linked_keys)
        print_status(f"Saved {page}")
        if linked_keys:
            print_status(
                f"The audio of {len(linked_keys):,} calls is in {audio_directory.path}; "
                "copy it with the page."
            )
