"""Running the commands, and reading their outputs."""

import csv
import json
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from anger.cli.main import run_command
from anger.data.demo import create_demo_corpus

ROOT = Path(__file__).parents[1]
FAST_OVERRIDES = ["gmm.components=4", "gmm.iterations=3"]


def get_fast_overrides(*overrides):
    """Return `overrides` after those of `FAST_OVERRIDES` that have an effect with them."""
    text = " ".join(map(str, overrides))
    has_no_gmm = any(part in text for part in ("model=", "lda", "logistic", "compact", "accurate"))
    return [*([] if has_no_gmm else FAST_OVERRIDES), *overrides]


def run_cli_in_process(command, *arguments):
    """Run a command without a new interpreter, which would import torch and Lightning again."""
    with mock.patch.dict(os.environ):
        run_command(command, [str(argument) for argument in arguments])


def run_fast(command, output_directory, *overrides):
    """Run `train` or `evaluate` with small GMMs, and return `output_directory`."""
    run_cli_in_process(command, *get_fast_overrides(*overrides), f"output_dir={output_directory}")
    return output_directory


def start_script(command, *arguments, **environment):
    return subprocess.Popen(
        [sys.executable, ROOT / f"{command}.py", *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def wait_for_status(process, expected_status):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == expected_status, output
    return output


def wait_for_success(process):
    return wait_for_status(process, 0)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_scores(directory):
    return np.array([float(row["score"]) for row in read_csv(directory / "scores.csv")])


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def create_demo_rows():
    return [
        {"path": u.path, "speaker": u.speaker, "emotion": u.emotion} for u in create_demo_corpus()
    ]


def write_manifest(path, rows):
    """Write `rows` to `path`, and return the overrides that select it."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return ["data=manifest", f"data.path={path}"]
