"""A Gaussian mixture model with diagonal covariances, and the function that fits many at once."""

import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from anger.errors import AngerError, check_integer, check_number
from anger.models.backends.base import MAX_FEATURES
from anger.models.gmm.batch import GMMBatch
from anger.models.gmm.e_step import compute_log_density, compute_responsibilities, find_components
from anger.models.gmm.e_step_cpu import partition_gmms
from anger.models.gmm.frames import FrameBatch, copy_to_device
from anger.models.gmm.kernels import check_kernel
from anger.models.gmm.mixture import Mixture
from anger.models.gmm.schedule import EMSchedule
from anger.parallel import parallel_map, run_single_threaded
from anger.settings import ModuleWithSettings
from anger.torch_private import FixedBufferDtypeModule

MAX_COMPONENTS = 4096


class DiagonalGMM(FixedBufferDtypeModule, ModuleWithSettings):
    """The density p(x) = Σ_k weights[k] · N(x; means[k], diag(variances[k])).

    A new model is a standard normal in component 0, and the other weights are zero. The parameters
    and the arithmetic are float32, also under autocast and after `half()` or `bfloat16()`. After
    `double()`, `log_prob` computes in float64.

    Args:
        components: The number of Gaussians, from 1 to 4,096.
        features: The dimension of a frame.
        variance_floor: The minimum variance, as a fraction of the training frames' variance.
        kernel: The E-step on a GPU: `torch`, `triton`, or `auto` for the faster correct one of
            them. `triton_float16` is faster still, and rounds frames and parameters to 11 bits.

    Attributes:
        weights: (components,).
        means: (components, features).
        variances: (components, features).
        converged_: Whether the last `fit` stopped at its `tolerance`.
        n_iter_: The number of EM iterations of the last `fit`.
        lower_bound_: The mean log-likelihood that its last iteration measured.
    """

    weights: Tensor
    means: Tensor
    variances: Tensor

    def __init__(
        self, components: int, features: int, variance_floor: float = 1e-3, kernel: str = "auto"
    ) -> None:
        super().__init__()
        check_integer("gmm.components", components, 1, MAX_COMPONENTS)
        check_integer("features", features, 1, MAX_FEATURES)
        check_number("gmm.variance_floor", variance_floor, 1e-6, 1)
        check_kernel(kernel)
        self.components, self.features = components, features
        self.variance_floor, self.kernel = variance_floor, kernel
        self.converged_, self.n_iter_, self.lower_bound_ = False, 0, -math.inf
        self.register_buffer("weights", torch.eye(1, components, dtype=torch.float32)[0])
        self.register_buffer("means", self.weights.new_zeros(components, features))
        self.register_buffer("variances", self.weights.new_ones(components, features))

    @property
    def mixture(self) -> Mixture:
        """The weights, means and variances."""
        return Mixture(self.weights, self.means, self.variances)

    def assign(self, mixture: Mixture) -> None:
        """Copy `mixture` into the parameters."""
        for buffer, values in zip(self.mixture, mixture, strict=True):
            buffer.copy_(values)

    def log_prob(self, frames: Tensor | np.ndarray) -> Tensor:
        """Return the log density, (...), of `frames`, (..., features). Differentiable."""
        return self._evaluate_frames(compute_log_density, frames)

    forward = score_samples = log_prob

    def predict_proba(self, frames: Tensor | np.ndarray) -> Tensor:
        """Return the responsibilities, (..., components), for `frames`, (..., features)."""
        return self._evaluate_frames(compute_responsibilities, frames)

    def predict(self, frames: Tensor | np.ndarray) -> Tensor:
        """Return the most probable component, (...), of each of `frames`, (..., features)."""
        return self._evaluate_frames(find_components, frames)

    @torch.no_grad()
    def score(self, frames: Tensor | np.ndarray) -> float:
        """Return the mean log density of `frames`, (..., features)."""
        if not (densities := self.log_prob(frames)).numel():
            raise AngerError("frames must hold at least one frame")
        return float(densities.double().mean())

    def bic(self, frames: Tensor | np.ndarray) -> float:
        """Return the Bayesian information criterion on `frames`; lower is better."""
        return self._compute_criterion(frames, math.log)

    def aic(self, frames: Tensor | np.ndarray) -> float:
        """Return the Akaike information criterion on `frames`; lower is better."""
        return self._compute_criterion(frames, lambda _: 2)

    def sample(
        self, n_samples: int = 1, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Draw frames from the mixture.

        Args:
            n_samples: The number of frames.
            generator: A generator on the model's device; by default torch's global one.

        Returns:
            The frames, (n_samples, features), and their components, (n_samples,).
        """
        check_integer("n_samples", n_samples, 1, 2**31 - 1)
        components = self.weights.multinomial(n_samples, replacement=True, generator=generator)
        deviations = self.variances.sqrt()[components]
        return torch.normal(self.means[components], deviations, generator=generator), components

    def fit(
        self,
        frames: Tensor | np.ndarray,
        iterations: int = 20,
        tolerance: float = 0.0,
        *,
        subsample: bool = False,
        seed: int = 0,
    ) -> Self:
        """Initialise the parameters from `frames`, then run EM.

        Args:
            frames: (..., features).
            iterations: The maximum number of EM iterations.
            tolerance: Stop when the mean log-likelihood changes by less than this.
            subsample: Whether early iterations read strided frames, which is faster.
            seed: Selects the sample of frames for initialisation.

        Returns:
            This model.
        """
        _fit_batch([self], [frames], EMSchedule(iterations, subsample, tolerance), seed)
        return self

    def em_step(self, frames: Tensor | np.ndarray) -> Tensor:
        """Run one exact EM iteration on `frames`, (..., features).

        Returns:
            The mean log-likelihood before the iteration, as a scalar.
        """
        frames = self._convert_frames(frames)
        batch = GMMBatch([self], [len(frames)], EMSchedule(1), self.kernel)
        statistics = batch.compute_statistics(FrameBatch.from_frame_sets([frames]), 0)
        log_likelihoods = batch.update(statistics, 0)
        batch.write_back()
        return log_likelihoods[0]

    def _evaluate_frames(
        self, function: Callable[[Mixture, Tensor], Tensor], frames: Tensor | np.ndarray
    ) -> Tensor:
        """Apply `function` to the flattened `frames`, and restore their leading axes."""
        dtype = torch.promote_types(self.dtype, torch.float32)
        mixture = Mixture(*(tensor.to(dtype) for tensor in self.mixture))
        values = function(mixture, self._convert_frames(frames, dtype))
        shape = frames.shape if isinstance(frames, Tensor) else np.shape(frames)
        return values.reshape((*shape[:-1], *values.shape[1:]))

    def _compute_criterion(
        self, frames: Tensor | np.ndarray, get_parameter_cost: Callable[[int], float]
    ) -> float:
        frame_count = math.prod(np.shape(frames)[:-1])
        deviance = -2 * frame_count * self.score(frames)
        parameter_count = self.components * (2 * self.features + 1) - 1
        return deviance + parameter_count * get_parameter_cost(frame_count)

    def _convert_frames(
        self, frames: Tensor | np.ndarray, dtype: torch.dtype = torch.float32
    ) -> Tensor:
        if not isinstance(frames, Tensor):  # torch rejects negative strides and read-only arrays
            frames = torch.from_numpy(np.require(frames, requirements=["C", "W"]))
        if frames.shape[-1:] != (self.features,):
            raise AngerError(f"frames must be (..., {self.features}), not {tuple(frames.shape)}")
        return frames.reshape(-1, self.features).to(self.means.device, dtype)


def fit_gmms(
    frame_sets: Sequence[Tensor | np.ndarray],
    components: int = 64,
    iterations: int = 20,
    tolerance: float = 0.0,
    *,
    subsample: bool = False,
    variance_floor: float = 1e-3,
    kernel: str = "auto",
    seed: int = 0,
) -> list[DiagonalGMM]:
    """Fit one GMM to each set of frames, all in one batch.

    Each result equals that of `DiagonalGMM.fit` on its set, up to rounding.

    Args:
        frame_sets: Each (..., frames, features), with one feature count and any frame counts.
        components: The number of Gaussians in each GMM.
        iterations: The maximum number of EM iterations.
        tolerance: A GMM stops when its mean log-likelihood changes by less than this.
        subsample: Whether early iterations read strided frames, which is faster.
        variance_floor: The minimum variance, as a fraction of the set's variance.
        kernel: The E-step on a GPU, as for `DiagonalGMM`.
        seed: Selects the sample of frames for initialisation.

    Returns:
        The GMMs, in the order of `frame_sets` and on the device of the first set.
    """
    schedule = EMSchedule(iterations, subsample, tolerance)
    if not len(frame_sets):
        return []
    first = frame_sets[0]
    if np.ndim(first) < 2:
        raise AngerError(f"frame_sets[0] must be (n, features), not {tuple(np.shape(first))}")
    with torch.device(first.device if isinstance(first, Tensor) else "cpu"):
        features = np.shape(first)[-1]
        gmms = [DiagonalGMM(components, features, variance_floor, kernel) for _ in frame_sets]
    _fit_batch(gmms, frame_sets, schedule, seed)
    return gmms


@torch.no_grad()
def _fit_batch(
    gmms: Sequence[DiagonalGMM],
    frame_sets: Sequence[Tensor | np.ndarray],
    schedule: EMSchedule,
    seed: int,
) -> None:
    check_integer("seed", seed, 0, 2**63 - 1)
    tensors = [gmms[0]._convert_frames(frames) for frames in frame_sets]
    device, frame_counts = tensors[0].device, [len(frames) for frames in tensors]
    sums = run_single_threaded(lambda: torch.stack([frames.sum() for frames in tensors]), device)
    if not all(is_finite := sums.isfinite().tolist()):
        raise AngerError(f"frame set {is_finite.index(False)} has NaN or infinite values")

    def fit_partition(indices: Sequence[int]) -> None:
        _run_em([gmms[i] for i in indices], [tensors[i] for i in indices], schedule, seed)

    is_cpu = device.type == "cpu"
    parallel_map(fit_partition, partition_gmms(frame_counts) if is_cpu else [range(len(gmms))])


def _run_em(
    gmms: Sequence[DiagonalGMM], tensors: Sequence[Tensor], schedule: EMSchedule, seed: int
) -> None:
    batch = GMMBatch(gmms, [len(frames) for frames in tensors], schedule, gmms[0].kernel)
    frame_batch = FrameBatch.from_frame_sets(tensors)
    indices = [batch.get_sample_indices(index, seed).numpy() for index in range(len(gmms))]
    if sum(map(len, indices)) == sum(map(len, tensors)):
        batch.initialise(tensors, frame_batch)
    else:
        pairs = zip(tensors, indices, strict=True)
        batch.initialise([frames[copy_to_device(rows, batch.device)] for frames, rows in pairs])
    iteration_counts = torch.zeros_like(batch.converged, dtype=torch.int64)
    for iteration in range(schedule.iterations):
        iteration_counts += ~batch.converged
        batch.update(batch.compute_statistics(frame_batch, iteration), iteration)
        if batch.converged.is_cpu and batch.converged.all():
            break
    batch.write_back()
    states = (x.tolist() for x in (batch.converged, iteration_counts, batch.log_likelihoods))
    for gmm, converged, count, log_likelihood in zip(gmms, *states, strict=True):
        gmm.converged_, gmm.n_iter_ = converged, count
        gmm.lower_bound_ = log_likelihood if count else -math.inf
