"""The input whose probabilities recipes/export_silero.py computes with Silero's ONNX model."""

from pathlib import Path

import numpy as np

from anger.audio.resample import resample
from anger.audio.silero import FRAME_SAMPLES, VAD_SAMPLE_RATE
from anger.simulation.line_sounds import LINE_SOUNDS
from anger.simulation.voice import SAMPLE_RATE, Voice, synthesise_speech

REFERENCE_PATH = Path(__file__).with_suffix(".json")


def generate_reference_signal() -> np.ndarray:
    """Return whole frames of synthetic speech that alternates with each line sound."""
    rng, parts = np.random.default_rng(0), []
    for index, generate_sound in enumerate(LINE_SOUNDS.values()):
        voice = Voice(110 + 40 * index, 0.1, 1, 1, 400, 0.02, 0.2, 0.25)
        speech = resample(synthesise_speech(voice, 1, rng), SAMPLE_RATE, VAD_SAMPLE_RATE)
        parts += [generate_sound(0.5, rng), speech / (1 + index)]
    samples = np.concatenate(parts)
    return samples[: len(samples) // FRAME_SAMPLES * FRAME_SAMPLES]
