import itertools

import numpy as np
import pytest
import torch
from scipy.signal import butter, sosfilt

from anger.features.prosody.viterbi import find_best_path
from tests.features.prosody.signals import (
    measure_features,
    parametrize_rate,
    synthesise_steady_vowel,
    synthesise_vowel,
)


@parametrize_rate
@pytest.mark.parametrize("f0", [80, 123, 217, 390, 570])
def test_prosody_measures_f0_and_no_perturbation_in_steady_vowel(rate, f0):
    actual = measure_features(rate, synthesise_steady_vowel(rate, f0))
    assert actual["F0 quantile 3"] == pytest.approx(f0, rel=0.003)
    assert actual["F0 mean"] == pytest.approx(f0, rel=0.01)
    assert actual["fraction F0 static"] > 0.9
    assert actual["fraction voiced"] > 0.9
    assert 0 < actual["jitter"] < 0.005
    assert 0 < actual["shimmer"] < 0.03


def test_prosody_measures_f0_with_missing_fundamental():
    band = butter(8, [300, 3400], "band", fs=8000, output="sos")
    actual = measure_features(8000, sosfilt(band, synthesise_steady_vowel(8000, 110)))
    assert actual["F0 mean"] == pytest.approx(110, rel=0.01)


@parametrize_rate
def test_prosody_measures_slope_of_f0_sweep(rate):
    actual = measure_features(
        rate, synthesise_vowel(rate, 1 / np.sqrt(150**2 + 2 * 200 * np.arange(100)))
    )
    assert actual["F0 slope"] == pytest.approx(200, rel=0.03)
    assert actual["F0 range"] == pytest.approx(100, rel=0.05)
    assert actual["detrended F0 std"] < 1
    assert actual["fraction F0 rise"] > 0.9
    assert actual["relative position of F0 maximum"] > 0.95


@pytest.mark.parametrize("steps", range(1, 8))
def test_find_best_path_matches_exhaustive_search(steps):
    scores = np.random.default_rng(steps).normal(size=(3, 3, 4, steps))
    paths = np.array([(0, *inner, 0) for inner in itertools.product(range(3), repeat=steps - 1)])
    totals = scores[paths[:, :-1], paths[:, 1:], :, np.arange(steps)].sum(1)
    np.testing.assert_array_equal(find_best_path(torch.tensor(scores)), paths[totals.argmax(0)])
