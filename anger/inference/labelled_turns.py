"""Score a manifest's utterances as `anger detect` does, keeping each window's pooled vector."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from anger.audio.decode import read_blocks
from anger.audio.silero import VAD_SAMPLE_RATE
from anger.audio.windowing import Window
from anger.data.audio import read_utterance
from anger.data.utterance import Utterance
from anger.inference.aggregation import TURN_WINDOW_SECONDS, compute_max_window_mean
from anger.inference.recording import Blocks, find_turn_windows
from anger.inference.scoring import score_speech
from anger.models.backends.pooled import PooledBackEnd
from anger.models.detector import Detector
from anger.parallel import parallel_map

_BOUNDARY_TOLERANCE_SECONDS = 0.051  # a spreadsheet may round the times to one decimal

type _TurnWindows = tuple[float, float, list[Window]]  # start, end, and the windows with speech


@dataclass(frozen=True)
class WindowedTurn:
    """A turn whose score can be recomputed from new scores of its windows.

    Attributes:
        seconds: Duration of the turn.
        durations: Seconds (windows,).
        scores: Shape (windows,).
        vectors: The concatenated inputs of the requested back ends' weights, (windows, dimensions).
    """

    seconds: float
    durations: np.ndarray
    scores: np.ndarray
    vectors: np.ndarray

    @property
    def score(self) -> float:
        """The score that detection gives the turn."""
        return compute_max_window_mean(
            self.durations.tolist(), self.scores.tolist(), TURN_WINDOW_SECONDS
        )


def score_utterances(
    model: Detector, utterances: Sequence[Utterance], backends: Sequence[PooledBackEnd] = ()
) -> list[list[WindowedTurn]]:
    """Return the turns of each utterance.

    An utterance with the `start` and `end` of a turn that detection finds in the whole recording
    is that turn, with the same score. Any other is treated as a recording of its own.

    Args:
        model: The detector.
        utterances: The rows of manifests.
        backends: The back ends of `model` whose vectors are kept.
    """
    indices_by_channel, results = defaultdict(list), dict[int, list[WindowedTurn]]()
    for index, utterance in enumerate(utterances):
        indices_by_channel[utterance.path, utterance.channel].append(index)

    def score_channel(indices: list[int]) -> None:
        for index, turns in _find_utterance_turns(model, {i: utterances[i] for i in indices}):
            results[index] = [_score_turn(model, turn, captured) for turn in turns]
            progress.update()

    with (
        tqdm(total=len(utterances), unit="utterance", disable=None, leave=False) as progress,
        _capture_vectors(backends) as captured,
    ):
        parallel_map(score_channel, list(indices_by_channel.values()))
    return [results[index] for index in range(len(utterances))]


def _find_turns(
    model: Detector, blocks: Blocks, path: Path, channel: int
) -> Iterator[_TurnWindows]:
    for windows in find_turn_windows(model, blocks, str(path), channel):
        span, speech = windows[-1].completed_turn, [w for w in windows if w.samples is not None]
        if span and speech:
            yield span.start / VAD_SAMPLE_RATE, span.end / VAD_SAMPLE_RATE, speech


def _find_utterance_turns(
    model: Detector, utterances: dict[int, Utterance]
) -> Iterator[tuple[int, list[_TurnWindows]]]:
    """Yield the index and the turns of each of `utterances`, which share a file and a channel."""
    first, remaining = next(iter(utterances.values())), dict(utterances)
    segments = {i: (u.start or 0, u.end) for i, u in utterances.items() if u.end is not None}
    if segments:
        last_end = max(end for _, end in segments.values())
        for turn in _find_turns(model, read_blocks(first.path), first.path, first.channel or 1):
            for index, (start, end) in segments.items():
                if max(abs(start - turn[0]), abs(end - turn[1])) <= _BOUNDARY_TOLERANCE_SECONDS:
                    del remaining[index]
                    yield index, [turn]
            if turn[1] >= last_end - _BOUNDARY_TOLERANCE_SECONDS:
                break
    for index, utterance in remaining.items():
        samples, sample_rate = read_utterance(utterance)
        yield index, list(_find_turns(model, [(samples[None], sample_rate)], utterance.path, 1))


def _score_turn(model: Detector, turn: _TurnWindows, captured: threading.local) -> WindowedTurn:
    start, end, windows = turn
    captured.vectors = [np.empty((len(windows), 0), np.float32)]
    scores = score_speech(model, [w.samples for w in windows if w.samples is not None])
    durations = [(window.span.end - window.span.start) / VAD_SAMPLE_RATE for window in windows]
    vectors = np.concatenate(captured.vectors, axis=1)
    return WindowedTurn(end - start, np.array(durations), np.array(scores), vectors)


@contextmanager
def _capture_vectors(backends: Sequence[PooledBackEnd]) -> Iterator[threading.local]:
    """Append what each back end multiplies by its weights to the calling thread's `vectors`."""
    captured = threading.local()

    def append_vectors(backend: Any, inputs: tuple, _: object) -> None:
        vectors = backend.clip_vectors(backend.compute_vectors(*inputs))
        captured.vectors.append(vectors.float().cpu().numpy())

    with ExitStack() as hooks:
        for backend in backends:
            hooks.enter_context(backend.register_forward_hook(append_vectors))
        yield captured
