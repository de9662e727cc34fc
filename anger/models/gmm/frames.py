"""The frames of a batch of GMMs, and the strided subsets that an EM iteration reads."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anger.errors import AngerError

# On a CPU, the expansion of a GMM's frames is cached if a batch has at most this many of them.
MAX_CACHED_FRAMES = 4096


class FrameSegment(NamedTuple):
    """Consecutive frames of one GMM.

    Attributes:
        gmm_index: The GMM of the batch that these frames train.
        first_index: The index of `frames[0]` among all frames of that GMM.
        frames: (frames, features), on the batch's device.
    """

    gmm_index: int
    first_index: int
    frames: Tensor


class FrameSelection(NamedTuple):
    """Selects one frame from each *interval* of `strides[g]` consecutive frames of GMM g.

    Attributes:
        strides: (gmms,) integers.
        phase: The fraction of an interval, in [0, 1), by which the selection is rotated.
    """

    strides: np.ndarray
    phase: float = 0.0

    @classmethod
    def select_all(cls, gmm_count: int) -> "FrameSelection":
        """Return the selection of every frame."""
        return cls(np.ones(gmm_count, np.int64))

    def compute_frame_indices[Array: (np.ndarray, Tensor)](
        self, intervals: Array, strides: Array | int
    ) -> Array:
        """Return the index of the frame that is selected from each of `intervals`, in int64.

        The offset within interval i is `frac(0.618 * i² + phase)`, in 16-bit fixed point. With a
        constant offset, frames in a periodic order could be selected from one cluster only.
        """
        offsets = (((intervals * intervals * 0x9E3779B1) >> 16) + int(self.phase * 2**16)) & 0xFFFF
        return intervals * strides + ((offsets * strides) >> 16)


class TileTable(NamedTuple):
    """The selected frames of a `FrameBatch`, in tiles of one segment each, ordered by GMM.

    Attributes:
        tiles: (tiles, 4): each tile's GMM index, the difference between a frame's row in
            `FrameBatch.frames` and its index in the GMM, the first interval, and the frame count.
        gmm_offsets: (gmms + 1,): the tiles of GMM g are `gmm_offsets[g] : gmm_offsets[g + 1]`.
        strides: (gmms,), the selection's strides on the device.
    """

    tiles: Tensor
    gmm_offsets: Tensor
    strides: Tensor

    def compute_rows(self, selection: FrameSelection, tile_size: int) -> tuple[Tensor, Tensor]:
        """Return the rows, (tiles, tile_size), and a mask that is false where they are padding."""
        gmm_indices, row_offsets, first_intervals, counts = self.tiles.T[..., None]
        steps = torch.arange(tile_size, device=self.tiles.device)
        is_valid = steps < counts
        intervals = first_intervals + steps * is_valid
        indices = selection.compute_frame_indices(intervals, self.strides[gmm_indices])
        return row_offsets + indices, is_valid


class FrameBatch:
    """Frames for any subset of the GMMs of a `GMMBatch`.

    A batch that is kept across iterations is packed only once.

    Args:
        segments: Any number of segments for each GMM, of any lengths, in any order.

    Attributes:
        segments: The non-empty segments, ordered by GMM.
        frame_counts: The number of frames of each GMM that has any, by GMM index.
        nbytes: An upper bound on the memory that the batch holds, packed copies included.
    """

    def __init__(self, segments: Sequence[FrameSegment]) -> None:
        self.segments = sorted(
            (segment for segment in segments if len(segment.frames)), key=lambda s: s.gmm_index
        )
        layouts = {(s.frames.shape[1:], s.frames.dtype, s.frames.device) for s in self.segments}
        if len(layouts) > 1:
            raise AngerError(f"segments must have one feature count, dtype and device: {layouts}")
        self._table = np.array(
            [(s.gmm_index, s.first_index, len(s.frames)) for s in self.segments], np.int64
        ).reshape(-1, 3)
        self.nbytes = sum(segment.frames.nbytes for segment in self.segments)
        self.packed: dict[object, Any] = {}  # each kernel's own encoding of the frames
        self.frame_counts: Counter[int] = Counter()
        for segment in self.segments:
            self.frame_counts[segment.gmm_index] += len(segment.frames)
        if not self.segments:
            return
        example = self.segments[0].frames
        if example.is_cpu:
            counts = [count for count in self.frame_counts.values() if count <= MAX_CACHED_FRAMES]
            packed_row_count = len(counts) * max(counts, default=0)
        else:
            packed_row_count = len(self.frames)
            views = zip(self.segments, self.frames.split(self._table[:, 2].tolist()), strict=True)
            self.segments = [segment._replace(frames=view) for segment, view in views]
        self.nbytes += 4 * packed_row_count * get_padded_width(example.shape[1])

    @classmethod
    def from_frame_sets(cls, frame_sets: Sequence[Tensor]) -> "FrameBatch":
        """Return the batch in which `frame_sets[g]` holds all frames of GMM g."""
        return cls([FrameSegment(index, 0, frames) for index, frames in enumerate(frame_sets)])

    @cached_property
    def frames(self) -> Tensor:
        """The frames of all segments, (rows, features)."""
        parts = [segment.frames.detach() for segment in self.segments]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def find_intervals(self, selection: FrameSelection) -> tuple[np.ndarray, np.ndarray]:
        """Return each segment's first interval with a selected frame, and their number."""
        gmm_indices, first_indices, lengths = self._table.T
        strides = selection.strides[gmm_indices]
        bounds = np.stack([first_indices, first_indices + lengths])
        intervals = bounds // strides
        first, end = intervals + (selection.compute_frame_indices(intervals, strides) < bounds)
        return first, end - first

    def build_tile_table(self, selection: FrameSelection, tile_size: int) -> TileTable:
        """Split the selected frames into tiles of at most `tile_size` frames.

        The table is computed on the host and copied asynchronously.
        """
        gmm_indices, first_indices, lengths = self._table.T
        first_intervals, counts = self.find_intervals(selection)
        tile_counts = -(-counts // tile_size)
        owners = np.repeat(np.arange(len(lengths)), tile_counts)
        starts = tile_size * (np.arange(len(owners)) - (tile_counts.cumsum() - tile_counts)[owners])
        columns = [
            gmm_indices[owners],
            (lengths.cumsum() - lengths - first_indices)[owners],
            first_intervals[owners] + starts,
            np.minimum(counts[owners] - starts, tile_size),
        ]
        gmm_offsets = np.searchsorted(columns[0], np.arange(len(selection.strides) + 1))
        parts = [np.stack(columns, axis=1).ravel(), gmm_offsets, selection.strides]
        table = copy_to_device(np.concatenate(parts), self.frames.device)
        tiles, *others = table.split([len(part) for part in parts])
        return TileTable(tiles.view(-1, 4), *others)


def get_padded_width(feature_count: int) -> int:
    """Return the length of [z, z², 1, 1] padded to a multiple of 16, which products run best at."""
    return 16 * (feature_count // 8 + 1)


def copy_to_device(values: np.ndarray, device: torch.device) -> Tensor:
    """Copy `values` to `device` without waiting for the work that is queued there."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
