"""A small synthetic corpus, for running the commands without a download."""

from dataclasses import astuple
from pathlib import Path

import numpy as np

from anger.data.utterance import Utterance
from anger.errors import AngerError
from anger.files import get_cache_directory, replace_atomically
from anger.simulation.voice import SAMPLE_RATE, Voice, synthesise_speech

_VERSION = 1  # increment on any change to the samples, to invalidate cached files
_MEAN_SECONDS = 1.6

_NEUTRAL_VOICE = Voice(
    pitch=120,
    pitch_range=0.1,
    tract=1,
    jaw=1,
    brightness=400,
    breath=0.02,
    syllable_seconds=0.2,
    attack=0.25,
)
# Multipliers for the fields of a speaker's neutral `Voice`. Joy and fear are close to anger.
_EMOTION_FACTORS = {
    "anger": Voice(1.5, 1.8, 1, 1.2, 5, 0.6, 0.85, 0.3),
    "joy": Voice(1.5, 2.0, 1.04, 1.1, 2, 0.9, 0.95, 0.8),
    "fear": Voice(1.6, 0.9, 1, 1.0, 1.3, 1.8, 0.8, 0.8),
    "neutral": Voice(1, 1, 1, 1, 1, 1, 1, 1),
    "sadness": Voice(0.9, 0.6, 1, 0.93, 0.5, 1.8, 1.3, 1.4),
}
_FEMALE_FACTORS = Voice(1.6, 1, 1.12, 1, 1, 1, 1, 1)
_EMOTION_CYCLE = ["anger", "neutral", "joy", "anger", "sadness", "fear"]
# The standard deviation of each field's logarithm, both between speakers and between utterances.
_LOG_DEVIATIONS = np.array(astuple(Voice(0.07, 0.15, 0.02, 0.03, 0.25, 0.2, 0.07, 0.15)))


def create_demo_corpus(seed: int = 0, speakers: int = 6, utterances: int = 24) -> list[Utterance]:
    """Return the synthetic corpus, writing any missing WAV files into the cache.

    Args:
        seed: The seed of the voices and utterances.
        speakers: The number of speakers.
        utterances: The number of utterances per speaker, a third of them angry.
    """
    if seed < 0 or speakers < 1 or utterances < 1:
        raise AngerError(
            "the demo corpus needs seed >= 0, speakers >= 1 and utterances >= 1, "
            f"not seed={seed}, speakers={speakers} and utterances={utterances}"
        )
    directory = (
        get_cache_directory().absolute() / "demo" / f"v{_VERSION}-{seed}-{speakers}x{utterances}"
    )
    corpus = []
    for speaker in range(speakers):
        for index in range(utterances):
            emotion = _EMOTION_CYCLE[index % len(_EMOTION_CYCLE)]
            speaker_id = f"s{speaker + 1:02}"
            name = f"{speaker_id}-{index + 1:03}-{emotion}.wav"
            if not (directory / name).exists():
                _write_wav(directory / name, _synthesise_utterance(seed, speaker, index, emotion))
            corpus.append(
                Utterance(directory / name, name, emotion, emotion == "anger", speaker_id)
            )
    return corpus


def _synthesise_utterance(seed: int, speaker: int, index: int, emotion: str) -> np.ndarray:
    speaker_factors = np.random.default_rng([seed, speaker, 0]).lognormal(0, _LOG_DEVIATIONS)
    if speaker % 2:
        speaker_factors *= astuple(_FEMALE_FACTORS)
    rng = np.random.default_rng([seed, speaker, index + 1])
    emotion_factors = np.array(astuple(_EMOTION_FACTORS[emotion])) ** rng.uniform(0.6, 1.2)
    mean_fields = speaker_factors * astuple(_NEUTRAL_VOICE) * emotion_factors
    voice = Voice(*(mean_fields * rng.lognormal(0, _LOG_DEVIATIONS)))
    return synthesise_speech(voice, _MEAN_SECONDS * rng.uniform(0.75, 1.25), rng)


def _write_wav(path: Path, samples: np.ndarray) -> None:
    import soundfile

    with replace_atomically(path) as temporary_path:
        soundfile.write(temporary_path, samples, SAMPLE_RATE, subtype="PCM_16")
