"""Silero VAD's 8 kHz network (MIT, see silero.LICENSE) in numpy, for any number of frames.

A live stream is processed a frame at a time, where numpy has less overhead per call than torch.
"""

import numpy as np
from safetensors.numpy import load_file

from anger.pretrained import PRETRAINED_DIRECTORY

WEIGHTS_PATH = PRETRAINED_DIRECTORY / "silero.safetensors"
VAD_SAMPLE_RATE = 8000
FRAME_SAMPLES = 256
CONTEXT_SAMPLES = 32  # samples of the previous frame that precede each input frame

_UNITS = 128
_WINDOW_SAMPLES, _HOP_SAMPLES = 128, 64
# The sample indices of a frame's four STFT windows; the last is reflected at the frame's end.
_WINDOW_INDICES = np.lib.stride_tricks.sliding_window_view(
    np.pad(np.arange(CONTEXT_SAMPLES + FRAME_SAMPLES), (0, _HOP_SAMPLES // 2), "reflect"),
    _WINDOW_SAMPLES,
)[::_HOP_SAMPLES].copy()


class Silero:
    """An STFT, four convolutions and an LSTM. The caller holds the LSTM's state."""

    def __init__(self) -> None:
        tensors = load_file(WEIGHTS_PATH)
        # The stored STFT basis is a windowed DFT, so its first row is the window.
        self.window = tensors["stft.forward_basis_buffer"][0, 0].copy()
        self.convolutions = [
            _Convolution(
                tensors[f"encoder.{layer}.reparam_conv.weight"],
                tensors[f"encoder.{layer}.reparam_conv.bias"],
                steps,
                stride,
            )
            for layer, (steps, stride) in enumerate([(4, 1), (4, 2), (2, 2), (1, 1)])
        ]
        # sigmoid(x) = (1 + tanh(x / 2)) / 2, so that one tanh serves all four gates.
        gate_scale = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), _UNITS)
        self.input_weight = np.ascontiguousarray(tensors["decoder.rnn.weight_ih"].T * gate_scale)
        self.hidden_weight = np.ascontiguousarray(tensors["decoder.rnn.weight_hh"].T * gate_scale)
        self.gate_bias = (
            tensors["decoder.rnn.bias_ih"] + tensors["decoder.rnn.bias_hh"]
        ) * gate_scale
        self.gate_scale, self.gate_shift = gate_scale, 1 - gate_scale
        self.output_weight = tensors["decoder.decoder.2.weight"][0]
        self.output_bias = tensors["decoder.decoder.2.bias"]

    def create_state(self) -> np.ndarray:
        """Return the initial LSTM state, (2, units): hidden and cell."""
        return np.zeros((2, _UNITS), np.float32)

    def compute_spectra(self, frames: np.ndarray) -> np.ndarray:
        """Return (frames, steps, bins) magnitudes of (frames, context + frame samples)."""
        return np.abs(np.fft.rfft(frames.take(_WINDOW_INDICES, axis=1) * self.window))

    def __call__(self, spectra: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Map (frames, steps, bins) to (frames,) speech probabilities; update `state` in place."""
        features = spectra
        for convolution in self.convolutions:
            features = convolution(features)
        hidden = self._run_lstm(
            _multiply_rows(features[:, 0], self.input_weight) + self.gate_bias, state
        )
        logits = _multiply_rows(np.maximum(hidden, 0), self.output_weight) + self.output_bias
        return 0.5 + 0.5 * np.tanh(0.5 * logits.ravel())

    def _run_lstm(self, gate_inputs: np.ndarray, state: np.ndarray) -> np.ndarray:
        """Map (frames, 4 * units) gate inputs to (frames, units) hidden states."""
        outputs = np.empty((len(gate_inputs), _UNITS), np.float32)
        gates = np.empty(4 * _UNITS, np.float32)
        input_gate, forget_gate, candidate, output_gate = gates.reshape(4, _UNITS)
        hidden, cell = state
        for gate_input, output in zip(gate_inputs, outputs, strict=True):
            np.dot(hidden, self.hidden_weight, out=gates)
            gates += gate_input
            np.tanh(gates, out=gates)
            gates *= self.gate_scale
            gates += self.gate_shift
            cell *= forget_gate
            cell += input_gate * candidate
            hidden = np.multiply(output_gate, np.tanh(cell), out=output)
        state[0] = hidden
        return outputs


class _Convolution:
    """A zero-padded convolution of size 3 over the steps within a frame, then a ReLU."""

    def __init__(self, weight: np.ndarray, bias: np.ndarray, steps: int, stride: int) -> None:
        taps = np.arange(0, steps, stride)[:, None] + np.arange(-1, 2)  # (outputs, taps)
        is_valid = (taps >= 0) & (taps < steps)
        is_used = is_valid.any(axis=0)
        self.taps = taps[:, is_used].clip(0, steps - 1)
        self.padding_indices = [tuple(index) for index in np.argwhere(~is_valid[:, is_used])]
        self.weight = weight[..., is_used].transpose(2, 1, 0).reshape(-1, len(weight)).copy()
        self.bias = bias

    def __call__(self, features: np.ndarray) -> np.ndarray:
        """Map (frames, steps, channels in) to (frames, steps / stride, channels out)."""
        patches = features.take(self.taps, axis=1)
        for step, tap in self.padding_indices:
            patches[:, step, tap] = 0
        result = _multiply_rows(patches.reshape(len(features), len(self.taps), -1), self.weight)
        result += self.bias
        return np.maximum(result, 0, out=result)


def _multiply_rows(rows: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return `rows @ weight` with rounding that does not depend on the number of rows."""
    return (rows[..., None, :] @ weight)[..., 0, :]
