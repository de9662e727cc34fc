"""Echo, two people on one channel, and rants, on speakers that no shipped model was trained on."""

from dataclasses import replace
from itertools import islice, product

import numpy as np
import pytest

import anger
from anger.inference import diarisation, recording
from anger.inference.speaker_clustering import _decode_labels
from anger.simulation.calls import add_echo
from anger.simulation.codecs import apply_codec
from benchmarks import speakers as benchmark
from recipes.speaker_data import align_turns, read_harper_calls
from tests.inference.test_call_detector import assert_turns_equal, detect_stream


@pytest.fixture(scope="module")
def detector():
    return anger.load("compact", "cpu")


@pytest.fixture(scope="module")
def actors(real_data):
    return benchmark.list_actors(real_data, "cremad", "test")


@pytest.fixture(scope="module")
def dialog(actors):
    """An angry agent on channel 2 speaks first; the caller is calm."""
    return benchmark.assemble_dialog(actors, ("neutral", "anger"), np.random.default_rng(0))


@pytest.fixture(scope="module")
def mono(dialog):
    return dialog[0].sum(axis=0)


@pytest.fixture(scope="module")
def mono_result(detector, mono):
    return detector.detect(mono, 8000)


@pytest.mark.parametrize(("gain", "delay", "codec"), [(-10, 0.4, "gsm"), (-25, 0.1, "opus_6kbps")])
def test_echo_is_not_scored_in_recording_or_stream(detector, dialog, gain, delay, codec):
    (near, far), times = dialog
    near = apply_codec(add_echo(near, far, gain, delay), codec)
    turns = detector.detect(np.stack([near, far]), 8000, channel=1).turns
    assert len(detector.detect(near, 8000).turns) > len(turns)
    for turn in turns:
        assert any(start - 0.3 < turn.start < turn.end < end + 0.5 for start, end in times[1::2])
    assert len(turns) >= len(times[1::2])
    stream, packets = detector.stream(), np.array_split(np.stack([near, far]), 97, axis=1)
    streamed = [turn for packet in packets for turn in stream.feed(*packet)]
    assert_turns_equal(streamed + stream.close(), turns)


def test_harper_calls_mixed_to_mono_are_attributed(detector, real_data):
    seconds = np.zeros(3)
    for channels, rows in islice(read_harper_calls(real_data, "test"), 6):
        turns = detector.detect(channels.mean(axis=0), 8000).turns
        seconds += benchmark.compute_attribution(turns, align_turns(channels, rows))
    assert seconds[0] >= 0.9 * seconds[1]


def test_speaker_with_outburst_is_not_split(detector, actors):
    rng = np.random.default_rng(0)
    for actor in actors[:4]:
        samples = benchmark.assemble_outburst(actor, rng)
        result = detector.detect(samples, 8000, speaker=1)
        assert not result.speakers and {turn.speaker for turn in result.turns} == {None}
    assert_turns_equal(detect_stream(detector, [samples]), result.turns)
    with pytest.raises(anger.AngerError, match="has no speaker 2"):
        detector.detect(samples, 8000, speaker=2)


def test_speaker_selects_turns_in_order_of_first_speech(detector, dialog, mono, mono_result):
    starts = [start for start, _ in dialog[1]]
    for turn in mono_result.turns:
        assert turn.speaker == 2 - np.searchsorted(starts, (turn.start + turn.end) / 2) % 2
    agent, caller = mono_result.speakers
    assert mono_result.score == agent.score > caller.score
    lossy_stereo = np.stack([mono, mono + 0.05 * np.roll(mono, 1)])
    result = detector.detect(lossy_stereo, 8000, speaker=2)
    assert (result.speakers, result.score) == ([caller], caller.score)
    assert result.turns == mono_result.get_turns(1, speaker=2)
    with pytest.raises(anger.AngerError, match="2 channels differ, so use --channel"):
        detector.detect(dialog[0], 8000, speaker=1)


def test_channel_is_refused_only_if_verdicts_differ(mono, mono_result):
    detector, (agent, caller) = anger.load("compact", "cpu"), mono_result.speakers
    detector.model.threshold.fill_((agent.score + caller.score) / 2)
    with pytest.raises(anger.AngerError, match="only speaker 1 is angry.*--speaker"):
        detector.detect(mono, 8000, channel=1)
    detector.model.threshold.fill_(agent.score + 1)
    result = detector.detect(mono, 8000, channel=1)
    assert result.speakers == [replace(speaker, angry=False) for speaker in (agent, caller)]


def test_speakers_keep_numbers_across_batches_and_within_turns(detector, dialog, monkeypatch):
    monkeypatch.setattr(recording, "_BATCH_WINDOWS", 8)
    call, times = dialog
    samples, labels, clips = call.sum(axis=0), [], []
    for index in [*range(8), *range(8), *range(1, 8), *range(8)]:
        clip = samples[int(8000 * times[index][0]) : int(8000 * times[index][1])]
        first, last = np.flatnonzero(np.abs(clip) > 0.15 * np.abs(clip).max())[[0, -1]]
        start = sum(map(len, clips)) / 8000
        labels.append((1 + index % 2, start, start + (last - first) / 8000))
        clips += [clip[first:last], np.zeros(5000 * (index % 2))]  # the caller answers at once
    turns = detector.detect(np.concatenate(clips), 8000).turns
    right_seconds, total_seconds, _ = benchmark.compute_attribution(turns, labels)
    assert right_seconds >= 0.85 * total_seconds


def test_short_recording_is_not_embedded(detector, mono, monkeypatch):
    monkeypatch.delattr(diarisation, "embed_cells")
    assert detector.detect(mono[:48_000], 8000).turns


def test_real_rant_raises_alert_within_4_seconds(actors):
    detector, rng = anger.load("accurate", "cpu"), np.random.default_rng(0)
    for actor in actors[:2]:
        is_flagged, delay = benchmark.measure_rant(detector, actor, rng)
        assert is_flagged and 0 < delay <= 4


@pytest.mark.parametrize("seed", range(5))
def test_decode_labels_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    margins, penalties = rng.normal(size=9), rng.choice([0, 0.7, np.inf], 9)
    expected = max(
        map(np.array, product([False, True], repeat=9)),
        key=lambda labels: margins @ labels - penalties[1:][np.diff(labels)].sum(),
    )
    np.testing.assert_array_equal(_decode_labels(margins, penalties), expected)
