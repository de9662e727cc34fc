"""Splits that keep each speaker, or each dialog where speakers are unknown, on one side."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from anger.data.utterance import Utterance
from anger.errors import AngerError

# Without speaker ids, leaving one dialog out could mean thousands of training runs.
_MAX_ANONYMOUS_FOLDS = 100
_DEFAULT_CALIBRATION_FOLDS = 3  # for calibration_folds=corpus with a single corpus


@dataclass(frozen=True)
class Fold:
    """Utterance indices. Without `dev`, calibration cross-validates inside `train`."""

    name: str
    train: np.ndarray
    test: np.ndarray = field(default_factory=partial(np.empty, 0, int))
    dev: np.ndarray = field(default_factory=partial(np.empty, 0, int))


def assign_speaker_groups(utterances: Sequence[Utterance]) -> np.ndarray:
    """Return a group index `(utterances,)` that is equal wherever the speaker may be the same."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    anonymous = {_get_conversation(u) for u in utterances if not u.speaker}
    nodes: dict[tuple[str, str], int] = {}
    edges = []
    for utterance in utterances:
        conversation, source = _get_conversation(utterance), _get_source(utterance)
        linked = conversation if conversation in anonymous else source
        edges.append([nodes.setdefault(key, len(nodes)) for key in (source, linked)])
    starts, ends = np.array(edges).T
    graph = coo_array((np.ones(len(starts)), (starts, ends)), shape=(len(nodes), len(nodes)))
    return connected_components(graph, directed=False)[1][starts]


def assign_stratified_folds(
    labels: np.ndarray, groups: np.ndarray, fold_count: int, seed: int
) -> np.ndarray:
    """Return a fold index `(utterances,)`: whole groups, with similar class proportions."""
    from sklearn.model_selection import StratifiedGroupKFold

    assignment = np.zeros(len(labels), int)
    splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # about rare classes
        for fold_index, (_, members) in enumerate(splitter.split(labels, labels, groups)):
            assignment[members] = fold_index
    return assignment


def create_evaluation_folds(
    utterances: Sequence[Utterance], scheme: str | int, seed: int
) -> list[Fold]:
    """Return the folds of `scheme`: `speaker`, `corpus`, `holdout`, `given` or a fold count."""
    groups = assign_speaker_groups(utterances)
    group_count = groups.max() + 1
    if scheme == "given":
        fold = create_given_fold(utterances)
        if not len(fold.test) or not all(u.split for u in utterances):
            raise AngerError("folds=given needs a `split` in every row, and `test` in some")
        return [fold]
    if scheme == "corpus":
        if not (folds := create_corpus_folds(utterances, np.arange(len(utterances)))):
            raise AngerError("folds=corpus needs two or more manifests that have every class")
        return folds
    if scheme == "speaker":
        if group_count > _MAX_ANONYMOUS_FOLDS and not all(u.speaker for u in utterances):
            raise AngerError(
                f"speakers are missing, so folds=speaker would train {group_count} times: "
                "add a `speaker` column, or use folds=5 or folds=holdout"
            )
        examples = [utterances[i] for i in np.unique(groups, return_index=True)[1]]
        names = [u.speaker or u.dialog or u.name for u in examples]
        return [_create_fold(name, groups == group) for group, name in enumerate(names)]
    fold_count = 3 if scheme == "holdout" else scheme
    if not isinstance(fold_count, int) or fold_count < 2:
        raise AngerError(
            f"folds must be speaker, corpus, holdout, given or at least 2, not {scheme!r}"
        )
    if fold_count > group_count:
        raise AngerError(
            f"folds={scheme} needs {fold_count} speakers or dialogs; there are {group_count}"
        )
    labels = np.array([u.label for u in utterances])
    assignment = assign_stratified_folds(labels, groups, fold_count, seed)
    if scheme == "holdout":
        return [_create_fold("evaluation", assignment == assignment.max())]
    return [_create_fold(str(index + 1), assignment == index) for index in np.unique(assignment)]


