import json

import numpy as np
import pytest
import safetensors.torch
import soundfile
import torch

import anger
from anger.audio.resample import resample
from anger.data.audio import read_utterance
from anger.data.demo import create_demo_corpus
from anger.models.detector import Detector
from anger.models.serialization import load_model, serialise_model
from tests.compatibility.test_format_1 import FIXTURES
from tests.helpers import create_demo_rows, read_metrics, read_scores, run_fast, write_manifest


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return run_fast("train", tmp_path_factory.mktemp("model")) / "model.safetensors"


def read_header(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()["anger"]


def write_edited_copy(source, destination, old, new):
    assert old in read_header(source)
    header = {"anger": read_header(source).replace(old, new)}
    safetensors.torch.save_file(safetensors.torch.load_file(source), destination, header)
    return destination


@pytest.mark.parametrize("experiment", ["pohjalainen2013", "neiberg2008_gmm", "neiberg2008_lda"])
def test_loaded_model_matches_evaluate_for_any_batch(experiment, tmp_path):
    path = run_fast("train", tmp_path, f"experiment={experiment}") / "model.safetensors"
    run_fast("evaluate", tmp_path, f"model={path}")
    assert "trained on these speakers" in read_metrics(tmp_path)["notes"][0]
    detector = load_model(path)
    clips = [
        torch.from_numpy(resample(*read_utterance(utterance), detector.sample_rate))
        for utterance in create_demo_corpus()[:9]
    ]
    padded = torch.nn.utils.rnn.pad_sequence(clips, batch_first=True, padding_value=0.7)
    batched = detector(padded, torch.tensor([len(clip) for clip in clips]))
    np.testing.assert_allclose(batched, torch.cat([detector(x[None]) for x in clips]), atol=1e-3)
    np.testing.assert_allclose(batched, read_scores(tmp_path)[:9], atol=1e-3)


def test_header_has_no_path_or_speaker_id(model_path):
    utterance = create_demo_corpus()[0]
    assert str(utterance.path.parent) not in read_header(model_path)
    assert json.dumps(utterance.speaker) not in read_header(model_path)


def test_header_pins_the_pretrained_weights(tmp_path):
    (tmp_path / "model").write_bytes(serialise_model(load_model("accurate")))
    frontend = json.loads(read_header(tmp_path / "model"))["detector"]["branches"]["encoder"][
        "frontend"
    ]
    assert len(frontend["revision"]) == 40
    assert len(frontend["digest"]) >= 64


def test_wideband_model_refuses_narrowband_audio(model_path, tmp_path):
    rows = create_demo_rows()
    soundfile.write(tmp_path / "phone.wav", np.sin(np.arange(8000)) / 2, 8000)
    rows[0]["path"] = "phone.wav"
    with pytest.raises(SystemExit, match="phone.wav.*8000 Hz is below"):
        run_fast(
            "evaluate", tmp_path, f"model={model_path}", *write_manifest(tmp_path / "m.csv", rows)
        )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 99', "upgrade"),
        ('"lp_mfcc"', '"os.system"', "unknown frontend.kind"),
        ('"kind": "gmm"', '"kind": "gmm", "_target_": "os.system"', "unknown key"),
        ('"components": 4', '"components": 4000000000', "components"),
        ('"components": 4', '"components": 5', "damaged"),
    ],
)
def test_invalid_header_is_refused(model_path, tmp_path, old, new, message):
    with pytest.raises(anger.AngerError, match=message):
        load_model(write_edited_copy(model_path, tmp_path / "model", old, new))


@pytest.mark.parametrize("size", [0, 100, -10])
def test_truncated_file_is_refused(model_path, tmp_path, size):
    (tmp_path / "model").write_bytes(model_path.read_bytes()[:size])
    with pytest.raises(anger.AngerError, match="damaged"):
        load_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("description", "name", "labels"),
    [
        ("anger (16)", "angry", None),
        ("sadness (1,024), low (mood) (3)", "sadness/low (mood)", ["sadness", "low (mood)"]),
        ("angry (9), upset (7)", "angry", ["angry", "upset"]),
    ],
)
def test_format_1_target_is_recovered_from_the_provenance(description, name, labels, tmp_path):
    source = FIXTURES / "gmm.safetensors"
    detector = load_model(write_edited_copy(source, tmp_path / "model", "anger (16)", description))
    assert (detector.target_name, detector.target_labels) == (name, labels)


def test_format_1_linear_model_of_frame_level_features_loads(tmp_path):
    backend = {"kind": "logistic", "pooling": "endpoints"}
    detector = Detector(8000, {"a": {"frontend": {"kind": "mfcc"}, "backend": backend}})
    tensors = {
        name: x
        for name, x in detector.state_dict().items()
        if not name.endswith(("bounds", "baseline"))
    }
    del backend["pooling"]
    header = json.dumps({"format": 1, "detector": detector.config, "provenance": {}})
    safetensors.torch.save_file(tensors, tmp_path / "model", {"anger": header})
    assert load_model(tmp_path / "model").branches[0].backend.pooling == "endpoints"
