"""What a model file records of its training data, and the overlap of that with test data."""

from collections.abc import Mapping, Sequence
from typing import Any

import anger
from anger.data.digests import compute_digest
from anger.data.labels import describe_labels
from anger.data.utterance import Utterance
from anger.experiments.builders import Corpus
from anger.experiments.config import ExperimentConfig

_DIGEST_LENGTH = 12


def describe_training(
    config: ExperimentConfig, corpus: Corpus, utterances: list[Utterance], digests: Sequence[str]
) -> dict[str, Any]:
    """Return a model's provenance. It has digests only: paths and ids can identify callers."""
    description = {
        "anger": anger.__version__,
        "experiment": config.name,
        "corpus": corpus.name,
        "channel": config.channel.train,
        "seed": config.seed,
        "utterances": len(utterances),
        "labels": describe_labels(utterances, corpus.target_name),
    }
    return add_training_digests(description, utterances, digests)


def add_training_digests(
    provenance: Mapping[str, Any], utterances: Sequence[Utterance], digests: Sequence[str]
) -> dict[str, Any]:
    """Return `provenance` with the speakers and recordings of `utterances` added."""
    speakers = {*provenance.get("speakers", ()), *_compute_speaker_digests(utterances)}
    recordings = {*provenance.get("recordings", ()), *(d[:_DIGEST_LENGTH] for d in digests)}
    return {**provenance, "speakers": sorted(speakers), "recordings": sorted(recordings)}


def find_overlap(
    provenance: Mapping[str, Any], utterances: Sequence[Utterance], digests: Sequence[str]
) -> tuple[str | None, list[str]]:
    """Return `recordings` or `speaker ids` if a model was trained on these, and a note on it."""
    recordings = set(provenance.get("recordings", ()))
    if count := sum(digest[:_DIGEST_LENGTH] in recordings for digest in digests):
        return "recordings", [
            f"The model was trained on these speakers, and on {count:,} of these utterances: "
            "the results are optimistic."
        ]
    if speakers := _compute_speaker_digests(utterances) & set(provenance.get("speakers", ())):
        return "speaker ids", [
            f"The model was trained on speakers with the same ids as {len(speakers):,} of these: "
            "if they are the same people, the results are optimistic."
        ]
    return None, []


def _compute_speaker_digests(utterances: Sequence[Utterance]) -> set[str]:
    speakers = {utterance.speaker for utterance in utterances} - {""}
    return {compute_digest(speaker)[:_DIGEST_LENGTH] for speaker in speakers}
