"""Partial downloads, against a loopback server that imitates the hub."""

import hashlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub.constants
import pytest
import safetensors.torch
import torch

from anger.errors import AngerError
from anger.features import hub, weights
from anger.features.whisper import frontend as frontend_module
from anger.features.whisper.frontend import WhisperFrontEnd

NAME, COMMIT = "someone/whisper", "c" * 40
USED_NAMES = [f"model.encoder.{part}.weight" for part in ("conv1", "layers.0.fc1", "layers.1.fc1")]
UNUSED_NAMES = ["model.decoder.weight", "model.encoder.layers.10.fc1.weight"]
TENSORS = {name: torch.arange(5000.0) + i for i, name in enumerate(USED_NAMES + UNUSED_NAMES)}
USED_TENSORS = {name: TENSORS[name] for name in USED_NAMES}
CONTENT = safetensors.torch.save(TENSORS)


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        state = self.server.state
        if self.path != f"/{NAME}/resolve/{COMMIT}/{state.file_name}":
            self.send_response(404)
            self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            return
        match = state.supports_ranges and re.findall(r"\d+", self.headers.get("Range", ""))
        body = state.content[int(match[0]) : int(match[1]) + 1] if match else state.content
        self.send_response(206 if match else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(state.content).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            state.sent_bytes += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    """The state of a hub that serves `CONTENT`, which is pinned as whisper-small is."""
    http_server = ThreadingHTTPServer(("127.0.0.1", 0), HubHandler)
    http_server.state = SimpleNamespace(
        content=CONTENT, file_name="model.safetensors", supports_ranges=True, sent_bytes=0
    )
    endpoint = f"http://127.0.0.1:{http_server.server_port}"
    constants = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_ASSETS_CACHE": str(tmp_path / "assets"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in constants.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    digest = hashlib.sha256(CONTENT).hexdigest()
    monkeypatch.setitem(weights.PINNED_WEIGHTS, NAME, (COMMIT, digest))
    monkeypatch.setattr(frontend_module, "_SMALL_DIGEST", digest)
    subset_digests = ("", weights.compute_tensors_digest(USED_TENSORS))
    monkeypatch.setattr(frontend_module, "_SMALL_SUBSET_DIGESTS", subset_digests)
    huggingface_hub.close_session()
    threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
    yield http_server.state
    huggingface_hub.close_session()
    http_server.shutdown()
    http_server.server_close()


def assert_reads_used_tensors(_=None):
    actual = WhisperFrontEnd(model=NAME, layers=[2], width=4).read_weights()
    torch.testing.assert_close(actual, USED_TENSORS, atol=0, rtol=0)


def list_cached_subsets():
    return list(hub.get_subset_path("").parent.glob("*.safetensors"))


@pytest.mark.parametrize("request_bytes", [1, 2**24])
def test_concurrent_first_uses_download_used_tensors_once(server, monkeypatch, request_bytes):
    monkeypatch.setattr(hub, "_REQUEST_BYTES", request_bytes)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_reads_used_tensors, range(3)))
    assert server.sent_bytes == len(CONTENT) - sum(TENSORS[n].nbytes for n in UNUSED_NAMES)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert_reads_used_tensors()


def test_whole_file_is_used_if_cached(server):
    hub.download_file(NAME, COMMIT, ["model.safetensors"])
    assert_reads_used_tensors()
    assert server.sent_bytes == len(CONTENT) and not list_cached_subsets()


def test_only_used_tensors_of_cached_whole_file_are_verified(server):
    path = hub.download_file(NAME, COMMIT, ["model.safetensors"])
    path.write_bytes(safetensors.torch.save(TENSORS | {UNUSED_NAMES[0]: torch.ones(1)}))
    assert_reads_used_tensors()
    path.write_bytes(safetensors.torch.save(TENSORS | {USED_NAMES[0]: torch.ones(5000)}))
    with pytest.raises(AngerError, match="not the expected weights"):
        assert_reads_used_tensors()


def test_whole_file_is_downloaded_if_server_ignores_ranges(server):
    server.supports_ranges = False
    assert_reads_used_tensors()
    assert hub.find_cached_file(NAME, COMMIT, ["model.safetensors"]).read_bytes() == CONTENT
    assert not list_cached_subsets()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (safetensors.torch.save(TENSORS | {USED_NAMES[1]: torch.ones(5000)}), "not the expected"),
        (CONTENT[:-30_000], "bytes instead of"),
        (b"<html>Sign in to continue</html>", "not a safetensors file"),
    ],
    ids=["other values", "truncated", "proxy page"],
)
def test_wrong_download_is_rejected_and_not_cached(server, content, message):
    server.content = content
    with pytest.raises(AngerError, match=message):
        assert_reads_used_tensors()
    assert not list_cached_subsets()


def test_damaged_cache_file_is_downloaded_again(server):
    assert_reads_used_tensors()
    (path,) = list_cached_subsets()
    content = path.read_bytes()
    for damaged in (content[:-4] + bytes(4), content[:100]):
        path.write_bytes(damaged)
        assert_reads_used_tensors()


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_download_accepts_timeouts_that_overflow_the_http_library(
    server, monkeypatch, supports_ranges
):
    server.supports_ranges = supports_ranges
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(huggingface_hub.constants, name, 1_500_000_000)
    assert_reads_used_tensors()


def test_offline_first_use_names_the_download_command(server, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(AngerError, match="could not download someone/whisper .*anger download"):
        assert_reads_used_tensors()


def test_download_file_takes_first_existing_name(server):
    server.file_name = "pytorch_model.bin"
    path = hub.download_file(NAME, COMMIT, ["model.safetensors", "pytorch_model.bin"])
    assert (path.parent.name, path.name) == (COMMIT, "pytorch_model.bin")
    with pytest.raises(hub.MissingFileError, match="contains no config.json"):
        hub.download_file(NAME, COMMIT, ["config.json"])
