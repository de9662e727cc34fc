"""Selection of the E-step implementation, by setting, device and measurement."""

import logging
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from anger.errors import AngerError
from anger.models.gmm.e_step import compute_tiled_statistics
from anger.models.gmm.e_step_cpu import compute_cpu_statistics
from anger.models.gmm.frames import FrameBatch, FrameSelection
from anger.models.gmm.mixture import Mixture

type EStep = Callable[[Mixture, FrameBatch, FrameSelection, Tensor], Tensor]

_PIECE_COUNTS = {"triton": 2, "triton_float16": 1}
KERNELS = ("auto", "torch", *_PIECE_COUNTS)
MAX_TRITON_FEATURES = 128
_PROBE_FRAME_COUNT = 2**18
_PROBE_TOLERANCE = 1e-3

_logger = logging.getLogger(__name__)
_measured_e_steps: dict[tuple[torch.device, int, int], EStep] = {}


def check_kernel(kernel: object) -> None:
    """Raise `AngerError` unless `kernel` is one of `KERNELS`."""
    if kernel not in KERNELS:
        raise AngerError(f"kernel must be one of {', '.join(KERNELS)}, not {kernel!r}")


def select_e_step(kernel: str, frames: FrameBatch, component_count: int) -> EStep:
    """Return the E-step that the setting `kernel` selects. On a CPU, the setting has no effect.

    `auto` is measured on `frames` once per device and GMM shape, which synchronises with the host.
    """
    values = frames.segments[0].frames
    if values.is_cpu:
        return compute_cpu_statistics
    if kernel == "torch":
        return compute_tiled_statistics
    if requirement := find_unmet_requirement(values):
        if kernel == "auto":
            return compute_tiled_statistics
        raise AngerError(f"kernel={kernel} needs {requirement}")
    if kernel != "auto":
        return load_triton_e_step(kernel)
    key = values.device, component_count, values.shape[1]
    if key not in _measured_e_steps:
        _measured_e_steps[key] = measure_e_steps(frames.frames, component_count)
    return _measured_e_steps[key]


def find_unmet_requirement(frames: Tensor) -> str | None:
    """Return a requirement of the Triton kernels that `frames` do not meet, or None."""
    if frames.shape[1] > MAX_TRITON_FEATURES:
        return f"at most {MAX_TRITON_FEATURES} features, not {frames.shape[1]}"
    if not frames.is_cuda or torch.cuda.get_device_capability(frames.device) < (8, 0):
        return f"a CUDA device of compute capability 8.0 or later, not {frames.device}"
    return None if find_spec("triton") else "the triton package"


def load_triton_e_step(kernel: str) -> EStep:
    """Import Triton and return the E-step for `kernel`, which is `triton` or `triton_float16`."""
    from anger.models.gmm.fused.e_step import compute_fused_statistics

    return partial(compute_fused_statistics, piece_count=_PIECE_COUNTS[kernel])


def measure_e_steps(frames: Tensor, component_count: int) -> EStep:
    """Return Triton's E-step if it agrees with torch's on `frames` and is faster, else torch's."""
    frames = frames[:_PROBE_FRAME_COUNT]
    # Wide components share each frame, so the comparison is well conditioned for any data.
    variance, mean = torch.var_mean(frames, dim=0, correction=0)
    steps = torch.arange(component_count, device=frames.device)
    means = mean.lerp(frames[steps * len(frames) // component_count], 0.25)[None]
    variances = (variance + 1e-6 * (1 + mean.square())).expand_as(means)
    mixture = Mixture(torch.full_like(means[..., 0], 1 / component_count), means, variances)
    converged = frames.new_zeros(1, dtype=torch.bool)
    batch = FrameBatch.from_frame_sets([frames])
    arguments = mixture, batch, FrameSelection.select_all(1), converged

    expected, torch_seconds = _time_e_step(partial(compute_tiled_statistics, *arguments))
    try:
        triton_e_step = load_triton_e_step("triton")
        actual, triton_seconds = _time_e_step(partial(triton_e_step, *arguments))
    except Exception as error:  # Triton's compiler, its C launcher and the driver raise many types
        _logger.warning("The Triton E-step failed, so torch's is used: %r", error)
        return compute_tiled_statistics
    # Each moment is compared with its size for one component of a Gaussian of `variances`.
    units = torch.cat([variances.sqrt(), variances, torch.ones_like(means[..., :1])], dim=-1)
    units = torch.cat([units.flatten() / component_count, units.new_ones(1)]) * len(frames)
    deviation = float(((actual - expected).abs() / (units + expected.abs())).max())
    if not deviation <= _PROBE_TOLERANCE:
        _logger.warning("The Triton E-step is off by %.2g, so torch's is used", deviation)
        return compute_tiled_statistics
    return triton_e_step if triton_seconds <= torch_seconds else compute_tiled_statistics


def _time_e_step(run: Callable[[], Tensor]) -> tuple[Tensor, float]:
    """Return the result and the shortest duration, in seconds, of several calls."""
    durations = []
    for _ in range(5):
        start = time.perf_counter()
        statistics = run()
        statistics[0, 0].item()  # waits for the device
        durations.append(time.perf_counter() - start)
    return statistics, min(durations)
