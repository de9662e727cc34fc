"""`anger COMMAND`. A command's module is imported only when it is chosen."""

import argparse
import sys
from importlib import import_module

from anger.cli.startup import limit_kernel_caches, skip_interpreter_teardown
from anger.cli.terminal import configure_output_encoding, report_errors

_COMMANDS = {
    "detect": "find the angry turns in calls, recorded or live",
    "serve": "detect over HTTP, WebSocket, Twilio and AudioSocket",
    "report": "build the review page from saved results",
    "adapt": "move a model towards your own labelled turns",
    "calibrate": "fit a model's scores and threshold to your own calls",
    "info": "describe a model and its training data",
    "download": "write a model directory that needs no network",
    "train": "train a detector and save it",
    "evaluate": "cross-validate an experiment, or test a trained model",
    "compare": "give the paired difference between two evaluations",
    "matrix": "train on each corpus, and test on all of them",
    "extract": "export a corpus's features",
    "cache": "show or clear the feature cache",
    "corpus": "check a manifest and print its statistics",
}


@skip_interpreter_teardown()
def main(*command: str) -> None:
    """Run `command`, or else the one that `sys.argv` names, as the whole process."""
    argv = [*command, *sys.argv[1:]]
    parser = argparse.ArgumentParser(prog="anger", description="Detect anger in speech.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    run_command(parser.parse_args(argv[:1]).command, argv[1:])


def run_command(command: str, arguments: list[str]) -> None:
    """Run `command` with `arguments`, reporting input errors without a traceback."""
    configure_output_encoding()
    # The encoder needs about 500 kernels. A service's memory should settle in its first calls.
    limit_kernel_caches(64 if command == "serve" else 512)
    with report_errors():
        import_module(f"anger.cli.{command}").main(arguments)
