"""Find the speech in a whole recording, with the same turns and windows as detection."""

import numpy as np

from anger.audio.level import locate_audible_samples
from anger.audio.silero import VAD_SAMPLE_RATE
from anger.audio.spans import Span
from anger.audio.vad import VoiceActivityDetector, speech_finder
from anger.audio.vad_config import VADConfig
from anger.audio.windowing import split_recording

__all__ = ["VADConfig", "VoiceActivityDetector", "keep_speech", "locate_speech", "speech_finder"]

_UTTERANCE_CONFIG = VADConfig(adapt_to_noise=True)  # the input is assumed to contain speech


def keep_speech(
    samples: np.ndarray, rate: int, config: VADConfig = _UTTERANCE_CONFIG
) -> np.ndarray:
    """Return the concatenated speech spans of (samples,) at `rate`; empty if there are none."""
    segments = [samples[start:end] for start, end in locate_speech(samples, rate, config)]
    return np.concatenate([samples[:0], *segments])


def locate_speech(
    samples: np.ndarray, rate: int, config: VADConfig = _UTTERANCE_CONFIG
) -> list[Span]:
    """Return the speech spans of (samples,), as sample indices at `rate`."""
    spans, model_rate = [], 16000 if rate >= 16000 else VAD_SAMPLE_RATE
    for window in split_recording(samples, rate, model_rate, config):
        start, end = (index * rate // VAD_SAMPLE_RATE for index in window.span)
        audible = locate_audible_samples(samples[start:end], config.trim_db)
        spans.append(Span(start + audible.start, start + audible.stop))
    return spans
