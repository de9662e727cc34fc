"""Refit a trained detector's calibration and threshold on a deployment's own data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from anger.errors import AngerError
from anger.inference.labelled_turns import WindowedTurn
from anger.inference.results import SCORE_DECIMALS, Turn
from anger.models.calibration import compute_threshold, fit_calibration
from anger.models.detector import NO_SPEECH_SCORE, UNKNOWN_BASELINE, Detector

_MIN_ALARM_COUNT = 3  # scores above the threshold that are needed to estimate it
_MIN_POSITIVE_COUNT = 10
_MIN_GROUP_COUNT = 5  # with fewer speakers or calls, the bootstrap resamples single scores
_MIN_BASELINE_CALLS = 20
_BOOTSTRAP_COUNT = 500


@dataclass(frozen=True)
class Estimate:
    """A rate `value` in [0, 1] with its 95% interval from `low` to `high`."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


class Sample(NamedTuple):
    """Labelled utterances that represent a deployment's turns. All arrays are (utterances,).

    Attributes:
        labels: Booleans, true for the target class.
        groups: Speaker or call ids, the units of the bootstrap.
        weights: Inverse inclusion probabilities; 0 for an utterance that was not drawn at random.
    """

    labels: np.ndarray
    groups: np.ndarray
    weights: np.ndarray

    def select_rows(self, rows: np.ndarray) -> "Sample":
        """Return the utterances at `rows`, a mask or indices."""
        return Sample(*(values[rows] for values in self))

    def get_bootstrap_units(self) -> np.ndarray:
        """Return a group index (utterances,), or each utterance's own if groups are too few."""
        names, indices = np.unique(self.groups, return_inverse=True)
        return indices if len(names) >= _MIN_GROUP_COUNT else np.arange(len(indices))


def check_sample_count(count: int, rate: float, description: str) -> None:
    """Raise an `AngerError` if `count` scores are too few to set a threshold for `rate`."""
    if count < (required := np.ceil(_MIN_ALARM_COUNT / rate)):
        raise AngerError(
            f"a rate of {100 * rate:g}% needs at least {required:,.0f} {description}, but there "
            f"are {count:,}; add data or use a higher rate"
        )


def check_class_counts(labels: np.ndarray, false_alarm_rate: float, target: str) -> None:
    """Raise an `AngerError` if either class of the boolean `labels` (utterances,) is too small."""
    check_sample_count(int((~labels).sum()), false_alarm_rate, f"utterances that are not {target}")
    if labels.sum() < _MIN_POSITIVE_COUNT:
        raise AngerError(
            f"calibration needs at least {_MIN_POSITIVE_COUNT} {target} utterances, but there "
            f"are {labels.sum()}; add data, name their labels with --positive, or use --alarm-rate"
        )


def compute_utterance_score(turns: Sequence[Turn] | Sequence[WindowedTurn]) -> float:
    """Return the duration-weighted mean score of the turns that one utterance was split into."""
    if not turns:
        return NO_SPEECH_SCORE
    return float(np.average([t.score for t in turns], weights=[t.seconds for t in turns]))


def fit_labelled_scores(
    model: Detector, scores: np.ndarray, sample: Sample, false_alarm_rate: float
) -> dict[str, Estimate]:
    """Recalibrate `model` and set its threshold, in place.

    Args:
        model: The detector that produced `scores`.
        scores: Scores (utterances,); `NO_SPEECH_SCORE` marks an utterance without speech.
        sample: The labels of `scores`, with positive weights.
        false_alarm_rate: Fraction of negative utterances that may exceed the threshold.

    Returns:
        Estimates named `false alarms`, `recall` and `precision`.
    """
    has_speech = scores > NO_SPEECH_SCORE
    labels, _, weights = sample.select_rows(has_speech)
    (slope,), bias = fit_calibration(scores[has_speech, None], labels, weights)
    model.weights[0] *= slope
    model.biases[0] = slope * model.biases[0] + float(bias)
    scores = np.where(has_speech, slope * scores + bias, NO_SPEECH_SCORE)
    model.threshold.fill_(select_threshold(scores, sample, false_alarm_rate))
    model.baseline.fill_(select_threshold(scores, sample, 0.5))
    return estimate_rates(scores, sample, rate=false_alarm_rate)


def fit_unlabelled_scores(
    model: Detector, scores: np.ndarray, groups: np.ndarray, alarm_rate: float
) -> Estimate:
    """Set the threshold of `model` in place, and estimate the fraction of turns that it flags.

    Args:
        model: The detector that produced `scores`.
        scores: Scores (turns,).
        groups: Call indices (turns,), the units of the bootstrap.
        alarm_rate: Fraction of turns that may exceed the threshold.
    """
    check_sample_count(len(scores), alarm_rate, "turns")
    sample = Sample(np.zeros(len(scores), bool), groups, np.ones(len(scores)))
    model.threshold.fill_(select_threshold(scores, sample, alarm_rate))
    model.baseline.fill_(_compute_site_baseline(scores, groups))
    return estimate_rates(scores, sample, rate=alarm_rate)["false alarms"]


