"""The command line of `train` and `evaluate`. Hydra composes the config and launches the jobs."""

import argparse
import hashlib
import itertools
import shlex
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from anger.cli import composition
from anger.cli.interrupts import raise_on_signal
from anger.cli.job import run_single_job, run_sweep_job
from anger.cli.plugin_configs import store_plugin_configs
from anger.cli.startup import pause_garbage_collection
from anger.cli.terminal import print_result, print_status
from anger.errors import AngerError
from anger.experiments.config import RUNTIME_KEYS, Command

_CONFIG_NAME = "config"
_DISTRIBUTION_KEYS = ("trainer", "trainer.devices", "trainer.num_nodes", "trainer.strategy")
# Lightning appends these to the command line of the other ranks.
_RANK_KEYS = ("hydra.run.dir", "hydra.job.name", "hydra.output_subdir")


@raise_on_signal()
def launch_command(
    command: Command,
    argv: list[str],
    derive_override: Callable[[DictConfig], str] | None = None,
    run_job: Callable[[DictConfig], None] | None = None,
) -> None:
    """Compose the config from `argv`, then run it, sweep over it or show it.

    Args:
        command: `train`, `evaluate` or `extract`.
        argv: Hydra's overrides and options.
        derive_override: Returns one more override, given the config of the first job.
        run_job: Runs instead of an experiment. It cannot be swept.
    """
    parser = _create_parser(command)
    arguments = parser.parse_intermixed_args(argv)
    # `++` lets any trainer option reach the schema, whose error lists the supported ones.
    overrides = [f"++{o}" if o.startswith("trainer.") else o for o in arguments.overrides]
    if arguments.config_dir:
        overrides.append(_format_search_path(arguments.config_dir))
    with composition.open_hydra(command) as hydra:
        parsed = composition.parse_overrides(overrides)
        store_plugin_configs(parsed)
        if derive_override and not (arguments.help or arguments.cfg or arguments.info):
            derived = derive_override(compose(_CONFIG_NAME, next(_list_job_overrides(parsed))))
            if _get_key(derived) not in map(_get_key, overrides):
                argv, overrides = [*argv, derived], [*overrides, derived]
        if not any(override.key_or_group == "output_dir" for override in parsed):
            default = _name_output_directory(command, argv)
            if compose(_CONFIG_NAME, next(_list_job_overrides(parsed))).output_dir is None:
                overrides.append(f"output_dir={default}")
        if arguments.help:
            hydra.app_help(
                _CONFIG_NAME, parser, argparse.Namespace(overrides=overrides, resolve=False)
            )
        elif arguments.cfg:
            hydra.show_cfg(
                _CONFIG_NAME, overrides, arguments.cfg, arguments.package, arguments.resolve
            )
        elif arguments.info:
            hydra.show_info(arguments.info, _CONFIG_NAME, overrides)
        elif arguments.multirun or "hydra.mode=MULTIRUN" in overrides:
            if run_job:
                raise AngerError(f"{command} cannot sweep; run it once for each setting")
            _run_sweep(command, hydra, overrides, argv)
        elif swept := [override.input_line for override in parsed if override.is_sweep_override()]:
            raise AngerError(
                f"{swept[0]!r} has commas: add -m to sweep; {composition.QUOTING_HINT}"
            )
        else:
            hydra.run(_CONFIG_NAME, run_job or partial(run_single_job, command), overrides)


def _run_sweep(command: Command, hydra: Any, overrides: list[str], argv: list[str]) -> None:
    parsed = composition.parse_overrides(overrides)
    parsed += _read_sweeper_overrides(command, parsed)
    directory = _check_sweep(command, parsed, argv)

    with pause_garbage_collection():
        from anger.experiments.format_1 import adopt_format_1_sweep
        from anger.experiments.run_directory import acquire_lock
        from anger.experiments.sweep import Sweep

    sweep = Sweep(directory)
    swept_keys = [override.key_or_group for override in parsed if override.is_sweep_override()]
    with acquire_lock(sweep.jobs_directory, wait=False):
        adopt_format_1_sweep(sweep.outputs)
        sweep.outputs.check_writable()
        try:
            task = partial(run_sweep_job, command, sweep, swept_keys)
            hydra.multirun(_CONFIG_NAME, task, overrides)
        except RuntimeError as error:  # a job was refused, cancelled or killed
            raise AngerError(
                f"the launcher failed: {' '.join(str(error).split())[:300]}"
            ) from error
        report = sweep.write_summary()
    if text := report.format_text():
        print_result(text)
    jobs = report.jobs
    errors = [job.error for job in jobs if job.directory is None]
    paths = ", ".join(str(directory / name) for name in sweep.outputs.list_existing())
    print_status(f"{len(jobs) - len(errors)} jobs finished: {paths}")
    if errors:
        raise AngerError(f"{len(errors)} of {len(jobs)} jobs failed; the first: {errors[0]}")


