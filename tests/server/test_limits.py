import asyncio
import json
import socket
import threading
import time
import uuid
import weakref
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed

from anger.server import capacity, connections, pipeline, runner
from anger.server.batch_queue import BatchQueue
from anger.server.output import LineWriter
from anger.server.settings import MAX_MESSAGE_BYTES
from tests.server.clients import (
    END_MESSAGE,
    TIMEOUT_SECONDS,
    assert_result_equal,
    build_audio_frames,
    build_twilio_start,
    receive_events,
    run_server,
    send_raw_call,
    send_twilio_messages,
    wait_for_hang_up,
    wait_until,
)


def test_calls_over_the_limit_are_refused_while_others_continue(detector, call):
    with run_server(detector, {"max_calls": 1}) as client:
        with client.connect_websocket() as websocket:
            websocket.send(call.ulaw[:40_000])
            assert client.get_handshake_response().status_code == 503
            assert client.get_handshake_response("/v1/twilio").status_code == 503
            with client.connect_audiosocket() as connection:
                wait_for_hang_up(connection)
            assert client.read_metric("anger_refusals_total", reason="max_calls") == 3
            assert client.read_metric("anger_active_calls") == 1
            websocket.send(call.ulaw[40_000:])
            websocket.send(END_MESSAGE)
            assert_result_equal(receive_events(websocket)[-1], call.result)
        assert client.read_metric("anger_calls_total", protocol="stream", reason="end") == 1
        assert client.read_metric("anger_alerts_total") == 1
        assert client.read_metric("anger_turn_latency_seconds_count") == len(call.result.turns)
        assert client.read_metric("anger_audio_seconds_total") == pytest.approx(
            len(call.ulaw) / 8000
        )
        assert client.get_handshake_response().status_code == 101


def test_lag_refuses_new_calls_and_loses_no_audio(detector, call, monkeypatch):
    is_released, append_block = threading.Event(), pipeline._append_block

    def append_after_release(block):
        is_released.wait(TIMEOUT_SECONDS)
        return append_block(block)

    with (
        run_server(detector, {"max_lag_seconds": 0.2}) as client,
        client.connect_websocket() as first,
        client.connect_websocket() as second,
    ):
        monkeypatch.setattr(pipeline, "_append_block", append_after_release)
        for websocket in (first, second):
            websocket.send(call.ulaw)
            websocket.send(END_MESSAGE)
            time.sleep(2 * connections.READ_INTERVAL_SECONDS)  # so that they are not one batch
        wait_until(lambda: client.read_metric("anger_lag_seconds") > 0.2)
        assert b"overloaded" in client.get_handshake_response().body
        is_released.set()
        for websocket in (first, second):
            assert_result_equal(receive_events(websocket)[-1], call.result)
        wait_until(lambda: client.get_handshake_response().status_code == 101)


def test_fast_client_gets_back_pressure(client, webhook, monkeypatch):
    is_released = threading.Event()

    def fail_after_release(block):
        is_released.wait(TIMEOUT_SECONDS)
        return ValueError()

    monkeypatch.setattr(pipeline, "_append_block", fail_after_release)
    frame = b"\x82\xfe\x40\x00" + bytes(4 + 0x4000)  # binary, with a mask of zeros
    with client.connect_without_client("fast") as connection, pytest.raises(TimeoutError):
        connection.settimeout(0.5)
        for _ in range(4000):  # more than the kernel buffers
            connection.sendall(frame)
    is_released.set()
    (result,) = webhook.wait_for_events("fast")
    assert (result["status"], result["message"]) == ("error", "internal error")


def test_idle_connections_are_closed(detector, call, monkeypatch, capsys):
    monkeypatch.setattr(runner, "_KEEP_ALIVE_SECONDS", 0.5)
    call_id = str(uuid.uuid4())
    with (
        run_server(detector, {"idle_timeout": 1}) as client,
        socket.create_connection(("127.0.0.1", client.port), TIMEOUT_SECONDS) as upload,
        socket.create_connection(("127.0.0.1", client.port), TIMEOUT_SECONDS) as incomplete,
    ):
        upload.sendall(b"POST /v1/detect HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n")
        incomplete.sendall(b"GET /healthz HTTP/1.1\r\n")
        with client.connect_audiosocket(call_id) as audiosocket, client.connect_websocket() as ws:
            ws.send(call.ulaw)
            result = receive_events(ws)[-1]
            wait_for_hang_up(audiosocket)
        assert (result["reason"], ws.close_code) == ("idle", 1008)
        assert_result_equal(result, call.result)
        assert upload.recv(4096).startswith(b"HTTP/1.1 408")
        assert incomplete.recv(1) == b""
    printed = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert result in printed
    assert [event["reason"] for event in printed if event["call_id"] == call_id] == ["idle"]


