"""Validate and convert sample arrays and raw PCM streams."""

import io
from collections.abc import Iterator
from functools import cache

import numpy as np
import torch

from anger.errors import AngerError

ENCODINGS = ("ulaw", "alaw", "s16le")
_READ_BYTES = 2**16
MAX_FLOAT_PEAK = 16  # far above any overshoot: larger values are unscaled integers
_MAX_COPY_DIFFERENCE = 1e-4  # -40 dB, which a lossy codec leaves between two copies of a channel


def convert_to_float32(samples: np.ndarray | torch.Tensor) -> np.ndarray:
    """Return a float32 copy of `samples`, which are floats in ±1 or int16, of any shape."""
    if isinstance(samples, torch.Tensor):
        samples = samples.detach().cpu()
        samples = (samples.float() if samples.is_floating_point() else samples).numpy()
    if not isinstance(samples, np.ndarray):
        raise AngerError(f"samples must be a numpy array or a tensor, not {type(samples).__name__}")
    if samples.dtype.kind == "i" and samples.itemsize == 2:
        return samples * np.float32(2**-15)
    if samples.dtype.kind != "f":
        raise AngerError(f"samples must be floats in ±1 or int16, not {samples.dtype}")
    peak = np.abs(samples).max(initial=0)
    if not np.isfinite(peak):
        raise AngerError("some samples are NaN or infinite")
    if peak > MAX_FLOAT_PEAK:
        raise AngerError(f"float samples must lie in ±1, but these reach {peak:g}")
    return samples.astype(np.float32)


def check_channel(source: object, channel: int, channel_count: int) -> None:
    """Raise an `AngerError` that names `source` unless 1 <= `channel` <= `channel_count`."""
    if not 1 <= channel <= channel_count:
        raise AngerError(
            f"{source}: has no channel {channel}; it has {channel_count}, counted from 1"
        )


def are_channels_identical(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two float (samples,) differ by at most -40 dB relative to `first`."""
    return bool(np.square(first - second).sum() <= _MAX_COPY_DIFFERENCE * np.square(first).sum())


class PacketDecoder:
    """Decodes consecutive packets of headerless audio. A split 16-bit sample is carried over.

    Args:
        encoding: `ulaw`, `alaw` or `s16le`.
    """

    def __init__(self, encoding: str) -> None:
        if encoding not in ENCODINGS:
            raise AngerError(f"encoding must be one of {', '.join(ENCODINGS)}, not {encoding!r}")
        self._table = None if encoding == "s16le" else _build_g711_table(encoding)
        self._remainder: np.ndarray | None = None

    def decode(self, data: bytes) -> np.ndarray:
        """Return the int16 (samples,) that `data` completes."""
        return self.decode_array(np.frombuffer(data, np.uint8))

    def decode_array(self, codes: np.ndarray) -> np.ndarray:
        """Map uint8 (..., bytes) to int16 (..., samples); the leading axes must stay the same."""
        if self._table is not None:
            return self._table[codes]
        if self._remainder is not None:
            codes = np.concatenate([self._remainder, codes], axis=-1)
        end = codes.shape[-1] // 2 * 2
        self._remainder = codes[..., end:].copy()
        return codes[..., :end].copy().view("<i2")


def read_raw_samples(source: io.BufferedReader, encoding: str) -> Iterator[np.ndarray]:
    """Yield int16 (samples,) from headerless mono audio as soon as any bytes arrive.

    Args:
        source: A binary stream, such as standard input.
        encoding: `ulaw`, `alaw` or `s16le`.
    """
    decoder = PacketDecoder(encoding)
    if source.peek(4)[:4] in (b"RIFF", b"OggS", b"fLaC"):
        raise AngerError("the input has a file header: pipe raw samples, or give the file's name")
    while data := source.read1(_READ_BYTES):
        yield decoder.decode(data)


@cache
def _build_g711_table(encoding: str) -> np.ndarray:
    """Return the int16 value of each of the 256 codes."""
    import soundfile

    codes = io.BytesIO(bytes(range(256)))
    return soundfile.read(
        codes, dtype="int16", samplerate=8000, channels=1, format="RAW", subtype=encoding.upper()
    )[0]
