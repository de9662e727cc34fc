import copy
import shutil

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file

import anger
from anger.models.detector import Detector
from anger.models.serialization import load_model, save_model
from tests.features.transformers_models import create_network, save_network
from tests.features.whisper.checkpoint import (
    RATE,
    WIDTH,
    create_reference_encoder,
    generate_noise,
    write_checkpoint,
)
from tests.helpers import run_cli_in_process

WAVEFORMS = generate_noise(2, RATE)


def disconnect_from_hub(monkeypatch, empty_directory):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name in ("HF_HUB_CACHE", "HF_ASSETS_CACHE"):
        monkeypatch.setattr(huggingface_hub.constants, name, str(empty_directory))
    monkeypatch.setenv("ANGER_CACHE", str(empty_directory))


@pytest.fixture(scope="module")
def downloaded(tmp_path_factory):
    """The moved directory of a model whose two encoders no longer exist, and its scores."""
    root, sources = tmp_path_factory.mktemp("download"), tmp_path_factory.mktemp("sources")
    whisper = str(write_checkpoint(create_reference_encoder(), sources))
    wavlm = save_network(create_network("wavlm"), sources / "wavlm")
    frontends = {
        "whisper": {"kind": "encoder", "model": whisper, "width": WIDTH, "layers": [2]},
        "wavlm": {"kind": "self_supervised", "model": wavlm, "layers": [1]},
    }
    detector = Detector(
        RATE, {n: {"frontend": f, "backend": {"kind": "logistic"}} for n, f in frontends.items()}
    )
    for branch in detector.branches:
        branch.backend.weights.copy_(generate_noise(len(branch.backend.weights)))
    save_model(detector, sources / "detector")
    expected = detector(WAVEFORMS)
    run_cli_in_process("download", sources / "detector", "--output", root / "first")
    shutil.rmtree(sources)
    return (root / "first").rename(root / "moved"), expected


def test_directory_holds_only_used_layers_and_scores_offline(downloaded, tmp_path, monkeypatch):
    directory, expected = downloaded
    disconnect_from_hub(monkeypatch, tmp_path)
    assert torch.equal(anger.load(directory, "cpu").model(WAVEFORMS), expected)
    names = " ".join(load_file(directory / "model.safetensors"))
    assert "0.model.encoder.layers.1." in names and "1.encoder.layers.0." in names
    assert "0.model.encoder.layers.2." not in names and "1.encoder.layers.1." not in names


def test_derived_model_is_self_contained(downloaded, tmp_path, monkeypatch):
    disconnect_from_hub(monkeypatch, tmp_path)
    directory = shutil.copytree(downloaded[0], tmp_path / "copy")
    detector = copy.deepcopy(load_model(directory))
    detector.biases += 1
    save_model(detector, tmp_path / "derived")
    shutil.rmtree(directory)
    torch.testing.assert_close(load_model(tmp_path / "derived")(WAVEFORMS), downloaded[1] + 1)


def test_damaged_embedded_weights_are_rejected(downloaded, tmp_path):
    path = downloaded[0] / "model.safetensors"
    values = load_file(path)["pretrained.0.model.encoder.conv1.weight"].numpy().tobytes()
    (tmp_path / path.name).write_bytes(path.read_bytes().replace(values, bytes(len(values))))
    with pytest.raises(anger.AngerError, match="pretrained weights are damaged"):
        anger.load(tmp_path)


def test_existing_model_is_replaced_only_with_overwrite(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(SystemExit, match="exists; use --overwrite"):
        run_cli_in_process("download", "compact", "--output", tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "mine"
    run_cli_in_process("download", "compact", "--output", tmp_path, "--overwrite")
    assert torch.equal(load_model(tmp_path)(WAVEFORMS), load_model("compact")(WAVEFORMS))
    with pytest.raises(SystemExit, match="would replace the input"):
        run_cli_in_process("download", tmp_path, "--output", tmp_path, "--overwrite")


def test_accurate_is_under_250_mb_and_scores_offline(real_data, tmp_path, monkeypatch):
    recording = real_data / "emodb/wav/03a01Wa.wav"
    expected = anger.load("accurate", "cpu").detect(recording)
    run_cli_in_process("download", "accurate", "--output", tmp_path / "model")
    disconnect_from_hub(monkeypatch, tmp_path / "empty")
    assert anger.load(tmp_path / "model", "cpu").detect(recording).turns == expected.turns
    assert sum(path.stat().st_size for path in (tmp_path / "model").iterdir()) < 250e6
