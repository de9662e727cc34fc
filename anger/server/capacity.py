"""Estimate how many live calls this machine can score."""

import math
import time

import numpy as np

from anger.inference.call_detector import CallDetector
from anger.inference.stream import score_streams
from anger.simulation.band import TELEPHONE_SAMPLE_RATE, apply_telephone_band
from anger.simulation.voice import SAMPLE_RATE, Voice, synthesise_speech

_VOICE = Voice(120, 0.1, 1, 1, 400, 0.02, 0.2, 0.25)
_TURN_SECONDS = (1, 2, 4)
_SPEECH_FRACTION = 0.3
_BLOCK_SAMPLES = TELEPHONE_SAMPLE_RATE // 4
# As fractions of segmentation's CPU time: a call's WebSocket, and scoring's time with the GIL.
_SOCKET_COST_RATIO, _SCORING_GIL_RATIO = 0.4, 0.5
_GIL_CONTENTION_FACTOR = 1.3  # threads that wait for the GIL cannot keep it fully used
_MAX_UTILISATION = 0.9


def estimate_max_calls(detector: CallDetector, thread_count: int) -> int:
    """Measure the CPU time of a synthetic call, and return how many such calls fit.

    Args:
        detector: The detector. Torch must be single-threaded.
        thread_count: The number of cores.
    """
    samples = _synthesise_call()
    # The first round includes one-off initialisation.
    segmentation, scoring = np.min([_measure_call(detector, samples) for _ in range(3)], axis=0)
    serial = segmentation * (1 + _SOCKET_COST_RATIO)
    gil_seconds = _GIL_CONTENTION_FACTOR * (
        serial + min(scoring, _SCORING_GIL_RATIO * segmentation)
    )
    seconds_per_call = max(gil_seconds, (serial + scoring) / thread_count)
    duration = len(samples) / TELEPHONE_SAMPLE_RATE
    return max(math.floor(_MAX_UTILISATION * duration / seconds_per_call), 1)


def _synthesise_call() -> np.ndarray:
    rng, parts = np.random.default_rng(0), []
    for seconds in _TURN_SECONDS:
        speech = apply_telephone_band(synthesise_speech(_VOICE, seconds, rng), SAMPLE_RATE)
        parts += [speech, rng.normal(0, 5e-4, round(len(speech) * (1 / _SPEECH_FRACTION - 1)))]
    return np.concatenate(parts, dtype=np.float32)


def _measure_call(detector: CallDetector, samples: np.ndarray) -> tuple[float, float]:
    """Return the CPU seconds of segmentation and of scoring."""
    stream, start_time, scoring = detector.stream(TELEPHONE_SAMPLE_RATE), time.thread_time(), 0.0
    for start in range(0, len(samples), _BLOCK_SAMPLES):
        stream.append(samples[start : start + _BLOCK_SAMPLES])
        if stream.needs_scoring:
            scoring_start_time = time.thread_time()
            score_streams([stream])
            scoring += time.thread_time() - scoring_start_time
    return time.thread_time() - start_time - scoring, scoring
