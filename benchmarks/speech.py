"""Measure the VAD with each of its rules changed, on held-out data, or for speed."""

import argparse
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anger.audio.silero import VAD_SAMPLE_RATE
from anger.audio.spans import Span
from anger.audio.speech import VADConfig, locate_speech, speech_finder
from anger.simulation.line_sounds import generate_line_noise
from benchmarks.speech_data import SpeechData

MAIN_VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "`adapt_to_noise`": {"adapt_to_noise": True},
}
ABLATIONS = MAIN_VARIANTS | {
    "level of the last 10 s": {"level_frames": 312},
    "no peak decay": {"peak_decay_db": 0},
    "gain without steps": {"gain_rise_db": 0, "gain_fall_db": 0},
    "no warm-up": {"warm_up_frames": 0},
    "no silence limit": {"silence_db": 200},
    "no scream pass": {"scream_threshold": 1},
    "scream pass without delay limit": {"scream_delay_frames": 1000},
    "no tonality rule": {"tonal_similarity": 1},
    "no hysteresis": {"offset_threshold": 0.5},
    "one speech frame": {"min_speech_frames": 1},
    "no lead": {"lead_frames": 0},
    "no trimming": {"trim_db": 200},
}
CROSSTALK_DB = (-30, -45, -60)
_PADDING_SECONDS = 1
_MIN_TURN_AMPLITUDE = 0.03  # of the channel's peak; quieter annotations have wrong times


def compute_mask(samples: np.ndarray, config: VADConfig) -> np.ndarray:
    """Return whether each of (samples,) at 8 kHz is scored."""
    return _convert_to_mask(locate_speech(samples, VAD_SAMPLE_RATE, config), len(samples))


def measure_speech(data: SpeechData, config: VADConfig) -> dict[str, float]:
    """Return the fractions for recordings that contain speech."""

    def compute_miss_rate(clips: list[np.ndarray]) -> float:
        return np.mean([not compute_mask(clip, config).any() for clip in clips])

    clips = data.angry + data.calm
    masks = [compute_mask(clip, config) for clip in clips]
    lost = [(x[~m] ** 2).sum() / (x**2).sum() for x, m in zip(clips, masks, strict=True)]
    noise = generate_line_noise(_PADDING_SECONDS, np.random.default_rng(0))
    changed = []
    for clip, mask in zip(clips, masks, strict=True):
        padding = noise * (0.01 * clip.std() / noise.std())
        padded_mask = compute_mask(np.concatenate([padding, clip, padding]), config)
        changed.append(padded_mask != np.pad(mask, len(padding)))
    soft = [compute_mask(x, config)[start:end].mean() < 0.5 for x, (start, end) in data.soft_turns]
    return {
        "energy lost": np.mean(lost),
        "changed by padding": np.concatenate(changed).sum() / sum(map(len, clips)),
        "screams": compute_miss_rate(data.screams),
        "soft turns": np.mean(soft),
        "over music": compute_miss_rate(data.over_music),
        **{f"{snr} dB SNR": compute_miss_rate(clips) for snr, clips in data.noisy.items()},
        "call turns": _measure_missed_turns(data, config),
    }


def measure_non_speech(data: SpeechData, config: VADConfig) -> dict[str, float]:
    """Return the fractions of the duration that are taken for the channel's own speech."""
    sets = {"music": data.music, "line sounds": data.line_sounds, "ESC-10": data.sounds}
    fractions = {
        name: np.concatenate([compute_mask(clip, config) for clip in clips]).mean()
        for name, clips in sets.items()
    }
    accepted: dict[int, list[np.ndarray]] = {decibels: [] for decibels in CROSSTALK_DB}
    for (near, far), _ in data.calls:
        is_near, is_far = (compute_mask(side, VADConfig()) for side in (near, far))
        # Before the near side has spoken, there is no level to compare with.
        is_crosstalk = is_far & ~is_near & np.logical_or.accumulate(is_near)
        far = far * (near[is_near].std() / far[is_far].std())
        for decibels, masks in accepted.items():
            masks.append(compute_mask(near + 10 ** (decibels / 20) * far, config)[is_crosstalk])
    return fractions | {f"crosstalk {k} dB": np.concatenate(v).mean() for k, v in accepted.items()}


def report_variants(data: SpeechData, variants: Mapping[str, Mapping[str, Any]]) -> None:
    for title, measure in [("missed, %", measure_speech), ("accepted, %", measure_non_speech)]:
        for index, (name, settings) in enumerate(variants.items()):
            fractions = measure(data, VADConfig(**settings))
            if not index:
                print_header(title, list(fractions))
            print_row(name, (f"{100 * fraction:.1f}" for fraction in fractions.values()))


def report_speed(data: SpeechData) -> None:
    calls, vad = [side for call, _ in data.calls for side in call], speech_finder()
    print_header("CPU time", ["times real time"])
    for name, clips, packet_samples in [
        ("recorded calls", calls, 2**16),
        ("utterances", data.angry + data.calm, 2**16),
        ("live calls, 128 ms at a time", calls, 1024),
    ]:
        start_time = time.process_time()
        for clip in clips:
            state = vad.start()
            for start in range(0, len(clip), packet_samples):
                vad.feed(state, clip[start : start + packet_samples])
        cpu_seconds = time.process_time() - start_time
        print_row(name, [f"{sum(map(len, clips)) / VAD_SAMPLE_RATE / cpu_seconds:,.0f}"])


def print_header(title: str, columns: Sequence[str]) -> None:
    print()
    print_row(title, columns)
    print("|---" * (len(columns) + 1) + "|")


def print_row(name: str, cells: Iterable[str]) -> None:
    print("|", " | ".join([name, *cells]), "|", flush=True)


def _measure_missed_turns(data: SpeechData, config: VADConfig) -> float:
    is_missed = []
    for call, turns in data.calls:
        for samples, spans in zip(call, turns, strict=True):
            mask, amplitudes = compute_mask(samples, config), np.abs(samples)
            is_audible = amplitudes > _MIN_TURN_AMPLITUDE * amplitudes.max()
            is_missed += [not mask[a:b].any() for a, b in spans if is_audible[a:b].any()]
    return np.mean(is_missed)


def _convert_to_mask(spans: Iterable[Span], length: int) -> np.ndarray:
    mask = np.zeros(length, bool)
    for start, end in spans:
        mask[start:end] = True
    return mask


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speech", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the corpora")
    parser.add_argument("part", choices=["ablation", "test", "speed"])
    options = parser.parse_args(arguments)
    data = SpeechData(options.data, is_test=options.part == "test")
    if options.part == "speed":
        report_speed(data)
    else:
        report_variants(data, ABLATIONS if options.part == "ablation" else MAIN_VARIANTS)


if __name__ == "__main__":
    main()
