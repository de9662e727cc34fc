"""The equal error rate (EER) and its bootstrap confidence interval over speakers."""

from collections.abc import Callable

import numpy as np

RESAMPLE_COUNT = 1000
_MAX_BATCH_ELEMENTS = 2**22


def compute_eer(scores: np.ndarray, angry: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the error rate at which the linearly interpolated miss and false alarm rates meet.

    Args:
        scores: Shape (utterances,); higher means angrier.
        angry: Boolean labels, shape (utterances,). The result is NaN if a class is absent.
        weights: Sampling weights, shape (utterances,); by default equal.
    """
    columns = np.ones((len(scores), 1), np.int32) if weights is None else weights[:, None]
    return float(compute_weighted_eers(scores, angry, columns)[0])


def bootstrap_eers(
    scores: np.ndarray, angry: np.ndarray, groups: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the EERs of resamples that draw whole groups with replacement.

    The resamples depend only on `groups`, so results of two systems on one corpus are paired.

    Args:
        scores: Shape (utterances,).
        angry: Boolean labels, shape (utterances,).
        groups: The speaker group of each utterance, shape (utterances,).
        weights: Sampling weights, shape (utterances,); by default equal.

    Returns:
        Shape (RESAMPLE_COUNT,); NaN where a resample lacks a class.
    """

    def compute_eers(counts: np.ndarray) -> np.ndarray:
        columns = counts if weights is None else counts * weights[:, None]
        return compute_weighted_eers(scores, angry, columns)

    return bootstrap_statistic(compute_eers, groups)


def bootstrap_statistic(
    compute_statistic: Callable[[np.ndarray], np.ndarray],
    groups: np.ndarray,
    population: np.ndarray | None = None,
) -> np.ndarray:
    """Return a statistic, shape (RESAMPLE_COUNT,), of resamples that draw whole groups.

    Args:
        compute_statistic: Maps integer weights (utterances, resamples) to shape (resamples,).
        groups: The speaker group of each utterance, shape (utterances,).
        population: The sorted groups to draw from; by default, those in `groups`. Calls with equal
            populations draw the same resamples.
    """
    names = np.unique(groups) if population is None else population
    group_indices = names.searchsorted(groups)
    rng, probabilities = np.random.default_rng(0), np.full(len(names), 1 / len(names))
    batch_size = max(1, _MAX_BATCH_ELEMENTS // len(groups))
    statistics = []
    for size in np.diff([*range(0, RESAMPLE_COUNT, batch_size), RESAMPLE_COUNT]):
        group_counts = rng.multinomial(len(names), probabilities, size).T.astype(np.int32, "C")
        statistics.append(compute_statistic(group_counts[group_indices]))
    return np.concatenate(statistics)


def compute_interval(resampled: np.ndarray) -> tuple[float, float]:
    """Return the 2.5th and 97.5th percentiles of `resampled`, ignoring NaN."""
    low, high = np.nanpercentile(resampled, [2.5, 97.5])
    return float(low), float(high)


def compute_weighted_eers(scores: np.ndarray, angry: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the EER (resamples,) for each column of `weights` (utterances, resamples)."""
    thresholds, columns = np.unique(scores), np.arange(weights.shape[1])
    classes = []
    for mask in (angry, ~angry):
        indices = np.flatnonzero(mask)[np.argsort(scores[mask])]
        cumulative = np.zeros((len(indices) + 1, len(columns)), weights.dtype)
        np.cumsum(weights[indices], axis=0, out=cumulative[1:])
        # Operating point k rejects the k lowest distinct scores.
        rejected_counts = np.append(0, np.searchsorted(scores[indices], thresholds, side="right"))
        classes.append((cumulative, rejected_counts))

    def compute_rates(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the miss rates at `points`, and the miss minus the false alarm rates."""
        misses, rejections = (sums[counts[points], columns] / sums[-1] for sums, counts in classes)
        return misses, misses - (1 - rejections)

    # The difference rises from -1 to 1, so bisection finds the points around its zero.
    low, high = np.zeros_like(columns), np.full_like(columns, len(thresholds))
    with np.errstate(invalid="ignore"):
        for _ in range((len(thresholds) - 1).bit_length()):
            middle = (low + high) // 2
            is_above = compute_rates(middle)[1] >= 0
            low, high = np.where(is_above, low, middle), np.where(is_above, middle, high)
        (low_misses, low_difference), (high_misses, high_difference) = map(
            compute_rates, (low, high)
        )
        fraction = -low_difference / (high_difference - low_difference)
    return (1 - fraction) * low_misses + fraction * high_misses
