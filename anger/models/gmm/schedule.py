"""Which frames each EM iteration reads, and when EM stops."""

import math
from dataclasses import dataclass

import numpy as np

from anger.errors import AngerError, check_integer, check_number
from anger.models.gmm.frames import FrameSelection

_FINAL_STRIDES = (1, 4, 8)  # of the last stages, last first
_MAX_STRIDE = 16
_STAGE_FRACTION = 0.05  # of the iterations, rounded up
_MIN_FRAMES_PER_COMPONENT = 64
_ADAPTATION_FRAMES_PER_COMPONENT = 2048  # a mean's sampling error is then 0.02 deviations
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class EMSchedule:
    """The EM iterations of a fit. `subsample=False, tolerance=0` is plain EM.

    Attributes:
        iterations: The maximum number of iterations.
        subsample: Whether early iterations read strided frames.
        tolerance: A GMM converges when an iteration on all frames changes its mean log-likelihood
            by less than this.
    """

    iterations: int
    subsample: bool = False
    tolerance: float = 0.0

    def __post_init__(self) -> None:
        check_integer("gmm.iterations", self.iterations, 0, 10_000)
        check_number("gmm.tolerance", self.tolerance, 0, 1e6)
        if not isinstance(self.subsample, bool):
            raise AngerError(f"gmm.subsample must be true or false, not {self.subsample!r}")

    def select_frames(
        self, iteration: int, frame_counts: np.ndarray, component_count: int
    ) -> FrameSelection:
        """Return the frames that `iteration` reads of GMMs with `frame_counts`, (gmms,), frames."""
        if not self.subsample:
            return FrameSelection.select_all(len(frame_counts))
        stage_length = max(1, math.ceil(_STAGE_FRACTION * self.iterations))
        stage = max(0, self.iterations - 1 - iteration) // stage_length
        max_stride = _FINAL_STRIDES[stage] if stage < len(_FINAL_STRIDES) else _MAX_STRIDE
        min_frame_count = _MIN_FRAMES_PER_COMPONENT * component_count
        strides = (frame_counts // min_frame_count).clip(1, max_stride)
        # Neighbouring frames are similar, so successive phases are far apart.
        return FrameSelection(strides, iteration * _GOLDEN_RATIO % 1)


class AdaptationSchedule(EMSchedule):
    """The single pass of MAP adaptation. With `subsample`, it strides over very large classes."""

    def select_frames(
        self, iteration: int, frame_counts: np.ndarray, component_count: int
    ) -> FrameSelection:
        strides = frame_counts // (_ADAPTATION_FRAMES_PER_COMPONENT * component_count)
        return FrameSelection(strides.clip(1, _MAX_STRIDE if self.subsample else 1))
