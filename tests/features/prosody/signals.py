"""Synthetic speech with known prosodic features."""

import numpy as np
import pytest
import torch

from anger.features.prosody import Prosody

FORMANTS = (600, 1400, 2400, 3300, 4500)
BANDWIDTHS = (120, 140, 160, 200, 250)
parametrize_rate = pytest.mark.parametrize("rate", [8000, 16000])


def synthesise_vowel(rate, periods, amplitudes=1.0):
    """Return pulses `periods` seconds apart, filtered by `FORMANTS` in the frequency domain."""
    times = 0.005 + np.cumsum([0, *periods[:-1]])
    size = round((times[-1] + 0.03) * rate)
    hz = np.fft.rfftfreq(size, 1 / rate)
    spectrum = (amplitudes * np.exp(-2j * np.pi * hz[:, None] * times)).sum(1)
    max_hz = min(rate / 2, 5500)
    delay = np.exp(-1j * np.pi * hz / max_hz)
    spectrum *= (hz < max_hz) / (1 - 0.9 * delay)
    for centre, width in zip(FORMANTS, BANDWIDTHS, strict=True):
        if centre < max_hz:
            pole = np.exp(np.pi * (1j * centre - width / 2) / max_hz)
            spectrum /= (1 - pole * delay) * (1 - pole.conjugate() * delay)
    spectrum[0] = 0
    samples = np.fft.irfft(spectrum, size)
    return 0.3 * samples / np.abs(samples).max()


def synthesise_steady_vowel(rate, f0, seconds=0.5):
    return synthesise_vowel(rate, np.full(round(seconds * f0), 1 / f0))


def synthesise_utterance(rate, seed):
    """Return vowels with F0 sweeps, noise bursts and pauses of random lengths."""
    rng = np.random.default_rng(seed)
    parts = []
    for _ in range(rng.integers(1, 5)):
        f0_sweep = np.linspace(*rng.uniform(100, 300, 2), rng.integers(15, 50))
        parts.append(rng.normal(0, 0.02, rng.integers(rate // 10)))
        parts.append(rng.uniform(0.3, 1) * synthesise_vowel(rate, 1 / f0_sweep))
        parts.append(np.zeros(rng.integers(rate // 5)))
    samples = np.concatenate(parts)
    return torch.tensor(samples + rng.normal(0, 1e-3, len(samples)), dtype=torch.float32)


def measure_features(rate, samples):
    features = Prosody(rate)(torch.as_tensor(samples)[None])
    assert features.shape == (1, 1, Prosody.features) and features.dtype == torch.float32
    return dict(zip(Prosody.names, features[0, 0].tolist(), strict=True))
