"""Open an audio file with FFmpeg: format selection, header repair and error messages."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import av
from av.container import InputContainer

from anger.audio.integrity import ContainerError, find_data_size_patch
from anger.audio.memory_file import MemoryFile
from anger.errors import AngerError

VOX_FORMAT = "u8"  # FFmpeg has no VOX demuxer, so this one reads the bytes, each of two samples

# Suffix -> FFmpeg's format and its sample rate, for mono files without a header.
_HEADERLESS_FORMATS: dict[str, tuple[str, int | None]] = {
    ".ulaw": ("mulaw", 8000),
    ".ul": ("mulaw", 8000),
    ".alaw": ("alaw", 8000),
    ".al": ("alaw", 8000),
    ".gsm": ("gsm", 8000),
    ".g722": ("g722", None),  # always 16 kHz
    ".vox": (VOX_FORMAT, 4000),
    ".sln": ("s16le", 8000),
    ".sln44": ("s16le", 44_100),
    **{f".sln{khz}": ("s16le", 1000 * khz) for khz in (12, 16, 24, 32, 48, 96, 192)},
}

# FFmpeg's own probe can mistake raw samples for MP3, so only a signature overrides the suffix.
_SIGNATURE = re.compile(
    rb"(RIFF|RIFX|RF64)....WAVE|riff\x2e\x91|FORM....AIF|\.snd\0|caff\0|NIST_1A|fLaC[\0\x80]|OggS\0"
    rb"|ID3[\2-\4]\0|#!AMR|\x1a\x45\xdf\xa3|\x30\x26\xb2\x75\x8e\x66|\0...ftyp",
    re.DOTALL,
)
_OPEN_OPTIONS = {
    # Without these two, a playlist named .wav makes FFmpeg open other files and URLs.
    "protocol_whitelist": "none",
    "format_whitelist": "wav,w64,aiff,au,caf,nistsphere,flac,ogg,mp3,aac,mov,matroska,amr,asf",
    # Probing PCM samples for a compressed stream takes ten times as long as reading them.
    "max_probe_packets": "1",
}


class _PatchedReader(io.BufferedReader):
    """A file whose `read` can substitute a range of bytes. The file on disk is not modified."""

    patch: tuple[int, bytes] | None = None  # offset and replacement

    def read(self, size: int | None = -1, /) -> bytes:
        if self.patch is None:
            return super().read(size)
        start, data = self.tell(), bytearray(super().read(size))
        for index, byte in enumerate(self.patch[1], self.patch[0] - start):
            if 0 <= index < len(data):
                data[index] = byte
        return bytes(data)


@contextmanager
def open_container(path: Path | MemoryFile) -> Iterator[InputContainer]:
    """Open `path` for demuxing. Read and format errors in the block become `AngerError`s."""
    try:
        # Pass a file object: FFmpeg parses a name such as call-12:30.wav as a URL.
        with _PatchedReader(path.open("rb", buffering=0)) as file:
            header = file.peek(16)
            if not header:
                raise AngerError(f"{path}: the file is empty")
            format_name, options = None, _OPEN_OPTIONS
            if path.suffix.lower() in _HEADERLESS_FORMATS and not _SIGNATURE.match(header):
                format_name, rate = _HEADERLESS_FORMATS[path.suffix.lower()]
                options = options | {"format_whitelist": format_name}
                options |= {"sample_rate": str(rate)} if rate else {}
            elif file.seekable():
                file.patch = find_data_size_patch(file)
                file.seek(0)
            with av.open(file, "r", format=format_name, container_options=options) as container:
                yield container
    except ContainerError as error:
        raise AngerError(f"{path}: {error}") from error
    except av.FFmpegError as error:
        raise AngerError(
            f"{path}: not audio in a known format, or its header is damaged or truncated"
        ) from error
    except OSError as error:
        raise AngerError(f"{path}: cannot be read ({error.strerror})") from error
