import numpy as np
import pytest
import torch

from anger.features.prosody.frames import BIN_HZ
from anger.features.prosody.segments import Segments
from anger.features.prosody.voice_source import compute_voice_source
from tests.features.prosody.signals import measure_features, parametrize_rate


def create_single_segment(rows):
    return Segments(torch.zeros(rows, dtype=torch.long), 1)


@parametrize_rate
def test_prosody_measures_levels_of_two_harmonics(rate):
    phase = 2 * np.pi * 250 * np.arange(rate) / rate
    actual = measure_features(rate, 0.2 * np.sin(phase) + 0.1 * np.sin(2 * phase))
    power = (0.2**2 + 0.1**2) / 2
    assert actual["intensity quantile 3"] == pytest.approx(10 * np.log10(power / 4e-10), abs=0.05)
    assert actual["open quotient"] == pytest.approx(20 * np.log10(2), abs=0.1)


def test_compute_voice_source_matches_published_definitions():
    spectrum = torch.zeros(257)
    for hz, level in {200: 70, 400: 67, 600: 75, 1400: 60, 2400: 48}.items():
        spectrum[round(hz / BIN_HZ)] = 4e-10 * 10 ** (level / 10)
    actual = compute_voice_source(
        spectrum.expand(2, -1),
        torch.tensor([195.0, 205.0]),
        torch.tensor([650.0, 1350, 2450, 3300]).expand(2, -1),
        torch.tensor([[80.0, 1, 1, 1], [100, 1, 1, 1]]),
        create_single_segment(2),
    )
    assert {name: value.item() for name, value in actual.items()} == pytest.approx(
        {
            "open quotient": 3,
            "glottal opening": -5,
            "amplitude of voicing": 70,
            "rate of closure": 22,
            "skewness": 10,
            "completeness of closure": 90,
            "logANAQ": 48 + 20 * np.log10(200),
        },
        abs=1e-3,
    )
