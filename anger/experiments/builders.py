"""From an experiment's config to its corpus, audio variants, detector and folds."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from anger.audio.track import open_track
from anger.data import corpora
from anger.data.classes import assign_classes, list_classes, select_target_classes
from anger.data.cross_corpus import create_cross_corpus_folds
from anger.data.demo import create_demo_corpus
from anger.data.folds import Fold, create_evaluation_folds, create_given_fold
from anger.data.labels import apply_target_labels, get_target_name
from anger.data.manifest import read_manifests, read_with_durations
from anger.data.store import FeatureStore, Preprocessing
from anger.data.utterance import Utterance
from anger.data.variants import AudioVariant
from anger.errors import AngerError
from anger.experiments.config import ChannelConfig, Command, ExperimentConfig
from anger.models.backends.pooled import PooledBackEnd
from anger.models.detector import Detector
from anger.models.registry import is_frame_level
from anger.simulation.augment import Augmenter
from anger.simulation.channel import Condition
from anger.training.dataset import FeatureDataset
from anger.training.teacher import Teacher

_NAMED_CORPORA = {
    "emodb": ("EmoDB", corpora.read_emodb),
    "cremad": ("CREMA-D", corpora.read_cremad),
    "ravdess": ("RAVDESS", corpora.read_ravdess),
}


@dataclass
class Corpus:
    """Labelled utterances.

    Attributes:
        name: The name in reports.
        utterances: The utterances, labelled for `target_labels`.
        target_labels: The labels of the positive class; None means the default labels of anger.
        manifests: The files that list the utterances, if any.
        class_names: The classes of a multi-class task.
    """

    name: str
    utterances: list[Utterance]
    target_labels: list | None
    manifests: list[Path]
    class_names: list[str] | None = None

    @property
    def target_name(self) -> str:
        """The name that outputs give to the positive class."""
        if self.class_names:
            return "/".join(self.target_labels or ())
        return get_target_name(self.target_labels)

    @cached_property
    def is_wideband(self) -> bool:
        """Whether every recording is sampled at 16 kHz or more."""
        for path in dict.fromkeys(utterance.path for utterance in self.utterances):
            with open_track(path) as track:
                if track.rate < 16000:
                    return False
        return True


def load_corpus(
    config: ExperimentConfig, model: Detector | None, loaded: dict[str, Corpus]
) -> Corpus:
    """Read the corpus and label it for `data.positive`, or else for the target of `model`.

    Args:
        config: The experiment.
        model: The trained detector under evaluation, if any.
        loaded: The corpora of the earlier jobs of a sweep. This one is added.
    """
    positive = config.data.positive or (model.target_labels if model else None)
    class_names = model.class_names if model else None
    is_multiclass = config.task == "multiclass" or class_names is not None
    if model and is_multiclass and not class_names:
        raise AngerError(f"task=multiclass needs a multi-class model, but {config.model} is binary")
    key = json.dumps([config.data.model_dump(), positive, is_multiclass, class_names])
    if key not in loaded:
        corpus = _read_corpus(config, None if is_multiclass else positive, is_multiclass)
        if is_multiclass:
            corpus.class_names = names = class_names or list_classes(corpus.utterances)
            corpus.target_labels = select_target_classes(names, positive)
            corpus.utterances = assign_classes(corpus.utterances, names, corpus.target_labels)
        loaded[key] = corpus
    corpus = loaded[key]
    if not config.shuffle_labels:
        return corpus
    order = np.random.default_rng(config.seed).permutation(len(corpus.utterances))
    shuffled = [
        replace(u, emotion=source.emotion, angry=source.angry, class_index=source.class_index)
        for u, source in zip(corpus.utterances, (corpus.utterances[i] for i in order), strict=True)
    ]
    return replace(corpus, utterances=shuffled)


def _read_corpus(config: ExperimentConfig, positive: list | None, is_multiclass: bool) -> Corpus:
    data = config.data
    require_all = data.positive is not None  # a model's labels need not all occur in the test data
    if data.kind == "manifest":
        paths = [Path(path).expanduser() for path in data.path]
        name = ", ".join("/".join(path.resolve().parts[-2:]) for path in paths)
        if is_multiclass:
            rows = read_with_durations(
                data.path, label_column=data.label_column, is_multiclass=True
            )
            return Corpus(name, [utterance for utterance, _ in rows], None, paths)
        utterances = read_manifests(
            data.path, positive, require_all=require_all, label_column=data.label_column
        )
        return Corpus(name, utterances, positive, paths)
    if data.label_column not in (None, "emotion"):
        raise AngerError(
            f"data={data.kind} has only the label column emotion, not {data.label_column}; "
            "list its files in a manifest"
        )
    if data.kind == "demo":
        name = "the synthetic demo corpus"
        utterances = create_demo_corpus(data.seed, data.speakers, data.utterances)
    else:
        name, read_corpus = _NAMED_CORPORA[data.kind]
        utterances = read_corpus(data.root)
    if positive:
        utterances = apply_target_labels(utterances, positive, require_all=require_all)
    return Corpus(name, utterances, positive, [])


def build_test_variants(config: ExperimentConfig) -> dict[str, AudioVariant]:
    """Return the variant of each test condition, by name."""
    names = config.channel.test or config.channel.conditions
    return {
        name: AudioVariant(_build_condition(config.channel, name), config.seed) for name in names
    }


def build_train_variants(config: ExperimentConfig) -> list[AudioVariant]:
    """Return the training condition, the augmented copies, and last any student's copy."""
    condition = _build_condition(config.channel, config.channel.train)
    augmenters = [_build_augmenter("augment", config.augment.model_extra or {})]
    augmenters *= config.augment.copies
    if config.teacher and config.teacher.student_copy:
        augmenters.append(_build_augmenter("teacher.student_copy", config.teacher.student_copy))
    return [
        AudioVariant(condition, config.seed, augmenter, index)
        for index, augmenter in enumerate([None, *augmenters])
    ]


