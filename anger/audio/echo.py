"""Suppress the far side's echo in the near side of a call.

A codec in the echo path limits what waveform cancellation can remove. This module therefore finds
the delay from the waveforms, tracks a gain per frequency band, and replaces the parts of the
spectrogram that the delayed far side explains with noise at the line's own level.
"""

from collections import deque

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

MAX_DELAY_SECONDS = 0.5

_HOP_SECONDS = 0.015  # frames are two hops long
_BLOCK_HOPS = 8
_LOOKAHEAD_BLOCKS = 2  # while the far side is active: the time to detect an echo at its onset
_BAND_BINS = 8  # 267 Hz
_TINY = 1e-12

# A block is active if the far side's recent peak power is high enough for its echo to matter.
_MIN_FAR_TO_NEAR, _MIN_FAR_TO_NOISE = 0.1, 4.0
_MAX_FAR_TO_NEAR = 1e5  # for the first detection: 50 dB
_MIN_POWER = 1e-9  # -90 dBFS: below it, decoders emit the same pattern on both sides
_NOISE_RISE = 1.03  # per block: 1 dB/s

_CORRELATION_HZ = (200, 3400)
_WHITENING_EXPONENT = 0.6  # below 1, because low-rate codecs keep the phase only at spectral peaks
_CORRELATION_DECAY = 0.9  # per active block
_MIN_PEAK_TO_RMS = 8.0
_TIMEOUT_BLOCKS = 25  # active blocks without a correlation peak, after which the echo has ended

_MAX_GAIN = 0.25  # -6 dB; a louder copy is the same signal on both channels, or the echo's source
_MIN_COHERENCE = 0.35  # of a segment that is mostly echo; unrelated speech has about 0.1
_GAIN_DECAY = 0.95  # per update
_TAIL_DECAY = 0.3  # of the echo's power per hop, for reverberation and a codec's temporal smearing
_BAND_LEAKAGE = 0.2  # a codec fills the gaps between harmonics with noise
_OVERSUBTRACTION = 4.0
_MIN_NEAR_FRACTION = 0.25  # a frame with less unexplained power is only echo


