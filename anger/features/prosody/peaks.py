"""Parabolic peak interpolation."""

import torch
from torch import Tensor


def interpolate_peaks(curves: Tensor, index: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Return the position and height of the parabola's vertex around `index` along `dim`."""
    left, middle, right = (curves.gather(dim, index + step) for step in (-1, 0, 1))
    slope = (right - left) / 2
    curvature = (2 * middle - left - right).clamp_min(torch.finfo(curves.dtype).tiny)
    shift = (slope / curvature).clamp(-0.5, 0.5)
    return index + shift, middle + slope * shift / 2
