"""Split one channel into turns and scoring windows. Positions are sample indices at 8 kHz."""

import math
from dataclasses import dataclass

import numpy as np

from anger.audio.level import is_silent
from anger.audio.resample_stream import StreamResampler
from anger.audio.silero import FRAME_SAMPLES, VAD_SAMPLE_RATE
from anger.audio.spans import Segmenter, Span
from anger.audio.vad import VoiceActivityDetector
from anger.audio.vad_config import DEFAULT_VAD_CONFIG, VADConfig

_WINDOW_SAMPLES = 160 * FRAME_SAMPLES  # 5.12 s; a turn's last window is up to 1.5 times this
_BUFFER_SECONDS = 0.12  # the VAD has twice the throughput at this block length as at 20 ms
_MIN_PREVIEW_SAMPLES = 16 * FRAME_SAMPLES
_BLOCK_SAMPLES = 2**18  # bounds the temporary memory for a long recording


@dataclass(frozen=True)
class Window:
    """A part of a turn that is scored as one utterance.

    Attributes:
        span: Position of the window.
        samples: Its waveform (samples,) at the model's rate, or None if it has too little speech.
        completed_turn: Position of the whole turn if this is its last window, else None.
    """

    span: Span
    samples: np.ndarray | None
    completed_turn: Span | None = None


