"""The first layers of Whisper's encoder (Radford et al. 2022), for inference on short clips.

Whisper was trained on clips padded to 30 s with silence, and its deeper layers degrade without
that padding. Encoding it would cost ten times as much as a typical utterance. Instead, a sample
of silent frames is encoded once, and every clip attends to their keys and values, with a logit
bias that makes them represent all of the padding.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from anger.features.frontend import create_length_mask
from anger.features.whisper.feed_forward import FeedForward, Int8FeedForward
from anger.features.whisper.linear import Float32Linear
from anger.features.whisper.spectrogram import FRAMES_PER_SECOND, LogMelSpectrogram
from anger.parallel import parallel_map, run_single_threaded
from anger.torch_private import FixedBufferDtypeModule

MAX_SECONDS = 6  # the silent frames use the positions after this time

_HEAD_WIDTH = 64
_SILENT_LOG_MEL = -0.75  # approximately the floor of speech at a typical level
_SILENT_FRAME_COUNT = 64
_PADDING_FRAME_COUNT = 1350  # of 1,500, after a 3 s utterance
_INT8_SILENCE_POOL_SIZE = 4

type TensorReader = Callable[[str], Tensor]


class WhisperEncoder(FixedBufferDtypeModule):
    """The frozen first layers of a Whisper encoder. Its `state_dict` is empty.

    Args:
        tensors: The weights, named as in the transformers library.
        output_layers: The layers whose units are returned, in ascending order, counting from 1.
            Later layers are not loaded.
        sample_rate: The sample rate of the waveforms: 8000 or 16000.
        precision: The arithmetic of the large matrix products: `float32` or `int8`.
    """

    positions: Tensor  # (1500, width)

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        output_layers: Sequence[int],
        sample_rate: int,
        precision: str,
    ) -> None:
        super().__init__()
        self.output_layers, self.precision = output_layers, precision

        def read_tensor(name: str) -> Tensor:
            tensor = tensors[f"model.encoder.{name}"]
            # The tensors are memory-mapped: copy all but the matrices that int8 replaces.
            return tensor.to(torch.float32, copy=precision != "int8" or tensor.ndim != 2)

        self.register_constant("positions", read_tensor("embed_positions.weight").clone())
        self.convolutions: Any = nn.ModuleList(
            _read_linear(read_tensor, f"conv{n}") for n in (1, 2)
        )
        self.layers: Sequence[_EncoderLayer] = nn.ModuleList(  # type: ignore[assignment]
            _EncoderLayer(read_tensor, f"layers.{index}") for index in range(output_layers[-1])
        )
        mel_count = read_tensor("conv1.weight").shape[1]
        self.width = self.positions.shape[1]
        self.spectrogram = LogMelSpectrogram(sample_rate, mel_count)
        # Each step uses one thread, so that the constants do not depend on the thread count.
        run_single_threaded(lambda: self._encode_silence(mel_count), self.positions.device)
        if precision == "int8":
            parallel_map(self._quantise_layer, range(len(self.layers) + 1))

    def forward(self, log_mel: Tensor, frame_counts: Tensor) -> list[Tensor]:
        """Compute the activations of the feed-forward units.

        Args:
            log_mel: (batch, 2 * frames, mels), the output of `spectrogram`.
            frame_counts: (batch,), the number of frames that are attended to.

        Returns:
            (batch, frames, 4 * width) for each of `output_layers`.
        """
        hidden = self._embed_frames(log_mel)
        frame_count = hidden.shape[1]
        hidden = hidden + self.positions[:frame_count]
        silent_key_count = self.layers[0].silent_keys_values.shape[3]
        attention_bias = functional.pad(
            create_length_mask(frame_counts, frame_count).float().log(),
            (0, silent_key_count),
            value=math.log(_PADDING_FRAME_COUNT / silent_key_count),
        )
        activations = []
        for number, layer in enumerate(self.layers, 1):
            hidden, units = layer(hidden, attention_bias[:, None, None], number == len(self.layers))
            if number in self.output_layers:
                activations.append(units)
        return activations

    def _quantise_layer(self, number: int) -> None:
        """Convert a layer to int8. Number 0 is the second convolution."""
        if number == 0:
            self.convolutions[1] = self.convolutions[1].convert_to_int8(follows_gelu=True)
        else:
            self.layers[number - 1].convert_to_int8(returns_units=number in self.output_layers)

    def _embed_frames(self, hidden: Tensor) -> Tensor:
        """Map (batch, 2 * frames, mels) to (batch, frames, width) by two 3-tap convolutions.

        They are computed as matrix products, because cuDNN's convolutions would use TF32.
        """
        for convolution, stride in zip(self.convolutions, (1, 2), strict=True):
            padded = functional.pad(hidden, (0, 0, 1, 1))
            taps = [padded[:, :-2:stride], padded[:, 1:-1:stride], padded[:, 2::stride]]
            hidden = functional.gelu(convolution(torch.cat(taps, dim=2)))
        return hidden

    def _encode_silence(self, mel_count: int) -> None:
        """Store each layer's keys and values of silent frames at evenly spaced positions."""
        log_mel = self.positions.new_full((1, 6, mel_count), _SILENT_LOG_MEL)
        positions = self.positions[MAX_SECONDS * FRAMES_PER_SECOND :]
        positions = positions[:: len(positions) // _SILENT_FRAME_COUNT][:_SILENT_FRAME_COUNT]
        hidden = self._embed_frames(log_mel)[:, 1:2] + positions
        for layer in self.layers:
            hidden = layer.store_silence(hidden, is_last=layer is self.layers[-1])


class _EncoderLayer(FixedBufferDtypeModule):
    """A pre-norm transformer layer that also attends to stored silent frames."""

    attention_norm: Tensor  # (2, width): weight and bias
    feed_forward_norm: Tensor  # (2, width)
    silent_keys_values: Tensor  # (2, 1, heads, silent_frames, 64)
    silent_feed_forward_input: Tensor  # (width,): the mean over the silent frames

    def __init__(self, read_tensor: TensorReader, prefix: str) -> None:
        super().__init__()
        for name, stored_name in [
            ("attention_norm", "self_attn_layer_norm"),
            ("feed_forward_norm", "final_layer_norm"),
        ]:
            affine = [read_tensor(f"{prefix}.{stored_name}.{part}") for part in ("weight", "bias")]
            self.register_constant(name, torch.stack(affine))
        weights = [read_tensor(f"{prefix}.self_attn.{part}_proj.weight") for part in "qkv"]
        query_bias, value_bias = (read_tensor(f"{prefix}.self_attn.{p}_proj.bias") for p in "qv")
        biases = [query_bias, torch.zeros_like(query_bias), value_bias]
        self.input_projection: Any = Float32Linear(torch.cat(weights), torch.cat(biases))
        self.output_projection: Any = _read_linear(read_tensor, f"{prefix}.self_attn.out_proj")
        self.feed_forward: Any = FeedForward(
            _read_linear(read_tensor, f"{prefix}.fc1"), _read_linear(read_tensor, f"{prefix}.fc2")
        )

    def forward(
        self, hidden: Tensor, attention_bias: Tensor, units_only: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the new `hidden` (batch, frames, width) and the units (batch, frames, 4 * width).

        With `units_only`, the feed-forward output is not added to `hidden`.
        """
        heads = self._project_heads(hidden)
        silence = self.silent_keys_values.expand(-1, hidden.shape[0], -1, -1, -1)
        keys, values = torch.cat([heads[1:], silence], dim=3)
        attended = functional.scaled_dot_product_attention(heads[0], keys, values, attention_bias)
        hidden = self._merge_heads(attended).add_(hidden)
        inputs = _apply_layer_norm(hidden, self.feed_forward_norm)
        output, units = self.feed_forward(inputs, units_only)
        return hidden if units_only else output.add_(hidden), units

    def store_silence(self, hidden: Tensor, is_last: bool) -> Tensor:
        """Store the keys and values of `hidden` (1, frames, width), and return its new value."""
        heads = self._project_heads(hidden)
        self.register_constant("silent_keys_values", heads[1:])
        hidden = hidden + self._merge_heads(functional.scaled_dot_product_attention(*heads))
        inputs = _apply_layer_norm(hidden, self.feed_forward_norm)
        self.register_constant("silent_feed_forward_input", inputs.mean((0, 1)))
        return hidden if is_last else hidden + self.feed_forward(inputs, units_only=False)[0]

    def convert_to_int8(self, returns_units: bool) -> None:
        """Convert the linear layers to int8, and average the stored silence in groups of frames."""
        groups = self.silent_keys_values.unflatten(3, (-1, _INT8_SILENCE_POOL_SIZE))
        self.silent_keys_values = groups.mean(4)
        self.input_projection = self.input_projection.convert_to_int8()
        self.output_projection = self.output_projection.convert_to_int8()
        self.feed_forward = Int8FeedForward(
            self.feed_forward,
            self.feed_forward_norm[0],
            self.silent_feed_forward_input,
            returns_units,
        )

    def _project_heads(self, hidden: Tensor) -> Tensor:
        """Return the queries, keys and values (3, batch, heads, frames, 64)."""
        projected = self.input_projection(_apply_layer_norm(hidden, self.attention_norm))
        return projected.unflatten(2, (3, -1, _HEAD_WIDTH)).permute(2, 0, 3, 1, 4)

    def _merge_heads(self, attended: Tensor) -> Tensor:
        return self.output_projection(attended.transpose(1, 2).flatten(2))


def _apply_layer_norm(hidden: Tensor, affine: Tensor) -> Tensor:
    return functional.layer_norm(hidden, hidden.shape[-1:], affine[0], affine[1])


def _read_linear(read_tensor: TensorReader, name: str) -> Float32Linear:
    """Read a linear layer, or a convolution as a linear layer over concatenated taps."""
    weight = read_tensor(f"{name}.weight")
    weight = weight.mT.flatten(1) if weight.ndim == 3 else weight
    return Float32Linear(weight, read_tensor(f"{name}.bias"))
