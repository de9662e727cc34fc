"""Measure the time and peak memory of several implementations of one task."""

import ctypes
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

_STATUS = Path("/proc/self/status")


@dataclass
class BenchmarkResult:
    """One table row. `seconds` and `peak_mb` are keyed by implementation; ours is `anger`."""

    task: str
    seconds: dict[str, float]
    peak_mb: dict[str, float]
    note: str = ""


def run_benchmark(
    task: str, implementations: Mapping[str, list[Callable[[], object]]], rounds: int = 5
) -> BenchmarkResult:
    """Time the fastest variant of each implementation, and keep the minimum over all rounds.

    Args:
        task: Description of the work.
        implementations: Variants, such as batch sizes, keyed by implementation name.
        rounds: Number of interleaved rounds, so that machine load affects all implementations.
    """
    fastest, seconds = {}, {}
    for name, variants in implementations.items():
        variants[0]()  # compilation and other first-call costs
        times = [_measure_seconds(variant) for variant in variants]
        seconds[name] = min(times)
        fastest[name] = variants[times.index(min(times))]
    for _ in range(rounds):
        for name, variant in fastest.items():
            time.sleep(0.05)  # the previous implementation's threads stop busy-waiting
            repeats = max(1, min(20, int(0.3 / seconds[name])))
            seconds[name] = min(seconds[name], *(_measure_seconds(variant) for _ in range(repeats)))
    return BenchmarkResult(
        task, seconds, {name: _measure_peak_mb(variant) for name, variant in fastest.items()}
    )


def is_installed(module: str) -> bool:
    """Return whether the optional peer `module` can be imported."""
    return find_spec(module) is not None


def _measure_seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def _measure_peak_mb(function: Callable[[], object]) -> float:
    """Return the peak increase of GPU memory if CUDA is in use, else of resident memory (Linux)."""
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    if not _STATUS.exists():
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read_status_megabytes("VmRSS")
    function()
    return max(0, read_status_megabytes("VmHWM") - before)


def read_status_megabytes(field: str, status: Path = _STATUS) -> float:
    """Return the memory `field` of a `/proc/PID/status` file in MB, or 0 if it is absent."""
    match = re.search(rf"{field}:\s+(\d+)", status.read_text())
    return int(match[1]) / 1024 if match else 0
