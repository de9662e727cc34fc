"""The 10 ms frame grid that all contours share, and each frame's power spectrum."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from anger.features.frontend import create_length_mask

FRAME_RATE = 100
WINDOW_SECONDS = 0.04  # three periods of the lowest pitch
BIN_HZ = 15.625  # a 64 ms FFT, so that the autocorrelation does not alias at the longest period
_MARGIN_SECONDS = 0.05  # zero padding around each utterance; no window extends beyond it
_REFERENCE_POWER = 4e-10  # (20 µPa)², with samples in pascals
_MAX_AMPLITUDE = 1e6  # products of powers must not overflow float32


def convert_to_decibels(power: Tensor) -> Tensor:
    """Return `power` in dB, with a floor at 0 dB."""
    return 10 * (power / _REFERENCE_POWER).clamp_min(1).log10()


def split_into_blocks(rows: Tensor, cpu_block_size: int) -> tuple[Tensor, ...]:
    """Split `rows` into blocks that fit a CPU's cache, or into far larger blocks on a GPU."""
    return rows.split(cpu_block_size if rows.is_cpu else 128 * cpu_block_size)


class Frames:
    """A batch of utterances, divided into frames centred at 5, 15, 25, ... ms.

    Expensive operations use packed rows (valid_frames, ...), which omit the padding.

    Args:
        waveforms: (batch, samples), float32.
        lengths: (batch,), the number of samples of each utterance.
        sample_rate: In Hz.

    Attributes:
        signal: The padded, zero-mean waveforms, concatenated.
        centres: (valid_frames,), the index of each frame's centre in `signal`.
        peaks: (batch, frames), the largest absolute sample of each 10 ms.
    """

    def __init__(self, waveforms: Tensor, lengths: Tensor, sample_rate: int) -> None:
        self.sample_rate, self.device = sample_rate, waveforms.device
        sample_count, hop_length = waveforms.shape[1], sample_rate // FRAME_RATE
        margin = round(_MARGIN_SECONDS * sample_rate)
        frame_count = max(1, -(-sample_count // hop_length))

        signal = pad(waveforms, (margin, frame_count * hop_length - sample_count + margin))
        sample_index = torch.arange(signal.shape[1], device=self.device) - margin
        is_padding = (sample_index < 0) | (sample_index >= lengths[:, None])
        signal.masked_fill_(is_padding, 0).nan_to_num_().clamp_(-_MAX_AMPLITUDE, _MAX_AMPLITUDE)
        # In float64, the amount of padding does not affect the rounded mean.
        mean = signal.sum(1, dtype=torch.float64) / lengths.clamp_min(1)
        signal.sub_(mean.float()[:, None]).masked_fill_(is_padding, 0)
        self.signal = signal.flatten()

        frame_counts = ((lengths - 1) // hop_length + 1).clamp_min(1)
        self._indices = create_length_mask(frame_counts, frame_count).nonzero(as_tuple=True)
        row, column = self._indices
        self.centres = row * signal.shape[1] + margin + column * hop_length + hop_length // 2
        self.peaks = signal[:, margin:-margin].unflatten(1, (-1, hop_length)).abs().amax(2)
        window_length = round(WINDOW_SECONDS * sample_rate)
        self.window = torch.hann_window(window_length, dtype=signal.dtype, device=self.device)

    def gather_samples(self, centres: Tensor, width: int) -> Tensor:
        """Return the samples (centres, width) around indices `centres` into `signal`."""
        return self.signal.unfold(0, width, 1).index_select(0, centres - width // 2)

    def compute_power_spectra(self, centres: Tensor) -> Tensor:
        """Return Hann-windowed spectra (centres, bins) whose bins sum to the mean power."""
        samples = self.gather_samples(centres, len(self.window))
        fft_size = round(self.sample_rate / BIN_HZ)
        window = self.window * (2 / fft_size / self.window.square().sum()).sqrt()
        spectra = torch.fft.rfft(samples.sub_(samples.mean(1, keepdim=True)).mul_(window), fft_size)
        squares = torch.view_as_real(spectra).square_()
        return squares[..., 0] + squares[..., 1]

    def unpack_rows(self, rows: Tensor, fill_value: float) -> Tensor:
        """Map (valid_frames, ...) to (batch, frames, ...), with `fill_value` in the padding."""
        grid = rows.new_full((*self.peaks.shape, *rows.shape[1:]), fill_value)
        return grid.index_put_(self._indices, rows)
