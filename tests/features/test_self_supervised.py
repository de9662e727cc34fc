import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from anger.audio.resample import resample
from anger.errors import AngerError
from anger.features import self_supervised
from anger.features.self_supervised import SelfSupervisedFrontEnd
from anger.models.serialization import load_model
from tests.features.transformers_models import WIDTH, create_network, save_network
from tests.features.whisper.checkpoint import RATE, generate_noise
from tests.helpers import run_fast

WAVEFORMS = generate_noise(1, 5000) + 0.05
LARGE_LAYOUT = {"do_stable_layer_norm": True, "feat_extract_norm": "layer", "conv_bias": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_network(create_network("wav2vec2"), tmp_path_factory.mktemp("wav2vec2"))


@pytest.fixture
def model_copy(model, tmp_path):
    return Path(shutil.copytree(model, tmp_path / "copy"))


@pytest.mark.parametrize("model_type", ["wav2vec2", "hubert", "wavlm"])
@pytest.mark.parametrize("is_large", [False, True])
def test_features_match_transformers(tmp_path, model_type, is_large):
    from transformers import Wav2Vec2FeatureExtractor

    network = create_network(model_type, **LARGE_LAYOUT if is_large else {})
    model, extractor = save_network(network, tmp_path), Wav2Vec2FeatureExtractor()
    extractor.do_normalize = is_large
    extractor.save_pretrained(tmp_path)
    inputs = extractor(WAVEFORMS[0].numpy(), sampling_rate=RATE, return_tensors="pt")
    states = network(inputs.input_values, output_hidden_states=True).hidden_states
    for layers, expected in [(None, states[2]), ([3, 1], torch.cat([states[1], states[3]], 2))]:
        actual = SelfSupervisedFrontEnd(RATE, model, layers)(WAVEFORMS)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_pytorch_file_with_head_and_old_names_gives_same_features(model, model_copy):
    tensors = {"lm_head.weight": torch.ones(3), "wav2vec2.masked_spec_embed": torch.ones(WIDTH)}
    for name, tensor in load_file(model_copy / "model.safetensors").items():
        for index, old_name in enumerate(["weight_g", "weight_v"]):
            name = name.replace(f"parametrizations.weight.original{index}", old_name)
        tensors[f"wav2vec2.{name}"] = tensor
    torch.save(tensors, model_copy / "pytorch_model.bin")
    (model_copy / "model.safetensors").unlink()
    actual, expected = (SelfSupervisedFrontEnd(RATE, str(m)) for m in (model_copy, model))
    assert torch.equal(actual(WAVEFORMS), expected(WAVEFORMS))


def test_pytorch_file_with_other_objects_is_rejected(model_copy):
    torch.save({"encoder.weight": Path("a")}, model_copy / "pytorch_model.bin")
    (model_copy / "model.safetensors").unlink()
    with pytest.raises(AngerError, match="not a readable file of tensors"):
        SelfSupervisedFrontEnd(RATE, str(model_copy)).load_weights()


def test_telephone_rate_is_resampled(model):
    expected = SelfSupervisedFrontEnd(RATE, model)(resample(WAVEFORMS[0].numpy(), 8000, RATE)[None])
    torch.testing.assert_close(SelfSupervisedFrontEnd(8000, model)(WAVEFORMS), expected)


def test_long_utterance_is_encoded_in_equal_segments(model, monkeypatch):
    architecture = SelfSupervisedFrontEnd(RATE, model).architecture | {"do_normalize": False}
    frontend = SelfSupervisedFrontEnd(RATE, model, architecture=architecture)
    segments = WAVEFORMS[:, :1680], WAVEFORMS[:, 1600:3280], WAVEFORMS[:, 3200:]
    expected = torch.cat([frontend(segment) for segment in segments], dim=1)
    monkeypatch.setattr(self_supervised, "_MAX_SEGMENT_FRAMES", 6)
    torch.testing.assert_close(frontend(WAVEFORMS), expected)


def test_identity_pins_weights_and_architecture(model_copy):
    frontend = SelfSupervisedFrontEnd(RATE, str(model_copy))
    identity, expected = frontend.get_weights_identity(), frontend(WAVEFORMS)
    (model_copy / "config.json").unlink()
    assert torch.equal(
        SelfSupervisedFrontEnd(RATE, str(model_copy), **identity)(WAVEFORMS), expected
    )
    with pytest.raises(AngerError, match="not the expected weights"):
        SelfSupervisedFrontEnd(RATE, str(model_copy), **identity | {"digest": "0" * 64})(WAVEFORMS)


def test_config_keys_that_select_code_are_dropped(model):
    architecture = SelfSupervisedFrontEnd(RATE, model).architecture
    extended = architecture | {"_attn_implementation": "other", "auto_map": {}}
    assert SelfSupervisedFrontEnd(RATE, model, architecture=extended).architecture == architecture


@pytest.mark.parametrize(
    ("changes", "layers", "message"),
    [
        ({}, [4], "frontend.layers must be an integer from 1 to 3, not 4"),
        ({}, 2, "frontend.layers must be a list"),
        ({"model_type": "whisper"}, None, "one of wav2vec2, hubert, wavlm, not 'whisper'"),
        ({"conv_stride": None}, None, "conv_stride must be a list"),
        ({"intermediate_size": 8}, None, "weights do not match the architecture"),
        ({"num_hidden_layers": 9}, None, "weights do not match the architecture"),
    ],
)
def test_invalid_settings_are_rejected(model_copy, changes, layers, message):
    path = model_copy / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(AngerError, match=message):
        SelfSupervisedFrontEnd(RATE, str(model_copy), layers).load_weights()


def test_missing_extra_is_named(model, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(AngerError, match="needs the transformers extra"):
        SelfSupervisedFrontEnd(RATE, model).load_weights()


@pytest.mark.parametrize(("frontend", "backend"), [("hubert", "gmm"), ("wavlm", "logistic")])
def test_trained_model_loads_and_scores(model, tmp_path, frontend, backend):
    overrides = [f"frontend={frontend}", f"frontend.model={model}", f"backend={backend}"]
    run_fast("train", tmp_path, *overrides, "data.speakers=4", "data.utterances=4", "logger=none")
    detector = load_model(tmp_path / "model.safetensors")
    assert detector.branches[0].frontend.features == WIDTH
    assert detector(WAVEFORMS).isfinite().all()
