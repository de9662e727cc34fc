"""The base class of pooled back ends that limit their input to its range in training."""

import torch
from torch import Tensor

from anger.models.backends.pooled import PooledBackEnd, StandardisedData
from anger.models.optional_buffers import register_optional_buffer

_UNBOUNDED = 1e30  # finite, because a model file with infinite values counts as damaged


class ClippedBackEnd(PooledBackEnd):
    """Clips each dimension to its range in the training data.

    With few training speakers, some dimensions hardly vary, and a new speaker would lie hundreds
    of deviations away in them.
    """

    bounds: Tensor  # (2, dimensions): the minimum and the maximum

    def __init__(self, features: int, pooling: str, classes: int | None = None) -> None:
        super().__init__(features, pooling, classes)
        limits = self.weights.new_tensor([[-_UNBOUNDED], [_UNBOUNDED]])
        register_optional_buffer(self, "bounds", limits.repeat(1, self.dimensions))

    def clip_vectors(self, vectors: Tensor) -> Tensor:
        return vectors.clamp(*self.bounds.to(vectors.dtype))

    def fit_bounds(self, data: StandardisedData) -> None:
        """Set `bounds` to the range of `data`, before standardisation."""
        extremes = torch.stack([data.vectors.amin(0), data.vectors.amax(0)])
        self.bounds.copy_(data.mean + extremes / data.scale.where(data.scale > 0, 1))
