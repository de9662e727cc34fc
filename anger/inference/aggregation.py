"""Aggregate window scores into turn scores, and turn scores into channel scores."""

from collections.abc import Sequence

import numpy as np

# `python -m benchmarks.calls` measures alternatives to these two values.
CHANNEL_WINDOW_SECONDS = 4.0
LENGTH_PENALTY = 0.05

TURN_WINDOW_SECONDS = 10.0


def compute_channel_score(
    durations: Sequence[float],
    scores: Sequence[float],
    window_seconds: float = CHANNEL_WINDOW_SECONDS,
    penalty: float = LENGTH_PENALTY,
) -> float:
    """Return the maximum window mean minus `penalty * ln(max(T / window_seconds, 1))`.

    T is the total speech duration. The penalty offsets the growth of a maximum with T.

    Args:
        durations: Duration in seconds of each turn of one channel, in time order.
        scores: Score of each turn.
        window_seconds: Length of the sliding window, excluding pauses.
        penalty: Coefficient of the length penalty.
    """
    window_count = max(sum(durations) / window_seconds, 1)
    maximum = compute_max_window_mean(durations, scores, window_seconds)
    return maximum - penalty * float(np.log(window_count))


def compute_max_window_mean(
    durations: Sequence[float], scores: Sequence[float], window_seconds: float
) -> float:
    """Return the maximum time-weighted mean score of a window over concatenated segments.

    Args:
        durations: Duration of each segment in seconds.
        scores: Score of each segment.
        window_seconds: Window length. It is limited to the total duration.
    """
    edges = np.cumsum([0, *durations])
    totals = np.cumsum([0, *np.multiply(durations, scores)])
    window_seconds = min(window_seconds, edges[-1])
    # The optimal window starts or ends at a segment boundary.
    starts = np.concatenate([edges, edges - window_seconds]).clip(0, edges[-1] - window_seconds)
    sums = np.interp(starts + window_seconds, edges, totals) - np.interp(starts, edges, totals)
    return float(sums.max() / window_seconds)
