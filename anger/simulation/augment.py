"""Random augmentation of training speech, in the order of the signal path of a call."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path

import numpy as np
from scipy import fft

from anger.audio.discovery import list_audio_files
from anger.audio.resample import resample
from anger.errors import AngerError, check_number
from anger.simulation.band import TELEPHONE_SAMPLE_RATE, apply_telephone_band
from anger.simulation.codecs import apply_codec, check_codec
from anger.simulation.noise import load_noise, mix_at_snr

Range = tuple[float, float]
SpeechSource = Callable[[], tuple[np.ndarray, int]]

_LIMITS = {
    "crop_seconds": (0.1, 60),
    "speed_factor": (0.5, 2),
    "reverb_seconds": (0.01, 3),
    "direct_db": (-20, 40),
    "snr_db": (-30, 120),
    "colour_db": (0, 30),
    "gain_db": (-80, 40),
    "lost_share": (0, 1),
}
_SPEED_STEPS = 20  # speeds are multiples of 5%, so that few resampling kernels are needed
_COLOUR_HZ = np.geomspace(62.5, 8000, 8)  # one random gain per octave
_NOISE_SLOPE_DB = (-7, 1)  # per octave: white is 0, pink -3, brown -6
_NOISE_RIPPLE_DB = 4
_NOISE_MODULATION_DB = (0, 4)
_NOISE_MODULATION_HZ = 8
_BABBLE_UTTERANCES = 3
_BABBLE_VOICES_PER_UTTERANCE = (2, 12)
_BABBLE_SPEED = (0.7, 1.3)
_PACKET_SECONDS = 0.02


@dataclass(frozen=True)
class Augmenter:
    """Random transforms, each with a probability and uniform (low, high) parameter ranges.

    Args:
        crop: The probability of cropping to `crop_seconds`, as real turns are often short.
        speed: The probability of resampling by `speed_factor`, which also shifts the pitch.
        reverb: The probability of reverberation with an RT60 of `reverb_seconds` and a
            direct-to-reverberant ratio of `direct_db`.
        noise: The probability of noise at `snr_db`: coloured noise, babble or a recording below
            `sounds_dir`, equally often.
        colour: The probability of random equalisation, with a standard deviation of `colour_db`
            in each octave.
        gain: The probability of a gain of `gain_db`, followed by clipping.
        telephone: The probability of the telephone band and one of `codecs`.
        packet_loss: The probability of zeroing a fraction `lost_share` of the 20 ms packets.
    """

    crop: float = 0.25
    crop_seconds: Range = (0.5, 1.5)
    speed: float = 0.5
    speed_factor: Range = (0.85, 1.15)
    reverb: float = 0.3
    reverb_seconds: Range = (0.1, 0.7)
    direct_db: Range = (0, 15)
    noise: float = 0.75
    snr_db: Range = (-12, 18)
    sounds_dir: str | None = None
    colour: float = 0.7
    colour_db: Range = (0, 6)
    gain: float = 0.5
    gain_db: Range = (-20, 6)
    telephone: float = 0.7
    codecs: tuple[str, ...] = ("gsm", "ulaw", "alaw")
    packet_loss: float = 0.1
    lost_share: Range = (0.01, 0.1)

    def __post_init__(self) -> None:
        for field in fields(self):
            name, value = f"augment.{field.name}", getattr(self, field.name)
            if field.name in _LIMITS:
                object.__setattr__(self, field.name, _parse_range(name, value, _LIMITS[field.name]))
            elif field.type is float:
                check_number(name, value, 0, 1)
        if not isinstance(self.codecs, list | tuple) or not self.codecs:
            raise AngerError(f"augment.codecs must be a list of codecs, not {self.codecs!r}")
        object.__setattr__(self, "codecs", tuple(self.codecs))
        for codec in self.codecs:
            check_codec(codec)
        self.list_sounds()

    def list_sounds(self) -> tuple[str, ...]:
        """Return the sorted paths of the recordings below `sounds_dir`."""
        return () if self.sounds_dir is None else _find_sounds(str(self.sounds_dir))

    def apply(
        self, samples: np.ndarray, rate: int, rng: np.random.Generator, draw_utterance: SpeechSource
    ) -> tuple[np.ndarray, int]:
        """Augment one utterance.

        Args:
            samples: The utterance, (samples,). It is not modified.
            rate: Its sample rate.
            rng: The source of all random draws.
            draw_utterance: Returns an utterance and its sample rate, for babble.

        Returns:
            Float32 (samples,) and their sample rate.
        """
        if not len(samples):
            return samples, rate
        if rng.random() < self.crop:
            samples = _crop_speech(samples, round(rng.uniform(*self.crop_seconds) * rate), rng)
        if rng.random() < self.speed:
            samples = _change_speed(samples, rng.uniform(*self.speed_factor))
        if rng.random() < self.reverb:
            seconds, direct_db = rng.uniform(*self.reverb_seconds), rng.uniform(*self.direct_db)
            samples = _add_reverb(samples, rate, seconds, direct_db, rng)
        if rng.random() < self.noise:
            noise = self._draw_noise(len(samples), rate, rng, draw_utterance)
            samples = mix_at_snr(samples, noise, rate, rng.uniform(*self.snr_db))
        if rng.random() < self.colour:
            gains_db = rng.normal(0, rng.uniform(*self.colour_db), len(_COLOUR_HZ))
            samples = _apply_equaliser(samples, rate, gains_db)
        if rng.random() < self.gain:
            samples = np.clip(samples * _convert_db_to_amplitude(rng.uniform(*self.gain_db)), -1, 1)
        if rng.random() < self.telephone:
            codec = self.codecs[rng.integers(len(self.codecs))]
            samples = apply_codec(apply_telephone_band(samples, rate), codec)
            rate = TELEPHONE_SAMPLE_RATE
        if rng.random() < self.packet_loss:
            samples = _drop_packets(samples, rate, rng.uniform(*self.lost_share), rng)
        return samples.astype(np.float32), rate

    def _draw_noise(
        self, length: int, rate: int, rng: np.random.Generator, draw_utterance: SpeechSource
    ) -> np.ndarray:
        sounds = self.list_sounds()
        kind = rng.choice(["coloured", "babble", "sound"] if sounds else ["coloured", "babble"])
        if kind == "coloured":
            return _generate_coloured_noise(length, rate, rng)
        if kind == "babble":
            return _generate_babble(length, rate, rng, draw_utterance)
        sound = load_noise(sounds[rng.integers(len(sounds))], rate)
        return _draw_segment(np.trim_zeros(sound), length, rng)


def _parse_range(name: str, value: object, limits: Range) -> Range:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise AngerError(f"{name} must be a range [low, high], not {value!r}")
    low, high = value
    check_number(f"the low end of {name}", low, *limits)
    check_number(f"the high end of {name}", high, low, limits[1])
    return low, high


@cache
def _find_sounds(directory: str) -> tuple[str, ...]:
    paths, errors = list_audio_files(Path(directory).expanduser())
    if errors:
        raise AngerError(
            f"augment.sounds_dir: {errors[0].filename} cannot be read ({errors[0].strerror})"
        )
    if not paths:
        raise AngerError(f"augment.sounds_dir: {directory} contains no audio files")
    return tuple(sorted(map(str, paths)))


def _crop_speech(samples: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """Crop around a sample drawn in proportion to its energy, which avoids pauses."""
    energy = np.cumsum(np.square(samples), dtype=np.float64)
    centre = int(np.searchsorted(energy, rng.random() * energy[-1]))
    start = max(0, min(centre - length // 2, len(samples) - length))
    return samples[start : start + length]


def _change_speed(samples: np.ndarray, factor: float) -> np.ndarray:
    """Resample, which scales the tempo, pitch and formants by `factor`."""
    return resample(samples, round(factor * _SPEED_STEPS), _SPEED_STEPS)


def _add_reverb(
    samples: np.ndarray, rate: int, seconds: float, direct_db: float, rng: np.random.Generator
) -> np.ndarray:
    """Convolve with an impulse followed by exponentially decaying noise."""
    decay = np.geomspace(1, _convert_db_to_amplitude(-60), round(seconds * rate))
    response = (decay * rng.standard_normal(len(decay))).astype(np.float32)
    response /= np.linalg.norm(response) * _convert_db_to_amplitude(direct_db)
    response[0] = 1
    fft_size = fft.next_fast_len(len(samples) + len(response), real=True)
    return fft.irfft(fft.rfft(samples, fft_size) * fft.rfft(response, fft_size), fft_size)[
        : len(samples)
    ]


def _apply_equaliser(samples: np.ndarray, rate: int, gains_db: np.ndarray) -> np.ndarray:
    """Apply a zero-phase filter that interpolates `gains_db` at `_COLOUR_HZ`."""
    fft_size = fft.next_fast_len(len(samples) + rate // 20, real=True)  # avoids circular wrap
    curve = np.interp(
        fft.rfftfreq(fft_size, 1 / rate), _COLOUR_HZ, _convert_db_to_amplitude(gains_db)
    )
    return fft.irfft(fft.rfft(samples, fft_size) * curve.astype(np.float32), fft_size)[
        : len(samples)
    ]


def _generate_coloured_noise(length: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """Generate noise with a random spectral slope, ripple and amplitude modulation."""
    slope_db = rng.uniform(*_NOISE_SLOPE_DB) * np.arange(len(_COLOUR_HZ))
    white = rng.standard_normal(length, np.float32)
    stationary = _apply_equaliser(white, rate, rng.normal(slope_db, _NOISE_RIPPLE_DB))
    knots = np.arange(0, length, rate / _NOISE_MODULATION_HZ)
    levels = _convert_db_to_amplitude(rng.normal(0, rng.uniform(*_NOISE_MODULATION_DB), len(knots)))
    return stationary * np.interp(np.arange(length), knots, levels).astype(np.float32)


def _generate_babble(
    length: int, rate: int, rng: np.random.Generator, draw_utterance: SpeechSource
) -> np.ndarray:
    """Sum utterances at several speeds and offsets, which simulates many speakers."""
    babble = np.zeros(length, np.float32)
    voice_count = rng.integers(*_BABBLE_VOICES_PER_UTTERANCE, endpoint=True)
    for _ in range(_BABBLE_UTTERANCES):
        speech, speech_rate = draw_utterance()
        speech = _normalise_rms(resample(speech, speech_rate, rate))
        for speed in rng.uniform(*_BABBLE_SPEED, voice_count):
            babble += _draw_segment(_change_speed(speech, speed), length, rng)
    return babble


def _drop_packets(
    samples: np.ndarray, rate: int, loss_rate: float, rng: np.random.Generator
) -> np.ndarray:
    packets = np.arange(len(samples)) // round(_PACKET_SECONDS * rate)
    is_received = rng.random(packets[-1] + 1) >= loss_rate
    return samples * is_received[packets]


def _draw_segment(sound: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """Return `length` samples from a random offset, looping; zeros if `sound` is empty."""
    return np.resize(np.roll(sound, rng.integers(len(sound) + 1)), length)


def _normalise_rms(samples: np.ndarray) -> np.ndarray:
    rms = float(np.linalg.norm(samples)) / max(len(samples), 1) ** 0.5
    return samples / (rms or 1)


def _convert_db_to_amplitude[Level: (float, np.ndarray)](decibels: Level) -> Level:
    return 10 ** (decibels / 20)
