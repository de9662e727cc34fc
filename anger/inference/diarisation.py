"""Decide whether one channel holds two people, and attribute its turns to them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch

from anger.audio.silero import VAD_SAMPLE_RATE
from anger.audio.spans import Span
from anger.audio.windowing import Window
from anger.inference.channel_scorer import ScoredWindow, build_turn, score_windows
from anger.inference.results import Turn
from anger.inference.speaker_clustering import Cells, compute_margins, partition_cells
from anger.inference.speaker_encoder import (
    STRIDE,
    compute_power_spectra,
    design_filter_bank,
    load_speaker_encoder,
)
from anger.models.detector import Detector

_CELL_STEPS = 5  # 240 ms
_CONTEXT_STEPS = 13  # on each side of a cell's centre


class _Entry(NamedTuple):
    window: ScoredWindow
    parts: list[ScoredWindow]  # the window itself, or its parts, or none without speech
    embeddings: list[np.ndarray]  # (features,) of each part


class Diariser:
    """Separates a channel's speakers batch by batch. It keeps one vector per window, and no audio.

    In a batch that seems to hold two people, a window in which the voice changes is also scored
    in parts. Those scores are used only if the channel as a whole holds two people.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self._batch_seconds: list[float] = []
        self._batch_probabilities: list[float] = []
        self._mean_sums: np.ndarray | None = None  # (2, features), over batches with two people
        self._mean_count = 0

    def add_batch(
        self, model: Detector, windows: Sequence[Window], scored: Sequence[ScoredWindow]
    ) -> None:
        """Append consecutive `windows` and their scores."""
        speech = [(w.span, w.samples) for w in windows if w.samples is not None]
        seconds = sum(end - start for (start, end), _ in speech) / VAD_SAMPLE_RATE
        cells = [embed_cells(samples, model.sample_rate) for _, samples in speech]
        labels = iter(self._label_cells(cells, seconds).tolist())
        cuts = [_find_cuts(list(islice(labels, len(x.embeddings)))) for x in cells]
        parts = [
            part
            for (span, samples), indices in zip(speech, cuts, strict=True)
            if len(indices) > 2
            for part in _cut_window(span, samples, indices)
        ]
        scored_parts = iter(score_windows(model, parts))
        remaining = zip(cells, cuts, strict=True)
        for window in scored:
            if window.score is None:
                self._entries.append(_Entry(window, [], []))
                continue
            window_cells, indices = next(remaining)
            embeddings = [window_cells.embeddings[i:j].mean(axis=0) for i, j in pairwise(indices)]
            own = list(islice(scored_parts, len(embeddings))) if len(indices) > 2 else [window]
            self._entries.append(_Entry(window, own, embeddings))

    def build_turns(self, model: Detector) -> list[Turn] | None:
        """Return the turns with their speakers, or None unless there are two people."""
        if self._mean_sums is None:
            return None
        if np.average(self._batch_probabilities, weights=self._batch_seconds) <= 0.5:
            return None
        means = self._mean_sums / self._mean_count
        turns: list[Turn] = []
        numbers: dict[bool, int] = {}  # in order of first speech
        current: list[tuple[int, ScoredWindow]] = []
        for window, parts, embeddings in self._entries:
            labels = [bool(compute_margins(embedding, means) > 0) for embedding in embeddings]
            speakers = [numbers.setdefault(label, len(numbers) + 1) for label in labels]
            current += zip(speakers, [window] if len(set(speakers)) == 1 else parts, strict=False)
            if window.completed_turn:
                turns += _split_turn(model, current)
                current = []
        return turns if len(numbers) == 2 else None

    def _label_cells(self, cells: list[Cells], seconds: float) -> np.ndarray:
        """Record a batch's clusters; return labels (cells,), which are all equal for one person."""
        partition = partition_cells(cells) if cells else None
        self._batch_seconds.append(seconds)
        self._batch_probabilities.append(partition.probability if partition else 0)
        if partition is None or partition.probability <= 0.5:
            return np.zeros(sum(len(x.embeddings) for x in cells), bool)
        means = partition.means
        if self._mean_sums is None:
            self._mean_sums = np.zeros_like(means)
        is_swapped = np.subtract(*means) @ np.subtract(*self._mean_sums) < 0
        self._mean_sums += means[::-1] if is_swapped else means
        self._mean_count += 1
        return partition.labels


def embed_cells(samples: np.ndarray, sample_rate: int) -> Cells:
    """Embed a window of speech, (samples,) at 8 or 16 kHz."""
    powers = design_filter_bank() @ compute_power_spectra(samples, sample_rate)
    steps = np.arange(len(powers[0, ::STRIDE])) + 0.5
    cell_count = max(round(len(steps) / _CELL_STEPS), 1)
    centres = (np.arange(cell_count) + 0.5) * len(steps) / cell_count
    masks = torch.from_numpy(np.abs(steps - centres[:, None]) < _CONTEXT_STEPS)
    encoder = load_speaker_encoder()
    with torch.inference_mode(), torch.autocast("cpu", enabled=False):
        statistics = encoder(torch.from_numpy(powers[None]), masks)[0]
        embeddings = encoder.project_statistics(statistics)
        arousals = statistics @ encoder.arousal_weights
    return Cells(len(samples) / sample_rate, embeddings.numpy(), arousals.numpy())


def _find_cuts(labels: list[bool]) -> list[int]:
    """Return 0, the index of each change in `labels`, and their count."""
    return [0, *(np.flatnonzero(np.diff(labels)) + 1).tolist(), len(labels)]


def _cut_window(span: Span, samples: np.ndarray, cuts: list[int]) -> Iterator[Window]:
    """Yield the parts of a window between the cell indices `cuts`."""
    for pair in pairwise(cuts):
        start, end = (span.start + (span.end - span.start) * cut // cuts[-1] for cut in pair)
        first, last = (len(samples) * cut // cuts[-1] for cut in pair)
        yield Window(Span(start, end), samples[first:last])


def _split_turn(model: Detector, windows: list[tuple[int, ScoredWindow]]) -> Iterator[Turn]:
    """Yield a turn for each run of one speaker in `windows`, which are (speaker, window)."""
    for speaker, pairs in groupby(windows, lambda pair: pair[0]):
        run = [window for _, window in pairs]
        if turn := build_turn(model, Span(run[0].span.start, run[-1].span.end), run):
            yield replace(turn, speaker=speaker)
