import numpy as np
import pytest
import torch

from anger.features.prosody.frames import WINDOW_SECONDS
from anger.features.prosody.syllables import Syllables
from tests.features.prosody.signals import (
    measure_features,
    parametrize_rate,
    synthesise_steady_vowel,
)


def test_prosody_weights_syllables_equally():
    parts = [
        np.zeros(4000),
        synthesise_steady_vowel(8000, 120, 0.2),
        np.zeros(2400),
        synthesise_steady_vowel(8000, 200, 0.6),
    ]
    actual = measure_features(8000, np.concatenate([*parts, np.zeros(4000)]))
    assert actual["F0 mean"] == pytest.approx(160, rel=0.01)
    # The window extends each sound by up to half its length at both ends.
    assert actual["syllable mean duration"] == pytest.approx(0.4 + WINDOW_SECONDS, abs=0.02)
    assert actual["silence mean duration"] == pytest.approx(0.3, abs=0.04)


def test_syllables_assign_unvoiced_frames_to_nearest_adjacent_nucleus():
    frame_types = "..uuVVVVuuuuVVVVVuuuuuu.VVVV.....uVVVu......VVVV" + "u" * 17
    expected_ids = "..000000001111111111111.2222................3333" + "3" * 15 + ".."
    f0 = torch.tensor([[100.0 * (frame_type == "V") for frame_type in frame_types]])
    intensity = torch.tensor([[30.0 if frame_type == "." else 70.0 for frame_type in frame_types]])
    syllables = Syllables(f0, intensity)
    actual = np.full(len(frame_types), ".")
    actual[syllables.span_indices[1]] = syllables.spans.ids.numpy()
    assert "".join(actual) == expected_ids
    assert {
        name: value.item() for name, value in syllables.compute_durations().items()
    } == pytest.approx(
        {
            "silence duration": 0.11,
            "silence mean duration": 0.055,
            "syllable mean duration": 0.11,
            "fraction voiced": 17 / 63,
        }
    )


@parametrize_rate
def test_prosody_returns_zeros_for_vowel_shorter_than_nucleus(rate):
    for samples in (1, rate // 200, 3 * rate // 100):
        assert not any(
            measure_features(
                rate, synthesise_steady_vowel(rate, 200)[rate // 10 :][:samples]
            ).values()
        )


@parametrize_rate
def test_prosody_measures_only_silence_without_voiced_frames(rate):
    noise = np.random.default_rng(0).normal(0, 0.1, rate // 2)
    actual = measure_features(rate, np.concatenate([noise, np.zeros(rate // 2), noise]))
    assert {name: value for name, value in actual.items() if value} == pytest.approx(
        {"silence duration": 0.5, "silence mean duration": 0.5}, abs=0.04
    )
