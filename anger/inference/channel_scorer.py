"""Convert one channel's audio into scored turns, for both recordings and live streams.

Windowing, scoring and turn building are separate steps, so that the caller sets the batch.
"""

import copy
from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch

from anger.audio.echo import EchoSuppressor
from anger.audio.resample_stream import StreamResampler
from anger.audio.silero import VAD_SAMPLE_RATE
from anger.audio.spans import Span
from anger.audio.windowing import TurnWindower, Window
from anger.inference.aggregation import TURN_WINDOW_SECONDS, compute_max_window_mean
from anger.inference.results import SCORE_DECIMALS, Turn
from anger.inference.scoring import score_speech
from anger.models.detector import Detector


class ScoredWindow(NamedTuple):
    """A `Window` with its scores in place of its samples.

    Attributes:
        span: Position of the window.
        completed_turn: Position of the whole turn if this is its last window, else None.
        score: Log odds of the model's target, or None if the window has no speech.
        class_scores: Log posterior of each class, if the model is multi-class.
    """

    span: Span
    completed_turn: Span | None
    score: float | None = None
    class_scores: list[float] | None = None


class ChannelWindower:
    """Suppresses the far side's echo in one channel, and splits the channel into windows.

    Args:
        model: The detector.
        sample_rate: Sample rate of the input in Hz.

    Attributes:
        windower: The last stage, which holds the unfinished turn.
    """

    def __init__(self, model: Detector, sample_rate: int) -> None:
        # Downsample first, because the cost of echo suppression grows with the rate.
        self._rate = min(sample_rate, model.sample_rate)
        self._near_resampler = StreamResampler(sample_rate, self._rate)
        self._far_resampler = StreamResampler(sample_rate, self._rate)
        self._suppressor: EchoSuppressor | None = None
        self.windower = TurnWindower(self._rate, model.sample_rate, model.vad)

    def split_samples(
        self, samples: np.ndarray, reference: np.ndarray | None = None, is_final: bool = False
    ) -> list[Window]:
        """Append audio and return the windows that it completes.

        Args:
            samples: The channel's next (samples,).
            reference: The far side over the same interval, (samples,). None is silence.
            is_final: Whether the channel ends here.
        """
        if reference is not None and self._suppressor is None:
            self._suppressor = EchoSuppressor(self._rate)
            # The copy emits as many samples as the original, whatever that has buffered.
            self._far_resampler = copy.copy(self._near_resampler)
        near = self._near_resampler.feed(samples, is_final)
        if self._suppressor is not None:
            reference = np.zeros_like(samples) if reference is None else reference
            far = self._far_resampler.feed(reference, is_final)
            near = self._suppressor.feed(near, far, is_final)
        return self.windower.split_samples(near, is_final)


def score_windows(model: Detector, windows: Sequence[Window]) -> list[ScoredWindow]:
    """Score `windows` in one batch."""
    outputs = score_speech(model, [w.samples for w in windows if w.samples is not None])
    if model.class_names and outputs:
        target_scores = model.get_target_scores(torch.tensor(outputs, device="cpu")).tolist()
        scores = zip(target_scores, outputs, strict=True)
    else:
        scores = zip(outputs, repeat(None))
    return [
        ScoredWindow(w.span, w.completed_turn, *(() if w.samples is None else next(scores)))
        for w in windows
    ]


def collect_turns(
    model: Detector, windows: Iterable[ScoredWindow]
) -> tuple[list[Turn], list[ScoredWindow]]:
    """Return the turns that consecutive `windows` complete, and the unfinished turn's windows."""
    turns, current = [], []
    for window in windows:
        current.append(window)
        if window.completed_turn:
            if turn := build_turn(model, window.completed_turn, current):
                turns.append(turn)
            current = []
    return turns, current


def build_turn(model: Detector, span: Span, windows: Sequence[ScoredWindow]) -> Turn | None:
    """Return the turn at `span` on channel 1, or None if none of its `windows` has speech."""
    scores = {window.span: window.score for window in windows if window.score is not None}
    if not scores:
        return None
    durations = [(end - start) / VAD_SAMPLE_RATE for start, end in scores]
    score = compute_max_window_mean(durations, list(scores.values()), TURN_WINDOW_SECONDS)
    score = round(score, SCORE_DECIMALS)
    start, end = (round(position / VAD_SAMPLE_RATE, 3) for position in span)
    label = None
    if model.class_names:
        class_scores = np.array([w.class_scores for w in windows if w.class_scores])
        label = model.class_names[np.dot(durations, class_scores).argmax()]
    return Turn(1, start, end, score, score > float(model.threshold), label=label)
