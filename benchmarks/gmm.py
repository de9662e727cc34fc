"""EM and scoring against scikit-learn and, where they are installed, torchgmm and Flash-GMM.

All implementations start from the same float32 model.
"""

import warnings
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture
from torch import Tensor
from torch.nn import functional

from anger.models.gmm.batch import FrameBatch, GMMBatch
from anger.models.gmm.e_step import compute_tiled_statistics
from anger.models.gmm.frames import FrameSelection
from anger.models.gmm.mixture import Mixture
from anger.models.gmm.model import DiagonalGMM, fit_gmms
from anger.models.gmm.schedule import EMSchedule
from anger.parallel import parallel_map
from anger.torch_private import linear
from benchmarks.timing import BenchmarkResult, is_installed, run_benchmark

# (frames, features, components). The code was tuned on the first three alone.
CPU_SIZES = [
    (140_000, 39, 16),
    (140_000, 39, 64),
    (140_000, 39, 512),
    (2_000, 39, 16),
    (60_000, 26, 32),
    (333_333, 60, 128),
    (1_000_000, 39, 64),
    (50_000, 39, 2048),
]
GPU_SIZES = [(10_000_000, 39, 64), (10_000_000, 39, 512), (1_000_000, 80, 2048)]
# (sets, frames in each, features, components)
BATCH_SIZES = {"cpu": [(60, 2_000, 39, 16)], "cuda": [(60, 2_000, 39, 16), (60, 50_000, 39, 64)]}
FLASH_GMM_MODULE = "flash_gmm_diag_h100"  # a file of github.com/IBM/Flash-GMM
# Flash-GMM counts some frames twice unless its shards are whole blocks, as they are at this size.
ERROR_FRAME_COUNT = 2**19


def make_frames(frame_count: int, features: int, device: str) -> Tensor:
    """Return frames from 200 clusters that overlap, as those of speech do."""
    centres = 0.5 * torch.randn(200, features, device=device)
    noise = torch.randn(frame_count, features, device=device)
    return centres[torch.randint(200, (frame_count,), device=device)] + noise


def make_problem(
    frame_count: int, features: int, components: int, device: str
) -> tuple[Tensor, Mixture]:
    """Return frames, and a model after one EM iteration on them."""
    torch.manual_seed(0)
    frames = make_frames(frame_count, features, device)
    return frames, DiagonalGMM(components, features).to(device).fit(frames, iterations=1).mixture


class Anger:
    """An iteration as `fit` runs it, on a `FrameBatch` that is kept between iterations."""

    def __init__(self, frames: Tensor, start: Mixture, kernel: str = "auto") -> None:
        self.frames, self.frame_batch = frames, FrameBatch.from_frame_sets([frames])
        self.gmm = DiagonalGMM(*start.means.shape).to(frames.device)
        self.gmm.assign(start)
        self.batch = GMMBatch([self.gmm], [len(frames)], EMSchedule(1), kernel)
        self.start = self.batch.mixture

    def run_iteration(self) -> Tensor:
        self.batch.mixture = self.start
        self.batch.update(self.batch.compute_statistics(self.frame_batch, 0), 0)
        return self.batch.mixture.means[0]

    def run_first_iteration(self) -> Tensor:
        """Include the packing of the frames for the GPU."""
        self.frame_batch = FrameBatch.from_frame_sets([self.frames])
        return self.run_iteration()

    def score_frames(self) -> Tensor:
        return self.gmm.log_prob(self.frames)


class FlashGMM:
    """Its E-step and a minimal M-step. With `is_padded`, its padding of the frames is not timed."""

    def __init__(self, frames: Tensor, start: Mixture, is_padded: bool = False) -> None:
        self.features = frames.shape[1]
        padding = 2 ** (self.features - 1).bit_length() - self.features if is_padded else 0
        inputs = frames, start.means, start.variances.log()
        self.inputs = *(functional.pad(x, (0, padding)) for x in inputs), start.weights.log()

    def run_iteration(self) -> Tensor:
        from flash_gmm_diag_h100 import flash_gmm_estep_diag

        _, counts, sums, squares = flash_gmm_estep_diag(*self.inputs)
        self.weights, self.variances = counts / counts.sum(), squares / counts[:, None]
        return sums[:, : self.features] / counts[:, None]


