"""F0 by the autocorrelation method of Boersma (1993), and intensity."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from anger.features.prosody.frames import BIN_HZ, Frames, convert_to_decibels, split_into_blocks
from anger.features.prosody.peaks import interpolate_peaks
from anger.features.prosody.viterbi import find_best_path

MIN_PITCH_HZ = 75
MAX_PITCH_HZ = 600
_CANDIDATE_COUNT = 6
# Lags per second at both sample rates. At 8000, interpolation would underestimate sharp peaks.
_LAG_RATE = 16000
_MIN_LAG = _LAG_RATE // MAX_PITCH_HZ
_MAX_LAG = _LAG_RATE // MIN_PITCH_HZ
# Praat's default settings, in units of correlation.
_VOICING_THRESHOLD = 0.45
_SILENCE_THRESHOLD = 0.03
_OCTAVE_COST = 0.01
_OCTAVE_JUMP_COST = 0.35
_VOICING_CHANGE_COST = 0.14
_INVALID_STRENGTH = -1e3


def estimate_pitch_and_intensity(frames: Frames) -> tuple[Tensor, Tensor]:
    """Return F0 in Hz (0 if unvoiced) and intensity in dB; both (batch, frames), 0 in padding."""
    window_spectrum = torch.fft.rfft(frames.window, round(frames.sample_rate / BIN_HZ))
    window_correlation = _compute_autocorrelation(window_spectrum.abs().square())
    results = []
    for centres in split_into_blocks(frames.centres, 256):
        spectra = frames.compute_power_spectra(centres)
        candidates = _find_candidates(_compute_autocorrelation(spectra) / window_correlation)
        results.append((*candidates, spectra.sum(1)))
    lags, strengths, power = (torch.cat(parts) for parts in zip(*results, strict=True))
    unvoiced_strength = _compute_unvoiced_strength(frames.peaks)[..., None]
    f0 = _select_candidates(
        frames.unpack_rows(_LAG_RATE / lags, MIN_PITCH_HZ),
        frames.unpack_rows(strengths, _INVALID_STRENGTH) - unvoiced_strength,
    )
    return f0, frames.unpack_rows(convert_to_decibels(power), 0)


def _compute_autocorrelation(spectra: Tensor) -> Tensor:
    """Map power spectra (..., bins) to (..., lags), with 1 at lag 0 unless the frame is silent."""
    correlation = torch.fft.irfft(spectra, round(_LAG_RATE / BIN_HZ))[..., : _MAX_LAG + 2]
    return correlation / correlation[..., :1].clamp_min(1e-20)


def _find_candidates(correlation: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lags and strengths (frames, candidates) of the highest peaks of (frames, lags)."""
    lags = torch.arange(_MIN_LAG, _MAX_LAG + 1, dtype=correlation.dtype, device=correlation.device)
    centre = correlation[:, _MIN_LAG:-1]
    neighbour = torch.maximum(correlation[:, _MIN_LAG - 1 : -2], correlation[:, _MIN_LAG + 1 :])
    # A float mask is several times faster here than a boolean one.
    is_below_neighbour = neighbour.sub_(centre).clamp_min_(0).sign_()
    scores = (centre - _compute_octave_cost(lags)).add_(is_below_neighbour, alpha=_INVALID_STRENGTH)
    top_scores, index = scores.topk(_CANDIDATE_COUNT)
    lags, heights = interpolate_peaks(correlation, index + _MIN_LAG, 1)
    # Division by the window's autocorrelation can exceed 1 where the level changes quickly.
    heights = torch.where(heights > 1, 1 / heights, heights)
    strengths = heights - _compute_octave_cost(lags)
    return lags, strengths.where(top_scores > 0, _INVALID_STRENGTH)


def _compute_octave_cost(lags: Tensor) -> Tensor:
    """Penalise long lags, because every multiple of the period is also a correlation peak."""
    return _OCTAVE_COST * (lags * (MAX_PITCH_HZ / _LAG_RATE)).log2()


def _compute_unvoiced_strength(peaks: Tensor) -> Tensor:
    """Return the unvoiced candidate's strength (batch, frames), which is higher in silence."""
    relative_peaks = peaks / peaks.amax(1, keepdim=True).clamp_min(1e-20)
    silence_bonus = 2 - relative_peaks * ((1 + _VOICING_THRESHOLD) / _SILENCE_THRESHOLD)
    return _VOICING_THRESHOLD + silence_bonus.clamp_min(0)


def _select_candidates(frequencies: Tensor, strengths: Tensor) -> Tensor:
    """Return the frequencies (batch, frames) on the best path through (batch, frames, candidates).

    `strengths` are relative to the unvoiced candidate, state 0, so padding adds 0 to a path.
    """
    octaves = pad(frequencies.log2().permute(2, 0, 1), (1, 1, 0, 0, 1, 0)).contiguous()
    emission_scores = pad(strengths.permute(2, 0, 1), (0, 1, 0, 0, 1, 0)).contiguous()
    scores = (octaves[:, None, :, :-1] - octaves[None, :, :, 1:]).abs_().mul_(-_OCTAVE_JUMP_COST)
    scores[0, 1:] = scores[1:, 0] = -_VOICING_CHANGE_COST
    states = find_best_path(scores.add_(emission_scores))[:, 1:-1]
    return pad(frequencies, (1, 0)).gather(2, states[..., None])[..., 0]
