import copy

import numpy as np
import pytest

from anger.audio.echo import EchoSuppressor
from anger.audio.resample import resample
from anger.simulation.calls import add_echo
from anger.simulation.codecs import apply_codec
from examples.demo_calls import create_demo_call


@pytest.fixture(scope="module")
def call():
    """The caller, the agent, and the sample range of each turn, starting with the caller's."""
    samples, times = create_demo_call(["neutral"] * 2)
    spans = [slice(int(8000 * start), int(8000 * end)) for start, end in times]
    return *samples.astype(np.float32), spans


def suppress_echo(near, far, sample_rate=8000):
    return EchoSuppressor(sample_rate).feed(near, far, is_final=True)


def compute_level(samples):
    return 10 * np.log10(np.mean(np.square(samples)) + 1e-12)


@pytest.mark.parametrize("delay", [0, 0.13, 0.4])
@pytest.mark.parametrize("gain", [-10, -22])
def test_suppressor_removes_coded_echo_and_keeps_near_speech(call, gain, delay):
    near, far, spans = call
    echoed = apply_codec(add_echo(near, far, gain, delay), "gsm")
    output = suppress_echo(echoed, far)
    assert len(output) == len(near)
    for span in spans[1::2]:
        assert compute_level(output[span]) < compute_level(near[span]) + 4
    for span in spans[::2]:
        assert compute_level((output - echoed)[span]) < compute_level(near[span]) - 25


def test_suppressor_keeps_double_talk(call):
    near, far, spans = call
    near = near + np.roll(near, spans[3].start - spans[0].start)
    output = suppress_echo(apply_codec(add_echo(near, far, -16, 0.2), "gsm"), far)
    assert compute_level(output[spans[3]]) == pytest.approx(compute_level(near[spans[3]]), abs=1.5)


def test_suppressor_changes_nothing_without_echo(call):
    near, far, _ = call
    for reference in (
        far,
        np.roll(far, -20_000),  # double talk
        np.zeros_like(near),
        near,
        0.8 * apply_codec(near, "gsm"),  # the other channel of a mono file in lossy stereo
        add_echo(far, near, -10, 0),  # the echo is on the other side
        add_echo(far, near, -10, 0.05),
    ):
        np.testing.assert_array_equal(suppress_echo(near, reference), near)


@pytest.mark.parametrize("sample_rate", [8000, 11025, 16000])
def test_suppressor_is_independent_of_packet_sizes(call, sample_rate):
    near, far = (resample(x, 8000, sample_rate) for x in (add_echo(*call[:2], -12, 0.3), call[1]))
    rng, suppressor, parts = np.random.default_rng(sample_rate), EchoSuppressor(sample_rate), []
    for packet in np.split(np.stack([near, far]), np.cumsum(rng.integers(0, 3000, 150)), axis=1):
        parts.append(suppressor.feed(*packet))
    parts.append(copy.deepcopy(suppressor).feed(near[:0], far[:0], is_final=True))
    expected = suppress_echo(near, far, sample_rate)
    assert not np.array_equal(expected, near)
    np.testing.assert_array_equal(np.concatenate(parts), expected)


def test_suppressor_follows_change_and_end_of_echo(call):
    near, far, spans = call
    parts = [add_echo(near, far, -12, 0.1), add_echo(near, far, -18, 0.3), near, near]
    output = suppress_echo(np.concatenate(parts), np.tile(far, 4)).reshape(4, -1)
    assert compute_level(output[1, spans[3]]) < compute_level(near[spans[3]]) + 4
    np.testing.assert_array_equal(output[3], near)
