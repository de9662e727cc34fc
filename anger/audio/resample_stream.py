"""Streaming sample rate conversion."""

import numpy as np

from anger.audio.resample import design_resampling_filter


class StreamResampler:
    """Resample a stream from `rate` to `target_rate`, as `resample` does for a whole signal.

    The output does not depend on how the input is divided into packets.
    """

    def __init__(self, rate: int, target_rate: int) -> None:
        self._fir = design_resampling_filter(rate, target_rate)
        # Float64, because the rounding of a float32 product depends on its row count.
        self._buffer = np.zeros(self._fir.delay if self._fir else 0, np.float64)
        self._input_count = self._output_count = 0

    def feed(self, samples: np.ndarray, last: bool = False) -> np.ndarray:
        """Append (samples,) and return the completed float32 output; the rest too if `last`."""
        if (fir := self._fir) is None:
            return samples
        self._input_count += len(samples)
        self._buffer = np.concatenate([self._buffer, samples, np.zeros(fir.width if last else 0)])
        if len(self._buffer) < fir.width:
            return np.empty(0, np.float32)
        output = fir.filter_windows(self._buffer)
        self._buffer = self._buffer[len(output) // fir.phase_count * fir.step :]
        output = output[: fir.count_outputs(self._input_count) - self._output_count]
        self._output_count += len(output)
        return output.astype(np.float32)
