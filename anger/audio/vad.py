"""Voice activity detection (VAD): one speech probability per frame of a stream."""

import math
from collections import deque
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import numpy as np

from anger.audio.frame_analysis import ANALYSIS_SAMPLES, FrameAnalyser, FrameAnalysis
from anger.audio.silero import CONTEXT_SAMPLES, FRAME_SAMPLES, Silero
from anger.audio.vad_config import DEFAULT_VAD_CONFIG, VADConfig

_BLOCK_FRAMES = 128  # a block fits in the CPU cache
_HISTORY_SAMPLES = ANALYSIS_SAMPLES - FRAME_SAMPLES
_LOWEST_BIN = 4  # 250 Hz: excludes rumble and hum from the level and noise estimates
_TARGET_POWER = 30.0  # the network is most accurate with the loudest frames near -26 dBFS


@dataclass
class _NetworkState:
    lstm_state: np.ndarray
    level: float = 0.0  # of the previous frame; 0 if the network did not run on it


@dataclass
class VADState:
    """The state of one stream, created by `VoiceActivityDetector.start`."""

    analyser: FrameAnalyser
    speech_network: _NetworkState
    scream_network: _NetworkState
    recent_spectra: np.ndarray  # (frames, steps, bins), for the warm-up
    recent_rejections: deque[bool]  # whether each frame was loud, but not speech
    frames_since_speech: float = math.inf  # since a probability above `offset_threshold`
    pending: np.ndarray = field(default_factory=lambda: np.zeros(_HISTORY_SAMPLES, np.float32))


