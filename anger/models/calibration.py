"""Calibration of raw scores to log-likelihood ratios, and decision thresholds."""

from functools import partial

import numpy as np
import torch

from anger.models.logistic_regression import fit_logistic_regression
from anger.parallel import run_single_threaded

# Scores that are uninformative on held-out speakers keep their order, with ratios near 0.
_MIN_SLOPE = 1e-3
# Per utterance. It keeps the slope finite where the classes do not overlap.
_PENALTY = 0.1


def fit_calibration(
    scores: np.ndarray, labels: np.ndarray, sample_weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Fit a logistic regression with all classes weighted equally, so that the prior cancels.

    Args:
        scores: Raw scores `(utterances, systems)`, or `(utterances, classes, systems)`.
        labels: `(utterances,)`, true for the target class, or class indices.
        sample_weights: `(utterances,)` relative weights within each class.

    Returns:
        Non-negative slopes `(systems,)` and a bias, which is a scalar or `(classes,)`.
    """
    classes = scores.shape[1] if scores.ndim == 3 else None
    if classes:  # an offset that all classes share has no effect
        scores = scores - scores.mean(1, keepdims=True)
    mean, system_count = scores.mean(0), scores.shape[-1]
    deviation = (scores - mean).reshape(-1, system_count).std(0).clip(min=1e-6)
    standardised = (scores - mean) / deviation
    weights = np.ones(len(labels)) if sample_weights is None else sample_weights
    weights = weights / np.bincount(labels, weights)[labels.astype(int)]
    is_used = np.ones(system_count, bool)
    while is_used.any():
        fit = partial(
            fit_logistic_regression,
            torch.tensor(standardised[..., is_used], dtype=torch.float64),
            torch.tensor(labels),
            torch.tensor(weights),
            penalty=_PENALTY / len(labels),
            tolerance=1e-8,
            classes=classes,
        )
        # On so few values, torch's threads only compete with those of SciPy's BLAS.
        fitted, bias = run_single_threaded(fit, torch.device("cpu"))
        slopes = np.zeros(system_count)
        slopes[is_used] = fitted.numpy()
        if (slopes[is_used] > 0).all():
            return slopes / deviation, bias.numpy() - mean @ (slopes / deviation)
        is_used &= slopes > 0
    return _MIN_SLOPE / deviation, -mean @ (_MIN_SLOPE / deviation)


def compute_threshold(
    fraction: float, scores: np.ndarray, weights: np.ndarray | None = None
) -> float:
    """Return the lowest threshold that at most `fraction` of the weighted `scores` exceed."""
    return float(np.quantile(scores, 1 - fraction, method="inverted_cdf", weights=weights))
