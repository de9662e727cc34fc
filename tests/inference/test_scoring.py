"""Evaluation, calibration, detection, streams and `Detector.forward` share one preprocessing."""

from dataclasses import asdict
from unittest import mock

import numpy as np
import pytest
import soundfile
import torch
import yaml

import anger
from anger.audio.resample import resample
from anger.audio.silero import Silero
from anger.audio.vad_config import VADConfig
from anger.data.audio import read_utterance
from anger.data.demo import create_demo_corpus
from anger.data.utterance import Utterance
from anger.inference.labelled_turns import score_utterances
from anger.models.detector import NO_SPEECH_SCORE, Detector
from anger.models.serialization import load_model
from tests.helpers import ROOT, read_scores, run_fast, write_manifest


@pytest.fixture(scope="module")
def voices():
    return [resample(*read_utterance(item), 8000) for item in create_demo_corpus()[:4]]


def assert_paths_agree(model, clips, rate, directory):
    """Return the clips' scores, which must be the same on every path."""
    paths = [directory / f"{index}.wav" for index in range(len(clips))]
    for path, clip in zip(paths, clips, strict=True):
        soundfile.write(path, clip, rate, "FLOAT")
    emotions = ["anger", "neutral"] * len(paths)
    rows = [{"path": p, "speaker": p.stem, "emotion": emotions[i]} for i, p in enumerate(paths)]
    run_fast("evaluate", directory, f"model={model}", *write_manifest(directory / "m.csv", rows))
    detector, streamed = anger.load(model, "cpu"), []
    for clip in clips:
        stream = detector.stream(rate)
        turns = [turn for packet in np.array_split(clip, 20) for turn in stream.feed(packet)]
        streamed += [turn.score for turn in turns + stream.close()]
    utterances = [Utterance(path, "", "", False) for path in paths]
    scores = {
        "detect": [turn.score for path in paths for turn in detector.detect(path).turns],
        "stream": streamed,
        "calibrate": [
            turn.score for turns in score_utterances(detector.model, utterances) for turn in turns
        ],
    }
    if rate >= detector.model.sample_rate:
        waveforms = [torch.from_numpy(resample(x, rate, detector.model.sample_rate)) for x in clips]
        padded = torch.nn.utils.rnn.pad_sequence(waveforms, batch_first=True, padding_value=0.7)
        scores["forward"] = detector.model(padded, torch.tensor([len(x) for x in waveforms]))
    expected = read_scores(directory)
    for name, actual in scores.items():
        np.testing.assert_allclose(actual, expected, atol=2e-3, err_msg=name)
    return expected


@pytest.mark.parametrize("rate", [8000, 44100])
def test_single_turn_has_the_same_score_on_every_path(call_model, voices, rate, tmp_path):
    clips = [resample(np.pad(x, 3001 * index), 8000, rate) for index, x in enumerate(voices)]
    assert_paths_agree(call_model, clips, rate, tmp_path)


@pytest.mark.parametrize("rate", [8000, 16000])
def test_default_model_has_the_same_score_on_every_path(real_data, rate, tmp_path):
    paths = [real_data / "emodb" / "wav" / f"{name}.wav" for name in ("03a01Wa", "03a01Nc")]
    clips = [np.pad(resample(*soundfile.read(path), rate), rate) for path in paths]
    assert_paths_agree("accurate", clips, rate, tmp_path)


def test_stored_vad_config_applies_on_every_path(voices, tmp_path):
    settings = ["detector.speech_only=true", "detector.vad.trim_db=6", "channel=telephone"]
    model = run_fast("train", tmp_path / "train", *settings) / "model.safetensors"
    detector = load_model(model)
    assert detector.vad == VADConfig(trim_db=6)
    scores = assert_paths_agree(model, voices, 8000, tmp_path)
    detector.vad = VADConfig()
    assert detector(torch.from_numpy(voices[0])[None]).item() != pytest.approx(scores[0], abs=0.01)


def test_hydra_defaults_equal_vad_config_defaults():
    values = yaml.safe_load((ROOT / "conf" / "config.yaml").read_text())["detector"]["vad"]
    assert values == asdict(VADConfig())


def test_forward_ignores_padding_and_marks_rows_without_speech(call_model, voices):
    model, voice = load_model(call_model), torch.from_numpy(voices[0])
    padded = torch.nn.functional.pad(voice, (16000, 16000))
    scores = model(torch.stack([torch.zeros_like(padded), padded]))
    assert scores.tolist() == pytest.approx([NO_SPEECH_SCORE, model(voice[None]).item()], abs=0.05)
    assert model(torch.zeros(2, 0)).tolist() == [NO_SPEECH_SCORE] * 2


def test_forward_rejects_nan(call_model, voices):
    with pytest.raises(anger.AngerError, match="NaN"):
        load_model(call_model)(torch.from_numpy(np.insert(voices[0], 5000, np.nan))[None])


def test_forward_has_gradients_for_speech_only(call_model, voices):
    waveforms = torch.from_numpy(np.pad(voices[0], 8000))[None].requires_grad_()
    load_model(call_model)(waveforms).sum().backward()
    assert waveforms.grad[0, 8000:-8000].abs().sum() > 0 == waveforms.grad[0, :7000].abs().sum()


def test_multiclass_forward_gives_a_row_without_speech():
    branches = {"a": {"frontend": {"kind": "mfcc"}, "backend": {"kind": "logistic"}}}
    model = Detector(8000, branches, speech_only=True, class_names=["a", "b", "c"])
    assert model(torch.zeros(1, 8000)).tolist() == [[NO_SPEECH_SCORE] * 3]


def test_detect_analyses_each_frame_once(call_model, voices):
    detector, compute_spectra = anger.load(call_model), Silero.compute_spectra
    with mock.patch.object(Silero, "compute_spectra", autospec=True) as spy:
        spy.side_effect = compute_spectra
        assert detector.detect(voices[0], 8000).turns
    assert sum(len(call.args[1]) for call in spy.call_args_list) == -(-len(voices[0]) // 256)
