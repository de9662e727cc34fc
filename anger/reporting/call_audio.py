"""Copies of recordings that browsers can play, with their waveforms."""

import base64
import io
import json
import re
from collections.abc import Collection
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from anger.audio.decode import read_blocks
from anger.files import write_bytes, write_text

# Not in `AUDIO_SUFFIXES`, so that `anger detect` never takes a copy for a call.
AUDIO_SUFFIX = ".weba"
_FILE_NAME = re.compile(rf"[0-9a-f]{{32}}({re.escape(AUDIO_SUFFIX)}|\.json)")
_BIT_RATE = 12_000  # per channel
_ENCODER_OPTIONS = {"application": "voip", "compression_level": "0", "frame_duration": "60"}
_WAVEFORM_COLUMNS = 400
_PEAKS_PER_SECOND = 50


class CallAudio(NamedTuple):
    """A recording as the page shows and plays it.

    Attributes:
        encoded: Opus in WebM. It is stereo for two channels, and a mono mix for more.
        seconds: The duration.
        waveforms: For each channel, one byte of peak amplitude per column, in base64.
    """

    encoded: bytes
    seconds: float
    waveforms: list[str]


def encode_recording(path: str) -> CallAudio:
    """Decode the file `path` once, block by block."""
    blocks = read_blocks(path)
    first_block, sample_rate = next(blocks)
    is_stereo, file = len(first_block) == 2, io.BytesIO()
    layout, times, peaks, seconds = "stereo" if is_stereo else "mono", [], [], 0.0
    with av.open(file, "w", format="webm", container_options={"fflags": "+bitexact"}) as container:
        rate = 8000 if sample_rate <= 8000 else 16_000
        stream = container.add_stream("libopus", rate, _ENCODER_OPTIONS, layout=layout)
        assert isinstance(stream, av.AudioStream)
        stream.cctx.bit_rate = _BIT_RATE * (1 + is_stereo)
        for block, _ in chain([(first_block, sample_rate)], blocks):
            samples = (block if is_stereo else block.mean(0, keepdims=True)).clip(-1, 1)
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
            frame.sample_rate = sample_rate
            container.mux(stream.encode(frame))
            starts = np.arange(0, block.shape[1], sample_rate // _PEAKS_PER_SECOND)
            peaks.append(np.maximum.reduceat(np.abs(block), starts, axis=1))
            times.append(seconds + starts / sample_rate)
            seconds += block.shape[1] / sample_rate
        container.mux(stream.encode(None))
    column_times = np.arange(_WAVEFORM_COLUMNS) * seconds / _WAVEFORM_COLUMNS
    column_starts = np.searchsorted(np.concatenate(times), column_times, "right") - 1
    heights = np.maximum.reduceat(np.concatenate(peaks, axis=1), column_starts, axis=1)
    heights = (heights * 255 / max(heights.max(), 1e-9)).round().astype(np.uint8)
    waveforms = [base64.b64encode(channel.tobytes()).decode() for channel in heights]
    return CallAudio(file.getvalue(), round(seconds, 3), waveforms)


class AudioDirectory:
    """The audio that does not fit in a page. Files are named by content, so rebuilds reuse them.

    Args:
        page: The page's path. The directory of `calls.html` is `calls.html.audio`.
    """

    def __init__(self, page: Path) -> None:
        self.path = page.with_name(f"{page.name}.audio")

    def read_audio(self, key: str) -> CallAudio | None:
        """Return the audio that is stored under the digest `key`, if there is any."""
        try:
            description = json.loads((self.path / f"{key}.json").read_bytes())
            return CallAudio((self.path / f"{key}{AUDIO_SUFFIX}").read_bytes(), *description)
        except (FileNotFoundError, ValueError):
            return None

    def write_audio(self, key: str, audio: CallAudio) -> None:
        """Store `audio` under the digest `key`."""
        write_bytes(self.path / f"{key}{AUDIO_SUFFIX}", audio.encoded)
        write_text(self.path / f"{key}.json", json.dumps(audio[1:]))

    def remove_unused(self, keys: Collection[str]) -> None:
        """Delete the stored audio except that of `keys`, and the directory if it is then empty."""
        if self.path.is_dir():
            for file in list(self.path.iterdir()):
                if _FILE_NAME.fullmatch(file.name) and file.stem not in keys:
                    file.unlink()
            if not any(self.path.iterdir()):
                self.path.rmdir()
