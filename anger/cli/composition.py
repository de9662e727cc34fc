"""Hydra's composition of the config, and its conversion to a validated `ExperimentConfig`."""

import copy
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import yaml
from hydra import initialize_config_dir
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.errors import (
    HydraException,
    InstantiationException,
    MissingConfigException,
    OverrideParseException,
)
from hydra.plugins.config_source import ConfigResult
from hydra.utils import instantiate
from omegaconf import DictConfig, ListConfig, OmegaConf, open_dict
from omegaconf.errors import (
    ConfigAttributeError,
    ConfigKeyError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from anger.errors import AngerError
from anger.experiments.config import Command, ExperimentConfig

QUOTING_HINT = (
    "a path with commas, brackets or accents needs two pairs of quotes: \"key='a, b.csv'\""
)
# `conf/` is inside the installed package, and beside it in a checkout.
CONFIG_DIRECTORY = next(d / "conf" for d in Path(__file__).parents[1:3] if (d / "conf").is_dir())
# These only hold values for other keys to interpolate.
_PARAMETER_KEYS = ("ar", "gmm", "frontend", "backend", "corpora_dir")
_COMPONENT_KEYS = ("logger", "callbacks", "log_dir")
_PROBE = "<probe>"


class UserConfigSource(FileConfigSource):
    """The directory of `--config-dir`. Its experiments are global with or without the header.

    Hydra overlooks `# @package _global_` after a byte-order mark or another comment.
    """

    @staticmethod
    def scheme() -> str:
        return "user"

    def load_config(self, config_path: str) -> ConfigResult:
        try:
            result = super().load_config(config_path)
        except UnicodeDecodeError as error:
            raise AngerError(
                f"{self.path}/{config_path}: not UTF-8 text; save it as UTF-8"
            ) from error
        if config_path.startswith("experiment/") and not result.header["package"]:
            result.header["package"] = "_global_"
        return result


@contextmanager
def open_hydra(command: Command) -> Iterator[Any]:
    """Yield Hydra's application object.

    `hydra.main` is not used: it reads `sys.argv`, and its parser fails on Python 3.14.
    """
    Plugins.instance().register(UserConfigSource)
    with report_config_errors(), initialize_config_dir(str(CONFIG_DIRECTORY), command, "1.3"):
        yield GlobalHydra.instance().hydra


@contextmanager
def report_config_errors() -> Iterator[None]:
    """Convert the exceptions of Hydra, OmegaConf and YAML to a one-line `AngerError`."""
    try:
        yield
    except OverrideParseException as error:
        raise AngerError(f"cannot read {error.override!r} as key=value; {QUOTING_HINT}") from error
    except MissingConfigException as error:
        choices = f"; choose from {', '.join(error.options)}" if error.options else ""
        raise AngerError(f"no config {error.missing_cfg_file}{choices}") from error
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        if isinstance(cause := error.__cause__, ConfigAttributeError | ConfigKeyError):
            raise AngerError(f"unknown key {cause.full_key}; --help lists the keys") from error
        raise AngerError(" ".join(str(error).split())) from error


def parse_overrides(overrides: Sequence[str]) -> list[Override]:
    """Parse Hydra's `key=value` syntax."""
    return OverridesParser.create().parse_overrides(list(overrides))


def parse_config(composed: DictConfig) -> tuple[ExperimentConfig, dict[str, Any]]:
    """Resolve and validate a composed config. Returns it both typed and as plain values."""
    keys = [str(key) for key in composed if key not in (*_COMPONENT_KEYS, "hydra")]
    for key in keys:
        if OmegaConf.is_missing(composed, key):
            raise AngerError(f"give {key}=...: it has no default")
    try:
        values = {key: _resolve_node(composed[key]) for key in keys}
    except MissingMandatoryValue as error:
        raise AngerError(f"give {error.full_key}=...: it has no default") from error
    typed_values = {key: value for key, value in values.items() if key not in _PARAMETER_KEYS}
    return ExperimentConfig.parse_values(typed_values), values


def find_ineffective_keys(
    command: Command, composed: DictConfig, config: ExperimentConfig, keys: Iterable[str]
) -> dict[str, str]:
    """Return an error message for each of `keys` that cannot affect the run."""
    unused, messages = config.find_unused_keys(command), {}
    for key in keys:
        reason = next((r for k, r in unused.items() if f"{key}.".startswith(f"{k}.")), None)
        if (
            not reason
            and key.split(".")[0] in _PARAMETER_KEYS
            and not _is_interpolated(composed, key)
        ):
            reason = f"experiment {config.name} does not use it"
        if reason:
            messages[key] = f"{key} has no effect: {reason}"
    return messages


def list_preset_keys(composed: DictConfig) -> list[str]:
    """Return the keys of `ar` and `gmm` whose values differ from the defaults."""
    defaults = cast(DictConfig, OmegaConf.load(CONFIG_DIRECTORY / "config.yaml"))
    return [
        f"{block}.{key}"
        for block in ("ar", "gmm")
        for key, value in composed[block].items()
        if value != defaults[block].get(key, _PROBE)
    ]


def instantiate_components(composed: DictConfig, key: str, log_directory: Path) -> list[Any]:
    """Instantiate every node with a `_target_` under `key`, which is `logger` or `callbacks`."""
    composed.log_dir = str(log_directory).replace("${", r"\${")
    # The user's classes may be in the working directory, as they can be for `python -m`.
    if "" not in sys.path:
        sys.path.append("")
    try:
        return [instantiate(node, _convert_="all") for node in _find_targets(composed[key], key)]
    except InstantiationException as error:
        cause = error.__cause__ or error
        raise AngerError(f"{key}: {' '.join(str(cause).split())}") from error


def _find_targets(node: Any, key: str) -> list[DictConfig]:
    if node is None or node is False:
        return []
    if isinstance(node, DictConfig) and "_target_" in node:
        return [node]
    if not isinstance(node, DictConfig | ListConfig):
        raise AngerError(f"{key} needs a `_target_` that names a class")
    children = node.items() if isinstance(node, DictConfig) else enumerate(node)
    return [t for name, child in children for t in _find_targets(child, f"{key}.{name!s}")]


def _resolve_node(node: Any) -> Any:
    if not OmegaConf.is_config(node):
        return node
    return OmegaConf.to_container(node, resolve=True, throw_on_missing=True)


def _is_interpolated(composed: DictConfig, key: str) -> bool:
    """Return whether a change of `key` reaches the detector, the data or the augmentation."""
    probed = copy.deepcopy(composed)
    with open_dict(probed):
        is_group = isinstance(OmegaConf.select(probed, key), DictConfig)
        OmegaConf.update(probed, f"{key}.kind" if is_group else key, _PROBE, merge=False)
    return any(
        _PROBE in str(_resolve_node(probed[name])) for name in ("detector", "data", "augment")
    )
