"""`anger download`: write a model directory that needs no network."""

import shlex

from anger.cli.options import ArgumentParser, check_output_path, parse_path
from anger.cli.terminal import print_status
from anger.files import write_bytes
from anger.pretrained import MODEL_FILE_NAME, locate_model


def main(argv: list[str]) -> None:
    """Run the command with the arguments `argv`."""
    parser = ArgumentParser(
        prog="anger download",
        description="Write a model together with the pretrained layers that it uses. "
        "--model DIR then needs no network and no cache.",
    )
    parser.add_argument(
        "model",
        nargs="?",
        default="accurate",
        help="accurate (default), compact, or a model file or directory",
    )
    parser.add_argument(
        "--output", type=parse_path, required=True, metavar="DIR", help="the directory to write"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the model in DIR")
    arguments = parser.parse_args(argv)

    from anger.models import serialization

    path = arguments.output.absolute() / MODEL_FILE_NAME
    source = locate_model(arguments.model)
    check_output_path(path, arguments.overwrite, arguments.model, [source])
    detector = serialization.load_model(arguments.model)
    for branch in detector.branches:
        branch.frontend.load_weights()  # report unusable weights before they are deployed
    write_bytes(path, serialization.serialise_model(detector, embed_weights=True))
    option = f"--model {shlex.quote(str(path.parent))}"
    print_status(f"Saved {path} ({path.stat().st_size / 1e6:.1f} MB); use it with {option}")
