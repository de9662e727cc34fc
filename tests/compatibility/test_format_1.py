"""Models and checkpoints of format 1 keep their scores."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

import anger
from anger.features.whisper.frontend import WhisperFrontEnd
from anger.models.detector import NO_SPEECH_SCORE
from anger.models.serialization import load_model
from examples.demo_calls import CALLS, create_demo_call
from tests.helpers import read_scores, run_cli_in_process

FIXTURES = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


def evaluate_model(model, output_directory, *overrides):
    arguments = [f"model={model}", *EXPECTED["corpus"], *overrides]
    run_cli_in_process("evaluate", *arguments, f"output_dir={output_directory}")
    return read_scores(output_directory)


@pytest.fixture(params=["compact", "accurate float32", "accurate auto"])
def shipped_model(request, monkeypatch):
    """The name of a model that format 1 shipped, and the tolerance of its scores.

    `auto` is int8 on most processors.
    """
    name, _, precision = request.param.partition(" ")
    if name == "accurate":
        request.getfixturevalue("real_data")  # a plain test run downloads no encoder
    if precision == "float32":
        monkeypatch.setattr(WhisperFrontEnd, "get_precision", lambda _: "float32")
    return name, 0.25 if precision == "auto" else 0.02


def assert_scores_match_apart_from_vad(scores, expected, tolerance):
    """Format 1 had another VAD, which gave a few utterances other boundaries.

    About three quarters keep their samples and so their scores. As measured, 95% of the scores
    are within 0.27, and the largest difference is 1.46.
    """
    errors = np.abs(np.subtract(scores, expected))
    assert np.quantile(errors, 0.6) < tolerance
    assert np.quantile(errors, 0.95) < 0.3 + tolerance
    assert errors.max() < 1.75


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_stored_model_keeps_its_scores(name, tmp_path):
    path, expected = FIXTURES / f"{name}.safetensors", EXPECTED["models"][name]["scores"]
    scores = evaluate_model(path, tmp_path)
    if load_model(path).speech_only:
        assert_scores_match_apart_from_vad(scores, expected, 0.01)
    else:
        np.testing.assert_allclose(scores, expected, atol=0.01)


@pytest.mark.parametrize("channel", ["clean", "telephone"])
def test_shipped_model_keeps_its_utterance_scores(shipped_model, channel, tmp_path):
    name, tolerance = shipped_model
    scores = evaluate_model(
        FIXTURES / f"shipped_{name}.safetensors", tmp_path, f"channel={channel}"
    )
    expected = np.array(EXPECTED["shipped"][name][channel])
    # Evaluation now has detection's VAD, which misses 2% of the synthetic voices through GSM.
    has_speech = scores != NO_SPEECH_SCORE
    assert (~has_speech).sum() <= (2 if channel == "telephone" else 0)
    assert_scores_match_apart_from_vad(scores[has_speech], expected[has_speech], tolerance)


def test_shipped_model_keeps_its_turns(shipped_model, tmp_path):
    model, tolerance = shipped_model
    detector, turns, expected = anger.load(FIXTURES / f"shipped_{model}.safetensors", "cpu"), [], []
    for seed, (name, emotions) in enumerate(CALLS.items()):
        soundfile.write(tmp_path / name, create_demo_call(emotions, seed)[0].T, 8000)
        result = detector.detect(tmp_path / name)
        turns += [[turn.channel, turn.start, turn.end, turn.score] for turn in result.turns]
        expected += EXPECTED["shipped"][model]["turns"][name]
    actual, expected = np.array(turns), np.array(expected)
    np.testing.assert_array_equal(actual[:, 0], expected[:, 0])
    assert np.quantile(np.abs(actual - expected)[:, 1:3], 0.95) < 0.07  # two frames of the VAD
    assert_scores_match_apart_from_vad(actual[:, 3], expected[:, 3], tolerance)


@pytest.mark.parametrize("name", EXPECTED["checkpoints"])
def test_paused_checkpoint_resumes_to_the_uninterrupted_scores(name, tmp_path, capsys):
    command, overrides, expected = EXPECTED["checkpoints"][name].values()
    shutil.copytree(FIXTURES / name, tmp_path / command)
    run_cli_in_process(command, *EXPECTED["corpus"], *overrides, f"output_dir={tmp_path}")
    assert "Resuming" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.ckpt"))
    if command == "train":
        evaluate_model(tmp_path / "model.safetensors", tmp_path)
    np.testing.assert_allclose(read_scores(tmp_path), expected, atol=0.01)
