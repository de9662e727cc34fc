"""Assemble synthetic calls from single utterances."""

from collections.abc import Sequence

import numpy as np

from anger.simulation.band import TELEPHONE_SAMPLE_RATE
from anger.simulation.line_sounds import generate_line_noise

_PAUSE_SECONDS = (0.5, 1.5)
_SPEECH_RMS = 0.05
_NOISE_GAIN = 0.01  # line noise is 34 dB below the speech


def assemble_call(
    turns: Sequence[tuple[int, np.ndarray]], rng: np.random.Generator
) -> tuple[np.ndarray, list[tuple[float, float]]]:
    """Concatenate turns with random pauses, over line noise.

    Args:
        turns: Each turn's channel, counted from 1, and its (samples,) at 8 kHz.
        rng: The source of the pauses and the noise.

    Returns:
        The call, (channels, samples), and each turn's start and end in seconds.
    """
    pauses = (rng.uniform(*_PAUSE_SECONDS, len(turns) + 1) * TELEPHONE_SAMPLE_RATE).astype(int)
    length = pauses.sum() + sum(len(samples) for _, samples in turns)
    channel_count = max(channel for channel, _ in turns)
    call = _NOISE_GAIN * np.stack(
        [np.resize(generate_line_noise(10, rng), length) for _ in range(channel_count)]
    )
    times, end = [], 0
    for (channel, samples), pause in zip(turns, pauses, strict=False):
        start, end = end + pause, end + pause + len(samples)
        call[channel - 1, start:end] += samples * _SPEECH_RMS / max(samples.std(), 1e-4)
        times.append((start / TELEPHONE_SAMPLE_RATE, end / TELEPHONE_SAMPLE_RATE))
    return call.clip(-1, 1), times


def add_echo(near: np.ndarray, far: np.ndarray, gain_db: float, delay_seconds: float) -> np.ndarray:
    """Return `near` plus a delayed and scaled copy of `far`. Both are (samples,) at 8 kHz."""
    delayed = np.pad(far, (round(delay_seconds * TELEPHONE_SAMPLE_RATE), 0))[: len(far)]
    return near + 10 ** (gain_db / 20) * delayed
