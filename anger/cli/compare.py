"""`anger compare`: the paired difference between two evaluations."""

import argparse
import json
from pathlib import Path
from typing import Any

from anger.cli.options import ArgumentParser
from anger.cli.terminal import print_result, print_status
from anger.errors import AngerError
from anger.evaluation import comparison
from anger.evaluation.comparison import Estimate, Metric, RunScores
from anger.experiments.stored_scores import list_run_directories, read_run_scores
from anger.reporting import tables


def main(argv: list[str]) -> None:
    """Run the command with the arguments `argv`."""
    arguments = _build_parser().parse_args(argv)
    runs_a, name_a = _read_system(arguments.run_a, arguments.select_a, arguments.branch_a)
    runs_b, name_b = _read_system(arguments.run_b, arguments.select_b, arguments.branch_b)
    if arguments.common:
        runs = comparison.select_common_utterances([*runs_a, *runs_b])
        runs_a, runs_b = runs[: len(runs_a)], runs[len(runs_a) :]
    comparison.check_comparable(runs_a, runs_b)
    conditions, metric = _list_common_conditions([*runs_a, *runs_b]), runs_a[0].metric
    system_a, system_b = (comparison.estimate_system(x, conditions) for x in (runs_a, runs_b))
    pairs = [(name, system_a.conditions[name], system_b.conditions[name]) for name in conditions]
    overall = system_a.overall, system_b.overall

    if arguments.format == "json":
        result = {
            "conditions": {name: _describe_pair(metric, a, b) for name, a, b in pairs},
            "mean": _describe_pair(metric, *overall),
        }
        print_result(json.dumps(result, indent=2))
        return
    rows = [
        [name, *map(tables.format_percent, (a.mean, b.mean))]
        + [tables.format_difference(*b.subtract(a))]
        for name, a, b in pairs + [("mean", *overall)] * (len(pairs) > 1)
    ]
    header = ["condition", f"A {metric.label} %", f"B {metric.label} %", "B - A (95% interval)"]
    print_result(tables.format_text_table(tables.Table(f"A: {name_a}\nB: {name_b}", header, rows)))


def _read_system(
    directory: Path, selection: list[tuple[str, str]], branch: str | None
) -> tuple[list[RunScores], str]:
    """Return the runs of one side, and their description."""
    directories = list_run_directories(directory.expanduser(), dict(selection))
    parts = [" ".join([str(directory), *map("=".join, selection)])]
    parts += [f"branch {branch}"] * bool(branch)
    parts += [f"mean of {len(directories)} jobs"] * (len(directories) > 1)
    return [read_run_scores(path, branch) for path in directories], ", ".join(parts)


def _list_common_conditions(runs: list[RunScores]) -> list[str]:
    names = list(dict.fromkeys(name for run in runs for name in run.scores))
    common = [name for name in names if all(name in run.scores for run in runs)]
    if not common:
        raise AngerError(f"no test condition is in every run; they have {', '.join(names)}")
    if others := [name for name in names if name not in common]:
        print_status(f"Leaving out the conditions that some runs lack: {', '.join(others)}")
    return common


def _describe_pair(metric: Metric, a: Estimate, b: Estimate) -> dict[str, Any]:
    difference, interval = b.subtract(a)
    return {
        f"{metric.key}_difference": difference,
        "interval": interval,
        f"{metric.key}_a": a.mean,
        f"{metric.key}_b": b.mean,
    }


def _parse_selection(text: str) -> tuple[str, str]:
    key, separator, value = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, not {text!r}")
    return key.lstrip("+"), value


def _build_parser() -> argparse.ArgumentParser:
    parser = ArgumentParser(
        prog="anger compare",
        description="Print B's equal error rate minus A's (for task=multiclass, the unweighted "
        "average recall), with a 95% interval that resamples the same speakers for both. A sweep "
        "stands for the mean of its jobs.",
    )
    for side in "ab":
        parser.add_argument(
            f"run_{side}",
            type=Path,
            metavar=f"RUN_{side.upper()}",
            help="the output_dir of an evaluation or a sweep",
        )
        parser.add_argument(
            f"-{side}",
            f"--select-{side}",
            action="append",
            default=[],
            type=_parse_selection,
            metavar="KEY=VALUE",
            help=f"use only the jobs of RUN_{side.upper()} with this override; repeatable",
        )
        parser.add_argument(
            f"--branch-{side}", metavar="NAME", help=f"use one branch of RUN_{side.upper()} alone"
        )
    parser.add_argument(
        "--common",
        action="store_true",
        help="if the runs test different utterances, compare those whose paths are in both",
    )
    parser.add_argument("--format", choices=["text", "json"], default="text")
    return parser
