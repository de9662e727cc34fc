"""Time `anger detect --output` on new files, and again on the same files."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile

from anger.data.audio import read_utterance
from anger.data.demo import create_demo_corpus
from anger.simulation.band import TELEPHONE_SAMPLE_RATE, apply_telephone_band
from anger.simulation.calls import assemble_call


def write_calls(directory: Path, count: int, turn_count: int) -> float:
    """Write `count` distinct synthetic calls, and return their total duration in seconds."""
    rng, sample_count = np.random.default_rng(0), 0
    clips = [apply_telephone_band(*read_utterance(u)) for u in create_demo_corpus()]
    for index in range(count):
        turns = [(1, clips[i]) for i in rng.integers(len(clips), size=turn_count)]
        (samples,), _ = assemble_call(turns, rng)
        soundfile.write(directory / f"{index:04}.wav", samples, TELEPHONE_SAMPLE_RATE, "ULAW")
        sample_count += len(samples)
    return sample_count / TELEPHONE_SAMPLE_RATE


def measure_seconds(directory: Path, *arguments: str) -> float:
    """Return the wall-clock time of an `anger` command, start-up included."""
    start, command = time.perf_counter(), [sys.executable, "-m", "anger", *arguments]
    subprocess.run(command, cwd=directory, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.nightly", description=__doc__)
    parser.add_argument("--model", default="compact", help="compact (default) or accurate")
    parser.add_argument("--files", type=int, default=1000)
    parser.add_argument("--turns", type=int, default=1, help="per file")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        (directory := Path(name)).joinpath("calls").mkdir()
        seconds = write_calls(directory / "calls", arguments.files, arguments.turns)
        detect = ["detect", "calls", "--model", arguments.model, "--output", "results.jsonl"]
        first, second = (measure_seconds(directory, *detect) for _ in range(2))
        report = measure_seconds(directory, "report", "results.jsonl", "--output", "calls.html")
        page_megabytes = (directory / "calls.html").stat().st_size / 1e6
    print(f"{arguments.files:,} files, {seconds / 60:,.0f} min of audio, {arguments.model}")
    print(f"first run {first:.1f} s, second run {second:.2f} s: 1/{first / second:.0f}")
    print(f"anger report {report:.1f} s, {page_megabytes:.1f} MB")


if __name__ == "__main__":
    main()
