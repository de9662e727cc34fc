"""The base class of linear back ends over one vector per utterance."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from anger.errors import AngerError
from anger.models.backends.base import BackEnd, compute_utterance_means


class StandardisedData(NamedTuple):
    """Training data with zero mean and unit variance, on the back end's device."""

    vectors: Tensor  # (utterances, dimensions): (raw - mean) * scale
    labels: Tensor  # (utterances,), true for the target class, or class indices
    sample_weights: Tensor  # (utterances,): balance the classes and the corpora
    mean: Tensor  # (dimensions,), float64
    scale: Tensor  # (dimensions,), float64; 0 for a constant dimension
    split_speakers: Callable[[], Tensor]  # returns a mask (utterances,) of half of the speakers
    teacher_outputs: Tensor | None = None  # (utterances, outputs): a score, then auxiliary targets


class PooledBackEnd(BackEnd):
    """A linear score of one pooled vector per utterance, fitted in memory.

    With speaker adaptation, the vector of a reference utterance is subtracted first. Where an
    utterance has none, the mean reference of the training data is subtracted.

    Args:
        features: Number of features per frame.
        pooling: `none` for a front end with one frame per utterance, and `mean_std` for the mean
            and standard deviation over frames. `endpoints`, the first frame minus the last, is
            what format-1 models computed from frame-level features.
        classes: See `BackEnd`.
    """

    training_stages = ("pooled_fit",)
    supports_references = True

    weights: Tensor  # (dimensions,) or (classes, dimensions)
    bias: Tensor  # a scalar or (classes,)
    mean_reference: Tensor  # (dimensions,)

    def __init__(self, features: int, pooling: str = "none", classes: int | None = None) -> None:
        super().__init__()
        if pooling not in ("none", "mean_std", "endpoints"):
            raise AngerError(f"backend.pooling must be none or mean_std, not {pooling!r}")
        self.features, self.pooling, self.classes = features, pooling, classes
        self.dimensions = 2 * features if pooling == "mean_std" else features
        class_axis = (classes,) if classes else ()
        weights = torch.zeros(*class_axis, self.dimensions, dtype=torch.float32)
        self.register_buffer("weights", weights)
        self.register_buffer("bias", weights.new_zeros(class_axis))
        self.register_buffer("mean_reference", weights.new_zeros(self.dimensions))

    def forward(
        self, frames: Tensor, frame_counts: Tensor, references: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Score a packed batch; see `BackEnd.forward` and `compute_vectors`."""
        vectors = self.compute_vectors(frames, frame_counts, references)
        return self.score_vectors(self.clip_vectors(vectors).double()).to(vectors.dtype)

    def score_vectors(self, vectors: Tensor) -> Tensor:
        """Return the scores of clipped float64 `vectors`, `(batch, dimensions)`."""
        return vectors.inner(self.weights.double()) + self.bias

    def clip_vectors(self, vectors: Tensor) -> Tensor:
        """Return `vectors` limited to the range in which the linear score is valid."""
        return vectors

    def compute_vectors(
        self, frames: Tensor, frame_counts: Tensor, references: tuple[Tensor, Tensor] | None = None
    ) -> Tensor:
        """Return the pooled vectors `(batch, dimensions)` minus their references.

        Args:
            frames: `(frames, features)`, the concatenated utterances.
            frame_counts: `(batch,)` frames per utterance.
            references: The same two tensors for the reference of each utterance. A count of 0
                means that the utterance has none.
        """
        vectors = self._pool_frames(frames, frame_counts)
        if references is None:
            return vectors - self.mean_reference
        reference_frames, reference_counts = references
        has_reference = reference_counts > 0
        subtrahends = self.mean_reference.repeat(len(vectors), 1)
        if len(reference_frames):
            pooled = self._pool_frames(reference_frames, reference_counts[has_reference])
            subtrahends[has_reference] = pooled
        return vectors - subtrahends

    @torch.no_grad()
    def fit(
        self,
        frames: Tensor,
        frame_counts: Tensor,
        labels: Tensor,
        sample_weights: Tensor,
        split_speakers: Callable[[], Tensor],
        references: tuple[Tensor, Tensor] | None = None,
        teacher_outputs: Tensor | None = None,
    ) -> None:
        """Fit `weights` and `bias` on the back end's device.

        Args:
            frames: `(frames, features)`, the concatenated training utterances.
            frame_counts: `(utterances,)` frames per utterance.
            labels: `(utterances,)`, true for the target class, or class indices.
            sample_weights: `(utterances,)`.
            split_speakers: Returns a mask `(utterances,)` of half of the speakers, for choices
                that need held-out data.
            references: As for `compute_vectors`.
            teacher_outputs: `(utterances, outputs)`, for a back end with `needs_teacher`.
        """
        self.mean_reference.zero_()
        if references is not None and len(references[0]):
            pooled = self._pool_frames(references[0], references[1][references[1] > 0])
            self.mean_reference.copy_(pooled.mean(0))
        vectors = self.compute_vectors(frames, frame_counts, references)
        # In blocks and in place: an encoder's vectors can take gigabytes.
        blocks = vectors.split(1024)
        mean = torch.stack([block.double().sum(0) for block in blocks]).sum(0) / len(vectors)
        vectors -= mean.float()
        squares = torch.stack([block.double().square().sum(0) for block in blocks]).sum(0)
        deviation = (squares / len(vectors)).sqrt()
        # Scaling a dimension that varies by rounding alone would add noise to the score.
        scale = deviation.reciprocal().where(deviation > 1e-5 + 1e-6 * mean.abs(), 0)
        vectors *= scale.float()
        weights, bias = self.solve_weights(
            StandardisedData(
                vectors, labels, sample_weights, mean, scale, split_speakers, teacher_outputs
            )
        )
        self.weights.copy_(weights * scale)
        self.bias.copy_(bias - weights @ (mean * scale))

    def solve_weights(self, data: StandardisedData) -> tuple[Tensor, Tensor]:
        """Return the float64 `weights` and `bias` for standardised vectors."""
        raise NotImplementedError

    def _pool_frames(self, frames: Tensor, frame_counts: Tensor) -> Tensor:
        frames = torch.as_tensor(frames, device=self.weights.device)
        frames = frames.to(torch.promote_types(frames.dtype, torch.float32))
        if frames.ndim != 2 or frames.shape[1] != self.features:
            raise AngerError(f"frames must be (n, {self.features}), not {tuple(frames.shape)}")
        if self.pooling == "none":
            if frames.shape[0] != frame_counts.shape[0]:
                raise AngerError("backend.pooling=none requires one frame per utterance")
            return frames
        if self.pooling == "endpoints":
            ends = frame_counts.cumsum(0)
            return frames[ends - frame_counts] - frames[ends - 1] * (frame_counts[:, None] > 1)
        means = compute_utterance_means(frames, frame_counts)
        variances = compute_utterance_means(frames.double().square(), frame_counts) - means.square()
        return torch.cat([means, variances.clamp(min=1e-12).sqrt()], dim=1).to(frames.dtype)
