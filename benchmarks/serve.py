"""Load test of `anger serve` with its default limits, against the library on the same cores.

    python -m benchmarks.serve load|overload|memory --model accurate [--audio FILE...]

The load generator shares the cores with the server. It sends 20 ms µ-law packets to `/v1/stream`.
"""

import argparse
import io
import json
import multiprocessing
import os
import re
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Thread

import numpy as np
import soundfile
import torch
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.http11 import Response
from websockets.sync.client import connect
from websockets.uri import parse_uri

from anger.audio.decode import read_audio
from anger.audio.resample import resample
from anger.inference.call_detector import CallDetector, load
from anger.inference.results import Turn
from examples.demo_calls import CALLS, create_demo_call

SAMPLE_RATE, PACKET_SAMPLES, PACKET_SECONDS = 8000, 160, 0.02
CALL_SECONDS, RAMP_SECONDS, RESULT_TIMEOUT_SECONDS = 24, 4, 30
VARIANT_COUNT = 8
TARGET_FRACTION = 0.7
SHORT_CALL_COUNT, SHORT_CALL_CONCURRENCY = 2000, 12
SHORT_CALL_SAMPLES = (SAMPLE_RATE // 2, 3 * SAMPLE_RATE // 2)
END_MESSAGE = '{"type": "end"}'


@dataclass
class Variant:
    """The audio of a call, its WebSocket frames, and the library's turns for it."""

    audio: bytes
    frames: list[bytes]
    turns: list[Turn]
    turn_times: list[float]  # seconds of audio after which `Stream.feed` returns each turn


@dataclass
class Server:
    """A running `anger serve`."""

    pid: int
    port: int

    @property
    def url(self) -> str:
        return f"ws://127.0.0.1:{self.port}/v1/stream?encoding=ulaw"

    def read_cpu_seconds(self) -> float:
        ticks = Path(f"/proc/{self.pid}/stat").read_text().split()[13:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    def read_memory_mb(self) -> float:
        page_count = int(Path(f"/proc/{self.pid}/statm").read_text().split()[1])
        return page_count * os.sysconf("SC_PAGE_SIZE") / 1e6


@dataclass
class PacedCall:
    """A client that sends prebuilt frames in real time, with one system call per packet."""

    variant: Variant
    connect_time: float
    connection: socket.socket | None = None
    start_time: float | None = None  # set when the server accepts the call
    sent_count: int = 0
    is_finished: bool = False
    result: dict | None = None
    arrival_times: list[float] = field(default_factory=list)  # of the turns, since `start_time`

    def open_connection(self, server: Server) -> socket.socket:
        self.connection = socket.create_connection(("127.0.0.1", server.port))
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._protocol = ClientProtocol(parse_uri(server.url))
        self._protocol.send_request(self._protocol.connect())
        self.connection.sendall(b"".join(self._protocol.data_to_send()))
        return self.connection

    def send_due_frames(self, now: float) -> None:
        due_count = int((now - self.start_time) / PACKET_SECONDS)
        with suppress(ConnectionError):
            for frame in self.variant.frames[self.sent_count : due_count]:
                self.connection.sendall(frame)
        self.sent_count = due_count

    def receive_events(self, now: float) -> None:
        data = b""
        with suppress(ConnectionError):
            data = self.connection.recv(2**16)
        self.is_finished = not data
        self._protocol.receive_data(data)
        for event in self._protocol.events_received():
            if isinstance(event, Response):
                self.is_finished = event.status_code != 101
                self.start_time = None if self.is_finished else now
            elif event.opcode == Opcode.TEXT:
                message = json.loads(event.data)
                if message["type"] == "turn":
                    self.arrival_times.append(now - self.start_time)
                elif message["type"] == "result":
                    self.result, self.is_finished = message, True

    def has_expected_result(self) -> bool:
        turns = [(x["start"], x["end"], x["score"]) for x in (self.result or {}).get("turns", [])]
        expected = [(turn.start, turn.end, turn.score) for turn in self.variant.turns]
        is_complete = self.result is not None and len(turns) == len(expected)
        return is_complete and np.allclose(turns, expected, atol=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["load", "overload", "memory"])
    parser.add_argument("--model", default="accurate")
    parser.add_argument("--audio", nargs="+", help="calls, of which channel 1 is sent")
    parser.add_argument("--calls", type=int, help="offer this many, without timing the library")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    detector = load(arguments.model, "cpu")
    variants = _build_variants(detector, arguments.audio)
    if arguments.mode == "memory":
        with _run_server(arguments.model) as server:
            _measure_memory(server, variants[0])
        return
    call_counts = {"--calls": arguments.calls}
    if not arguments.calls:
        capacities = _measure_library(detector, variants)
        fraction = TARGET_FRACTION
        if arguments.mode == "overload":
            capacities, fraction = dict([max(capacities.items(), key=lambda x: x[1])]), 2 * fraction
        call_counts = {
            f"{fraction:.0%} of the library in {name}": int(np.ceil(fraction * capacity))
            for name, capacity in capacities.items()
        }
    with _run_server(arguments.model) as server:
        for name, call_count in call_counts.items():
            print(f"{call_count} concurrent calls offered ({name})")
            _measure_load(server, variants, call_count)


def _build_variants(detector: CallDetector, paths: list[str] | None) -> list[Variant]:
    if paths:
        callers = [resample(x[0], rate, SAMPLE_RATE) for x, rate in map(read_audio, paths)]
    else:
        callers = [create_demo_call(CALLS["billing.wav"])[0][0]]
    samples, variants = np.concatenate(callers), []
    for index in range(VARIANT_COUNT):
        excerpt = np.roll(samples, -index * len(samples) // VARIANT_COUNT)
        file = io.BytesIO()
        excerpt = np.resize(excerpt, CALL_SECONDS * SAMPLE_RATE)
        soundfile.write(file, excerpt, SAMPLE_RATE, "ULAW", format="RAW")
        variants.append(_build_variant(detector, file.getvalue()))
    seconds = [turn.seconds for variant in variants for turn in variant.turns]
    fraction = sum(seconds) / (VARIANT_COUNT * CALL_SECONDS)
    print(f"Calls of {CALL_SECONDS} s: {fraction:.0%} speech, turns of {np.mean(seconds):.1f} s")
    return variants


def _build_variant(detector: CallDetector, audio: bytes) -> Variant:
    stream, turns, turn_times = detector.stream(SAMPLE_RATE, "ulaw"), [], []
    packets = _split_packets(audio)
    for packet in [*packets, None]:
        new_turns = stream.feed(packet) if packet else stream.close()
        turns += new_turns
        turn_times += [stream.seconds] * len(new_turns)
    frames = [Frame(Opcode.BINARY, packet) for packet in packets]
    frames.append(Frame(Opcode.TEXT, END_MESSAGE.encode()))
    return Variant(audio, [frame.serialize(mask=True) for frame in frames], turns, turn_times)


def _split_packets(audio: bytes) -> list[bytes]:
    return [audio[start : start + PACKET_SAMPLES] for start in range(0, len(audio), PACKET_SAMPLES)]


def _measure_library(detector: CallDetector, variants: list[Variant]) -> dict[str, float]:
    """Return how many real-time calls `Stream.feed` keeps up with when the cores are saturated."""
    core_count, context = os.process_cpu_count(), multiprocessing.get_context("fork")

    def feed_calls() -> None:
        for variant in variants:
            stream = detector.stream(SAMPLE_RATE, "ulaw")
            for packet in _split_packets(variant.audio):
                stream.feed(packet)
            stream.close()

    def measure_capacity(worker_type: type, worker_count: int) -> float:
        workers = [worker_type(target=feed_calls) for _ in range(worker_count)]
        start_time = time.perf_counter()
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return worker_count * len(variants) * CALL_SECONDS / (time.perf_counter() - start_time)

    in_processes = measure_capacity(context.Process, core_count)
    in_threads = max(measure_capacity(Thread, count) for count in (1, core_count))
    capacities = {"one process": in_threads, f"{core_count} processes": in_processes}
    print("The library alone:", ", ".join(f"{n:.0f} calls in {x}" for x, n in capacities.items()))
    return capacities


@contextmanager
def _run_server(model: str) -> Iterator[Server]:
    options = ["--model", model, "--device", "cpu", "--port", "0"]
    with subprocess.Popen(
        [sys.executable, "-m", "anger", "serve", *options],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env=os.environ | {"ANGER_API_KEY": ""},
        text=True,
    ) as process:
        try:
            line = next(line for line in process.stderr if "Listening" in line)
            print(line[line.index("Listening") :], end="")
            yield Server(process.pid, int(re.search(r"127.0.0.1:(\d+)", line)[1]))
        finally:
            process.terminate()


def _measure_load(server: Server, variants: list[Variant], call_count: int) -> None:
    server_seconds, client_seconds = server.read_cpu_seconds(), time.process_time()
    connect_times = time.monotonic() + np.random.default_rng(0).uniform(0, RAMP_SECONDS, call_count)
    calls = [PacedCall(variants[i % len(variants)], x) for i, x in enumerate(connect_times)]
    _run_calls(server, calls)
    accepted = [call for call in calls if call.start_time]
    lost_count = sum(not call.has_expected_result() for call in accepted)
    latencies = [
        (arrival_time - turn_time, arrival_time - turn.end)
        for call in accepted
        for arrival_time, turn_time, turn in zip(
            call.arrival_times, call.variant.turn_times, call.variant.turns, strict=False
        )
    ]
    median, p99 = np.percentile(latencies, [50, 99], axis=0)
    scale = 1000 / (len(accepted) * CALL_SECONDS)
    print(
        f"  {len(accepted)} accepted, {call_count - len(accepted)} refused; "
        f"{lost_count} accepted calls without the library's turns\n"
        f"  latency of {len(latencies)} turns, from the packet that completes a turn: "
        f"median {median[0]:.2f} s, 99th percentile {p99[0]:.2f} s\n"
        f"  from the end of speech, so with the pause that ends a turn: "
        f"median {median[1]:.2f} s, 99th percentile {p99[1]:.2f} s\n"
        f"  CPU ms per second of a call: "
        f"server {scale * (server.read_cpu_seconds() - server_seconds):.1f}, "
        f"load generator {scale * (time.process_time() - client_seconds):.1f}"
    )


def _run_calls(server: Server, calls: list[PacedCall]) -> None:
    tick_time = time.monotonic()
    deadline = tick_time + RAMP_SECONDS + CALL_SECONDS + RESULT_TIMEOUT_SECONDS
    with selectors.DefaultSelector() as selector:
        while (calls := [x for x in calls if not x.is_finished]) and tick_time < deadline:
            now = time.monotonic()
            for call in calls:
                if call.start_time:
                    call.send_due_frames(now)
                elif call.connection is None and call.connect_time <= now:
                    selector.register(call.open_connection(server), selectors.EVENT_READ, call)
            tick_time = max(tick_time + PACKET_SECONDS, time.monotonic())
            time.sleep(max(tick_time - time.monotonic(), 0))
            for key, _ in selector.select(0):
                key.data.receive_events(time.monotonic())
                if key.data.is_finished:
                    selector.unregister(key.fileobj)
                    key.data.connection.close()


def _measure_memory(server: Server, variant: Variant) -> None:
    start = round(SAMPLE_RATE * next(turn.start for turn in variant.turns if turn.seconds > 1))
    lengths = np.random.default_rng(0).integers(*SHORT_CALL_SAMPLES, SHORT_CALL_COUNT)

    def count_turns(length: int) -> int:
        with connect(server.url, proxy=None) as websocket:
            websocket.send(variant.audio[start : start + length])
            websocket.send(END_MESSAGE)
            return len(json.loads(list(websocket)[-1])["turns"])

    turn_count = 0
    with ThreadPoolExecutor(SHORT_CALL_CONCURRENCY) as pool:
        for number, count in enumerate(pool.map(count_turns, lengths), 1):
            turn_count += count
            if number % (SHORT_CALL_COUNT // 10) == 0:
                print(f"{number} calls, {turn_count} turns: {server.read_memory_mb():.1f} MB")


if __name__ == "__main__":
    main()
