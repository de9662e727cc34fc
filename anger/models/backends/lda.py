"""The linear discriminant back end of Neiberg and Elenius (2008)."""

import torch
from torch import Tensor

from anger.errors import check_integer, check_number
from anger.models.backends.base import MAX_FEATURES
from anger.models.backends.pooled import PooledBackEnd, StandardisedData
from anger.models.backends.selection import IncrementalLDA, LabelledVectors, select_features


class LDA(PooledBackEnd):
    """Linear discriminant analysis with equal priors.

    Args:
        features: Number of features per frame.
        columns: Indices of the dimensions to use. By default, forward selection chooses them.
        shrinkage: Weight of the diagonal in the within-class covariance, from 0 to 1.
        pooling: See `PooledBackEnd`.
    """

    # These exist only with forward selection.
    ranking: Tensor  # (dimensions,), best first
    selected: Tensor  # the number of ranked dimensions in use
    nested_weights: Tensor  # (dimensions, dimensions): row k uses the k + 1 best
    nested_biases: Tensor  # (dimensions,)

    def __init__(
        self,
        features: int,
        columns: list[int] | None = None,
        shrinkage: float = 0.5,
        pooling: str = "none",
    ) -> None:
        super().__init__(features, pooling)
        size = self.dimensions
        check_integer("the number of features of an LDA", size, 1, MAX_FEATURES)
        check_number("backend.shrinkage", shrinkage, 1e-6, 1)
        for column in columns or ():
            check_integer("each of backend.columns", column, 0, size - 1)
        self.columns, self.shrinkage = columns, shrinkage
        if columns is None:
            self.register_buffer("ranking", torch.arange(size))
            self.register_buffer("selected", torch.tensor(size))
            self.register_buffer("nested_weights", self.weights.new_zeros(size, size))
            self.register_buffer("nested_biases", self.weights.new_zeros(size))

    def solve_weights(self, data: StandardisedData) -> tuple[Tensor, Tensor]:
        vectors, labels = data.vectors.double(), data.labels
        lda = IncrementalLDA(LabelledVectors(vectors, labels), self.shrinkage)
        if self.columns:
            weights = lda.add_features(self.columns)[-1]
        else:
            half = data.split_speakers()
            first, second = (LabelledVectors(vectors[mask], labels[mask]) for mask in (half, ~half))
            ranking, count = select_features(first, second, self.shrinkage)
            nested = lda.add_features(ranking)
            self.ranking.copy_(torch.tensor(ranking))
            self.selected.fill_(count)
            self.nested_weights.copy_(nested * data.scale)
            self.nested_biases.copy_(-nested @ (lda.midpoint + data.mean * data.scale))
            weights = nested[count - 1]
        return weights, -weights @ lda.midpoint
