"""The base class of stages: accumulate statistics over batches and ranks, then update."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from anger.models.detector import Branch
from anger.training.context import FoldModel, RunContext, Task
from anger.training.dataset import FeatureDataset

# An index into the accumulator, and the value to add there.
type BatchStatistics = tuple[Any, Tensor]


class BranchModel(NamedTuple):
    """One branch of one fold model."""

    task: Task
    model: FoldModel
    branch_index: int
    is_final: bool  # false for a model that only serves calibration

    @property
    def branch(self) -> Branch:
        return self.model.detector.branches[self.branch_index]


class Stage(ABC):
    """One kind of update, applied to all `tasks` together.

    In each iteration, every batch is added once to an accumulator, on any rank and thread. The
    accumulators of all ranks are summed and passed to `update_models`.

    Attributes:
        batches_per_step: How many batches one training step processes, in parallel on a CPU.
        has_long_steps: Whether a step can take minutes, so that signals must not wait for it.
        is_thread_safe: Whether `compute_batch_statistics` may run on several threads at once.
        iteration_count: The number of iterations. `update_models` may lower it to stop early.
        optimizer: What `update_models` steps, if anything. Lightning replaces it with its wrapper.
        updated_modules: The modules that `update_models` changes.
    """

    batches_per_step = 24
    has_long_steps = False
    is_thread_safe = True
    optimizer: Optimizer | None = None

    def __init__(self, context: RunContext, tasks: Sequence[Task], world_size: int) -> None:
        self.context, self.tasks, self.world_size = context, tasks, world_size
        self.iteration_count = self.count_iterations(context, tasks[0])
        self.dataset = cast(FeatureDataset, context.train_dataset)
        self.device = context.template.threshold.device
        self.updated_modules: Sequence[nn.Module] = ()

    @classmethod
    def count_iterations(cls, context: RunContext, task: Task) -> int:
        """Return the number of passes over the data; 0 if `task` has nothing to do."""
        return 1

    @classmethod
    def get_grouping_key(cls, context: RunContext, task: Task) -> Hashable:
        """Return a key that is equal for tasks that can run together."""
        return task.branch

    @abstractmethod
    def list_batches(self, iteration: int) -> Sequence[Any]:
        """Return a light description of each batch. The list is the same on every rank."""

    @abstractmethod
    def load_batch(self, description: Any) -> Any:
        """Return the data of an element of `list_batches`."""

    @abstractmethod
    def create_accumulator(self) -> Tensor:
        """Return zero statistics on `device`."""

    @abstractmethod
    def compute_batch_statistics(self, batch: Any, iteration: int) -> BatchStatistics:
        """Return the statistics of a result of `load_batch`."""

    @abstractmethod
    def update_models(self, statistics: Tensor, iteration: int) -> dict[str, Tensor]:
        """Update the models from the statistics of all batches, and return metrics to log."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state between iterations that the models do not hold."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:  # noqa: B027
        """Restore the result of `state_dict`."""

    def list_branch_models(self) -> list[BranchModel]:
        """Return the branch of every fold model of every task."""
        return [
            BranchModel(task, model, cast(int, task.branch), is_final=index == 0)
            for task in self.tasks
            for index, model in enumerate(self.context.fold_models[task.fold])
        ]

    def format_metric_name(self, name: str, task: Task, *parts: str) -> str:
        """Return `name/BRANCH/PARTS`, followed by `/fold NAME` if there are several folds."""
        folds, branch_name = self.context.folds, self.context.template.names[cast(int, task.branch)]
        suffix = [f"fold {folds[task.fold].name}"] if len(folds) > 1 else []
        return "/".join([name, branch_name, *parts, *suffix])


def get_template_branch(context: RunContext, task: Task) -> Branch:
    """Return the untrained branch of `task`, which has the settings of all its fold models."""
    return context.template.branches[cast(int, task.branch)]
