"""Detect anger in speech."""

from pkgutil import resolve_name
from typing import Any

__version__ = "0.2.0"

# Imported on first use, so that a command's --help does not import torch.
_EXPORTS = {
    "ARFilter": "anger.models.ar",
    "AngerError": "anger.errors",
    "BackEnd": "anger.models.backends.base",
    "DiagonalGMM": "anger.models.gmm.model",
    "FrontEnd": "anger.features.frontend",
    "LPMFCC": "anger.features.mfcc",
    "MFCC": "anger.features.mfcc",
    "fit_gmms": "anger.models.gmm.model",
    "load": "anger.inference.call_detector",
    "register_backend": "anger.plugins",
    "register_frontend": "anger.plugins",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module 'anger' has no attribute {name!r}")
    return resolve_name(f"{_EXPORTS[name]}:{name}")
