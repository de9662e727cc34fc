"""Source-filter speech synthesis: glottal pulses and aspiration noise through four formants."""

from dataclasses import dataclass

import numpy as np

SAMPLE_RATE = 16_000

_VOWEL_FORMANTS = np.array(
    [
        [730, 1090, 2440, 3400],
        [530, 1840, 2480, 3500],
        [300, 2200, 2950, 3600],
        [570, 840, 2410, 3300],
        [320, 870, 2240, 3300],
    ]
)
_BANDWIDTHS = np.array([80, 100, 140, 200])


@dataclass(frozen=True)
class Voice:
    """The parameters of a synthetic voice.

    Args:
        pitch: The median fundamental frequency in Hz.
        pitch_range: Its standard deviation between syllables, in octaves.
        tract: The scale factor of all formant frequencies.
        jaw: An additional scale factor of the first formant.
        brightness: The cutoff frequency of the source's low-pass filter in Hz.
        breath: The standard deviation of the aspiration noise, relative to a pulse.
        syllable_seconds: The mean duration of a syllable.
        attack: The fraction of a vowel during which its amplitude rises.
    """

    pitch: float
    pitch_range: float
    tract: float
    jaw: float
    brightness: float
    breath: float
    syllable_seconds: float
    attack: float


def synthesise_speech(voice: Voice, seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Return about `seconds` of random syllables over faint noise, float32 (samples,) at 16 kHz."""
    pause = np.zeros(SAMPLE_RATE // 10)
    syllable_count = max(3, round(seconds / voice.syllable_seconds))
    speech = np.concatenate(
        [pause, *(_synthesise_syllable(voice, rng) for _ in range(syllable_count)), pause]
    )
    speech *= rng.uniform(0.3, 0.8) / np.abs(speech).max()
    return (speech + rng.normal(0, 5e-4, len(speech))).astype(np.float32)


def _synthesise_syllable(voice: Voice, rng: np.random.Generator) -> np.ndarray:
    length = round(voice.syllable_seconds * rng.uniform(0.7, 1.3) * SAMPLE_RATE)
    fricative = np.diff(rng.normal(0, 0.03, length // 4 + 1)) * np.hanning(length // 4)
    vowel = _synthesise_vowel(voice, length - len(fricative), rng)
    return np.concatenate([fricative, vowel]) * rng.uniform(0.6, 1)


def _synthesise_vowel(voice: Voice, length: int, rng: np.random.Generator) -> np.ndarray:
    onset, offset = rng.normal(0, voice.pitch_range, 2)
    octaves = np.linspace(onset, offset, length)
    cycles = np.cumsum(voice.pitch * 2**octaves / SAMPLE_RATE)
    source = np.diff(np.floor(cycles), prepend=-1) + rng.normal(0, voice.breath, length)

    formants = rng.choice(_VOWEL_FORMANTS) * voice.tract * rng.normal(1, 0.04, 4)
    formants[0] *= voice.jaw
    fft_size = 1 << length.bit_length()
    s = 1j * np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)
    response = s / (s + 100) / (s + voice.brightness)
    for formant, bandwidth in zip(formants, _BANDWIDTHS, strict=True):
        response *= formant**2 / (s**2 + bandwidth * s + formant**2)
    vowel = np.fft.irfft(np.fft.rfft(source, fft_size) * response)[:length]

    envelope = np.interp(np.linspace(0, 1, length), [0, voice.attack, 0.8, 1], [0, 1, 0.6, 0])
    return vowel / vowel.std() * envelope