def test_oversized_message_closes_only_its_call(client, webhook, call):
    with client.connect_websocket() as other:
        with client.connect_websocket("/v1/stream?encoding=ulaw&call_id=large") as websocket:
            with suppress(ConnectionClosed):
                websocket.send(bytes(MAX_MESSAGE_BYTES + 1))
            assert receive_events(websocket) == []
        assert webhook.wait_for_events("large")[-1]["reason"] == "disconnect"
        other.send(call.ulaw)
        other.send(END_MESSAGE)
        assert_result_equal(receive_events(other)[-1], call.result)


def test_client_that_reads_nothing_is_disconnected(client, webhook, call, monkeypatch):
    monkeypatch.setattr(connections, "_MAX_UNSENT_BYTES", 1000)
    with client.connect_without_client("unread") as connection:
        ping = b"\x89\xfd" + bytes(4 + 125)  # the server answers each with a pong
        with pytest.raises(ConnectionError):
            while True:
                connection.sendall(ping * 100)
    assert webhook.wait_for_events("unread")[-1]["reason"] == "disconnect"
    assert_result_equal(send_raw_call(client, call.ulaw, packet_size=8000)[-1], call.result)


def test_call_limit_follows_the_measured_cost(detector, monkeypatch):
    samples = capacity._synthesise_call()
    speech_seconds = detector.detect(samples, 8000).speech_seconds
    assert speech_seconds / (duration := len(samples) / 8000) == pytest.approx(0.3, abs=0.05)
    monkeypatch.setattr(capacity, "_measure_call", lambda *_: (duration / 200, duration / 50))
    limits = [capacity.estimate_max_calls(detector, count) for count in (1, 2, 8, 64)]
    assert limits == [33, 66, 72, 72]  # the GIL limits the last two


def test_finished_calls_release_their_streams(client, webhook, detector, call, monkeypatch):
    references, create_stream = [], detector.stream

    def record_stream(*arguments):
        references.append(weakref.ref(stream := create_stream(*arguments)))
        return stream

    monkeypatch.setattr(detector, "stream", record_stream)
    send_raw_call(client, call.ulaw[:16_000])
    send_twilio_messages(client, [*build_twilio_start("CAreleased"), {"event": "stop"}])
    with client.connect_audiosocket(call_id := str(uuid.uuid4())) as connection:
        connection.sendall(build_audio_frames(call.samples[:16_000]))
    webhook.wait_for_events(call_id)
    assert len(references) == 3
    # The streams hold the audio, so they must not wait for a cyclic garbage collection.
    wait_until(lambda: not any(reference() for reference in references))


def test_scoring_error_reaches_only_its_own_stream(monkeypatch):
    monkeypatch.setattr(pipeline, "score_streams", lambda streams: [[1 / x] for x in streams])
    first, error, last = pipeline._score_batch([1, 0, 2])
    assert (first, type(error), last) == ([1], ZeroDivisionError, [0.5])


def test_batch_queue_batches_due_items_before_early_ones():
    batches, is_released = [], threading.Event()

    def record_batch(items):
        batches.append(items)
        is_released.wait(TIMEOUT_SECONDS)
        return items

    async def submit_items():
        queue, now = BatchQueue(record_batch, 1), time.monotonic()
        futures = [queue.submit_item(0, now)]
        wait_until(lambda: batches)
        futures += [queue.submit_item(offset, now + offset) for offset in (2000, -1, 1000, -2)]
        assert queue.lag_seconds >= 2
        is_released.set()
        assert await asyncio.gather(*futures) == [0, 2000, -1, 1000, -2]
        queue.close()

    asyncio.run(submit_items())
    assert batches == [[0], [-2, -1], [1000], [2000]]


def test_unread_output_drops_lines_instead_of_blocking():
    class BlockedFile(list):
        def write(self, text):
            is_released.wait(TIMEOUT_SECONDS)
            self.append(text)

        def flush(self):
            pass

    is_released, file = threading.Event(), BlockedFile()
    writer = LineWriter(file)
    for index in range(20_000):
        writer.write_line(str(index))
    is_released.set()
    writer.close()
    assert file[0] == "0\n" and "19999\n" not in file
