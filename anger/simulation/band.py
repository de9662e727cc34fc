"""The telephone band: 250-3500 Hz, sampled at 8 kHz."""

import numpy as np

from anger.audio.fir import FIRFilter
from anger.audio.resample import resample

TELEPHONE_SAMPLE_RATE = 8000
_LOW_HZ, _HIGH_HZ = 250, 3500
_DELAY = 100  # samples each side: 60 dB down within 80 Hz of each edge


def _design_low_pass(cutoff_hz: float) -> np.ndarray:
    cutoff, lags = 2 * cutoff_hz / TELEPHONE_SAMPLE_RATE, np.arange(-_DELAY, _DELAY + 1)
    return cutoff * np.sinc(cutoff * lags) * np.kaiser(len(lags), 6)


_BAND_PASS = FIRFilter(
    (_design_low_pass(_HIGH_HZ) - _design_low_pass(_LOW_HZ))[None], step=1, delay=_DELAY
)


def apply_telephone_band(samples: np.ndarray, rate: int) -> np.ndarray:
    """Resample (samples,) from `rate` to 8 kHz and band-pass filter them, without delay."""
    return _BAND_PASS(resample(samples, rate, TELEPHONE_SAMPLE_RATE))
