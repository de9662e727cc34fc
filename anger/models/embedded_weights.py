"""Pretrained weights inside a model file, so that it loads without a network or a cache."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor

from anger.features.pretrained import EmbeddedWeights, PretrainedFrontEnd
from anger.models.detector import Detector

# The name of an embedded tensor is this, the branch's index, a dot, and its name on the hub.
EMBEDDED_PREFIX = "pretrained."


def export_embedded_weights(
    detector: Detector, embed_all: bool
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config and the additional tensors to store.

    Args:
        detector: The detector.
        embed_all: Whether to embed all pretrained weights, or only those that were embedded in
            the file that `detector` came from.
    """
    config, tensors = detector.get_pinned_config(), {}
    for index, settings in enumerate(config["branches"].values()):
        frontend = detector.branches[index].frontend
        if isinstance(frontend, PretrainedFrontEnd) and (embed_all or frontend.embedded_weights):
            weights, identity = frontend.export_weights()
            settings["frontend"] |= identity
            for name, tensor in weights.items():
                tensors[f"{EMBEDDED_PREFIX}{index}.{name}"] = tensor.contiguous()
    return config, tensors


def attach_embedded_weights(detector: Detector, path: Path, tensor_names: Collection[str]) -> None:
    """Make each front end read its weights from `path`, if they are among `tensor_names`."""
    for index, branch in enumerate(detector.branches):
        prefix = f"{EMBEDDED_PREFIX}{index}."
        is_embedded = any(name.startswith(prefix) for name in tensor_names)
        if is_embedded and isinstance(branch.frontend, PretrainedFrontEnd):
            branch.frontend.embedded_weights = EmbeddedWeights(path.resolve(), prefix)
