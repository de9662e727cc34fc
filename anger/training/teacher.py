"""The teacher of distilled back ends. Each fold model gets its own fit of it."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from anger.models.backends.pooled import PooledBackEnd
from anger.models.detector import Branch
from anger.training.dataset import FeatureDataset

_PROJECTION_COUNT = 64
_MIN_DEVIATION = 1e-3


class Teacher(NamedTuple):
    """An untrained branch with a pooled back end, and its features of the training variants.

    The student may have further variants. In those, an utterance has the outputs of its original.
    """

    branch: Branch
    dataset: FeatureDataset

    def select_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return those of `rows` that have speech at the teacher's sample rate too."""
        return rows[self.dataset.get_frame_counts(0)[self._find_source_rows(rows)] > 0]

    def compute_outputs(
        self, rows: np.ndarray, split_speakers: Callable[[np.ndarray], Tensor], device: torch.device
    ) -> Tensor:
        """Fit a copy of the back end to `rows` alone, so that no held-out speaker leaks through it.

        Returns:
            (rows, 1 + projections): its scores, then random projections of its features.
        """
        own_rows, indices = np.unique(self._find_source_rows(rows), return_inverse=True)
        backend = cast(PooledBackEnd, deepcopy(self.branch.backend)).to(device)
        frames, counts = self.branch.pack_frames(self.dataset.get_frames(0, own_rows))
        frames, counts = frames.to(device), counts.to(device)
        labels = torch.tensor(self.dataset.labels[own_rows], device=device)
        weights = torch.tensor(self.dataset.compute_sample_weights(own_rows), device=device)
        backend.fit(frames, counts, labels, weights, partial(split_speakers, own_rows))
        vectors = backend.compute_vectors(frames, counts)
        # In blocks: a float64 copy of an encoder's vectors can take gigabytes.
        scores = torch.cat([backend.score_vectors(x.double()) for x in vectors.split(1024)])
        outputs = torch.cat([scores[:, None].float(), _project_vectors(vectors)], dim=1)
        return outputs[torch.tensor(indices, device=device)]

    def _find_source_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the row of `dataset` that gives the outputs for each of the student's `rows`."""
        is_shared = rows < len(self.dataset.labels)
        return np.where(is_shared, rows, rows % len(self.dataset.store.utterances))


def _project_vectors(vectors: Tensor) -> Tensor:
    """Standardise `vectors` in place, and return random projections of them with unit variance."""
    vectors -= vectors.mean(0)
    vectors /= vectors.std(0).clamp(min=_MIN_DEVIATION)
    generator = torch.Generator().manual_seed(0)
    directions = torch.randn(vectors.shape[1], _PROJECTION_COUNT, generator=generator)
    projections = vectors @ directions.to(vectors)
    return projections / projections.std(0).clamp(min=_MIN_DEVIATION)
