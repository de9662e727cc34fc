"""Command-line options, and handling of input and output paths, shared by several commands."""

import argparse
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from anger.audio.discovery import AUDIO_SUFFIXES, list_audio_files
from anger.cli.terminal import print_status
from anger.errors import AngerError
from anger.pretrained import PRETRAINED_DIRECTORY
from anger.text import escape_control_characters

if TYPE_CHECKING:
    from anger.inference.results import Result

_MAX_LISTED_SUFFIXES = 8


class ArgumentParser(argparse.ArgumentParser):
    """A parser that escapes control characters in its errors, which may quote file names."""

    def error(self, message: str) -> NoReturn:
        super().error(escape_control_characters(message))


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add `--model`, `--device` and `--plugin`."""
    parser.add_argument(
        "--model",
        default="accurate",
        help="accurate (default; downloads its encoder once), compact, or a model file",
    )
    parser.add_argument("--device", help="cpu or cuda (default: cuda if it is available)")
    add_plugin_option(parser)


def add_detector_options(parser: argparse.ArgumentParser) -> None:
    """Add the options of `add_model_options`, and `--channel`."""
    add_model_options(parser)
    parser.add_argument(
        "--channel",
        type=_parse_channel,
        metavar="N",
        help="the caller's channel, from 1 (default: all)",
    )


def add_speaker_option(parser: argparse.ArgumentParser) -> None:
    """Add `--speaker`."""
    parser.add_argument(
        "--speaker",
        type=int,
        choices=[1, 2],
        help="the caller where one channel holds two people, in order of first speech "
        "(default: both)",
    )


def add_plugin_option(parser: argparse.ArgumentParser) -> None:
    """Add the repeatable `--plugin`, which imports its module while the arguments are parsed."""
    parser.add_argument(
        "--plugin",
        action="append",
        type=_import_plugin,
        metavar="MODULE",
        help="a module or .py file that registers the model's front end or back end; "
        "may be repeated",
    )


def add_positive_option(parser: argparse.ArgumentParser) -> None:
    """Add the repeatable `--positive`."""
    parser.add_argument(
        "--positive",
        action="append",
        metavar="LABEL",
        help="a label of the target class, instead of the default labels; may be repeated",
    )


def parse_path(text: str) -> Path:
    """Convert an argument to a path. Shells do not expand `~` in `--option=~/file`."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (pathlib raises for a name like ~a.wav)


def find_audio_inputs(names: Iterable[str]) -> list[str]:
    """Replace each directory in `names` with the audio files below it.

    Unreadable paths and directories without audio stay in the list, so that detection reports
    them as errors. Files that are skipped for their suffix are counted on standard error.
    """
    paths: list[str] = []
    for name in names:
        if not os.path.isdir(name):  # noqa: PTH112 (Path("") would be the working directory)
            paths.append(name)
            continue
        files, errors = list_audio_files(Path(name))
        files += [Path(error.filename) for error in errors]
        paths += [str(file) for file in sorted(files)] or [name]
        _print_skipped_suffixes(Path(name))
    return paths


def print_file_error(result: "Result") -> None:
    """Print the error message of `result`, if it has one, on one line of standard error."""
    if result.message:
        print_status(f"error: {escape_control_characters(result.message)}")


def check_output_path(
    path: Path, overwrite: bool, model: str, inputs: Iterable[str | Path]
) -> None:
    """Raise an `AngerError` unless `path` may be written.

    Args:
        path: The output file.
        overwrite: Whether an existing file may be replaced. Inputs, `model` and the shipped
            weights never are, whichever link leads to them.
        model: The value of `--model`.
        inputs: The files that the command reads.
    """
    if path.exists():
        if not path.is_file():
            raise AngerError(f"{path} is a directory or a special file; specify a regular file")
        for source in (parse_path(model), *PRETRAINED_DIRECTORY.iterdir(), *inputs):
            if Path(source).exists() and path.samefile(source):
                raise AngerError(f"{path} would replace the input {source}; use another name")
        if not overwrite:
            raise AngerError(f"{path} exists; use --overwrite or another name")
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise AngerError(f"{path}: {directory} is not a writable directory")


def _import_plugin(name: str) -> str:
    from anger.plugins import import_plugins

    try:
        import_plugins([name])
    except AngerError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return name


def _parse_channel(text: str) -> int:
    if not (text.isdecimal() and int(text) >= 1):
        raise argparse.ArgumentTypeError(f"must be an integer from 1, not {text}")
    return int(text)


def _print_skipped_suffixes(directory: Path) -> None:
    suffixes: Counter[str] = Counter()
    for _, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        suffixes.update(Path(name).suffix.lower() for name in names if not name.startswith("."))
    counts = [
        f"{x or 'no suffix'} ({n:,})" for x, n in suffixes.most_common() if x not in AUDIO_SUFFIXES
    ]
    if counts:
        listed = ", ".join(
            counts[:_MAX_LISTED_SUFFIXES] + ["..."] * (len(counts) > _MAX_LISTED_SUFFIXES)
        )
        print_status(f"{directory}: skipped files that are not named as audio: {listed}")
