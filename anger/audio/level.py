"""Detect silence, and normalise the level of speech."""

import numpy as np
import torch
from torch import Tensor

_MAX_SILENCE_RANGE = 3 / 32768
_TARGET_RMS = 0.05


def is_silent(samples: np.ndarray) -> bool:
    """Return whether (samples,) is empty or varies by no more than 16-bit dither."""
    return not len(samples) or np.ptp(samples) < _MAX_SILENCE_RANGE


def locate_audible_samples(samples: np.ndarray, trim_db: float) -> slice:
    """Return the range of (samples,) without the ends that are `trim_db` below the peak.

    Unlike a turn's boundaries, the result does not depend on where the VAD's frames fall.
    """
    amplitudes = np.abs(samples)
    audible = np.flatnonzero(amplitudes >= 10 ** (-trim_db / 20) * amplitudes.max())
    return slice(int(audible[0]), int(audible[-1]) + 1)


def normalise_level(samples: np.ndarray) -> np.ndarray:
    """Remove the mean of (samples,) and scale them to an RMS of 0.05 (-26 dBFS)."""
    return normalise_tensor_level(torch.from_numpy(samples)).numpy()


def normalise_tensor_level(samples: Tensor) -> Tensor:
    """Return `normalise_level` of a tensor, with gradients."""
    centred = samples.double()  # so that the order of summation does not change the result
    centred = centred - centred.mean()
    return (centred * (_TARGET_RMS / centred.square().mean().sqrt().clamp(min=1e-9))).to(samples)
