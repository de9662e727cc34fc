from collections import Counter
from itertools import chain

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import anger
from anger.models.gmm import batch as batch_module
from anger.models.gmm.batch import FrameBatch, FrameSegment, GMMBatch
from anger.models.gmm.e_step_cpu import partition_gmms
from anger.models.gmm.kernels import load_triton_e_step
from anger.models.gmm.model import fit_gmms
from anger.models.gmm.schedule import AdaptationSchedule, EMSchedule
from tests.models.gmm.helpers import GPU_MARKS, make_clusters
from tests.processes import use_thread_count

SCHEDULES = [EMSchedule(8), EMSchedule(8, True, 1e-3), EMSchedule(8, False, 2e-2)]
FRAME_SETS = [make_clusters(seed, count)[0] for seed, count in enumerate([9000, 100, 1500])]


def create_batch(frame_sets, schedule, components=6, kernel="auto"):
    gmms = [anger.DiagonalGMM(components, x.shape[1]).to(x.device) for x in frame_sets]
    batch = GMMBatch(gmms, [len(frames) for frames in frame_sets], schedule, kernel)
    batch.initialise([x[batch.get_sample_indices(i, 0)] for i, x in enumerate(frame_sets)])
    return batch


def run_iterations(batch, frame_batches, iterations):
    for iteration in iterations:
        total = batch.create_accumulator()
        for frames in frame_batches:
            total += batch.compute_statistics(frames, iteration)
        batch.update(total, iteration)
    return batch.state_dict()


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_update_is_independent_of_segmentation(schedule, seed):
    rng, segments = np.random.default_rng(seed), []
    for index, frames in enumerate(FRAME_SETS):
        starts = [0, *np.sort(rng.integers(len(frames), size=5)).tolist()]
        parts = frames.tensor_split(starts[1:])
        segments += [FrameSegment(index, *pair) for pair in zip(starts, parts, strict=True)]
    groups = np.array_split(rng.permutation(len(segments)), 4)
    frame_batches = [FrameBatch([segments[i] for i in group]) for group in [*groups, []]]
    actual, expected = (
        run_iterations(create_batch(FRAME_SETS, schedule), batches, range(8))
        for batches in (frame_batches, [FrameBatch.from_frame_sets(FRAME_SETS)])
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("frame_counts", [[30_000, 3000], [3000], [7000]])
def test_fit_gmms_is_independent_of_thread_count(frame_counts):
    frame_sets, results = [make_clusters(0, count, 39)[0] for count in frame_counts], []
    for thread_count in (1, 3):
        with use_thread_count(thread_count):
            results.append([gmm.state_dict() for gmm in fit_gmms(frame_sets, 16, 3)])
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize("seed", range(3))
def test_partitioned_fit_equals_single_batch(seed):
    frame_counts = np.random.default_rng(seed).integers(50, 4097, 45).tolist()
    frame_sets = [make_clusters(index, count, 13)[0] for index, count in enumerate(frame_counts)]
    results = []
    for thread_count in (1, 2, 3):
        with use_thread_count(thread_count):
            partitions = partition_gmms(frame_counts)
            gmms = fit_gmms(frame_sets, 6, 8, tolerance=0.02)
        assert len(partitions) == thread_count and sorted(chain(*partitions)) == list(range(45))
        results.append([(gmm.state_dict(), gmm.n_iter_) for gmm in gmms])
    torch.testing.assert_close(results[1:], 2 * results[:1], atol=0, rtol=0)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
def test_load_state_dict_resumes_exactly(schedule):
    frames, batch = [FrameBatch.from_frame_sets(FRAME_SETS)], create_batch(FRAME_SETS, schedule)
    state = run_iterations(batch, frames, range(5))
    assert {len(tensor) for tensor in state.values()} == {len(FRAME_SETS)}
    resumed = GMMBatch(batch.gmms, batch.frame_counts, schedule)
    resumed.load_state_dict(state)
    actual, expected = (run_iterations(each, frames, range(5, 8)) for each in (resumed, batch))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


def test_update_matches_em_step_for_plain_schedule():
    batch = create_batch(FRAME_SETS, EMSchedule(1))
    batch.write_back()
    state = run_iterations(batch, [FrameBatch.from_frame_sets(FRAME_SETS)], range(1))
    for index, (gmm, frames) in enumerate(zip(batch.gmms, FRAME_SETS, strict=True)):
        torch.testing.assert_close(gmm.em_step(frames), state["log_likelihoods"][index])
        torch.testing.assert_close(gmm.means, state["means"][index])


def test_converged_gmm_is_frozen_and_skipped():
    frames, batch = (
        FrameBatch.from_frame_sets(FRAME_SETS),
        create_batch(FRAME_SETS, EMSchedule(99, False, 0.01)),
    )
    state = run_iterations(batch, [frames], range(30))
    assert state["converged"].all()
    assert not batch.compute_statistics(frames, 30).any()
    torch.testing.assert_close(
        run_iterations(batch, [frames], range(30, 33)), state, atol=0, rtol=0
    )


def test_fit_is_continuous_in_tolerance():
    frames = FRAME_SETS[2]
    gmm = anger.DiagonalGMM(6, 7).fit(frames, 0)
    likelihoods = [float(gmm.em_step(frames)) for _ in range(4)]
    change = likelihoods[3] - likelihoods[2]
    for threshold in (change, 2 * change):
        below, above = (
            anger.DiagonalGMM(6, 7).fit(frames, 50, threshold * factor).means
            for factor in (0.9999, 1.0001)
        )
        torch.testing.assert_close(below, above, atol=1e-3, rtol=0)


def test_select_frames_keeps_enough_frames_and_ends_on_all():
    frame_counts, schedule = np.array([10, 10_000, 40_000, 10**7]), EMSchedule(20, True)
    selections = [schedule.select_frames(index, frame_counts, 64) for index in range(20)]
    strides = np.array([selection.strides for selection in selections])
    assert strides[0].tolist() == [1, 2, 9, 16]
    assert strides[-4:, -1].tolist() == [16, 8, 4, 1]
    assert (strides[-1] == 1).all()
    intervals = np.arange(100)
    indices = np.array([each.compute_frame_indices(intervals, 16) for each in selections])
    assert (indices // 16 == intervals).all() and (np.diff(indices, axis=0) != 0).all()


@pytest.mark.parametrize("period", [2, 3, 4, 16])
def test_subsampled_fit_supports_periodic_frame_order(period):
    frames = make_clusters(0, 16 * 64 * period, 7, period)[0]
    actual, expected = (
        anger.DiagonalGMM(period, 7).fit(frames, subsample=subsample)(frames).mean()
        for subsample in (True, False)
    )
    assert actual > expected - 0.2  # local optima differ by less, and a lost cluster by more


def test_subsampled_fit_reaches_likelihood_of_plain_em():
    frames = make_clusters(0, 44_000, 13, 40, spread=1)[0]
    training, held_out = frames[torch.randperm(44_000, generator=torch.manual_seed(0))].split(
        40_000
    )
    actual, expected = (
        anger.DiagonalGMM(16, 13).fit(training, subsample=subsample)(held_out).mean()
        for subsample in (True, False)
    )
    assert actual > expected - 0.05


def test_adapt_means_follows_map_formula():
    frames = make_clusters(0, 48, 2, 1)[0] + 5
    batch = GMMBatch([anger.DiagonalGMM(1, 2)], [48], EMSchedule(1, subsample=True))
    batch.mixture.means.fill_(1)
    batch.adapt_means(
        batch.compute_statistics(FrameBatch.from_frame_sets([frames]), 0), relevance=16
    )
    assert not batch.gmms[0].means.any()
    batch.write_back()
    torch.testing.assert_close(batch.gmms[0].means[0], 0.75 * frames.mean(0) + 0.25)


@pytest.mark.parametrize(("subsample", "expected_stride"), [(True, 8), (False, 1)])
def test_adaptation_of_large_class_keeps_weight_of_all_frames(subsample, expected_stride):
    frames = torch.randn(8 * 2048, 2, generator=torch.Generator().manual_seed(0)) + 5
    batch = GMMBatch([anger.DiagonalGMM(1, 2)], [len(frames)], AdaptationSchedule(1, subsample))
    statistics = batch.compute_statistics(FrameBatch.from_frame_sets([frames]), 0)
    assert statistics[0, -2] == pytest.approx(len(frames) / expected_stride)
    batch.adapt_means(statistics, relevance=len(frames))
    torch.testing.assert_close(batch.mixture.means[0, 0], frames.mean(0) / 2, atol=0.03, rtol=0)


def test_batch_rejects_inconsistent_arguments():
    gmm, frames, schedule = anger.DiagonalGMM(2, 3), torch.zeros(5, 3), EMSchedule(1)
    with pytest.raises(anger.AngerError, match="one shape"):
        GMMBatch([gmm, anger.DiagonalGMM(3, 3)], [5, 5], schedule)
    with pytest.raises(anger.AngerError, match="one feature count"):
        FrameBatch.from_frame_sets([frames, frames.T])
    for segment, message in [
        (FrameSegment(1, 0, frames), "gmm_index"),
        (FrameSegment(-1, 0, frames), "gmm_index"),
        (FrameSegment(0, 0, frames.T), r"not \(\(5,\)"),
        (FrameSegment(0, 0, frames.double()), "float64"),
        (FrameSegment(0, 0, frames.to("meta")), "meta"),
    ]:
        with pytest.raises(anger.AngerError, match=message):
            GMMBatch([gmm], [5], schedule).compute_statistics(FrameBatch([segment]), 0)


class OperationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[str(function)] += not function.is_view
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("components", [16, 256])
@pytest.mark.parametrize("kernel", ["torch", "triton"])
def test_operation_count_is_independent_of_gmm_count(kernel, components, monkeypatch):
    """Meta tensors have no values, so this also fails if the host would wait for a GPU."""
    counters = []
    if kernel == "triton":
        triton = pytest.importorskip("triton")
        e_step = load_triton_e_step(kernel)
        monkeypatch.setattr(batch_module, "select_e_step", lambda *_: e_step)
        monkeypatch.setattr(
            triton.JITFunction, "run", lambda *_, **__: counters[-1].counts.update(["launch"])
        )
    for gmm_count in (2, 60):
        frame_sets = [torch.empty(2000 + 50 * i, 39, device="meta") for i in range(gmm_count)]
        gmms = [anger.DiagonalGMM(components, 39).to("meta") for _ in frame_sets]
        batch = GMMBatch(gmms, list(map(len, frame_sets)), EMSchedule(3, True, 1e-3), kernel)
        counters.append(OperationCounter())
        with counters[-1]:
            batch.initialise(frame_sets)
            run_iterations(batch, [FrameBatch.from_frame_sets(frame_sets)], range(3))
    assert counters[0].counts["launch" if kernel == "triton" else "aten.bmm.default"] > 0
    assert +counters[0].counts == +counters[1].counts


@pytest.mark.parametrize("kernel", ["auto", "torch", "triton", "triton_float16"])
class TestOnGPU:
    pytestmark = GPU_MARKS

    @pytest.mark.parametrize("schedule", SCHEDULES, ids=str)
    def test_iterations_match_cpu_without_synchronising(self, kernel, schedule):
        frame_sets = [frames.cuda() for frames in FRAME_SETS]
        on_cpu = create_batch(FRAME_SETS, schedule)
        on_gpu = create_batch(frame_sets, schedule, kernel=kernel)
        on_gpu.load_state_dict(on_cpu.state_dict())
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = run_iterations(on_gpu, [FrameBatch.from_frame_sets(frame_sets)], range(8))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        expected = run_iterations(on_cpu, [FrameBatch.from_frame_sets(FRAME_SETS)], range(8))
        tolerance = 0.2 if kernel == "triton_float16" else 0.01
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0, check_device=False)

    @pytest.mark.parametrize("components", [20, 200])
    def test_fit_gmms_is_repeatable_and_matches_cpu_likelihood(self, kernel, components):
        frame_sets = [make_clusters(seed, 20_000, 39, 50, 1)[0] + 1000 for seed in range(2)]
        on_gpu = [frames.cuda() for frames in frame_sets]
        first, second = (fit_gmms(on_gpu, components, 5, kernel=kernel) for _ in range(2))
        expected = fit_gmms(frame_sets, components, 5)
        for index, frames in enumerate(frame_sets):
            assert torch.equal(first[index].means, second[index].means)
            likelihood = float(expected[index](frames).mean())
            assert float(first[index](frames).mean()) == pytest.approx(likelihood, abs=0.1)

    def test_fit_stays_finite_on_degenerate_frames(self, kernel):
        noise = make_clusters(0, 500, 3)[0]
        frame_sets = [0 * noise, 0 * noise - 1234.567, noise[:1], noise[:3].repeat(400, 1)]
        frame_sets += [torch.cat([noise, 1e6 + noise[:1]]), noise * torch.tensor([1e-8, 0, 1e5])]
        gmms = fit_gmms([frames.cuda() for frames in frame_sets], 32, 8, kernel=kernel)
        for gmm, frames in zip(gmms, frame_sets, strict=True):
            assert gmm(frames).isfinite().all()
