"""Polyphase FIR filtering as one matrix product."""

from functools import cached_property

import numpy as np
import torch

_OUTPUTS_PER_ROW = 64


class FIRFilter:
    """y[n·phases + p] = Σ_k taps[p, k] · x[n·step + k − delay], with zeros outside x.

    A convolution with one or two output channels uses a CPU poorly and is planned again for every
    input length. A matrix of shifted copies of the taps makes it a dense product instead.

    Args:
        taps: The coefficients, (phases, taps).
        step: The input samples consumed per `phases` output samples.
        delay: The index of the tap that is aligned with the output.
    """

    def __init__(self, taps: np.ndarray, step: int, delay: int) -> None:
        self.phase_count, tap_count = taps.shape
        self.step, self.delay = step, delay
        copy_count = max(1, _OUTPUTS_PER_ROW // self.phase_count)
        self.width, self.hop = tap_count + step * (copy_count - 1), step * copy_count
        matrix = np.zeros((self.width, copy_count, self.phase_count), np.float32)
        for copy in range(copy_count):
            matrix[copy * step : copy * step + tap_count, copy] = taps.T
        matrix[np.abs(matrix) < 1e-12] = 0  # denormal products are slow
        self.matrix = torch.from_numpy(matrix).flatten(1)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        """Filter (samples,) to float32 (`count_outputs(samples)`,)."""
        padded = np.zeros(self.delay + len(samples) + self.width, np.float32)
        padded[self.delay : self.delay + len(samples)] = samples
        return self.filter_windows(padded)[: self.count_outputs(len(samples))]

    def count_outputs(self, input_count: int) -> int:
        """Return the number of output samples for `input_count` input samples."""
        return -(-input_count * self.phase_count // self.step)

    def filter_windows(self, padded: np.ndarray) -> np.ndarray:
        """Filter each complete window of `width` samples, `hop` apart, in `padded`'s precision."""
        matrix = self._float64_matrix if padded.dtype == np.float64 else self.matrix
        windows = torch.from_numpy(padded).unfold(0, self.width, self.hop)
        output = matrix.new_empty(len(windows), matrix.shape[1])
        return torch.mm(windows, matrix, out=output).numpy().reshape(-1)  # `out` disables autocast

    @cached_property
    def _float64_matrix(self) -> torch.Tensor:
        return self.matrix.double()
