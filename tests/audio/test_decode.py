import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import soundfile

from anger.audio import decode, track
from anger.audio.decode import AudioInfo, check_segment_length, probe_audio, read_audio, read_blocks
from anger.errors import AngerError
from tests.audio_formats import FORMATS, LOSSLESS, LOSSY, convert_audio

RATE = 8000
SECONDS = 10


def compute_rms(samples):
    return np.sqrt(np.mean(samples**2))


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A chirp, so that all segments differ: its path and its samples."""
    time = np.arange(SECONDS * RATE) / RATE
    pcm = (12_000 * np.sin(2 * np.pi * (300 * time + 30 * time**2))).astype(np.int16)
    path = tmp_path_factory.mktemp("formats") / "original.wav"
    soundfile.write(path, pcm, RATE)
    return path, pcm / np.float32(32768)


@pytest.fixture(scope="module")
def convert_original(original):
    return partial(convert_audio, original[0])


@pytest.mark.parametrize("name", LOSSLESS)
def test_read_audio_decodes_lossless_formats_exactly(convert_original, original, name):
    samples, rate = read_audio(convert_original(name))
    assert (rate, samples.dtype) == (RATE, np.float32)
    np.testing.assert_array_equal(samples, original[1][None])


@pytest.mark.parametrize("name", LOSSY)
def test_read_audio_keeps_duration_level_and_pitch_of_lossy_formats(
    convert_original, original, name
):
    (samples,), rate = read_audio(convert_original(name))
    assert len(samples) / rate == pytest.approx(SECONDS, abs=0.26)
    assert compute_rms(samples) == pytest.approx(compute_rms(original[1]), rel=0.25)
    sixth_second = samples[5 * rate : 6 * rate]
    assert 600 <= np.abs(np.fft.rfft(sixth_second)).argmax() <= 660


@pytest.mark.parametrize("name", FORMATS)
def test_read_audio_segment_equals_slice_of_whole_file(convert_original, name):
    whole, rate = read_audio(convert_original(name))
    assert probe_audio(convert_original(name)) == AudioInfo(rate, 1, whole.shape[1] / rate)
    rng = np.random.default_rng(0)
    for start in [0, 0.3, 0.51, *rng.uniform(0, SECONDS - 1, 4)]:
        end = start + rng.uniform(0.05, 1)
        segment = read_audio(convert_original(name), start, end)[0]
        expected = whole[:, round(start * rate) : round(end * rate)]
        assert segment.shape == expected.shape
        # A shift of one sample would differ by over 0.01, even at 48 kHz.
        assert compute_rms(segment - expected) <= (0 if name in LOSSLESS else 0.005)


@pytest.mark.parametrize("name", [name for name in FORMATS if not name.endswith(".m4a")])
def test_read_audio_reads_truncated_file_to_its_end(convert_original, tmp_path, name):
    data, truncated = convert_original(name).read_bytes(), tmp_path / name
    truncated.write_bytes(data[: len(data) * 2 // 3 | 1])
    samples, rate = read_audio(truncated)
    assert 4 < probe_audio(truncated).seconds == samples.shape[1] / rate < 8
    np.testing.assert_array_equal(
        samples[:, :-rate], read_audio(convert_original(name))[0][:, : samples.shape[1] - rate]
    )


def test_read_audio_seeks_to_segment_start(convert_original, monkeypatch):
    decoded, convert_frame = [], track._convert_frame
    monkeypatch.setattr(
        track, "_convert_frame", lambda f: decoded.append(f.samples) or convert_frame(f)
    )
    for name in ["pcm24.wav", "a.flac", "ima.wav"]:
        decoded.clear()
        read_audio(convert_original(name), 8, 8.5)
        assert 0 < sum(decoded) < 2 * RATE


@pytest.mark.parametrize("name", ["call 12:30 [Müller], #1.wav", "bare", "is-wav.mp3", "A.WAV"])
def test_read_audio_ignores_file_name(original, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copy(original[0], name)
    np.testing.assert_array_equal(read_audio(name)[0][0], original[1])


@pytest.mark.parametrize("length", [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\0\xf0\xff\x7f"])
def test_read_audio_accepts_wav_with_placeholder_size(original, tmp_path, length):
    data = original[0].read_bytes()
    (tmp_path / "a.wav").write_bytes(data[:4] + length + data[8:40] + length + data[44:])
    np.testing.assert_array_equal(read_audio(tmp_path / "a.wav")[0][0], original[1])
    assert probe_audio(tmp_path / "a.wav").seconds == SECONDS


def test_read_audio_accepts_non_utf8_tags(original, tmp_path):
    data, tag = original[0].read_bytes(), b"LIST\x14\0\0\0INFOINAM\x08\0\0\0M\xfcller\0\0"
    (tmp_path / "a.wav").write_bytes(data[:36] + tag + data[36:])
    np.testing.assert_array_equal(read_audio(tmp_path / "a.wav")[0][0], original[1])


@pytest.mark.parametrize(("name", "channels"), [("a.wav", 2), ("a.flac", 8), ("a.wav", 32)])
def test_read_audio_keeps_channel_order(tmp_path, name, channels):
    pcm = np.random.default_rng(0).integers(-9999, 9999, (900, channels), dtype=np.int16)
    soundfile.write(tmp_path / name, pcm, RATE)
    np.testing.assert_array_equal(read_audio(tmp_path / name)[0], pcm.T / 32768)


def test_read_blocks_concatenate_to_whole_file(original):
    blocks = [block for block, _ in read_blocks(original[0])]
    assert len(blocks) > 1
    np.testing.assert_array_equal(np.concatenate(blocks, axis=1)[0], original[1])


def test_read_audio_is_thread_safe(convert_original):
    paths = [convert_original("a.mp3"), convert_original("a.flac"), convert_original("a.opus")] * 3
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda path: read_audio(path, 2, 3)[0], paths))
    for path, samples in zip(paths, results, strict=True):
        np.testing.assert_array_equal(samples, read_audio(path, 2, 3)[0])


@pytest.mark.parametrize("read", [read_audio, probe_audio])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (30, "truncated"),
        (44, "no samples"),
        (b"<html>Sign in</html>", "not audio"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nreal.wav\n#EXT-X-ENDLIST\n", "not audio"),
        (b"ffconcat version 1.0\nfile real.wav\n", "not audio"),
        (None, "No such file"),
    ],
)
def test_decoding_error_names_file_and_cause(original, tmp_path, read, content, cause):
    shutil.copy(original[0], tmp_path / "real.wav")
    if isinstance(content, int):
        content = original[0].read_bytes()[:content]
    if content is not None:
        (tmp_path / "bad.wav").write_bytes(content)
    with pytest.raises(AngerError, match=f"bad.wav: .*{cause}"):
        read(tmp_path / "bad.wav")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_read_audio_rejects_nonfinite_samples(tmp_path, value):
    soundfile.write(tmp_path / "a.wav", [0.1] * 500 + [value], RATE, subtype="FLOAT")
    with pytest.raises(AngerError, match="a.wav: .*NaN or infinite"):
        read_audio(tmp_path / "a.wav")


def test_read_audio_rejects_invalid_adpcm_blocks(convert_original, tmp_path):
    data = bytearray(convert_original("ima.wav").read_bytes())
    data[9000:12000] = b"\x7f" * 3000
    (tmp_path / "a.wav").write_bytes(data)
    with pytest.raises(AngerError, match="a.wav: .*damaged"):
        read_audio(tmp_path / "a.wav")


def test_probe_audio_rejects_multiple_tracks(convert_original):
    with pytest.raises(AngerError, match="two.mka: has 2 audio tracks"):
        probe_audio(convert_original("two.mka", "-map 0 -map 0 -c:a flac"))


@pytest.mark.parametrize(
    ("start", "end", "cause"),
    [(11, None, "ends before"), (9, 11, "ends at 10.00"), (2, 1, "no segm"), (-1, 1, "no segm")],
)
def test_read_audio_rejects_segment_outside_file(original, start, end, cause):
    with pytest.raises(AngerError, match=cause):
        read_audio(original[0], start, end)


def test_read_audio_accepts_rounded_end(original):
    assert read_audio(original[0], 9, 10.02)[0].shape == (1, RATE)


@pytest.mark.parametrize(
    ("channels", "rate", "cause"), [(33, RATE, "33 channels"), (1, 100, "100 Hz"), (1, 10**6, "Hz")]
)
def test_probe_audio_enforces_channel_and_rate_limits(tmp_path, channels, rate, cause):
    soundfile.write(tmp_path / "a.wav", np.zeros((99, channels)), rate)
    with pytest.raises(AngerError, match=cause):
        probe_audio(tmp_path / "a.wav")


@pytest.mark.parametrize(
    "limit", [(track, "MAX_HOURS", 0.002), (decode, "MAX_SEGMENT_SAMPLES", 70_000)]
)
def test_read_audio_enforces_length_limits(original, monkeypatch, limit):
    monkeypatch.setattr(*limit)
    with pytest.raises(AngerError, match="longer than|too many"):
        read_audio(original[0])


@pytest.mark.parametrize(
    ("rate", "channel_count", "max_seconds"), [(8000, 1, 1800), (48_000, 2, 1800), (96_000, 8, 349)]
)
def test_check_segment_length_enforces_duration_and_sample_limits(rate, channel_count, max_seconds):
    info = AudioInfo(rate, channel_count, 19 * 3600)
    check_segment_length("a.wav", max_seconds, info)
    for seconds in [max_seconds + 1, info.seconds]:
        with pytest.raises(AngerError, match=f"a.wav: .*limit of {max_seconds:,} s"):
            check_segment_length("a.wav", seconds, info)


@pytest.mark.parametrize("suffix", [".gsm", ".ulaw", ".sln16", ".vox", ".g722"])
@pytest.mark.parametrize(
    "name", ["pcm24.wav", "gsm.wav", "a.au", "a.aiff", "a.flac", "a.mp3", "a.opus", "aac.m4a"]
)
def test_read_audio_prefers_header_to_suffix(convert_original, tmp_path, name, suffix):
    renamed = shutil.copy(convert_original(name), tmp_path / f"call{suffix}")
    np.testing.assert_array_equal(read_audio(renamed)[0], read_audio(convert_original(name))[0])


def test_read_audio_decodes_vox_like_sox(convert_original):
    decoded = convert_audio(convert_original("a.vox"), "from-vox.wav", "sox -e signed -b 16")
    np.testing.assert_allclose(
        read_audio(convert_original("a.vox"))[0], read_audio(decoded)[0], atol=0.03
    )


@pytest.mark.parametrize("name", ["gap.webm", "gap.opus", "gap.m4a"])
def test_decoding_fills_timestamp_gap_with_silence(convert_original, name):
    path = convert_original(
        name, "-ar 16000 -af asetpts=PTS+gte(T\\,5)*6.8/TB -compression_level 0"
    )
    (samples,), rate = read_audio(path)
    assert probe_audio(path).seconds == len(samples) / rate == pytest.approx(16.8, abs=0.1)
    assert not samples[round(6.2 * rate) : round(11.7 * rate)].any()
    assert 720 <= np.abs(np.fft.rfft(samples[round(13.8 * rate) :][:rate])).argmax() <= 780
    assert max(block.size for block, _ in read_blocks(path)) < 2**17
    for start, end in [(1, 2), (4, 7), (7, 8), (4, 14), (10, 13), (12.8, 14), (15, 16)]:
        expected = samples[round(start * rate) : round(end * rate)]
        np.testing.assert_allclose(read_audio(path, start, end)[0][0], expected, atol=0.02)


@pytest.mark.parametrize("name", ["a.opus", "opus.webm"])
def test_decoding_continues_after_timestamps_restart(convert_original, tmp_path, name):
    (tmp_path / name).write_bytes(2 * convert_original(name).read_bytes())
    (samples,), rate = read_audio(tmp_path / name)
    assert probe_audio(tmp_path / name).seconds == len(samples) / rate > 1.99 * SECONDS
    np.testing.assert_array_equal(
        read_audio(tmp_path / name, 12, 13)[0][0], samples[12 * rate : 13 * rate]
    )


def test_read_audio_equals_libsndfile_on_real_speech(real_data):
    for path in sorted((real_data / "emodb" / "wav").iterdir())[::20]:
        expected, rate = soundfile.read(path, dtype="float32")
        assert read_audio(path)[1] == rate
        np.testing.assert_array_equal(read_audio(path)[0][0], expected)
