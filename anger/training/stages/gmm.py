"""Initialisation, EM and MAP adaptation of all GMMs of one shape as a single batch."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from anger.data.digests import compute_bytes_digest, compute_digest
from anger.models.backends.gmm_pair import GMMPair
from anger.models.gmm.batch import FrameBatch, FrameSegment, GMMBatch
from anger.models.gmm.model import DiagonalGMM
from anger.models.gmm.schedule import AdaptationSchedule, EMSchedule
from anger.parallel import parallel_map
from anger.training.context import RunContext, Task
from anger.training.stages.base import BatchStatistics, BranchModel, Stage, get_template_branch

# A segment that is not resident is filtered in this many parts: in parallel, and in allocations
# that are small enough for the allocator to reuse.
_PARTS_PER_SEGMENT = 8


class _Member(NamedTuple):
    """A GMM of the batch, and the classes whose frames train it."""

    name: str
    gmm: DiagonalGMM
    labels: Sequence[int]
    source: BranchModel


class _SegmentRows(NamedTuple):
    """The rows behind a `FrameSegment`."""

    gmm_index: int
    first_index: int
    rows: np.ndarray
    nbytes: int


class _GMMStage(Stage):
    """Feeds the filtered frames to a `GMMBatch`.

    The frames that fit the memory budget stay on the device, as one batch per rank. The rest are
    filtered again in each iteration.
    """

    batches_per_step = 1  # `GMMBatch` uses all cores

    def __init__(self, context: RunContext, tasks: Sequence[Task], world_size: int) -> None:
        super().__init__(context, tasks, world_size)
        self.backend = _get_backend(context, tasks[0])
        self.members = [
            m for source in self.list_branch_models() for m in self._list_members(source)
        ]
        self.updated_modules = [member.gmm for member in self.members]
        segments, frame_counts = self._split_segments()
        self.gmms = GMMBatch(
            [member.gmm for member in self.members],
            frame_counts,
            self._get_schedule(),
            context.config.kernel,
        )
        sizes = np.cumsum([segment.nbytes for segment in segments])
        resident_count = int((sizes <= context.memory_bytes * world_size).sum())
        resident = [segments[:resident_count][rank::world_size] for rank in range(world_size)]
        self._batches = [*resident, *([segment] for segment in segments[resident_count:])]
        self._resident_batch: FrameBatch | None = None

    @classmethod
    def get_grouping_key(cls, context: RunContext, task: Task) -> Hashable:
        backend = _get_backend(context, task)
        return backend.first_gmm.means.shape, backend.schedule, backend.relevance

    def list_batches(self, iteration: int) -> range:
        return range(len(self._batches))

    def load_batch(self, index: int) -> FrameBatch:
        segments = self._batches[index]
        if index >= self.world_size:
            (segment,) = segments
            parts = [rows for rows in np.array_split(segment.rows, _PARTS_PER_SEGMENT) if len(rows)]
            frames = parallel_map(partial(self._filter_rows, segment.gmm_index), parts, self.device)
            starts = accumulate(map(len, frames[:-1]), initial=segment.first_index)
            pairs = zip(starts, frames, strict=True)
            return FrameBatch([FrameSegment(segment.gmm_index, *pair) for pair in pairs])
        if self._resident_batch is None:
            cache, keys = self.context.frame_cache, self._compute_cache_keys(segments)
            cache.retain_keys(set(keys))

            def load_segment(position: int) -> FrameSegment:
                segment = segments[position]
                frames = cache.get_or_compute(
                    keys[position], partial(self._filter_rows, segment.gmm_index, segment.rows)
                )
                return FrameSegment(*segment[:2], frames)

            self._resident_batch = FrameBatch(
                parallel_map(load_segment, range(len(segments)), self.device)
            )
        return self._resident_batch

    def create_accumulator(self) -> Tensor:
        return self.gmms.create_accumulator()

    def compute_batch_statistics(self, batch: FrameBatch, iteration: int) -> BatchStatistics:
        return ..., self.gmms.compute_statistics(batch, iteration)

    def _get_schedule(self) -> EMSchedule:
        schedule = self.backend.schedule
        if schedule.subsample and self.backend.relevance is not None:
            # MAP adaptation counts as the root's last iteration.
            return replace(schedule, iterations=min(schedule.iterations + 1, 10_000))
        return schedule

    def _list_members(self, source: BranchModel) -> list[_Member]:
        pair = cast(GMMPair, source.branch.backend)
        if pair.relevance is None:
            return _list_class_members(source)
        return [_Member("root", pair.first_gmm, range(len(pair.class_gmms))[::-1], source)]

    def _split_segments(self) -> tuple[list[_SegmentRows], list[int]]:
        """Return the segments of all GMMs, and each GMM's total number of frames."""
        dataset, segments, frame_counts = self.dataset, [], []
        for gmm_index, (_, gmm, labels, source) in enumerate(self.members):
            train_rows, first_index = dataset.get_rows(source.model.train_indices), 0
            for label in labels:
                class_rows = train_rows[dataset.labels[train_rows] == label]
                for rows in dataset.split_rows(source.branch_index, class_rows):
                    count = int(dataset.get_frame_counts(source.branch_index)[rows].sum())
                    nbytes = count * gmm.means[0].nbytes
                    segments.append(_SegmentRows(gmm_index, first_index, rows, nbytes))
                    first_index += count
            frame_counts.append(first_index)
        return segments, frame_counts

    def _filter_rows(self, gmm_index: int, rows: np.ndarray) -> Tensor:
        source = self.members[gmm_index].source
        utterances = self.dataset.get_frames(source.branch_index, rows)
        with torch.no_grad():
            return source.branch.filter.filter_packed(utterances)

    def _compute_cache_keys(self, segments: Sequence[_SegmentRows]) -> list[str]:
        branches = {member.source.branch_index for member in self.members}
        feature_keys = {
            b: self.dataset.store.compute_key(b, self.dataset.variants) for b in branches
        }
        keys = []
        for segment in segments:
            source = self.members[segment.gmm_index].source
            ar_filter = source.branch.filter
            parameters = torch.cat([ar_filter.taps.flatten(), ar_filter.bias]).numpy(force=True)
            content = compute_bytes_digest(parameters.tobytes() + segment.rows.tobytes())
            feature_key = feature_keys[source.branch_index]
            keys.append(compute_digest(feature_key, content, ar_filter.s, str(self.device)))
        return keys


