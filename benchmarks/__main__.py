"""Run the benchmarks, print a Markdown table, and save it as Markdown and as JSON."""

import argparse
import json
import platform
from collections.abc import Iterator
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from shutil import which

import torch
from threadpoolctl import threadpool_info

from anger.files import write_text
from anger.reporting.tables import Table, format_markdown_table
from benchmarks import commands, detection, scale
from benchmarks.timing import BenchmarkResult

DEFAULT_PARTS = ["gmm", "front-ends", "commands", "detection"]
PARTS = [*DEFAULT_PARTS, "sweep", "scale", "gpu"]
# Import names of the optional peers, with their distribution names.
PEERS = {
    "torchgmm": "torchgmm",
    "torchaudio": "torchaudio",
    "librosa": "librosa",
    "parselmouth": "praat-parselmouth",
    "opensmile": "opensmile",
}
_HEADER = ["task", "anger", "speed-up over each peer", "note"]


def run_part(part: str, arguments: argparse.Namespace) -> Iterator[BenchmarkResult]:
    """Yield the results of `part`. Modules that import peers are imported only when needed."""
    match part:
        case "gmm" | "gpu":
            from benchmarks import gmm

            yield from gmm.run_benchmarks("cuda" if part == "gpu" else "cpu")
        case "gpu-commands":
            torch.cuda.empty_cache()
            yield from commands.benchmark_gpu_commands()
        case "front-ends":
            from benchmarks import front_ends

            yield from front_ends.benchmark_front_ends()
        case "commands":
            yield from commands.benchmark_commands(arguments.emodb, arguments.baseline)
        case "detection":
            yield from detection.benchmark_detection(arguments.emodb, arguments.baseline)
        case "sweep":
            yield from commands.benchmark_sweep(arguments.emodb, arguments.baseline)
        case "scale":
            yield from scale.benchmark_scale(arguments.cremad, arguments.baseline)


def format_row(result: BenchmarkResult) -> list[str]:
    """Return the table cells of `result`."""

    def format_cost(name: str) -> str:
        seconds = result.seconds[name]
        time = f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"
        return f"{time}, {result.peak_mb[name]:.0f} MB" if name in result.peak_mb else time

    peers = [
        f"{name} **{seconds / result.seconds['anger']:.1f}×** ({format_cost(name)})"
        for name, seconds in result.seconds.items()
        if name != "anger"
    ]
    return [result.task, format_cost("anger"), "; ".join(peers), result.note]


def describe_machine(arguments: argparse.Namespace) -> dict[str, object]:
    """Return the hardware, the baseline interpreter, and the version of each library."""
    pools = threadpool_info()
    return {
        "platform": platform.platform(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if "gpu" in arguments.parts else None,
        "blas": [pool.get("architecture") for pool in pools if pool["user_api"] == "blas"],
        "baseline": arguments.baseline and str(arguments.baseline),
        **{name: _get_version(name) for name in ("torch", "scikit-learn", *PEERS.values())},
    }


def _get_version(distribution: str) -> str:
    return next((x.version for x in metadata.distributions(name=distribution)), "not installed")


def _parse_interpreter(text: str) -> Path:
    if not (path := which(text)):
        raise argparse.ArgumentTypeError(f"{text} is not an executable")
    return Path(path).absolute()  # resolving the symlink would leave its virtual environment


def _parse_directory(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a directory")
    return Path(text).resolve()


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", default=DEFAULT_PARTS, help=f"of {', '.join(PARTS)}")
    parser.add_argument(
        "--emodb", type=_parse_directory, help="for sweep; optional for commands and detection"
    )
    parser.add_argument("--cremad", type=_parse_directory, help="for scale")
    parser.add_argument(
        "--baseline",
        type=_parse_interpreter,
        metavar="PYTHON",
        help="the interpreter of another installed release, to time whole commands against",
    )
    parser.add_argument("--output", type=Path, default=Path("outputs/bench"))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)}; the parts are {', '.join(PARTS)}")
    for part, requirement, is_available in (
        ("sweep", "--emodb", arguments.emodb),
        ("scale", "--cremad", arguments.cremad),
        ("gpu", "a CUDA device", torch.cuda.is_available()),
    ):
        if part in arguments.parts and not is_available:
            parser.error(f"{part} needs {requirement}")
    return arguments


def main() -> None:
    arguments = _parse_arguments()
    machine, name = describe_machine(arguments), "-".join(arguments.parts)
    print(machine, "", format_markdown_table(Table("", _HEADER, [])), sep="\n")
    results: list[BenchmarkResult] = []
    # A separate step, so that the commands run even if the GMM benchmark lacks a peer.
    for part in arguments.parts + ["gpu-commands"] * ("gpu" in arguments.parts):
        try:
            for result in run_part(part, arguments):
                results.append(result)
                table = format_markdown_table(Table("", _HEADER, [*map(format_row, results)]))
                print(table.splitlines()[-1], flush=True)
                write_text(arguments.output / f"{name}.md", f"{machine}\n\n{table}\n")
                record = {"machine": machine, "rows": [*map(asdict, results)]}
                write_text(arguments.output / f"{name}.json", json.dumps(record, indent=2))
        except ModuleNotFoundError as error:
            if error.name not in PEERS:
                raise
            print(f"| {part} | | | skipped: {PEERS[error.name]} is not installed |")


if __name__ == "__main__":
    main()
