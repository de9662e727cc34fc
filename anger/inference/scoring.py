"""Score the speech of windows, with the same preprocessing as in training."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from anger.audio.preprocess import join_speech
from anger.errors import AngerError
from anger.features.frontend import extract_features
from anger.models.detector import Detector


def score_speech(model: Detector, clips: Sequence[np.ndarray]) -> list[Any]:
    """Return each clip's score: a float, or a list with one per class for a multi-class model.

    Args:
        model: The detector.
        clips: Waveforms (samples,) at `model.sample_rate` in which the VAD has found speech.
    """
    if not clips:
        return []
    if model.speech_only:
        clips = [join_speech([clip], model.vad) for clip in clips]
    device = model.biases.device
    # The caller's autocast mode must not change the scores.
    with torch.inference_mode(), torch.autocast(device.type, enabled=False):
        scores = model.score(lambda frontend: extract_features(frontend, clips, device), len(clips))
    if not scores.isfinite().all():
        raise AngerError("the score is NaN or infinite: the samples are far outside [-1, 1]")
    return scores.tolist()