def _read_sweeper_overrides(command: Command, overrides: list[Override]) -> list[Override]:
    """Check an optimising sweeper, and return what `hydra.sweeper.params` adds to `overrides`."""
    first_job = next(_list_job_overrides(overrides))
    sweeper = compose(_CONFIG_NAME, first_job, return_hydra_config=True).hydra.sweeper
    if direction := sweeper.get("direction"):
        if command == "train":
            raise AngerError("train has no objective to optimise; use `anger evaluate`")
        if (name := getattr(direction, "name", direction)) != "minimize":
            raise AngerError(
                f"hydra.sweeper.direction must be minimize, not {name}: "
                "a job returns its EER, or 1 minus its unweighted average recall"
            )
    keys = [override.key_or_group for override in overrides]
    words = [f"{key!s}={value}" for key, value in (sweeper.get("params") or {}).items()]
    return composition.parse_overrides([word for word in words if _get_key(word) not in keys])


def _check_sweep(command: Command, overrides: list[Override], argv: list[str]) -> Path:
    """Refuse several ranks, and keys that affect no job. Returns the output directory."""
    ineffective: dict[str, str] | None = None
    for job_overrides in _list_job_overrides(overrides):
        composed = compose(_CONFIG_NAME, job_overrides)
        config, _ = composition.parse_config(composed)
        if config.trainer.is_distributed:
            kept = [word for word in argv if _get_key(word) not in _DISTRIBUTION_KEYS]
            if "hydra/launcher" not in map(_get_key, kept):
                kept.append("hydra/launcher=joblib")
            raise AngerError(
                "a sweep cannot use several ranks for each job. Run its jobs side by side: "
                f"anger {command} {shlex.join(kept)}"
            )
        keys = [*(o.key_or_group for o in overrides), *composition.list_preset_keys(composed)]
        keys = keys if ineffective is None else list(ineffective)
        ineffective = composition.find_ineffective_keys(command, composed, config, keys)
        is_trainer_swept = any(
            o.is_sweep_override() and o.key_or_group in _DISTRIBUTION_KEYS for o in overrides
        )
        if not ineffective and not is_trainer_swept:
            break
    for message in (ineffective or {}).values():
        raise AngerError(message)
    return Path(config.output_dir).expanduser()


def _list_job_overrides(overrides: list[Override]) -> Iterator[list[str]]:
    """Yield the overrides of each job, taking only the extremes of numeric sweeps."""
    choices = []
    for override in overrides:
        if not override.is_sweep_override():
            choices.append([str(override.input_line)])
        elif override.is_discrete_sweep():
            values = list(override.sweep_string_iterator())
            if all(value.replace(".", "").isdecimal() for value in values):
                values = [values[0], values[-1]]
            choices.append([f"{override.get_key_element()}={value}" for value in values])
    return map(list, itertools.product(*choices))


def _get_key(word: str) -> str:
    return word.partition("=")[0].lstrip("+")


def _name_output_directory(command: Command, argv: list[str]) -> str:
    """Name a directory after the arguments that affect results, so that a rerun resumes."""

    def format_name(words: list[str]) -> str:
        return f"outputs/{command}-{hashlib.sha256(repr(sorted(words)).encode()).hexdigest()[:8]}"

    words = [w for w in argv if w != "overwrite=true" and _get_key(w) not in _RANK_KEYS]
    if Path(name := format_name(words)).exists():  # format 1 counted runtime keys too
        return name
    return format_name([w for w in words if _get_key(w).split(".")[0] not in RUNTIME_KEYS])


def _format_search_path(directory: Path) -> str:
    if not directory.is_dir():
        raise AngerError(f"--config-dir {directory}: no such directory")
    escaped = str(directory.resolve()).replace("'", r"\'")
    return f"hydra.searchpath=['{composition.UserConfigSource.scheme()}://{escaped}']"


def _create_parser(command: Command) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"anger {command}", add_help=False)
    parser.add_argument("overrides", nargs="*", help="key=value or group=name")
    parser.add_argument("--help", "-h", action="store_true", help="show this help")
    parser.add_argument("--multirun", "-m", action="store_true", help="sweep over key=a,b,c")
    parser.add_argument("--config-dir", "-cd", type=Path, help="a directory laid out like conf/")
    parser.add_argument("--cfg", "-c", choices=["job", "hydra", "all"], help="show the config")
    parser.add_argument("--package", "-p", help="with --cfg: show only this key")
    parser.add_argument("--resolve", action="store_true", help="with --cfg: resolve interpolations")
    parser.add_argument(
        "--info",
        "-i",
        nargs="?",
        const="all",
        choices=["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"],
        help="show how Hydra composes the config",
    )
    return parser
