"""The Lightning data module: feature extraction, then the batches of each stage."""

import math
import time
from typing import Any, cast

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset

from anger.data import cache
from anger.data.extraction import fill_shards
from anger.training.dataset import FeatureDataset
from anger.training.schedule import TrainingSchedule

_CPU_MEMORY_GB = 1
_FREE_GPU_MEMORY_FRACTION = 0.2  # with the kernels' packed copies, frames take four times this


class FeatureDataModule(LightningDataModule):
    """Yields this rank's batches of the running stage. An epoch is one iteration of a stage."""

    def __init__(self, schedule: TrainingSchedule) -> None:
        super().__init__()
        self.schedule, self.context = schedule, schedule.context

    def setup(self, stage: str) -> None:
        """Fill the feature cache, dividing the shards among the ranks, and size the frame cache."""
        trainer = cast(Trainer, self.trainer)
        device = trainer.strategy.root_device
        # One second early, because file timestamps are coarser than the clock.
        size_limit, start_time = cache.get_size_limit(), time.time() - 1
        self._extract_features(self.context.datasets, trainer, device)
        if self.context.teacher:
            self._extract_features([self.context.teacher.dataset], trainer, device)
        trainer.strategy.barrier()
        cache.evict_entries(size_limit, used_before=start_time)
        self.schedule.world_size = trainer.world_size
        self.context.memory_bytes = trainer.strategy.broadcast(self._compute_memory_budget(device))

    def train_dataloader(self) -> DataLoader:
        """Return a loader whose items are lists of batches. All ranks get equally many items."""
        trainer, stage = cast(Trainer, self.trainer), self.schedule.stage
        batches = stage.list_batches(self.schedule.iteration)
        own_batches = batches[trainer.global_rank :: trainer.world_size]
        size, max_count = stage.batches_per_step, math.ceil(len(batches) / trainer.world_size)
        steps = [own_batches[start : start + size] for start in range(0, max(1, max_count), size)]
        return DataLoader(
            cast(Dataset, steps),
            batch_size=None,
            collate_fn=lambda step: [stage.load_batch(description) for description in step],
        )

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Leave utterances on the CPU: the AR filter concatenates them before one transfer."""
        return batch

    def _extract_features(
        self, datasets: list[FeatureDataset], trainer: Trainer, device: torch.device
    ) -> None:
        """Fill the store that `datasets` share."""
        variants = list({v.key: v for dataset in datasets for v in dataset.variants}.values())
        store = datasets[0].store
        store.set_device(device)
        shards = store.shards[trainer.global_rank :: trainer.world_size]
        is_visible = trainer.is_global_zero and self.context.config.trainer.enable_progress_bar
        fill_shards(store, shards, variants, is_visible)

    def _compute_memory_budget(self, device: torch.device) -> float:
        if (memory_gb := self.context.config.memory_gb) is not None:
            return memory_gb * 2**30
        if device.type != "cuda":
            return _CPU_MEMORY_GB * 2**30
        free_bytes = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
        return _FREE_GPU_MEMORY_FRACTION * free_bytes
