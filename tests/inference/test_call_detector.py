import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

import anger
from anger.audio.preprocess import preprocess_waveform
from anger.audio.resample import resample
from anger.audio.resample_stream import StreamResampler
from anger.inference import channel_scorer
from anger.inference.aggregation import compute_channel_score, compute_max_window_mean
from anger.inference.recording import find_turn_windows
from anger.inference.results import Result
from anger.simulation.line_sounds import LINE_SOUNDS
from examples.demo_calls import create_demo_call
from tests.helpers import FAST_OVERRIDES, run_cli_in_process

EMOTIONS = ["neutral", "neutral", "anger", "anger", "anger", "neutral"]


@pytest.fixture(scope="module")
def detector(call_model):
    return anger.load(call_model, device="cpu")


@pytest.fixture(scope="module")
def call():
    return create_demo_call(EMOTIONS)


@pytest.fixture(scope="module")
def long_speech(call):
    """Over 20 s with no pause, then silence, then the caller's ordinary turns."""
    samples, times = call
    turns = [samples[0, int(start * 8000) : int(end * 8000)] for start, end in times[::2]]
    speech = [preprocess_waveform(turn, 8000, 8000, True) for turn in turns]
    repeated = [turn for turn in speech for _ in range(3)]  # one outburst, so one speaker
    return np.concatenate([*repeated, np.zeros(8000, np.float32), samples[0]])


