"""Whisper's log-mel spectrogram, for padded batches."""

import torch
from torch import Tensor
from torchaudio.functional import melscale_fbanks

from anger.features.frontend import create_length_mask
from anger.torch_private import FixedBufferDtypeModule

FRAMES_PER_SECOND = 50  # of the encoder; the spectrogram has twice as many

_NATIVE_SAMPLE_RATE = 16_000
_NATIVE_FFT_SIZE = 400
_DYNAMIC_RANGE = 8  # in log10 of power


class LogMelSpectrogram(FixedBufferDtypeModule):
    """Whisper's input features. At 8 kHz, the spectrum above 4 kHz is taken as zero.

    Args:
        sample_rate: 8000 or 16000.
        mel_count: The number of mel filters.
    """

    window: Tensor  # (fft_size,)
    filter_bank: Tensor  # (bins, mels)

    def __init__(self, sample_rate: int, mel_count: int) -> None:
        super().__init__()
        self.hop_length = sample_rate // (2 * FRAMES_PER_SECOND)
        self.fft_size = _NATIVE_FFT_SIZE * sample_rate // _NATIVE_SAMPLE_RATE
        window = torch.hann_window(self.fft_size) * (_NATIVE_SAMPLE_RATE / sample_rate)
        bin_count, nyquist = _NATIVE_FFT_SIZE // 2 + 1, _NATIVE_SAMPLE_RATE / 2
        filter_bank = melscale_fbanks(
            bin_count, 0, nyquist, mel_count, _NATIVE_SAMPLE_RATE, "slaney", "slaney"
        )[: self.fft_size // 2 + 1]
        self.register_constant("window", window.float())
        self.register_constant("filter_bank", filter_bank.float())

    def forward(self, waveforms: Tensor, frame_counts: Tensor) -> Tensor:
        """Compute the spectrogram of each row as if it ended after `frame_counts` encoder frames.

        Args:
            waveforms: (batch, samples), a whole number of encoder frames long.
            frame_counts: (batch,).

        Returns:
            (batch, 2 * frames, mels), with zeros after `2 * frame_counts`.
        """
        margin = self.fft_size // 2
        end = waveforms.shape[1] + margin - self.hop_length
        index = torch.arange(-margin, end, device=waveforms.device).abs()
        last_index = 2 * self.hop_length * frame_counts[:, None] - 1
        reflected_index = index.minimum(2 * last_index - index).clamp(min=0)
        frames = waveforms.gather(1, reflected_index).unfold(1, self.fft_size, self.hop_length)
        spectra = torch.fft.rfft(frames * self.window)
        power = spectra.real.square() + spectra.imag.square()
        mask = create_length_mask(2 * frame_counts, power.shape[1])[..., None]
        log_mel = (power @ self.filter_bank * mask).clamp(min=1e-10).log10()
        floor = log_mel.amax((1, 2), keepdim=True) - _DYNAMIC_RANGE
        return (log_mel.maximum(floor) / 4 + 1) * mask
