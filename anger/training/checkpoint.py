"""The checkpoint format, its migrations, and atomic checkpoint files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from anger.errors import AngerError
from anger.files import replace_atomically
from anger.training.context import Task

FORMAT_VERSION = 2
CHECKPOINT_KEY = "anger"


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints that a kill cannot damage, and reads them without running code."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        with replace_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # torch's writer hides the OSError of a full disk
                raise error.__context__ or error from None

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            version = int(checkpoint[CHECKPOINT_KEY]["format"])
        except Exception as error:  # a damaged file can raise any exception
            raise AngerError(f"{path}: the checkpoint is damaged; delete it to restart") from error
        if version > FORMAT_VERSION:
            raise AngerError(f"{path}: the checkpoint has format {version}; upgrade anger")
        return checkpoint


def migrate_checkpoint(
    state: dict[str, Any], iteration_counts: Mapping[Task, int]
) -> dict[str, Any]:
    """Return the entry `CHECKPOINT_KEY` of a checkpoint in the current format.

    Args:
        state: The entry in any released format.
        iteration_counts: The iterations of each task, ordered by fold and then by branch.
    """
    if state["format"] == FORMAT_VERSION:
        return state
    # Format 1 counts passes: one for feature extraction, then each task on its own, in this order.
    iteration, tasks, completed_tasks = max(0, state["passes_done"] - 1), list(iteration_counts), []
    while iteration >= iteration_counts[tasks[0]]:
        iteration -= iteration_counts[tasks[0]]
        completed_tasks.append(tasks.pop(0))
    return {
        "completed_tasks": completed_tasks,
        "running_tasks": tasks[:1],
        "iteration": iteration,
        "stage_state": state["stage"],
        "scores": state["scores"],
        "feature_signature": None,
    }
