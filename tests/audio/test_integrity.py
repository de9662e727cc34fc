"""Files that FFmpeg alone would read in part, with no error."""

import io

import numpy as np
import pytest
import soundfile

from anger.audio.decode import probe_audio, read_audio
from anger.errors import AngerError
from tests.audio_formats import convert_audio

RATE = 8000
PCM = np.random.default_rng(0).normal(0, 5000, 22 * RATE + 1).astype(np.int16)
CONTAINERS = [
    ("WAV", "PCM_16"),
    ("WAV", "PCM_U8"),
    ("WAV", "ULAW"),
    ("WAV", "FLOAT"),
    ("WAVEX", "PCM_24"),
    ("RF64", "PCM_16"),
    ("W64", "PCM_16"),
    ("AIFF", "PCM_16"),
    ("AIFF", "ULAW"),
    ("CAF", "PCM_16"),
    ("AU", "PCM_16"),
    ("NIST", "PCM_16"),
]
COMPRESSED = {
    "a.flac": "-c:a flac",
    "a.ogg": "-c:a libvorbis",
    "a.opus": "-compression_level 0",
    "a.webm": "-compression_level 0",
    "live.webm": "-compression_level 0 -live 1",
    "a.wma": "-b:a 64k",
    "a.mp3": "-b:a 32k",
    "a.m4a": "-c:a aac",
}
LIST_CHUNK = b"LIST\x12\0\0\0INFOINAM\x06\0\0\0calls\0"


def encode_pcm(pcm, container="WAV", subtype="PCM_16"):
    buffer = io.BytesIO()
    soundfile.write(buffer, pcm, RATE, subtype, format=container)
    return buffer.getvalue()


def decode_bytes(data, path):
    path.write_bytes(data)
    return read_audio(path)[0]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("integrity") / "original.wav"
    path.write_bytes(encode_pcm(PCM[: 8 * RATE]))
    return path


@pytest.mark.parametrize(("container", "subtype"), CONTAINERS)
def test_read_audio_reads_samples_after_stale_declared_size(tmp_path, container, subtype):
    path, complete = tmp_path / "call", encode_pcm(PCM[:-1], container, subtype)
    expected = decode_bytes(complete, path)
    early = encode_pcm(PCM[: 10 * RATE], container, subtype)
    np.testing.assert_array_equal(decode_bytes(early + complete[len(early) :], path), expected)
    assert probe_audio(path).seconds == 22
    np.testing.assert_array_equal(read_audio(path, 20, 21)[0], expected[:, 20 * RATE : 21 * RATE])


@pytest.mark.parametrize(
    "trailer",
    [
        LIST_CHUNK,
        LIST_CHUNK + b"id3 \x0a\0\0\0ID3\4\0\0\0\0\0\0",
        LIST_CHUNK[:-5],
        b"_PMX\3\0\0\0xmp\0" + LIST_CHUNK + b"\xff" * 99,
        b"levl\4\0\0\0abcd",
        b"TAG" + b"title".ljust(125),
        bytes(4096),
    ],
    ids=["list", "id3", "truncated", "junk", "unknown", "id3v1", "zeros"],
)
@pytest.mark.parametrize("is_padded", [True, False])
def test_read_audio_excludes_trailing_metadata(tmp_path, trailer, is_padded):
    data = encode_pcm(PCM, subtype="ULAW")  # its data chunk has an odd size
    expected = decode_bytes(data, tmp_path / "a.wav")
    data = data if is_padded else data[:-1]
    np.testing.assert_array_equal(decode_bytes(data + trailer, tmp_path / "a.wav"), expected)


def test_read_audio_rejects_concatenated_wav_files(tmp_path):
    with pytest.raises(AngerError, match="a.wav: a second file starts at byte 352,046"):
        decode_bytes(2 * encode_pcm(PCM), tmp_path / "a.wav")


@pytest.mark.parametrize("start_percent", [20, 45, 70])
@pytest.mark.parametrize("name", COMPRESSED)
def test_read_audio_rejects_zeroed_range(original, tmp_path, name, start_percent):
    data = bytearray(convert_audio(original, name, COMPRESSED[name]).read_bytes())
    start, length = len(data) * start_percent // 100, len(data) // 10
    data[start : start + length] = bytes(length)
    with pytest.raises(AngerError, match=f"{name}: the audio is damaged"):
        decode_bytes(data, tmp_path / name)


@pytest.mark.parametrize("start", [1000, 18_000, 36_000])
def test_read_audio_rejects_flac_with_damaged_first_frames(tmp_path, start):
    data = bytearray(encode_pcm(PCM, "FLAC"))
    data[start : start + 19_000] = bytes(19_000)
    with pytest.raises(AngerError, match="a.flac: the audio is damaged"):
        decode_bytes(data, tmp_path / "a.flac")


def test_read_audio_accepts_flac_cut_without_reencoding(original):
    path = convert_audio(
        convert_audio(original, "a.flac", "-c:a flac"), "cut.flac", "-ss 3 -c copy"
    )
    (samples,), _ = read_audio(path)
    assert len(samples) == pytest.approx(5 * RATE, abs=1000)
    np.testing.assert_array_equal(samples * 32768, PCM[: 8 * RATE][-len(samples) :])


@pytest.mark.parametrize("name", [name for name in COMPRESSED if name != "a.m4a"])
def test_read_audio_accepts_truncation_at_any_byte(original, tmp_path, name):
    data = convert_audio(original, name, COMPRESSED[name]).read_bytes()
    for size in np.random.default_rng(0).integers(len(data) // 2, len(data), 6):
        for preallocated in [b"", bytes(5000)]:
            assert decode_bytes(data[:size] + preallocated, tmp_path / name).size > 2 * RATE


@pytest.mark.parametrize("name", ["a.flac", "a.ogg", "a.opus", "a.webm", "a.wma"])
def test_read_audio_ignores_appended_id3_tag(original, tmp_path, name):
    path = convert_audio(original, name, COMPRESSED[name])
    tagged = path.read_bytes() + b"TAG" + b"title".ljust(124, b"\0") + b"\xff"
    np.testing.assert_array_equal(decode_bytes(tagged, tmp_path / name), read_audio(path)[0])
