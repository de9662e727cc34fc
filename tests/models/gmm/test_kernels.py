"""Selection of the E-step, and compilation of the Triton kernels for GPUs that are absent."""

from types import SimpleNamespace

import pytest
import torch

from anger.errors import AngerError
from anger.models.gmm import kernels
from anger.models.gmm.e_step import compute_tiled_statistics
from anger.models.gmm.frames import FrameBatch, FrameSelection
from anger.models.gmm.mixture import Mixture
from tests.models.gmm.helpers import GPU_MARKS, make_clusters

SHARED_MEMORY_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


@pytest.mark.parametrize(
    ("error", "seconds", "is_selected"),
    [(1e-5, 1, True), (1e-5, 3, False), (1e-2, 1, False), (torch.nan, 1, False), (None, 1, False)],
    ids=["faster", "slower", "inaccurate", "nan", "failing"],
)
def test_measure_e_steps_returns_faster_correct_one(error, seconds, is_selected, monkeypatch):
    def run_candidate(*arguments):
        if error is None:
            raise RuntimeError("no C compiler")
        return compute_tiled_statistics(*arguments) * (1 + error)

    durations = iter([2, seconds])
    monkeypatch.setattr(kernels, "load_triton_e_step", lambda kernel: run_candidate)
    monkeypatch.setattr(kernels, "_time_e_step", lambda run: (run(), next(durations)))
    selected = kernels.measure_e_steps(make_clusters(0, 500)[0], 8)
    assert selected is (run_candidate if is_selected else compute_tiled_statistics)


@pytest.mark.parametrize(("features", "message"), [(129, "128 features"), (3, "CUDA")])
def test_select_e_step_handles_unsupported_frames(features, message):
    frames = FrameBatch.from_frame_sets([torch.empty(5, features, device="meta")])
    assert kernels.select_e_step("auto", frames, 4) is compute_tiled_statistics
    with pytest.raises(AngerError, match=message):
        kernels.select_e_step("triton", frames, 4)


@pytest.mark.parametrize(
    ("capability", "components", "features"),
    [(80, 64, 39), (86, 128, 63), (86, 512, 39), (86, 4096, 128), (90, 64, 39), (90, 512, 39)],
)
def test_triton_kernels_compile_and_fit_shared_memory(
    monkeypatch, capability, components, features
):
    triton = pytest.importorskip("triton")
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", capability, 32),
    )
    run, limit, assembly = triton.JITFunction.run, SHARED_MEMORY_BYTES[capability], {}

    def compile_kernel(function, *args, **kwargs):
        """Raise what a launch on the device would."""
        kernel = run(function, *args, **kwargs | {"warmup": True})
        if kernel.metadata.shared > limit:
            raise triton.OutOfResources(kernel.metadata.shared, limit, "shared memory")
        assembly[kernel.name] = kernel.asm["ptx"]

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_kernel)
    mixture = Mixture(torch.ones(1, components), *torch.ones(2, 1, components, features))
    frames, converged = (
        FrameBatch.from_frame_sets([torch.ones(300, features)]),
        torch.tensor([False]),
    )
    kernels.load_triton_e_step("triton")(mixture, frames, FrameSelection.select_all(1), converged)
    products = assembly["_sum_moments_single_pass" if components <= 128 else "_sum_moments"]
    assert f".target sm_{capability}" in products
    assert ("wgmma.mma_async" if capability == 90 else "mma.sync") in products
    assert not any("atom." in code for code in assembly.values())


class TestOnGPU:
    pytestmark = GPU_MARKS

    @pytest.mark.parametrize(("frame_count", "components"), [(1, 4), (50, 512), (300_000, 64)])
    def test_auto_accepts_triton_and_measures_once(self, frame_count, components, caplog):
        frames = FrameBatch.from_frame_sets([make_clusters(0, frame_count, 39)[0].cuda() + 100])
        selected = kernels.select_e_step("auto", frames, components)
        assert not caplog.records
        assert kernels.select_e_step("auto", frames, components) is selected
