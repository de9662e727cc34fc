import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import numpy as np
import pytest

from anger.audio.resample import resample
from anger.audio.samples import PacketDecoder
from anger.server.twilio import TrackAligner
from tests.server.clients import (
    HANG_UP_FRAME,
    TIMEOUT_SECONDS,
    assert_result_equal,
    build_audio_frames,
    build_frame,
    build_twilio_media,
    build_twilio_start,
    encode_audio,
    receive_events,
    receive_frame,
    send_raw_call,
    send_twilio_messages,
    wait_for_hang_up,
)

STOP_MESSAGE = {"event": "stop", "stop": {}}
SILENCE = b"\xff"


def assert_alert_and_result(events, call):
    alert, result = events
    assert (alert["type"], result["type"], result["reason"]) == ("alert", "result", "end")
    assert {key: alert[key] for key in asdict(call.alert)} == pytest.approx(
        asdict(call.alert), abs=0.01
    )
    assert_result_equal(result, call.result)


def send_audiosocket_call(client, webhook, frames):
    call_id = str(uuid.uuid4())
    with client.connect_audiosocket(call_id) as connection:
        connection.sendall(frames)
        wait_for_hang_up(connection)
    return webhook.wait_for_events(call_id)


def test_concurrent_raw_streams_give_the_library_turns_and_one_alert(client, webhook, call):
    pcm = call.samples.tobytes()
    cases = [(call.ulaw, "ulaw", 160), (call.ulaw, "ulaw", 10**6), (pcm, "s16le", 1001)]

    def send_case(case):
        audio, encoding, packet_size = case
        return send_raw_call(client, audio, f"encoding={encoding}&sample_rate=8000", packet_size)

    with ThreadPoolExecutor() as pool:
        for events in pool.map(send_case, cases):
            turns = [event for event in events if event["type"] == "turn"]
            header = {"type": "turn", "call_id": events[-1]["call_id"]}
            assert turns == [header | turn for turn in events[-1]["turns"]]
            published = [event for event in events if event["type"] != "turn"]
            assert_alert_and_result(published, call)
            assert webhook.wait_for_events(header["call_id"]) == published


def test_alert_arrives_without_any_later_audio(client, call):
    with client.connect_websocket() as websocket:
        websocket.send(call.ulaw[: round(call.alert.time * 8000)])
        while (event := json.loads(websocket.recv(TIMEOUT_SECONDS)))["type"] == "turn":
            pass
    assert (event["type"], event["time"]) == ("alert", call.alert.time)


def test_disconnect_sends_the_result_to_the_webhook(client, webhook, call):
    with client.connect_websocket("/v1/stream?encoding=ulaw&call_id=dropped") as websocket:
        websocket.send(call.ulaw)
    _, result = webhook.wait_for_events("dropped")
    assert result["reason"] == "disconnect"
    assert_result_equal(result, call.result)


def test_call_without_audio_has_no_speech(client):
    (result,) = send_raw_call(client, b"")
    assert (result["status"], result["turns"]) == ("no_speech", [])


@pytest.mark.parametrize(
    ("query", "detail"),
    [
        ("", "encoding: Field required"),
        ("encoding=mp3", "encoding must be one of ulaw, alaw, s16le, not 'mp3'"),
        ("encoding=ulaw&sample_rate=8001", "not 8001"),
        ("encoding=ulaw&sample_rate=fast", "sample_rate: "),
        ("encoding=ulaw&call_id=a%0Ab", "printable characters"),
    ],
)
def test_invalid_parameters_fail_the_handshake(client, query, detail):
    response = client.get_handshake_response(f"/v1/stream?{query}")
    assert response.status_code == 422
    assert detail in json.loads(response.body)["detail"]


@pytest.mark.parametrize(
    ("message", "error"), [("[]", "only text message"), (b"RIFF....WAVE", "file header")]
)
def test_invalid_message_ends_the_call_with_its_cause(client, message, error):
    with client.connect_websocket() as websocket:
        websocket.send(message)
        (result,) = receive_events(websocket)
    assert (result["status"], result["reason"], websocket.close_code) == (
        "error",
        "error",
        1008,
    )
    assert error in result["message"]


