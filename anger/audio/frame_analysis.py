"""Track a stream's level, noise floor and tonality, which steer the VAD's network."""

from collections import deque
from typing import NamedTuple

import numpy as np

from anger.audio.silero import FRAME_SAMPLES, VAD_SAMPLE_RATE
from anger.audio.vad_config import VADConfig

ANALYSIS_SAMPLES = 2 * FRAME_SAMPLES  # 64 ms resolve the partials of a chord

_MIN_POWER = 1e-12  # the power of a frame at -160 dBFS
_MIN_NOISE_FRAMES = 8  # fewer give no estimate of the noise floor
_WINDOW = np.hanning(ANALYSIS_SAMPLES).astype(np.float32)
_BINS = slice(12, 228)  # 250 to 3500 Hz, and half of `_SMOOTHING_BINS` on both sides
_SMOOTHING_BINS = 9
_STRUCTURE_BINS = _BINS.stop - _BINS.start - _SMOOTHING_BINS
_LAG_FRAMES = 3  # in 96 ms, the pitch of speech changes and that of a note does not


class FrameAnalysis(NamedTuple):
    """Arrays (frames,) for consecutive frames.

    Attributes:
        levels: The power that the gain is based on, or 0 where the audio is silent.
        is_loud: Whether the frame is near the level and well above the noise floor.
        is_tonal: Whether the recent frames have persistent spectral peaks, as music does.
        is_noisy: Whether nothing has been well above the noise floor, and it is not tonal.
    """

    levels: np.ndarray
    is_loud: np.ndarray
    is_tonal: np.ndarray
    is_noisy: np.ndarray


class FrameAnalyser:
    """The causal statistics of one stream. They do not depend on how it is divided into blocks."""

    def __init__(self, config: VADConfig) -> None:
        self._config = config
        self._level = self._peak = self._max_power = 0.0
        self._frame_count = 0
        self._level_powers: deque[float] = deque(maxlen=config.level_frames)
        self._noise_powers: deque[float] = deque(maxlen=config.noise_frames)
        self._similarities: deque[float] = deque(maxlen=config.tonal_frames)
        self._fine_structures = np.zeros((_LAG_FRAMES, _STRUCTURE_BINS), np.float32)

    def analyse_frames(self, frames: np.ndarray, powers: np.ndarray) -> FrameAnalysis:
        """Append (frames, `ANALYSIS_SAMPLES`) samples with their (frames,) powers."""
        config, levels = self._config, self._track_levels(powers.tolist())
        is_tonal = self._detect_tonality(frames, levels > 0)
        noise_limits, is_noisy = self._track_noise(powers.tolist())
        loud_limits = np.maximum(levels * _convert_db(-config.scream_range_db), noise_limits)
        return FrameAnalysis(
            levels=levels,
            is_loud=powers > loud_limits,
            is_tonal=is_tonal,
            is_noisy=is_noisy & ~is_tonal,
        )

    def _track_levels(self, powers: list[float]) -> np.ndarray:
        """Return the levels. They change in steps, because a gradual gain hides onsets."""
        config, levels = self._config, []
        decay = _convert_db(-config.peak_decay_db * FRAME_SAMPLES / VAD_SAMPLE_RATE)
        silence_ratio = _convert_db(-config.silence_db)
        fall_ratio, rise_ratio = _convert_db(-config.gain_fall_db), _convert_db(config.gain_rise_db)
        for power in powers:
            self._peak = max(power, self._peak * decay)
            self._level_powers.append(power)
            recent_power = max(self._level_powers)
            if recent_power <= max(silence_ratio * self._peak, _MIN_POWER):
                self._level = 0.0
            elif not fall_ratio * self._level < recent_power < rise_ratio * self._level:
                self._level = recent_power
            levels.append(self._level)
        return np.array(levels)

    def _track_noise(self, powers: list[float]) -> tuple[np.ndarray, np.ndarray]:
        """Return the power `noise_range_db` above the floor, and whether none has exceeded it."""
        ratio, limits, is_noisy = _convert_db(self._config.noise_range_db), [], []
        for power in powers:
            self._frame_count += 1
            self._max_power = max(self._max_power, power)
            self._noise_powers.append(power)
            limits.append(limit := ratio * min(self._noise_powers))
            is_noisy.append(self._max_power < limit and self._frame_count > _MIN_NOISE_FRAMES)
        return np.array(limits), np.array(is_noisy)

    def _detect_tonality(self, frames: np.ndarray, is_audible: np.ndarray) -> np.ndarray:
        """Return whether each frame is tonal. Frames that are not `is_audible` are skipped."""
        is_tonal, means = np.zeros(len(frames), bool), []
        if not is_audible.any():
            return is_tonal
        new_structures = _compute_fine_structures(frames[is_audible])
        structures = np.concatenate([self._fine_structures, new_structures])
        self._fine_structures = structures[-_LAG_FRAMES:].copy()
        for similarity in (new_structures * structures[:-_LAG_FRAMES]).sum(axis=1).tolist():
            if similarity:  # exactly 0 until there is a frame to compare with
                self._similarities.append(similarity)
            means.append(sum(self._similarities) / max(len(self._similarities), 1))
        is_tonal[is_audible] = np.array(means) > self._config.tonal_similarity
        return is_tonal


def _compute_fine_structures(frames: np.ndarray) -> np.ndarray:
    """Return unit vectors (frames, bins): compressed magnitude spectra minus their envelopes."""
    spectra = np.sqrt(np.abs(np.fft.rfft(frames * _WINDOW)[:, _BINS]))
    sums, half_width = spectra.cumsum(axis=1), _SMOOTHING_BINS // 2
    envelopes = (sums[:, _SMOOTHING_BINS:] - sums[:, :-_SMOOTHING_BINS]) / _SMOOTHING_BINS
    structures = spectra[:, half_width + 1 : -half_width] - envelopes
    return structures / np.sqrt(np.square(structures).sum(axis=1, keepdims=True) + 1e-20)


def _convert_db(decibels: float) -> float:
    """Return the power ratio."""
    return 10 ** (decibels / 10)
