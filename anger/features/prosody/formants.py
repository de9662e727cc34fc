"""Formant frequencies and bandwidths, from the poles of a linear predictor."""

import math

import torch
from torch import Tensor

from anger.features.linear_prediction import solve_levinson_durbin
from anger.features.prosody.frames import BIN_HZ, split_into_blocks

FORMANT_COUNT = 4
# By sample rate: the upper edge of the modelled band in Hz, and the number of resonances in it.
FORMANT_BANDS = {8000: (4000, 4), 16000: (5500, 5)}
_PRE_EMPHASIS_HZ = 50
_BAND_MARGIN_HZ = 50  # a pole this close to a band edge models spectral tilt, not a formant
_ROOT_ITERATIONS = 32  # on speech, about one frame in 100,000 does not converge
_ROOT_TOLERANCE = 1e-3
_MAX_ROOT_STEP = 0.6  # the step diverges when two estimates are close


def estimate_formants(spectra: Tensor, sample_rate: int) -> tuple[Tensor, Tensor]:
    """Return frequencies and bandwidths (frames, 4) in Hz of power spectra (frames, bins).

    A missing formant is NaN.
    """
    max_hz, resonance_count = FORMANT_BANDS[sample_rate]
    autocorrelation = _compute_band_autocorrelation(spectra, max_hz, 2 * resonance_count)
    predictors = solve_levinson_durbin(autocorrelation).T.float()
    poles = torch.cat([find_roots(block.T).T for block in split_into_blocks(predictors, 4096)])
    frequencies = poles.angle() * (max_hz / math.pi)
    bandwidths = poles.abs().log().abs() * (2 * max_hz / math.pi)
    in_band = (frequencies > _BAND_MARGIN_HZ) & (frequencies < max_hz - _BAND_MARGIN_HZ)
    frequencies, order = frequencies.where(in_band, torch.inf).topk(FORMANT_COUNT, largest=False)
    found = frequencies.isfinite()
    return frequencies.where(found, torch.nan), bandwidths.gather(1, order).where(found, torch.nan)


def _compute_band_autocorrelation(spectra: Tensor, max_hz: int, order: int) -> Tensor:
    """Return the autocorrelation (order + 1, frames) after pre-emphasis, at a rate of 2 * max_hz.

    It is in float64, because the normal equations of band-limited speech are ill-conditioned.
    """
    bin_count = round(max_hz / BIN_HZ) + 1
    angles = torch.linspace(0, math.pi, bin_count, dtype=torch.float64, device=spectra.device)
    coefficient = math.exp(-math.pi * _PRE_EMPHASIS_HZ / max_hz)
    weights = 1 + coefficient**2 - 2 * coefficient * angles.cos()
    weights[:: bin_count - 1] /= 2  # the first and the last bin have no conjugate bin
    basis = (torch.arange(order + 1, device=spectra.device)[:, None] * angles).cos() * weights
    blocks = split_into_blocks(spectra[:, :bin_count], 256)
    autocorrelation = torch.cat([basis @ block.double().T for block in blocks], dim=1)
    return autocorrelation / autocorrelation[0]


def find_roots(coefficients: Tensor) -> Tensor:
    """Return the roots (order, frames) of monic polynomials (order + 1, frames).

    The highest power comes first. The Durand-Kerner iteration updates all roots at once, and is
    many times faster than the eigenvalues of companion matrices. An unconverged root is NaN.
    """
    order = len(coefficients) - 1
    # Conjugate-symmetric initial estimates could not converge to two different real roots.
    phases = (
        torch.arange(order, dtype=coefficients.dtype, device=coefficients.device) + 0.4
    ) / order
    coefficients = coefficients.contiguous() + 0j
    roots = (0.9 * torch.exp(2j * math.pi * phases))[:, None].repeat(1, coefficients.shape[1])
    for _ in range(_ROOT_ITERATIONS):
        value = roots + coefficients[1]
        for coefficient in coefficients[2:]:
            value = torch.addcmul(coefficient, value, roots)
        repeated_roots = torch.cat([roots, roots])
        denominator = roots - repeated_roots[1 : order + 1]
        for shift in range(2, order):
            denominator *= roots - repeated_roots[shift : shift + order]
        step = value / denominator
        torch.view_as_real(step).clamp_(-_MAX_ROOT_STEP, _MAX_ROOT_STEP)
        roots -= step
    return roots.where(step.abs() < _ROOT_TOLERANCE, torch.nan)
