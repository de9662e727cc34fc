"""Filters along the frame axis of (batch, frames, features). Padding does not affect them."""

import math

import torch
from torch import Tensor
from torch.nn import functional


def append_deltas(static: Tensor, mask: Tensor | None) -> Tensor:
    """Append deltas and delta-deltas.

    Args:
        static: (batch, frames, features).
        mask: (batch, frames, 1), False in the padding, or None if there is no padding.

    Returns:
        (batch, frames, 3 * features).
    """
    deltas = _compute_deltas(static, mask)
    return torch.cat([static, deltas, _compute_deltas(deltas, mask)], dim=2)


def _compute_deltas(frames: Tensor, mask: Tensor | None) -> Tensor:
    """Return the regression slope over five frames, repeating the first and the last frame."""
    first = frames.narrow(1, 0, 1)
    if mask is None:
        last = frames.narrow(1, -1, 1)
    else:
        last = frames.gather(1, (mask.sum(1, keepdim=True) - 1).expand(-1, 1, frames.shape[2]))
        frames = frames.where(mask, last)
    shifted = torch.cat([first, first, frames, last, last], dim=1).unfold(1, 5, 1).unbind(3)
    return (shifted[3] - shifted[1]).add_(shifted[4] - shifted[0], alpha=2).mul_(0.1)


def apply_rasta_filter(frames: Tensor, pole: float) -> Tensor:
    """Apply H(z) = 0.1 (2 + z⁻¹ - z⁻³ - 2 z⁻⁴) / (1 - pole z⁻¹) to (batch, frames, features).

    The filter starts in the steady state for the first frame.
    """
    padded = functional.pad(frames - frames[:, :1], (0, 0, 4, 0))
    output = 0.2 * (padded[:, 4:] - padded[:, :-4]) + 0.1 * (padded[:, 3:-1] - padded[:, 1:-3])
    # 1 / (1 - p z⁻¹) = (1 + p z⁻¹) (1 + p² z⁻²) (1 + p⁴ z⁻⁴) ..., truncated at rounding error.
    delay = 1
    while (gain := math.pow(pole, delay)) > torch.finfo(frames.dtype).eps:
        output = output.add(functional.pad(output, (0, 0, delay, 0))[:, :-delay], alpha=gain)
        delay *= 2
    return output