def split_randomly(samples, seed):
    rng = np.random.default_rng(seed)
    boundaries = np.cumsum(rng.integers(0, rng.choice([300, 3000, 90000]), len(samples) // 100))
    return np.split(samples, boundaries[boundaries < len(samples)])


def detect_stream(detector, packets, rate=8000):
    stream = detector.stream(sample_rate=rate)
    return [turn for packet in packets for turn in stream.feed(packet)] + stream.close()


def assert_turns_equal(turns, expected):
    assert expected
    assert [replace(t, score=0) for t in turns] == [replace(t, score=0) for t in expected]
    np.testing.assert_allclose([t.score for t in turns], [t.score for t in expected], atol=2e-3)


def test_detect_returns_one_turn_per_utterance_and_channel(detector, call):
    samples, times = call
    result = detector.detect(samples, sample_rate=8000)
    assert [turn.channel for turn in result.turns] == [1, 2] * len(EMOTIONS)
    np.testing.assert_allclose([(t.start, t.end) for t in result.turns], times, atol=0.5)
    assert [turn.angry for turn in result.get_turns(1)] == [e == "anger" for e in EMOTIONS]
    assert [channel.angry for channel in result.channels] == [True, False]
    assert (result.status, result.angry, result.score) == ("ok", True, result.channels[0].score)
    agent = detector.detect(samples.T, sample_rate=8000, channel=2)
    assert not agent.angry
    assert_turns_equal(agent.turns, result.get_turns(2))


def test_detect_merges_identical_channels_until_they_differ(detector, long_speech):
    mono = detector.detect(long_speech, 8000)
    assert detector.detect(np.stack([long_speech] * 2), 8000) == mono
    truncated = long_speech * (np.arange(len(long_speech)) < 150_000)
    result = detector.detect(np.stack([long_speech, truncated, truncated]), 8000)
    assert [channel.channel for channel in result.channels] == [1, 2]
    assert_turns_equal(result.get_turns(1), mono.turns)
    expected = detector.detect(truncated, 8000).turns
    assert_turns_equal(result.get_turns(2), [replace(turn, channel=2) for turn in expected])


@pytest.mark.parametrize(("seed", "rate"), list(enumerate([8000, 8000, 8000, 16000, 44100, 11025])))
def test_stream_matches_detect_for_any_packet_sizes(detector, long_speech, seed, rate):
    samples = resample(long_speech, 8000, rate)
    expected = detector.detect(samples, rate).turns
    assert max(turn.seconds for turn in expected) > 8  # so it has several windows
    assert_turns_equal(detect_stream(detector, split_randomly(samples, seed), rate), expected)


def test_wideband_model_streams_and_rejects_narrowband_audio(long_speech, tmp_path):
    run_cli_in_process("train", *FAST_OVERRIDES, f"output_dir={tmp_path}")
    wideband, samples = (
        anger.load(tmp_path / "model.safetensors"),
        resample(long_speech, 8000, 48000),
    )
    assert_turns_equal(
        detect_stream(wideband, split_randomly(samples, 0), 48000),
        wideband.detect(samples, 48000).turns,
    )
    for use_narrowband in (
        lambda: wideband.stream(8000),
        lambda: wideband.detect(long_speech, 8000),
    ):
        with pytest.raises(anger.AngerError, match="8000 Hz is below"):
            use_narrowband()


@pytest.mark.parametrize("rate", [11025, 16000, 44100, 48000])
def test_stream_resampler_matches_one_shot_resampling(rate):
    samples = np.random.default_rng(rate).uniform(-1, 1, 30_011).astype(np.float32)
    stream = StreamResampler(rate, 8000)
    parts = [stream.feed(packet) for packet in split_randomly(samples, rate)]
    parts.append(stream.feed(samples[:0], last=True))
    np.testing.assert_allclose(np.concatenate(parts), resample(samples, rate, 8000), atol=1e-5)


def test_stream_returns_turn_within_500_ms_after_provisional_scores(detector, long_speech):
    stream, packet, turns, provisional = detector.stream(), torch.empty(160), [], []
    for first in range(0, len(long_speech) - 160, 160):
        packet[:] = torch.from_numpy(long_speech[first : first + 160])  # one buffer, reused
        for turn in stream.feed(packet):
            assert 0 <= (first + 160) / 8000 - turn.end <= 0.5
            turns.append(turn)
        provisional.append(stream.current)
    assert_turns_equal(turns + stream.close(), detector.detect(long_speech, 8000).turns)
    assert provisional[0] is None
    assert stream.current is None
    assert {turn.start for turn in provisional[100:700]} == {turns[0].start}
    assert len({turn.score for turn in provisional[100:700]}) > 2
    assert stream.result.angry


def test_stream_scores_each_sample_at_most_twice(detector, long_speech, monkeypatch):
    scored, score_speech = [], channel_scorer.score_speech
    monkeypatch.setattr(
        channel_scorer,
        "score_speech",
        lambda m, clips: scored.extend(clips) or score_speech(m, clips),
    )
    turns = detect_stream(detector, np.array_split(long_speech, 2000))
    long_turns = [turn.seconds for turn in turns if turn.seconds > 3]
    limit = sum(turn.seconds for turn in turns) + sum(long_turns) + 0.2 * len(scored)
    assert sum(map(len, scored)) / 8000 <= limit


def test_stream_memory_is_bounded(detector, long_speech):
    stream = detector.stream()
    stream.feed(long_speech)
    tracemalloc.start()
    for _ in range(4):
        stream.feed(long_speech)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes < 1.5 * long_speech.nbytes


def test_concurrent_streams_are_independent(detector):
    calls = [create_demo_call(EMOTIONS[:4], seed)[0][0] for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        concurrent_turns = list(
            pool.map(lambda x: detect_stream(detector, np.array_split(x, 500)), calls)
        )
    for samples, turns in zip(calls, concurrent_turns, strict=True):
        assert_turns_equal(turns, detector.detect(samples, 8000).turns)


def test_detect_gives_same_result_for_file_and_int16_array(detector, call, tmp_path):
    soundfile.write(tmp_path / "call.wav", call[0].T, 8000)
    samples, _ = soundfile.read(tmp_path / "call.wav", dtype="int16")
    from_file = detector.detect(tmp_path / "call.wav")
    assert replace(from_file, path=None) == detector.detect(samples, np.int64(8000))


@pytest.mark.parametrize(
    "sound", [*LINE_SOUNDS.values(), lambda *_: np.zeros(0), lambda *_: np.ones(9000)]
)
def test_detect_reports_no_speech_for_line_sounds(detector, sound):
    for seed in range(5):
        result = detector.detect(sound(5, np.random.default_rng(seed)), 8000)
        assert (result.status, result.score, result.angry) == ("no_speech", None, False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((np.zeros(9),), "sample_rate"),
        ((np.full(9, np.nan), 8000), "NaN"),
        ((np.zeros(9, np.int32), 8000), "int16"),
        ((np.full(9, 20000.0), 8000), "±1"),
        ((b"\0\0", 8000), "not bytes"),
        ((np.zeros((2, 2, 9)), 8000), "channels, samples"),
        ((np.zeros(9), 8000, 2), "no channel 2"),
        ((np.zeros(9), 8000, None, 3), "speaker must be an integer from 1 to 2"),
        ((np.zeros(9), 6000), "below the model's"),
    ],
)
def test_detect_rejects_invalid_samples(detector, arguments, message):
    with pytest.raises(anger.AngerError, match=message):
        detector.detect(*arguments)


def test_stream_rejects_feed_after_close(detector):
    stream = detector.stream()
    assert stream.close() == stream.close() == []
    with pytest.raises(anger.AngerError, match="closed"):
        stream.feed(np.zeros(160))


@pytest.mark.parametrize("seed", range(5))
def test_compute_max_window_mean_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    seconds, scores = rng.integers(1, 6, 20), rng.normal(size=20)
    means = np.convolve(np.repeat(scores, seconds), np.ones(7) / 7, "valid")
    assert compute_max_window_mean(seconds, scores, 7) == pytest.approx(means.max())


def test_compute_channel_score_decreases_with_length_and_keeps_peaks():
    neutral = [-3, -2, 0.5, -4]
    assert compute_channel_score([1.5], [0.7]) == pytest.approx(0.7)
    assert (
        compute_channel_score([2] * 400, neutral * 100)
        < compute_channel_score([2] * 8, neutral * 2)
        < 0
    )
    assert compute_channel_score([2] * 403, neutral * 50 + [3, 3, 3] + neutral * 50) > 1


@pytest.mark.parametrize("model", ["compact", None])
def test_detect_is_independent_of_autocast_and_default_dtype(call_model, call, model):
    detector, samples = anger.load(model or call_model), resample(call[0][0, :80_000], 8000, 44100)
    expected = detector.detect(samples, 44100).turns
    with torch.autocast("cpu"):
        assert_turns_equal(detector.detect(samples, 44100).turns, expected)
    torch.set_default_dtype(torch.float64)
    try:
        assert_turns_equal(detector.detect(samples, 44100).turns, expected)
    finally:
        torch.set_default_dtype(torch.float32)


def test_result_from_dict_reads_to_dict(detector, call):
    result = detector.detect(call[0][:, :60_000], 8000)
    for expected in (result, Result("a.wav", "error", message="damaged", target="sadness")):
        assert Result.from_dict(json.loads(json.dumps(expected.to_dict())) | {"x": 1}) == expected
    with pytest.raises(anger.AngerError, match=r"turns\.0\.start"):
        Result.from_dict(result.to_dict() | {"turns": [{"channel": 1}]})


def test_find_turn_windows_matches_detect(detector, call):
    samples = call[0][:, :100_000].astype(np.float32)
    turns = find_turn_windows(detector.model, [(samples, 8000)], None, 2)
    spans = [np.divide(windows[-1].completed_turn, 8000) for windows in turns]
    expected = detector.detect(samples, 8000, channel=2).turns
    np.testing.assert_allclose(spans, [(turn.start, turn.end) for turn in expected], atol=1e-3)
