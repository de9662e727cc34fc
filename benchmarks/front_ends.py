"""Benchmark the front ends against torchaudio, librosa and Praat, at equal thread counts.

`python -m benchmarks.front_ends` runs only the MFCC rows.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from multiprocessing import get_context

import librosa
import numpy as np
import torch
import torchaudio
from threadpoolctl import threadpool_limits
from torch import Tensor

from anger import LPMFCC, MFCC
from anger.audio.resample import resample
from anger.data.audio import read_utterance
from anger.data.demo import create_demo_corpus
from anger.features.frontend import extract_features
from anger.features.prosody import Prosody
from anger.parallel import parallel_map
from benchmarks import plain
from benchmarks.timing import BenchmarkResult, is_installed, run_benchmark

# (rate, clip_count, seconds). Only the first three were used for tuning.
SIZES = [(8000, 128, 3), (16000, 128, 3), (8000, 1, 3), (8000, 500, 1.3), (16000, 1, 600)]


def create_speech_batch(rate: int, clip_count: int, seconds: float) -> Tensor:
    samples = np.concatenate([resample(*read_utterance(u), rate) for u in create_demo_corpus()])
    return torch.from_numpy(np.resize(samples, (clip_count, round(seconds * rate))))


def create_torchaudio_mfcc(frontend: MFCC) -> Callable[[Tensor], Tensor]:
    """Compose the steps of torchaudio's MFCC, whose class fixes the window and the log floor."""
    frame_length = len(frontend.window)
    mel = torchaudio.transforms.MelSpectrogram(
        frontend.sample_rate,
        frontend.fft_size,
        frame_length,
        frontend.hop_length,
        n_mels=len(frontend.filter_bank),
        window_fn=partial(torch.hamming_window, periodic=False),
        center=False,
    )

    def compute_features(waveforms: Tensor) -> Tensor:
        margin = (frontend.fft_size - frame_length) // 2  # the window is centred in the FFT
        waveforms = torchaudio.functional.preemphasis(waveforms)
        static = frontend.dct @ mel(torch.nn.functional.pad(waveforms, (margin, margin))).log()
        deltas = torchaudio.functional.compute_deltas(static)
        return torch.cat([static, deltas, torchaudio.functional.compute_deltas(deltas)], 1).mT

    return compute_features


def create_librosa_mfcc(frontend: MFCC) -> Callable[[Tensor], Tensor]:
    frame_length, margin = len(frontend.window), (frontend.fft_size - len(frontend.window)) // 2
    filter_bank, window = frontend.filter_bank.numpy(), frontend.window.numpy()

    def compute_features(waveforms: Tensor) -> Tensor:
        padded = np.pad(waveforms.numpy(), ((0, 0), (margin, margin)))
        padded[:, 1:] -= 0.97 * padded[:, :-1]  # faster than librosa's lfilter version
        spectrum = librosa.stft(
            padded,
            n_fft=frontend.fft_size,
            hop_length=frontend.hop_length,
            win_length=frame_length,
            window=window,
            center=False,
        )
        static = librosa.feature.mfcc(S=np.log(filter_bank @ np.abs(spectrum) ** 2), n_mfcc=13)
        return torch.from_numpy(plain.append_deltas(static)).mT

    return compute_features


def create_batching_variants(
    compute_features: Callable[[Tensor], Tensor], waveforms: Tensor
) -> list[Callable[[], object]]:
    """Return variants that use several batch sizes, sequentially or on a thread pool."""
    pool = ThreadPoolExecutor(torch.get_num_threads())

    def map_in_threads(size: int) -> object:
        with threadpool_limits(1, "blas"):
            return list(pool.map(compute_features, waveforms.split(size)))

    sizes = sorted({min(size, len(waveforms)) for size in (4, 16, 64, 512)})
    variants = [
        partial(lambda n: [compute_features(part) for part in waveforms.split(n)], n) for n in sizes
    ]
    variants += [
        partial(lambda n: parallel_map(compute_features, waveforms.split(n)), n) for n in sizes[:2]
    ]
    return [*variants, *(partial(map_in_threads, size) for size in sizes[:2])]


