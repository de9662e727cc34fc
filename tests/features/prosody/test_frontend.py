import numpy as np
import pytest
import soundfile
import torch
from scipy.signal import resample_poly
from torch.nn.utils.rnn import pad_sequence

from anger.features.prosody import Prosody
from tests.features.prosody.signals import (
    measure_features,
    parametrize_rate,
    synthesise_steady_vowel,
    synthesise_utterance,
)


def test_prosody_sets_partition_the_features():
    assert len(set(Prosody.names)) == Prosody.features
    assert sorted(sum(Prosody.sets.values(), [])) == list(range(Prosody.features))
    examples = {
        "voice": {"logANAQ", "jitter", "F1 std", "F4 bandwidth median"},
        "intensity": {"relative position of intensity maximum", "intensity quantile 5"},
        "duration": {"silence mean duration", "syllable mean duration", "fraction voiced"},
        "f0": {"mean delta-delta F0", "fraction F0 rise", "detrended F0 range"},
    }
    assert Prosody.sets.keys() == examples.keys()
    for key, names in examples.items():
        assert names <= {Prosody.names[index] for index in Prosody.sets[key]}


@parametrize_rate
@pytest.mark.parametrize("samples", [0, 1, 2, 79, 81, 161, 8000])
@pytest.mark.parametrize("level", [0.0, 0.3])
def test_prosody_returns_zeros_for_constant_signal(rate, samples, level):
    assert not any(measure_features(rate, np.full(samples, level)).values())


@parametrize_rate
@pytest.mark.parametrize("extreme_value", [1e-30, 1e30, np.inf, np.nan])
def test_prosody_is_finite_for_extreme_samples(rate, extreme_value):
    speech = synthesise_utterance(rate, 0)
    square = torch.arange(len(speech)).mul(0.1).sin().sign()
    batch = torch.stack(
        [speech * extreme_value, speech.index_fill(0, torch.tensor(900), extreme_value), square]
    )
    assert Prosody(rate)(batch).abs().max() < 1e5


@parametrize_rate
def test_prosody_ignores_dc_offset_and_shifts_only_levels_with_gain(rate):
    speech = synthesise_utterance(rate, 1)
    expected = measure_features(rate, speech)
    levels = ["intensity minimum", "intensity maximum", "intensity mean", "logANAQ"]
    levels += ["amplitude of voicing", *(f"intensity quantile {n}" for n in range(1, 6))]
    for name in levels:
        expected[name] -= 20 * np.log10(4)
    assert measure_features(rate, speech / 4 + 0.1) == pytest.approx(expected, rel=1e-3, abs=1e-3)


def assert_batch_invariance(rate, clips, padding):
    prosody = Prosody(rate)
    expected = torch.cat([prosody(clip[None]) for clip in clips])
    order = np.random.default_rng(0).permutation(len(clips))
    batch = pad_sequence([clips[index] for index in order], True, padding)
    lengths = torch.tensor([len(clips[index]) for index in order])
    batched = prosody(torch.nn.functional.pad(batch, (0, 777), value=padding), lengths)
    torch.testing.assert_close(batched, expected[order], rtol=1e-4, atol=1e-4)
    assert prosody.count_frames(lengths).tolist() == [1] * len(clips)


@parametrize_rate
@pytest.mark.parametrize("padding", [0.0, 5.0, np.nan])
def test_prosody_is_invariant_to_batch_padding_and_order(rate, padding):
    clips = [synthesise_utterance(rate, seed) for seed in range(6)]
    truncated_vowel = torch.tensor(
        synthesise_steady_vowel(rate, 150)[rate // 10 : rate // 3], dtype=torch.float32
    )
    clips += [truncated_vowel, truncated_vowel, torch.zeros(500), torch.ones(1), torch.zeros(0)]
    assert_batch_invariance(rate, clips, padding)


@pytest.fixture
def emodb_paths(real_data):
    return sorted((real_data / "emodb" / "wav").glob("*.wav"))[::15]


@parametrize_rate
def test_prosody_contours_match_praat(rate, emodb_paths):
    pytest.importorskip("parselmouth")
    from benchmarks.prosody import measure_agreement

    actual = measure_agreement(emodb_paths, rate)
    assert actual["same voicing decision, % of frames"] >= 95
    assert actual["pitch within 5%, % of frames"] >= 95
    assert actual["intensity, median difference in dB"] < 0.5
    for number in range(1, 5):
        assert actual[f"F{number}, median difference in %"] < 5


@parametrize_rate
def test_prosody_is_batch_invariant_on_real_speech(rate, emodb_paths):
    recordings = (soundfile.read(path, dtype="float32") for path in emodb_paths)
    clips = [
        torch.from_numpy(resample_poly(samples, rate, original_rate))
        for samples, original_rate in recordings
    ]
    assert_batch_invariance(rate, clips, 1.0)
