"""A summary of forward feature selection over folds (Neiberg and Elenius, Table 2, Figure 2)."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from torch import Tensor

from anger.models.backends.lda import LDA
from anger.models.detector import Branch

# A fold's branch, and the frames, references and labels of its test utterances.
type SelectionFold = tuple[Branch, Sequence[Tensor], Sequence[Tensor] | None, np.ndarray]


def describe_selection(folds: Sequence[SelectionFold], names: Sequence[str]) -> dict[str, Any]:
    """Return the features by mean rank, each fold's count, and the recalls for every count."""
    ldas, decisions = [cast(LDA, branch.backend) for branch, *_ in folds], []
    for lda, (branch, utterances, references, _) in zip(ldas, folds, strict=True):
        packed_references = None if references is None else branch.pack_frames(references)
        vectors = lda.compute_vectors(*branch.pack_frames(utterances), packed_references).double()
        decisions.append((vectors @ lda.nested_weights.T.double() + lda.nested_biases > 0).cpu())
    flagged, labels = np.concatenate(decisions), np.concatenate([fold[-1] for fold in folds])
    anger_recalls, other_recalls = flagged[labels].mean(0), 1 - flagged[~labels].mean(0)
    mean_ranks = np.mean([lda.ranking.argsort().tolist() for lda in ldas], axis=0)
    return {
        "ranking": [names[feature] for feature in mean_ranks.argsort(kind="stable")],
        "selected": [int(lda.selected) for lda in ldas],
        "recall_by_count": {
            "average": ((anger_recalls + other_recalls) / 2).tolist(),
            "anger": anger_recalls.tolist(),
            "other": other_recalls.tolist(),
        },
    }
