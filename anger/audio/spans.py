"""Convert a stream of per-frame speech probabilities to speech spans."""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np

from anger.audio.silero import FRAME_SAMPLES
from anger.audio.vad_config import DEFAULT_VAD_CONFIG, VADConfig


class Span(NamedTuple):
    """A range of sample indices from `start` up to `end`; at 8 kHz unless stated otherwise."""

    start: int
    end: int


@dataclass
class Segmenter:
    """Hysteresis segmentation of one stream.

    Args:
        onset_threshold: Frames above this probability are speech.
        offset_threshold: Frames above this probability start or extend a span.
        min_speech_frames: A span is returned only if it has this many speech frames.
        pause_frames: The consecutive frames below `offset_threshold` that end a span.
        lead_frames: The frames before a span's first that it includes.
    """

    onset_threshold: float = DEFAULT_VAD_CONFIG.onset_threshold
    offset_threshold: float = DEFAULT_VAD_CONFIG.offset_threshold
    min_speech_frames: int = DEFAULT_VAD_CONFIG.min_speech_frames
    pause_frames: int = DEFAULT_VAD_CONFIG.pause_frames
    lead_frames: int = DEFAULT_VAD_CONFIG.lead_frames

    def __post_init__(self) -> None:
        self._frame_count = 0
        self._start_frame: int | None = None
        self._end_frame = 0
        self._onset_frame_count = 0

    @classmethod
    def from_config(cls, config: VADConfig) -> Self:
        """Return a segmenter with the settings of `config`."""
        return cls(*(getattr(config, setting.name) for setting in fields(cls)))

    def feed(self, probabilities: np.ndarray) -> list[Span]:
        """Append (frames,) probabilities and return the spans that they complete."""
        spans = []
        for probability in probabilities.tolist():
            self._frame_count += 1
            if probability > self.offset_threshold:
                if self._start_frame is None:
                    self._start_frame = self._frame_count - 1
                self._end_frame = self._frame_count
                self._onset_frame_count += probability > self.onset_threshold
            elif self._frame_count - self._end_frame == self.pause_frames:
                spans += self.flush()
        return spans

    def flush(self) -> list[Span]:
        """End the current span, as at the end of the audio, and return it if it is speech."""
        span = self.ongoing
        self._start_frame, self._onset_frame_count = None, 0
        return [span] if span else []

    @property
    def ongoing(self) -> Span | None:
        """The current span, once it is certain to be returned. Only its end can still change."""
        if self._onset_frame_count < self.min_speech_frames:
            return None
        return Span(self.earliest_start, self._end_frame * FRAME_SAMPLES)

    @property
    def earliest_start(self) -> int:
        """The lower bound of any future span's start. Earlier audio can be discarded."""
        start_frame = self._frame_count if self._start_frame is None else self._start_frame
        return max(start_frame - self.lead_frames, 0) * FRAME_SAMPLES
