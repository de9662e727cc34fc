"""`anger detect`: detect angry turns in recorded or live calls."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from anger.cli.interrupts import exit_on_signal
from anger.cli.options import (
    ArgumentParser,
    add_detector_options,
    add_speaker_option,
    check_output_path,
    find_audio_inputs,
    parse_path,
    print_file_error,
)
from anger.cli.report import check_page_path, write_page
from anger.cli.startup import pause_garbage_collection
from anger.cli.terminal import print_status
from anger.data.digests import compute_code_digest, compute_digest
from anger.errors import AngerError
from anger.inference.result_file import (
    Record,
    Source,
    build_record,
    identify_source,
    open_result_file,
    read_records,
    resolve_names,
)
from anger.pretrained import locate_model

if TYPE_CHECKING:
    from anger.inference.call_detector import CallDetector
    from anger.inference.results import Result

_STDIN = "-"


@exit_on_signal()
def main(argv: list[str]) -> None:
    """Run the command with the arguments `argv`."""
    arguments = _build_parser().parse_intermixed_args(argv)
    _check_arguments(arguments)
    try:
        (_detect_stdin if _STDIN in arguments.audio else _detect_recordings)(arguments)
    except BrokenPipeError:  # the reader, such as `head`, closed the pipe
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def _load_detector(arguments: argparse.Namespace) -> "CallDetector":
    with pause_garbage_collection():
        from anger.inference.call_detector import load

    return load(arguments.model, arguments.device)


def _detect_recordings(arguments: argparse.Namespace) -> None:
    names = find_audio_inputs(arguments.audio)
    _check_output_paths(arguments, names)
    records: list[Record] = []
    if arguments.output:
        error_count = _update_result_file(arguments, names)
        records = read_records(arguments.output) if arguments.report else []
    else:
        detector = _load_detector(arguments)
        paths = resolve_names(names) if arguments.report else {}
        sources = {name: identify_source(path) for path, name in paths.items()}
        error_count = _score_files(detector, arguments, names, sources, "", records.append)
    if arguments.report:
        base_directory = arguments.output.parent if arguments.output else Path()
        write_page(records, arguments.report, arguments.overwrite, base_directory)
    if error_count:
        sys.exit(1)


def _update_result_file(arguments: argparse.Namespace, names: list[str]) -> int:
    """Score the files that have no current line in `--output`, and return the error count."""
    model = identify_source(str(locate_model(arguments.model)))
    if model.digest is None:
        _load_detector(arguments)  # raises the error that describes the model file
    options = arguments.channel, arguments.speaker
    settings = compute_digest(model.digest, options, compute_code_digest())
    names_by_path, error_count = resolve_names(names), 0
    with open_result_file(arguments.output) as result_file:
        pending = result_file.select_pending(names_by_path, arguments.audio, settings)
        # Load first, so that an unusable model or device leaves the file as it is.
        detector = _load_detector(arguments) if pending else None
        result_file.remove_stale_lines()
        if detector:
            error_count = _score_files(
                detector, arguments, list(pending), pending, settings, result_file.append_record
            )
    print_status(
        f"{arguments.output}: {len(pending) - error_count:,} scored, "
        f"{len(names_by_path) - len(pending):,} unchanged, {error_count:,} failed"
    )
    return error_count


def _score_files(
    detector: "CallDetector",
    arguments: argparse.Namespace,
    names: list[str],
    sources: dict[str, Source],
    settings: str,
    on_record: Callable[[Record], None],
) -> int:
    """Print each result, pass those of `sources` to `on_record`, and return the error count."""
    from anger.cli.output_writers import create_writer
    from anger.inference.batch import detect_files

    target, has_labels = detector.model.target_name, bool(detector.model.class_names)
    writer = create_writer(arguments.format, names, target, arguments.turns, has_labels)
    model_name, remaining, error_count = Path(arguments.model).name, dict(sources), 0

    def handle_result(result: "Result") -> None:
        nonlocal error_count
        if source := remaining.pop(result.path or "", None):
            fields = result.to_dict()
            on_record(build_record(fields, model_name, detector.threshold, settings, source))
        writer.write_result(result)
        print_file_error(result)
        error_count += result.status == "error"

    detect_files(detector, names, arguments.channel, handle_result, arguments.speaker)
    return error_count


def _detect_stdin(arguments: argparse.Namespace) -> None:
    from anger.audio.samples import read_raw_samples
    from anger.cli.output_writers import write_stream

    detector = _load_detector(arguments)
    stream = detector.stream(8000 if arguments.sample_rate is None else arguments.sample_rate)
    packets = read_raw_samples(sys.stdin.buffer, arguments.encoding)  # type: ignore[arg-type]
    write_stream(stream, packets, arguments.format, _STDIN)


def _check_arguments(arguments: argparse.Namespace) -> None:
    if _STDIN in arguments.audio:
        has_file_options = arguments.report or arguments.output or arguments.speaker
        if len(arguments.audio) > 1 or has_file_options or arguments.channel not in (None, 1):
            raise AngerError(
                "standard input is one channel, and takes no files, --speaker, --output or --report"
            )
        if arguments.encoding is None:
            raise AngerError("raw samples on standard input require --encoding")
    elif arguments.encoding or arguments.sample_rate is not None:
        raise AngerError(
            "--encoding and --sample-rate apply only to standard input; "
            "for a raw file, use `anger detect - --encoding ... < FILE`"
        )
    if arguments.output and arguments.output.suffix.lower() not in (".jsonl", ".ndjson"):
        raise AngerError(
            f"--output must be a JSON Lines file name, such as results.jsonl, not "
            f"{arguments.output}; for other formats, use --format or --report"
        )
    _check_output_paths(arguments, arguments.audio)


def _check_output_paths(arguments: argparse.Namespace, audio_paths: list[str]) -> None:
    if arguments.report:
        inputs = [*audio_paths, arguments.output] if arguments.output else audio_paths
        check_page_path("--report", arguments.report, arguments.overwrite, arguments.model, inputs)
    if arguments.output:  # `ResultFile` refuses any file that it did not write
        check_output_path(arguments.output, True, arguments.model, audio_paths)


def _build_parser() -> argparse.ArgumentParser:
    parser = ArgumentParser(
        prog="anger detect",
        description="Detect the angry turns in calls, and score each channel. "
        "The exit status is 1 if any file or directory could not be read.",
        epilog="example: anger detect calls/ --channel 1 --output results.jsonl",
    )
    parser.add_argument(
        "audio", nargs="+", metavar="AUDIO", help="files and directories, or - for a live call"
    )
    add_detector_options(parser)
    add_speaker_option(parser)
    parser.add_argument("--format", choices=["table", "jsonl", "csv"], default="table")
    parser.add_argument("--turns", action="store_true", help="one row per turn (table and csv)")
    parser.add_argument(
        "--output",
        type=parse_path,
        metavar="RESULTS.jsonl",
        help="keep the results in this file, and score only the files that are new to it",
    )
    parser.add_argument(
        "--report", type=parse_path, metavar="PAGE.html", help="write the review page"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace an existing page")
    live = parser.add_argument_group("raw mono samples on standard input")
    live.add_argument("--encoding", choices=["ulaw", "alaw", "s16le"], help="s16le is 16-bit PCM")
    live.add_argument("--sample-rate", type=int, metavar="HZ", help="default: 8000")
    return parser
