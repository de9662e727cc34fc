"""`anger matrix`: train on each corpus in turn, and test on all of them."""

from omegaconf import DictConfig, OmegaConf

from anger.cli.launch import launch_command
from anger.errors import AngerError


def main(argv: list[str]) -> None:
    """Run `anger evaluate` with `argv`, as a sweep of `train_corpus` over the manifests."""
    launch_command("evaluate", ["--multirun", *argv], _format_corpus_sweep)


def _format_corpus_sweep(composed: DictConfig) -> str:
    paths = OmegaConf.select(composed, "data.path")
    if not OmegaConf.is_list(paths) or len(paths) < 2:
        raise AngerError("give two manifests or more: data=manifest 'data.path=[A.csv,B.csv]'")

    from anger.data.manifest import list_corpus_names  # it imports torch

    names = (name.replace("'", r"\'") for name in list_corpus_names(list(paths)))
    return "train_corpus=" + ",".join(f"'{name}'" for name in names)
