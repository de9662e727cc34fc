"""The feature cache: each front end's frames, before the AR filter, in memory-mapped shards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor

from anger.audio.preprocess import check_minimum_sample_rate, preprocess_waveform
from anger.audio.vad_config import DEFAULT_VAD_CONFIG, VADConfig
from anger.data import cache
from anger.data.audio import read_utterance
from anger.data.digests import compute_audio_digests, compute_code_digest, compute_digest
from anger.data.utterance import Utterance
from anger.data.variants import Audio, AudioVariant
from anger.errors import AngerError
from anger.features.frontend import FrontEnd, extract_features
from anger.files import write_bytes
from anger.plugins import list_source_digests

SHARD_SIZE = 64  # utterances
_CHUNK_SAMPLES = 2**26


class Preprocessing(NamedTuple):
    """The settings between decoded audio and the front ends; see `Detector`."""

    sample_rate: int
    lowest_sample_rate: int
    speech_only: bool
    vad: VADConfig = DEFAULT_VAD_CONFIG


class FeatureStore:
    """The features of a corpus, extracted when first needed.

    A shard's file name is a digest of its audio, the settings, the weights and the code, so a
    shard is never stale.

    Args:
        utterances: The corpus.
        frontends: Each front end with the settings that it was built from.
        preprocessing: What all front ends share.

    Attributes:
        digests: The content digest of each utterance.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        frontends: Sequence[tuple[FrontEnd, Mapping[str, Any]]],
        preprocessing: Preprocessing,
    ) -> None:
        self.utterances, self.preprocessing = utterances, preprocessing
        self.frontends = [frontend for frontend, _ in frontends]
        self.digests = compute_audio_digests(utterances)
        self.shards = [
            slice(start, start + SHARD_SIZE) for start in range(0, len(utterances), SHARD_SIZE)
        ]
        self._speakers = [utterance.speaker for utterance in utterances]
        self._directory = cache.get_features_directory()
        self._settings = [settings for _, settings in frontends]
        self._loaded: dict[tuple[str, str], list[Tensor]] = {}
        self.set_device(torch.device("cpu"))

    def set_device(self, device: torch.device) -> None:
        """Move the front ends to `device`, which can change their precision and so their keys."""
        self._device, self._keys = device, []
        *preprocessing, vad = self.preprocessing
        common = compute_code_digest(features_only=True), preprocessing, asdict(vad)
        for frontend, settings in zip(self.frontends, self._settings, strict=True):
            identity = frontend.get_weights_identity(), frontend.to(device).get_precision()
            sources = list_source_digests([frontend])
            self._keys.append(compute_digest(common, settings, identity, *sources))

    def get_frames(self, frontend_index: int, variant: AudioVariant) -> list[Tensor]:
        """Return each utterance's `(frames, features)` on the CPU; empty if it has no speech."""
        key = (self._keys[frontend_index], variant.key)
        if key not in self._loaded:
            shards = (self._read_shard(shard, frontend_index, variant) for shard in self.shards)
            self._loaded[key] = [frames for shard in shards for frames in shard]
        return self._loaded[key]

    def compute_key(self, frontend_index: int, variants: Sequence[AudioVariant]) -> str:
        """Return a digest that identifies the frames of all utterances in `variants`."""
        paths = (self._get_path(s, frontend_index, v) for v in variants for s in self.shards)
        return compute_digest([path.stem for path in paths])

    def fill_shard(self, shard: slice, variants: Sequence[AudioVariant]) -> None:
        """Extract what is missing of `shard`, decoding it once. Parallel jobs take turns."""
        if not any(self._find_missing(shard, variant) for variant in variants):
            return
        self._directory.mkdir(parents=True, exist_ok=True)
        with FileLock(self._directory / f"{compute_digest(self.digests[shard])}.lock"):
            missing = {v: paths for v in variants if (paths := self._find_missing(shard, v))}
            features: dict[Path, list[Tensor]] = defaultdict(list)
            for chunk, recordings in self._decode_chunks(shard) if missing else ():
                for variant, paths in missing.items():
                    clips = self._transform_chunk(chunk, recordings, variant)
                    for path, index in paths.items():
                        features[path] += extract_features(
                            self.frontends[index], clips, self._device
                        )
            for path, frames in features.items():
                counts = torch.tensor([len(x) for x in frames])
                tensors = {"frames": torch.cat(frames).cpu(), "counts": counts}
                write_bytes(path, safetensors.torch.save(tensors))

    def _decode_chunks(self, shard: slice) -> Iterator[tuple[slice, list[Audio]]]:
        """Yield the audio of `shard` in runs of about `_CHUNK_SAMPLES`, to bound memory."""
        indices, recordings = range(len(self.utterances))[shard], []
        for index in indices:
            utterance = self.utterances[index]
            samples, rate = read_utterance(utterance)
            check_minimum_sample_rate(utterance.path, rate, self.preprocessing.lowest_sample_rate)
            recordings.append((samples, rate))
            if index == indices[-1] or sum(len(x) for x, _ in recordings) > _CHUNK_SAMPLES:
                chunk = slice(index + 1 - len(recordings), index + 1)
                self._check_unchanged(chunk)
                yield chunk, recordings
                recordings = []

    def _check_unchanged(self, chunk: slice) -> None:
        """Refuse to cache features under the digest of other bytes than were decoded."""
        utterances = self.utterances[chunk]
        digests = zip(self.digests[chunk], compute_audio_digests(utterances), strict=True)
        for utterance, (expected, actual) in zip(utterances, digests, strict=True):
            if actual != expected:
                raise AngerError(f"{utterance.path}: changed during the run; run the command again")

    def _transform_chunk(
        self, chunk: slice, recordings: list[Audio], variant: AudioVariant
    ) -> list[np.ndarray]:
        recordings = variant.transform_audio(recordings, self.digests[chunk], self._speakers[chunk])
        if variant.compute_key() != variant.key:
            raise AngerError("a noise recording changed during the run; run the command again")
        sample_rate, _, speech_only, vad = self.preprocessing
        return [preprocess_waveform(*audio, sample_rate, speech_only, vad) for audio in recordings]

    def _read_shard(
        self, shard: slice, frontend_index: int, variant: AudioVariant
    ) -> Sequence[Tensor]:
        path = self._get_path(shard, frontend_index, variant)
        try:
            tensors = safetensors.torch.load_file(path)
        except (FileNotFoundError, safetensors.SafetensorError):
            # Damaged, evicted, or extracted by a rank whose cache is on another node.
            path.unlink(missing_ok=True)
            self.fill_shard(shard, [variant])
            tensors = safetensors.torch.load_file(path)
        return tensors["frames"].split(tensors["counts"].tolist())

    def _find_missing(self, shard: slice, variant: AudioVariant) -> dict[Path, int]:
        paths = {self._get_path(shard, index, variant): index for index in range(len(self._keys))}
        return {path: index for path, index in paths.items() if not cache.mark_used(path)}

    def _get_path(self, shard: slice, frontend_index: int, variant: AudioVariant) -> Path:
        speakers = variant.augmenter and self._speakers[shard]  # they select the babble sources
        key = compute_digest(self._keys[frontend_index], variant.key, self.digests[shard], speakers)
        return self._directory / f"{key}.safetensors"
