"""The front ends of Pohjalainen and Alku (2013): MFCCs from the FFT or from linear prediction."""

import torch
from torch import Tensor

from anger.errors import check_integer
from anger.features.cepstral import CEPSTRA, POWER_FLOOR, CepstralFrontEnd, round_up_to_power_of_two
from anger.features.filter_bank import BandedFilterBank
from anger.features.linear_prediction import solve_levinson_durbin
from anger.torch_private import linear

_MAX_DEFAULT_FILTERS = 40
_MAX_ORDER = 512


class MFCC(CepstralFrontEnd):
    """Mel-frequency cepstral coefficients of Hamming frames, with deltas.

    The `3 * (cepstra + 1)` features, by default 39, are c1, c2, ... and the log energy, then their
    deltas and delta-deltas. The log energy has zero mean over the utterance. Frames are zero-padded
    to a power of two. See `FrontEnd.forward` for the shapes.

    Args:
        sample_rate: The sample rate of the waveforms, in Hz.
        filters: The number of mel filters; by default 24 at 8 kHz, 40 from 16 kHz, and at least
            `cepstra + 1`.
        window_seconds: The length of a frame, which is rounded to whole samples.
        hop_seconds: The time between frames, which is rounded likewise.
        cepstra: The number of cepstral coefficients after c0.
    """

    static_weights: Tensor  # (filters + 1, cepstra + 1)

    def __init__(
        self,
        sample_rate: int = 16000,
        filters: int | None = None,
        *,
        window_seconds: float = 0.025,
        hop_seconds: float = 0.01,
        cepstra: int = CEPSTRA,
    ) -> None:
        super().__init__(sample_rate, window_seconds, hop_seconds, cepstra)
        if filters is None:
            filters = max(cepstra + 1, min(8 + sample_rate // 500, _MAX_DEFAULT_FILTERS))
        self.register_transforms(
            round_up_to_power_of_two(self.frame_length), filters, 0, sample_rate / 2
        )

    def register_transforms(self, fft_size: int, filters: int, low: float, high: float) -> None:
        super().register_transforms(fft_size, filters, low, high)
        # With a filter added at each edge, the energies sum to fft_size / 2 times the frame energy.
        total = _create_autocorrelation_weights(1, self.fft_size) * self.fft_size / 2
        remainder = total.to(self.dtype) - self.filter_bank.sum(0)
        remainder *= remainder.abs() > 1e-4
        is_low = torch.arange(remainder.shape[1]) < self.fft_size // 4
        weights = torch.cat([remainder * is_low, self.filter_bank, remainder * ~is_low])
        self.energy_filters = BandedFilterBank(weights, total_scale=2 / self.fft_size)
        # The DCT without c0, and the identity for the frame's log energy.
        self.register_constant("static_weights", torch.block_diag(self.dct[1:].T, torch.ones(1)))

    def compute_static_features(self, squared_spectra: Tensor) -> Tensor:
        energies = self.energy_filters(squared_spectra)
        return self._convert_energies(energies[1:]).unflatten(0, squared_spectra.shape[:2])

    def normalise_static_features(self, static: Tensor, mask: Tensor | None) -> Tensor:
        energy = static[..., -1:]
        if mask is None:
            energy -= energy.mean(1, keepdim=True)
        else:
            energy -= energy.where(mask, 0).sum(1, keepdim=True) / mask.sum(1, keepdim=True)
        return static

    def _convert_energies(self, energies: Tensor) -> Tensor:
        """Map the filters' energies and the frame's, (filters + 1, frames), to static features."""
        return energies.T.clamp(min=POWER_FLOOR).log_() @ self.static_weights.to(energies.dtype)


class LPMFCC(MFCC):
    """`MFCC` with each frame's all-pole spectrum 1 / |A|² instead of its FFT power spectrum.

    Args:
        sample_rate: See `MFCC`.
        filters: See `MFCC`.
        order: The order of the linear predictor; by default 4 plus the sample rate in kHz.
        window_seconds: See `MFCC`.
        hop_seconds: See `MFCC`.
        cepstra: See `MFCC`.
    """

    autocorrelation_weights: Tensor  # (order + 1, bins), float64
    fourier_basis: Tensor  # (2 * bins, order + 1): cosines, then sines

    def __init__(
        self,
        sample_rate: int = 16000,
        filters: int | None = None,
        order: int | None = None,
        *,
        window_seconds: float = 0.025,
        hop_seconds: float = 0.01,
        cepstra: int = CEPSTRA,
    ) -> None:
        super().__init__(
            sample_rate,
            filters,
            window_seconds=window_seconds,
            hop_seconds=hop_seconds,
            cepstra=cepstra,
        )
        self.order = 4 + sample_rate // 1000 if order is None else order
        check_integer("frontend.order", self.order, 1, min(self.frame_length - 1, _MAX_ORDER))
        # With less padding, the FFT's circular autocorrelation would alias.
        fft_size = round_up_to_power_of_two(self.frame_length + self.order)
        if fft_size > self.fft_size:
            self.register_transforms(fft_size, self.filters, self.low, self.high)
        angles = _compute_dft_angles(self.order + 1, self.fft_size)
        # In float32, the normal equations of a sharply peaked spectrum are unstable.
        weights = _create_autocorrelation_weights(self.order + 1, self.fft_size)
        self.register_constant("autocorrelation_weights", weights)
        basis = torch.cat([angles.cos(), angles.sin()], dim=1).T
        self.register_constant("fourier_basis", basis.to(self.dtype))

    def compute_static_features(self, squared_spectra: Tensor) -> Tensor:
        dtype = squared_spectra.dtype
        power = (squared_spectra[..., 0::2] + squared_spectra[..., 1::2]).double().flatten(0, 1)
        autocorrelation = (power @ self.autocorrelation_weights.T).T.contiguous()  # (lags, frames)
        coefficients = solve_levinson_durbin(autocorrelation).to(dtype)
        real, imaginary = linear(self.fourier_basis.to(dtype), coefficients.T).chunk(2)
        # The predictor's gain is omitted: it would only change c0, which is discarded.
        inverse_spectra = real.square().addcmul_(imaginary, imaginary).clamp_(min=POWER_FLOOR)
        energies = linear(self.filter_bank.to(dtype), inverse_spectra.reciprocal_().T)
        static = self._convert_energies(torch.cat([energies, autocorrelation[:1].to(dtype)]))
        return static.unflatten(0, squared_spectra.shape[:2])


def _compute_dft_angles(lag_count: int, fft_size: int) -> Tensor:
    """Return the phase (lags, bins) of each lag at each bin of a real FFT, in float64."""
    bins = torch.arange(fft_size // 2 + 1, dtype=torch.float64)
    return torch.arange(lag_count)[:, None] * bins * (2 * torch.pi / fft_size)


def _create_autocorrelation_weights(lag_count: int, fft_size: int) -> Tensor:
    """Return the linear map (lags, bins) from a one-sided power spectrum to autocorrelation."""
    weights = _compute_dft_angles(lag_count, fft_size).cos() / fft_size
    weights[:, 1:-1] *= 2
    return weights
