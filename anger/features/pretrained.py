"""The base class of the front ends that run a frozen pretrained network."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anger.errors import AngerError, check_integer
from anger.features import weights
from anger.features.frontend import FrontEnd
from anger.features.hub import SAFETENSORS_FILE

_load_locks: dict[int, threading.Lock] = {}  # by process id: a fork may copy a held lock


class EmbeddedWeights(NamedTuple):
    """The tensors of a model file whose names start with `prefix`."""

    path: Path
    prefix: str


class PretrainedFrontEnd(FrontEnd):
    """A front end whose weights come from the hub, a directory, or the model file itself.

    Args:
        model: A name on the Hugging Face hub, or a directory.
        revision: The commit, tag or branch on the hub.
        digest: The SHA-256 of the weights file; for embedded weights, see `export_weights`.

    Attributes:
        file_names: The supported names of the weights file, in order of preference.
        embedded_weights: If set, it is read instead of `model`.
    """

    supports_gradients = False
    file_names: Sequence[str] = (SAFETENSORS_FILE,)

    def __init__(self, model: str, revision: str | None, digest: str | None) -> None:
        super().__init__()
        self.source = weights.create_weights_source(model, revision, digest)
        self.embedded_weights: EmbeddedWeights | None = None

    def get_settings(self) -> dict[str, Any]:
        return super().get_settings() | vars(self.source)

    def is_tensor_used(self, name: str) -> bool:
        """Return whether the chosen layers need the tensor `name` of the weights file."""
        raise NotImplementedError

    def get_subset_digest(self) -> str | None:
        """Return the `compute_tensors_digest` of the used tensors, if it is known in advance.

        With it, they can be verified, and therefore downloaded, without the rest of the file.
        """
        return None

    def get_weights_identity(self) -> dict[str, Any]:
        if self.source.digest is None:
            self.source = weights.find_weights(self.source, self.file_names)[1]
        identity = {"revision": self.source.revision, "digest": self.source.digest}
        return {name: value for name, value in identity.items() if value}

    def read_weights(self) -> dict[str, Tensor]:
        """Return the used tensors, verified. They may be memory-mapped."""
        digest = self.get_subset_digest()
        if self.embedded_weights:
            return weights.read_verified_tensors(
                *self.embedded_weights, digest or self.source.digest
            )
        if digest and not self.source.directory:
            subset = weights.read_hub_subset(self.source, self.is_tensor_used, digest)
            if subset is not None:
                return subset
        path, self.source = weights.find_weights(self.source, self.file_names)
        tensors = weights.read_tensors(path)
        return {name: tensor for name, tensor in tensors.items() if self.is_tensor_used(name)}

    def export_weights(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Return the used tensors, and the constructor arguments that pin them once embedded.

        Without a `get_subset_digest`, nothing could prove that the tensors come from the file with
        `digest`, so their own digest replaces it.
        """
        tensors, identity = self.read_weights(), self.get_weights_identity()
        if not self.get_subset_digest():
            identity["digest"] = weights.compute_tensors_digest(tensors)
        return tensors, identity


def parse_layers(layers: Sequence[int], max_layer: int) -> list[int]:
    """Validate layer numbers that count from 1, and return them sorted, without duplicates."""
    if not isinstance(layers, Sequence) or not layers:
        raise AngerError(f"frontend.layers must be a list of layer numbers, not {layers!r}")
    for layer in layers:
        check_integer("each of frontend.layers", layer, 1, max_layer)
    return sorted(set(layers))


def get_load_lock() -> threading.Lock:
    """Return the lock that lets only one thread of this process load a network."""
    return _load_locks.setdefault(os.getpid(), threading.Lock())


@contextmanager
def use_default_modes() -> Iterator[None]:
    """Keep the caller's default device, autocast and inference mode from affecting new tensors."""
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.inference_mode(False):
        yield
