import json
import socket
import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest

from anger.server import uploads
from tests.helpers import run_cli_in_process
from tests.server.clients import (
    TIMEOUT_SECONDS,
    assert_result_equal,
    encode_audio,
    send_raw_call,
    wait_until,
)


@pytest.fixture(scope="module")
def wav(call):
    return encode_audio(call.stereo, format="WAV")


def start_upload(client, content_length, body=b""):
    connection = socket.create_connection(("127.0.0.1", client.port), TIMEOUT_SECONDS)
    head = (
        f"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: {content_length}\r\n\r\n"
    )
    connection.sendall(head.encode() + body)
    return connection


def test_upload_gives_the_json_of_the_command(client, call_model, wav, tmp_path, capsys):
    (path := tmp_path / "call.wav").write_bytes(wav)
    run_cli_in_process("detect", path, "--model", call_model, "--channel", 1, "--format", "jsonl")
    expected = json.loads(capsys.readouterr().out.splitlines()[-1])
    response = client.http.post("/v1/detect", params={"channel": 1, "name": str(path)}, content=wav)
    assert (response.status_code, response.json()) == (200, expected)


@pytest.mark.parametrize(
    ("name", "format", "subtype"),
    [("a.ulaw", "RAW", "ULAW"), ("a", "FLAC", "PCM_16"), ("a", "OGG", "OPUS"), ("a", "MP3", None)],
)
def test_upload_is_decoded_like_a_file(client, detector, call, tmp_path, name, format, subtype):
    content = encode_audio(call.samples[:32_000], format=format, subtype=subtype)
    (tmp_path / name).write_bytes(content)
    response = client.http.post(f"/v1/detect?name={name}", content=content)
    assert_result_equal(response.json(), detector.detect(tmp_path / name))


def test_name_is_never_opened(client, wav, tmp_path):
    (path := tmp_path / "call.wav").write_bytes(wav)
    response = client.http.post("/v1/detect", params={"name": str(path)})
    assert response.json()["message"] == f"{path}: the file is empty"


def test_invalid_uploads_name_the_cause(client, wav):
    for query, content, message in [
        ("", b"not audio" * 100, "upload: not audio in a known format"),
        ("channel=3", wav, "has no channel 3"),
        ("channel=0", wav, "channel: Input should be greater than or equal to 1"),
        ("channel=1&speaker=2", wav, "speaker"),
    ]:
        response = client.http.post(f"/v1/detect?{query}", content=content)
        assert response.status_code == 422
        assert message in response.text
    assert client.http.post("/v1/detect", files={"file": wav}).status_code == 415


def test_oversized_upload_is_refused_before_its_body(client):
    with start_upload(client, 10**6 + 1) as connection:
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_chunked_upload_and_duration_are_limited(client):
    response = client.http.post("/v1/detect", content=iter([bytes(10**5)] * 11))
    assert (response.status_code, response.json()["detail"]) == (
        413,
        "the body is over the limit of 1 MB",
    )
    silence = encode_audio(np.zeros(8000 * 90, np.int16), format="FLAC", subtype="PCM_16")
    response = client.http.post("/v1/detect", content=silence)
    assert (response.status_code, response.json()["detail"]) == (
        413,
        "upload: lasts 1.5 minutes, over the limit of 1",
    )


def test_long_uploads_delay_no_call_and_stop_on_disconnect(client, call, wav, monkeypatch):
    started = threading.Semaphore(0)

    def read_endless_blocks(file):
        started.release()
        while True:
            time.sleep(0.02)
            yield np.zeros((1, 80), np.float32), 8000

    monkeypatch.setattr(uploads, "read_blocks", read_endless_blocks)
    with ExitStack() as stack:
        for _ in range(2):
            stack.enter_context(start_upload(client, len(wav), wav))
            assert started.acquire(timeout=TIMEOUT_SECONDS)
        response = client.http.post("/v1/detect", content=wav)
        assert (response.status_code, response.headers["Retry-After"]) == (503, "5")
        assert_result_equal(send_raw_call(client, call.ulaw, packet_size=8000)[-1], call.result)
    wait_until(lambda: client.http.post("/v1/detect").status_code == 422)
