"""The fit of a back end with one vector per utterance."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from anger.data.folds import assign_stratified_folds
from anger.errors import AngerError
from anger.models.backends.pooled import PooledBackEnd
from anger.training.context import RunContext, Task
from anger.training.stages.base import BatchStatistics, Stage

type _Batch = tuple[int, np.ndarray, list[Tensor], list[Tensor] | None]


class PooledFitStage(Stage):
    """The vectors fit in memory, so a batch is one model's data and its statistics are the fit."""

    batches_per_step = 1  # each may need gigabytes
    has_long_steps = True

    def __init__(self, context: RunContext, tasks: Sequence[Task], world_size: int) -> None:
        super().__init__(context, tasks, world_size)
        self.models = self.list_branch_models()
        self.updated_modules = self.backends = [
            cast(PooledBackEnd, model.branch.backend) for model in self.models
        ]

    @classmethod
    def get_grouping_key(cls, context: RunContext, task: Task) -> Hashable:
        return task  # so that a checkpoint can follow each fold

    def list_batches(self, iteration: int) -> range:
        return range(len(self.models))

    def load_batch(self, index: int) -> _Batch:
        _, model, branch_index, _ = self.models[index]
        rows = self.dataset.get_rows(model.train_indices)
        if (teacher := self.context.teacher) and self.backends[index].needs_teacher:
            rows = teacher.select_rows(rows)
        utterances = self.dataset.get_frames(branch_index, rows)
        return index, rows, utterances, self.dataset.get_references(branch_index, rows)

    def create_accumulator(self) -> Tensor:
        size = sum(buffer.numel() for buffer in self.backends[0].buffers())
        return torch.zeros(len(self.models), size, device=self.device)

    def compute_batch_statistics(self, batch: _Batch, iteration: int) -> BatchStatistics:
        index, rows, utterances, references = batch
        backend, pack_frames = self.backends[index], self.models[index].branch.pack_frames
        teacher_outputs = None
        if (teacher := self.context.teacher) and backend.needs_teacher:
            teacher_outputs = teacher.compute_outputs(rows, self._split_speakers, self.device)
        backend.fit(
            *pack_frames(utterances),
            torch.tensor(self.dataset.labels[rows], device=self.device),
            torch.tensor(self.dataset.compute_sample_weights(rows), device=self.device),
            partial(self._split_speakers, rows),
            None if references is None else pack_frames(references),
            teacher_outputs,
        )
        return index, torch.cat([buffer.flatten().float() for buffer in backend.buffers()])

    def update_models(self, statistics: Tensor, iteration: int) -> dict[str, Tensor]:
        for backend, values in zip(self.backends, statistics, strict=True):
            buffers = list(backend.buffers())
            parts = values.split([buffer.numel() for buffer in buffers])
            for buffer, part in zip(buffers, parts, strict=True):
                buffer.copy_(part.view_as(buffer))
        return {}

    def _split_speakers(self, rows: np.ndarray) -> Tensor:
        """Return a mask of half of the speakers, or of the utterances if speakers are too few."""
        labels = self.dataset.labels[rows]
        for groups in (self.dataset.speaker_groups[rows], rows):
            if min(len(np.unique(groups[labels])), len(np.unique(groups[~labels]))) > 1:
                mask = assign_stratified_folds(labels, groups, 2, self.context.config.seed) == 0
                if len(np.unique(2 * mask + labels)) == 4:  # both classes are in both halves
                    return torch.tensor(mask, device=self.device)
        raise AngerError("feature selection needs more utterances of each class")
