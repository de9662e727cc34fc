"""Spectral approximations of the voice source, from each syllable's mean power spectrum."""

import torch
from torch import Tensor

from anger.features.prosody.frames import BIN_HZ, convert_to_decibels
from anger.features.prosody.segments import Segments

# The search radius around a frequency for its spectral peak, in units of F0.
_HARMONIC_RADIUS = 0.25
_FORMANT_RADIUS = 0.5  # always includes the nearest harmonic


def compute_voice_source(
    spectra: Tensor, f0: Tensor, frequencies: Tensor, bandwidths: Tensor, nuclei: Segments
) -> dict[str, Tensor]:
    """Return the seven voice source features (syllables,) by name.

    Args:
        spectra: (frames, bins), power spectra.
        f0: (frames,), in Hz.
        frequencies: (frames, formants), in Hz.
        bandwidths: (frames, formants), in Hz.
        nuclei: The frames, grouped by syllable.
    """
    mean_spectra = nuclei.sum(spectra) / nuclei.sizes[:, None]
    bin_hz = torch.arange(spectra.shape[1], dtype=spectra.dtype, device=spectra.device) * BIN_HZ
    mean_f0 = nuclei.mean(f0)

    def measure_peak_level(hz: Tensor, radius: float) -> Tensor:
        in_range = (bin_hz - hz[:, None]).abs() <= radius * mean_f0[:, None]
        level = convert_to_decibels((mean_spectra * in_range).amax(1))
        return level.where(hz.isfinite(), torch.nan)

    h1, h2 = (measure_peak_level(harmonic * mean_f0, _HARMONIC_RADIUS) for harmonic in (1, 2))
    a1, a2, a3 = (measure_peak_level(hz, _FORMANT_RADIUS) for hz in nuclei.mean(frequencies).T[:3])
    return {
        "open quotient": h1 - h2,
        "glottal opening": h1 - a1,
        "amplitude of voicing": h1,
        "rate of closure": h1 - a3,
        "skewness": h1 - a2,
        "completeness of closure": nuclei.mean(bandwidths[:, 0]),
        "logANAQ": a3 + 20 * mean_f0.log10(),
    }
