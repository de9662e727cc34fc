"""Named statistics of each syllable's F0, intensity and formants."""

import torch
from torch import Tensor

from anger.features.prosody.frames import FRAME_RATE
from anger.features.prosody.segments import Segments

QUANTILE_LEVELS = (0.1, 0.25, 0.5, 0.75, 0.9)
# The largest differences between consecutive frames that count as static.
_STATIC_F0_HZ = 1.0
_STATIC_INTENSITY_DB = 0.5


def compute_f0_statistics(f0: Tensor, nuclei: Segments) -> dict[str, Tensor]:
    """Return statistics (syllables,) of `f0` (frames,), before and after linear detrending."""
    statistics = _compute_contour_statistics("F0", f0, nuclei, _STATIC_F0_HZ)
    detrended = f0 - statistics["F0 slope"][nuclei.ids] * _compute_centred_time(nuclei)
    return statistics | _compute_dispersion("detrended F0", detrended, nuclei)[0]


def compute_intensity_statistics(intensity: Tensor, syllables: Segments) -> dict[str, Tensor]:
    """Return statistics (syllables,) of `intensity` (frames,)."""
    return _compute_contour_statistics("intensity", intensity, syllables, _STATIC_INTENSITY_DB)


def compute_formant_statistics(
    frequencies: Tensor, bandwidths: Tensor, nuclei: Segments
) -> dict[str, Tensor]:
    """Return statistics (syllables,) of `frequencies` and `bandwidths` (frames, formants)."""
    statistics = {
        "mean": nuclei.mean(frequencies),
        "std": nuclei.std(frequencies),
        "bandwidth median": nuclei.compute_quantiles(bandwidths, (0.5,))[0],
    }
    return {
        f"F{number} {name}": column
        for name, values in statistics.items()
        for number, column in enumerate(values.T, 1)
    }


def _compute_contour_statistics(
    name: str, contour: Tensor, segments: Segments, static_threshold: float
) -> dict[str, Tensor]:
    dispersion, minimum, maximum = _compute_dispersion(name, contour, segments)
    time = _compute_centred_time(segments)
    slope = segments.sum(time * segments.subtract_mean(contour)) / segments.sum(time.square())
    delta = segments.compute_differences(contour)
    relative_positions = segments.compute_positions() / (segments.sizes - 1)[segments.ids]

    def locate_extremum(extremum: Tensor) -> Tensor:
        return segments.mean(relative_positions.where(contour == extremum[segments.ids], torch.nan))

    def compute_fraction(mask: Tensor) -> Tensor:
        return segments.sum(mask.float()) / (segments.sizes - 1)

    return {
        f"{name} minimum": minimum,
        f"{name} maximum": maximum,
        f"{name} mean": segments.mean(contour),
        **dispersion,
        f"{name} slope": slope,
        # Absolute values, because signed differences sum to the last value minus the first.
        f"mean delta {name}": segments.mean(delta.abs()),
        f"mean delta-delta {name}": segments.mean(segments.compute_differences(delta).abs()),
        f"relative position of {name} minimum": locate_extremum(minimum),
        f"relative position of {name} maximum": locate_extremum(maximum),
        f"fraction {name} rise": compute_fraction(delta > static_threshold),
        f"fraction {name} static": compute_fraction(delta.abs() <= static_threshold),
        f"fraction {name} fall": compute_fraction(delta < -static_threshold),
    }


def _compute_dispersion(
    name: str, contour: Tensor, segments: Segments
) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """Return the range, standard deviation and quantiles by name, the minimum and the maximum."""
    minimum, *quantiles, maximum = segments.compute_quantiles(contour, (0, *QUANTILE_LEVELS, 1))
    statistics = {f"{name} range": maximum - minimum, f"{name} std": segments.std(contour)}
    statistics |= {f"{name} quantile {number}": value for number, value in enumerate(quantiles, 1)}
    return statistics, minimum, maximum


def _compute_centred_time(segments: Segments) -> Tensor:
    """Return each frame's time (frames,) in seconds from the centre of its segment."""
    return segments.subtract_mean(segments.compute_positions()) / FRAME_RATE
