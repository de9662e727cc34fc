"""The Lightning module: accumulate statistics in each step, and update in an epoch's last."""

from collections.abc import Callable, Iterable
from functools import cached_property, partial
from typing import Any, cast

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from anger.parallel import parallel_map
from anger.plugins import list_source_digests
from anger.training.checkpoint import CHECKPOINT_KEY, FORMAT_VERSION, migrate_checkpoint
from anger.training.schedule import TrainingSchedule
from anger.training.stages.base import BatchStatistics

# With fewer batches than this per thread, parallelism inside each batch is faster.
_MIN_BATCHES_PER_THREAD = 3
_FEATURE_TOLERANCE = 1e-3  # relative to a feature's mean magnitude


class StagedTrainingModule(LightningModule):
    """Runs the stages of `schedule`. An epoch is one iteration of one stage.

    Args:
        schedule: The tasks and their progress.
        print_status: Prints a line for the user.
    """

    accumulator: Tensor

    def __init__(self, schedule: TrainingSchedule, print_status: Callable[[str], None]) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.schedule, self.context = schedule, schedule.context
        self.print_status = print_status
        fold_detectors = (m.detector for models in self.context.fold_models for m in models)
        self.models = nn.ModuleList([self.context.template, *fold_detectors])
        self._optimizer: Optimizer | None = None
        self._remaining_steps = 0.0
        self._pending_metrics: list[tuple[int, dict[str, Tensor]]] = []

    def configure_optimizers(self) -> Optimizer | None:
        return self._optimizer

    def on_train_epoch_start(self) -> None:
        stage = self.schedule.stage
        if stage.optimizer is not None and not isinstance(stage.optimizer, LightningOptimizer):
            self._optimizer = stage.optimizer
            self.trainer.strategy.setup_optimizers(self.trainer)
            stage.optimizer = cast(Optimizer, self.optimizers())
        self.accumulator = stage.create_accumulator()
        self._remaining_steps = self.trainer.num_training_batches

    @torch.no_grad()
    def training_step(self, batches: list[Any], batch_idx: int) -> None:
        stage, iteration = self.schedule.stage, self.schedule.iteration
        compute = partial(stage.compute_batch_statistics, iteration=iteration)
        results: Iterable[BatchStatistics] = map(compute, batches)
        is_parallel = len(batches) >= _MIN_BATCHES_PER_THREAD * torch.get_num_threads()
        if is_parallel and stage.is_thread_safe:
            results = parallel_map(compute, batches, self.device)
        for index, statistics in results:
            self.accumulator[index] += statistics
        self._remaining_steps -= 1
        if not self._remaining_steps:  # here, because Lightning counts optimizer steps only here
            statistics = self.trainer.strategy.reduce(self.accumulator, reduce_op="sum")
            self._pending_metrics.append((iteration, stage.update_models(statistics, iteration)))

    @torch.no_grad()
    def on_train_epoch_end(self) -> None:
        if self._remaining_steps:
            return  # stopped mid-epoch: a resumed run repeats this iteration
        if self.schedule.iteration + 1 == self.schedule.stage.iteration_count:
            self._broadcast_parameters()
            self._log_pending_metrics()
        self.schedule.advance_iteration()
        self.trainer.should_stop |= self.schedule.is_finished

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._log_pending_metrics()
        # The schedule holds the progress; without these, trainer limits apply to each run anew.
        checkpoint.pop("loops", None)
        checkpoint["callbacks"].pop("Timer", None)
        checkpoint["epoch"] = 0
        checkpoint["optimizer_states"] = []  # part of the stage's state
        checkpoint[CHECKPOINT_KEY] = self.schedule.state_dict() | {
            "format": FORMAT_VERSION,
            "scores": self.context.scores,
            "feature_signature": self._feature_signature,
            "plugin_digests": self._plugin_digests,
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        state = migrate_checkpoint(checkpoint[CHECKPOINT_KEY], self.schedule.iteration_counts)
        if change := self.trainer.strategy.broadcast(self._describe_change(state)):
            self.print_status(f"{change} since the checkpoint; starting again")
            checkpoint["state_dict"] = self.state_dict()
            return
        self.context.scores.copy_(state["scores"])
        self.schedule.load_state_dict(state)
        self.print_status(f"Resuming at {self.schedule.describe_position()}")

    @cached_property
    def _feature_signature(self) -> Tensor:
        return torch.stack([dataset.compute_signature() for dataset in self.context.datasets])

    @property
    def _plugin_digests(self) -> list[str]:
        return list_source_digests(branch.backend for branch in self.context.template.branches)

    def _describe_change(self, state: dict[str, Any]) -> str | None:
        if state.get("plugin_digests", []) != self._plugin_digests:
            return "The source of a back end has changed"
        if not self._has_same_features(state["feature_signature"]):
            return "The features have changed"
        return None

    def _has_same_features(self, signature: Tensor | None) -> bool:
        if signature is None:  # format 1, whose features are those of its model format
            return True
        current = self._feature_signature
        tolerance = _FEATURE_TOLERANCE * current[:, 1:] + 1e-6
        return (
            signature.shape == current.shape and not ((signature - current).abs() > tolerance).any()
        )

    def _broadcast_parameters(self) -> None:
        """Broadcast from rank 0. Rounding differs between CPU types and can reorder components."""
        if self.trainer.world_size > 1:
            for module in self.schedule.stage.updated_modules:
                for tensor in module.state_dict().values():
                    torch.distributed.broadcast(tensor, 0)

    def _log_pending_metrics(self) -> None:
        """Log once per stage, because reading a metric synchronises with the GPU."""
        for iteration, metrics in self._pending_metrics:
            if metrics:
                values = dict(zip(metrics, torch.stack([*metrics.values()]).tolist(), strict=True))
                for logger in self.loggers:
                    logger.log_metrics(values, iteration)
        self._pending_metrics.clear()
