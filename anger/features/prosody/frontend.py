"""The prosodic front end: features of each pseudo-syllable, averaged over the utterance."""

import torch
from torch import Tensor

from anger.features.frontend import FrontEnd, check_sample_rate, fill_missing_lengths
from anger.features.prosody.formants import estimate_formants
from anger.features.prosody.frames import Frames, split_into_blocks
from anger.features.prosody.names import FEATURE_NAMES, FEATURE_SETS
from anger.features.prosody.perturbation import compute_perturbation
from anger.features.prosody.pitch import estimate_pitch_and_intensity
from anger.features.prosody.statistics import (
    compute_f0_statistics,
    compute_formant_statistics,
    compute_intensity_statistics,
)
from anger.features.prosody.syllables import Syllables
from anger.features.prosody.voice_source import compute_voice_source


class Prosody(FrontEnd):
    """F0, intensity, formant, voice source and duration features, as one vector per utterance.

    The output is (batch, 1, 68). A feature that cannot be measured is 0; without a voiced
    segment, that applies to all but the two silence durations. The module has no gradients and
    cannot be traced, because its tensors' shapes depend on the number of voiced frames.

    Args:
        sample_rate: 8000 or 16000.
    """

    names: tuple[str, ...] = FEATURE_NAMES
    sets: dict[str, list[int]] = FEATURE_SETS
    features = len(FEATURE_NAMES)
    supports_gradients = False
    supports_tracing = False

    def __init__(self, sample_rate: int = 8000) -> None:
        super().__init__()
        check_sample_rate(sample_rate)
        self.sample_rate = sample_rate

    def count_frames(self, lengths: Tensor) -> Tensor:
        return torch.ones_like(lengths)

    def compute_features(self, waveforms: Tensor, lengths: Tensor | None) -> Tensor:
        frames = Frames(waveforms, fill_missing_lengths(lengths, waveforms), self.sample_rate)
        f0, intensity = estimate_pitch_and_intensity(frames)
        syllables = Syllables(f0, intensity)

        pooled = dict.fromkeys(self.names, f0.new_zeros(len(waveforms)))
        if syllables.nuclei.count:
            features = _compute_syllable_features(frames, f0, intensity, syllables)
            means = syllables.utterances.mean(torch.stack(list(features.values()), 1))
            pooled = dict(zip(features, means.T, strict=True))
        pooled |= syllables.compute_durations()
        return torch.stack([pooled[name] for name in self.names], 1).nan_to_num()[:, None]


def _compute_syllable_features(
    frames: Frames, f0: Tensor, intensity: Tensor, syllables: Syllables
) -> dict[str, Tensor]:
    """Return each feature (syllables,) by name, given `f0` and `intensity` (batch, frames)."""
    nuclei = syllables.nuclei
    f0 = f0[syllables.nucleus_indices]
    centres = frames.unpack_rows(frames.centres, 0)[syllables.nucleus_indices]
    blocks = split_into_blocks(centres, 256)
    spectra = torch.cat([frames.compute_power_spectra(block) for block in blocks])
    frequencies, bandwidths = estimate_formants(spectra, frames.sample_rate)
    return (
        compute_f0_statistics(f0, nuclei)
        | compute_intensity_statistics(intensity[syllables.span_indices], syllables.spans)
        | compute_formant_statistics(frequencies, bandwidths, nuclei)
        | compute_voice_source(spectra, f0, frequencies, bandwidths, nuclei)
        | compute_perturbation(frames, centres, f0, nuclei)
    )
