import hashlib
import os
import shutil
import socket
import time
from unittest import mock

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file

from anger.errors import AngerError
from anger.features import weights
from anger.features.whisper.frontend import WhisperFrontEnd
from tests.features.whisper.checkpoint import RATE, create_frontend, generate_noise

COMMIT = "c" * 40


@pytest.fixture
def hub_cache(monkeypatch, tmp_path):
    """An empty hub cache directory. The hub's URL points to a closed loopback port."""
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_socket.getsockname()[1]}/model.safetensors"
        monkeypatch.setattr(huggingface_hub, "hf_hub_url", lambda *_, **__: url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(huggingface_hub.constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield tmp_path


def add_snapshot(hub_cache, name, commit, model_directory):
    repository = hub_cache / f"models--{name.replace('/', '--')}"
    shutil.copytree(model_directory, repository / "snapshots" / commit)
    (repository / "refs").mkdir(exist_ok=True)
    (repository / "refs" / "main").write_text(commit)


def compute_sha256(directory):
    return hashlib.sha256((directory / "model.safetensors").read_bytes()).hexdigest()


def test_default_identity_is_that_of_format_1_and_needs_no_file(hub_cache):
    assert WhisperFrontEnd().get_weights_identity() == {
        "revision": "973afd24965f72e36ca33b3055d56a652f456b4d",
        "digest": "1d7734884874f1a1513ed9aa760a4f8e97aaa02fd6d93a3a85d27b2ae9ca596b",
    }


def test_other_weights_under_pinned_name_are_rejected(hub_cache, model_directory):
    frontend = WhisperFrontEnd()
    add_snapshot(hub_cache, "openai/whisper-small", frontend.source.revision, model_directory)
    with pytest.raises(
        AngerError, match="not the expected weights of openai/whisper-small"
    ) as error:
        frontend.load_weights()
    assert compute_sha256(model_directory) in str(error.value)
    assert "\n" not in str(error.value)


def test_directory_named_as_pinned_model_is_verified(model_directory, tmp_path, monkeypatch):
    shutil.copytree(model_directory, tmp_path / "openai/whisper-small")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AngerError, match="not the expected weights"):
        WhisperFrontEnd().load_weights()


def test_explicit_revision_replaces_pinned_digest(hub_cache, model_directory):
    add_snapshot(hub_cache, "openai/whisper-small", COMMIT, model_directory)
    identity = WhisperFrontEnd(revision="main").get_weights_identity()
    assert identity == {"revision": COMMIT, "digest": compute_sha256(model_directory)}


def test_identity_pins_cached_hub_model_after_main_moves(hub_cache, model_directory):
    add_snapshot(hub_cache, "someone/whisper", COMMIT, model_directory)
    identity = create_frontend("someone/whisper").get_weights_identity()
    assert identity == {"revision": COMMIT, "digest": compute_sha256(model_directory)}
    (hub_cache / "models--someone--whisper/refs/main").write_text("d" * 40)
    waveforms = generate_noise(1, RATE)
    actual = create_frontend("someone/whisper", **identity)(waveforms)
    torch.testing.assert_close(actual, create_frontend(model_directory)(waveforms))


def test_digest_is_cached_until_file_is_modified(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_TIMESTAMP_RESOLUTION_SECONDS", 0.02)
    directory = shutil.copytree(model_directory, tmp_path / "copy")
    time.sleep(0.05)
    identity = create_frontend(directory).get_weights_identity()
    assert identity == {"digest": compute_sha256(directory)}
    with mock.patch("hashlib.file_digest") as file_digest:
        create_frontend(directory, **identity).load_weights()
    file_digest.assert_not_called()

    path = directory / "model.safetensors"
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(AngerError, match="not the expected weights"):
        create_frontend(directory, **identity).load_weights()


def test_weights_load_with_unwritable_cache(model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_TIMESTAMP_RESOLUTION_SECONDS", 0)
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANGER_CACHE", str(tmp_path / "file"))
    identity = create_frontend(model_directory).get_weights_identity()
    assert identity == {"digest": compute_sha256(model_directory)}


def test_download_without_network_names_compact_model(hub_cache, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10)
    frontend = WhisperFrontEnd(model="openai/whisper-medium", layers=[1, 2])
    assert frontend.features == 2 * 4096
    with pytest.raises(AngerError, match="refused.*--model compact"):
        frontend.load_weights()


def test_download_uses_hub_timeout_and_revision(hub_cache, model_directory, monkeypatch):
    snapshot = shutil.copytree(model_directory, hub_cache / COMMIT)
    get_metadata, download = mock.Mock(), mock.Mock(return_value=snapshot / "model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 77)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", get_metadata)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    create_frontend("someone/whisper", revision=COMMIT).load_weights()
    assert get_metadata.call_args.kwargs == {"timeout": 77}
    assert download.call_args.kwargs == {"revision": COMMIT}


def test_pickled_weights_are_rejected(model_directory, tmp_path):
    torch.save(load_file(model_directory / "model.safetensors"), tmp_path / "pytorch_model.bin")
    with pytest.raises(AngerError, match="contains no model.safetensors"):
        create_frontend(tmp_path).load_weights()
    (tmp_path / "pytorch_model.bin").rename(tmp_path / "model.safetensors")
    with pytest.raises(AngerError, match="not a readable file of tensors"):
        create_frontend(tmp_path).load_weights()


def test_missing_directory_is_not_requested_from_hub(tmp_path):
    with pytest.raises(AngerError, match="neither a directory nor"):
        create_frontend(tmp_path / "missing").load_weights()