class ScikitLearn:
    """The E and M steps alone, without `fit`'s initialisation and checks."""

    def __init__(self, frames: Tensor, start: Mixture) -> None:
        self.frames, self.start = frames.numpy(), [tensor.numpy() for tensor in start]
        self.gmm = GaussianMixture(len(start.weights), covariance_type="diag")

    def reset_parameters(self) -> None:
        self.gmm.weights_, self.gmm.means_, variances = self.start
        self.gmm.precisions_cholesky_ = variances**-0.5

    def run_iteration(self) -> Tensor:
        self.reset_parameters()
        self.gmm._m_step(self.frames, self.gmm._e_step(self.frames)[1])
        return torch.from_numpy(self.gmm.means_)

    def score_frames(self, batch_size: int) -> Tensor:
        self.reset_parameters()
        parts = np.split(self.frames, range(batch_size, len(self.frames), batch_size))
        return torch.from_numpy(np.concatenate([self.gmm.score_samples(part) for part in parts]))


class TorchGMM:
    """Its model and aggregators in one pass, without its Trainer or its second epoch."""

    def __init__(self, frames: Tensor, start: Mixture) -> None:
        from torchgmm.bayes.gmm import GaussianMixtureModel, GaussianMixtureModelConfig, metrics

        self.frames, shape = frames, start.means.shape
        self.model = GaussianMixtureModel(GaussianMixtureModelConfig(*shape, "diag")).to(
            frames.device
        )
        self.model.component_probs.copy_(start.weights)
        self.model.means.copy_(start.means)
        self.model.precisions_cholesky.copy_(start.variances.rsqrt())
        self.priors = metrics.PriorAggregator(shape[0]).to(frames.device)
        self.means = metrics.MeanAggregator(*shape).to(frames.device)
        self.covariances = metrics.CovarianceAggregator(*shape, "diag", 1e-6).to(frames.device)

    def run_iteration(self, batch_size: int) -> Tensor:
        for aggregator in (self.priors, self.means, self.covariances):
            aggregator.reset()
        for part in self.frames.split(batch_size):
            responsibilities = self.model.forward(part)[0].exp()
            self.priors.update(responsibilities)
            self.means.update(part, responsibilities)
            self.covariances.update(part, responsibilities, self.model.means)
        self.priors.compute(), self.covariances.compute()
        return self.means.compute()

    def score_frames(self, batch_size: int) -> Tensor:
        return torch.cat([self.model.forward(part)[1] for part in self.frames.split(batch_size)])


def measure_matmul_rate() -> float:
    """Return the best float32 GFLOP/s of large products on the CPU."""
    square = torch.randn(2048, 2048)
    parts = square.chunk(torch.get_num_threads())
    variants = [
        lambda: square @ square,
        lambda: linear(square, square),
        lambda: parallel_map(lambda rows: linear(rows, square), parts),
    ]
    return 2 * len(square) ** 3 / run_benchmark("", {"": variants}).seconds[""] / 1e9


def compare_implementations(
    task: str, size: tuple[int, ...], implementations: dict
) -> BenchmarkResult:
    """Check that all implementations agree with ours, then time them."""
    expected = implementations["anger"][0]().clone()
    tolerance = 5e-2 if expected.is_cuda else 5e-3  # Flash-GMM computes in bfloat16
    for variants in implementations.values():
        torch.testing.assert_close(variants[0]().float(), expected, atol=tolerance, rtol=1e-4)
    return run_benchmark("{}, {:,} × {}, {} components".format(task, *size), implementations)


def benchmark_cpu_steps() -> Iterator[BenchmarkResult]:
    """Time one EM iteration and the scoring of all frames."""
    limit, batch_sizes = measure_matmul_rate(), [2048, 8192, 32768, 140_000]
    for size in CPU_SIZES:
        problem = make_problem(*size, "cpu")
        ours, sklearn = Anger(*problem), ScikitLearn(*problem)
        iterations = {"anger": [ours.run_iteration], "scikit-learn": [sklearn.run_iteration]}
        scorings = {
            "anger": [ours.score_frames],
            "scikit-learn": [partial(sklearn.score_frames, count) for count in batch_sizes[1:]],
        }
        if is_installed("torchgmm"):
            peer = TorchGMM(*problem)
            iterations["torchgmm"] = [partial(peer.run_iteration, count) for count in batch_sizes]
            scorings["torchgmm"] = [partial(peer.score_frames, count) for count in batch_sizes]
        frame_count, features, components = size
        product_gigaflops = 2 * frame_count * components * (2 * features + 1) / 1e9
        for task, implementations, product_count in (
            ("EM iteration", iterations, 2),
            ("scoring", scorings, 1),
        ):
            row = compare_implementations(task, size, implementations)
            rate = product_count * product_gigaflops / row.seconds["anger"]
            row.note = f"{rate:.0f} of {limit:.0f} GFLOP/s"
            yield row


