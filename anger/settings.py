"""A base class for modules that print their settings."""

import inspect
from typing import Any

from torch import nn


class ModuleWithSettings(nn.Module):
    """A module whose `repr` lists the constructor arguments that it keeps as attributes."""

    def get_settings(self) -> dict[str, Any]:
        """Return the attributes that are named after a parameter of the constructor."""
        names = inspect.signature(type(self)).parameters
        return {name: vars(self)[name] for name in names if name in vars(self)}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.get_settings().items())