def create_calibration_folds(
    utterances: Sequence[Utterance], groups: np.ndarray, fold: Fold, scheme: str | int, seed: int
) -> list[Fold]:
    """Split `fold.train` so that calibration gets scores of speakers not trained on.

    Args:
        utterances: The corpus.
        groups: The result of `assign_speaker_groups`.
        fold: The outer fold. If it has `dev` utterances, no further folds are needed.
        scheme: `corpus`, or the number of folds.
        seed: Seeds the assignment of speakers.
    """
    labels, train = np.array([u.label for u in utterances]), fold.train
    classes, examples = np.unique(labels, return_index=True)
    prefix = f"fold {fold.name}: " if len(fold.test) else ""
    folds: list[Fold] = []
    if len(fold.dev):
        if len(set(labels[fold.dev])) < len(classes):
            raise AngerError("the `dev` rows need every class")
    elif scheme != "corpus" or not (folds := create_corpus_folds(utterances, train)):
        counts = [len(np.unique(groups[train][labels[train] == label])) for label in classes]
        if min(counts) < 2:
            rarest = _describe_class(utterances[examples[np.argmin(counts)]])
            raise AngerError(
                f"{prefix}calibration needs each class from two speakers or more; the training "
                f"data has {min(counts)} for {rarest}"
            )
        fold_count = min(scheme if isinstance(scheme, int) else _DEFAULT_CALIBRATION_FOLDS, *counts)
        assignment = assign_stratified_folds(labels[train], groups[train], fold_count, seed)
        folds = [
            Fold(str(index + 1), train[assignment != index], train[assignment == index])
            for index in np.unique(assignment)
        ]
    if any(len(set(labels[split.train])) < len(classes) for split in [fold, *folds]):
        raise AngerError(f"{prefix}too few training speakers have every class")
    return folds


def create_corpus_folds(utterances: Sequence[Utterance], indices: np.ndarray) -> list[Fold]:
    """Leave out in turn each manifest that has every class; no folds unless there are two.

    Speakers of other manifests who share an id with a test speaker are left out of training.
    """
    corpora = np.array([utterances[i].corpus for i in indices])
    labels = np.array([utterances[i].label for i in indices])
    groups, folds = assign_speaker_groups(utterances)[indices], []
    for name in dict.fromkeys(corpora.tolist()):
        is_test = corpora == name
        is_train = ~np.isin(groups, groups[is_test])
        if len(set(labels[is_test])) == len(set(labels[is_train])) == len(set(labels)) > 1:
            folds.append(Fold(name, indices[is_train], indices[is_test]))
    return folds if len(folds) > 1 else []


def create_given_fold(utterances: Sequence[Utterance]) -> Fold:
    """Return the fold of the manifest's `split` column. Rows without a split are for training."""
    splits = np.array([u.split or "train" for u in utterances])
    groups = assign_speaker_groups(utterances)
    group_splits: dict[int, str] = {}
    for utterance, group, split in zip(utterances, groups, splits, strict=True):
        if group_splits.setdefault(group, split) != split:
            kind, name = _get_source(utterance)
            raise AngerError(
                f"the given split has {kind} {name} in both {group_splits[group]} and {split}"
            )
    return Fold("test", *(np.flatnonzero(splits == name) for name in ("train", "test", "dev")))


def _describe_class(example: Utterance) -> str:
    if example.class_index is not None:
        return f"the class {example.emotion!r}"
    return "the target class" if example.angry else "the other class"


def _get_conversation(utterance: Utterance) -> tuple[str, str]:
    return ("dialog", utterance.dialog) if utterance.dialog else ("file", str(utterance.path))


def _get_source(utterance: Utterance) -> tuple[str, str]:
    return ("speaker", utterance.speaker) if utterance.speaker else _get_conversation(utterance)


def _create_fold(name: str, is_test: np.ndarray) -> Fold:
    return Fold(name, np.flatnonzero(~is_test), np.flatnonzero(is_test))
