"""Statistics of an utterance's cepstra, pitch and low-frequency spectrum, as one vector."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torchaudio.functional import melscale_fbanks

from anger.errors import check_integer
from anger.features.cepstral import CEPSTRA, split_into_frames
from anger.features.frontend import (
    FrontEnd,
    check_sample_rate,
    create_length_mask,
    fill_missing_lengths,
)
from anger.features.mfcc import LPMFCC, MFCC
from anger.torch_private import linear

_LONG_FRAME_SECONDS = 0.045  # resolves the harmonics of a low-pitched voice
_FFT_SECONDS = 0.064
_ENVELOPE_WIDTH_HZ = 150
_HARMONIC_RANGE_HZ = (50, 2500)
_REFERENCE_PITCH_HZ = 200
_PITCH_RANGE_OCTAVES = (-1.5, 1.5)  # relative to the reference pitch
_PITCH_CANDIDATE_COUNT = 73
_LOW_FILTER_BANK = (20, 600, 12)  # lower edge in Hz, upper edge in Hz, filter count
_STATIC_COUNT = CEPSTRA + 1  # the log energy is last
_CONTOUR_COUNT = 8
_INPUTS_PER_UNIT = 3
_ENERGY_EXPONENTS = (0, 0.5, 1.5)  # frame weights: uniform, by amplitude, and the peaks only
_LEVEL_CENTRES = (-4, -2, -0.5, 1)  # log energy relative to the utterance's mean energy
_PITCH_CENTRES = (-1.2, -0.6, 0, 0.6, 1.2)  # octaves
_CLEAN_ENERGY_DEVIATION = 1.15  # in noise, the log energy's standard deviation is below this
_STATISTIC_COUNT = 629  # without the random units
_CPU_GROUP_SAMPLES = 2**17
_GPU_GROUP_SAMPLES = 2**24


class Summary(FrontEnd):
    """Statistics of MFCCs, LP-MFCCs, pitch, voicing and a 20-600 Hz filter bank per utterance.

    The statistics are means, standard deviations, trends over time, means conditional on level
    and on pitch, and the mean outputs of fixed random ReLU units, which describe the distribution
    of the frames. They appear twice, multiplied by a clean-speech weight w and by 1 - w, so that
    a linear back end learns separate coefficients for clean and noisy speech; w is the last
    feature. That requires statistics near zero, hence the constant offsets and scales.

    The output is (batch, 1, features). It has no gradients, because the pitch is an argmax.

    Args:
        sample_rate: 8000 or 16000.
        units: The number of random ReLU units. There are `2 * (629 + units) + 1` features.
    """

    supports_gradients = False
    window: Tensor  # (long_frame_length,)
    envelope_weights: Tensor  # (bins, bins)
    candidate_octaves: Tensor  # (candidates,)
    harmonic_combs: Tensor  # (candidates, bins)
    low_filter_bank: Tensor  # (filters, bins)
    cepstral_scales: Tensor  # (39,): the typical standard deviation of each cepstral feature
    unit_weights: Tensor  # (units, 39 + contours)
    unit_biases: Tensor  # (units,)

    def __init__(self, sample_rate: int = 8000, units: int = 512) -> None:
        super().__init__()
        check_sample_rate(sample_rate)
        check_integer("frontend.units", units, 1, 8192)
        self.units = units
        self.mfcc, self.lp_mfcc = MFCC(sample_rate), LPMFCC(sample_rate)
        self.sample_rate, self.fft_size = sample_rate, round(_FFT_SECONDS * sample_rate)
        self.features = 2 * (_STATISTIC_COUNT + units) + 1
        bin_hz = torch.fft.rfftfreq(self.fft_size, 1 / sample_rate)
        envelope_weights = _compute_gaussian_weights(bin_hz, bin_hz, _ENVELOPE_WIDTH_HZ)
        octaves = torch.linspace(*_PITCH_RANGE_OCTAVES, _PITCH_CANDIDATE_COUNT)
        scales = torch.cat([4.5 * torch.arange(1, _STATIC_COUNT) ** -0.7, torch.tensor([2.0])])
        unit_weights, unit_biases = _create_random_units(units, self.mfcc.features + _CONTOUR_COUNT)
        constants = {
            "window": torch.hann_window(round(_LONG_FRAME_SECONDS * sample_rate), periodic=False),
            "envelope_weights": functional.normalize(envelope_weights, p=1),
            "candidate_octaves": octaves,
            "harmonic_combs": _create_harmonic_combs(_REFERENCE_PITCH_HZ * 2**octaves, bin_hz),
            "low_filter_bank": melscale_fbanks(len(bin_hz), *_LOW_FILTER_BANK, sample_rate).T,
            "cepstral_scales": torch.cat([scales, scales / 4, scales / 8]),
            "unit_weights": unit_weights,
            "unit_biases": unit_biases,
        }
        for name, values in constants.items():
            self.register_constant(name, values.float())

    def count_frames(self, lengths: Tensor) -> Tensor:
        return torch.ones_like(lengths)

    def compute_features(self, waveforms: Tensor, lengths: Tensor | None) -> Tensor:
        max_samples = _CPU_GROUP_SAMPLES if waveforms.is_cpu else _GPU_GROUP_SAMPLES
        return self.map_row_groups(self._compute_group, waveforms, lengths, max_samples)

    def estimate_pitch(self, power: Tensor) -> tuple[Tensor, Tensor]:
        """Map power spectra (..., bins) to octaves above 200 Hz and voicing strength, (...)."""
        magnitude = power.sqrt()
        fine_structure = magnitude / (linear(magnitude, self.envelope_weights) + 1e-4) - 1
        strength, candidate = linear(fine_structure, self.harmonic_combs).max(-1)
        return self.candidate_octaves[candidate], strength.clamp(min=0)

    def _compute_group(self, waveforms: Tensor, lengths: Tensor | None) -> Tensor:
        spectra = self.mfcc.compute_squared_spectra(self.mfcc.extract_frames(waveforms, lengths))
        mfcc, lp_mfcc = (
            frontend.postprocess_static_features(frontend.compute_static_features(spectra), lengths)
            for frontend in (self.mfcc, self.lp_mfcc)
        )
        frame_counts = self.mfcc.count_frames(fill_missing_lengths(lengths, waveforms))
        power = self._compute_long_spectra(waveforms, lengths)
        return self._pool_frames(mfcc, lp_mfcc, power, frame_counts)[:, None]

    def _compute_long_spectra(self, waveforms: Tensor, lengths: Tensor | None) -> Tensor:
        """Return the power (batch, frames, bins) of long frames centred on the cepstral frames."""
        frame_length, hop_length = self.mfcc.frame_length, self.mfcc.hop_length
        margin = (len(self.window) - frame_length) // 2
        frames = split_into_frames(waveforms, lengths, frame_length, hop_length, (margin, margin))
        squares = torch.view_as_real(torch.fft.rfft(frames * self.window, self.fft_size)).square_()
        return squares[..., 0] + squares[..., 1]

    def _pool_frames(
        self, mfcc: Tensor, lp_mfcc: Tensor, power: Tensor, frame_counts: Tensor
    ) -> Tensor:
        """Pool cepstra (batch, frames, 39) and spectra (batch, frames, bins) to (batch, features).

        Frame weights are (batch, sets, frames), and zero after `frame_counts` (batch,).
        """
        mask = create_length_mask(frame_counts, mfcc.shape[1])[:, None]
        energy = mfcc[..., CEPSTRA]
        mfcc, lp_mfcc = mfcc / self.cepstral_scales, lp_mfcc / self.cepstral_scales
        log_weights = energy.new_tensor(_ENERGY_EXPONENTS)[:, None] * energy[:, None]
        energy_weights = log_weights.where(mask, -torch.inf).softmax(2)
        uniform_weights, amplitude_weights = energy_weights[:, :1], energy_weights[:, 1:2]
        pitch, voicing = self.estimate_pitch(power)
        voiced_weights = (amplitude_weights * voicing[:, None] ** 3 + 1e-9) * mask
        voiced_weights = functional.normalize(voiced_weights, p=1, dim=2)

        last_index = frame_counts[:, None] - 1
        frame_index = torch.arange(mfcc.shape[1], device=mfcc.device).minimum(last_index)
        time = 2 * frame_index.float() / last_index.clamp(min=1) - 1

        def compute_difference(contour: Tensor, offset: int) -> Tensor:
            later = contour.gather(1, (frame_index + offset).minimum(last_index))
            return later - contour.gather(1, (frame_index - offset).clamp(min=0))

        level = energy - _compute_mean(energy.exp(), uniform_weights).log()
        intonation = 10 * voicing * (pitch - _compute_mean(pitch, voiced_weights)).clamp(-0.7, 0.7)
        contours = torch.stack(
            [
                intonation,
                8 * voicing - 2,
                compute_difference(intonation, 2),
                8 * compute_difference(voicing, 2),
                1.5 * pitch,
                compute_difference(energy, 5) / 2,
                1.7 * time,
                (level + 1) / 2,
            ],
            dim=2,
        )
        low_band = (linear(power, self.low_filter_bank) + 1e-4).log()
        low_band = (low_band - _compute_mean(low_band.mean(2), uniform_weights)[..., None]) / 2.5
        units = linear(torch.cat([lp_mfcc, contours], dim=2), self.unit_weights)
        level_weights = _compute_gaussian_weights(level.new_tensor(_LEVEL_CENTRES), level, 1)
        pitch_weights = _compute_gaussian_weights(pitch.new_tensor(_PITCH_CENTRES), pitch, 0.35)
        condition_weights = torch.cat([level_weights, 3 * voicing[:, None] * pitch_weights], dim=1)
        static, deltas, _ = mfcc.chunk(3, dim=2)
        conditioned = [static, deltas.abs(), contours[..., :2], contours[..., 2:4].abs()]
        statistics = [
            _compute_moments(mfcc, energy_weights),
            _compute_moments(low_band, energy_weights[:, :2]),
            _compute_moments(contours[..., :6], torch.cat([amplitude_weights, voiced_weights], 1)),
            _compute_trends(torch.cat([contours, static[..., :3]], dim=2), voiced_weights, time),
            _compute_conditional_means(
                torch.cat(conditioned, dim=2), condition_weights * mask, uniform_weights
            ),
            (amplitude_weights @ units.add_(self.unit_biases).relu_() + 0.05).log() + 1.3,
        ]
        vector = torch.cat([values.flatten(1) for values in statistics], dim=1)
        # `MFCC` has subtracted the mean of the log energy.
        energy_deviation = _compute_mean(energy.square(), uniform_weights).sqrt()
        clean_weight = torch.sigmoid(5 * (energy_deviation - _CLEAN_ENERGY_DEVIATION))
        return torch.cat([vector * clean_weight, vector * (1 - clean_weight), clean_weight], dim=1)


def _create_random_units(unit_count: int, input_count: int) -> tuple[Tensor, Tensor]:
    """Return sparse weights (units, inputs) with rows of unit norm, and biases (units,)."""
    # Stored models depend on these values, and numpy guarantees RandomState's stream.
    rng = np.random.RandomState(0)
    weights = rng.randn(unit_count, input_count)
    weights *= rng.rand(unit_count, input_count).argsort(1) < _INPUTS_PER_UNIT
    biases = rng.normal(-0.4, 0.6, unit_count)
    return functional.normalize(torch.tensor(weights).float()), torch.tensor(biases)


def _create_harmonic_combs(pitch_hz: Tensor, bin_hz: Tensor) -> Tensor:
    """Return weights (pitches, bins): positive at each pitch's harmonics, negative between."""
    low, high = _HARMONIC_RANGE_HZ
    taper = ((bin_hz > low) & (bin_hz < high)) / (bin_hz + 300).sqrt()
    return torch.cos(2 * torch.pi * bin_hz / pitch_hz[:, None]) * taper / taper.sum()