class EchoSuppressor:
    """Removes echo from one stream, independently of the packet sizes and in bounded memory.

    Until an echo is detected, the output equals the input. It lags by up to 135 ms, and by 240 ms
    more while the far side is active.

    Args:
        sample_rate: Sample rate of both sides in Hz.
    """

    def __init__(self, sample_rate: int) -> None:
        self._hop = round(_HOP_SECONDS * sample_rate)
        self._block_size = _BLOCK_HOPS * self._hop
        self._window = np.sin(np.pi * (np.arange(2 * self._hop) + 0.5) / (2 * self._hop))
        self._delay_estimator = _DelayEstimator(sample_rate, 2 * self._block_size)
        self._history_size = self._delay_estimator.far_size
        self._audio = np.zeros((2, self._history_size), np.float32)  # near and far
        self._analysed_end = self._history_size  # index into `_audio`
        self._queue: list[bool] = []  # whether each analysed, unreleased block is active
        self._far_powers: deque[float] = deque(maxlen=self._history_size // self._block_size)
        self._overlap = np.zeros(self._hop)  # the correction that extends into the next block
        self._input_count, self._output_count = 0, -self._hop
        self._noise_power, self._noise_block = np.inf, np.zeros(self._block_size, np.float32)
        self._rng = np.random.default_rng(0)
        self._path: _EchoPath | None = None

    def feed(self, near: np.ndarray, far: np.ndarray, is_final: bool = False) -> np.ndarray:
        """Append (samples,) of each side; return the next near samples, and all if `is_final`."""
        self._input_count += len(near)
        padding = np.zeros((2, self._block_size + self._hop if is_final else 0), np.float32)
        self._audio = np.concatenate([self._audio, np.stack([near, far]), padding], axis=1)
        blocks = [np.empty(0, np.float32)]
        new = self._audio[:, self._analysed_end :]
        count = new.shape[1] // self._block_size
        powers = new[:, : count * self._block_size].reshape(2, count, self._block_size).var(axis=2)
        for near_power, far_power in powers.T.tolist():
            self._far_powers.append(far_power)
            self._analysed_end += self._block_size
            self._queue.append(self._analyse_block(self._analysed_end, near_power))
            while self._queue and (not self._queue[0] or len(self._queue) > _LOOKAHEAD_BLOCKS):
                blocks.append(self._release_block())
        while is_final and self._queue:
            blocks.append(self._release_block())
        discarded = self._analysed_end - len(self._queue) * self._block_size - self._history_size
        self._audio = self._audio[:, discarded:].copy()
        self._analysed_end -= discarded
        output, start = np.concatenate(blocks), self._output_count
        self._output_count += len(output)
        return output[max(-start, 0) : self._input_count - start]

    def _analyse_block(self, end: int, near_power: float) -> bool:
        """Update all estimates with the block before `end`; return whether it may contain echo."""
        near, far = self._audio[:, end - self._history_size : end]
        block = near[-self._block_size :]
        self._noise_power *= _NOISE_RISE
        if near_power < self._noise_power:
            self._noise_power, self._noise_block = max(near_power, _MIN_POWER), block.copy()
        far_power = max(self._far_powers)
        if near_power < _MIN_POWER or far_power < max(
            _MIN_FAR_TO_NEAR * near_power, _MIN_FAR_TO_NOISE * self._noise_power
        ):
            return False
        if self._path is not None:
            self._path.age += 1
            if self._path.age > _TIMEOUT_BLOCKS:
                self._path = None
        elif far_power > _MAX_FAR_TO_NEAR * near_power:
            return True  # skips the correlation, which is most of the cost
        if (delay := self._delay_estimator.update(near, far)) is not None:
            self._update_path(end, delay)
        return True

    def _update_path(self, end: int, delay: int) -> None:
        near, far = self._compute_aligned_spectra(end, delay, 2 * _BLOCK_HOPS - 1)
        near_power, far_power = np.square(np.abs([near, far])).sum(axis=1) + _TINY  # (bins,)
        coherent_power = np.square(np.abs((near * far.conj()).sum(axis=0))) / far_power
        coherence = coherent_power.sum() / near_power.sum()
        if coherence < _MIN_COHERENCE:
            return
        if near_power.sum() > _MAX_GAIN * far_power.sum():
            if delay <= self._hop:  # without a delay, only the level tells an echo from its source
                self._path = None
            return
        near_power, far_power, coherent_power = _sum_bands(
            np.stack([near_power, far_power, coherent_power])
        )
        self._path = self._path or _EchoPath(len(far_power))
        self._path.update(delay, near_power / far_power, coherence * coherent_power / near_power)

    def _release_block(self) -> np.ndarray:
        """Return the oldest queued block without its echo, shifted back by one hop."""
        end = self._analysed_end - (len(self._queue) - 1) * self._block_size
        correction = np.zeros((_BLOCK_HOPS + 1, self._hop))
        correction[0] = self._overlap
        if self._queue.pop(0) and self._path is not None:
            frames = np.fft.irfft(self._compute_correction(end, self._path)) * self._window
            correction[:-1] += frames[:, : self._hop]
            correction[1:] += frames[:, self._hop :]
        self._overlap = correction[-1]
        block = self._audio[0, end - self._hop - self._block_size : end - self._hop]
        return block + correction[:-1].ravel().astype(np.float32)

    def _compute_correction(self, end: int, path: "_EchoPath") -> np.ndarray:
        """Return what to add to the spectra (frames, bins) of the block before `end`."""
        near, far = self._compute_aligned_spectra(end, path.delay, 2 * _BLOCK_HOPS - 1)
        near = near[-_BLOCK_HOPS:]
        near_power = np.square(np.abs(near)) + _TINY
        echo_power = path.predict_power(np.square(np.abs(far)))[-_BLOCK_HOPS:]
        unexplained = np.maximum(near_power - _OVERSUBTRACTION * echo_power, 0)
        is_near = unexplained.sum(axis=1) > _MIN_NEAR_FRACTION * near_power.sum(axis=1)
        gain = is_near[:, None] * unexplained / near_power
        noise_power = np.square(np.abs(self._compute_spectra(self._noise_block))).mean(axis=0)
        noise = self._rng.normal(size=(*near.shape, 2)) @ [1, 1j] * np.sqrt(noise_power)
        return (gain - 1) * near + np.sqrt(1 - np.square(gain)) * noise

    def _compute_aligned_spectra(
        self, end: int, delay: int, frame_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        start = end - (frame_count + 1) * self._hop
        near, far = self._audio[0, start:end], self._audio[1, start - delay : end - delay]
        return self._compute_spectra(near), self._compute_spectra(far)

    def _compute_spectra(self, samples: np.ndarray) -> np.ndarray:
        return np.fft.rfft(sliding_window_view(samples, 2 * self._hop)[:: self._hop] * self._window)


class _DelayEstimator:
    """Generalised cross-correlation with partial whitening (GCC-PHAT-β), averaged over blocks."""

    def __init__(self, sample_rate: int, near_size: int) -> None:
        self._max_delay = round(MAX_DELAY_SECONDS * sample_rate)
        self._window = np.hanning(near_size).astype(np.float32)
        self.far_size = near_size * 10 // 3  # 800 ms: the near segment, the delay, and a guard
        frequencies = np.fft.rfftfreq(self.far_size, 1 / sample_rate)
        self._bins = slice(*np.searchsorted(frequencies, _CORRELATION_HZ))
        self._cross_spectrum = np.zeros(len(frequencies), np.complex64)

    def update(self, near: np.ndarray, far: np.ndarray) -> int | None:
        """Take the last `far_size` samples of each side; return the delay if it is significant."""
        size = len(self._window)
        segments = np.stack([np.zeros_like(far), far])
        segments[0, -size:] = near[-size:] * self._window
        near_spectrum, far_spectrum = np.fft.rfft(segments)[:, self._bins]
        product = near_spectrum * far_spectrum.conj()
        product /= np.abs(product) ** _WHITENING_EXPONENT + _TINY
        self._cross_spectrum *= _CORRELATION_DECAY
        self._cross_spectrum[self._bins] += product / (np.linalg.norm(product) + _TINY)
        correlation = np.square(np.fft.irfft(self._cross_spectrum, self.far_size))
        # Negative lags wrap around to the end: there the near side is the source.
        delay = int(correlation.argmax())
        is_significant = correlation[delay] > _MIN_PEAK_TO_RMS**2 * correlation.mean()
        return delay if is_significant and delay <= self._max_delay else None


class _EchoPath:
    """The delay in samples, the gain per band, and the `age` of both in active blocks."""

    def __init__(self, band_count: int) -> None:
        self.delay = self.age = 0
        self._log_gain_sums, self._weight_sums = np.zeros(band_count), np.full(band_count, _TINY)

    def update(self, delay: int, gains: np.ndarray, coherences: np.ndarray) -> None:
        """Average in power `gains` (bands,). Double talk is incoherent, and has little weight."""
        self.delay, self.age = delay, 0
        weights = np.square(coherences) + _TINY
        log_gains = np.log(gains.clip(_TINY, _MAX_GAIN))
        self._log_gain_sums = _GAIN_DECAY * self._log_gain_sums + weights * log_gains
        self._weight_sums = _GAIN_DECAY * self._weight_sums + weights

    def predict_power(self, far_power: np.ndarray) -> np.ndarray:
        """Map the delayed far side's power (frames, bins) to that of the echo."""
        bands = np.arange(far_power.shape[1]) // _BAND_BINS
        power = far_power + _BAND_LEAKAGE / _BAND_BINS * _sum_bands(far_power)[:, bands]
        for frame in range(1, len(power)):
            np.maximum(power[frame], _TAIL_DECAY * power[frame - 1], out=power[frame])
        return power * np.exp(self._log_gain_sums / self._weight_sums)[bands]


def _sum_bands(values: np.ndarray) -> np.ndarray:
    """Map (..., bins) to (..., bands)."""
    return np.add.reduceat(values, np.arange(0, values.shape[-1], _BAND_BINS), axis=-1)
