"""Every E-step implementation against a float64 reference.

Without a GPU, the Triton kernels run in Triton's interpreter.
"""

import math
import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from anger.models.gmm.e_step import compute_tiled_statistics
from anger.models.gmm.e_step_cpu import compute_cpu_statistics
from anger.models.gmm.frames import FrameBatch, FrameSegment, FrameSelection
from anger.models.gmm.kernels import load_triton_e_step
from anger.models.gmm.mixture import Mixture
from tests.models.gmm.helpers import GPU_MARKS, compute_reference_statistics

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
GPU_KERNELS = ["torch", "triton", "triton_float16"]
# Relative to the sum of the terms' absolute values. A float16 responsibility rounds by 5e-4.
TOLERANCES = {"cpu": 5e-5, "torch": 5e-5, "triton": 6e-4, "triton_float16": 1e-2}


class Implementation:
    def __init__(self, name, device):
        self.name, self.device, self.tolerance = name, device, TOLERANCES[name]
        functions = {
            "cpu": compute_cpu_statistics,
            "torch": compute_tiled_statistics,
        }
        self.function = functions.get(name) or load_triton_e_step(name)

    def compute_statistics(self, mixture, segments, selection=None, converged=None):
        gmm_count = len(mixture.weights)
        converged = mixture.weights[:, 0] < 0 if converged is None else converged
        selection = selection or FrameSelection.select_all(gmm_count)
        return self.function(mixture, FrameBatch(segments), selection, converged)

    def assert_matches_reference(self, actual, mixture, frame_sets, tolerance=None):
        expected, magnitudes = compute_reference_statistics(mixture, frame_sets)
        assert (actual.dtype, actual.shape) == (torch.float64, expected.shape)
        # A sum of few terms can be much smaller than the frames' typical distance from the centre.
        moments = magnitudes[:, :-1].unflatten(1, (mixture.weights.shape[1], -1))
        moments += 0.1 * moments[..., -1:]
        errors = (actual - expected).abs() / (magnitudes + 1e-6)
        assert errors.max() < (tolerance or self.tolerance)
        assert errors[:, -1].max() < (1e-3 if self.name == "triton_float16" else 5e-6)

    def check_single_gmm(self, mixture, frames, tolerance=None):
        actual = self.compute_statistics(mixture, [FrameSegment(0, 0, frames)])
        self.assert_matches_reference(actual, mixture, [frames], tolerance)
        return actual


def list_implementations():
    if IS_INTERPRETED:
        return [("triton", "cpu"), ("triton_float16", "cpu")]
    on_gpu = [pytest.param((name, "cuda"), marks=GPU_MARKS) for name in GPU_KERNELS]
    return [("cpu", "cpu"), ("torch", "cpu"), *on_gpu]


@pytest.fixture(params=list_implementations(), ids="-".join)
def implementation(request):
    return Implementation(*request.param)


def make_problem(frame_count, components, features, device, layout="contiguous", gmm_count=1):
    """Return overlapping components, and frames far from the origin."""
    generator = torch.Generator().manual_seed(frame_count + components + features)

    def sample_normal(*shape):
        return torch.randn(*shape, generator=generator).to(device)

    centre = 50 * sample_normal(features)
    frames = centre + sample_normal(frame_count, features)
    if layout == "transposed":
        frames = frames.T.contiguous().T
    elif layout == "strided":
        storage = frames.new_full((2 * frame_count + 1, 3 * features), math.nan)
        frames = storage[1::2, ::3].copy_(frames)
    means, log_variances = sample_normal(2, gmm_count, components, features) / math.sqrt(features)
    weights = sample_normal(gmm_count, components).softmax(1)
    return Mixture(weights, centre + means, (0.5 * log_variances).exp()), frames


