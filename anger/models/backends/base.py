"""The base class of back ends."""

import torch
from torch import Tensor

from anger.settings import ModuleWithSettings

# Applies to all but a plain linear score. It bounds the memory that a model file can request.
MAX_FEATURES = 1024
MAX_CLASSES = 64


class BackEnd(ModuleWithSettings):
    """Maps the feature frames of each utterance to uncalibrated scores.

    The constructor takes `features`, `classes` if it supports `task=multiclass`, and otherwise only
    JSON values.

    Attributes:
        classes: The number of classes, or None for a binary target.
        training_stages: Names of the stages that train it, from `anger.training.stages.STAGES`.
        supports_references: Whether `forward` takes reference utterances for speaker adaptation.
        needs_teacher: Whether it is fitted to the outputs of the experiment's `teacher`.
    """

    classes: int | None = None
    training_stages: tuple[str, ...] = ()
    supports_references = False
    needs_teacher = False

    def forward(self, frames: Tensor, frame_counts: Tensor) -> Tensor:
        """Score a packed batch. A higher score is more evidence for the target class.

        Args:
            frames: `(frames, features)`, the concatenated utterances.
            frame_counts: `(batch,)` frames per utterance.

        Returns:
            `(batch,)` scores, or `(batch, classes)` logits.
        """
        raise NotImplementedError


def compute_utterance_means(values: Tensor, frame_counts: Tensor) -> Tensor:
    """Average `(frames, ...)` values over each utterance, giving `(batch, ...)` in float64."""
    frame_counts = torch.as_tensor(frame_counts, device=values.device)
    return torch.segment_reduce(values.double(), "mean", lengths=frame_counts, unsafe=True)
