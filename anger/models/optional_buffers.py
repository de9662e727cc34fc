"""Buffers that format-1 models and checkpoints lack."""

from functools import partial
from typing import Any

from torch import Tensor, nn


def register_optional_buffer(module: nn.Module, name: str, initial: Tensor) -> None:
    """Register a buffer that keeps its value when a loaded state does not have it."""
    module.register_buffer(name, initial)
    module.register_load_state_dict_pre_hook(partial(_add_missing_buffer, name))


def _add_missing_buffer(
    name: str, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    state.setdefault(f"{prefix}{name}", module.get_buffer(name))