@pytest.mark.parametrize("tracks", [["inbound"], ["inbound", "outbound"]], ids="+".join)
def test_twilio_call_without_outbound_audio_gives_the_library_turns(client, webhook, call, tracks):
    call_id, dtmf = f"CA{len(tracks)}", {"event": "dtmf", "dtmf": {"digit": "1"}}
    messages = [*build_twilio_start(call_id, tracks), dtmf, *build_twilio_media(call.ulaw)]
    assert send_twilio_messages(client, [*messages, STOP_MESSAGE]) == 1000
    assert_alert_and_result(webhook.wait_for_events(call_id), call)


def test_twilio_gaps_are_filled_with_silence(client, webhook, detector, call):
    start, end = (round(50 * seconds) for seconds in call.times[1])  # while the agent speaks
    media = build_twilio_media(call.ulaw)
    messages = [*build_twilio_start("CAgap"), *media[:start], *media[end:], STOP_MESSAGE]
    send_twilio_messages(client, messages)
    expected = np.insert(
        call.samples, 160 * end, np.zeros(40, np.int16)
    )  # timestamps start at 5 ms
    expected[160 * start : 160 * end] = 0
    assert_result_equal(webhook.wait_for_events("CAgap")[-1], detector.detect(expected, 8000))


def test_twilio_outbound_track_is_the_echo_reference(client, webhook, detector, call):
    agent, caller = call.stereo  # here the agent is the angry one
    inbound, outbound = encode_audio(caller + 0.15 * np.roll(agent, 800)), encode_audio(agent)
    stereo = np.stack([PacketDecoder("ulaw").decode(audio) for audio in (inbound, outbound)])
    expected = detector.detect(stereo, 8000, channel=1)
    assert len(expected.turns) < len(detector.detect(stereo[0], 8000).turns)
    media = build_twilio_media(inbound) + build_twilio_media(outbound, "outbound")
    # The outbound track arrives 100 ms late.
    media.sort(
        key=lambda x: int(x["media"]["timestamp"]) + 100 * (x["media"]["track"] != "inbound")
    )
    start = build_twilio_start("CAecho", ["inbound", "outbound"])
    send_twilio_messages(client, [*start, *media, STOP_MESSAGE])
    assert_result_equal(webhook.wait_for_events("CAecho")[-1], expected)


@pytest.mark.parametrize(
    ("media", "error"),
    [
        ({"timestamp": "0", "payload": "secret audio"}, "media.payload: not base64"),
        ({"timestamp": "-1", "payload": ""}, "media.timestamp"),
        ({"payload": "secret audio"}, "media.timestamp: Field required"),
    ],
)
def test_invalid_twilio_media_ends_the_call_without_quoting_audio(
    client, webhook, caplog, media, error
):
    messages = [*build_twilio_start(error), {"event": "media", "media": media}]
    assert send_twilio_messages(client, messages) == 1008
    (result,) = webhook.wait_for_events(error)
    assert error in result["message"]
    assert "secret" not in result["message"] + caplog.text


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        (build_twilio_media(SILENCE), "before `start`"),
        (build_twilio_start("CA", ["outbound"]), "lacks `inbound`"),
        (build_twilio_start("CA", sampleRate=16000), "start.mediaFormat.sampleRate"),
        (["text"], "invalid Twilio message"),
    ],
)
def test_unsupported_twilio_stream_is_closed_and_logged(client, caplog, messages, error):
    assert send_twilio_messages(client, messages) == 1008
    assert error in caplog.text


@pytest.mark.parametrize("seed", range(5))
def test_aligner_restores_both_tracks_despite_losses_and_reordering(seed):
    rng = np.random.default_rng(seed)
    tracks = rng.integers(0, 255, (2, 300, 160), np.uint8)
    is_lost = rng.random((2, 300)) < 0.2
    is_lost[:, -1] = False
    tracks[is_lost] = 255
    delays = [0, rng.integers(-200, 9)]  # in packets
    aligner, outputs = TrackAligner(has_reference=True), []
    for track, index in sorted(np.argwhere(~is_lost), key=lambda x: x[1] + delays[x[0]]):
        aligner.add_packet(track == 0, 20 * int(index), tracks[track, index].tobytes())
        outputs.append(aligner.pop_aligned_audio())
    outputs.append(aligner.pop_aligned_audio(is_final=True))
    assert [b"".join(x) for x in zip(*outputs, strict=True)] == [x.tobytes() for x in tracks]