def _build_augmenter(key: str, arguments: dict[str, Any]) -> Augmenter:
    if unknown := arguments.keys() - {field.name for field in fields(Augmenter)}:
        raise AngerError(f"unknown key {key}.{min(unknown)}; --help lists the keys of augment")
    try:
        return Augmenter(**arguments)
    except AngerError as error:
        raise AngerError(str(error).replace("augment.", f"{key}.", 1)) from error


def _build_condition(channel: ChannelConfig, name: str) -> Condition:
    if name not in channel.conditions:
        raise AngerError(f"unknown condition {name!r}; choose from {', '.join(channel.conditions)}")
    arguments = channel.model_dump(include={"codec", "snr_definition"})
    if condition := channel.conditions[name]:
        arguments |= condition.model_dump(exclude_unset=True)
        if condition.noise is not None:
            arguments["noise"] = _find_noise_file(channel.noise_dir, condition.noise)
    return Condition(name, **arguments)


def _find_noise_file(noise_directory: str | None, name: str) -> str:
    directory = Path(noise_directory or ".").expanduser()
    if not directory.is_dir():
        raise AngerError(f"channel.noise_dir={noise_directory}: no such directory")
    for suffix in ("", ".wav", ".mat"):
        if (path := directory / f"{name}{suffix}").is_file():
            return str(path)
    raise AngerError(f"{directory / name}: no such noise recording, as .wav or as .mat")


def build_detector(
    config: ExperimentConfig, corpus: Corpus, variants: Sequence[AudioVariant]
) -> Detector:
    """Return the untrained detector. Its default sample rate is the highest that the audio has."""
    arguments = config.detector.model_dump(exclude_none=True)
    if config.detector.sample_rate is None:
        has_codec = any(variant.condition.codec for variant in variants)
        arguments["sample_rate"] = 16000 if not has_codec and corpus.is_wideband else 8000
    with torch.random.fork_rng(devices=[]):  # a network starts alike in every run and rank
        torch.default_generator.manual_seed(config.seed)
        detector = Detector(**arguments, class_names=corpus.class_names)
    for branch in detector.branches:
        if branch.filter.r and not is_frame_level(branch.frontend):
            raise AngerError("ar.r must be 0 for a front end with one vector per utterance")
        if branch.filter.learnable and "gradient_descent" not in branch.backend.training_stages:
            raise AngerError("ar.learnable=true needs a back end that trains by gradient")
    detector.target_name = corpus.target_name
    detector.target_labels = corpus.target_labels
    return detector


def build_teacher(
    config: ExperimentConfig, corpus: Corpus, student: Detector, dataset: FeatureDataset
) -> Teacher | None:
    """Return the teacher of the back ends of `student` that need one, for its `dataset`."""
    needs_teacher = any(branch.backend.needs_teacher for branch in student.branches)
    if needs_teacher != (config.teacher is not None):
        raise AngerError("a distilled back end and teacher need each other: experiment=distilled")
    if config.teacher is None:
        return None
    detector = Detector(
        config.teacher.sample_rate,
        {"teacher": config.teacher.model_dump(include={"frontend", "backend"})},
        speech_only=student.speech_only,
        lowest_sample_rate=student.lowest_sample_rate,
        vad=student.config["vad"],
    )
    (branch,) = detector.branches
    if not isinstance(branch.backend, PooledBackEnd) or branch.backend.needs_teacher:
        raise AngerError("teacher.backend must be a linear back end, such as logistic")
    store, variants = create_store(corpus, detector), dataset.variants[: 1 + config.augment.copies]
    return Teacher(branch, replace(dataset, store=store, variants=variants))


def create_store(corpus: Corpus, detector: Detector) -> FeatureStore:
    """Return the store whose front end `i` is that of branch `i` of `detector`."""
    settings = (branch["frontend"] for branch in detector.config["branches"].values())
    return FeatureStore(
        corpus.utterances,
        list(zip((branch.frontend for branch in detector.branches), settings, strict=True)),
        Preprocessing(
            detector.sample_rate, detector.lowest_sample_rate, detector.speech_only, detector.vad
        ),
    )


def create_folds(
    command: Command, config: ExperimentConfig, corpus: Corpus, references: np.ndarray | None
) -> list[Fold]:
    """Return the outer folds, without the utterances that serve as `references`."""
    utterances, indices = corpus.utterances, np.arange(len(corpus.utterances))
    if command == "train":
        folds = [replace(create_given_fold(utterances), test=indices[:0])]
    elif config.model is None or config.folds in ("given", "holdout"):
        seed = config.seed if config.fold_seed is None else config.fold_seed
        if config.train_corpus and config.model is None:
            folds = create_cross_corpus_folds(utterances, config.train_corpus, config.folds, seed)
        else:
            folds = create_evaluation_folds(utterances, config.folds, seed)
    else:
        folds = [Fold("all", indices[:0], indices)]
    if references is not None:
        is_kept = references != indices
        folds = [
            Fold(fold.name, *(part[is_kept[part]] for part in (fold.train, fold.test, fold.dev)))
            for fold in folds
        ]
    test_labels = {utterances[index].label for fold in folds for index in fold.test}
    if command == "evaluate" and len(test_labels) < 2:
        raise AngerError("the test utterances need at least two classes")
    return folds
