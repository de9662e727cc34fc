"""Run `anger` from a recipe, and read its CSV files."""

import csv
import subprocess
import sys
from pathlib import Path


def run_anger(command: str, *arguments: str) -> None:
    """Run `anger COMMAND` in a subprocess, and exit if it fails."""
    if subprocess.run([sys.executable, "-m", "anger", command, *arguments]).returncode:
        sys.exit(1)


def format_path_override(key: str, path: Path | str) -> str:
    """Return a Hydra override that sets `key` to the quoted `path`."""
    return f"{key}='{path}'"


def read_csv(path: Path) -> list[dict[str, str]]:
    """Return the rows of a UTF-8 CSV file with a header."""
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))
