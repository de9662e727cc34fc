"""Run the commands behind docs/results.md. A repeated run reuses finished jobs."""

import argparse
import shlex
from contextlib import chdir
from pathlib import Path

from recipes import neiberg, pohjalainen
from recipes.study import format_path_override, run_anger

PARTS = pohjalainen.PARTS | neiberg.PARTS
DEFAULT_PARTS = [part for part in PARTS if part not in ("r-and-s", "learnable")]
# Each placeholder of the commands: its option, the key for that directory, and other overrides.
_PLACEHOLDERS = {
    "emodb": ("emodb", "data.root", ["data=emodb"]),
    "grid": ("noisex", "channel.noise_dir", ["channel=noise_grid"]),
    "cremad": ("cremad", "data.root", ["data=cremad", "folds=holdout"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m recipes.reproduce", description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help=f"default: {DEFAULT_PARTS}")
    parser.add_argument("--emodb", type=Path, help="downloaded if not given")
    parser.add_argument("--noisex", type=Path)
    parser.add_argument("--cremad", type=Path)
    parser.add_argument("--output", type=Path, default=Path("outputs/reproduce"))
    arguments = parser.parse_args()
    values = {"emodb": "data=emodb"}
    for name, (option, key, overrides) in _PLACEHOLDERS.items():
        if path := getattr(arguments, option):
            if not path.is_dir():
                parser.error(f"{path}: no such directory")
            values[name] = shlex.join([*overrides, format_path_override(key, path.resolve())])

    arguments.output.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts or DEFAULT_PARTS:
        try:
            commands = [shlex.split(command.format_map(values)) for command in PARTS[part]]
        except KeyError as error:
            print(f"Skipping {part}: it needs {_PLACEHOLDERS[error.args[0]][0].upper()}=DIR.")
            continue
        for command in commands:
            print(f"\n$ anger {' '.join(command)}", flush=True)
            with chdir(arguments.output):
                run_anger(*command)


if __name__ == "__main__":
    main()