class InitialisationStage(_GMMStage):
    """Gathers a seeded sample of each GMM's frames, and initialises the GMMs from it."""

    @cached_property
    def _sample_indices(self) -> list[Tensor]:
        seed = self.context.config.seed
        return [self.gmms.get_sample_indices(index, seed) for index in range(len(self.members))]

    def create_accumulator(self) -> Tensor:
        sample_size = sum(map(len, self._sample_indices))
        return self.gmms.mixture.means.new_zeros(sample_size, self.gmms.feature_count)

    def compute_batch_statistics(self, batch: FrameBatch, iteration: int) -> BatchStatistics:
        offsets = np.cumsum([0, *map(len, self._sample_indices)])
        rows, samples = [torch.arange(0)], [self.backend.first_gmm.means[:0]]
        for gmm_index, first_index, frames in batch.segments:
            indices = self._sample_indices[gmm_index]
            start, end = np.searchsorted(indices.numpy(), [first_index, first_index + len(frames)])
            rows.append(offsets[gmm_index] + torch.arange(start, end))
            samples.append(frames[indices[start:end] - first_index])
        return torch.cat(rows), torch.cat(samples)

    def update_models(self, statistics: Tensor, iteration: int) -> dict[str, Tensor]:
        self.gmms.initialise(statistics.split(list(map(len, self._sample_indices))))
        self.gmms.write_back()
        return {}


class EMStage(_GMMStage):
    """One EM iteration per pass."""

    @classmethod
    def count_iterations(cls, context: RunContext, task: Task) -> int:
        return _get_backend(context, task).schedule.iterations

    def update_models(self, statistics: Tensor, iteration: int) -> dict[str, Tensor]:
        log_likelihoods = self.gmms.update(statistics, iteration)
        if iteration + 1 == self.iteration_count:
            self.gmms.write_back()
        return {
            self.format_metric_name("log-likelihood", member.source.task, member.name): value
            for member, value in zip(self.members, log_likelihoods, strict=True)
            if member.source.is_final
        }

    def state_dict(self) -> dict[str, Any]:
        return self.gmms.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.gmms.load_state_dict(self.gmms.state_dict() | state)


class MAPAdaptationStage(_GMMStage):
    """Adapts the root GMM, which EM left in each back end's `first_gmm`, to every class."""

    def update_models(self, statistics: Tensor, iteration: int) -> dict[str, Tensor]:
        self.gmms.adapt_means(statistics, cast(float, self.backend.relevance))
        self.gmms.write_back()
        return {}

    def _get_schedule(self) -> EMSchedule:
        return AdaptationSchedule(1, self.backend.schedule.subsample)

    def _list_members(self, source: BranchModel) -> list[_Member]:
        pair = cast(GMMPair, source.branch.backend)
        for gmm in pair.class_gmms.values():
            gmm.assign(pair.first_gmm.mixture)
        return _list_class_members(source)


def _get_backend(context: RunContext, task: Task) -> GMMPair:
    return cast(GMMPair, get_template_branch(context, task).backend)


def _list_class_members(source: BranchModel) -> list[_Member]:
    pair = cast(GMMPair, source.branch.backend)
    members = [
        _Member(name, gmm, [label], source)
        for label, (name, gmm) in enumerate(pair.class_gmms.items())
    ]
    return members[::-1]  # checkpoints hold the target's GMM first
