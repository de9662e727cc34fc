"""Jitter and shimmer, from four consecutive glottal cycles around each voiced frame.

The cycles are located independently for each frame, so all frames are processed in parallel.
"""

import math

import torch
from torch import Tensor

from anger.features.prosody.frames import Frames, split_into_blocks
from anger.features.prosody.peaks import interpolate_peaks
from anger.features.prosody.pitch import MIN_PITCH_HZ
from anger.features.prosody.segments import Segments

_TEMPLATE_SECONDS = 0.004  # centred on a pulse; limited to one period
# A pulse is searched within the smaller of these distances from the position that F0 predicts.
_SEARCH_SECONDS = 0.001
_SEARCH_PERIODS = 0.2
_MIN_CORRELATION = 0.5  # between a cycle and the template


def compute_perturbation(
    frames: Frames, centres: Tensor, f0: Tensor, nuclei: Segments
) -> dict[str, Tensor]:
    """Return jitter and shimmer (syllables,) as fractions, given voiced frames' centres and F0."""
    periods = frames.sample_rate / f0
    blocks = zip(split_into_blocks(centres, 1024), split_into_blocks(periods, 1024), strict=True)
    pulses = [_locate_pulses(frames, *block) for block in blocks]
    times, amplitudes = (torch.cat(parts) for parts in zip(*pulses, strict=True))

    def compute_relative_second_difference(values: Tensor) -> Tensor:
        return nuclei.mean(values.diff(n=2).abs().mean(1)) / nuclei.mean(values.mean(1))

    return {
        "jitter": compute_relative_second_difference(times.diff()),
        "shimmer": compute_relative_second_difference(amplitudes),
    }


def _locate_pulses(frames: Frames, centres: Tensor, periods: Tensor) -> tuple[Tensor, Tensor]:
    """Return the times in samples and the amplitudes (frames, 4) of consecutive pulses, or NaN.

    The waveform around one pulse is the template; the others are at its correlation peaks.
    """
    width = round(_TEMPLATE_SECONDS * frames.sample_rate) - 1
    radius = round(_SEARCH_SECONDS * frames.sample_rate)
    expected = (torch.arange(-1, 3, device=frames.device)[:, None] * periods).round().long()
    pulses = _find_largest_peak(frames, centres, periods) + expected  # (pulse, frames)
    samples = frames.gather_samples(pulses.flatten(), width + 2 * radius).unflatten(0, pulses.shape)
    samples = samples.permute(2, 0, 1).contiguous()  # (sample, pulse, frames)

    phase = _create_offsets(width, frames.device)[:, None] / periods.clamp_max(width + 1)
    taper = (math.pi * phase.clamp(-0.5, 0.5)).cos().square()
    products = _cross_correlate(samples, samples[radius:-radius, 1] * taper)
    norms = _cross_correlate(samples.square(), taper).sqrt_().clamp_min_(1e-20)
    correlation = products / (norms * norms[radius, 1])  # (shift, pulse, frames)

    distances = _create_offsets(2 * radius - 1, frames.device).abs()
    in_range = (distances[:, None] <= _SEARCH_PERIODS * periods).float()
    best = (correlation[1:-1] + 2 * in_range[:, None]).max(0, keepdim=True).indices + 1
    shifts, heights = interpolate_peaks(correlation, best, 0)
    # A shift of half a sample means that the peak is outside the search range.
    is_valid = ((heights > _MIN_CORRELATION) & ((shifts - best).abs() < 0.5)).all(1)
    times, amplitudes = expected + shifts[0], norms.gather(0, best)[0]
    return times.where(is_valid, torch.nan).T, amplitudes.where(is_valid, torch.nan).T


def _find_largest_peak(frames: Frames, centres: Tensor, periods: Tensor) -> Tensor:
    """Return the index (frames,) of the largest absolute sample in the period before `centres`."""
    width = frames.sample_rate // MIN_PITCH_HZ
    midpoints = centres - (periods / 2).long()
    offsets = _create_offsets(width, frames.device)
    weights = (periods[:, None] / 2 - offsets.abs()).clamp_(0, 1)
    magnitudes = frames.gather_samples(midpoints, width).abs_().mul_(weights)
    return midpoints + offsets[magnitudes.max(1).indices]


def _create_offsets(width: int, device: torch.device) -> Tensor:
    return torch.arange(width, device=device) - width // 2


def _cross_correlate(samples: Tensor, weights: Tensor) -> Tensor:
    """Correlate (sample, pulse, frames) with each frame's `weights` (tap, frames) at every shift.

    The loop is faster than a grouped convolution, and its rounding is independent of batch size.
    """
    shift_count = len(samples) - len(weights) + 1
    total = torch.zeros_like(samples[:shift_count])
    for tap, weight in enumerate(weights):
        total.addcmul_(samples[tap : tap + shift_count], weight)
    return total
