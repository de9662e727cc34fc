import numpy as np
import pytest
import torch

from anger.features.prosody.formants import find_roots
from tests.features.prosody.signals import (
    BANDWIDTHS,
    FORMANTS,
    measure_features,
    parametrize_rate,
    synthesise_steady_vowel,
)


@parametrize_rate
def test_prosody_measures_formant_frequencies_and_bandwidths(rate):
    actual = measure_features(rate, synthesise_steady_vowel(rate, 100))
    for number in range(4):
        assert actual[f"F{number + 1} mean"] == pytest.approx(FORMANTS[number], rel=0.03)
        assert actual[f"F{number + 1} bandwidth median"] == pytest.approx(
            BANDWIDTHS[number], rel=0.25
        )


def test_find_roots_returns_real_and_complex_roots():
    rng = np.random.default_rng(0)
    angles = np.array([0.5, 1.2, 1.9, 2.6]) + rng.uniform(-0.25, 0.25, (200, 4))
    upper = rng.uniform(0.6, 0.99, (200, 4)) * np.exp(1j * angles)
    expected = np.hstack([upper, upper.conj(), rng.uniform(0.1, 0.9, (200, 2)) * [1, -1]])
    actual = find_roots(torch.tensor(np.stack([np.poly(row).real for row in expected], 1)).float())
    assert np.abs(actual.T.numpy()[:, None] - expected[:, :, None]).min(2).max() < 1e-3
