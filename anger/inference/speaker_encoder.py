"""A small x-vector network for telephone speech. `recipes/speaker_encoder.py` trains it."""

from functools import cache

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from anger.pretrained import PRETRAINED_DIRECTORY

WEIGHTS_PATH = PRETRAINED_DIRECTORY / "speaker_encoder.safetensors"
HOP_SECONDS = 0.016
BIN_COUNT = 129  # 0 to 4 kHz, in frames of two hops
BAND_COUNT = 64
STATISTIC_COUNT, EMBEDDING_SIZE = 384, 128
STRIDE = 3  # frames per step of the hidden layers

_BAND_EDGES_HZ = (90, 3700)
_MEL_CORNER_HZ = 1000
_CHANNELS = 128
_POWER_FLOOR = 1e-4  # of a band, relative to the clip's mean
_ACTIVE_POWER = 0.02  # frames with this power, relative to the clip's mean, have half weight


class SpeakerEncoder(nn.Module):
    """Maps band powers to pooled statistics, and those to a voice's embedding and arousal.

    Attributes:
        centre: The mean statistics of the training speech.
        projection: Linear discriminants (statistics, features) of speakers.
        arousal_weights: A linear probe of the statistics, about 1 higher for anger.
    """

    centre: Tensor
    projection: Tensor
    arousal_weights: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.input_layer = _build_layer(BAND_COUNT + 1, _CHANNELS, 5, stride=STRIDE)
        self.residual_layers = nn.ModuleList(
            _build_layer(_CHANNELS, _CHANNELS, 3, dilation=dilation) for dilation in (1, 2)
        )
        self.output_layer = _build_layer(_CHANNELS, STATISTIC_COUNT // 2, 1)
        self.register_buffer("centre", torch.zeros(STATISTIC_COUNT))
        self.register_buffer("projection", torch.zeros(STATISTIC_COUNT, EMBEDDING_SIZE))
        self.register_buffer("arousal_weights", torch.zeros(STATISTIC_COUNT))

    def project_statistics(self, statistics: Tensor) -> Tensor:
        """Map (..., statistics) to unit vectors (..., features), which are close for one voice."""
        return nn.functional.normalize((statistics - self.centre) @ self.projection, dim=-1)

    def forward(self, powers: Tensor, masks: Tensor | None = None) -> Tensor:
        """Return the hidden units' means and deviations (batch, segments, statistics).

        Args:
            powers: (batch, bands, frames), at any level.
            masks: (segments, steps), which select the steps to pool. The default is one segment.
        """
        powers = powers / (powers.mean((1, 2), keepdim=True) + 1e-20)
        log_powers = (powers + _POWER_FLOOR).log()
        log_levels = log_powers.mean(1, keepdim=True)
        hidden = self.input_layer(torch.cat([log_powers - log_levels, log_levels], 1))
        for layer in self.residual_layers:
            hidden = hidden + layer(hidden)
        hidden = self.output_layer(hidden).mT  # (batch, steps, channels)
        levels = powers[..., ::STRIDE].mean(1, keepdim=True)
        weights = levels / (levels + _ACTIVE_POWER) + 1e-6
        weights = weights if masks is None else weights * masks
        weights = weights / weights.sum(2, keepdim=True)
        mean = weights @ hidden
        deviation = (weights @ hidden.square() - mean.square()).clamp(min=1e-4).sqrt()
        return torch.cat([mean, deviation], 2)


@cache
def load_speaker_encoder() -> SpeakerEncoder:
    """Return the shared encoder, with the shipped weights, on the CPU."""
    with torch.device("meta"):  # skips initialisation, which would advance the global generator
        encoder = SpeakerEncoder()
    encoder.load_state_dict(load_file(WEIGHTS_PATH), assign=True)
    return encoder.float().eval().requires_grad_(False)


def compute_power_spectra(samples: np.ndarray, sample_rate: int) -> np.ndarray:
    """Map (samples,) at 8 or 16 kHz, at least two hops long, to float32 (bins, frames)."""
    hop = round(HOP_SECONDS * sample_rate)
    frames = np.lib.stride_tricks.sliding_window_view(samples, 2 * hop)[::hop]
    spectra = np.fft.rfft(frames * np.hanning(2 * hop).astype(np.float32))[:, :BIN_COUNT]
    return np.square(np.abs(spectra.T), dtype=np.float32)


@cache
def design_filter_bank(warp: float = 1.0) -> np.ndarray:
    """Return triangular mel filters (bands, bins), with all frequencies multiplied by `warp`."""
    low, high = np.add(_BAND_EDGES_HZ, _MEL_CORNER_HZ)
    centres = (np.geomspace(low, high, BAND_COUNT) - _MEL_CORNER_HZ) * warp
    frequencies = np.linspace(0, 4000, BIN_COUNT)
    widths = np.maximum(np.gradient(centres), frequencies[1])
    distances = np.abs(frequencies - centres.clip(max=3900)[:, None]) / widths[:, None]
    return np.maximum(1 - distances, 0).astype(np.float32)


def _build_layer(
    inputs: int, outputs: int, size: int, stride: int = 1, dilation: int = 1
) -> nn.Module:
    convolution = nn.Conv1d(inputs, outputs, size, stride, dilation * (size // 2), dilation)
    return nn.Sequential(convolution, nn.ReLU(), nn.BatchNorm1d(outputs))
