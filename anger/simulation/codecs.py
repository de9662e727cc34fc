"""Encode and decode 8 kHz audio with the codecs of telephone lines and call recorders."""

import io
import subprocess
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from anger.audio.resample import resample
from anger.errors import AngerError
from anger.simulation.band import TELEPHONE_SAMPLE_RATE

_AMR_DELAY_SAMPLES = 40
_AMR_MODE_4_75_KBPS, _AMR_MODE_12_2_KBPS = 0, 7
_AMR_FRAME_SAMPLES = 160
_FFMPEG_PADDING_SAMPLES = 1152  # two MP3 frames: more than the delay, and enough to demultiplex
_SOX_PCM = ["-t", "s16", "-r", str(TELEPHONE_SAMPLE_RATE), "-c", "1", "-"]


def apply_codec(samples: np.ndarray, codec: str) -> np.ndarray:
    """Encode and decode (samples,) with `codec`, keeping their length and alignment.

    A signal whose peak exceeds 1 is scaled down, not clipped.
    """
    peak = np.abs(samples).max(initial=1.0)
    pcm = np.rint(samples * (32767 / peak)).astype(np.int16)
    return _CODECS[codec](pcm).astype(np.float32) / 32767


@cache
def check_codec(codec: str) -> None:
    """Raise an `AngerError` if `codec` is unknown or unavailable."""
    if codec not in _CODECS:
        raise AngerError(f"unknown codec {codec!r}: choose from {', '.join(_CODECS)}")
    if codec.startswith("amr"):
        _CODECS[codec](np.zeros(_AMR_FRAME_SAMPLES, np.int16))


def _transcode_libsndfile(subtype: str, pcm: np.ndarray) -> np.ndarray:
    import soundfile

    options = {"samplerate": TELEPHONE_SAMPLE_RATE, "format": "RAW", "subtype": subtype}
    encoded = io.BytesIO()
    soundfile.write(encoded, pcm, **options)
    encoded.seek(0)
    return soundfile.read(encoded, frames=len(pcm), dtype="int16", channels=1, **options)[0]


def _transcode_ffmpeg(
    container_format: str, encoder: str, delay: int, bit_rate: int, pcm: np.ndarray
) -> np.ndarray:
    """`delay` is the part of the codec's delay, in samples, that FFmpeg does not remove."""
    import av

    frame = av.AudioFrame.from_ndarray(
        np.pad(pcm, (0, _FFMPEG_PADDING_SAMPLES))[None], layout="mono"
    )
    frame.sample_rate, frame.pts = TELEPHONE_SAMPLE_RATE, 0
    encoded = io.BytesIO()
    with av.open(encoded, "w", container_format) as output:
        stream = output.add_stream(encoder, TELEPHONE_SAMPLE_RATE, layout="mono", bit_rate=bit_rate)
        assert isinstance(stream, av.AudioStream)
        output.mux([*stream.encode(frame), *stream.encode(None)])
    encoded.seek(0)
    with av.open(encoded, "r", container_format) as source:
        frames = list(source.decode(audio=0))
    decoded = np.concatenate([frame.to_ndarray()[0] for frame in frames])  # floats in ±1
    decoded = resample(decoded, frames[0].sample_rate, TELEPHONE_SAMPLE_RATE)
    return 32768 * decoded[delay : delay + len(pcm)]


def _transcode_amr(mode: int, pcm: np.ndarray) -> np.ndarray:
    """This uses sox, because PyAV's build of FFmpeg has no AMR encoder."""
    padded = np.pad(pcm, (0, _AMR_DELAY_SAMPLES + _AMR_FRAME_SAMPLES))
    encoded = _run_sox([*_SOX_PCM, "-C", str(mode), "-t", "amr-nb", "-"], padded.tobytes())
    decoded = np.frombuffer(_run_sox(["-t", "amr-nb", "-", *_SOX_PCM], encoded), np.int16)
    return decoded[_AMR_DELAY_SAMPLES : _AMR_DELAY_SAMPLES + len(pcm)]


def _run_sox(arguments: list[str], data: bytes) -> bytes:
    command = ["sox", "--no-dither", *arguments]
    try:
        return subprocess.run(command, input=data, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        raise AngerError(
            "the amr codec needs sox with AMR-NB support, which is missing or does not run "
            "(on Debian: apt install sox libsox-fmt-all)"
        ) from error


_transcode_mp3 = partial(_transcode_ffmpeg, "mp3", "libmp3lame", 529)
_transcode_opus = partial(_transcode_ffmpeg, "ogg", "libopus", 1)

_CODECS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gsm": partial(_transcode_libsndfile, "GSM610"),
    "ulaw": partial(_transcode_libsndfile, "ULAW"),
    "alaw": partial(_transcode_libsndfile, "ALAW"),
    "amr": partial(_transcode_amr, _AMR_MODE_12_2_KBPS),
    "amr_4.75kbps": partial(_transcode_amr, _AMR_MODE_4_75_KBPS),
    "mp3_8kbps": partial(_transcode_mp3, 8000),
    "mp3_16kbps": partial(_transcode_mp3, 16_000),
    "opus_6kbps": partial(_transcode_opus, 6000),
    "opus_12kbps": partial(_transcode_opus, 12_000),
    "pcm": lambda pcm: pcm,
}
