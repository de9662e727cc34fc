"""Variants of a corpus's audio: through a channel condition, or augmented."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property

import numpy as np

from anger.audio.level import is_silent
from anger.audio.resample import resample
from anger.data.digests import compute_digest, compute_file_digest
from anger.simulation.augment import Augmenter
from anger.simulation.channel import Condition

type Audio = tuple[np.ndarray, int]  # (samples,) and their sample rate
_MAX_FRONT_END_RATE = 16000


@dataclass(frozen=True)
class AudioVariant:
    """One deterministic transformation of every utterance.

    Attributes:
        condition: The channel condition.
        seed: Seeds the noise offsets and the augmentation, together with the audio's content.
        augmenter: If given, it replaces `condition` with its own random channel.
        copy_index: Distinguishes the augmented copies.
    """

    condition: Condition
    seed: int
    augmenter: Augmenter | None = None
    copy_index: int = 0

    @cached_property
    def key(self) -> str:
        """The result of `compute_key` at first use."""
        return self.compute_key()

    def compute_key(self) -> str:
        """Return a digest of exactly what affects the audio, so that seeds share clean features."""
        if self.augmenter:
            sounds = [compute_file_digest(path) for path in self.augmenter.list_sounds()]
            settings = asdict(self.augmenter) | {"sounds_dir": sounds}
            return compute_digest(settings, self.seed, self.copy_index)
        condition = self.condition
        noise = condition.noise and (
            compute_file_digest(condition.noise),
            float(condition.snr or 0),
            condition.snr_definition,
            self.seed,
        )
        return compute_digest(condition.codec, noise)

    def transform_audio(
        self, recordings: Sequence[Audio], digests: Sequence[str], speakers: Sequence[str]
    ) -> list[Audio]:
        """Transform each recording with its own generator, independent of threads and ranks."""
        transformed = []
        for audio, digest, speaker in zip(recordings, digests, speakers, strict=True):
            # Babble uses the same speaker's recordings, so that it never crosses a fold.
            sources = [r for r, name in zip(recordings, speakers, strict=True) if name == speaker]
            rng = np.random.default_rng([self.seed, int(digest, 16), self.copy_index])
            transformed.append(self._transform_one(audio, sources if speaker else [audio], rng))
        return transformed

    def _transform_one(
        self, audio: Audio, babble_sources: list[Audio], rng: np.random.Generator
    ) -> Audio:
        samples, rate = audio
        if is_silent(samples):  # a codec would turn digital silence into low-level noise
            return samples[:0], rate
        if not self.augmenter:
            return self.condition.apply(samples, rate, rng)
        target_rate = min(rate, _MAX_FRONT_END_RATE)
        return self.augmenter.apply(
            resample(samples, rate, target_rate),
            target_rate,
            rng,
            lambda: babble_sources[rng.integers(len(babble_sources))],
        )