class VoiceActivityDetector:
    """Silero VAD with the rules of `config`. It is stateless, so streams and threads share it."""

    def __init__(self, config: VADConfig = DEFAULT_VAD_CONFIG) -> None:
        self.config = config

    def start(self) -> VADState:
        """Return the initial state of a new stream."""
        network = _load_network()
        return VADState(
            FrameAnalyser(self.config),
            _NetworkState(network.create_state()),
            _NetworkState(network.create_state()),
            network.compute_spectra(np.zeros((0, CONTEXT_SAMPLES + FRAME_SAMPLES), np.float32)),
            deque(maxlen=2 * self.config.scream_frames),
        )

    def feed(self, state: VADState, samples: np.ndarray) -> np.ndarray:
        """Append (samples,) at 8 kHz; return (frames,) probabilities of the completed frames."""
        pending = np.concatenate([state.pending, samples], dtype=np.float32)
        frames = _split_frames(pending)
        state.pending = pending[len(frames) * FRAME_SAMPLES :].copy()
        parts = [
            self._process_frames(state, frames[first : first + _BLOCK_FRAMES])
            for first in range(0, len(frames), _BLOCK_FRAMES)
        ]
        return np.concatenate([np.empty(0, np.float32), *parts], dtype=np.float32)

    def flush(self, state: VADState) -> np.ndarray:
        """Zero-pad an incomplete last frame and return its probability, (0,) or (1,)."""
        missing_count = (_HISTORY_SAMPLES - len(state.pending)) % FRAME_SAMPLES
        return self.feed(state, np.zeros(missing_count, np.float32))

    def _process_frames(self, state: VADState, frames: np.ndarray) -> np.ndarray:
        """Return (frames,) probabilities for a stream's next (frames, `ANALYSIS_SAMPLES`)."""
        spectra = _load_network().compute_spectra(frames[:, -CONTEXT_SAMPLES - FRAME_SAMPLES :])
        powers = np.square(spectra).sum(axis=1)[:, _LOWEST_BIN:].sum(axis=1)
        analysis = state.analyser.analyse_frames(frames, powers)
        spectra = np.concatenate([state.recent_spectra, spectra])
        state.recent_spectra = spectra[max(len(spectra) - self.config.warm_up_frames, 0) :].copy()
        probabilities = self._run_network(state.speech_network, spectra, analysis.levels)
        self._add_screams(state, spectra, analysis, probabilities)
        return self._adjust_probabilities(probabilities, analysis)

    def _run_network(
        self, state: _NetworkState, spectra: np.ndarray, levels: np.ndarray
    ) -> np.ndarray:
        """Return (frames,) probabilities, restarting the LSTM at each change of level.

        Args:
            state: The state after the previous frame. It is updated.
            spectra: The warm-up frames, then the new ones, (history + frames, steps, bins).
            levels: The level of each new frame, (frames,). With 0, its probability is 0.
        """
        network, probabilities = _load_network(), np.zeros(len(levels), np.float32)
        history_length = len(spectra) - len(levels)
        changes = (np.flatnonzero(levels[1:] != levels[:-1]) + 1).tolist()
        for start, end in pairwise([0, *changes, len(levels)]):
            first, level = history_length + start, float(levels[start])
            if level != state.level:
                state.level, state.lstm_state = level, network.create_state()
                first = max(first - self.config.warm_up_frames, 0)
            if level:
                inputs = spectra[first : history_length + end] * (_TARGET_POWER / level) ** 0.5
                probabilities[start:end] = network(inputs, state.lstm_state)[start - end :]
        return probabilities

    def _add_screams(
        self,
        state: VADState,
        spectra: np.ndarray,
        analysis: FrameAnalysis,
        probabilities: np.ndarray,
    ) -> None:
        """Raise `probabilities` in place where loud audio is speech when lowered by an octave."""
        config, is_candidate = self.config, []
        for probability, is_loud in zip(
            probabilities.tolist(), analysis.is_loud.tolist(), strict=True
        ):
            state.recent_rejections.append(is_loud and probability < config.onset_threshold)
            may_be_speech = probability > config.offset_threshold
            state.frames_since_speech = 0 if may_be_speech else state.frames_since_speech + 1
            is_candidate.append(
                state.frames_since_speech < config.scream_delay_frames
                and sum(state.recent_rejections) >= config.scream_frames
            )
        if not any(is_candidate):
            state.scream_network.level = 0.0
            return
        lowered = np.zeros_like(spectra)
        lowered[..., : spectra.shape[2] // 2 + 1] = spectra[..., ::2]
        screams = self._run_network(state.scream_network, lowered, analysis.levels * is_candidate)
        is_scream = screams > config.scream_threshold
        np.maximum(probabilities, screams, out=probabilities, where=is_scream)

    def _adjust_probabilities(
        self, probabilities: np.ndarray, analysis: FrameAnalysis
    ) -> np.ndarray:
        """Apply the noise and tonality rules, so that the thresholds stay fixed."""
        config = self.config
        if config.adapt_to_noise:
            probabilities[analysis.is_noisy] = np.interp(
                probabilities[analysis.is_noisy],
                [0, config.noise_offset_threshold, config.noise_onset_threshold, 1],
                [0, config.offset_threshold, config.onset_threshold, 1],
            )
        # Frames that may be music can extend a turn, but not confirm one.
        may_be_music = analysis.is_tonal & (probabilities <= config.tonal_onset_threshold)
        cap = (config.onset_threshold + config.offset_threshold) / 2
        return np.minimum(probabilities, cap, out=probabilities, where=may_be_music)


@cache
def speech_finder() -> VoiceActivityDetector:
    """Return the shared `VoiceActivityDetector` with the default settings."""
    return VoiceActivityDetector()


@cache
def _load_network() -> Silero:
    return Silero()


def _split_frames(samples: np.ndarray) -> np.ndarray:
    """View contiguous (history + samples,) as overlapping (frames, `ANALYSIS_SAMPLES`)."""
    shape = ((len(samples) - _HISTORY_SAMPLES) // FRAME_SAMPLES, ANALYSIS_SAMPLES)
    strides = (FRAME_SAMPLES * samples.itemsize, samples.itemsize)
    return np.ndarray(shape, samples.dtype, samples, strides=strides)