def check_baseline(model: Detector) -> None:
    """Raise an `AngerError` unless `model` has the baseline that `fit_site_baseline` needs."""
    if model.baseline == UNKNOWN_BASELINE:
        raise AngerError("the model stores no baseline; train it again, or use --alarm-rate")


def fit_site_baseline(model: Detector, scores: np.ndarray, groups: np.ndarray) -> Estimate:
    """Move the threshold by the site's median score minus `model.baseline`, in place.

    A median over many calls barely depends on how many of them are angry, so unlike
    `fit_unlabelled_scores`, this does not fix the flagged fraction, which it returns.

    Args:
        model: The detector that produced `scores`.
        scores: Scores (turns,).
        groups: Call indices (turns,).
    """
    check_baseline(model)
    if (call_count := len(np.unique(groups))) < _MIN_BASELINE_CALLS:
        raise AngerError(
            f"a baseline needs at least {_MIN_BASELINE_CALLS} recordings with speech, but there "
            f"are {call_count}; with fewer, one angry caller could become the baseline"
        )
    baseline = _compute_site_baseline(scores, groups)
    model.threshold.add_(baseline - model.baseline)
    model.baseline.fill_(baseline)
    sample = Sample(np.zeros(len(scores), bool), groups, np.ones(len(scores)))
    return estimate_rates(scores, sample, threshold=float(model.threshold))["false alarms"]


def _compute_site_baseline(scores: np.ndarray, groups: np.ndarray) -> float:
    """Return the median of `scores` in which every call has the same weight, however long."""
    return compute_threshold(0.5, scores, 1 / np.bincount(groups)[groups])


def select_threshold(scores: np.ndarray, sample: Sample, rate: float) -> float:
    """Return the lowest threshold that flags at most `rate` of the negatives that have speech."""
    negative = ~sample.labels & (scores > NO_SPEECH_SCORE)
    # The quantile equals one of the scores; the offset keeps it below the threshold after rounding.
    offset = 10 * 10**-SCORE_DECIMALS
    return compute_threshold(rate, scores[negative], sample.weights[negative]) + offset


def estimate_rates(
    scores: np.ndarray, sample: Sample, *, rate: float = 0, threshold: float | None = None
) -> dict[str, Estimate]:
    """Estimate `false alarms`, `recall` and `precision`; those without a denominator are absent.

    Args:
        scores: Scores (utterances,); `NO_SPEECH_SCORE` marks an utterance without speech.
        sample: The labels of `scores`.
        rate: The false alarm rate for `select_threshold`. Each bootstrap replicate selects its own
            threshold, and tests it on the groups that it did not draw.
        threshold: A threshold that was fixed without `sample`, instead of `rate`.
    """
    units, negative = sample.get_bootstrap_units(), ~sample.labels & (scores > NO_SPEECH_SCORE)
    unit_count, rng, replicates = units.max() + 1, np.random.default_rng(0), []

    def list_outcomes(
        cutoff: float, weights: np.ndarray
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        flagged = scores > cutoff
        definitions = {
            "false alarms": (flagged, negative),
            "recall": (flagged, sample.labels),
            "precision": (sample.labels, flagged),
        }
        return {
            name: (successes[is_trial], weights[is_trial])
            for name, (successes, is_trial) in definitions.items()
            if weights[is_trial].any()
        }

    for _ in range(_BOOTSTRAP_COUNT):
        counts = np.bincount(rng.integers(unit_count, size=unit_count), minlength=unit_count)[units]
        drawn = sample._replace(weights=sample.weights * counts)
        if threshold is not None:
            outcomes = list_outcomes(threshold, drawn.weights)
        elif drawn.weights[negative].any():
            cutoff = select_threshold(scores, drawn, rate)
            outcomes = list_outcomes(cutoff, sample.weights * (counts == 0))
        else:
            continue
        replicates.append({name: np.average(x, weights=w) for name, (x, w) in outcomes.items()})
    cutoff = select_threshold(scores, sample, rate) if threshold is None else threshold
    return {
        name: _estimate_rate(successes, weights, [r[name] for r in replicates if name in r])
        for name, (successes, weights) in list_outcomes(cutoff, sample.weights).items()
    }


def _estimate_rate(successes: np.ndarray, weights: np.ndarray, replicates: list[float]) -> Estimate:
    """Use the union with the binomial interval: the bootstrap's has zero width at 0% and 100%."""
    value = float(np.average(successes, weights=weights))
    count = weights.sum() ** 2 / np.square(weights).sum()  # the effective sample size
    hits, misses = value * count, (1 - value) * count
    binomial_low = betaincinv(hits, misses + 1, 0.025) if hits else 0
    binomial_high = betaincinv(hits + 1, misses, 0.975) if misses else 1
    low, high = np.quantile(replicates or [value], [0.025, 0.975])
    return Estimate(value, float(min(low, binomial_low)), float(max(high, binomial_high)))
