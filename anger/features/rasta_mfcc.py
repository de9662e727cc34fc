"""The front end of System 2 in Neiberg and Elenius (2008)."""

import torch
from torch import Tensor

from anger.errors import check_integer, check_number
from anger.features.cepstral import CEPSTRA, POWER_FLOOR, CepstralFrontEnd, round_up_to_power_of_two
from anger.features.filter_bank import BandedFilterBank
from anger.features.temporal_filters import apply_rasta_filter


class RastaMFCC(CepstralFrontEnd):
    """RASTA-filtered mel-frequency cepstral coefficients of Hamming frames, with deltas.

    The `3 * (cepstra + 1)` features, by default 39, are the filtered c1, c2, ... and the unfiltered
    c0, then their deltas and delta-deltas. See `FrontEnd.forward` for the shapes.

    Args:
        sample_rate: The sample rate of the waveforms, in Hz.
        filters: The number of mel filters.
        low: The lower edge of the filter bank, in Hz.
        high: The upper edge of the filter bank, in Hz.
        fft_size: The FFT length; by default the next power of two from the frame's length. The
            bins must be narrower than the filters.
        pole: The pole of the RASTA filter. The filter runs at the frame rate, so its pass band
            scales with `1 / hop_seconds`.
        window_seconds: The length of a frame, which is rounded to whole samples.
        hop_seconds: The time between frames, which is rounded likewise.
        cepstra: The number of cepstral coefficients after c0; less than `filters`.
    """

    def __init__(
        self,
        sample_rate: int = 8000,
        filters: int = 24,
        low: float = 300,
        high: float = 3400,
        fft_size: int | None = None,
        pole: float = 0.94,
        *,
        window_seconds: float = 0.0256,
        hop_seconds: float = 0.01,
        cepstra: int = CEPSTRA,
    ) -> None:
        super().__init__(sample_rate, window_seconds, hop_seconds, cepstra)
        min_size = round_up_to_power_of_two(self.frame_length)
        fft_size = min_size if fft_size is None else fft_size
        check_integer("frontend.fft_size", fft_size, self.frame_length, max(8192, min_size))
        check_number("frontend.pole", pole, 0, 0.999)
        self.register_transforms(fft_size, filters, low, high)
        self.pole = pole
        self.energy_filters = BandedFilterBank(self.filter_bank)

    def compute_static_features(self, squared_spectra: Tensor) -> Tensor:
        log_energies = self.energy_filters(squared_spectra).clamp(min=POWER_FLOOR).log_()
        cepstra = log_energies.T @ self.dct.to(log_energies.dtype).T
        return cepstra.unflatten(0, squared_spectra.shape[:2])

    def normalise_static_features(self, static: Tensor, mask: Tensor | None) -> Tensor:
        return torch.cat([apply_rasta_filter(static[..., 1:], self.pole), static[..., :1]], dim=2)
