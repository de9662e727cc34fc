import io

import numpy as np
import pytest
import soundfile

import anger
from anger.audio.preprocess import normalise_level
from anger.cli.output_writers import write_stream
from anger.inference import channel_scorer
from anger.inference.stream import score_streams
from examples.demo_calls import create_demo_call
from tests.inference.test_call_detector import assert_turns_equal, detect_stream, split_randomly


@pytest.fixture(scope="module")
def detector(call_model):
    return anger.load(call_model, device="cpu")


@pytest.fixture(scope="module")
def rant_call(detector):
    """A neutral turn, then over 8 s of anger without a pause; and the time of its start."""
    samples = create_demo_call(["neutral"] + ["anger"] * 3)[0][0]
    neutral, *angry = detector.detect(samples, 8000).turns
    clips = [samples[int(8000 * turn.start) : int(8000 * turn.end)] for turn in angry]
    prefix = samples[: int(8000 * (neutral.end + 1))]
    rant = normalise_level(np.resize(np.concatenate(clips), 9 * 8000))
    return np.concatenate([prefix, rant, np.zeros(8000)]).astype(np.float32), len(prefix) / 8000


def test_rant_raises_result_and_alert_within_4_seconds(detector, rant_call):
    (samples, rant_start), stream = rant_call, detector.stream()
    packets = iter(np.split(samples, range(160, len(samples), 160)))
    turns = []
    while not stream.result.angry:
        assert stream.alert is None
        turns += stream.feed(next(packets))
    alert = stream.alert
    assert rant_start + 2.5 < alert.time == stream.seconds < rant_start + 4
    assert alert.score == stream.result.score
    assert [turn.angry for turn in stream.result.turns] == [False, True] and len(turns) == 1
    turns += [turn for packet in packets for turn in stream.feed(packet)] + stream.close()
    assert stream.alert == alert
    assert stream.result.turns == turns
    assert_turns_equal(turns, detector.detect(samples, 8000).turns)


def test_score_streams_uses_one_batch_and_alerts_for_any_packet_sizes(
    detector, rant_call, monkeypatch
):
    samples, expected = rant_call[0], detector.stream()
    for packet in split_randomly(samples, 1):
        expected.feed(packet)
    expected.close()
    batches, score_speech = [], channel_scorer.score_speech
    monkeypatch.setattr(
        channel_scorer, "score_speech", lambda m, x: batches.append(x) or score_speech(m, x)
    )
    streams = [detector.stream() for _ in range(3)]
    for stream, packets in zip(streams, [[samples], split_randomly(samples, 2), []], strict=True):
        for packet in packets:
            stream.append(packet)
        stream.end()
    assert [stream.needs_scoring for stream in streams] == [True, True, False]
    assert streams[0].pending_seconds > expected.result.speech_seconds
    *turns, silent_turns = score_streams(streams)
    assert len(batches) == 1 and not silent_turns
    for stream, stream_turns in zip(streams, turns, strict=False):
        assert_turns_equal(stream_turns, expected.result.turns)
        assert (stream.alert.time, stream.pending_seconds) == (expected.alert.time, 0)


def test_score_streams_keeps_pending_windows_after_error(detector, rant_call, monkeypatch):
    stream = detector.stream()
    stream.append(rant_call[0])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(channel_scorer, "score_speech", lambda *_: 1 / 0)
        score_streams([stream])
    assert len(stream.close()) == 2


@pytest.mark.parametrize("encoding", ["ulaw", "alaw", "s16le"])
def test_stream_decodes_bytes_of_any_length(detector, rant_call, encoding):
    raw_format = {"format": "RAW", "subtype": encoding.replace("s16le", "pcm_16").upper()}
    file = io.BytesIO()
    soundfile.write(file, rant_call[0][:40_000], 8000, **raw_format)
    data, stream, turns = file.getvalue(), detector.stream(8000, encoding), []
    for start in range(0, len(data), 333):
        packet = data[start : start + 333]
        turns += stream.feed(packet, reference=packet if start % 2 else None)
    file.seek(0)
    samples, _ = soundfile.read(file, dtype="int16", samplerate=8000, channels=1, **raw_format)
    assert_turns_equal(turns + stream.close(), detect_stream(detector, [samples]))


@pytest.mark.parametrize(
    ("encoding", "arguments", "message"),
    [
        ("gsm", (b"",), "ulaw, alaw, s16le, not 'gsm'"),
        (None, (b"\0\0",), "encoding=...*not bytes"),
        ("ulaw", (np.zeros(2),), "must be bytes"),
        ("ulaw", (b"\0\0", b"\0"), "reference has length 1"),
        (None, (np.zeros(2), np.zeros((2, 2))), "reference of a stream"),
    ],
)
def test_stream_rejects_invalid_packets(detector, encoding, arguments, message):
    with pytest.raises(anger.AngerError, match=message):
        detector.stream(8000, encoding).feed(*arguments)


def test_write_stream_prints_one_alert_before_turn_ends(detector, rant_call, capsys):
    samples, rant_start = rant_call

    def generate_packets():
        first, rest = np.split(samples, [int(8000 * (rant_start + 4))])
        yield first
        output = capsys.readouterr()
        assert len(output.out.splitlines()) == 1 and "Alert at" in output.err
        yield rest

    write_stream(detector.stream(), generate_packets(), "jsonl", "-")
    output = capsys.readouterr()
    assert len(output.out.splitlines()) == 1
    assert output.err.startswith("The call as a whole: ANGRY")
