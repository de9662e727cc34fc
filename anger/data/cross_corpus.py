"""Folds that train on one manifest and test on all: one row of a train-by-test matrix."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anger.data.folds import Fold, assign_speaker_groups, create_evaluation_folds, create_given_fold
from anger.data.utterance import Utterance
from anger.errors import AngerError

_WHOLE_CORPUS_FOLD = "other corpora"


def create_cross_corpus_folds(
    utterances: Sequence[Utterance], train_corpus: str, scheme: str | int, seed: int
) -> list[Fold]:
    """Cross-validate `train_corpus` under `scheme`, and test the other corpora on all of it.

    A speaker of another corpus who is also in `train_corpus` is tested by the fold that leaves
    this speaker out, or not at all if there is none.

    Args:
        utterances: The utterances of all corpora.
        train_corpus: The name of the manifest to train on.
        scheme: `speaker`, `holdout`, `given` or a fold count. With `holdout` and `given`, every
            corpus is tested on its own test part only.
        seed: Seeds the assignment of speakers.
    """
    corpora = np.array([utterance.corpus for utterance in utterances])
    names = list(dict.fromkeys(corpora.tolist()))
    if len(names) < 2:
        raise AngerError("train_corpus needs several manifests: data.path=[A.csv,B.csv]")
    if train_corpus not in names:
        raise AngerError(f"train_corpus must be one of {', '.join(names)}, not {train_corpus!r}")
    if scheme == "corpus":
        raise AngerError("train_corpus needs folds within a corpus, not folds=corpus")

    def create_folds(name: str, includes_whole: bool) -> list[Fold]:
        indices = np.flatnonzero(corpora == name)
        subset = [utterances[index] for index in indices.tolist()]
        folds = create_evaluation_folds(subset, scheme, seed)
        if includes_whole and scheme != "given":  # it trains on what `anger train` would
            whole = create_given_fold(subset)
            folds.insert(0, replace(whole, name=_WHOLE_CORPUS_FOLD, test=whole.test[:0]))
        return [Fold(f.name, indices[f.train], indices[f.test], indices[f.dev]) for f in folds]

    is_pending = corpora != train_corpus
    for name in names if scheme in ("holdout", "given") else ():
        (fold,) = create_folds(name, includes_whole=False)
        is_pending[fold.train] = is_pending[fold.dev] = False
    groups, folds = assign_speaker_groups(utterances), []
    for fold in create_folds(train_corpus, includes_whole=True):
        is_unseen = is_pending & ~np.isin(groups, groups[np.append(fold.train, fold.dev)])
        is_pending &= ~is_unseen
        folds.append(replace(fold, test=np.union1d(fold.test, np.flatnonzero(is_unseen))))
    return [fold for fold in folds if len(fold.test)]
