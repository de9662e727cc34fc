"""A filter bank that skips the zeros outside each filter's band."""

import torch
from torch import Tensor

from anger.torch_private import FixedBufferDtypeModule

_FILTERS_PER_BAND = 9
_MIN_BANDED_SIZE = 2**19  # input values; below it, one dense product has less overhead


class BandedFilterBank(FixedBufferDtypeModule):
    """Maps squared spectra (batch, frames, 2 * bins) to energies (filters, batch * frames).

    The input holds the squared real and imaginary parts of each bin, and the matrix product adds
    them. For large inputs, that product is faster with the frames on the last axis.

    Args:
        weights: (filters, bins), applied to the power spectrum.
        total_scale: If given, the last filter's energy is replaced by this multiple of the sum over
            all filters. A filter that covers every bin would be slower.
    """

    weights: Tensor  # (filters, 2 * bins)
    dense_weights: Tensor  # (2 * bins, filters), with `total_scale` applied

    def __init__(self, weights: Tensor, total_scale: float | None = None) -> None:
        super().__init__()
        self.register_constant("weights", weights.repeat_interleave(2, dim=1))
        self.total_scale = total_scale
        self.register_constant("dense_weights", self._store_total(self.weights.clone()).T)
        self.bands = []  # the first filter, and the range of non-zero columns
        for first in range(0, len(weights), _FILTERS_PER_BAND):
            columns = (
                self.weights[first : first + _FILTERS_PER_BAND].any(0).nonzero()[:, 0].tolist()
            )
            self.bands.append((first, min(columns, default=0), max(columns, default=0) + 1))

    def forward(self, squared_spectra: Tensor) -> Tensor:
        rows = squared_spectra.flatten(0, 1)
        if torch.compiler.is_compiling() or not rows.is_cpu or rows.numel() < _MIN_BANDED_SIZE:
            # In this layout, each thread reads the frames that its own FFT wrote.
            return (rows @ self.dense_weights.to(rows.dtype)).T
        weights, inputs = self.weights.to(rows.dtype), rows.T
        energies = [
            weights[first : first + _FILTERS_PER_BAND, start:stop] @ inputs[start:stop]
            for first, start, stop in self.bands
        ]
        return self._store_total(torch.cat(energies))

    def _store_total(self, values: Tensor) -> Tensor:
        """Apply `total_scale` to `values` (filters, n) in place."""
        if self.total_scale is not None:
            values[-1] = values.sum(0).mul_(self.total_scale)
        return values
