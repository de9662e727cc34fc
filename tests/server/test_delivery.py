import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import threading
import uuid
from contextlib import ExitStack

import pytest

from anger.server import webhook as webhook_module
from anger.server.metrics import Metrics
from anger.server.webhook import Webhook
from tests.server.clients import (
    TIMEOUT_SECONDS,
    WebhookReceiver,
    assert_result_equal,
    build_audio_frames,
    build_twilio_media,
    build_twilio_start,
    create_client,
    receive_events,
    wait_for_hang_up,
)


@pytest.fixture
def receiver(monkeypatch):
    monkeypatch.setattr(webhook_module, "_RETRY_DELAYS_SECONDS", (0.01, 0.01))
    with WebhookReceiver() as receiver:
        yield receiver


def deliver_events(receiver, keys, timeout=TIMEOUT_SECONDS):
    """Queue an event per (call ID, type), and return the keys of those that failed."""
    failures = []

    async def queue_events():
        webhook = Webhook(receiver.url, Metrics(), lambda text: failures.append(json.loads(text)))
        for call_id, event_type in keys:
            webhook.queue_event({"call_id": call_id, "type": event_type})
        await webhook.close(timeout)

    asyncio.run(queue_events())
    return [(event["call_id"], event["type"]) for event in failures]


def test_retries_keep_the_order_and_the_idempotency_key(receiver):
    statuses = iter([None, 503, 200, 200])
    receiver.get_status = lambda event: next(statuses)
    assert deliver_events(receiver, [("a", "alert"), ("a", "result")]) == []
    assert [event["type"] for event in receiver.get_events("a")] == ["alert"] * 3 + ["result"]
    keys = [headers["Idempotency-Key"] for _, headers in receiver.requests]
    assert keys[0] == keys[1] == keys[2] != keys[3]


@pytest.mark.parametrize(("status", "attempt_count"), [(500, 3), (429, 3), (404, 1), (302, 1)])
def test_retries_are_bounded_and_the_url_is_not_logged(receiver, caplog, status, attempt_count):
    receiver.get_status = lambda event: status
    assert deliver_events(receiver, [("a", "result")]) == [("a", "result")]
    assert len(receiver.requests) == attempt_count
    assert f"status {status}" in caplog.text and "webhook-secret" not in caplog.text


def test_stalled_delivery_delays_no_other_call(receiver):
    has_other_event = threading.Event()

    def get_status(event):
        if event["call_id"] == "b":
            has_other_event.set()
        return 200 if has_other_event.wait(TIMEOUT_SECONDS) else 400

    receiver.get_status = get_status
    assert deliver_events(receiver, [("a", "alert"), ("a", "result"), ("b", "result")]) == []
    assert len(receiver.requests) == 3


def test_full_queue_and_shutdown_report_the_undelivered_events(receiver, monkeypatch):
    monkeypatch.setattr(webhook_module, "_MAX_PENDING_EVENTS", 1)
    monkeypatch.setattr(webhook_module, "_RETRY_DELAYS_SECONDS", (3600,))
    receiver.get_status = lambda event: 500
    failures = deliver_events(receiver, [("a", "result"), ("b", "result")], timeout=0.1)
    assert failures == [("b", "result"), ("a", "result")]


def test_sigterm_finishes_open_turns_and_sends_all_results(call_model, detector, call, receiver):
    sample_count = round(8000 * (call.times[-2][1] - 0.3))  # within the caller's last turn
    expected, audio = detector.detect(call.samples[:sample_count], 8000), call.ulaw[:sample_count]
    assert len(expected.turns) == len(call.result.turns)
    options = ["--model", call_model, "--port", "0", "--audiosocket-port", "0"]
    command = [sys.executable, "-m", "anger", "serve", *options, "--max-lag-seconds", "3600"]
    environment = os.environ | {"ANGER_API_KEY": "api-key\n"}
    headers, call_id = {"Authorization": "Bearer api-key"}, str(uuid.uuid4())
    with ExitStack() as stack:
        command += ["--webhook", receiver.url]
        process = subprocess.Popen(command, stderr=subprocess.PIPE, env=environment, text=True)
        stack.enter_context(process)
        stack.callback(process.kill)
        ports = map(int, re.findall(r"127.0.0.1:(\d+)", process.stderr.readline()))
        client = stack.enter_context(create_client(*ports))
        audiosocket = stack.enter_context(client.connect_audiosocket(call_id))
        raw = stack.enter_context(client.connect_websocket(headers=headers))
        twilio = stack.enter_context(client.connect_websocket("/v1/twilio", headers))
        for message in [*build_twilio_start("CA1"), *build_twilio_media(audio)]:
            twilio.send(json.dumps(message))
        audiosocket.sendall(build_audio_frames(call.samples[:sample_count]))
        raw.send(audio)
        process.send_signal(signal.SIGTERM)
        result = receive_events(raw)[-1]
        wait_for_hang_up(audiosocket)
        assert (process.wait(TIMEOUT_SECONDS), raw.close_code) == (0, 1001)
        assert not re.search("api-key|webhook-secret|Traceback", process.stderr.read())
    for events in map(receiver.get_events, [result["call_id"], "CA1", call_id]):
        assert [event["type"] for event in events] == ["alert", "result"]
        assert events[-1]["reason"] == "shutdown"
        assert_result_equal(events[-1], expected)
