"""Cross-wise forward feature selection for a two-class LDA (Neiberg and Elenius, 2008)."""

from typing import NamedTuple

import torch
from torch import Tensor

# A feature whose residual variance is below this is a linear function of the earlier ones.
_MIN_RESIDUAL_VARIANCE = 1e-6


class LabelledVectors(NamedTuple):
    vectors: Tensor  # (utterances, features), standardised, float64
    labels: Tensor  # (utterances,), true for the target class


class IncrementalLDA:
    """An LDA with equal priors to which features are added one at a time.

    Each feature is held as its residual after those already added, so evaluating every candidate
    takes one matrix product instead of one fit each.

    Args:
        train: The training data.
        shrinkage: Weight of the diagonal in the within-class covariance, from 0 to 1.
    """

    def __init__(self, train: LabelledVectors, shrinkage: float) -> None:
        anger, other = train.vectors[train.labels], train.vectors[~train.labels]
        self.midpoint = (anger.mean(0) + other.mean(0)) / 2
        self.difference = anger.mean(0) - other.mean(0)
        within = torch.atleast_2d(anger.T.cov(correction=0) + other.T.cov(correction=0)) / 2
        self.covariance = (1 - shrinkage) * within + shrinkage * within.diag().diag()
        self.residuals = torch.ones_like(self.midpoint).diag()  # one row per feature
        self.weights = torch.zeros_like(self.midpoint)

    def compute_candidate_weights(self, candidates: list[int]) -> Tensor:
        """Return the weights `(candidates, features)` that adding each candidate would give."""
        gains = self.difference * self._invert_variances()
        return self.weights + (gains[:, None] * self.residuals)[candidates]

    def add_feature(self, feature: int) -> Tensor:
        """Add `feature` to the model and return the new weights `(features,)`."""
        self.weights = self.compute_candidate_weights([feature])[0]
        slopes = self.covariance[feature] * self._invert_variances()[feature]
        self.residuals = self.residuals - slopes.outer(self.residuals[feature])
        self.difference = self.difference - slopes * self.difference[feature]
        self.covariance = self.covariance - slopes.outer(self.covariance[feature])
        return self.weights

    def add_features(self, features: list[int]) -> Tensor:
        """Add `features` in order and return the weights after each, `(added, features)`."""
        return torch.stack([self.add_feature(feature) for feature in features])

    def compute_recalls(self, weights: Tensor, test: LabelledVectors) -> Tensor:
        """Return the average recall on `test` of each row of `weights`."""
        flagged = (test.vectors @ weights.T > weights @ self.midpoint).double()
        return (flagged[test.labels].mean(0) + 1 - flagged[~test.labels].mean(0)) / 2

    def _invert_variances(self) -> Tensor:
        variances = self.covariance.diagonal()
        return variances.reciprocal().where(variances > _MIN_RESIDUAL_VARIANCE, 0)


def select_features(
    first: LabelledVectors, second: LabelledVectors, shrinkage: float
) -> tuple[list[int], int]:
    """Rank the features on two halves of the training data.

    Each half's ranking is weighted by the best average recall that it reached on the other half.

    Returns:
        All features, best first, and the number of them with the best average recall.
    """
    splits = [(first, second), (second, first)]
    mean_ranks = torch.zeros(first.vectors.shape[1], dtype=torch.float64)
    for train, test in splits:
        order, best_recall = _run_forward_selection(train, test, shrinkage)
        mean_ranks += torch.tensor(order).argsort().double() * (best_recall + 1e-9)
    ranking = mean_ranks.argsort(stable=True).tolist()
    recalls = torch.zeros_like(first.vectors[0])
    for train, test in splits:
        lda = IncrementalLDA(train, shrinkage)
        recalls += lda.compute_recalls(lda.add_features(ranking), test)
    return ranking, int(recalls.argmax()) + 1


def _run_forward_selection(
    train: LabelledVectors, test: LabelledVectors, shrinkage: float
) -> tuple[list[int], float]:
    lda, order, best_recall = IncrementalLDA(train, shrinkage), [], 0.0
    candidates = list(range(train.vectors.shape[1]))
    while candidates:
        recalls = lda.compute_recalls(lda.compute_candidate_weights(candidates), test)
        order.append(candidates.pop(int(recalls.argmax())))
        lda.add_feature(order[-1])
        best_recall = max(best_recall, float(recalls.max()))
    return order, best_recall
