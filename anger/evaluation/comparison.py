"""Paired comparisons of systems. A system is one run or several, such as one for each seed."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from anger.errors import AngerError
from anger.evaluation.eer import bootstrap_statistic, compute_interval, compute_weighted_eers
from anger.evaluation.recall import compute_weighted_recalls


class Metric(NamedTuple):
    """The metric that ranks systems: its key in `metrics.json`, and its name in reports."""

    key: str
    label: str
    is_higher_better: bool

    def convert_to_error(self, value: float) -> float:
        """Return `value` as an error rate, which is lower for a better system."""
        return 1 - value if self.is_higher_better else value


EER = Metric("eer", "EER", is_higher_better=False)
UAR = Metric("unweighted_average_recall", "UAR", is_higher_better=True)


class EvaluationSet(NamedTuple):
    """The test utterances of a run, sorted by id.

    Attributes:
        ids: Each utterance's path, followed by what tells equal paths apart.
        labels: "0" or "1", or class names.
        groups: The speaker groups that the bootstrap resamples.
    """

    ids: tuple[tuple[str, ...], ...]
    labels: tuple[str, ...]
    groups: tuple[str, ...]


@dataclass(frozen=True)
class RunScores:
    """What a comparison needs of one evaluation.

    Attributes:
        evaluation_set: The test utterances.
        audio_digest: A digest of their audio, or None if the run stored none.
        metric: `EER` or `UAR`.
        scores: For each condition, shape (utterances,): the scores for `EER`, and whether each
            prediction is correct for `UAR`.
    """

    evaluation_set: EvaluationSet
    audio_digest: str | None
    metric: Metric
    scores: dict[str, np.ndarray]


class Difference(NamedTuple):
    """A difference and its paired 95% interval, which is None with a single speaker group."""

    value: float
    interval: tuple[float, float] | None


class Estimate(NamedTuple):
    """A system's metric in one condition, or its mean over conditions.

    Attributes:
        values: The metric of each run, shape (runs,).
        resampled: The mean over runs in each resample, shape (resamples,); NaN where undefined.
    """

    values: np.ndarray
    resampled: np.ndarray

    @property
    def mean(self) -> float:
        """The mean over runs."""
        return float(self.values.mean())

    @property
    def deviation(self) -> float | None:
        """The sample standard deviation over runs; None for a single run."""
        return float(self.values.std(ddof=1)) if len(self.values) > 1 else None

    def subtract(self, baseline: "Estimate") -> Difference:
        """Return this estimate minus `baseline`, which must have the same test utterances."""
        resampled = self.resampled - baseline.resampled
        interval = None if np.isnan(resampled).all() else compute_interval(resampled)
        return Difference(self.mean - baseline.mean, interval)


class SystemEstimates(NamedTuple):
    """A system's estimate in each condition, and that of the mean over conditions."""

    conditions: dict[str, Estimate]
    overall: Estimate


def estimate_system(runs: Sequence[RunScores], conditions: Sequence[str]) -> SystemEstimates:
    """Bootstrap the mean metric of `runs` in `conditions`.

    Speakers are drawn from those of all runs, so runs may test different ones, as the seeds of
    `folds=holdout` do. Systems with the same test utterances get the same resamples.
    """
    population = np.unique([group for run in runs for group in set(run.evaluation_set.groups)])
    statistics = np.array([_bootstrap_run(run, conditions, population) for run in runs])
    if len(population) < 2:
        statistics[..., 1:] = np.nan
    *estimates, overall = (
        Estimate(rows[:, 0], rows[:, 1:].mean(0))
        for rows in (*statistics.swapaxes(0, 1), statistics.mean(1))
    )
    return SystemEstimates(dict(zip(conditions, estimates, strict=True)), overall)


def _bootstrap_run(run: RunScores, conditions: Sequence[str], population: np.ndarray) -> np.ndarray:
    """Return shape (conditions, 1 + resamples): the metric, then its resampled values."""
    labels, groups = np.array(run.evaluation_set.labels), np.array(run.evaluation_set.groups)
    compute_weighted = compute_weighted_recalls if run.metric == UAR else compute_weighted_eers
    labels = labels if run.metric == UAR else labels == "1"
    unit_weights, rows = np.ones((len(labels), 1), np.int32), []
    for condition in conditions:
        compute = partial(compute_weighted, run.scores[condition], labels)
        rows.append(
            np.append(compute(unit_weights), bootstrap_statistic(compute, groups, population))
        )
    return np.array(rows)


def check_comparable(runs_a: Sequence[RunScores], runs_b: Sequence[RunScores]) -> None:
    """Raise `AngerError` unless systems A and B test the same utterances with the same labels."""
    runs = [*runs_a, *runs_b]
    if len({run.metric for run in runs}) > 1:
        raise AngerError("the runs have different labels: binary in one, multi-class in another")
    sets_a, sets_b = ({run.evaluation_set for run in side} for side in (runs_a, runs_b))
    if sets_a != sets_b:
        raise AngerError(
            _describe_mismatch(min(sets_a - sets_b or sets_a), min(sets_b - sets_a or sets_b))
        )
    digests_a, digests_b = ({run.audio_digest for run in side} for side in (runs_a, runs_b))
    if digests_a != digests_b and None not in digests_a | digests_b:
        raise AngerError(
            "the runs test different utterances: the paths are equal, but the audio is not; "
            "--common pairs utterances by path"
        )


def _describe_mismatch(set_a: EvaluationSet, set_b: EvaluationSet) -> str:
    if unpaired := set(set_a.ids) ^ set(set_b.ids):
        example = min(unpaired)
        return (
            f"the runs test different utterances: A has {len(set_a.ids):,}, B has "
            f"{len(set_b.ids):,}, and only {'A' if example in set_a.ids else 'B'} has "
            f"{example[0]}; --common compares those that both have"
        )
    name, values_a, values_b = (
        ("labels", set_a.labels, set_b.labels)
        if set_a.labels != set_b.labels
        else ("speakers", set_a.groups, set_b.groups)
    )
    index = int(np.argmax(np.array(values_a) != np.array(values_b)))
    return (
        f"the runs have different {name}: {set_a.ids[index][0]} has {values_a[index]!r} in A "
        f"and {values_b[index]!r} in B"
    )


def select_common_utterances(runs: Sequence[RunScores]) -> list[RunScores]:
    """Restrict `runs` to the ids that all have, with the speaker groups of the first run."""
    common_ids = set.intersection(*(set(run.evaluation_set.ids) for run in runs))
    selected: list[RunScores] = []
    for run in runs:
        indices = [i for i, key in enumerate(run.evaluation_set.ids) if key in common_ids]
        subset = EvaluationSet._make(tuple(x[i] for i in indices) for x in run.evaluation_set)
        if len(set(subset.labels)) < 2:
            raise AngerError(
                f"the runs have {len(indices):,} utterances in common, of fewer than two classes"
            )
        if selected:
            subset = subset._replace(groups=selected[0].evaluation_set.groups)
        scores = {condition: values[indices] for condition, values in run.scores.items()}
        selected.append(replace(run, evaluation_set=subset, audio_digest=None, scores=scores))
    return selected
