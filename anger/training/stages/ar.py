"""The least-squares fit of an AR filter to the target class, or to all of several classes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from anger.training.context import RunContext, Task
from anger.training.stages.base import BatchStatistics, Stage, get_template_branch

_UTTERANCES_PER_BATCH = 16


class ARFitStage(Stage):
    """Computes each utterance's normal equations once, and adds them to each model that has it."""

    def __init__(self, context: RunContext, tasks: Sequence[Task], world_size: int) -> None:
        super().__init__(context, tasks, world_size)
        models = self.list_branch_models()
        self.branch_index = models[0].branch_index
        self.updated_modules = self.filters = [model.branch.filter for model in models]
        self.is_trained_on = np.zeros((len(models), len(self.dataset.labels)), bool)
        for mask, (_, model, *_) in zip(self.is_trained_on, models, strict=True):
            mask[self.dataset.get_rows(model.train_indices)] = True
        if context.template.class_names is None:
            self.is_trained_on &= self.dataset.is_target

    @classmethod
    def count_iterations(cls, context: RunContext, task: Task) -> int:
        return int(get_template_branch(context, task).filter.r > 0)

    def list_batches(self, iteration: int) -> list[np.ndarray]:
        rows = np.flatnonzero(self.is_trained_on.any(0))
        return np.split(rows, range(_UTTERANCES_PER_BATCH, len(rows), _UTTERANCES_PER_BATCH))

    def load_batch(self, rows: np.ndarray) -> tuple[Tensor, list[Tensor]]:
        masks = torch.from_numpy(self.is_trained_on[:, rows]).to(self.device, torch.float64)
        return masks, self.dataset.get_frames(self.branch_index, rows)

    def create_accumulator(self) -> Tensor:
        size = self.filters[0].r + 2
        shape = (len(self.filters), self.filters[0].features, size, size)
        return torch.zeros(shape, dtype=torch.float64, device=self.device)

    def compute_batch_statistics(
        self, batch: tuple[Tensor, list[Tensor]], iteration: int
    ) -> BatchStatistics:
        masks, utterances = batch  # (models, utterances)
        grams = torch.stack([self.filters[0].compute_statistics(x) for x in utterances])
        return ..., torch.tensordot(masks, grams, dims=1)

    def update_models(self, statistics: Tensor, iteration: int) -> dict[str, Tensor]:
        for ar_filter, gram in zip(self.filters, statistics, strict=True):
            ar_filter.solve_taps(gram)
        return {}
