"""Preprocess an utterance's samples for a detector's front ends."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from anger.audio.level import (
    is_silent,
    locate_audible_samples,
    normalise_level,
    normalise_tensor_level,
)
from anger.audio.resample import resample
from anger.audio.speech import locate_speech
from anger.audio.vad_config import DEFAULT_VAD_CONFIG, VADConfig
from anger.audio.windowing import split_recording
from anger.errors import AngerError


def check_minimum_sample_rate(source: object, rate: int, min_rate: int) -> None:
    """Raise an `AngerError` that names `source` if `rate` is below the model's `min_rate`."""
    if rate < min_rate:
        raise AngerError(
            f"{source}: its sample rate of {rate} Hz is below the model's {min_rate} Hz, "
            "so it lacks frequencies that the model uses"
        )


def preprocess_waveform(
    samples: np.ndarray,
    rate: int,
    target_rate: int,
    speech_only: bool,
    vad: VADConfig = DEFAULT_VAD_CONFIG,
) -> np.ndarray:
    """Resample an utterance and, if `speech_only`, remove non-speech and normalise its level.

    Args:
        samples: The utterance, (samples,).
        rate: Its sample rate.
        target_rate: The sample rate of the result.
        speech_only: Whether to keep only the windows that detection would score.
        vad: The settings of voice activity detection.

    Returns:
        Float32 (samples,); empty if the input is silent or no speech was kept.
    """
    if not speech_only:
        samples = resample(samples, rate, target_rate)
        return samples[:0] if is_silent(samples) else samples
    windows = split_recording(samples, rate, target_rate, vad)
    return join_speech([window.samples for window in windows if window.samples is not None], vad)


def join_speech(clips: Sequence[np.ndarray], vad: VADConfig) -> np.ndarray:
    """Trim the quiet ends of each clip (samples,), concatenate them and normalise the level."""
    if not clips:
        return np.empty(0, np.float32)
    trimmed = [clip[locate_audible_samples(clip, vad.trim_db)] for clip in clips]
    return normalise_level(np.concatenate(trimmed))


def extract_speech(waveform: Tensor, rate: int, vad: VADConfig) -> Tensor:
    """Return `preprocess_waveform` of (samples,) at `rate`, on its device and with gradients."""
    if not waveform.isfinite().all():  # the VAD would drop these samples silently
        raise AngerError("some samples of waveforms are NaN or infinite")
    spans = locate_speech(waveform.detach().float().cpu().numpy(), rate, vad)
    if not spans:
        return waveform[:0]
    return normalise_tensor_level(torch.cat([waveform[start:end] for start, end in spans]))
