"""Defaults for the modules of plug-ins, and hooks that check their outputs and stored tensors."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anger.errors import AngerError, check_integer
from anger.features.frontend import FrontEnd


def prepare_front_end(frontend: FrontEnd, kind: str, sample_rate: int) -> FrontEnd:
    """Freeze a newly constructed front end of a plug-in, and add the checks."""
    label = f"frontend {kind}"
    check_integer(f"{label}: self.features", getattr(frontend, "features", None), 1, 2**24)
    frontend.sample_rate = sample_rate
    frontend.register_forward_hook(partial(_check_features, label), with_kwargs=True)
    frontend.register_load_state_dict_pre_hook(partial(_check_stored_tensors, label))
    return frontend.requires_grad_(False).eval()


def prepare_back_end(backend: Any, kind: str, classes: int | None) -> Any:
    """Give any `nn.Module` the attributes of a `BackEnd`, and add the checks."""
    label = f"backend {kind}"
    backend.training_stages = getattr(backend, "training_stages", ()) or ("gradient_descent",)
    backend.supports_references = getattr(backend, "supports_references", False)
    backend.classes = classes
    backend.register_forward_hook(partial(_check_scores, label))
    backend.register_load_state_dict_pre_hook(partial(_check_stored_tensors, label))
    return backend.eval()


def _check_features(
    label: str, frontend: FrontEnd, arguments: tuple, keywords: dict[str, Any], features: Tensor
) -> None:
    waveforms = arguments[0] if arguments else keywords["waveforms"]
    batch_size, sample_count = len(waveforms), len(waveforms[0]) if len(waveforms) else 0
    frame_count = features.shape[1] if features.ndim > 1 else 0
    if type(frontend).count_frames is not FrontEnd.count_frames and batch_size:
        frame_count = int(frontend.count_frames(torch.tensor([sample_count])))
    expected = (batch_size, frame_count, frontend.features)
    if features.shape != expected or not frame_count:
        raise AngerError(
            f"{label} returned the shape {tuple(features.shape)} for {sample_count:,} samples; "
            f"expected (batch, frames, features) = {expected}, with at least one frame"
        )
    if not features.isfinite().all():
        raise AngerError(f"{label} returned NaN or infinite features; is there a log of 0?")


def _check_scores(label: str, backend: Any, arguments: tuple, scores: object) -> None:
    batch_size = len(arguments[1])
    expected = (batch_size,) if backend.classes is None else (batch_size, backend.classes)
    actual = tuple(scores.shape) if isinstance(scores, Tensor) else type(scores).__name__
    if not isinstance(scores, Tensor) or actual != expected:
        axes = "(batch,)" if backend.classes is None else "(batch, classes)"
        raise AngerError(f"{label} returned {actual}; expected a tensor {axes} = {expected}")
    if not scores.isfinite().all():
        hint = "; if training diverged, lower gradient.rate" * backend.training
        raise AngerError(f"{label} returned NaN or infinite scores{hint}")


def _check_stored_tensors(
    label: str, module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    expected = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    stored = {
        k.removeprefix(prefix): tuple(v.shape) for k, v in state.items() if k.startswith(prefix)
    }
    for name in sorted(expected | stored):
        if expected.get(name) != stored.get(name):
            raise AngerError(
                f"{label} has changed since training: its tensor {name} is "
                f"{expected.get(name, 'absent')}, and the stored one {stored.get(name, 'absent')}"
            )
