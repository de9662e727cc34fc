"""Gradient training of a branch on the cross-entropy of utterances, with early stopping."""

import math
from collections.abc import Hashable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anger.models.ar import ARFilter
from anger.models.detector import Branch
from anger.models.logistic_regression import compute_cross_entropy
from anger.training.context import RunContext, Task
from anger.training.offsets import BranchOffsets
from anger.training.stages.base import BatchStatistics, Stage, get_template_branch

# Independent of the number of ranks, so that dropout and batch normalisation are too.
_UTTERANCES_PER_BATCH = 32
_MAX_VALIDATION_ROWS = 1024  # per model
# Calibration rescales the scores afterwards, so the validation loss is that of the best scale.
_VALIDATION_SCALES = 2 ** np.arange(-6, 6.01, 0.125)


class _Batch(NamedTuple):
    model_index: int
    rows: np.ndarray
    weights: np.ndarray  # (rows,) in the loss
    seed: int | None  # of dropout and the first frame; None in a validation batch


class GradientDescentStage(Stage):
    """One AdamW step per pass, for a fold's final model and its calibration models together.

    The validation loss is that of the speakers whom the calibration models, or the `dev` split,
    hold out. All models keep the step at which it is lowest, so the final model loses no training
    data, and a GMM is validated on speakers that EM has not seen either.

    A row of the accumulator has a model's gradients, the changes of its buffers, its training loss
    and its validation loss at each scale.
    """

    is_thread_safe = False  # `functional_call` and the random generator
    optimizer: torch.optim.Optimizer

    def __init__(self, context: RunContext, tasks: Sequence[Task], world_size: int) -> None:
        super().__init__(context, tasks, world_size)
        self.config, self.models = context.config.gradient, self.list_branch_models()
        self.updated_modules = [model.branch for model in self.models]
        self.layouts = [BranchOffsets(model.branch, self.config.gmms) for model in self.models]
        layout, class_count = self.layouts[0], self.models[0].branch.backend.classes or 1
        self.settings = self.config.get_optimizer_settings(layout.has_gmms)
        self._stride = _choose_stride(layout.branch.filter, self.settings.frame_stride)
        self._strided_branches = [_copy_for_stride(m.branch, self._stride) for m in self.models]
        # The last columns are score biases that only the loss uses.
        shape = len(self.models), layout.parameter_count + class_count
        self.offsets = torch.zeros(shape, device=self.device)
        self.buffer_offsets = self.offsets.new_zeros(len(self.models), layout.buffer_count)
        self.optimizer = torch.optim.AdamW([self.offsets], weight_decay=self.settings.weight_decay)
        self.best: dict[str, Any] = {"loss": math.inf, "step": 0}
        self._column_counts = [shape[1], layout.buffer_count, 1, len(_VALIDATION_SCALES)]
        self._train_rows = [self.dataset.get_rows(m.model.train_indices) for m in self.models]
        self._train_weights = list(map(self.dataset.compute_sample_weights, self._train_rows))
        self._validation_batches = self._list_validation_batches()

    @classmethod
    def count_iterations(cls, context: RunContext, task: Task) -> int:
        config = context.config.gradient
        layout = BranchOffsets(get_template_branch(context, task), config.gmms)
        steps = config.get_optimizer_settings(layout.has_gmms).steps
        # One more pass validates the last step.
        return steps + bool(config.validation_interval) if layout.parameter_count else 0

    @classmethod
    def get_grouping_key(cls, context: RunContext, task: Task) -> Hashable:
        return task

    def list_batches(self, iteration: int) -> list[_Batch]:
        batches = list(self._validation_batches) if self._is_validated(iteration) else []
        count = self.config.utterances
        for index, rows in enumerate(self._train_rows if iteration < self.settings.steps else []):
            rng = np.random.default_rng([self.context.config.seed, iteration])
            sample = rng.choice(rows, count, p=self._train_weights[index])
            batches += [
                _Batch(index, part, np.full(len(part), 1 / count), int(rng.integers(2**32)))
                for part in _split_evenly(sample)
            ]
        return batches

    def load_batch(self, batch: _Batch) -> tuple[_Batch, list[Tensor]]:
        utterances = self.dataset.get_frames(self.models[0].branch_index, batch.rows)
        start = (batch.seed or 0) % self._stride
        return batch, [x[min(start, len(x) - 1) :: self._stride] for x in utterances]

    def create_accumulator(self) -> Tensor:
        return self.offsets.new_zeros(len(self.models), sum(self._column_counts))

    def compute_batch_statistics(
        self, loaded: tuple[_Batch, list[Tensor]], iteration: int
    ) -> BatchStatistics:
        batch, utterances = loaded
        index, scale_count = batch.model_index, len(_VALIDATION_SCALES)
        labels = torch.as_tensor(self.dataset.labels[batch.rows], device=self.device)
        weights = self.offsets.new_tensor(batch.weights)
        self._strided_branches[index].backend.train(batch.seed is not None)
        if batch.seed is None:
            scores, _ = self._compute_scores(index, self.offsets[index], utterances)
            scaled = torch.tensordot(scores.new_tensor(_VALIDATION_SCALES), scores, 0).flatten(0, 1)
            losses = compute_cross_entropy(scaled, labels.repeat(scale_count))
            return (index, slice(-scale_count, None)), losses.view(scale_count, -1) @ weights
        offsets, layout = self.offsets[index].detach().requires_grad_(), self.layouts[index]
        with (
            torch.enable_grad(),
            torch.random.fork_rng([self.device] * (self.device.type != "cpu")),
        ):
            torch.manual_seed(batch.seed)
            scores, tensors = self._compute_scores(index, offsets, utterances)
            loss = compute_cross_entropy(scores, labels) @ weights
            (gradients,) = torch.autograd.grad(loss, offsets)
        changes = layout.compute_buffer_offsets(tensors) - self.buffer_offsets[index]
        statistics = torch.cat([gradients, changes * weights.sum(), loss.detach()[None]])
        return (index, slice(-scale_count)), statistics

    def update_models(self, statistics: Tensor, iteration: int) -> dict[str, Tensor]:
        gradients, changes, losses, validation_losses = statistics.split(self._column_counts, 1)
        metrics = {}
        if self._is_validated(iteration):
            metrics["validation loss"] = validation_losses.sum(0).min()
            self._record_validation(float(metrics["validation loss"]), iteration)
        if iteration < self.settings.steps:
            metrics["loss"] = losses[0, 0].clone()  # a view would retain `statistics`
            self.offsets.grad = gradients.contiguous()
            self.buffer_offsets += changes
            (group,) = self.optimizer.param_groups
            group["lr"] = self.settings.rate * (1 - iteration / self.settings.steps)
            self.optimizer.step()
        if iteration + 1 == self.iteration_count:
            self._write_back()
            if self.config.validation_interval:
                metrics["best step"] = self.offsets.new_tensor(self.best["step"])
        return {self.format_metric_name(name, self.tasks[0]): v for name, v in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        return self._get_offsets() | {"optimizer": self.optimizer.state_dict(), "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = self.state_dict() | state  # format 1 has neither buffers nor a best step
        for name, offsets in self._get_offsets().items():
            offsets.copy_(state[name])
        self.optimizer.load_state_dict(state["optimizer"])
        self.best = state["best"]

    def _get_offsets(self) -> dict[str, Tensor]:
        return {"offsets": self.offsets, "buffer_offsets": self.buffer_offsets}

    def _compute_scores(
        self, index: int, offsets: Tensor, utterances: list[Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the logits of model `index`, and its tensors after the forward pass."""
        layout = self.layouts[index]
        parameters, biases = offsets.tensor_split([layout.parameter_count])
        tensors = layout.compute_tensors(parameters, self.buffer_offsets[index])
        scores = torch.func.functional_call(self._strided_branches[index], tensors, (utterances,))
        return self.settings.temperature * scores.float() + biases, tensors

    def _list_validation_batches(self) -> list[_Batch]:
        rng, samples = np.random.default_rng(self.context.config.seed), []
        for model in self.models:
            rows = self.dataset.get_rows(model.model.calibration_indices)
            samples.append(np.sort(rng.permutation(rows)[:_MAX_VALIDATION_ROWS]))
        weights = self.dataset.compute_sample_weights(np.concatenate(samples))
        model_weights = np.split(weights, np.cumsum(list(map(len, samples))))
        return [
            _Batch(index, rows[part], model_weights[index][part], None)
            for index, rows in enumerate(samples)
            for part in _split_evenly(np.arange(len(rows)))
        ]

    def _is_validated(self, iteration: int) -> bool:
        interval = self.config.validation_interval
        return bool(interval) and (iteration % interval == 0 or iteration == self.settings.steps)

    def _record_validation(self, loss: float, step: int) -> None:
        """Store the offsets if `loss` is the lowest so far, or else stop if that is long ago."""
        if loss <= self.best["loss"]:
            offsets = {name: tensor.clone() for name, tensor in self._get_offsets().items()}
            self.best = offsets | {"loss": loss, "step": step}
        elif step - self.best["step"] >= self.config.early_stopping_steps:
            self.iteration_count = step + 1

    def _write_back(self) -> None:
        state = self._get_offsets() | self.best
        for layout, offsets, buffer_offsets in zip(
            self.layouts, state["offsets"], state["buffer_offsets"], strict=True
        ):
            parameters = offsets[: layout.parameter_count].to(self.device)
            tensors = layout.compute_tensors(parameters, buffer_offsets.to(self.device))
            for name, initial in (layout.parameters | layout.buffers).items():
                initial.copy_(tensors[name])  # in place, so that tied weights stay tied


def _choose_stride(ar_filter: ARFilter, max_stride: int) -> int:
    """Return the largest stride at which the filter's taps still fall on the frames read."""
    return max(n for n in range(1, max_stride + 1) if not ar_filter.r or ar_filter.s % n == 0)


def _copy_for_stride(branch: Branch, stride: int) -> Branch:
    """Return a copy of `branch` whose filter gives the same output for every `stride`th frame."""
    copied = deepcopy(branch, {id(branch.frontend): branch.frontend})
    copied.filter.s = max(1, branch.filter.s // stride)
    return copied


def _split_evenly(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, math.ceil(len(rows) / _UTTERANCES_PER_BATCH)) if len(rows) else []