def measure_errors(frames: Tensor, start: Mixture) -> dict[str, float]:
    """Return the RMS error of the means after one iteration, against float64."""
    frames = frames[:ERROR_FRAME_COUNT]
    mixture = Mixture(*(tensor[None].double() for tensor in start))
    batch, selection = (
        FrameBatch.from_frame_sets([frames.double()]),
        FrameSelection.select_all(1),
    )
    statistics = compute_tiled_statistics(mixture, batch, selection, torch.tensor([False]))
    moments = statistics[0, :-1].view(len(start.weights), -1)
    expected = mixture.compute_centre() + moments[:, : frames.shape[1]] / moments[:, -1:]
    models = {name: Anger(frames, start, name) for name in ("torch", "triton", "triton_float16")}
    if is_installed(FLASH_GMM_MODULE):
        models["Flash-GMM"] = FlashGMM(frames, start)
    return {
        name: float((model.run_iteration() - expected).square().mean().sqrt())
        for name, model in models.items()
    }


def benchmark_gpu_steps() -> Iterator[BenchmarkResult]:
    """Time one EM iteration with each kernel."""
    for size in GPU_SIZES:
        problem = make_problem(*size, "cuda")
        implementations = {
            "anger": [Anger(*problem).run_iteration],
            "anger with packing": [Anger(*problem).run_first_iteration],
            "anger, triton_float16": [Anger(*problem, "triton_float16").run_iteration],
            "anger, torch": [Anger(*problem, "torch").run_iteration],
        }
        if is_installed(FLASH_GMM_MODULE):
            implementations["Flash-GMM"] = [FlashGMM(*problem).run_iteration]
            implementations["Flash-GMM, padded"] = [FlashGMM(*problem, True).run_iteration]
        if is_installed("torchgmm"):
            peer = TorchGMM(*problem)
            implementations["torchgmm"] = [partial(peer.run_iteration, 2**n) for n in (16, 18, 20)]
        row = compare_implementations("EM iteration", size, implementations)
        errors = (f"{name} {error:.1e}" for name, error in measure_errors(*problem).items())
        row.note = f"RMS error of the means: {', '.join(errors)}"
        yield row


def fit_with_scikit_learn(frame_sets: list[Tensor], components: int, iterations: int) -> None:
    """Run exactly `iterations` on each set, after scikit-learn's cheapest initialisation."""
    options = {"covariance_type": "diag", "init_params": "random_from_data", "tol": 0}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for frames in frame_sets:
            gmm = GaussianMixture(components, max_iter=iterations, random_state=0, **options)
            gmm.fit(frames.numpy())


def fit_separately(frame_sets: list[Tensor], components: int, iterations: int) -> None:
    for frames in frame_sets:
        fit_gmms([frames], components, iterations)


def benchmark_batched_fits(device: str, iterations: int = 20) -> Iterator[BenchmarkResult]:
    """Time `fit_gmms`, initialisation included."""
    for set_count, frame_count, features, components in BATCH_SIZES[device]:
        torch.manual_seed(0)
        frame_sets = [make_frames(frame_count, features, device) for _ in range(set_count)]
        functions = {"anger": fit_gmms}
        if device == "cpu":
            functions["scikit-learn"] = fit_with_scikit_learn
        else:
            functions["anger, one at a time"] = fit_separately
        arguments = frame_sets, components, iterations
        yield run_benchmark(
            f"fit_gmms, {set_count} sets of {frame_count:,} × {features}, {components} components",
            {name: [partial(function, *arguments)] for name, function in functions.items()},
            rounds=3,
        )


def run_benchmarks(device: str = "cpu") -> Iterator[BenchmarkResult]:
    """Yield all GMM rows for `device`, which is `cpu` or `cuda`."""
    yield from benchmark_cpu_steps() if device == "cpu" else benchmark_gpu_steps()
    yield from benchmark_batched_fits(device)
