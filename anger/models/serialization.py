"""The model file: a detector's tensors as safetensors, with its configuration in the header."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from anger.errors import AngerError
from anger.files import write_bytes
from anger.models.detector import Detector
from anger.models.embedded_weights import (
    EMBEDDED_PREFIX,
    attach_embedded_weights,
    export_embedded_weights,
)
from anger.pretrained import SHIPPED_MODELS, locate_model

FORMAT_VERSION = 2
_HEADER_KEY = "anger"
_FORMAT_1_ANGER_LABELS = {"anger", "angry", "negative", "frustrated", "1", "true"}


def save_model(detector: Detector, path: str | Path) -> None:
    """Write `detector` to `path` atomically."""
    write_bytes(Path(path), serialise_model(detector))


def serialise_model(detector: Detector, embed_weights: bool = False) -> bytes:
    """Return the content of the model file of `detector`.

    It includes pretrained weights with `embed_weights`, or if they came from a model file.
    """
    config, embedded_tensors = export_embedded_weights(detector, embed_weights)
    header = {
        "format": FORMAT_VERSION,
        "detector": config,
        "target": {"name": detector.target_name, "labels": detector.target_labels},
        "provenance": detector.provenance,
    }
    # Copies, because safetensors refuses the tied weights that a plug-in may have.
    tensors = {name: x.cpu().contiguous().clone() for name, x in detector.state_dict().items()}
    return safetensors.torch.save(tensors | embedded_tensors, {_HEADER_KEY: json.dumps(header)})


def load_model(model: str | Path, device: str | torch.device = "cpu") -> Detector:
    """Read a model file of any released format. Nothing in the file is run or imported.

    Args:
        model: A file, a directory with `model.safetensors`, or the name of a shipped model.
        device: The device of the returned detector.
    """
    if not (path := locate_model(model)).is_file():
        shipped = " and ".join(SHIPPED_MODELS)
        raise AngerError(f"{path}: no such model file; the shipped models are {shipped}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads(file.metadata()[_HEADER_KEY])
            names = file.keys()
            tensors = {n: file.get_tensor(n) for n in names if not n.startswith(EMBEDDED_PREFIX)}
        if header["format"] > FORMAT_VERSION:
            raise AngerError(
                f"its format is version {header['format']}, and this release reads up to "
                f"{FORMAT_VERSION}: upgrade anger"
            )
        if header["format"] == 1:
            _migrate_format_1(header)
        detector = Detector(**header["detector"])
        detector.provenance = dict(header["provenance"])
        labels = header["target"]["labels"]
        detector.target_labels = labels and [str(label) for label in labels]
        detector.target_name = str(header["target"]["name"])
        detector.load_state_dict(tensors)
        attach_embedded_weights(detector, path, names)
        if not all(tensor.isfinite().all() for tensor in tensors.values()):
            raise AngerError("the file is damaged: some values are NaN or infinite")
    except AngerError as error:
        raise AngerError(f"{path}: {error}") from error
    except Exception as error:  # a malformed header can raise any exception
        raise AngerError(f"{path}: not an anger model file, or a damaged one") from error
    return detector.requires_grad_(False).eval().to(device)


def _migrate_format_1(header: dict[str, Any]) -> None:
    """Add in place what format 1 left implicit. Pretrained weights default to its revisions."""
    # Format 1 names its target only in a description: "angry: sadness (62); not angry: ...".
    description = header["provenance"].get("labels", "").partition("; not angry: ")[0]
    labels = re.findall(r"(?:^angry: |, )(.+?) \([\d,]+\)", description)
    is_anger = not labels or _FORMAT_1_ANGER_LABELS.intersection(labels)
    header["target"] = {
        "name": "angry" if is_anger else "/".join(labels),
        "labels": None if _FORMAT_1_ANGER_LABELS.issuperset(labels) else labels,
    }
    for branch in header["detector"]["branches"].values():
        if branch["backend"].get("kind") == "gmm":
            branch["backend"]["schedule"] = "plain"
        elif branch["frontend"].get("kind") in ("mfcc", "lp_mfcc", "rasta_mfcc"):
            branch["backend"]["pooling"] = "endpoints"
