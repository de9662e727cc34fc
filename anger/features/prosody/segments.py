"""Reductions over consecutive rows: the frames of a syllable, or the syllables of an utterance."""

import torch
from torch import Tensor


class Segments:
    """A partition of rows into consecutive segments.

    The reductions are named as torch's, and map (rows, ...) to (segments, ...). Except in `sum`,
    NaN marks a missing value: it is ignored, and a segment without values gives NaN.

    Args:
        ids: (rows,), the segment of each row, in ascending order.
        count: The number of segments.
    """

    def __init__(self, ids: Tensor, count: int) -> None:
        self.ids, self.count = ids, count
        self._offsets = torch.searchsorted(ids, torch.arange(count + 1, device=ids.device))
        self.starts, self.sizes = self._offsets[:-1], self._offsets.diff()

    def compute_positions(self) -> Tensor:
        """Return the index (rows,) of each row within its segment, in float32."""
        return (torch.arange(len(self.ids), device=self.ids.device) - self.starts[self.ids]).float()

    def sum(self, values: Tensor) -> Tensor:
        """Return each segment's sum. Unlike `index_add_`, this is deterministic on CUDA."""
        return torch.segment_reduce(values, "sum", offsets=self._offsets, unsafe=True)

    def mean(self, values: Tensor) -> Tensor:
        """Return each segment's mean."""
        return self.sum(values.nan_to_num()) / self._count_values(values)

    def std(self, values: Tensor) -> Tensor:
        """Return each segment's population standard deviation."""
        return self.mean(self.subtract_mean(values).square()).sqrt()

    def subtract_mean(self, values: Tensor) -> Tensor:
        """Return each row (rows, ...) minus its segment's mean."""
        return values - self.mean(values)[self.ids]

    def compute_quantiles(self, values: Tensor, levels: tuple[float, ...]) -> list[Tensor]:
        """Return the linearly interpolated quantile at each level. No segment may be empty."""
        ordered, order = values.sort(0)  # NaN sorts last
        ordered = ordered.gather(0, self.ids[order].argsort(dim=0, stable=True))
        starts = self.starts.view(-1, *[1] * (values.ndim - 1))
        last_rank = (self._count_values(values) - 1).clamp_min(0)
        quantiles = []
        for level in levels:
            rank = level * last_rank
            lower = ordered.gather(0, starts + rank.floor().long())
            upper = ordered.gather(0, starts + rank.ceil().long())
            quantiles.append(lower.lerp(upper, rank.frac()))
        return quantiles

    def compute_differences(self, values: Tensor) -> Tensor:
        """Return each row (rows,) minus the previous row, with NaN at the start of a segment."""
        return (values - values.roll(1)).index_fill_(0, self.starts, torch.nan)

    def _count_values(self, values: Tensor) -> Tensor:
        return self.sum((~values.isnan()).to(values.dtype))
