"""Choose the turns to label by priority sampling.

Each turn has a size, which grows with its score, and the priority `size / uniform`. For any n, the
n turns of highest priority are a random sample, and `min(1, size / cutoff)` serves as a turn's
inclusion probability, where `cutoff` is the highest priority outside the sample. Sums weighted by
its inverse are unbiased, so labelling can stop at any point.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anger.data.digests import compute_digest

# A turn's size is 1 / (offset + the fraction of turns with a higher score).
RANK_OFFSET = 0.1


class Suggestion(NamedTuple):
    """A turn to label: its `position` in the input, its `size`, and the next turn's priority."""

    position: int
    size: float
    cutoff: float


def suggest_turns(
    scores: np.ndarray, keys: Sequence[object], count: int, rank_offset: float = RANK_OFFSET
) -> list[Suggestion]:
    """Return the `count` turns of highest priority, in descending order.

    Args:
        scores: Shape (turns,).
        keys: A JSON value that identifies each turn. It determines the turn's random number, so
            a page that is rebuilt with more calls keeps its earlier suggestions.
        count: The maximum number of suggestions.
        rank_offset: A smaller value concentrates the sample on the highest scores.
    """
    higher_counts = np.searchsorted(np.sort(-scores), -scores)
    sizes = 1 / (rank_offset + higher_counts / max(len(scores), 1))
    uniforms = np.array([(int(compute_digest(key), 16) + 1) / 2**128 for key in keys])
    order = np.argsort(-sizes / uniforms)
    cutoffs = np.append((sizes / uniforms)[order[1:]], 0)
    return [
        Suggestion(int(position), float(sizes[position]), float(cutoff))
        for position, cutoff in zip(order[:count], cutoffs, strict=False)
    ]


def compute_inclusion_probabilities(sample: Sequence[Suggestion]) -> np.ndarray:
    """Return (turns,) for a prefix of the suggestions. `marks.js` computes the same."""
    sizes = np.array([suggestion.size for suggestion in sample])
    return sizes / np.maximum(sizes, sample[-1].cutoff)
