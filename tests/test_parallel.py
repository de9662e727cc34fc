import threading

import numpy as np
import pytest
import torch

import anger
from anger.data.demo import create_demo_corpus
from anger.parallel import parallel_map, run_single_threaded
from tests.processes import run_in_fork, use_thread_count


@pytest.fixture(autouse=True)
def two_threads():
    with use_thread_count(2):
        yield


def test_parallel_map_keeps_order_and_supports_nesting():
    products = parallel_map(lambda a: parallel_map(lambda b: a * b, range(4)), range(9))
    np.testing.assert_array_equal(products, np.outer(range(9), range(4)))


def test_parallel_map_runs_single_threaded_workers():
    assert parallel_map(lambda _: torch.get_num_threads(), range(4)) == [1] * 4
    assert run_single_threaded(torch.get_num_threads, torch.device("cpu")) == 1
    assert torch.get_num_threads() == 2


def test_parallel_map_uses_calling_thread_for_other_devices():
    threads = parallel_map(lambda _: threading.get_ident(), range(4), torch.device("meta"))
    assert set(threads) == {threading.get_ident()}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_parallel_map_propagates_autograd_mode(mode):
    def get_mode(_):
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    with mode():
        assert parallel_map(get_mode, range(2)) == [get_mode(None)] * 2


def test_parallel_map_propagates_exceptions():
    with pytest.raises(ZeroDivisionError):
        parallel_map(lambda value: 1 / value, [1, 0, 2])


def test_parallel_map_compiles_to_one_graph():
    def sum_squares(rows):
        return sum(parallel_map(torch.square, rows.unbind(), rows.device))

    compiled = torch.compile(sum_squares, fullgraph=True, backend="eager")
    assert compiled(torch.full((3, 2), 2.0)).tolist() == [12, 12]


def test_forked_child_keeps_intra_op_and_pool_threads():
    def use_all_threads():
        total = torch.ones(2**20).exp().sum().item()
        return total, torch.get_num_threads(), parallel_map(abs, [-1, -2])

    expected = use_all_threads()
    assert run_in_fork(use_all_threads) == expected == use_all_threads()


@pytest.mark.parametrize("name", ["compact", "accurate"])
def test_shipped_model_detects_after_fork(name, request):
    if name == "accurate":
        request.getfixturevalue("real_data")  # a plain test run downloads no encoder
    detector, path = anger.load(name, "cpu"), create_demo_corpus()[0].path

    def compute_scores():
        return [turn.score for turn in detector.detect(path).turns]

    expected = compute_scores()
    assert expected
    assert run_in_fork(compute_scores) == pytest.approx(expected, abs=1e-4)
