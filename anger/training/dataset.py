"""The cached features of a corpus, addressed by row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from anger.data.folds import assign_speaker_groups
from anger.data.store import FeatureStore
from anger.data.variants import AudioVariant

# `batch_frames` counts frames of this many features.
_REFERENCE_FEATURE_COUNT = 39
_SIGNATURE_ROWS = 256


@dataclass
class FeatureDataset:
    """Features by row. Row `v * utterances + u` is utterance `u` in variant `v`.

    Attributes:
        store: The feature cache. Front end `i` of the store belongs to branch `i`.
        variants: The unaugmented variant, then any augmented copies.
        batch_frames: The maximum number of frames in a batch.
        reference_indices: For speaker adaptation, each utterance's reference, or -1.
        corpus_weights: The total weight of each corpus. By default they are equal.
        copy_weight: The weight of an augmented copy, relative to its original.
    """

    store: FeatureStore
    variants: Sequence[AudioVariant]
    batch_frames: int
    reference_indices: np.ndarray | None = None
    corpus_weights: Sequence[float] | None = None
    copy_weight: float = 1
    _frames: dict[int, list[Tensor]] = field(default_factory=dict, init=False)
    _frame_counts: dict[int, np.ndarray] = field(default_factory=dict, init=False)

    @cached_property
    def labels(self) -> np.ndarray:
        """`(rows,)`, true for the target class, or the class indices of a multi-class task."""
        return np.tile([u.label for u in self.store.utterances], len(self.variants))

    @cached_property
    def is_target(self) -> np.ndarray:
        """`(rows,)`, true for the classes that the threshold detects."""
        return np.tile([u.angry for u in self.store.utterances], len(self.variants))

    @cached_property
    def speaker_groups(self) -> np.ndarray:
        """`(rows,)`, equal wherever the speaker may be the same."""
        return np.tile(assign_speaker_groups(self.store.utterances), len(self.variants))

    @cached_property
    def is_original(self) -> np.ndarray:
        """`(rows,)`, false for augmented copies."""
        return np.arange(len(self.labels)) < len(self.store.utterances)

    @cached_property
    def corpus_indices(self) -> np.ndarray:
        """`(rows,)`, the index of each row's manifest."""
        indices: dict[str, int] = {}
        per_utterance = [indices.setdefault(u.corpus, len(indices)) for u in self.store.utterances]
        return np.tile(per_utterance, len(self.variants))

    def get_rows(self, utterance_indices: np.ndarray) -> np.ndarray:
        """Return the rows of the given utterances in all variants, except those without speech."""
        offsets = np.arange(len(self.variants))[:, None] * len(self.store.utterances)
        rows = (offsets + utterance_indices).ravel()
        return rows[self.get_frame_counts(0)[rows] > 0]

    def compute_sample_weights(self, rows: np.ndarray) -> np.ndarray:
        """Return weights that sum to 1, equally over classes and by weight over corpora."""
        labels, corpora = self.labels[rows].astype(int), self.corpus_indices[rows]
        strata = (labels.max() + 1) * corpora + labels
        weights = np.where(self.is_original[rows], 1.0, self.copy_weight)
        weights /= np.bincount(strata, weights)[strata]
        if self.corpus_weights:
            weights *= np.array(self.corpus_weights)[corpora]
        return weights / (len(np.unique(labels)) * np.bincount(labels, weights)[labels])

    def get_frames(self, branch: int, rows: np.ndarray) -> list[Tensor]:
        """Return the `(frames, features)` of each row, on the CPU."""
        frames = self._get_all_frames(branch)
        return [frames[row] for row in rows.tolist()]

    def get_references(self, branch: int, rows: np.ndarray) -> list[Tensor] | None:
        """Return the frames of each row's reference, empty where it has none."""
        if self.reference_indices is None:
            return None
        utterance_indices = rows % len(self.store.utterances)
        references = self.reference_indices[utterance_indices]
        frames = self.get_frames(branch, rows - utterance_indices + references.clip(0))
        return [x if index >= 0 else x[:0] for x, index in zip(frames, references, strict=True)]

    def get_frame_counts(self, branch: int) -> np.ndarray:
        """Return the number of frames `(rows,)`."""
        if branch not in self._frame_counts:
            self._frame_counts[branch] = np.array([len(x) for x in self._get_all_frames(branch)])
        return self._frame_counts[branch]

    def split_rows(self, branch: int, rows: np.ndarray) -> list[np.ndarray]:
        """Split `rows` into consecutive batches. Wider frames give fewer frames per batch."""
        if not len(rows):
            return []
        width = max(self.store.frontends[branch].features, _REFERENCE_FEATURE_COUNT)
        max_frames = max(1, self.batch_frames * _REFERENCE_FEATURE_COUNT // width)
        batch_indices = (self.get_frame_counts(branch)[rows].cumsum() - 1) // max_frames
        return np.split(rows, np.flatnonzero(np.diff(batch_indices)) + 1)

    def compute_signature(self) -> Tensor:
        """Return `(2, features of all branches)`: the mean and mean magnitude of sampled rows.

        Unlike a digest, it tells changed features from features that only round differently.
        """
        rows = np.arange(0, len(self.labels), -(-len(self.labels) // _SIGNATURE_ROWS))
        branches = range(len(self.store.frontends))
        samples = (torch.cat(self.get_frames(branch, rows)) for branch in branches)
        return torch.cat([torch.stack([x.mean(0), x.abs().mean(0)]) for x in samples], dim=1)

    def _get_all_frames(self, branch: int) -> list[Tensor]:
        if branch not in self._frames:
            variants = (self.store.get_frames(branch, variant) for variant in self.variants)
            self._frames[branch] = [frames for variant in variants for frames in variant]
        return self._frames[branch]
