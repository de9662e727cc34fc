"""A frozen pretrained encoder as a front end that returns one vector per utterance."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anger.errors import AngerError, check_integer
from anger.features.frontend import check_sample_rate, create_length_mask, fill_missing_lengths
from anger.features.pretrained import (
    PretrainedFrontEnd,
    get_load_lock,
    parse_layers,
    use_default_modes,
)
from anger.features.weights import PINNED_WEIGHTS
from anger.features.whisper.model import MAX_SECONDS, WhisperEncoder
from anger.features.whisper.spectrogram import FRAMES_PER_SECOND
from anger.parallel import parallel_map, run_single_threaded
from anger.torch_private import has_int8_kernel

_MODEL_WIDTHS = {
    "openai/whisper-tiny": 384,
    "openai/whisper-base": 512,
    "openai/whisper-small": 768,
    "openai/whisper-medium": 1024,
}
_TENSOR_NAME = re.compile(
    r"model\.encoder\.(?:conv[12]|embed_positions|layers\.(?P<index>\d+))\..*"
)
_SMALL_DIGEST = PINNED_WEIGHTS["openai/whisper-small"][1]
# `compute_tensors_digest` of whisper-small's convolutions, positions and first 1, 2, ... layers.
_SMALL_SUBSET_DIGESTS = (
    "1365fd5414616c57ad99db57cc2b780d2a8c0d90fbe2eeb42096f875cf8fcb99",
    "e7b9a986930d398ecfa67ff8a6f7510e9eed779d699fe2021354bd47c787bc14",
    "377472baef47386501f72775596abd9f9b28213f8d5f9b67240862c6c70cf6d0",
    "f021ab7bbdf8c7fb43b951affcee2d0091c930c90d99bfff989864b79f8ce879",
    "42650b308afcf9f879b8a3dc2fb8aaef4f86d15873f17074aee0e1cf00fa3e4a",
    "453369eac021b76c575ddb77abbfc4370d757c645633438288f9a56e2f02f514",
    "c6d1f45e9c4d732b3684e500c49a666c3dc4382df1a2988245ffe3e38435715c",
    "22febbc811c1b51f8f479bac46161ae17a546d3d748677e1d450bc471071a620",
    "0616f3155d0a2414acd45c117194498e8ee1ba4d3263d81eac18a450d6985cda",
    "d3dac77026d02f7ac1b895be24797b0b1c3948ff129c84fe1b745a24692a39bc",
    "f12cc820ae199032181e9d0b83b3979d42c93e16c916f93e88c6a433dc460c4d",
    "17f35843565cc97859997f9a851a287f2ed0b15eeed9a71b1e489271e2eb4e89",
)
_PRECISIONS = ("auto", "float32", "int8")
# int8's error is several times larger in later layers and in whisper-tiny, and unknown elsewhere.
_INT8_VALIDATED_DEPTH = 7
_UNITS_PER_WIDTH = 4
_MAX_LAYER = 32
_DEVIATION_FLOOR = 0.01
# oneDNN compiles a kernel per row count, so segments are zero-padded to a multiple of this many
# frames. The encoder attends to that padding: stored models depend on the value.
_FRAME_MULTIPLE = 8
_CPU_BATCH_SEGMENTS = 1
_GPU_BATCH_SEGMENTS = 64


class WhisperFrontEnd(PretrainedFrontEnd):
    """The log standard deviation over time of the feed-forward units in Whisper's encoder.

    The output is (batch, 1, features). An utterance longer than 6 s is split into segments of
    equal length, and their features are averaged. The weights are loaded by `load_weights` or on
    first use, and are not part of `state_dict`. Call `load_weights` before tracing the module;
    a traced graph pads every segment to 6 s, so it is slower on short utterances.

    Args:
        sample_rate: 8000 or 16000.
        model: A name on the Hugging Face hub, or a directory with the same `model.safetensors`.
        layers: The layers to use, counting from 1. Later layers are not loaded.
        width: The model's `d_model`. It is known for OpenAI's tiny, base, small and medium.
        revision: The commit, tag or branch on the hub. OpenAI's tiny, base and small default to
            a pinned commit, other names to `main`.
        digest: The SHA-256 of `model.safetensors`; other weights are refused. It defaults to that
            of the pinned commit, or else to that of the file when it is first read.
        precision: The arithmetic of the matrix products: `float32`, `int8`, or `auto`, which is
            `int8` for layers 1 to 7 of whisper-small on an x86 CPU with AVX2, and otherwise
            `float32`.
    """

    encoder: WhisperEncoder | None
    sample_offsets: Tensor  # (max_segment_samples,): 0, 1, 2, ...

    def __init__(
        self,
        sample_rate: int = 16_000,
        model: str = "openai/whisper-small",
        layers: Sequence[int] = (3, 5, 7),
        width: int | None = None,
        revision: str | None = None,
        digest: str | None = None,
        precision: str = "auto",
    ) -> None:
        super().__init__(model, revision, digest)
        check_sample_rate(sample_rate)
        self.layers = parse_layers(layers, _MAX_LAYER)
        width = _MODEL_WIDTHS.get(model) if width is None else width
        if width is None:
            raise AngerError(f"{model}: set frontend.width to the `d_model` of its config.json")
        check_integer("frontend.width", width, 1, 4096)
        if precision not in _PRECISIONS:
            raise AngerError(
                f"frontend.precision must be one of {', '.join(_PRECISIONS)}, not {precision!r}"
            )
        self.sample_rate, self.width, self.precision = sample_rate, width, precision
        self.features = len(self.layers) * _UNITS_PER_WIDTH * width
        self.hop_length = sample_rate // FRAMES_PER_SECOND
        self.register_module("encoder", None)
        max_frame_count = self._round_up_frames(MAX_SECONDS * FRAMES_PER_SECOND)
        self.register_constant("sample_offsets", torch.arange(max_frame_count * self.hop_length))

    def __getstate__(self) -> dict[str, Any]:
        """Omit the weights from pickles and deep copies, which load them again on first use."""
        return super().__getstate__() | {"_modules": {"encoder": None}}

    def load_weights(self) -> None:
        self._get_encoder()

    def is_tensor_used(self, name: str) -> bool:
        match = _TENSOR_NAME.fullmatch(name)
        return match is not None and int(match["index"] or 0) < self.layers[-1]

    def get_subset_digest(self) -> str | None:
        if self.source.digest != _SMALL_DIGEST:
            return None
        return dict(enumerate(_SMALL_SUBSET_DIGESTS, 1)).get(self.layers[-1])

    def get_precision(self) -> str:
        if self.precision != "auto":
            return self.precision
        is_supported = self.sample_offsets.is_cpu and has_int8_kernel()
        is_supported = is_supported and self.layers[-1] <= _INT8_VALIDATED_DEPTH
        if is_supported and self.get_weights_identity()["digest"] == _SMALL_DIGEST:
            return "int8"
        return "float32"

    def count_frames(self, lengths: Tensor) -> Tensor:
        return torch.ones_like(lengths)

    def compute_features(self, waveforms: Tensor, lengths: Tensor | None) -> Tensor:
        encoder = self._get_encoder()
        batch_size, sample_count = waveforms.shape
        max_length = MAX_SECONDS * self.sample_rate
        # The segments are those of `tensor_split`. Rows with fewer segments have empty slots.
        lengths = fill_missing_lengths(lengths, waveforms)[:, None]
        segment_counts = ((lengths + max_length - 1) // max_length).clamp(min=1)
        # With two slots or more, a traced graph needs no guard on a dynamic `sample_count`.
        slot = torch.arange(sample_count // max_length + 2, device=waveforms.device)
        base_length, remainder = lengths // segment_counts, lengths % segment_counts
        is_used = slot < segment_counts  # (batch, slots)
        row_starts = torch.arange(batch_size, device=waveforms.device)[:, None] * sample_count
        starts = (row_starts + slot * base_length + slot.minimum(remainder)).flatten()
        sizes = ((base_length + (slot < remainder)) * is_used).flatten()
        samples = torch.cat([waveforms.flatten(), waveforms.new_zeros(1)])

        if torch.compiler.is_compiling():
            features = self._encode_segments(encoder, samples, starts, sizes, max_length)
        else:
            features = self._encode_in_batches(encoder, samples, starts, sizes, is_used.flatten())
        features = features.unflatten(0, is_used.shape) * is_used[..., None]
        return (features.sum(1) / segment_counts)[:, None]

    def _encode_in_batches(
        self,
        encoder: WhisperEncoder,
        samples: Tensor,
        starts: Tensor,
        sizes: Tensor,
        is_used: Tensor,
    ) -> Tensor:
        """Call `_encode_segments` on the used slots, longest first, and return (slots, features).

        On a CPU, a batch is one segment on one thread. Quantisation amplifies rounding
        differences, so the features would otherwise depend on the batch and the thread count.
        """
        features = samples.new_zeros(len(sizes), self.features)
        order = sizes.where(is_used, -1).argsort(descending=True, stable=True)[: is_used.sum()]
        batches = order.split(_CPU_BATCH_SEGMENTS if samples.is_cpu else _GPU_BATCH_SEGMENTS)

        def encode_batch(slots: Tensor) -> Tensor:
            max_length = int(sizes[slots[0]])
            return self._encode_segments(encoder, samples, starts[slots], sizes[slots], max_length)

        if len(batches) == 1 and encoder.precision == "int8":
            features[order] = run_single_threaded(lambda: encode_batch(order), samples.device)
        else:
            features[order] = torch.cat(parallel_map(encode_batch, batches, samples.device))
        return features

    def _encode_segments(
        self, encoder: WhisperEncoder, samples: Tensor, starts: Tensor, sizes: Tensor, max_size: int
    ) -> Tensor:
        """Return the features (segments, features) of segments of `samples`, which ends in a 0."""
        frame_capacity = self._round_up_frames(max(1, -(-max_size // self.hop_length)))
        offsets = self.sample_offsets[: frame_capacity * self.hop_length]
        waveforms = samples[(starts[:, None] + offsets).where(offsets < sizes[:, None], -1)]
        frame_counts = ((sizes + self.hop_length - 1) // self.hop_length).clamp(min=1)
        padded_counts = self._round_up_frames(frame_counts)
        log_mel = encoder.spectrogram(waveforms, padded_counts)
        weights = create_length_mask(frame_counts, frame_capacity).float() / frame_counts[:, None]
        activations = encoder(log_mel, padded_counts)
        variances = torch.cat([_compute_variance(units, weights) for units in activations], dim=1)
        return (variances.sqrt() + _DEVIATION_FLOOR).log()

    @staticmethod
    def _round_up_frames[Count: (int, Tensor)](frame_count: Count) -> Count:
        return (frame_count + _FRAME_MULTIPLE - 1) // _FRAME_MULTIPLE * _FRAME_MULTIPLE

    def _get_encoder(self) -> WhisperEncoder:
        """Return the encoder, loading it first if it is missing or has another precision."""
        if torch.compiler.is_compiling():
            if self.encoder is None:
                raise AngerError("call load_weights() before compiling or exporting the encoder")
            return self.encoder
        precision = self.get_precision()
        with get_load_lock():
            if self.encoder is None or self.encoder.precision != precision:
                self.encoder = self._load_encoder(precision)
            return self.encoder

    def _load_encoder(self, precision: str) -> WhisperEncoder:
        try:
            with use_default_modes():
                encoder = WhisperEncoder(
                    self.read_weights(), self.layers, self.sample_rate, precision
                ).to(self.sample_offsets.device)
        except KeyError as error:
            raise AngerError(
                f"{self.source.model}: not a Whisper model of {self.layers[-1]} layers or more "
                f"(it has no tensor {error})"
            ) from error
        if encoder.width != self.width:
            raise AngerError(
                f"{self.source.model}: frontend.width must be {encoder.width}, not {self.width}"
            )
        return encoder


def _compute_variance(units: Tensor, weights: Tensor) -> Tensor:
    """Return the variance (batch, n) of (batch, frames, n) under `weights` (batch, frames).

    `units` is overwritten.
    """
    deviations = units.sub_(weights[:, None] @ units)
    return (weights[:, None] @ deviations.square_())[:, 0]
