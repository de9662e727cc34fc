"""wav2vec 2.0, HuBERT and WavLM as a front end, through the optional transformers library."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from anger.audio.resample import resample
from anger.errors import AngerError, check_integer
from anger.features.frontend import check_sample_rate, fill_missing_lengths
from anger.features.hub import SAFETENSORS_FILE, MissingFileError
from anger.features.pretrained import (
    PretrainedFrontEnd,
    get_load_lock,
    parse_layers,
    use_default_modes,
)
from anger.features.weights import find_file
from anger.parallel import parallel_map

_MODEL_CLASSES = {"wav2vec2": "Wav2Vec2Model", "hubert": "HubertModel", "wavlm": "WavLMModel"}
# Only these keys of a config reach transformers: others can make it import or download code.
_ARCHITECTURE_KEYS = (
    *("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size"),
    *("hidden_act", "layer_norm_eps", "do_stable_layer_norm", "adapter_attn_dim", "conv_bias"),
    *("conv_dim", "conv_kernel", "conv_stride", "feat_extract_norm", "feat_extract_activation"),
    *("feat_proj_layer_norm", "num_conv_pos_embeddings", "num_conv_pos_embedding_groups"),
    *("conv_pos_batch_norm", "num_buckets", "max_bucket_distance"),
)
_TENSOR_NAME = re.compile(
    r"(?:wav2vec2\.|hubert\.|wavlm\.)?"
    r"(?P<name>(?:feature_extractor|feature_projection|encoder)\.(?:layers\.(?P<index>\d+)\.)?.*)"
)
_NATIVE_SAMPLE_RATE = 16_000
_MAX_SEGMENT_FRAMES = 1000  # 20 s; the memory of attention grows with the square of the length
_VARIANCE_OFFSET = 1e-7  # as in transformers' feature extractor


class SelfSupervisedFrontEnd(PretrainedFrontEnd):
    """The hidden states of a frozen wav2vec 2.0, HuBERT or WavLM, every 20 ms.

    It needs the `transformers` extra. Each utterance is encoded alone, because the networks'
    normalisation would include the padding. One over 20 s is encoded in segments of equal length.
    The weights are loaded by `load_weights` or on first use, and are not part of `state_dict`.

    Args:
        sample_rate: 8000 or 16000. The networks take 16 kHz, so 8 kHz is resampled.
        model: A name on the Hugging Face hub, or a directory that transformers saved.
        layers: The transformer layers whose outputs are concatenated, counting from 1; by default
            the middle one. Later layers are not loaded.
        revision: The commit, tag or branch on the hub. The default model has a pinned commit, and
            other names default to `main`.
        digest: The SHA-256 of the weights file; other weights are refused. It defaults to that of
            the pinned commit, or else to that of the file when it is first read.
        architecture: The keys of `config.json` that define the network, and `do_normalize` from
            `preprocessor_config.json`. By default, the constructor reads them from `model`.
    """

    supports_tracing = False
    file_names = (SAFETENSORS_FILE, "pytorch_model.bin")
    variance_offset: Tensor

    def __init__(
        self,
        sample_rate: int = 16_000,
        model: str = "facebook/wav2vec2-base-960h",
        layers: Sequence[int] | None = None,
        revision: str | None = None,
        digest: str | None = None,
        architecture: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(model, revision, digest)
        check_sample_rate(sample_rate)
        self.sample_rate = sample_rate
        self.architecture = _parse_architecture(model, architecture or self._read_architecture())
        depth = self.architecture["num_hidden_layers"]
        self.layers = parse_layers([(depth + 1) // 2] if layers is None else layers, depth)
        self.features = len(self.layers) * self.architecture["hidden_size"]
        # The receptive field and the stride of the convolutions, in samples at 16 kHz.
        self._frame_length = self._hop_length = 1
        kernels, strides = self.architecture["conv_kernel"], self.architecture["conv_stride"]
        for kernel, stride in zip(kernels, strides, strict=False):
            self._frame_length += (kernel - 1) * self._hop_length
            self._hop_length *= stride
        self.register_constant("variance_offset", torch.tensor(_VARIANCE_OFFSET).float())
        # Not a submodule: its parameters would join `state_dict`, and `half()` would round them.
        self._networks: dict[torch.device, nn.Module] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Omit the weights from pickles and deep copies, which load them again on first use."""
        return super().__getstate__() | {"_networks": {}}

    def load_weights(self) -> None:
        self._get_network()

    def get_weights_identity(self) -> dict[str, Any]:
        return super().get_weights_identity() | {"architecture": self.architecture}

    def is_tensor_used(self, name: str) -> bool:
        match = _TENSOR_NAME.fullmatch(name)
        return match is not None and int(match["index"] or 0) < self.layers[-1]

    def count_frames(self, lengths: Tensor) -> Tensor:
        native_lengths = lengths * (_NATIVE_SAMPLE_RATE // self.sample_rate)
        return 1 + (native_lengths - self._frame_length).clamp(min=0) // self._hop_length

    def compute_features(self, waveforms: Tensor, lengths: Tensor | None) -> Tensor:
        network, output = self._get_network(), self._allocate_output(waveforms).zero_()
        lengths = fill_missing_lengths(lengths, waveforms)
        sample_counts, frame_counts = lengths.tolist(), self.count_frames(lengths).tolist()

        def encode_row(row: int) -> None:
            samples = self._prepare_samples(waveforms[row, : sample_counts[row]])
            frame_count = frame_counts[row]
            segment_count = -(-frame_count // _MAX_SEGMENT_FRAMES)
            edges = [frame_count * index // segment_count for index in range(segment_count + 1)]
            for start, stop in pairwise(edges):
                # The last segment keeps its incomplete frame, which affects group normalisation.
                end = (stop - 1) * self._hop_length + self._frame_length
                segment = samples[start * self._hop_length : end if stop < frame_count else None]
                states = network(segment[None], output_hidden_states=True).hidden_states
                output[row, start:stop] = torch.cat([states[n][0] for n in self.layers], dim=1)

        parallel_map(encode_row, range(len(waveforms)), waveforms.device)
        return output

    def _prepare_samples(self, samples: Tensor) -> Tensor:
        """Return the network's input (samples,): at 16 kHz, and at least one frame long."""
        if self.sample_rate != _NATIVE_SAMPLE_RATE:
            resampled = resample(samples.cpu().numpy(), self.sample_rate, _NATIVE_SAMPLE_RATE)
            samples = torch.from_numpy(resampled).to(samples.device)
        samples = functional.pad(samples, (0, max(0, self._frame_length - len(samples))))
        if not self.architecture["do_normalize"]:
            return samples
        variance, mean = torch.var_mean(samples, correction=0)
        return (samples - mean) / (variance + self.variance_offset).sqrt()

    def _read_architecture(self) -> dict[str, Any]:
        config_path, self.source = find_file(self.source, ["config.json"])
        config = _read_json(config_path)
        with suppress(MissingFileError):
            config |= _read_json(find_file(self.source, ["preprocessor_config.json"])[0])
        return config

    def _get_network(self) -> nn.Module:
        device = self.variance_offset.device
        with get_load_lock():
            if device not in self._networks:
                with use_default_modes():
                    self._networks = {device: self._load_network().to(device)}
            return self._networks[device]

    def _load_network(self) -> nn.Module:
        try:
            import transformers
        except ImportError as error:
            raise AngerError(
                f"the front end {self.source.model} needs the transformers extra: "
                "pip install 'anger[transformers]'"
            ) from error
        settings, depth = dict(self.architecture), self.layers[-1]
        network_class = getattr(transformers, _MODEL_CLASSES[settings.pop("model_type")])
        del settings["do_normalize"]
        is_truncated = depth < settings["num_hidden_layers"]
        settings |= {"num_hidden_layers": depth, "mask_time_prob": 0.0}
        tensors = self.read_weights()
        try:
            with torch.device("meta"):
                network = network_class(network_class.config_class(**settings))
            state = {
                _TENSOR_NAME.sub(r"\g<name>", name): tensor.to(torch.float32, copy=True)
                for name, tensor in tensors.items()
            }
            network.load_state_dict(state, assign=True)
        except Exception as error:  # transformers validates a config with many exception types
            raise AngerError(
                f"{self.source.model}: the weights do not match the architecture "
                f"({' '.join(str(error).split())[:200]})"
            ) from error
        if is_truncated and network.config.do_stable_layer_norm:
            network.encoder.layer_norm = nn.Identity()  # it belongs after the last of all layers
        return network.requires_grad_(False).eval()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise AngerError(f"{path}: not a JSON object ({error})") from error


def _parse_architecture(model: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys that define the network, validating those that give the output's shape."""
    if not isinstance(config, Mapping):
        raise AngerError(f"frontend.architecture must be a mapping, not {config!r}")
    if (model_type := config.get("model_type")) not in list(_MODEL_CLASSES):
        choices = ", ".join(_MODEL_CLASSES)
        raise AngerError(f"{model}: model_type must be one of {choices}, not {model_type!r}")
    check_integer(f"{model}: hidden_size", config.get("hidden_size"), 1, 4096)
    check_integer(f"{model}: num_hidden_layers", config.get("num_hidden_layers"), 1, 64)
    for key in ("conv_kernel", "conv_stride"):
        if not isinstance(sizes := config.get(key), list) or not 1 <= len(sizes) <= 16:
            raise AngerError(f"{model}: {key} must be a list of 1 to 16 integers, not {sizes!r}")
        for size in sizes:
            check_integer(f"{model}: each of {key}", size, 1, 64)
    architecture = {key: config[key] for key in _ARCHITECTURE_KEYS if key in config}
    return architecture | {"do_normalize": bool(config.get("do_normalize", True))}
