"""Detection metrics of one set of scores. Rates are fractions of 1."""

from typing import Any

import numpy as np

from anger.evaluation.eer import bootstrap_eers, compute_eer, compute_interval


def compute_metrics(
    scores: np.ndarray, flagged: np.ndarray, angry: np.ndarray, groups: np.ndarray | None = None
) -> dict[str, Any]:
    """Compute the metrics that `metrics.json` holds for one set of utterances.

    Args:
        scores: Log-likelihood ratios, shape (utterances,).
        flagged: Boolean decisions, shape (utterances,).
        angry: Boolean labels, shape (utterances,).
        groups: The speaker groups to resample, shape (utterances,). `eer_interval` is None
            without at least two.

    Returns:
        Metrics by name; None for those that need an absent class. The `*_sd` entries are binomial
        standard deviations, as in Neiberg and Elenius (2008). `confusion` is indexed by
        `[label][decision]`.
    """
    confusion = np.bincount(2 * angry + flagged, minlength=4).reshape(2, 2)
    class_counts = confusion.sum(1)
    with np.errstate(invalid="ignore"):
        recalls = confusion.diagonal() / class_counts
    deviations = np.sqrt(recalls * (1 - recalls) / class_counts)
    rates = {
        "average_recall": recalls.mean(),
        "average_recall_sd": np.hypot(*deviations) / 2,
        "anger_recall": recalls[1],
        "anger_recall_sd": deviations[1],
        "other_recall": recalls[0],
        "other_recall_sd": deviations[0],
        "false_alarm_rate": 1 - recalls[0],
    }
    has_both_classes, interval = class_counts.all(), None
    if has_both_classes and groups is not None and len(np.unique(groups)) > 1:
        interval = compute_interval(bootstrap_eers(scores, angry, groups))
    return {
        "eer": compute_eer(scores, angry) if has_both_classes else None,
        "eer_interval": interval,
        **{name: None if np.isnan(rate) else float(rate) for name, rate in rates.items()},
        "auc": compute_auc(scores, angry) if has_both_classes else None,
        "cllr": compute_cllr(scores, angry) if has_both_classes else None,
        "confusion": confusion.tolist(),
        "utterances": len(scores),
    }


def compute_auc(scores: np.ndarray, angry: np.ndarray) -> float:
    """Return the area under the ROC curve of `scores` for labels `angry`, both (utterances,)."""
    negatives, positives = np.sort(scores[~angry]), scores[angry]
    ranks = negatives.searchsorted(positives, "left") + negatives.searchsorted(positives, "right")
    return float(ranks.mean() / (2 * len(negatives)))


def compute_cllr(scores: np.ndarray, angry: np.ndarray) -> float:
    """Return the log-likelihood-ratio cost in bits; 1 is the cost of constant zero scores.

    Args:
        scores: Natural log-likelihood ratios, shape (utterances,).
        angry: Boolean labels, shape (utterances,).
    """
    costs = np.logaddexp(0, np.where(angry, -scores, scores)) / np.log(2)
    return float(costs[angry].mean() + costs[~angry].mean()) / 2


def compute_rates_by_label(labels: np.ndarray, flagged: np.ndarray) -> dict[str, float]:
    """Return the mean of `flagged` for each distinct value of `labels`, both (utterances,)."""
    names, label_indices = np.unique(labels, return_inverse=True)
    rates = np.bincount(label_indices, flagged) / np.bincount(label_indices)
    return dict(zip(names.tolist(), rates.tolist(), strict=True))