class TurnWindower:
    """Splits streamed audio into windows, independently of the packet sizes.

    Audio before the current window is discarded, so memory use is bounded. The VAD's frames start
    after any leading zeros, so padding with them changes no window's samples.

    Args:
        sample_rate: Sample rate of the input in Hz.
        model_rate: Sample rate of the windows in Hz, a multiple of 8000.
        config: The settings of voice activity detection.
    """

    def __init__(
        self, sample_rate: int, model_rate: int, config: VADConfig = DEFAULT_VAD_CONFIG
    ) -> None:
        self._buffer_size = _BUFFER_SECONDS * sample_rate
        self._rate_ratio = model_rate // VAD_SAMPLE_RATE
        self._base_rate = min(sample_rate, model_rate)  # the VAD's input is never upsampled first
        self._base_resampler = StreamResampler(sample_rate, self._base_rate)
        self._model_resampler = StreamResampler(self._base_rate, model_rate)
        self._vad_resampler = StreamResampler(self._base_rate, VAD_SAMPLE_RATE)
        self._vad, self._segmenter = VoiceActivityDetector(config), Segmenter.from_config(config)
        self._config, self._vad_state = config, self._vad.start()
        self._packets: list[np.ndarray] = []
        self._buffered_count = 0
        self._leading_zero_count: int | None = 0  # at the base rate; None after the last
        self._origin = 0  # position of the VAD's first frame; private positions are relative to it
        self._offset = 0  # position of the first element of `_audio` and of `_probabilities`
        self._audio = np.empty(0, np.float32)
        self._probabilities = np.empty(0, np.float32)
        self._last_window_end = 0

    @property
    def current_turn(self) -> Span | None:
        """Position of the unfinished turn, if there is one."""
        turn = self._segmenter.ongoing
        return turn and self._convert_to_position(turn)

    def split_samples(self, samples: np.ndarray, is_final: bool = False) -> list[Window]:
        """Append `samples` (samples,) and return the completed windows; `is_final` flushes."""
        self._packets.append(samples)
        self._buffered_count += len(samples)
        if self._buffered_count < self._buffer_size and not is_final:
            return []
        windows = []
        for turn in self._run_vad(is_final):
            windows += self._extract_full_windows(turn)
            if is_final:  # the VAD has padded its last frame
                audio_end = self._offset + len(self._audio) // self._rate_ratio
                turn = Span(turn.start, min(turn.end, audio_end))
            remainder = Span(max(turn.start, self._last_window_end), turn.end)
            windows.append(self.extract_window(*map(self._convert_to_position, (remainder, turn))))
        # Unconfirmed speech is also split into windows; otherwise the buffer would be unbounded.
        start = self._segmenter.earliest_start
        end = self._offset + (len(self._probabilities) - self._config.pause_frames) * FRAME_SAMPLES
        windows += self._extract_full_windows(self._segmenter.ongoing or Span(start, end))
        self._discard_samples_before(max(start, self._last_window_end))
        return windows

    def get_preview_span(self) -> Span | None:
        """Return a prefix of the unfinished turn, if that turn has no completed window.

        The prefix length doubles, so the number of distinct prefixes to score is logarithmic.
        """
        turn = self.current_turn
        if turn is None or self._origin + self._last_window_end > turn.start:
            return None
        multiple = (turn.end - turn.start) // _MIN_PREVIEW_SAMPLES
        if not multiple:
            return None
        return Span(turn.start, turn.start + (_MIN_PREVIEW_SAMPLES << multiple.bit_length() - 1))

    def extract_window(self, span: Span, completed_turn: Span | None = None) -> Window:
        """Copy the buffered audio of `span` into a window."""
        start, end = (position - self._origin - self._offset for position in span)
        samples = self._audio[start * self._rate_ratio : end * self._rate_ratio]
        probabilities = self._probabilities[start // FRAME_SAMPLES : -(-end // FRAME_SAMPLES)]
        speech_count = np.count_nonzero(probabilities > self._config.onset_threshold)
        has_speech = speech_count >= self._config.min_speech_frames and not is_silent(samples)
        return Window(span, samples.copy() if has_speech else None, completed_turn)

    def _run_vad(self, is_final: bool) -> list[Span]:
        samples = np.concatenate(self._packets, dtype=np.float32)
        self._packets, self._buffered_count = [], 0
        samples = self._skip_leading_zeros(self._base_resampler.feed(samples, is_final))
        audio = self._model_resampler.feed(samples, is_final)
        vad_input = self._vad_resampler.feed(samples, is_final)
        probabilities = self._vad.feed(self._vad_state, vad_input)
        if is_final:
            probabilities = np.concatenate([probabilities, self._vad.flush(self._vad_state)])
        self._audio = np.concatenate([self._audio, audio])
        self._probabilities = np.concatenate([self._probabilities, probabilities])
        return self._segmenter.feed(probabilities) + (self._segmenter.flush() if is_final else [])

    def _skip_leading_zeros(self, samples: np.ndarray) -> np.ndarray:
        if self._leading_zero_count is None:
            return samples
        remainder = np.trim_zeros(samples, "f")
        self._leading_zero_count += len(samples) - len(remainder)
        if not len(remainder):
            return remainder
        # Only whole periods of the resampler are skipped, so that the origin is an integer.
        period = self._base_rate // math.gcd(self._base_rate, VAD_SAMPLE_RATE)
        skipped_count = self._leading_zero_count // period * period
        remainder = np.pad(remainder, (self._leading_zero_count - skipped_count, 0))
        self._origin = skipped_count * VAD_SAMPLE_RATE // self._base_rate
        self._leading_zero_count = None
        return remainder

    def _convert_to_position(self, span: Span) -> Span:
        return Span(self._origin + span.start, self._origin + span.end)

    def _extract_full_windows(self, turn: Span) -> list[Window]:
        windows = []
        while turn.end - (start := max(turn.start, self._last_window_end)) > 1.5 * _WINDOW_SAMPLES:
            self._last_window_end = start + _WINDOW_SAMPLES
            span = self._convert_to_position(Span(start, self._last_window_end))
            windows.append(self.extract_window(span))
        return windows

    def _discard_samples_before(self, position: int) -> None:
        # An upsampler's delay can leave `_audio` shorter than `_probabilities`.
        buffered_frames = len(self._audio) // (self._rate_ratio * FRAME_SAMPLES)
        if (count := min(position - self._offset, buffered_frames * FRAME_SAMPLES)) > 0:
            self._audio = self._audio[count * self._rate_ratio :]
            self._probabilities = self._probabilities[count // FRAME_SAMPLES :]
            self._offset += count


def split_recording(
    samples: np.ndarray, sample_rate: int, model_rate: int, config: VADConfig
) -> list[Window]:
    """Return the windows with speech of a whole channel (samples,); see `TurnWindower`."""
    windower, windows = TurnWindower(sample_rate, model_rate, config), []
    for start in range(0, len(samples), _BLOCK_SAMPLES):
        end = start + _BLOCK_SAMPLES
        windows += windower.split_samples(samples[start:end], is_final=end >= len(samples))
    return [window for window in windows if window.samples is not None]
