"""A server in a thread, a webhook receiver, and clients of the three live protocols."""

import base64
import io
import json
import socket
import struct
import threading
import time
import uuid
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
import soundfile
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from anger.server.runner import Server
from anger.server.settings import Limits, Settings

TIMEOUT_SECONDS = 60
END_MESSAGE = '{"type": "end"}'
HANG_UP_FRAME = bytes(3)


def wait_until(get_value):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := get_value()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def encode_audio(samples, sample_rate=8000, format="RAW", subtype="ULAW"):
    file = io.BytesIO()
    soundfile.write(file, samples.T, sample_rate, subtype, format=format)
    return file.getvalue()


def split_bytes(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


class Client:
    """Connects to a server on loopback."""

    def __init__(self, port, audiosocket_port, http):
        self.port, self.audiosocket_port, self.http = port, audiosocket_port, http

    def connect_websocket(self, path="/v1/stream?encoding=ulaw", headers=None, **options):
        url, headers = f"ws://127.0.0.1:{self.port}{path}", headers or {}
        return connect(url, additional_headers=headers, proxy=None, **options)

    def get_handshake_response(self, *arguments, **options):
        try:
            with self.connect_websocket(*arguments, **options) as websocket:
                return websocket.response
        except InvalidStatus as error:
            return error.response

    def connect_without_client(self, call_id):
        """Return a plain socket with small buffers, after the handshake of `/v1/stream`."""
        connection = socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1000)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
        connection.settimeout(TIMEOUT_SECONDS)
        connection.connect(("127.0.0.1", self.port))
        connection.sendall(
            f"GET /v1/stream?encoding=ulaw&call_id={call_id} HTTP/1.1\r\nHost: localhost\r\n"
            "Upgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Version: 13\r\n"
            "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n".encode()
        )
        assert connection.recv(4096).startswith(b"HTTP/1.1 101")
        return connection

    def connect_audiosocket(self, call_id=None):
        connection = socket.create_connection(("127.0.0.1", self.audiosocket_port), TIMEOUT_SECONDS)
        if call_id:
            connection.sendall(build_frame(0x01, uuid.UUID(call_id).bytes))
        return connection

    def read_metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            x.value for x in samples if x.name == name and labels.items() <= x.labels.items()
        )


@contextmanager
def create_client(port, audiosocket_port):
    url = f"http://127.0.0.1:{port}"
    with httpx2.Client(base_url=url, timeout=TIMEOUT_SECONDS, trust_env=False) as http:
        yield Client(port, audiosocket_port, http)


@contextmanager
def run_server(detector, limits=None, **settings):
    # A loaded test machine must not cause refusals.
    limits = Limits(**{"max_calls": 20, "max_lag_seconds": 3600} | (limits or {}))
    server = Server(detector, Settings(port=0, audiosocket_port=0, limits=limits, **settings))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    with create_client(server.port, server.audiosocket_port) as client:
        assert client.http.get("/healthz").json() == {"status": "ok"}
        try:
            yield client
        finally:
            server.request_shutdown()
            thread.join(TIMEOUT_SECONDS)
    assert not thread.is_alive()


class WebhookReceiver(ThreadingHTTPServer):
    """Records each POST, and answers with the status that `get_status` returns for its event."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _WebhookHandler)
        self.url = f"http://127.0.0.1:{self.server_port}/events?token=webhook-secret"
        self.requests = []
        self.get_status = lambda event: 204
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def server_close(self):
        self.shutdown()
        super().server_close()

    def get_events(self, call_id):
        return [event for event, _ in self.requests if event["call_id"] == call_id]

    def wait_for_events(self, call_id):
        wait_until(lambda: any(x["type"] == "result" for x in self.get_events(call_id)))
        return self.get_events(call_id)


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((event, self.headers))
        if status := self.server.get_status(event):  # None closes the connection
            self.send_response(status)
            self.end_headers()

    def log_message(self, *arguments):
        pass


def receive_events(websocket):
    """Return all messages until the server closes the connection."""
    events = []
    with pytest.raises(ConnectionClosed):
        while True:
            events.append(json.loads(websocket.recv(TIMEOUT_SECONDS)))
    return events


def send_raw_call(client, audio, query="encoding=ulaw", packet_size=160):
    with client.connect_websocket(f"/v1/stream?{query}") as websocket:
        for packet in [*split_bytes(audio, packet_size), END_MESSAGE]:
            websocket.send(packet)
        return receive_events(websocket)


def build_twilio_start(call_id, tracks=("inbound",), **media_format):
    media_format = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1} | media_format
    start = {"streamSid": "MZ1", "callSid": call_id, "tracks": tracks, "mediaFormat": media_format}
    return [
        {"event": "connected", "protocol": "Call", "version": "1.0.0"},
        {"event": "start", "sequenceNumber": "1", "start": start, "streamSid": "MZ1"},
    ]


def build_twilio_media(audio, track="inbound"):
    return [
        {
            "event": "media",
            "media": {
                "track": track,
                "chunk": str(index + 1),
                "timestamp": str(5 + 20 * index),
                "payload": base64.b64encode(packet).decode(),
            },
        }
        for index, packet in enumerate(split_bytes(audio, 160))
    ]


def send_twilio_messages(client, messages):
    """Return the close code, after checking that the server sent no message."""
    with client.connect_websocket("/v1/twilio") as websocket:
        for message in messages:
            websocket.send(json.dumps(message))
        assert receive_events(websocket) == []
        return websocket.close_code


def build_frame(frame_type, payload):
    return struct.pack(">BH", frame_type, len(payload)) + payload


def build_audio_frames(samples, frame_type=0x10, sample_rate=8000):
    audio = encode_audio(samples, sample_rate, subtype="PCM_16")
    return b"".join(build_frame(frame_type, x) for x in split_bytes(audio, sample_rate // 25))


def receive_frame(connection):
    frame_type, length = struct.unpack(">BH", connection.recv(3, socket.MSG_WAITALL))
    payload = b""
    while len(payload) < length:
        payload += connection.recv(length - len(payload))
    return frame_type, payload


def wait_for_hang_up(connection):
    while receive_frame(connection) != (0x00, b""):
        pass


def assert_result_equal(event, expected):
    """Compare a `result` event or a response with a `Result`. Batching changes the rounding."""
    assert (event["status"], event["angry"]) == (expected.status, expected.angry)
    assert event["score"] == pytest.approx(expected.score, abs=0.01)
    assert event["turns"] == [pytest.approx(turn.to_dict(), abs=0.01) for turn in expected.turns]
