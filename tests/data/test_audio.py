import numpy as np
import pytest
import soundfile

from anger.data.audio import read_utterance
from anger.data.utterance import Utterance
from anger.errors import AngerError

RAMP = np.arange(8000, dtype=np.int16)


def write_stereo(tmp_path, right, **fields):
    soundfile.write(tmp_path / "call.wav", np.stack([RAMP, right], axis=1), 8000)
    return Utterance(tmp_path / "call.wav", "call.wav", "anger", True, **fields)


def test_read_utterance_selects_segment_and_channel(tmp_path):
    samples, rate = read_utterance(write_stereo(tmp_path, -RAMP, start=0.25, end=0.5, channel=2))
    assert rate == 8000
    np.testing.assert_array_equal(samples * 32768, -RAMP[2000:4000])


def test_read_utterance_accepts_identical_channels(tmp_path):
    np.testing.assert_array_equal(read_utterance(write_stereo(tmp_path, RAMP))[0] * 32768, RAMP)


def test_read_utterance_accepts_copies_that_differ_by_codec_noise(tmp_path):
    noisy = RAMP + np.random.default_rng(0).integers(-8, 9, len(RAMP), np.int16)
    np.testing.assert_array_equal(read_utterance(write_stereo(tmp_path, noisy))[0] * 32768, RAMP)


def test_read_utterance_enforces_duration_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("anger.audio.decode.MAX_UTTERANCE_MINUTES", 0.01)
    with pytest.raises(AngerError, match="call.wav: .*over the limit"):
        read_utterance(write_stereo(tmp_path, RAMP))


def test_read_utterance_rejects_different_channels(tmp_path):
    with pytest.raises(AngerError, match="call.wav: .*add a `channel` column"):
        read_utterance(write_stereo(tmp_path, -RAMP))


@pytest.mark.parametrize("channel", [0, 3])
def test_read_utterance_rejects_missing_channel(tmp_path, channel):
    with pytest.raises(AngerError, match=f"no channel {channel}"):
        read_utterance(write_stereo(tmp_path, -RAMP, channel=channel))
