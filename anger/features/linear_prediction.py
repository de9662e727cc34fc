"""Linear prediction by the autocorrelation method."""

import torch
from torch import Tensor

# Added to lag 0, so that digital silence and pure tones still give a stable filter.
_ABSOLUTE_NOISE_FLOOR = 1e-10
_RELATIVE_NOISE_FLOOR = 1e-9


def solve_levinson_durbin(autocorrelation: Tensor) -> Tensor:
    """Solve the normal equations of many frames at once by the Levinson-Durbin recursion.

    Args:
        autocorrelation: (order + 1, ...). The lag is the first axis, so that each step of the
            recursion reads contiguous rows.

    Returns:
        The coefficients (order + 1, ...) of the inverse filter A(z) = 1 + a[1] z⁻¹ + ...
    """
    error = autocorrelation[0] * (1 + _RELATIVE_NOISE_FLOOR) + _ABSOLUTE_NOISE_FLOOR
    coefficients = torch.zeros_like(autocorrelation)
    coefficients[0] = 1
    for order in range(1, autocorrelation.shape[0]):
        # `flip` copies, so the in-place update does not invalidate what autograd saves.
        reversed_coefficients = coefficients[:order].flip(0)
        residual = (reversed_coefficients * autocorrelation[1 : order + 1]).sum(0)
        reflection = (-residual / error).clamp_(-1 + 1e-7, 1 - 1e-7)
        coefficients[1 : order + 1].addcmul_(reversed_coefficients, reflection)
        error = error * (1 - reflection.square())
    return coefficients
