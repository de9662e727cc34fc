"""Sample-accurate access to the audio track of a file."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import BinaryIO, cast

import av
import numpy as np
from av.container import InputContainer

from anger.audio.container import VOX_FORMAT, open_container
from anger.audio.integrity import (
    check_asf_packets,
    check_flac_start,
    check_matroska_elements,
    check_ogg_pages,
)
from anger.audio.memory_file import MemoryFile
from anger.errors import AngerError

MAX_CHANNELS = 32
MIN_SAMPLE_RATE = 4_000
MAX_SAMPLE_RATE = 384_000
MAX_HOURS = 24

_BLOCK_SAMPLES = 2**16
_PREROLL_SECONDS = 0.5  # decoded and discarded after a seek, while a lossy decoder converges

_MATROSKA = "matroska,webm"
# These formats store no duration, or round their timestamps to milliseconds.
_INDEXED_FORMATS = {"mp3", "aac", "amr", _MATROSKA, "asf"}
# A recorder may write no packets during silence in these formats, so gaps are filled with zeros.
_SPARSE_FORMATS = {_MATROSKA, "ogg", "mov,mp4,m4a,3gp,3g2,mj2"}
# How many seconds a timestamp may lead the sample count before that is a gap. In formats that are
# not sparse, a gap means lost data. Other formats have no timestamps of their own.
_MAX_JITTER_SECONDS = dict.fromkeys([*_SPARSE_FORMATS, "asf"], 0.1) | {"flac": 0.0}
_STRUCTURE_CHECKS: dict[str, Callable[[BinaryIO], bool | None]] = {
    _MATROSKA: check_matroska_elements,
    "asf": check_asf_packets,
    "ogg": check_ogg_pages,
}
# FFmpeg seeks in these by the header's byte rate, which is often wrong: skip packets instead.
_UNSEEKABLE_CODECS = ("adpcm", "g722")

_Frames = Iterator[tuple[int, av.AudioFrame]]  # each with the index of its first sample
_FileVersion = tuple[Path | MemoryFile, int, int]  # the path, the status change time and the size


@contextmanager
def open_track(path: Path | MemoryFile) -> Iterator["AudioTrack"]:
    """Open the only audio track of `path`."""
    with open_container(path) as container:
        yield AudioTrack(path, container)


class AudioTrack:
    """The audio track of an open container. An instance serves one call of one method.

    Attributes:
        rate: The sample rate in Hz.
        channel_count: The number of channels.
    """

    def __init__(self, path: Path | MemoryFile, container: InputContainer) -> None:
        streams = container.streams.audio
        if len(streams) != 1:
            raise AngerError(f"{path}: has {len(streams)} audio tracks; save it with exactly one")
        self._path, self._container, self._stream = path, container, streams[0]
        self._format = container.format.name
        self._version = _get_file_version(path)
        is_checked = self._format in _STRUCTURE_CHECKS and path.is_file()  # a pipe is read once
        is_chained = is_checked and _check_structure(self._version, self._format)
        # A VOX sample depends on all earlier ones, and a chained Ogg restarts its timestamps.
        self._is_sequential = is_chained or self._format == VOX_FORMAT
        self._decoder = self._create_decoder()
        self._packet_offset = 0  # in bytes, of the last decoded packet
        self._frames = self._decode_packets()
        first_frame = next(self._frames, None)
        if first_frame is None:
            raise AngerError(f"{path}: holds no samples that can be decoded")
        if self._format == "flac" and first_frame.pts and path.is_file():
            with path.open("rb") as file:  # a cut without re-encoding also starts after time 0
                check_flac_start(file, self._packet_offset)
        self._first_frame = first_frame
        self.rate, self.channel_count = first_frame.sample_rate, first_frame.layout.nb_channels
        if not MIN_SAMPLE_RATE <= self.rate <= MAX_SAMPLE_RATE:
            raise AngerError(
                f"{path}: its sample rate of {self.rate} Hz is outside "
                f"{MIN_SAMPLE_RATE}-{MAX_SAMPLE_RATE} Hz"
            )
        self._first_timestamp = first_frame.pts or 0
        time_base = self._stream.time_base
        self._samples_per_tick = float(time_base * self.rate) if time_base else 1.0
        self._declared_samples = round((self._stream.duration or 0) * self._samples_per_tick)

    def read_first_samples(self, count: int) -> np.ndarray:
        """Return up to `count` samples of the first decoded frame, as (channels, samples)."""
        return _convert_frame(self._first_frame)[:, :count]

    def count_samples(self) -> int:
        """Return the samples per channel. The header's count is wrong in a truncated file."""
        if self._declared_samples and not (self._format in _INDEXED_FORMATS or self._is_sequential):
            last_frames = self._seek_sample(self._declared_samples - self.rate // 20)
            if ends := [position + frame.samples for position, frame in last_frames]:
                return ends[-1]
        return int(_build_frame_index(self._version)[1][-1])

    def read_blocks(self, first: int, last: float) -> Iterator[np.ndarray]:
        """Yield samples `first` up to `last` as consecutive float32 (channels, samples) blocks."""
        if self._declared_samples > MAX_HOURS * 3600 * self.rate:
            with open_track(self._path) as track:
                track.count_samples()  # raises now, unless the declared count is a placeholder
        frames = self._seek_sample(first - round(_PREROLL_SECONDS * self.rate))
        end = None  # of the previous block
        for position, joined in self._join_frames(frames, last):
            if end is None and position > first:
                raise AngerError(
                    f"{self._path}: is damaged or has no usable timestamps at "
                    f"{first / self.rate:.2f} s; save it as PCM WAV or FLAC"
                )
            gap = range(position if end is None else max(end, first), int(min(position, last)))
            for start in gap[::_BLOCK_SAMPLES]:
                shape = (self.channel_count, min(gap.stop - start, _BLOCK_SAMPLES))
                yield np.zeros(shape, np.float32)
            end = position + joined.samples
            start, stop = max(first, position), int(min(last, end))
            if start < stop:
                yield _convert_frame(joined)[:, start - position : stop - position]

    def _join_frames(self, frames: _Frames, last: float) -> _Frames:
        """Concatenate adjacent frames up to sample `last`. FFmpeg does so faster than numpy."""
        queue, end = av.AudioFifo(), 0
        for position, frame in frames:
            is_due = position != end or queue.samples >= _BLOCK_SAMPLES
            if queue.samples and is_due and (joined := queue.read()):
                yield end - joined.samples, joined
            frame.pts = None  # the queue rejects rounded timestamps
            try:
                queue.write(frame)
            except ValueError as error:
                raise AngerError(
                    f"{self._path}: its sample rate or channels change at "
                    f"{position / self.rate:.2f} s"
                ) from error
            end = position + frame.samples
            if end >= last:
                break
        if queue.samples and (joined := queue.read()):
            yield end - joined.samples, joined

    def _create_decoder(self) -> av.AudioCodecContext:
        decoder = self._stream.codec_context
        if decoder is None:
            raise AngerError(f"{self._path}: its codec is unknown; save it as PCM WAV or FLAC")
        if decoder.channels > MAX_CHANNELS:
            raise AngerError(
                f"{self._path}: has {decoder.channels} channels; the limit is {MAX_CHANNELS}"
            )
        if self._format == VOX_FORMAT:
            decoder = cast(av.AudioCodecContext, av.CodecContext.create("adpcm_ima_oki", "r"))
            decoder.sample_rate, decoder.layout = 8000, av.AudioLayout("mono")
        elif decoder.name == "flac":
            decoder.options = {"err_detect": "crccheck+explode"}
        return decoder

    def _decode_packets(self, min_timestamp: float = -math.inf) -> Iterator[av.AudioFrame]:
        """Invalid data is an error, except at the end (truncation, or GSM's padding byte)."""
        has_started = has_failed = False
        try:
            for packet in self._container.demux(self._stream):
                if packet.pts is not None and packet.pts + (packet.duration or 0) <= min_timestamp:
                    continue
                try:
                    frames = self._decoder.decode(packet)
                except av.FFmpegError:
                    has_failed = has_started  # after a seek, a decoder may lack earlier packets
                    continue
                if self._format == "flac" and packet.pts and len(frames) > 1 and not has_started:
                    continue  # the parser merged a damaged range into one packet
                if has_failed and frames and packet.size:
                    raise AngerError(f"{self._path}: the audio is damaged part of the way through")
                has_started = has_started or bool(frames)
                self._packet_offset = packet.pos or 0
                yield from frames
        except av.InvalidDataError:
            return  # the file ends in the middle of a packet

    def _assign_positions(self, frame: av.AudioFrame, position: int) -> _Frames:
        """Yield `frame` at `position`, then each later frame at its sample count or timestamp."""
        max_jitter = _MAX_JITTER_SECONDS.get(self._format, math.inf) * self.rate
        max_samples = MAX_HOURS * 3600 * self.rate
        for current in chain([frame], self._frames):
            if current.pts is not None:
                timestamp_position = self._convert_timestamp(current.pts)
                if timestamp_position - position > max_jitter:
                    if self._format not in _SPARSE_FORMATS:
                        raise AngerError(
                            f"{self._path}: the audio is damaged from {position / self.rate:.2f} "
                            f"to {timestamp_position / self.rate:.2f} s"
                        )
                    position = timestamp_position
            if position + current.samples > max_samples:
                raise AngerError(f"{self._path}: is longer than the limit of {MAX_HOURS} hours")
            yield position, current
            position += current.samples

    def _convert_timestamp(self, timestamp: int) -> int:
        return round((timestamp - self._first_timestamp) * self._samples_per_tick)

    def _seek_sample(self, sample: int) -> _Frames:
        """Return the frames from one near `sample` onwards; none if it is past the end."""
        if sample < self._first_frame.samples or self._is_sequential:
            return self._assign_positions(self._first_frame, 0)
        if self._format in _INDEXED_FORMATS:
            timestamps, positions = _build_frame_index(self._version)
            if (np.diff(timestamps) <= 0).any():  # a timestamp does not identify a frame
                return self._assign_positions(self._first_frame, 0)
            target = timestamps[np.searchsorted(positions[:-1], sample, side="right") - 1]
        else:
            target = self._first_timestamp + sample / self._samples_per_tick
        if self._decoder.name.startswith(_UNSEEKABLE_CODECS):
            self._frames = self._decode_packets(min_timestamp=target)
        else:
            try:
                self._container.seek(int(target), stream=self._stream)
            except av.FFmpegError:
                return iter(())
            self._frames = self._decode_packets()
        frame = next(self._frames, None)
        if frame is None or frame.pts is None:
            return iter(())
        if self._format in _INDEXED_FORMATS:
            position = int(positions[np.searchsorted(timestamps, frame.pts)])
        else:
            position = self._convert_timestamp(frame.pts)
        return self._assign_positions(frame, position)


def _get_file_version(path: Path | MemoryFile) -> _FileVersion:
    if isinstance(path, MemoryFile):
        return path, 0, 0
    status = path.stat()
    return path.absolute(), status.st_ctime_ns, status.st_size


@lru_cache(maxsize=32)
def _build_frame_index(version: _FileVersion) -> tuple[np.ndarray, np.ndarray]:
    """Return the frames' timestamps, and their positions followed by the total sample count."""
    timestamps, positions, end = [], [], 0
    with open_track(version[0]) as track:
        for position, frame in track._seek_sample(0):
            timestamps.append(frame.pts or 0)
            positions.append(position)
            end = position + frame.samples
    return np.array(timestamps), np.array([*positions, end])


@lru_cache(maxsize=1024)
def _check_structure(version: _FileVersion, format_name: str) -> bool:
    """Raise on damage that the demuxer would skip; return whether the file is a chained Ogg."""
    with version[0].open("rb") as file:
        return bool(_STRUCTURE_CHECKS[format_name](file))


def _convert_frame(frame: av.AudioFrame) -> np.ndarray:
    """Return float32 (channels, samples) in ±1."""
    samples = frame.to_ndarray()
    if not frame.format.is_planar:
        samples = samples.reshape(frame.samples, -1).T
    floats = samples.astype(np.float32, order="C")
    if samples.dtype.kind == "u":
        floats -= 128
    if samples.dtype.kind != "f":
        floats *= 2.0 ** (1 - 8 * samples.itemsize)
    return floats
