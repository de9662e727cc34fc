"""EM for a batch of GMMs of one shape, with one E-step and one M-step per iteration."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from anger.errors import AngerError
from anger.models.gmm.frames import FrameBatch, FrameSegment, FrameSelection, copy_to_device
from anger.models.gmm.kernels import check_kernel, select_e_step
from anger.models.gmm.mixture import Mixture, run_m_step, split_components
from anger.models.gmm.schedule import EMSchedule
from anger.parallel import run_single_threaded

if TYPE_CHECKING:
    from anger.models.gmm.model import DiagonalGMM

__all__ = ["FrameBatch", "FrameSegment", "GMMBatch"]

_ITERATIONS_PER_SPLIT = 2


class GMMBatch:
    """The stacked parameters of GMMs that train together, each on its own frames.

    An iteration is `compute_statistics` on any number of `FrameBatch`es, then `update` on the sum.
    On a GPU neither synchronises with the host.

    Args:
        gmms: GMMs of one shape on one device. They are unchanged until `write_back`.
        frame_counts: Each GMM's total number of frames.
        schedule: The EM iterations.
        kernel: The E-step on a GPU, as for `DiagonalGMM`.

    Attributes:
        mixture: The parameters, with a leading GMM axis.
        log_likelihoods: (gmms,), the mean log-likelihoods before the last update.
        converged: (gmms,) booleans. `update` leaves these GMMs unchanged.
    """

    def __init__(
        self,
        gmms: Sequence["DiagonalGMM"],
        frame_counts: Sequence[int],
        schedule: EMSchedule,
        kernel: str = "auto",
    ) -> None:
        check_kernel(kernel)
        layouts = {(gmm.means.shape, gmm.means.device) for gmm in gmms}
        if len(layouts) != 1:
            raise AngerError(f"gmms must have one shape and device, not {layouts}")
        if len(frame_counts) != len(gmms) or min(frame_counts) < 1:
            raise AngerError(
                f"each of {len(gmms)} GMMs needs at least one frame, "
                f"but the frame counts are {list(map(int, frame_counts))}"
            )
        self.gmms, self.schedule, self.kernel = list(gmms), schedule, kernel
        self.frame_counts = np.array(frame_counts, np.int64)
        self.component_count, self.feature_count = gmms[0].means.shape
        self.device = gmms[0].means.device
        parameters = zip(*(gmm.mixture for gmm in gmms), strict=True)
        self.mixture = Mixture(*(torch.stack(tensors).detach() for tensors in parameters))
        floors = np.array([gmm.variance_floor for gmm in gmms], np.float64)
        self._variance_floors = copy_to_device(floors[:, None, None], self.device)
        self._reset_convergence()

    def get_sample_indices(self, gmm_index: int, seed: int) -> Tensor:
        """Return the sorted indices, on the CPU, of the frames that initialise a GMM.

        The sample has one random frame from each of `max(4096, 64 * components)` equal intervals.
        """
        frame_count = self.frame_counts[gmm_index]
        size = max(4096, 64 * self.component_count)
        if frame_count <= size:
            return torch.from_numpy(np.arange(frame_count))
        edges = np.arange(size + 1) * frame_count // size
        return torch.from_numpy(np.random.default_rng(seed).integers(edges[:-1], edges[1:]))

    @torch.no_grad()
    def initialise(self, samples: Sequence[Tensor], frames: FrameBatch | None = None) -> None:
        """Grow each GMM from one Gaussian by splitting, with EM iterations between the splits.

        Args:
            samples: For each GMM, the (frames, features) at `get_sample_indices`.
            frames: The same samples as a batch, if one exists; this saves packing them twice.
        """
        frames = frames or FrameBatch.from_frame_sets(samples)
        sizes = np.array([len(sample) for sample in samples])
        sample_sizes = copy_to_device(sizes[:, None].astype(np.float64), self.device)
        selection = FrameSelection.select_all(len(samples))
        self._reset_convergence()
        # The first M-step moves the mean from this frame to the sample's mean.
        means = torch.stack([sample[:1] for sample in samples])
        self.mixture = Mixture(torch.ones_like(means[..., 0]), means, torch.ones_like(means))
        component_count = 1
        while True:
            for _ in range(_ITERATIONS_PER_SPLIT if component_count > 1 else 1):
                moments = self._get_moments(self._run_e_step(frames, selection))
                self._apply(self._run_m_step, moments)
            component_count = min(2 * component_count, self.component_count)
            self._apply(split_components, self.mixture, component_count, sample_sizes)
            if component_count == self.component_count:
                return

    def create_accumulator(self) -> Tensor:
        """Return zero statistics, (gmms, components * (2 * features + 1) + 1), in float64."""
        size = self.component_count * (2 * self.feature_count + 1) + 1
        return torch.zeros(len(self.gmms), size, dtype=torch.float64, device=self.device)

    def compute_statistics(self, frames: FrameBatch, iteration: int) -> Tensor:
        """Run the E-step on those of `frames` that the schedule selects for `iteration`.

        Returns:
            Statistics like `create_accumulator`'s, which add up over batches and ranks.
        """
        if not frames.segments:
            return self.create_accumulator()
        return self._run_e_step(frames, self._select_frames(iteration))

    def update(self, statistics: Tensor, iteration: int) -> Tensor:
        """Run the M-step on the statistics of all frames.

        Returns:
            (gmms,), the mean log-likelihoods of the selected frames before the update.
        """
        self._apply(self._compute_update, statistics, iteration)
        return self.log_likelihoods

    def adapt_means(self, statistics: Tensor, relevance: float) -> None:
        """Apply MAP adaptation, in which each current mean has the weight of `relevance` frames."""
        moments, centre = self._get_moments(statistics), self.mixture.compute_centre()[:, None]
        # A selected frame stands for its whole interval.
        moments = (
            moments * copy_to_device(self._select_frames(0).strides, self.device)[:, None, None]
        )
        sums, counts = moments[..., : self.feature_count], moments[..., -1:]
        means = centre + (sums + relevance * (self.mixture.means - centre)) / (counts + relevance)
        self.mixture = self.mixture._replace(means=means.to(centre.dtype))

    @torch.no_grad()
    def write_back(self) -> None:
        """Copy the stacked parameters into `gmms`."""
        for gmm, *parameters in zip(self.gmms, *self.mixture, strict=True):
            gmm.assign(Mixture(*parameters))

    def state_dict(self) -> dict[str, Tensor]:
        """Return the parameters and the convergence state, each with the GMM axis first."""
        convergence = {"log_likelihoods": self.log_likelihoods, "converged": self.converged}
        return self.mixture._asdict() | convergence

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore a copy of what `state_dict` returned."""
        *parameters, self.log_likelihoods, self.converged = (
            torch.empty_like(tensor).copy_(state[name])
            for name, tensor in self.state_dict().items()
        )
        self.mixture = Mixture(*parameters)

    def _reset_convergence(self) -> None:
        self.log_likelihoods = torch.zeros(len(self.gmms), dtype=torch.float64, device=self.device)
        self.converged = self.log_likelihoods.bool()

    def _apply(self, function: Callable[..., Mixture], *arguments: object) -> None:
        """Set the parameters to `function(*arguments)`, without waking torch's helper threads."""
        self.mixture = run_single_threaded(lambda: function(*arguments), self.device)

    def _select_frames(self, iteration: int) -> FrameSelection:
        return self.schedule.select_frames(iteration, self.frame_counts, self.component_count)

    def _get_moments(self, statistics: Tensor) -> Tensor:
        return statistics[:, :-1].unflatten(1, (-1, 2 * self.feature_count + 1))

    def _run_e_step(self, frames: FrameBatch, selection: FrameSelection) -> Tensor:
        first, last = frames.segments[0], frames.segments[-1]
        if first.gmm_index < 0 or last.gmm_index >= len(self.gmms):
            raise AngerError(
                f"gmm_index must be from 0 to {len(self.gmms) - 1}, "
                f"not from {first.gmm_index} to {last.gmm_index}"
            )
        actual = tuple(first.frames.shape[1:]), first.frames.dtype, first.frames.device
        expected = (self.feature_count,), self.mixture.means.dtype, self.device
        if actual != expected:
            raise AngerError(f"a frame's shape, dtype and device must be {expected}, not {actual}")
        e_step = select_e_step(self.kernel, frames, self.component_count)
        return e_step(self.mixture, frames, selection, self.converged)

    def _run_m_step(self, moments: Tensor) -> Mixture:
        return run_m_step(moments, self.mixture.compute_centre(), self._variance_floors)

    def _compute_update(self, statistics: Tensor, iteration: int) -> Mixture:
        """Return the next parameters, and update the convergence state."""
        moments, previous = self._get_moments(statistics), self.log_likelihoods
        current = statistics[:, -1] / moments[..., -1].sum(1)
        self.log_likelihoods = previous.where(self.converged, current)
        if not self.schedule.tolerance or not iteration:
            return self._run_m_step(moments)

        # Log-likelihoods of different subsets are not comparable.
        strides = [self._select_frames(index).strides for index in (iteration - 1, iteration)]
        is_exact = copy_to_device(np.maximum(*strides) == 1, self.device)
        # The step size falls linearly from 1 to 0 as the change falls from `tolerance` to half of
        # it. With a threshold, a rounding error could add or remove a whole iteration.
        changes = (self.log_likelihoods - previous).abs() / self.schedule.tolerance
        step_sizes = (2 * changes - 1).clamp(0, 1).where(is_exact, 1)
        self.converged = self.converged | (step_sizes == 0)
        parameters = []
        for old, new in zip(self.mixture, self._run_m_step(moments), strict=True):
            shape = -1, *[1] * (old.ndim - 1)
            moved = old.lerp(new, step_sizes.to(old.dtype).view(shape))
            parameters.append(old.where(self.converged.view(shape), moved))
        return Mixture(*parameters)