def _compute_gaussian_weights(centres: Tensor, values: Tensor, width: float) -> Tensor:
    """Return exp(-z² / 2), (..., centres, n), for `values` (..., n). Avoids slow subnormals."""
    distances = (values[..., None, :] - centres[:, None]) / width
    return (-0.5 * distances.square()).clamp(min=-30).exp()


def _compute_mean(contour: Tensor, weights: Tensor) -> Tensor:
    """Return the mean (batch, 1) of `contour` (batch, frames) under (batch, 1, frames) weights."""
    return (weights * contour[:, None]).sum(2)


def _compute_moments(frames: Tensor, weights: Tensor) -> Tensor:
    """Return the means and the log standard deviations, (batch, 2 * sets, features)."""
    means = weights @ frames
    variances = weights @ frames.square() - means.square()
    return torch.cat([means, (variances.clamp(min=0) + 0.01).log() / 2 + 0.2], dim=1)


def _compute_trends(frames: Tensor, weights: Tensor, time: Tensor) -> Tensor:
    """Return the slope, curvature, end and start (batch, 4, features) over `time` in ±1."""
    basis = torch.stack([time, time**2 - 1 / 3, (4 * time - 4).exp(), (-4 * time - 4).exp()], 1)
    return (basis * weights) @ (frames - weights @ frames)


def _compute_conditional_means(frames: Tensor, weights: Tensor, uniform_weights: Tensor) -> Tensor:
    """Return each weight set's mean minus the overall mean, then each set's mean weight."""
    # The 5 extra frames shrink the difference of a set with little weight towards 0.
    differences = weights @ (frames - uniform_weights @ frames) / (weights.sum(2, keepdim=True) + 5)
    occupancy = (weights * uniform_weights).sum(2)
    return torch.cat([differences.flatten(1), occupancy.sqrt() - 0.4], dim=1)
