import numpy as np
import pytest
import soundfile
import torch

import anger
from anger.audio.decode import read_audio
from anger.audio.resample import resample
from anger.models.serialization import SHIPPED_MODELS, load_model, locate_model
from anger.simulation.line_sounds import LINE_SOUNDS
from benchmarks.speech_data import MUSIC_DIRECTORY, TEST_MUSIC, apply_gsm, read_music
from tests.audio_formats import LOSSLESS, LOSSY, convert_audio
from tests.helpers import ROOT, read_metrics, run_cli_in_process

ANGRY, NEUTRAL = "03a01Wa", "03a01Nc"


@pytest.fixture(scope="module", params=SHIPPED_MODELS)
def detector(request, real_data):
    """Depends on `real_data`, so that a default test run does not download the encoder."""
    return anger.load(request.param, "cpu")


@pytest.fixture(scope="module")
def hold_music():
    """The tracks that chose no setting, in clips of 10 s, clean and through GSM."""
    clips = read_music(TEST_MUSIC)
    return [*clips, *map(apply_gsm, clips)]


def read_narrowband(real_data, name):
    channels, rate = read_audio(real_data / "emodb" / "wav" / f"{name}.wav")
    return 0.7 * resample(channels[0], rate, 8000)


@pytest.mark.parametrize(("name", "megabytes"), [("compact", 2), ("accurate", 20)])
def test_shipped_model_meets_size_limit_and_prints_info(name, megabytes, capsys):
    assert locate_model(name).stat().st_size < megabytes * 1e6
    run_cli_in_process("info", name)
    assert "takes audio from 8000 Hz up" in capsys.readouterr().out


def test_format_1_compact_model_matches_reference_score():
    """Front-end constants are not stored in the model file, so changing them alters scores."""
    time = torch.arange(8000) / 8000
    waveform = torch.sin(2 * torch.pi * (150 * time + 40 * time**2)).sign() * torch.sin(9 * time)
    model = load_model(ROOT / "tests/compatibility/format_1/shipped_compact.safetensors")
    score = model.score(lambda frontend: frontend(0.05 * waveform[None]), 1)
    assert score.item() == pytest.approx(-3.745, abs=0.05)


@pytest.mark.parametrize("recording", [ANGRY, NEUTRAL])
def test_score_is_stable_across_file_formats(detector, real_data, recording, tmp_path):
    source = tmp_path / "source.wav"
    soundfile.write(source, read_narrowband(real_data, recording), 8000)
    expected = detector.detect(source)
    assert expected.angry == (recording == ANGRY)
    for name in LOSSLESS:
        assert detector.detect(convert_audio(source, name)).score == expected.score, name
    for name in LOSSY:
        result = detector.detect(convert_audio(source, name))
        assert result.angry == expected.angry, name
        assert result.score == pytest.approx(expected.score, abs=1), name


@pytest.mark.parametrize("recording", [ANGRY, NEUTRAL])
def test_score_is_stable_under_gain_and_padding(detector, real_data, recording):
    samples = read_narrowband(real_data, recording)
    expected = detector.detect(samples, 8000).score
    assert detector.detect(samples / 10, 8000).score == pytest.approx(expected, abs=0.01)
    assert detector.detect(np.pad(samples, 16000), 8000).score == pytest.approx(expected, abs=0.3)


def test_shipped_model_does_not_flag_polite_calls(detector, real_data):
    calls = [detector.detect(path) for path in (real_data / "calls").glob("*.wav")]
    assert calls and not any(call.angry for call in calls)
    assert np.mean([turn.angry for call in calls for turn in call.turns]) < 0.05


def test_shipped_model_reports_no_speech_for_line_sounds(detector):
    for sound in LINE_SOUNDS.values():
        assert detector.detect(sound(5, np.random.default_rng(0)), 8000).status == "no_speech"


@pytest.mark.skipif(not MUSIC_DIRECTORY.is_dir(), reason="needs asterisk-moh-opsound-wav")
def test_shipped_model_does_not_flag_hold_music(detector, hold_music):
    """Every clip is a call, so that each has the start of a stream, where most false turns are."""
    assert not any(turn.angry for x in hold_music for turn in detector.detect(x, 8000).turns)


def test_stream_matches_detect_on_real_call(detector, real_data):
    path = min((real_data / "calls").glob("*.wav"))
    (samples,), rate = read_audio(path)
    stream = detector.stream(rate)
    packets = np.split(samples, range(160, len(samples), 160))
    turns = [turn for packet in packets for turn in stream.feed(packet)] + stream.close()
    expected = detector.detect(path).turns
    assert [(t.start, t.end) for t in turns] == [(t.start, t.end) for t in expected] != []
    np.testing.assert_allclose([t.score for t in turns], [t.score for t in expected], atol=2e-3)


def test_compact_experiment_trains_on_demo_corpus(tmp_path):
    settings = ["experiment=compact", "augment.copies=1", "folds=holdout"]
    run_cli_in_process("evaluate", *settings, f"output_dir={tmp_path}")
    assert read_metrics(tmp_path)["mean_eer"] < 0.3
