"""Decode audio files of any supported container and codec."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from anger.audio.memory_file import MemoryFile
from anger.audio.track import MAX_CHANNELS, MAX_SAMPLE_RATE, MIN_SAMPLE_RATE, open_track
from anger.errors import AngerError

__all__ = [
    "END_TOLERANCE_SECONDS",
    "MAX_CHANNELS",
    "MAX_SAMPLE_RATE",
    "MIN_SAMPLE_RATE",
    "AudioInfo",
    "check_segment_length",
    "probe_audio",
    "read_audio",
    "read_blocks",
]

MAX_UTTERANCE_MINUTES = 30
MAX_SEGMENT_SAMPLES = 2**28  # 1 GiB over all channels; `read_blocks` has no such limit
END_TOLERANCE_SECONDS = 0.05  # codecs pad or trim a recording, and users round its duration


@dataclass(frozen=True)
class AudioInfo:
    """A file's sample rate in Hz, channel count, duration, and each channel's first samples."""

    sample_rate: int
    channels: int
    seconds: float
    first_samples: tuple[bytes, ...] = field(default=(), compare=False, repr=False)


def probe_audio(path: str | Path | MemoryFile) -> AudioInfo:
    """Check that `path` opens and contains samples. In most formats only both ends are decoded."""
    with open_track(Path(path) if isinstance(path, str) else path) as track:
        first_samples = tuple(channel.tobytes() for channel in track.read_first_samples(8))
        seconds = track.count_samples() / track.rate
        return AudioInfo(track.rate, track.channel_count, seconds, first_samples)


def check_segment_length(source: object, seconds: float, info: AudioInfo) -> None:
    """Raise an `AngerError` if an utterance is too long to extract its features in memory.

    Args:
        source: The name to show in the message.
        seconds: The duration of the utterance.
        info: The properties of the file that contains it.
    """
    max_seconds = min(
        MAX_UTTERANCE_MINUTES * 60, MAX_SEGMENT_SAMPLES / (info.sample_rate * info.channels)
    )
    if seconds > max_seconds + END_TOLERANCE_SECONDS:
        raise AngerError(
            f"{source}: the utterance lasts {seconds:,.1f} s, over the limit of "
            f"{math.floor(max_seconds):,} s; split it into rows with `start` and `end`"
        )


def read_audio(
    path: str | Path, start: float | None = None, end: float | None = None
) -> tuple[np.ndarray, int]:
    """Decode a file or a segment of it.

    Args:
        path: The audio file.
        start: The segment's start in seconds; None for the start of the file.
        end: The segment's end in seconds; None for the end of the file.

    Returns:
        Float32 (channels, samples) in ±1, and the sample rate.
    """
    blocks, rates, sample_count = [], [], 0
    for block, rate in read_blocks(path, start, end):
        blocks.append(block)
        rates.append(rate)
        sample_count += block.size
        if sample_count > MAX_SEGMENT_SAMPLES:
            raise AngerError(
                f"{path}: over {MAX_SEGMENT_SAMPLES:,} samples, too many to read at once; "
                "give segments with `start` and `end`"
            )
    return np.concatenate(blocks, axis=1), rates[0]


def read_blocks(
    path: str | Path | MemoryFile, start: float | None = None, end: float | None = None
) -> Iterator[tuple[np.ndarray, int]]:
    """Yield the result of `read_audio` as one or more consecutive blocks, in constant memory."""
    start = start or 0.0
    if not 0 <= start < (math.inf if end is None else end) or end == math.inf:
        raise AngerError(f"{path}: no segment runs from {start} s to {end} s")
    with open_track(Path(path) if isinstance(path, str) else path) as track:
        rate = track.rate
        position = first = round(start * rate)
        last = math.inf if end is None else max(round(end * rate), first + 1)
        for block in track.read_blocks(first, last):
            if not np.isfinite(block).all():
                raise AngerError(f"{path}: some samples are NaN or infinite")
            position += block.shape[1]
            yield block, rate
    if position == first:
        raise AngerError(f"{path}: the recording ends before {start:g} s")
    if end is not None and position / rate < end - END_TOLERANCE_SECONDS:
        raise AngerError(f"{path}: the recording ends at {position / rate:.2f} s, before {end:g} s")
