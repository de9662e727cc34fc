"""The E-step of a batch of GMMs on the CPU, with one cache-sized task per thread.

A GMM with many frames is split into *chunks*. For a GMM with few, the fixed cost of each torch call
would dominate, so several such GMMs share a *stack*, whose expanded frames are cached.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import batched, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anger.models.gmm.e_step import (
    compute_padded_form,
    compute_relative_densities,
    expand_frames,
    get_chunk_size,
    join_statistics,
    use_full_precision,
)
from anger.models.gmm.frames import (
    MAX_CACHED_FRAMES,
    FrameBatch,
    FrameSelection,
    get_padded_width,
)
from anger.models.gmm.mixture import Mixture
from anger.parallel import parallel_map, run_single_threaded
from anger.torch_private import linear

# Bounds the number of partial sums, while leaving enough tasks to balance the threads.
_TASK_COUNT = 128
_STACK_FRAME_COUNT = 16384
_MAX_STACK_COMPONENTS = 64
_MIN_ONEDNN_COMPONENTS = 17  # for thinner products, oneDNN is slower than torch's default


class _Chunk(NamedTuple):
    frames: Tensor
    rows: Tensor | None = None  # the rows of `frames` to read, if not all


class _Stack(NamedTuple):
    gmm_indices: Tensor  # (gmms,)
    centres: Tensor  # (gmms, features), the mean of each GMM's frames
    expanded: Tensor  # (gmms, padded width, frames), zero after a GMM's last frame


@torch.no_grad()
def compute_cpu_statistics(
    mixture: Mixture, frames: FrameBatch, selection: FrameSelection, converged: Tensor
) -> Tensor:
    """Run the E-step, skipping converged GMMs. The result is independent of the thread count.

    Takes and returns what `anger.models.gmm.e_step.compute_tiled_statistics` does.
    """
    gmm_count, component_count, feature_count = mixture.means.shape
    device = mixture.means.device
    strides, is_converged = selection.strides.tolist(), converged.tolist()
    stacked: set[int] = set()
    chunks: list[list[_Chunk]] = [[] for _ in range(gmm_count)]
    for segment, first, count in zip(
        frames.segments, *frames.find_intervals(selection), strict=True
    ):
        index, first_index, values = segment
        if is_converged[index] or not count:
            continue
        size = get_chunk_size(count, feature_count, component_count)
        is_short = frames.frame_counts[index] <= MAX_CACHED_FRAMES
        if strides[index] > 1:
            rows = selection.compute_frame_indices(np.arange(first, first + count), strides[index])
            parts = torch.from_numpy(rows - first_index).split(size)
            chunks[index] += [_Chunk(values, part) for part in parts]
        elif is_short and component_count <= _MAX_STACK_COMPONENTS:
            stacked.add(index)
        else:
            chunks[index] += [_Chunk(part) for part in values.split(size)]
    task_size = sum(map(len, chunks)) // _TASK_COUNT + 1
    runs = [(index, run) for index in range(gmm_count) for run in batched(chunks[index], task_size)]
    stacks = _get_stacks(frames) if stacked else []
    stacks = [stack for stack in stacks if stacked.intersection(stack.gmm_indices.tolist())]

    def compute_projections() -> tuple[Tensor, Tensor]:
        centres = mixture.compute_centre()
        for stack in stacks:
            centres[stack.gmm_indices] = stack.centres
        return compute_padded_form(mixture, centres)

    def sum_results(results: list[tuple[Tensor, Tensor]], centres: Tensor) -> Tensor:
        shape = gmm_count, component_count, get_padded_width(feature_count)
        moments = centres.new_zeros(shape, dtype=torch.float64)
        log2_densities = moments.new_zeros(gmm_count)
        if stacks:
            indices = torch.cat([stack.gmm_indices for stack in stacks])
            parts = zip(*results[len(runs) :], strict=True)
            moments[indices], log2_densities[indices] = (torch.cat(part).double() for part in parts)
            if unused := list(set(indices.tolist()) - stacked):
                moments[unused], log2_densities[unused] = 0, 0
        for (index, _), (task_moments, log2_density) in zip(runs, results, strict=False):
            moments[index].add_(task_moments)
            log2_densities[index].add_(log2_density)
        if stacks:
            _shift_moments(moments, centres.double() - mixture.compute_centre())
        return join_statistics(moments, log2_densities, feature_count)

    def run_tasks() -> Tensor:
        centres, projections = run_single_threaded(compute_projections, device)
        tasks = [partial(_sum_chunks, run, centres[i], projections[i]) for i, run in runs]
        tasks += [partial(_sum_stack, stack, projections) for stack in stacks]
        with use_full_precision(device):
            results = parallel_map(lambda task: task(), tasks, device)
        return run_single_threaded(partial(sum_results, results, centres), device)

    # `parallel_map` would run a single task with intra-op threads, which change the rounding.
    return run_tasks() if len(runs) + len(stacks) > 1 else run_single_threaded(run_tasks, device)


def partition_gmms(frame_counts: Sequence[int]) -> list[list[int]]:
    """Return the GMM indices of batches to fit in parallel: one per thread, or a single one.

    With short GMMs, the M-step and the barrier before it take a third of an iteration. Batches
    that run independently avoid that. They consist of whole stacks, so the rounding is unchanged.
    """
    thread_count = torch.get_num_threads()
    if min(frame_counts) > 0 and max(frame_counts) <= MAX_CACHED_FRAMES:
        stacks = _assign_stacks(Counter(dict(enumerate(frame_counts))))
        # Each batch's M-step holds the interpreter lock for about half of one stack's E-step.
        if 2 * len(stacks) >= thread_count**2:
            parts = np.array_split(range(len(stacks)), thread_count)
            return [[index for i in part for index in stacks[i]] for part in parts]
    return [list(range(len(frame_counts)))]


def _sum_chunks(
    chunks: Sequence[_Chunk], centre: Tensor, projection: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the moments and the total log2 density of one GMM's `chunks`."""
    multiply = linear if len(projection) >= _MIN_ONEDNN_COMPONENTS else torch.inner
    moments = torch.zeros_like(projection, dtype=torch.float64)
    log2_density = moments.new_zeros(())
    for frames, rows in chunks:
        expanded = expand_frames(frames if rows is None else frames.index_select(0, rows), centre)
        densities, peak = compute_relative_densities(multiply(projection, expanded))
        total = densities.sum(0)
        # Either factor of the product can be normalised: choose the smaller one.
        if len(densities) > expanded.shape[1]:
            expanded.mul_(total.reciprocal()[:, None])
        else:
            densities.mul_(total.reciprocal())
        moments += multiply(densities, expanded.T)
        log2_density += total.log2_().add_(peak).sum(dtype=torch.float64)
    return moments, log2_density


