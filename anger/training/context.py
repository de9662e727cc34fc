"""What the stages of one run share: the models of each fold, the data and the settings."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anger.data.folds import Fold, create_calibration_folds
from anger.models.detector import Detector
from anger.training.config import TrainingConfig
from anger.training.dataset import FeatureDataset
from anger.training.teacher import Teacher


class Task(NamedTuple):
    """One stage of one fold, and of one branch unless the stage concerns the whole detector."""

    stage: str
    fold: int
    branch: int | None = None


class FoldModel(NamedTuple):
    """A detector, the utterances that train it, and those that it scores for calibration."""

    detector: Detector
    train_indices: np.ndarray
    calibration_indices: np.ndarray


class TensorCache:
    """Filtered frames by content digest, shared by the stages and jobs of a process."""

    def __init__(self) -> None:
        self.entries: dict[str, Tensor] = {}

    def retain_keys(self, keys: Collection[str]) -> None:
        """Delete all entries but those of `keys`."""
        self.entries = {key: value for key, value in self.entries.items() if key in keys}

    def get_or_compute(self, key: str, compute: Callable[[], Tensor]) -> Tensor:
        """Return the entry of `key`, computing and storing it if it is missing."""
        if key not in self.entries:
            self.entries[key] = compute()
        return self.entries[key]


@dataclass
class RunContext:
    """The inputs and the mutable state of a run.

    Attributes:
        config: The training settings.
        template: The untrained detector, or the trained one if `train_dataset` is None.
        folds: The outer folds.
        train_dataset: The training variants.
        test_datasets: The dataset of each test condition, by name.
        frame_cache: Filtered frames that stay on the device between iterations.
        teacher: The teacher of distilled back ends, if there are any to train.
        fold_models: For each fold, its detector and then those that only serve calibration.
        scores: `(conditions, utterances, ..., 1 + branches)`, filled in by the test stage.
        memory_bytes: The budget of `frame_cache` on each rank.
    """

    config: TrainingConfig
    template: Detector
    folds: Sequence[Fold]
    train_dataset: FeatureDataset | None
    test_datasets: Mapping[str, FeatureDataset]
    frame_cache: TensorCache
    teacher: Teacher | None = None
    fold_models: list[list[FoldModel]] = field(init=False)
    scores: Tensor = field(init=False)
    memory_bytes: float = 0

    def __post_init__(self) -> None:
        self.fold_models = [self._create_fold_models(fold) for fold in self.folds]
        shape = len(self.test_datasets), len(self.datasets[0].store.utterances)
        self.scores = torch.zeros(*shape, *self.template.biases.shape)

    @property
    def datasets(self) -> list[FeatureDataset]:
        """The test datasets, then the training dataset."""
        return [*self.test_datasets.values(), *([self.train_dataset] if self.train_dataset else [])]

    @property
    def detectors(self) -> list[Detector]:
        """The final detector of each fold."""
        return [models[0].detector if models else self.template for models in self.fold_models]

    def _create_fold_models(self, fold: Fold) -> list[FoldModel]:
        if (dataset := self.train_dataset) is None:
            return []
        inner_folds = create_calibration_folds(
            dataset.store.utterances,
            dataset.speaker_groups,
            fold,
            self.config.calibration_folds,
            self.config.seed,
        )
        splits = [(fold.train, fold.dev), *((inner.train, inner.test) for inner in inner_folds)]
        return [FoldModel(self._clone_detector(), *split) for split in splits]

    def _clone_detector(self) -> Detector:
        """Copy the template, sharing its front ends, which have no trainable state."""
        frontends = {id(branch.frontend): branch.frontend for branch in self.template.branches}
        return deepcopy(self.template, frontends)
