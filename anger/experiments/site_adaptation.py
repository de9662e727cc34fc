"""Adapt a model to a site's labelled turns, and cross-validate the result."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from anger.data.folds import assign_stratified_folds
from anger.errors import AngerError
from anger.evaluation.eer import bootstrap_eers, compute_eer, compute_interval
from anger.inference.labelled_turns import WindowedTurn
from anger.inference.recalibration import (
    Estimate,
    Sample,
    compute_utterance_score,
    estimate_rates,
    fit_labelled_scores,
)
from anger.inference.weight_update import WeightUpdate, apply_update, fit_update
from anger.models.detector import Detector

MAX_UTTERANCES = 5000  # the update solves a dense system of this size
MIN_CLASS_COUNT = 5
_FOLD_COUNT = 10

type _Turns = Sequence[Sequence[WindowedTurn]]  # the turns of each utterance


@dataclass(frozen=True)
class Comparison:
    """The cross-validated effect of an adaptation.

    Attributes:
        estimates: The rates of `before`, `new threshold` and `adapted`, each by name.
        eer_change: The adapted EER minus the original one, and the bounds of its paired interval.
        sample: The utterances and the weights behind the figures.
        unsampled_labels: The classes with too few randomly drawn utterances. All of their
            utterances were used with equal weights.
        is_grouped: Whether each speaker or call stayed in one fold.
    """

    estimates: dict[str, dict[str, Estimate]]
    eer_change: tuple[float, float, float]
    sample: Sample
    unsampled_labels: list[bool]
    is_grouped: bool


def check_label_counts(labels: np.ndarray, target: str) -> None:
    """Raise an `AngerError` if the boolean `labels` (utterances,) are too few or too many."""
    if len(labels) > MAX_UTTERANCES:
        raise AngerError(
            f"adaptation takes at most {MAX_UTTERANCES:,} utterances, but there are "
            f"{len(labels):,}; use `anger train`"
        )
    if min(labels.sum(), (~labels).sum()) < MIN_CLASS_COUNT:
        raise AngerError(
            f"adaptation needs at least {MIN_CLASS_COUNT} utterances with speech of each class, "
            f"but {labels.sum():,} are {target} and {(~labels).sum():,} are not; label more "
            "turns, or name the positive labels with --positive"
        )


def adapt_model(model: Detector, turns: _Turns, sample: Sample, rate: float) -> Comparison:
    """Update the weights, the calibration and the threshold of `model` in place.

    Every utterance trains the weights. The calibration, the threshold and the figures come from the
    held-out scores of those with a positive sampling weight.

    Args:
        model: The detector.
        turns: From `score_utterances`, with the back ends of `list_adaptable_backends`.
        sample: The labels of the utterances.
        rate: The fraction of negative turns that may exceed the threshold.
    """
    has_speech = np.array([bool(utterance_turns) for utterance_turns in turns])
    speech_rows, speech_sample = np.flatnonzero(has_speech), sample.select_rows(has_speech)
    check_label_counts(speech_sample.labels, model.target_name)
    vectors, scores = average_windows([turns[row] for row in speech_rows.tolist()])
    before = np.array([compute_utterance_score(utterance_turns) for utterance_turns in turns])
    after, (folds, is_grouped) = before.copy(), _assign_folds(speech_sample)
    for fold in np.unique(folds):
        is_train = folds != fold
        labels, groups, _ = speech_sample.select_rows(is_train)
        update = fit_update(vectors[is_train], scores[is_train], labels, groups)
        for row in speech_rows[~is_train]:
            after[row] = rescore_utterance(turns[row], update)

    weights, unsampled_labels = sample.weights.astype(float), []
    for label in (True, False):
        if np.count_nonzero(weights[has_speech & (sample.labels == label)]) < MIN_CLASS_COUNT:
            weights[sample.labels == label] = 1
            unsampled_labels.append(label)
    sample = sample._replace(weights=weights).select_rows(is_used := weights > 0)
    before, after = before[is_used], after[is_used]

    units = sample.get_bootstrap_units()
    eers = [compute_eer(x, sample.labels, sample.weights) for x in (before, after)]
    resampled = [bootstrap_eers(x, sample.labels, units, sample.weights) for x in (before, after)]
    eer_before, eer_after = (
        {"EER": Estimate(eer, *compute_interval(values))}
        for eer, values in zip(eers, resampled, strict=True)
    )
    estimates = {
        "before": eer_before | estimate_rates(before, sample, threshold=float(model.threshold)),
        "new threshold": eer_before | estimate_rates(before, sample, rate=rate),
    }
    apply_update(model, fit_update(vectors, scores, speech_sample.labels, speech_sample.groups))
    estimates["adapted"] = eer_after | fit_labelled_scores(model, after, sample, rate)
    eer_change = (eers[1] - eers[0], *compute_interval(resampled[1] - resampled[0]))
    return Comparison(estimates, eer_change, sample, unsampled_labels, is_grouped)


def average_windows(turns: _Turns) -> tuple[np.ndarray, np.ndarray]:
    """Return the time-weighted mean vectors (utterances, dimensions) and scores (utterances,)."""
    vectors, scores = [], []
    for utterance_turns in turns:
        durations = np.concatenate([turn.durations for turn in utterance_turns])
        fractions = (durations / durations.sum()).astype(np.float32)
        vectors.append(fractions @ np.concatenate([turn.vectors for turn in utterance_turns]))
        scores.append(fractions @ np.concatenate([turn.scores for turn in utterance_turns]))
    return np.array(vectors), np.array(scores)


def rescore_utterance(turns: Sequence[WindowedTurn], update: WeightUpdate) -> float:
    """Return the score of one utterance's `turns` after `update`."""
    return compute_utterance_score(
        [replace(turn, scores=update.compute_scores(turn.vectors, turn.scores)) for turn in turns]
    )


def _assign_folds(sample: Sample) -> tuple[np.ndarray, bool]:
    """Return fold indices (utterances,), and whether the groups were enough to stay whole."""
    labels, groups, _ = sample
    fold_count = min(_FOLD_COUNT, int(np.bincount(labels).max()))
    if (group_count := len(np.unique(groups))) > 1:
        folds = assign_stratified_folds(labels, groups, min(fold_count, group_count), 0)
        if all(len(set(labels[folds != fold])) == 2 for fold in np.unique(folds)):
            return folds, True
    return assign_stratified_folds(labels, np.arange(len(labels)), fold_count, 0), False