def benchmark_mfcc() -> Iterator[BenchmarkResult]:
    for rate, clip_count, seconds in SIZES:
        waveforms, mfcc = create_speech_batch(rate, clip_count, seconds), MFCC(rate)
        peers = {"torchaudio": create_torchaudio_mfcc(mfcc), "librosa": create_librosa_mfcc(mfcc)}
        for compute_features in peers.values():  # they return c0 instead of the log energy
            first = waveforms[:1]
            torch.testing.assert_close(
                compute_features(first)[..., 1:13], mfcc(first)[..., :12], atol=0.02, rtol=0
            )
        implementations = {
            name: create_batching_variants(compute_features, waveforms)
            for name, compute_features in peers.items()
        }
        yield _run_with_real_time_factor(
            f"MFCC, {_format_size(rate, clip_count, seconds)}",
            {"anger": [partial(mfcc, waveforms)]} | implementations,
            clip_count * seconds,
        )


def benchmark_front_ends() -> Iterator[BenchmarkResult]:
    yield from benchmark_mfcc()
    for rate, clip_count, seconds in SIZES:
        waveforms, lp = create_speech_batch(rate, clip_count, seconds), LPMFCC(rate)

        def compute_librosa_lp_mfcc(batch: Tensor, rate: int = rate) -> Tensor:
            return torch.from_numpy(plain.compute_lp_mfcc(batch.numpy(), rate))

        # librosa uses Burg's method, which approximates ours on a windowed frame.
        assert (compute_librosa_lp_mfcc(waveforms[:1]) - lp(waveforms[:1])).abs().median() < 0.05
        implementations = {
            "anger": [partial(lp, waveforms)],
            "librosa": create_batching_variants(compute_librosa_lp_mfcc, waveforms),
        }
        task = f"LPMFCC, {_format_size(rate, clip_count, seconds)}"
        yield _run_with_real_time_factor(task, implementations, clip_count * seconds)
    if is_installed("parselmouth"):
        for rate, clip_count, seconds in [(8000, 128, 3), (16000, 40, 5), (8000, 1, 3)]:
            yield _benchmark_prosody(rate, clip_count, seconds)


def _benchmark_prosody(rate: int, clip_count: int, seconds: float) -> BenchmarkResult:
    samples, thread_count = (
        list(create_speech_batch(rate, clip_count, seconds).numpy()),
        torch.get_num_threads(),
    )
    frontend, cpu = Prosody(rate), torch.device("cpu")
    partitions = [samples[first::thread_count] for first in range(min(thread_count, clip_count))]
    run_praat = partial(_run_praat, rate=rate)
    with ProcessPoolExecutor(thread_count, get_context("spawn")) as pool:  # Praat holds the GIL
        implementations: dict[str, list[Callable[[], object]]] = {
            "anger": [
                lambda: parallel_map(
                    lambda partition: extract_features(frontend, partition, cpu), partitions
                )
            ],
            "Praat": [lambda: list(pool.map(run_praat, partitions)), partial(run_praat, samples)],
        }
        task = f"Prosody, {_format_size(rate, clip_count, seconds)}"
        result = _run_with_real_time_factor(task, implementations, clip_count * seconds)
    del result.peak_mb["Praat"]  # it runs in other processes
    return result


def _format_size(rate: int, clip_count: int, seconds: float) -> str:
    return f"{clip_count} × {seconds} s at {rate // 1000} kHz"


def _run_praat(clips: list[np.ndarray], rate: int) -> None:
    from benchmarks.prosody import compute_praat_contours

    for samples in clips:
        compute_praat_contours(samples, rate)


def _run_with_real_time_factor(
    task: str, implementations: dict, audio_seconds: float
) -> BenchmarkResult:
    result = run_benchmark(task, implementations, rounds=2)
    result.note = f"{audio_seconds / result.seconds['anger']:,.0f}× real time"
    return result


if __name__ == "__main__":
    from benchmarks.__main__ import format_row

    for mfcc_result in benchmark_mfcc():
        print(" | ".join(format_row(mfcc_result)), flush=True)
