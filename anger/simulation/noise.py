"""Load noise recordings and mix noise at a signal-to-noise ratio."""

from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import numpy as np

from anger.audio.decode import read_audio
from anger.audio.resample import resample
from anger.audio.samples import MAX_FLOAT_PEAK
from anger.errors import AngerError
from anger.simulation.band import apply_telephone_band

_NOISEX_RATE = 19_980
_FRAME_SECONDS = 0.02
_HANGOVER_FRAMES = 10  # ITU-T P.56 counts pauses of up to 200 ms as speech,
_ACTIVITY_MARGIN = 10**1.59  # and sets its threshold 15.9 dB below the active level


def add_noise(
    speech: np.ndarray, rate: int, path: str, snr: float, definition: str, rng: np.random.Generator
) -> np.ndarray:
    """Mix the recording at `path` into `speech` from a random offset, looping; see `mix_at_snr`."""
    recording = load_noise(path, rate)
    offset = rng.integers(len(recording))
    noise = recording[np.arange(offset, offset + len(speech)) % len(recording)]
    return mix_at_snr(speech, noise, rate, snr, definition)


def mix_at_snr(
    speech: np.ndarray, noise: np.ndarray, rate: int, snr: float, definition: str = "whole"
) -> np.ndarray:
    """Return `speech` plus scaled `noise`, or `speech` alone if either is all zeros.

    Args:
        speech: The signal, (samples,).
        noise: The noise, of the same shape.
        rate: The sample rate of both.
        snr: The signal-to-noise ratio in dB.
        definition: A key of `SNR_DEFINITIONS`.
    """
    if not (speech.any() and noise.any()):
        return speech
    ratio = SNR_DEFINITIONS[definition](speech, noise, rate)
    return speech + np.float32(ratio / 10 ** (snr / 10)) ** 0.5 * noise


def load_noise(path: str, rate: int) -> np.ndarray:
    """Return (samples,) at `rate` from an audio file's first channel or a NOISEX-92 .mat file."""
    status = Path(path).stat()
    return _load_noise_cached(path, rate, (status.st_ctime_ns, status.st_size))


@lru_cache(maxsize=32)
def _load_noise_cached(path: str, rate: int, version: tuple[int, int]) -> np.ndarray:
    if Path(path).suffix.lower() == ".mat":
        return resample(_read_mat(path), _NOISEX_RATE, rate)
    channels, file_rate = read_audio(path)
    return resample(channels[0], file_rate, rate)


def _read_mat(path: str) -> np.ndarray:
    from scipy.io import loadmat

    try:
        variables = loadmat(path, squeeze_me=True).values()
    except Exception as error:  # scipy raises many exception types for a damaged file
        raise AngerError(f"{path}: not a readable MATLAB file ({error})") from error
    vectors = [v for v in variables if isinstance(v, np.ndarray) and v.ndim == 1 and v.size]
    if len(vectors) != 1 or vectors[0].dtype.kind not in "if" or not np.isfinite(vectors[0]).all():
        raise AngerError(f"{path}: should hold one vector of finite samples, as NOISEX-92's do")
    samples = vectors[0].astype(np.float32)
    peak = np.abs(samples).max()
    if vectors[0].dtype.kind == "f" and peak <= MAX_FLOAT_PEAK:
        return samples
    # MATLAB stores 16-bit values in any numeric type, doubles included.
    return samples / (2**15 if peak <= 2**15 else 2**31)


def _compute_power(samples: np.ndarray) -> float:
    return float(np.square(samples, dtype=np.float64).mean())


def _compute_frame_powers(samples: np.ndarray, rate: int) -> np.ndarray:
    starts = np.arange(0, len(samples), round(_FRAME_SECONDS * rate))
    energies = np.add.reduceat(np.square(samples, dtype=np.float64), starts)
    return energies / np.diff(starts, append=len(samples))


def _compute_whole_snr(speech: np.ndarray, noise: np.ndarray, rate: int) -> float:
    noise_power = _compute_power(noise)
    return _compute_power(speech) / noise_power if noise_power else 0.0


def _compute_band_snr(speech: np.ndarray, noise: np.ndarray, rate: int) -> float:
    return _compute_whole_snr(
        apply_telephone_band(speech, rate), apply_telephone_band(noise, rate), rate
    )


def _compute_active_snr(speech: np.ndarray, noise: np.ndarray, rate: int) -> float:
    powers = _compute_frame_powers(speech, rate)
    history = np.pad(powers, (_HANGOVER_FRAMES, 0))
    peaks = np.lib.stride_tricks.sliding_window_view(history, _HANGOVER_FRAMES + 1).max(axis=1)
    # The threshold and the active level depend on each other: iterate to the fixed point.
    active_count = len(powers)
    while (
        count := int((peaks > powers.sum() / active_count / _ACTIVITY_MARGIN).sum())
    ) < active_count:
        active_count = count
    return _compute_whole_snr(speech, noise, rate) * len(powers) / active_count


def _compute_segmental_snr(speech: np.ndarray, noise: np.ndarray, rate: int) -> float:
    speech_powers, noise_powers = (
        _compute_frame_powers(speech, rate),
        _compute_frame_powers(noise, rate),
    )
    is_nonzero = (speech_powers > 0) & (noise_powers > 0)
    if not is_nonzero.any():
        return _compute_whole_snr(speech, noise, rate)
    return float(np.exp(np.log(speech_powers[is_nonzero] / noise_powers[is_nonzero]).mean()))


# Each returns a power ratio of speech to noise, inversely proportional to the noise's power.
SNR_DEFINITIONS: dict[str, Callable[[np.ndarray, np.ndarray, int], float]] = {
    "whole": _compute_whole_snr,
    "active": _compute_active_snr,
    "band": _compute_band_snr,
    "segmental": _compute_segmental_snr,
}
