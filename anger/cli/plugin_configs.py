"""Hydra configs for the kinds of plug-ins, so that `frontend=NAME` needs no YAML file."""

import inspect
import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Override
from omegaconf import MISSING, ListConfig

from anger.plugins import PLUGIN_CLASSES, import_plugins

_SEARCH_PATH_KEY = "hydra.searchpath"


def store_plugin_configs(overrides: Sequence[Override]) -> None:
    """Import the plug-ins of a command, and add their kinds to `frontend` and `backend`.

    Call it inside `open_hydra`, before composing. Launchers copy the configs to their workers.
    """
    names, directories = _find_plugins(overrides)
    import_plugins(names)
    for group, classes in PLUGIN_CLASSES.items():
        for kind, constructor in classes.items():
            # Hydra would take a stored config for the schema of a user's file of the same name.
            if not any((directory / group / f"{kind}.yaml").exists() for directory in directories):
                node = {"kind": kind} | _list_settings(group, constructor)
                ConfigStore.instance().store(kind, node, group)


def _find_plugins(overrides: Sequence[Override]) -> tuple[list[str], list[Path]]:
    """Return the value of `plugins` in all jobs, and the config directories."""
    names: list[str] = []
    directories: list[Path] = []
    if not any(override.key_or_group in ("plugins", _SEARCH_PATH_KEY) for override in overrides):
        return names, directories
    choices = [
        [f"{o.get_key_element()}={value}" for value in o.sweep_string_iterator()]
        if o.is_sweep_override()
        else [str(o.input_line)]
        for o in overrides
        if o.key_or_group in ("plugins", "experiment", _SEARCH_PATH_KEY)
    ]
    for chosen in itertools.product(*choices):
        # Built-in kinds replace those of a user's experiment, which are not registered yet.
        composed = compose("config", [*chosen, "frontend=mfcc", "backend=gmm"], True)
        plugins = composed.plugins
        names += map(str, plugins if isinstance(plugins, ListConfig) else filter(None, [plugins]))
        directories += [Path(source.path) for source in composed.hydra.runtime.config_sources]
    return names, directories


def _list_settings(group: str, constructor: type) -> dict[str, Any]:
    """Return the constructor's defaults, except those that a model file cannot store."""
    from anger.models.registry import get_default_settings

    settings = {}
    for name, default in get_default_settings(group, constructor).items():
        with suppress(TypeError):
            is_required = default is inspect.Parameter.empty
            settings[name] = MISSING if is_required else json.loads(json.dumps(default))
    return settings
