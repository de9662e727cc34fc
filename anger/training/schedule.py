"""Which stage runs next, for which folds and branches, and at which iteration."""

from typing import Any

from anger.training.context import RunContext, Task
from anger.training.stages import STAGES, Stage


class TrainingSchedule:
    """Runs every task of a run once, grouping as many folds into a stage as memory allows.

    Progress is the set of completed tasks plus the running stage's iteration, so it stays valid
    if the grouping changes, as it does with `memory_gb`.

    Attributes:
        iteration_counts: The number of iterations of each task, ordered by fold and branch.
        completed_tasks: The tasks that have finished.
        running_tasks: The tasks of `stage`; empty between stages.
        iteration: The number of completed iterations of `stage`.
        world_size: The number of ranks.
    """

    def __init__(self, context: RunContext) -> None:
        self.context = context
        counts = {t: STAGES[t.stage].count_iterations(context, t) for t in self._list_tasks()}
        self.iteration_counts = {task: count for task, count in counts.items() if count}
        self.completed_tasks: set[Task] = set()
        self.running_tasks: list[Task] = []
        self.iteration = 0
        self.world_size = 1
        self._fold_group: set[int] = set()
        self._stage: Stage | None = None
        self._restored_stage_state: dict[str, Any] = {}

    @property
    def is_finished(self) -> bool:
        """Whether all tasks have been completed."""
        return len(self.completed_tasks) == len(self.iteration_counts)

    @property
    def progress(self) -> float:
        """The completed fraction of all iterations."""
        completed = sum(self.iteration_counts[task] for task in self.completed_tasks)
        completed += self.iteration * len(self.running_tasks)
        return completed / sum(self.iteration_counts.values())

    @property
    def stage(self) -> Stage:
        """The running stage. It is created on first access, when the models are on their device."""
        if self._stage is None:
            self.running_tasks = self.running_tasks or self._select_next_tasks()
            stage_class = STAGES[self.running_tasks[0].stage]
            self._stage = stage_class(self.context, self.running_tasks, self.world_size)
            if self._restored_stage_state:
                self._stage.load_state_dict(self._restored_stage_state)
                self._restored_stage_state = {}
        return self._stage

    def advance_iteration(self) -> None:
        """Count one iteration, and complete the running tasks after their last."""
        self.iteration += 1
        if self.iteration == self.stage.iteration_count:
            self.completed_tasks.update(self.running_tasks)
            self.running_tasks, self.iteration, self._stage = [], 0, None

    def describe_position(self) -> str:
        """Return the stage, iteration and folds that run next, for messages."""
        position = self._get_position()
        folds = position["folds"]
        suffix = f", fold {folds[0]}" if len(folds) == 1 else f", {len(folds)} folds"
        suffix = suffix if len(self.context.folds) > 1 else ""
        return f"stage {position['stage']}, iteration {self.iteration + 1}{suffix}"

    def state_dict(self) -> dict[str, Any]:
        """Return the progress as plain values and tensors."""
        return self._get_position() | {
            "running_tasks": [list(task) for task in self.running_tasks],
            "completed_tasks": [
                list(t) for t in self.iteration_counts if t in self.completed_tasks
            ],
            "stage_state": self._stage.state_dict() if self._stage else self._restored_stage_state,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the result of `state_dict`."""
        self.completed_tasks = {Task(*task) for task in state["completed_tasks"]}
        self.iteration = state["iteration"]
        if self.iteration:  # otherwise the next stage is free to group its tasks anew
            self.running_tasks = [Task(*task) for task in state["running_tasks"]]
            self._fold_group = {task.fold for task in self.running_tasks}
            self._restored_stage_state = state["stage_state"]

    def _get_position(self) -> dict[str, Any]:
        tasks = self.running_tasks or self._select_next_tasks()
        folds = [self.context.folds[index].name for index in sorted({task.fold for task in tasks})]
        return {"folds": folds, "stage": tasks[0].stage, "iteration": self.iteration}

    def _list_tasks(self) -> list[Task]:
        context, tasks = self.context, []
        for fold in range(len(context.folds)):
            if context.train_dataset:
                for index, branch in enumerate(context.template.branches):
                    stages = ("ar_fit", *branch.backend.training_stages)
                    tasks += [Task(stage, fold, index) for stage in stages]
                tasks.append(Task("calibration", fold))
            if context.test_datasets:
                tasks.append(Task("test", fold))
        return tasks

    def _select_next_tasks(self) -> list[Task]:
        pending = [task for task in self.iteration_counts if task not in self.completed_tasks]
        if not any(task.fold in self._fold_group for task in pending):
            self._fold_group = self._select_fold_group(sorted({task.fold for task in pending}))
        pending = [task for task in pending if task.fold in self._fold_group]
        first = min(pending, key=lambda task: list(STAGES).index(task.stage))
        get_key = STAGES[first.stage].get_grouping_key
        return [
            task
            for task in pending
            if task.stage == first.stage
            and get_key(self.context, task) == get_key(self.context, first)
        ]

    def _select_fold_group(self, folds: list[int]) -> set[int]:
        """Return the first fold, and as many more as have all their frames in the budget."""
        remaining_bytes, group = self.context.memory_bytes * self.world_size, set[int]()
        for fold in folds:
            remaining_bytes -= self._count_frame_bytes(fold)
            if group and remaining_bytes < 0:
                break
            group.add(fold)
        return group

    def _count_frame_bytes(self, fold: int) -> int:
        if (dataset := self.context.train_dataset) is None:
            return 0
        return sum(
            dataset.get_frame_counts(index)[dataset.get_rows(model.train_indices)].sum()
            * branch.filter.bias.nbytes
            for model in self.context.fold_models[fold]
            for index, branch in enumerate(model.detector.branches)
        )
