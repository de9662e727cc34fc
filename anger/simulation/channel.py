"""The telephone channel: additive noise, then the band-pass filter, then a codec."""

from dataclasses import dataclass
from numbers import Real
from pathlib import Path

import numpy as np

from anger.errors import AngerError
from anger.simulation.band import TELEPHONE_SAMPLE_RATE, apply_telephone_band
from anger.simulation.codecs import apply_codec, check_codec
from anger.simulation.noise import SNR_DEFINITIONS, add_noise

_MAX_SNR = 120


@dataclass(frozen=True)
class Condition:
    """One setting of the telephone channel.

    Args:
        name: The condition's name in results.
        codec: `gsm`, `ulaw`, `alaw`, `amr` or `pcm`; None keeps the recording's band and rate.
        noise: The path of a noise recording, or None.
        snr: The signal-to-noise ratio in dB; required with `noise`.
        snr_definition: `whole`, `active`, `band` or `segmental`.
    """

    name: str
    codec: str | None = None
    noise: str | None = None
    snr: float | None = None
    snr_definition: str = "whole"

    def __post_init__(self) -> None:
        if self.codec is not None:
            check_codec(self.codec)
        if message := self._validate_noise():
            raise AngerError(f"condition {self.name}: {message}")

    def apply(
        self, samples: np.ndarray, rate: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, int]:
        """Return the processed (samples,), of the same duration, and their sample rate."""
        if self.noise is not None and self.snr is not None:
            samples = add_noise(samples, rate, self.noise, self.snr, self.snr_definition, rng)
        if self.codec is None:
            return samples, rate
        return apply_codec(apply_telephone_band(samples, rate), self.codec), TELEPHONE_SAMPLE_RATE

    def _validate_noise(self) -> str | None:
        if self.snr_definition not in SNR_DEFINITIONS:
            choices = ", ".join(SNR_DEFINITIONS)
            return f"unknown snr_definition {self.snr_definition!r}: choose from {choices}"
        if self.noise is None:
            return None if self.snr is None else "it has an `snr` but no `noise` recording"
        if not (isinstance(self.snr, Real) and abs(float(self.snr)) <= _MAX_SNR):
            return f"its noise needs an `snr` from -{_MAX_SNR} to {_MAX_SNR} dB, not {self.snr!r}"
        if not Path(self.noise).is_file():
            return f"the noise recording {self.noise} does not exist"
        return None