def _sum_stack(stack: _Stack, projections: Tensor) -> tuple[Tensor, Tensor]:
    """Return the moments and the total log2 density of each GMM of `stack`."""
    logits = torch.bmm(projections.index_select(0, stack.gmm_indices), stack.expanded)
    densities, peak = compute_relative_densities(logits)
    total = densities.sum(1)
    moments = torch.bmm(densities.div_(total.unsqueeze(1)), stack.expanded.mT)
    is_frame = stack.expanded[:, -1]
    return moments, total.log2_().add_(peak).mul_(is_frame).sum(1, dtype=torch.float64)


def _get_stacks(frames: FrameBatch) -> list[_Stack]:
    """Return the stacks of all short GMMs of `frames`, building them on the first call."""
    if _Stack not in frames.packed:
        by_gmm = groupby(frames.segments, lambda segment: segment.gmm_index)
        parts = {index: [segment.frames for segment in segments] for index, segments in by_gmm}
        groups = [{i: parts[i] for i in stack} for stack in _assign_stacks(frames.frame_counts)]
        frames.packed[_Stack] = parallel_map(_build_stack, groups)
    return frames.packed[_Stack]


def _assign_stacks(frame_counts: Counter[int]) -> list[list[int]]:
    """Return the GMM indices of each stack, longest first, so that their lengths are similar."""
    stacks: list[list[int]] = []
    for index, count in frame_counts.most_common():
        if count <= MAX_CACHED_FRAMES:
            if not stacks or len(stacks[-1]) == _STACK_FRAME_COUNT // frame_counts[stacks[-1][0]]:
                stacks.append([])
            stacks[-1].append(index)
    return stacks


def _build_stack(parts: dict[int, list[Tensor]]) -> _Stack:
    """Expand the segments in `parts`, which maps GMM indices to them, longest GMM first."""
    frame_sets = [torch.cat(part) if len(part) > 1 else part[0] for part in parts.values()]
    frame_count, feature_count = frame_sets[0].shape
    centres = torch.stack([frames.mean(0) for frames in frame_sets])
    expanded = centres.new_empty(len(parts), get_padded_width(feature_count), frame_count)
    for target, frames, centre in zip(expanded, frame_sets, centres, strict=True):
        expand_frames(frames, centre, out=target[:, : len(frames)].T)
        target[:, len(frames) :] = 0
    return _Stack(torch.tensor(list(parts), device=centres.device), centres, expanded)


def _shift_moments(moments: Tensor, shifts: Tensor) -> None:
    """Convert the moments of z, in place, to those of `z + shifts`, for (gmms, features) shifts."""
    feature_count, shifts = shifts.shape[1], shifts[:, None]
    linear_sums, squares, counts = moments.tensor_split((feature_count, 2 * feature_count), dim=-1)
    increments = shifts * counts[..., :1]
    squares += shifts * (2 * linear_sums + increments)
    linear_sums += increments
