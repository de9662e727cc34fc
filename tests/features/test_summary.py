import numpy as np
import pytest
import torch

from anger.audio.preprocess import normalise_level
from anger.audio.resample import resample
from anger.data.audio import read_utterance
from anger.data.demo import create_demo_corpus
from anger.errors import AngerError
from anger.features.summary import Summary


@pytest.fixture(scope="module")
def summary():
    return Summary()


@pytest.fixture(scope="module")
def speech():
    return torch.from_numpy(
        normalise_level(resample(*read_utterance(create_demo_corpus()[0]), 8000))
    )


@pytest.mark.parametrize("rate", [8000, 16000])
def test_summary_is_invariant_to_batch_and_padding(speech, rate):
    summary, lengths = Summary(rate), [len(speech), 4321, 150]
    batched = summary(speech.expand(3, -1), torch.tensor(lengths))
    assert batched.shape == (3, 1, summary.features)
    for vector, length in zip(batched, lengths, strict=True):
        torch.testing.assert_close(vector, summary(speech[None, :length])[0], atol=2e-3, rtol=0)


@pytest.mark.parametrize("length", [0, 1, 200, 8000])
@pytest.mark.parametrize("value", [0.0, 1.0])
def test_summary_is_finite_for_constant_and_short_input(summary, length, value):
    assert summary(torch.full((1, length), value)).isfinite().all()


@pytest.mark.parametrize("hz", [90, 140, 260, 480])
def test_estimate_pitch_handles_missing_fundamental(summary, hz):
    time = np.arange(len(summary.window)) / 8000
    harmonics = [np.cos(2 * np.pi * f * time) for f in range(2 * hz, 3400, hz)]
    noise = np.random.default_rng(0).standard_normal(len(time))
    frames = torch.tensor(np.stack([sum(harmonics), noise])).float() * summary.window
    octaves, voicing = summary.estimate_pitch(
        torch.fft.rfft(frames, summary.fft_size).abs().square()
    )
    assert 200 * 2 ** float(octaves[0]) == pytest.approx(hz, rel=0.03)
    assert voicing[0] > 2 * voicing[1]


def test_summary_weights_second_half_in_noise(summary, speech):
    noise = 0.15 * torch.randn(len(speech), generator=torch.Generator().manual_seed(0))
    vectors = summary(torch.stack([speech, speech + noise]))[:, 0, :-1]
    clean_norms, noisy_norms = vectors.unflatten(1, (2, -1)).norm(dim=2)
    assert clean_norms[0] > 3 * clean_norms[1]
    assert noisy_norms[1] > 3 * noisy_norms[0]


def test_summary_is_independent_of_global_seed(summary, speech):
    with torch.random.fork_rng():
        torch.manual_seed(123)
        rebuilt = Summary()
    assert not rebuilt.state_dict()
    assert torch.equal(rebuilt(speech[None]), summary(speech[None]))


def test_summary_rejects_zero_units():
    with pytest.raises(AngerError, match="units"):
        Summary(units=0)
