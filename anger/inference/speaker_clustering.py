"""Divide some speech into two clusters of voices, and judge whether they are two people."""

from typing import NamedTuple

import numpy as np

_INITIAL_DIRECTIONS, _ITERATIONS = 3, 6
_CHANGE_PENALTY = 0.25  # of a change of speaker within a window, in squared embedding distance
_MIN_EDGE_CELLS = 3  # between a window's edge and a change, so that both parts can be scored
_FULL_WEIGHT_SECONDS = 0.8  # cells of a shorter window have less reliable embeddings
_MIN_RUN_SECONDS = 0.9
_MAX_RUN_COUNT, _MAX_SPEAKER_SECONDS = 8, 12.0  # more of either is no further evidence
# A logistic regression of `compute_evidence`; `recipes/speaker_decision.py` fits it.
EVIDENCE_WEIGHTS = np.array([6.47, -14.63, 2.6, 7.08, 6.88, 7.27])
_SPLIT_PENALTY = 0.5  # in log odds: wrongly splitting one person is the costlier error


class Cells(NamedTuple):
    """A window of speech as consecutive cells of equal length, each embedded with its context.

    Attributes:
        seconds: Duration of the window.
        embeddings: Unit vectors (cells, features).
        arousals: (cells,), about 1 higher in anger than in the same speaker's other speech.
    """

    seconds: float
    embeddings: np.ndarray
    arousals: np.ndarray


class Partition(NamedTuple):
    """Two clusters of cells.

    Attributes:
        labels: Booleans (cells,) over all windows.
        means: The clusters' mean embeddings (2, features).
        evidence: The inputs (inputs,) of `probability`.
    """

    labels: np.ndarray
    means: np.ndarray
    evidence: np.ndarray

    @property
    def probability(self) -> float:
        """The probability that the clusters are two people."""
        return float(1 / (1 + np.exp(_SPLIT_PENALTY - self.evidence @ EVIDENCE_WEIGHTS)))


def partition_cells(windows: list[Cells]) -> Partition | None:
    """Run 2-means with a penalty on changes within `windows`; None if one cluster stays empty."""
    embeddings = np.concatenate([window.embeddings for window in windows]).astype(np.float64)
    counts = [len(window.embeddings) for window in windows]
    window_seconds = np.repeat([window.seconds for window in windows], counts)
    weights = np.minimum(window_seconds / _FULL_WEIGHT_SECONDS, 1) ** 2
    penalties = np.concatenate([_build_change_penalties(count) for count in counts])
    centred = embeddings - np.average(embeddings, 0, weights)
    directions = np.linalg.eigh(centred.T * weights @ centred)[1].T[-_INITIAL_DIRECTIONS:]
    best_gain, best = -np.inf, None
    for direction in directions:
        labels = centred @ direction > 0
        for _ in range(_ITERATIONS):
            if labels.any() == labels.all():
                break
            margins = compute_margins(embeddings, _compute_means(embeddings, weights, labels))
            previous, labels = labels, _decode_labels(weights * margins, penalties)
            if np.array_equal(labels, previous):
                break
        if labels.any() == labels.all():
            continue
        means = _compute_means(embeddings, weights, labels)
        gain = np.bincount(labels, weights) @ np.square(means).sum(axis=1) / 2
        if (gain := gain - penalties[1:][np.diff(labels)].sum()) > best_gain:
            best_gain, best = gain, (labels, means)
    if best is None:
        return None
    arousals = np.concatenate([window.arousals for window in windows])
    arousal_gap = abs(np.subtract(*_compute_means(arousals, weights, best[0])))
    cell_seconds = window_seconds / np.repeat(counts, counts)
    return Partition(*best, compute_evidence(*best, cell_seconds, penalties == 0, arousal_gap))


def compute_margins(embeddings: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Return how much closer (..., features) are to `means[1]` than to `means[0]`, (...)."""
    return (embeddings - means.mean(axis=0)) @ (means[1] - means[0])


def compute_evidence(
    labels: np.ndarray,
    means: np.ndarray,
    cell_seconds: np.ndarray,
    is_first: np.ndarray,
    arousal_gap: float,
) -> np.ndarray:
    """Return the evidence (inputs,) on whether two clusters are two people.

    Two people have distant voices, both say much, and alternate. An outburst also changes a voice,
    but the clusters then differ in arousal and seldom alternate at pauses.

    Args:
        labels: Booleans (cells,).
        means: The clusters' mean embeddings (2, features).
        cell_seconds: Durations (cells,).
        is_first: Whether each cell starts a window, (cells,).
        arousal_gap: The absolute difference between the clusters' mean arousals.
    """
    cosine = means[0] @ means[1] / np.linalg.norm(means, axis=1).prod()
    minor_seconds = min(*np.bincount(labels, cell_seconds), _MAX_SPEAKER_SECONDS)
    starts = np.flatnonzero(np.diff(labels, prepend=~labels[0]))
    starts = starts[np.add.reduceat(cell_seconds, starts) > _MIN_RUN_SECONDS]
    changes = starts[1:][np.diff(labels[starts])]
    pause_change_rate = (1 + is_first[changes].sum()) / cell_seconds.sum()
    return np.array(
        [
            np.log(max(1 - cosine, 1e-6)),
            minor_seconds**-0.5,
            np.log(min(1 + len(changes), _MAX_RUN_COUNT)),
            arousal_gap,
            arousal_gap * np.log(pause_change_rate),
            1,
        ]
    )


def _compute_means(values: np.ndarray, weights: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the weighted means (2, ...) of `values` (cells, ...) for each label."""
    memberships = np.stack([~labels, labels]) * weights
    return memberships / memberships.sum(axis=1, keepdims=True) @ values


def _build_change_penalties(cell_count: int) -> np.ndarray:
    """Return the penalty (cells,) of a change of speaker before each cell of one window."""
    penalties = np.full(cell_count, np.inf)
    penalties[_MIN_EDGE_CELLS : max(cell_count - _MIN_EDGE_CELLS + 1, 0)] = _CHANGE_PENALTY
    penalties[0] = 0
    return penalties


def _decode_labels(margins: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return the labels (cells,) that maximise the true cells' `margins` minus the `penalties`.

    This is the Viterbi algorithm on the difference between two states' scores.
    """
    differences, limits = [0.0], penalties.tolist()
    for margin, limit in zip(margins.tolist(), limits, strict=True):
        differences.append(margin + max(-limit, min(differences[-1], limit)))
    labels: list[bool] = []
    for difference, limit in zip(differences[:0:-1], [-1, *limits[:0:-1]], strict=True):
        labels.append(difference > 0 if abs(difference) > limit else labels[-1])
    return np.array(labels[::-1])
