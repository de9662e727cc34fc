"""Synthetic non-speech sounds of a telephone line.

Each generator returns `seconds` of float32 (samples,) at 8 kHz and -20 dBFS.
"""

from collections.abc import Callable, Sequence

import numpy as np

from anger.simulation.band import TELEPHONE_SAMPLE_RATE

_TONE_FREQUENCIES = [
    (440, 480),
    (400, 450),
    (425,),
    (350, 440),
    (480, 620),
    (1000,),
    (1100,),
    (2100,),
]
_DTMF_ROW_HZ, _DTMF_COLUMN_HZ = (697, 770, 852, 941), (1209, 1336, 1477)
_MAJOR_SCALE = np.array([0, 2, 4, 5, 7, 9, 11, 12, 14, 16, 17, 19])


def generate_line_noise(seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Generate noise between white and pink, with mains hum."""
    length = round(seconds * TELEPHONE_SAMPLE_RATE)
    spectrum = np.fft.rfft(rng.standard_normal(length))
    frequencies = np.fft.rfftfreq(length, 1 / TELEPHONE_SAMPLE_RATE)
    tilt = np.maximum(frequencies, 100) ** -rng.uniform(0, 0.5)
    hum = _sum_sines(rng.choice([50, 60]) * np.arange(1, 8, 2), seconds)
    return _normalise_level(
        _normalise_level(np.fft.irfft(spectrum * tilt, length)) + rng.uniform(0, 0.03) * hum
    )


def generate_ring_tone(seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Generate a ringing, busy, dial or fax tone."""
    tone_seconds = float(rng.choice([0.25, 0.4, 0.5, 1, 2]))
    tone = _sum_sines(_TONE_FREQUENCIES[rng.integers(len(_TONE_FREQUENCIES))], tone_seconds)
    return _normalise_level(
        np.resize(np.pad(tone, (0, len(tone))), round(seconds * TELEPHONE_SAMPLE_RATE))
    )


def generate_dtmf(seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Generate random DTMF digits."""
    digits = []
    for _ in range(int(seconds / 0.1) + 1):
        frequencies = np.array([rng.choice(_DTMF_ROW_HZ), rng.choice(_DTMF_COLUMN_HZ)])
        tone = _sum_sines(frequencies, rng.uniform(0.06, 0.3))
        digits.append(np.pad(tone, (0, round(rng.uniform(0.04, 0.4) * TELEPHONE_SAMPLE_RATE))))
    return _normalise_level(np.concatenate(digits)[: round(seconds * TELEPHONE_SAMPLE_RATE)])


def generate_hold_music(seconds: float, rng: np.random.Generator) -> np.ndarray:
    """Generate a melody over triads, with a random timbre, decay and vibrato."""
    beat, tonic = rng.uniform(0.2, 0.6), rng.uniform(200, 400)
    roll_off, decay, vibrato = rng.uniform(0.7, 2), rng.uniform(0, 6), rng.uniform(0, 0.006)
    time = np.arange(round(beat * TELEPHONE_SAMPLE_RATE)) / TELEPHONE_SAMPLE_RATE
    modulated_time = time + vibrato * np.sin(2 * np.pi * 5.5 * time) / (2 * np.pi * 5.5)
    envelope = np.exp(-decay * time) * np.minimum(np.minimum(time, beat - time) / 0.015, 1)

    def synthesise_note(hertz: float) -> np.ndarray:
        harmonics = np.arange(1, min(3600 // hertz, 10) + 1)
        return harmonics**-roll_off @ np.sin(
            2 * np.pi * hertz * harmonics[:, None] * modulated_time
        )

    pitches, accompaniment, beats = tonic * 2 ** (_MAJOR_SCALE / 12), rng.uniform(0, 0.6), []
    for _ in range(int(seconds / beat) + 2):
        triad = sum(
            synthesise_note(hertz / 2) for hertz in pitches[rng.integers(6) + np.array([0, 2, 4])]
        )
        beats.append(envelope * (synthesise_note(rng.choice(pitches)) + accompaniment * triad))
    return _normalise_level(np.concatenate(beats)[: round(seconds * TELEPHONE_SAMPLE_RATE)])


LINE_SOUNDS: dict[str, Callable[[float, np.random.Generator], np.ndarray]] = {
    sound.__name__.removeprefix("generate_"): sound
    for sound in (generate_line_noise, generate_ring_tone, generate_dtmf, generate_hold_music)
}


def _sum_sines(hertz: Sequence[float] | np.ndarray, seconds: float) -> np.ndarray:
    time = np.arange(round(seconds * TELEPHONE_SAMPLE_RATE)) / TELEPHONE_SAMPLE_RATE
    return np.sin(2 * np.pi * np.outer(hertz, time)).sum(axis=0)


def _normalise_level(samples: np.ndarray) -> np.ndarray:
    """Scale to -20 dBFS."""
    return (0.1 * samples / samples.std()).astype(np.float32)