def test_aligner_waits_longer_after_a_late_outbound_packet():
    aligner, reference = TrackAligner(has_reference=True), b""
    for index in range(100):
        aligner.add_packet(True, 20 * index, bytes(160))
        if index >= 30:
            aligner.add_packet(False, 20 * (index - 30), bytes([index - 30]) * 160)
        reference += aligner.pop_aligned_audio()[1]
    assert reference == SILENCE * 160 * 20 + np.arange(20, 70, dtype=np.uint8).repeat(160).tobytes()


def test_aligner_keeps_audio_after_timestamp_jitter_and_clock_changes():
    aligner = TrackAligner(has_reference=False)
    for value, timestamp in enumerate([0, 27, 38, 10**15, 10**15 + 40, 0]):
        aligner.add_packet(True, timestamp, bytes([value]) * 160)
    values = [0, 1, 2, *[255] * 50, 3, 255, 4, 5]
    assert aligner.pop_aligned_audio() == (np.repeat(np.uint8(values), 160).tobytes(), None)


def test_audiosocket_call_gives_the_library_turns(client, webhook, call):
    ignored = build_frame(0x03, b"5") + build_frame(0x42, b"unknown")
    frames = ignored + build_audio_frames(call.samples) + HANG_UP_FRAME
    assert_alert_and_result(send_audiosocket_call(client, webhook, frames), call)


def test_audiosocket_wideband_types_have_their_sample_rates(client, webhook, detector, call):
    def check_type(frame_type, sample_rate):
        samples = resample(call.stereo[0, : round(8000 * call.times[1][0])], 8000, sample_rate)
        samples = (samples * 2**15).astype(np.int16)
        frames = build_audio_frames(samples, frame_type, sample_rate) + HANG_UP_FRAME
        result = send_audiosocket_call(client, webhook, frames)[-1]
        assert len(result["turns"]) == 1
        assert_result_equal(result, detector.detect(samples, sample_rate))

    sample_rates = [12_000, 16_000, 24_000, 32_000, 44_100, 48_000, 96_000, 192_000]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_type, range(0x11, 0x19), sample_rates))


def test_audiosocket_sample_rate_may_change_during_a_call(client, webhook, call):
    first, second, third = np.array_split(call.samples, 3)
    frames = [
        build_audio_frames(first),
        build_audio_frames(resample(second / 2**15, 8000, 16_000), 0x12, 16_000),
        build_audio_frames(third),
    ]
    result = send_audiosocket_call(client, webhook, b"".join(frames) + HANG_UP_FRAME)[-1]
    assert result["angry"]
    expected = [turn.start for turn in call.result.turns]
    assert [turn["start"] for turn in result["turns"]] == pytest.approx(expected, abs=0.04)


def test_audiosocket_sends_silence_while_asterisk_sends_nothing(client, webhook):
    call_id = str(uuid.uuid4())
    with client.connect_audiosocket(call_id) as connection:
        assert receive_frame(connection) == (0x10, bytes(320))
        connection.sendall(build_frame(0x12, bytes(640)))
        while (frame := receive_frame(connection))[0] == 0x10:
            pass
        assert frame == (0x12, bytes(640))
    assert webhook.wait_for_events(call_id)[-1]["status"] == "no_speech"


@pytest.mark.parametrize(
    ("frame", "error"),
    [(build_frame(0xFF, b"\x02"), "error code 0x02"), (build_frame(0x10, b"odd"), "odd length 3")],
)
def test_audiosocket_error_keeps_the_earlier_turns(client, webhook, call, frame, error):
    result = send_audiosocket_call(client, webhook, build_audio_frames(call.samples) + frame)[-1]
    assert result["reason"] == "error" and error in result["message"]
    assert_result_equal(result, call.result)


def test_audiosocket_client_that_closes_at_once_loses_no_audio(client, webhook, call):
    call_id = str(uuid.uuid4())
    with client.connect_audiosocket(call_id) as connection:
        connection.sendall(build_audio_frames(call.samples))
    assert_alert_and_result(webhook.wait_for_events(call_id), call)


def test_audiosocket_requires_a_uuid_first(client, caplog):
    with client.connect_audiosocket() as connection:
        connection.sendall(build_frame(0x10, bytes(16)))
        wait_for_hang_up(connection)
    assert "must be a 16-byte UUID" in caplog.text
