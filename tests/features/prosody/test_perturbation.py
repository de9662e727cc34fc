import numpy as np
import pytest

from tests.features.prosody.signals import measure_features, parametrize_rate, synthesise_vowel


@parametrize_rate
@pytest.mark.parametrize("deviation", [0.01, 0.02])
def test_jitter_equals_mean_second_difference_of_periods(rate, deviation):
    periods = (1 + np.random.default_rng(0).normal(0, deviation, 120)) / 120
    expected = np.abs(np.diff(periods, 2)).mean() / periods.mean()
    assert measure_features(rate, synthesise_vowel(rate, periods))["jitter"] == pytest.approx(
        expected, rel=0.15
    )


@parametrize_rate
@pytest.mark.parametrize("deviation", [0.03, 0.08])
def test_shimmer_equals_mean_second_difference_of_amplitudes(rate, deviation):
    amplitudes = 1 + np.random.default_rng(0).normal(0, deviation, 120)
    expected = np.abs(np.diff(amplitudes, 2)).mean() / amplitudes.mean()
    actual = measure_features(rate, synthesise_vowel(rate, np.full(120, 1 / 120), amplitudes))
    assert actual["shimmer"] == pytest.approx(expected, rel=0.15)
    assert actual["jitter"] < 0.005
