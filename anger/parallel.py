"""CPU parallelism: a pool of single-threaded torch workers that is safe across `os.fork`."""

import ctypes
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

_OMP_PAUSE_SOFT = 1  # from omp.h


def parallel_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], device: torch.device | None = None
) -> list[Result]:
    """Apply `function` to each item on `torch.get_num_threads()` worker threads.

    Each worker runs torch with one thread, which is faster than intra-op parallelism for
    cache-sized items. Nested calls, and calls that torch is tracing, run as plain loops.

    Args:
        function: Called with the caller's grad mode and inference mode.
        items: The arguments of `function`.
        device: The device that `function` computes on. Unless it is a CPU, the items are
            processed on the calling thread.

    Returns:
        The results, in the order of `items`.
    """
    if len(items) < 2:
        return [function(item) for item in items]
    return _map_in_pool(function, items, device)


def run_single_threaded[Result](function: Callable[[], Result], device: torch.device) -> Result:
    """Call `function` with intra-op parallelism disabled, and return its result.

    Use it for small operations next to a `parallel_map`: after one parallel operation, OpenMP's
    threads busy-wait for 10 ms on the cores that the workers need.
    """
    return _map_in_pool(lambda _: function(), [None], device)[0]


def _map_in_pool[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], device: torch.device | None
) -> list[Result]:
    if (
        torch.compiler.is_compiling()
        or (device is not None and device.type != "cpu")
        or (thread_count := torch.get_num_threads()) == 1
    ):
        return [function(item) for item in items]
    inference_mode, grad_enabled = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def call_in_caller_mode(item: Item) -> Result:
        with torch.inference_mode(inference_mode), torch.set_grad_enabled(grad_enabled):
            return function(item)

    return list(_get_pool(thread_count).map(call_in_caller_mode, items))


@cache
def _get_pool(thread_count: int) -> ThreadPoolExecutor:
    all_started = threading.Barrier(thread_count)

    def initialise_worker(_: int) -> None:
        torch.get_num_threads()  # triggers torch's lazy initialisation, which resets the count
        torch.set_num_threads(1)
        all_started.wait()

    pool = ThreadPoolExecutor(thread_count, thread_name_prefix="anger")
    list(pool.map(initialise_worker, range(thread_count)))
    torch.set_num_threads(thread_count)  # the workers changed the default for new threads
    return pool


def _stop_openmp_threads() -> None:
    """Stop the calling thread's OpenMP threads. The next parallel operation restarts them.

    Threads do not survive a fork, but GNU OpenMP would wait for them in the child indefinitely.
    """
    if pause_resources := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause_resources(_OMP_PAUSE_SOFT)


if os.name == "posix":
    os.register_at_fork(before=_stop_openmp_threads, after_in_child=_get_pool.cache_clear)
