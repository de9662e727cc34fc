"""Retrain a shipped model and replace its file in the package."""

import argparse
from pathlib import Path

from anger.files import write_bytes
from anger.models.serialization import SHIPPED_MODELS, locate_model
from recipes import corpora
from recipes.study import format_path_override, run_anger


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m recipes.ship", description=__doc__)
    parser.add_argument("model", choices=SHIPPED_MODELS)
    parser.add_argument("data", type=Path, help=corpora.DATA_HELP)
    parser.add_argument("--output", type=Path, default=Path("outputs/shipped"))
    arguments = parser.parse_args()
    manifests, run_directory = arguments.output / "manifests", arguments.output / arguments.model
    corpora.write_manifests(arguments.data, manifests)
    run_anger(
        "train",
        *corpora.build_shipped_overrides(arguments.model, manifests),
        "overwrite=true",
        format_path_override("output_dir", run_directory),
    )
    write_bytes(locate_model(arguments.model), (run_directory / "model.safetensors").read_bytes())


if __name__ == "__main__":
    main()
