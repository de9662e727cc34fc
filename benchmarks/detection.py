"""Start-up time, throughput and memory of detection, on synthetic calls and single utterances."""

import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import soundfile
import torch
from threadpoolctl import threadpool_limits

from anger.data.demo import create_demo_corpus
from anger.inference.call_detector import CallDetector, load
from anger.models.serialization import SHIPPED_MODELS
from anger.simulation.band import TELEPHONE_SAMPLE_RATE
from benchmarks.commands import Command, build_result, measure_interleaved, measure_releases
from benchmarks.timing import BenchmarkResult, is_installed, run_benchmark
from examples.demo_calls import CALLS, create_demo_call

PACKET_SAMPLES = TELEPHONE_SAMPLE_RATE // 50
STREAM_COUNT = 10
LONG_RECORDING_HOURS = 5


def benchmark_detection(emodb: Path | None, baseline: Path | None) -> Iterator[BenchmarkResult]:
    """Measure both shipped models, on files of `emodb` or else of the synthetic corpus."""
    caller = create_demo_call(CALLS["billing.wav"])[0][0]
    files = (
        sorted(emodb.rglob("*.wav"))[::20] if emodb else [u.path for u in create_demo_corpus()[::6]]
    )
    for model in SHIPPED_MODELS:
        yield _measure_start_up(model, files[0])
        yield from _measure_single_core(model, caller, files)
    if emodb:
        runs = measure_releases(_build_arguments("accurate", emodb), baseline)
        yield build_result("anger detect, all EmoDB files, accurate", runs)
    with tempfile.TemporaryDirectory() as directory:
        yield from _measure_long_recordings("compact", caller, Path(directory, "long.wav"))


def _build_arguments(model: str, audio: Path) -> list[object]:
    return ["detect", audio, "--model", model, "--device", "cpu", "--format", "jsonl"]


def _measure_start_up(model: str, file: Path) -> BenchmarkResult:
    commands = {
        "anger": Command(["-m", "anger", *_build_arguments(model, file)]),
        "torch": Command(["-c", "import torch"]),
    }
    runs = measure_interleaved(commands, rounds=3)
    note = f"{runs['anger'].seconds - runs.pop('torch').seconds:.2f} s more than importing torch"
    return build_result(f"anger detect, one short file, {model}", runs, note)


def _measure_single_core(
    model: str, caller: np.ndarray, files: list[Path]
) -> list[BenchmarkResult]:
    detector, thread_count = load(model, "cpu"), torch.get_num_threads()
    implementations = {"anger": [lambda: [detector.detect(file) for file in files]]}
    peer_note = "opensmile is not installed"
    if is_installed("opensmile"):
        from opensmile import FeatureLevel, FeatureSet, Smile

        smile = Smile(FeatureSet.ComParE_2016, FeatureLevel.Functionals)
        implementations["openSMILE ComParE"] = [lambda: [smile.process_file(str(f)) for f in files]]
        peer_note = "openSMILE only extracts features"
    feed_streams = partial(_feed_streams, detector, (caller * 32767).astype(np.int16))
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1):
            task = f"{len(files)} files to scores, one core, {model}"
            recorded = run_benchmark(task, implementations, rounds=2)
            task = f"{STREAM_COUNT} live calls, one core, {model}"
            live = run_benchmark(task, {"anger": [feed_streams]}, rounds=0)
    finally:
        torch.set_num_threads(thread_count)
    audio_seconds = sum(soundfile.info(file).duration for file in files)
    recorded.note = f"{audio_seconds / recorded.seconds['anger']:.0f}× real time; {peer_note}"
    call_seconds = len(caller) / TELEPHONE_SAMPLE_RATE
    speech_fraction = detector.detect(caller, TELEPHONE_SAMPLE_RATE).speech_seconds / call_seconds
    capacity = STREAM_COUNT * call_seconds / live.seconds["anger"]
    live.note = f"{capacity:.0f} concurrent calls in 20 ms packets, {speech_fraction:.0%} speech"
    return [recorded, live]


def _feed_streams(detector: CallDetector, samples: np.ndarray) -> None:
    streams = [detector.stream(TELEPHONE_SAMPLE_RATE) for _ in range(STREAM_COUNT)]
    for start in range(0, len(samples), PACKET_SAMPLES):
        for stream in streams:
            stream.feed(samples[start : start + PACKET_SAMPLES])
    for stream in streams:
        stream.close()


def _measure_long_recordings(
    model: str, caller: np.ndarray, file: Path
) -> Iterator[BenchmarkResult]:
    previous = None
    for hours in (LONG_RECORDING_HOURS / 10, LONG_RECORDING_HOURS):
        with soundfile.SoundFile(file, "w", TELEPHONE_SAMPLE_RATE, 1, "ULAW") as sound:
            for _ in range(round(hours * 3600 * TELEPHONE_SAMPLE_RATE / len(caller))):
                sound.write(caller)
        run = measure_releases(_build_arguments(model, file), None)["anger"]
        note = f"{len(json.loads(run.output)['turns']):,} turns"
        if previous:
            note += f"; {run.seconds / previous.seconds:.1f}× the time"
            note += f", {run.peak_mb / previous.peak_mb:.2f}× the memory"
        previous = run
        yield build_result(f"anger detect, {hours:g} h, {model}", {"anger": run}, note)
