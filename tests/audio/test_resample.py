import numpy as np
import pytest
import torch
import torchaudio

from anger.audio.fir import FIRFilter
from anger.audio.resample import design_resampling_filter, resample
from anger.audio.resample_stream import StreamResampler

# The filter that the stored models were trained with.
KERNEL = {
    "resampling_method": "sinc_interp_kaiser",
    "lowpass_filter_width": 32,
    "rolloff": 0.95,
    "beta": 7.0,
}
RATE_PAIRS = [
    (16000, 8000),
    (48000, 16000),
    (44100, 8000),
    (19980, 16000),
    (8000, 16000),
    (11025, 16000),
]


def generate_tone(hertz, rate):
    return np.sin(2 * np.pi * hertz * np.arange(rate) / rate).astype(np.float32)


@pytest.mark.parametrize(("rate", "target"), RATE_PAIRS)
def test_resample_equals_torchaudio_at_any_length(rate, target):
    reference = torchaudio.transforms.Resample(rate, target, **KERNEL)
    rng = np.random.default_rng(rate)
    for length in [1, 2, *rng.integers(3, 5000, 6)]:
        samples = rng.uniform(-1, 1, length).astype(np.float32)
        expected = reference(torch.from_numpy(samples)).numpy()
        np.testing.assert_allclose(
            resample(samples, rate, target), expected, atol=1e-5, strict=True
        )


@pytest.mark.parametrize("rate", [16000, 19980, 22050, 44100, 48000])
def test_resample_keeps_passband_and_removes_aliases(rate):
    inner = slice(200, -200)
    kept = resample(generate_tone(3400, rate), rate, 8000)
    np.testing.assert_allclose(kept[inner], generate_tone(3400, 8000)[inner], atol=2e-3)
    assert np.abs(resample(generate_tone(4100, rate), rate, 8000)[inner]).max() < 10 ** (-70 / 20)


def test_resample_approximates_uncommon_ratios_with_small_kernels():
    for rate in [44101, 383_999, *map(int, np.random.default_rng(0).integers(4000, 96000, 4))]:
        result = resample(generate_tone(1000, rate), rate, 16000)
        assert len(result) == pytest.approx(16000, rel=5e-4)
        assert np.abs(np.fft.rfft(result)).argmax() == 1000
        assert design_resampling_filter(rate, 16000).matrix.numel() < 2e6


def test_resample_accepts_equal_rates_and_empty_input():
    np.testing.assert_array_equal(
        resample(generate_tone(5, 8000), 8000, 8000), generate_tone(5, 8000)
    )
    assert resample(np.zeros(0, np.float32), 16000, 8000).shape == (0,)


@pytest.mark.parametrize(("rate", "target"), RATE_PAIRS)
def test_stream_resampler_equals_resample_for_any_packet_sizes(rate, target):
    rng = np.random.default_rng(rate)
    samples = rng.uniform(-1, 1, 5000).astype(np.float32)
    resampler = StreamResampler(rate, target)
    *packets, last = np.split(samples, np.sort(rng.integers(len(samples), size=30)))
    output = np.concatenate([*map(resampler.feed, packets), resampler.feed(last, last=True)])
    np.testing.assert_array_equal(output, StreamResampler(rate, target).feed(samples, last=True))
    np.testing.assert_allclose(output, resample(samples, rate, target), atol=1e-5, strict=True)


def test_resample_ignores_autocast():
    expected = resample(generate_tone(440, 16000), 16000, 8000)
    with torch.autocast("cpu"):
        np.testing.assert_array_equal(resample(generate_tone(440, 16000), 16000, 8000), expected)


def test_fir_filter_equals_numpy_correlation():
    rng = np.random.default_rng(0)
    for step in [1, 2, 5]:
        taps, samples = rng.normal(size=21), rng.normal(size=rng.integers(30, 900))
        expected = np.correlate(samples, taps, "same")[::step]
        np.testing.assert_allclose(
            FIRFilter(taps[None], step, delay=10)(samples), expected, atol=1e-4
        )
