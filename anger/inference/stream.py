"""Detection in a live call."""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from typing import NamedTuple

import numpy as np
from torch import Tensor

from anger.audio.samples import PacketDecoder, convert_to_float32
from anger.audio.silero import FRAME_SAMPLES, VAD_SAMPLE_RATE
from anger.audio.spans import Span
from anger.audio.windowing import Window
from anger.errors import AngerError
from anger.inference.channel_scorer import (
    ChannelWindower,
    ScoredWindow,
    build_turn,
    collect_turns,
    score_windows,
)
from anger.inference.results import Alert, Result, Turn, aggregate_turns, build_result
from anger.models.detector import Detector

# Audio is processed in blocks of this length, so that no event depends on the packet sizes.
_BLOCK_SECONDS = 0.12
# An unfinished turn counts from this length on: 3.07 s. A turn's audio after its last completed
# window is scored once at this length too, so each sample is scored at most twice.
_PREVIEW_SAMPLES = 96 * FRAME_SAMPLES

type Packet = np.ndarray | Tensor | bytes


class _Update(NamedTuple):
    """What one block changed."""

    time: float
    windows: list[Window]  # completed
    previews: list[Window]  # at most one
    provisional_span: Span | None  # of the unfinished turn, if it counts


class Stream:
    """The thread-safe state of one channel of a live call. `CallDetector.stream` creates it.

    Args:
        model: The detector. Streams share it and never modify it.
        sample_rate: Sample rate of the packets in Hz.
        encoding: `ulaw`, `alaw` or `s16le` if packets are bytes, or None if they are arrays.

    Attributes:
        model: The detector.
        alert: When the verdict of `result` first became `angry`, or None. It is set only once.
    """

    def __init__(self, model: Detector, sample_rate: int, encoding: str | None = None) -> None:
        self.model, self._sample_rate = model, sample_rate
        self.alert: Alert | None = None

        self._input_lock = threading.Lock()  # guards this group
        self._decoder = None if encoding is None else PacketDecoder(encoding)
        self._channel = ChannelWindower(model, sample_rate)
        self._buffer = np.empty((2, 0), np.float32)  # near and far samples of an incomplete block
        self._processed_count = 0
        self._has_reference = self._is_closed = False
        self._last_window_end = 0
        self._last_preview_span: Span | None = None
        self._updates: list[_Update] = []

        self._scoring_lock = threading.Lock()  # guards this group, and is acquired first
        self._turn_windows: list[ScoredWindow] = []  # completed, of the unfinished turn
        self._previews: list[ScoredWindow] = []
        self._prefix: ScoredWindow | None = None  # the cache of `current`
        # Finished and provisional turns. The pair is replaced whole, so readers need no lock.
        self._turns: tuple[list[Turn], list[Turn]] = [], []

    def feed(self, samples: Packet, reference: Packet | None = None) -> list[Turn]:
        """Append a packet, score it, and return the turns that ended.

        Args:
            samples: A packet of any length: bytes if the stream has an `encoding`, else a
                waveform (samples,) as floats in [-1, 1] or int16.
            reference: The far side over the same interval, in the same form and of the same
                length. Its echo in `samples` is not scored. None is silence.
        """
        self.append(samples, reference)
        return score_streams([self])[0] if self.needs_scoring else []

    def close(self) -> list[Turn]:
        """End the stream and return the remaining turns."""
        self.end()
        return score_streams([self])[0]

    def append(self, samples: Packet, reference: Packet | None = None) -> None:
        """Append a packet as `feed` does, but leave the scoring to `score_streams`."""
        with self._input_lock:
            if self._is_closed:
                raise AngerError("the stream is closed; create a new one with detector.stream()")
            audio = np.concatenate([self._buffer, self._decode_packets(samples, reference)], axis=1)
            self._has_reference |= reference is not None
            block_size = math.ceil(_BLOCK_SECONDS * self._sample_rate)
            end = audio.shape[1] // block_size * block_size
            for start in range(0, end, block_size):
                self._process_block(audio[:, start : start + block_size].copy())
            self._buffer = audio[:, end:].copy()

    def end(self) -> None:
        """End the stream as `close` does, but leave the scoring to `score_streams`."""
        with self._input_lock:
            if not self._is_closed:
                self._is_closed = True
                block, self._buffer = self._buffer, self._buffer[:, :0]
                self._process_block(block)

    @property
    def seconds(self) -> float:
        """Duration of the audio received."""
        with self._input_lock:
            return (self._processed_count + self._buffer.shape[1]) / self._sample_rate

    @property
    def needs_scoring(self) -> bool:
        """Whether `score_streams` has work for this stream."""
        return bool(self._updates)

    @property
    def pending_seconds(self) -> float:
        """Duration of the windows that wait for `score_streams`."""
        windows = _list_windows(self._updates.copy())
        return sum(window.span.end - window.span.start for window in windows) / VAD_SAMPLE_RATE

    @property
    def current(self) -> Turn | None:
        """The unfinished turn with a provisional score that is computed on access, or None."""
        with self._scoring_lock, self._input_lock:
            windower = self._channel.windower
            if (turn := windower.current_turn) is None:
                return None
            if (span := windower.get_preview_span()) is None:
                return self._build_provisional_turn(turn)
            if self._prefix is None or self._prefix.span != span:
                (self._prefix,) = score_windows(self.model, [windower.extract_window(span)])
            return build_turn(self.model, turn, [self._prefix])

    @property
    def result(self) -> Result:
        """The result for the call so far. It includes the unfinished turn after 3 s."""
        finished, provisional = self._turns
        return build_result(None, {1: finished + provisional}, self.model)

    def _decode_packets(self, samples: Packet, reference: Packet | None) -> np.ndarray:
        """Return float32 (2, samples). An invalid packet leaves the stream unchanged."""
        near = self._check_packet("samples", samples)
        far = None if reference is None else self._check_packet("reference", reference)
        if far is not None and len(far) != len(near):
            raise AngerError(
                f"reference has length {len(far)}, but the packet has {len(near)}; "
                "both must cover the same interval"
            )
        audio = np.stack([near, np.zeros_like(near) if far is None else far])
        if self._decoder is None:
            return audio
        audio = convert_to_float32(self._decoder.decode_array(audio))
        if far is None:
            audio[1] = 0  # a zero byte is not silence in G.711
        return audio

    def _check_packet(self, name: str, packet: Packet) -> np.ndarray:
        """Return uint8 (bytes,) if the stream has an encoding, else float32 (samples,)."""
        is_bytes = isinstance(packet, bytes | bytearray | memoryview)
        if is_bytes != bool(self._decoder):
            expected = "bytes with" if self._decoder else "an array or a tensor without"
            raise AngerError(
                f"{name} must be {expected} stream(encoding=...), not {type(packet).__name__}"
            )
        if is_bytes:
            return np.frombuffer(bytes(packet), np.uint8)
        waveform = convert_to_float32(packet)  # type: ignore[arg-type]
        if waveform.ndim != 1:
            raise AngerError(f"{name} of a stream must be (samples,), not {waveform.shape}")
        return waveform

    def _process_block(self, block: np.ndarray) -> None:
        reference = block[1] if self._has_reference else None
        windows = self._channel.split_samples(block[0], reference, self._is_closed)
        self._processed_count += block.shape[1]
        if windows:
            self._last_window_end = windows[-1].span.end
        turn, previews = self._channel.windower.current_turn, []
        if turn is not None and turn.end - turn.start < _PREVIEW_SAMPLES:
            turn = None
        if turn is not None:
            start = max(turn.start, self._last_window_end)
            span = Span(start, start + _PREVIEW_SAMPLES)
            if span.end <= turn.end and span != self._last_preview_span:
                self._last_preview_span = span
                previews.append(self._channel.windower.extract_window(span))
        if windows or turn:
            time = round(self._processed_count / self._sample_rate, 3)
            self._updates.append(_Update(time, windows, previews, turn))

    def _apply_updates(self, updates: list[_Update], scored: Iterator[ScoredWindow]) -> list[Turn]:
        """Consume the scores of `updates`, the oldest of the queue; return the finished turns."""
        previous_count = len(self._turns[0])
        for update in updates:
            windows = [*self._turn_windows, *islice(scored, len(update.windows))]
            new_turns, self._turn_windows = collect_turns(self.model, windows)
            if update.windows or update.previews:  # a completed window supersedes the preview
                self._previews = list(islice(scored, len(update.previews)))
            turn = update.provisional_span and self._build_provisional_turn(update.provisional_span)
            finished, provisional = self._turns[0] + new_turns, [turn] if turn else []
            self._turns = finished, provisional
            if self.alert is None and (new_turns or provisional):
                score = aggregate_turns(finished + provisional)
                if score > float(self.model.threshold):
                    self.alert = Alert(update.time, score)
        with self._input_lock:
            del self._updates[: len(updates)]
        return self._turns[0][previous_count:]

    def _build_provisional_turn(self, span: Span) -> Turn | None:
        windows = [w for w in self._turn_windows + self._previews if w.span.start >= span.start]
        return build_turn(self.model, span, windows)


def score_streams(streams: Sequence[Stream]) -> list[list[Turn]]:
    """Score the pending windows of `streams` in one batch; return each one's newly finished turns.

    The streams must share one detector. Other threads can append to them meanwhile.
    """
    if not streams:
        return []
    model = streams[0].model
    if any(stream.model is not model for stream in streams):
        raise AngerError("streams that are scored together must come from the same detector")
    with ExitStack() as locks:
        updates = {}
        for stream in sorted(set(streams), key=id):  # a global lock order prevents deadlock
            locks.enter_context(stream._scoring_lock)
            updates[stream] = stream._updates.copy()
        windows = [window for queue in updates.values() for window in _list_windows(queue)]
        scored = iter(score_windows(model, windows))
        turns = {stream: stream._apply_updates(queue, scored) for stream, queue in updates.items()}
    return [turns.pop(stream, []) for stream in streams]


def _list_windows(updates: Sequence[_Update]) -> list[Window]:
    return [window for update in updates for window in update.windows + update.previews]
