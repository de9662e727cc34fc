"""Sample rate conversion with a Kaiser-windowed sinc filter.

The stored models' scores depend on this filter's response near the Nyquist frequency.
"""

import math
from fractions import Fraction
from functools import lru_cache

import numpy as np

from anger.audio.fir import FIRFilter

# Flat to 88% of the lower Nyquist frequency, and 70 dB down from 102% of it.
_ZERO_CROSSINGS = 32  # of the sinc, on each side
_ROLLOFF = 0.95
_KAISER_BETA = 7.0
_WINDOW_PEAK = 168.5939178466797  # I0(_KAISER_BETA) in float32
# A kernel's size is the product of the ratio's two terms. All common pairs of rates fit.
_MAX_RATIO_TERM = 1280


def resample(samples: np.ndarray, rate: int, target_rate: int) -> np.ndarray:
    """Convert (samples,) from `rate` to `target_rate`, as float32 and without delay.

    An uncommon pair of rates, such as 44,101 and 16,000 Hz, uses the nearest simple ratio, which
    changes pitch and duration by under 0.05%.
    """
    fir = design_resampling_filter(rate, target_rate)
    return fir(samples) if fir else np.asarray(samples, np.float32)


@lru_cache(maxsize=32)
def design_resampling_filter(rate: int, target_rate: int) -> FIRFilter | None:
    """Return the polyphase filter from `rate` to `target_rate`, or None if their ratio is 1."""
    ratio = Fraction(*sorted((rate, target_rate))).limit_denominator(_MAX_RATIO_TERM)
    if ratio == 1:
        return None
    up, down = (1 / ratio if target_rate > rate else ratio).as_integer_ratio()
    cutoff = _ROLLOFF * min(up, down)
    delay = math.ceil(_ZERO_CROSSINGS * down / cutoff)
    # The phases and the window's peak are rounded to float32, as in the filter that the stored
    # models were trained with: the GSM codec amplifies even last-bit differences.
    phases = np.arange(up, dtype=np.float32)[:, None] / up
    times = np.arange(-delay, delay + down) / down - phases  # (phases, taps)
    crossings = np.clip(times * cutoff, -_ZERO_CROSSINGS, _ZERO_CROSSINGS)
    window = np.i0(_KAISER_BETA * np.sqrt(1 - (crossings / _ZERO_CROSSINGS) ** 2)) / _WINDOW_PEAK
    return FIRFilter(np.sinc(crossings) * window * cutoff / down, step=down, delay=delay)
