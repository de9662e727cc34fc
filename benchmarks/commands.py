"""Time whole commands, including start-up, with an empty feature cache."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.timing import BenchmarkResult, is_installed, read_status_megabytes
from recipes.study import format_path_override, read_csv

ROOT = Path(__file__).parents[1]
_SWEEP = ["ar.r=4,8,12", "ar.s=1,2,4", "gmm.components=16,64"]
_GPU_CORPUS = {"speakers": 12, "utterances": 50}
_GPU_VARIANTS = {
    "anger": ["trainer=gpu", "kernel=auto"],
    "kernel=torch": ["trainer=gpu", "kernel=torch"],
    "trainer=cpu": ["trainer=cpu"],
}


@dataclass(frozen=True)
class Command:
    """Arguments of a Python interpreter. `baseline` is that of another release, if given."""

    arguments: Sequence[object]
    baseline: Path | None = None
    initial_cache: Path | None = None  # copied into the otherwise empty ANGER_CACHE


@dataclass(frozen=True)
class Measurement:
    """One finished command. `peak_mb` excludes mapped files, and is 0 except on Linux."""

    seconds: float
    peak_mb: float
    output: str
    mean_eer: float | None  # if the command wrote an evaluation to `output_dir=out`


def measure_command(command: Command) -> Measurement:
    """Run `command` in a new temporary working directory, so that no result or cache is reused."""
    argv = [str(x) for x in (command.baseline or sys.executable, *command.arguments)]
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        directory, environment = Path(name), dict(os.environ)
        environment["ANGER_CACHE"] = str(directory / "cache")
        search_path = environment.pop("PYTHONPATH", None)
        if not command.baseline:
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), search_path]))
        if command.initial_cache:
            shutil.copytree(command.initial_cache, directory / "cache")
        start, peak_mb = time.perf_counter(), 0.0
        process = subprocess.Popen(argv, cwd=directory, env=environment, stdout=log, stderr=log)
        status = Path(f"/proc/{process.pid}/status")
        while process.poll() is None:
            if status.exists():
                peak_mb = max(peak_mb, read_status_megabytes("RssAnon", status))
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        log.seek(0)
        if process.returncode:
            raise RuntimeError(f"{argv} exited with status {process.returncode}:\n{log.read()}")
        return Measurement(seconds, peak_mb, log.read(), _read_mean_eer(directory / "out"))


def measure_interleaved(commands: Mapping[str, Command], rounds: int = 1) -> dict[str, Measurement]:
    """Run `commands` alternately `rounds` times, and return the fastest run of each."""
    runs = [{name: measure_command(x) for name, x in commands.items()} for _ in range(rounds)]
    return {name: min((run[name] for run in runs), key=lambda m: m.seconds) for name in commands}


def measure_releases(
    arguments: Sequence[object], baseline: Path | None, rounds: int = 3
) -> dict[str, Measurement]:
    """Measure `python -m anger ARGUMENTS` once, or `rounds` times alternately with `baseline`."""
    commands = {"anger": Command(["-m", "anger", *arguments])}
    if baseline:
        commands["baseline"] = Command(["-m", "anger", *arguments], baseline)
    return measure_interleaved(commands, rounds if baseline else 1)


def build_result(task: str, runs: Mapping[str, Measurement], note: str = "") -> BenchmarkResult:
    """Convert `runs` to a table row whose note lists their EERs."""
    eers = [f"{name} EER {x.mean_eer:.1%}" for name, x in runs.items() if x.mean_eer is not None]
    return BenchmarkResult(
        task,
        {name: run.seconds for name, run in runs.items()},
        {name: run.peak_mb for name, run in runs.items()},
        "; ".join(filter(None, [*eers, note])),
    )


def benchmark_commands(emodb: Path | None, baseline: Path | None) -> Iterator[BenchmarkResult]:
    """Time start-up, and evaluation on the synthetic corpus and on `emodb`."""
    yield build_result("import torch", {"anger": measure_command(Command(["-c", "import torch"]))})
    yield build_result("anger evaluate --help", measure_releases(["evaluate", "--help"], baseline))
    evaluate = ["evaluate", "output_dir=out"]
    yield build_result("anger evaluate, synthetic corpus", measure_releases(evaluate, baseline))
    if emodb:
        data = ["data=emodb", format_path_override("data.root", emodb)]
        runs = measure_releases([*evaluate, *data], baseline)
        yield _compare_with_plain("anger evaluate, EmoDB", runs, [emodb])


def benchmark_sweep(emodb: Path, baseline: Path | None) -> Iterator[BenchmarkResult]:
    """Time an 18-job sweep on `emodb`."""
    data = ["data=emodb", format_path_override("data.root", emodb)]
    runs = measure_releases(["evaluate", "-m", "output_dir=out", *data, *_SWEEP], baseline, 2)
    # The plain script's time barely depends on r and s, so one pair stands for all nine.
    arguments = [emodb, "--r", 8, "--s", 2, "--components", 16, 64]
    yield _compare_with_plain("18-job sweep, EmoDB", runs, arguments, repeats=9)


def benchmark_gpu_commands() -> Iterator[BenchmarkResult]:
    """Time an evaluation and a sweep on a synthetic corpus, with both GPU kernels and the CPU."""
    data = [f"data.{key}={value}" for key, value in _GPU_CORPUS.items()]
    common = ["-m", "anger", "evaluate", "output_dir=out", "folds=3", *data]
    size = f"{_GPU_CORPUS['speakers'] * _GPU_CORPUS['utterances']} synthetic utterances"
    tasks = {
        f"anger evaluate, 512 components, {size}": ["gmm.components=512"],
        f"4-job sweep, {size}": ["-m", "ar.r=4,8", "gmm.components=64,256"],
    }
    with tempfile.TemporaryDirectory() as cache:
        # Synthesise the audio once, outside the measurements.
        code = f"import anger.data.demo as demo; demo.create_demo_corpus(**{_GPU_CORPUS})"
        environment = os.environ | {"ANGER_CACHE": cache}
        subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)
        for task, overrides in tasks.items():
            commands = {
                name: Command([*common, *overrides, *variant], initial_cache=Path(cache))
                for name, variant in _GPU_VARIANTS.items()
            }
            yield build_result(task, measure_interleaved(commands))


def _read_mean_eer(directory: Path) -> float | None:
    if (directory / "results.csv").exists():
        return float(np.mean([float(row["eer"]) for row in read_csv(directory / "results.csv")]))
    if (directory / "metrics.json").exists():
        return json.loads((directory / "metrics.json").read_bytes())["mean_eer"]
    return None


def _compare_with_plain(
    task: str, runs: dict[str, Measurement], arguments: Sequence[object], repeats: int = 1
) -> BenchmarkResult:
    """Add `benchmarks.plain ARGUMENTS` to `runs`, counting its jobs' time `repeats` times."""
    if not is_installed("librosa"):
        return build_result(task, runs, "no plain script: librosa is not installed")
    fill_jit_cache = "import librosa, numpy; librosa.lpc(numpy.ones((2, 9), 'f'), order=2)"
    measure_command(Command(["-c", fill_jit_cache]))
    plain = measure_command(Command(["-m", "benchmarks.plain", *arguments]))
    jobs = [json.loads(line) for line in plain.output.splitlines() if line.startswith("{")]
    seconds = plain.seconds + (repeats - 1) * sum(job["seconds"] for job in jobs)
    plain_eer, eer = float(np.mean([job["eer"] for job in jobs])), runs["anger"].mean_eer
    assert eer is not None and abs(eer - plain_eer) < 0.03, f"EERs differ: {eer}, {plain_eer}"
    return build_result(task, runs | {"plain": Measurement(seconds, plain.peak_mb, "", plain_eer)})