class TestStatistics:
    @pytest.mark.parametrize(
        ("frame_count", "components", "features", "layout"),
        [
            (1, 1, 1, "contiguous"),
            (1, 64, 39, "transposed"),
            (37, 1, 128, "contiguous"),
            (70, 3, 1, "transposed"),
            (300, 3, 39, "contiguous"),
            (64, 64, 8, "strided"),
            (35, 100, 55, "strided"),
            (300, 130, 39, "transposed"),
            (19, 64, 128, "transposed"),
            (5, 1000, 1, "contiguous"),
            (3, 256, 39, "transposed"),
        ],
    )
    def test_statistics_match_reference(
        self, implementation, frame_count, components, features, layout
    ):
        problem = make_problem(frame_count, components, features, implementation.device, layout)
        implementation.check_single_gmm(*problem)

    @pytest.mark.parametrize("components", [5, 130])
    def test_statistics_count_each_selected_frame_once(self, implementation, components):
        mixture, frames = make_problem(900, components, 4, implementation.device, gmm_count=4)
        frame_sets = [frames[:40], frames[:0], frames + 1, frames[:700] - 1]
        segments = [
            FrameSegment(index, start, frame_sets[index][start:end])
            for index, start, end in [(3, 2, 700), (2, 7, 900), (0, 0, 40), (2, 0, 7), (3, 0, 2)]
        ]
        selection = FrameSelection(np.array([1, 2, 3, 16]), phase=0.7)
        actual = implementation.compute_statistics(mixture, segments, selection)
        selected = []
        for frames, stride in zip(frame_sets, selection.strides, strict=True):
            indices = selection.compute_frame_indices(np.arange(len(frames)), stride)
            selected.append(frames[torch.from_numpy(indices[indices < len(frames)])])
        implementation.assert_matches_reference(actual, mixture, selected)

    def test_statistics_separate_gmms_of_unequal_lengths(self, implementation):
        mixture, frames = make_problem(300, 5, 4, implementation.device, gmm_count=3)
        frame_sets = [frames[:9] + 1, frames, frames[:120] - 1]
        segments = FrameBatch.from_frame_sets(frame_sets).segments
        actual = implementation.compute_statistics(mixture, segments)
        implementation.assert_matches_reference(actual, mixture, frame_sets)

    def test_statistics_add_many_segments(self, implementation):
        mixture, frames = make_problem(33, 3, 4, implementation.device)
        segments = [FrameSegment(0, index, row) for index, row in enumerate(frames.split(1))]
        actual = implementation.compute_statistics(mixture, segments)
        implementation.assert_matches_reference(actual, mixture, [frames])

    def test_statistics_are_zero_if_no_frame_is_selected(self, implementation):
        mixture, frames = make_problem(3, 5, 4, implementation.device)
        selection = FrameSelection(np.array([8]), phase=0.75)
        segments = [FrameSegment(0, 0, frames)]
        assert not implementation.compute_statistics(mixture, segments, selection).any()

    @pytest.mark.parametrize("components", [5, 130])
    def test_statistics_ignore_other_gmms_convergence(self, implementation, components):
        mixture, frames = make_problem(50, components, 4, implementation.device, gmm_count=2)
        segments = [FrameSegment(index, 0, frames) for index in range(2)]
        converged = torch.tensor([True, False], device=implementation.device)
        actual = implementation.compute_statistics(mixture, segments, converged=converged)
        assert torch.equal(actual[1], implementation.compute_statistics(mixture, segments)[1])

    @pytest.mark.parametrize("components", [70, 200])
    def test_statistics_of_zero_weights_are_zero(self, implementation, components):
        mixture, frames = make_problem(20, components, 4, implementation.device)
        mixture.weights[:, :-4] = 0
        mixture.weights.div_(mixture.weights.sum())
        implementation.check_single_gmm(mixture, frames)

    @pytest.mark.parametrize("scale", [1e-4, 1e5])
    def test_statistics_support_any_feature_scale(self, implementation, scale):
        (weights, means, variances), frames = make_problem(99, 5, 4, implementation.device)
        scales = frames.new_tensor([scale, 1, 1 / scale, 1])
        mixture = Mixture(weights, means * scales, variances * scales**2)
        frames[:, 3] = frames[0, 3].item()  # a constant feature
        implementation.check_single_gmm(mixture, frames * scales)

    @pytest.mark.parametrize(("components", "distance"), [(4, 3e2), (130, 1e6)])
    def test_statistics_count_outliers_as_one_frame_each(
        self, implementation, components, distance, monkeypatch
    ):
        # The interpreter's BLAS rounds by an element's index in the block, unlike a tensor core.
        monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(float) @ b).astype(dtype))
        mixture, frames = make_problem(300, components // 2, 39, implementation.device)
        frames = frames.mean(0) + distance * (frames - frames.mean(0))
        # Duplicates tie for the peak, so the normaliser is 1 bit above a logit that cannot show it.
        weights, means, variances = (torch.cat([tensor, tensor], dim=1) for tensor in mixture)
        mixture = Mixture(weights / 2, means, variances)
        (actual,) = implementation.compute_statistics(mixture, [FrameSegment(0, 0, frames)])
        assert actual[-1] < -1e6 * len(frames)
        count = actual[:-1].view(components, -1)[:, -1].sum().item()
        assert count == pytest.approx(len(frames), rel=1e-4)

    @pytest.mark.parametrize("components", [3, 130])
    def test_statistics_propagate_nan(self, implementation, components):
        mixture, frames = make_problem(5, components, 4, implementation.device)
        frames[2, 1] = math.nan
        segments = [FrameSegment(0, 0, frames)]
        assert implementation.compute_statistics(mixture, segments).isnan().all()

    @pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)])
    def test_statistics_support_offsets_beyond_32_bits(self, implementation, strides, tmp_path):
        mixture, frames = make_problem(3, 3, 3, implementation.device)
        size = 2**31 + 3
        if frames.is_cuda:
            skip_without_gpu_memory(4 * size)
            storage = frames.new_empty(size)
        else:  # a sparse file, which takes neither memory nor disk
            storage = torch.from_file(str(tmp_path / "frames"), shared=True, size=size)
            (tmp_path / "frames").unlink()
        implementation.check_single_gmm(mixture, storage.as_strided((3, 3), strides).copy_(frames))


@pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
def test_triton_kernels_pass_in_interpreter():
    """Triton reads TRITON_INTERPRET on import, so the interpreter needs its own process."""
    command = [sys.executable, "-m", "pytest", "-q", "-pno:cacheprovider"]
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTEST_ADDOPTS": ""}
    result = subprocess.run(
        [*command, f"{__file__}::TestStatistics"], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


def skip_without_gpu_memory(byte_count):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < byte_count + 2**31:
        pytest.skip(f"needs {byte_count / 2**30 + 2:.0f} GiB of free GPU memory")


@pytest.mark.parametrize("kernel", GPU_KERNELS)
class TestLargeInputs:
    pytestmark = GPU_MARKS

    @pytest.mark.parametrize(("components", "features"), [(16, 13), (512, 39), (4096, 128)])
    def test_statistics_are_accurate_and_repeatable(self, kernel, components, features):
        implementation = Implementation(kernel, "cuda")
        problem = make_problem(50_001, components, features, "cuda")
        tolerance = 3e-3 if kernel == "triton_float16" else 5e-5
        first, second = (implementation.check_single_gmm(*problem, tolerance) for _ in range(2))
        assert torch.equal(first, second)

    def test_statistics_ignore_tf32_and_autocast(self, kernel):
        implementation = Implementation(kernel, "cuda")
        problem = make_problem(5000, 64, 39, "cuda")
        expected = implementation.check_single_gmm(*problem)
        torch.set_float32_matmul_precision("high")
        try:
            with torch.autocast("cuda"):
                actual = implementation.check_single_gmm(*problem)
            assert torch.get_float32_matmul_precision() == "high"
        finally:
            torch.set_float32_matmul_precision("highest")
        assert torch.equal(actual, expected)

    @pytest.mark.parametrize("components", [64, 130])
    def test_statistics_support_more_than_2_to_the_31_elements(self, kernel, components):
        implementation = Implementation(kernel, "cuda")
        mixture, frames = make_problem(10_007, components, 39, "cuda")
        copies = 2**31 // frames.numel() + 200
        skip_without_gpu_memory(14 * copies * frames.numel())
        segments = [FrameSegment(0, 0, frames.repeat(copies, 1))]
        actual = implementation.compute_statistics(mixture, segments)
        implementation.assert_matches_reference(actual / copies, mixture, [frames])

    def test_statistics_never_store_all_logits(self, kernel):
        frame_count, components = 2_000_000, 4096
        mixture, frames = make_problem(frame_count, components, 39, "cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        Implementation(kernel, "cuda").compute_statistics(mixture, [FrameSegment(0, 0, frames)])
        limit = 4 * frame_count * components / (10 if kernel == "torch" else 30)
        assert torch.cuda.max_memory_allocated() - before < limit
