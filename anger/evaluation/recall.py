"""The metrics of a multi-class task. Rates are fractions of 1."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from anger.evaluation.eer import bootstrap_statistic, compute_interval

NO_PREDICTION = -1


def compute_class_metrics(
    predictions: np.ndarray,
    labels: np.ndarray,
    class_names: Sequence[str],
    groups: np.ndarray | None = None,
) -> dict[str, Any]:
    """Compute the metrics that `metrics.json` holds for one set of utterances.

    Args:
        predictions: Class indices, shape (utterances,). `NO_PREDICTION` counts as an error.
        labels: Class indices, shape (utterances,).
        class_names: The name of each class index.
        groups: The speaker groups to resample, shape (utterances,). The interval is None without
            at least two.

    Returns:
        Metrics by name. Absent classes have the recall None, and are left out of the average.
        `confusion` is indexed by `[label][prediction]`.
    """
    size, is_correct, interval = len(class_names), predictions == labels, None
    cells = (size * labels + predictions)[predictions != NO_PREDICTION]
    confusion = np.bincount(cells, minlength=size * size).reshape(size, size)
    counts = np.bincount(labels, minlength=size).tolist()
    compute_recalls = partial(compute_weighted_recalls, is_correct, labels)
    if groups is not None and len(np.unique(groups)) > 1:
        interval = compute_interval(bootstrap_statistic(compute_recalls, groups))
    return {
        "unweighted_average_recall": float(compute_recalls(np.ones((len(labels), 1)))[0]),
        "unweighted_average_recall_interval": interval,
        "accuracy": float(is_correct.mean()),
        "recall_by_class": {
            name: int(hits) / count if count else None
            for name, hits, count in zip(class_names, confusion.diagonal(), counts, strict=True)
        },
        "confusion": confusion.tolist(),
        "utterances": len(labels),
    }


def compute_weighted_recalls(
    is_correct: np.ndarray, labels: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return the unweighted average recall (resamples,) over the classes in each resample.

    Args:
        is_correct: Whether each prediction is correct, shape (utterances,).
        labels: The true classes, shape (utterances,).
        weights: How often each utterance is drawn, shape (utterances, resamples).
    """
    membership = (np.unique(labels)[:, None] == labels).astype(float)  # (classes, utterances)
    totals, hits = membership @ weights, (membership * is_correct) @ weights
    with np.errstate(invalid="ignore"):
        return (hits / totals.clip(1)).sum(0) / (totals > 0).sum(0)
