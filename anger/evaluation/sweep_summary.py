"""The settings of a sweep, ranked by their mean over seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from anger.evaluation.comparison import Metric, RunScores, SystemEstimates, estimate_system

SEED_KEYS = ("seed", "fold_seed")


class SweepJob(NamedTuple):
    """One job of a sweep.

    Attributes:
        number: Its position in the sweep.
        overrides: The values that the command line or the sweeper gave, as text, by key.
        directory: Its outputs, relative to the sweep's directory; None if it failed.
        error: Why it failed, or None.
        ar: The order and the frame skip of its first AR filter, if it trained one.
        metrics: The content of `metrics.json`; empty for `train`.
        scores: None unless it finished an evaluation.
    """

    number: int
    overrides: dict[str, str]
    directory: str | None
    error: str | None
    ar: Sequence[int] | None
    metrics: Mapping[str, Any]
    scores: RunScores | None


class Setting(NamedTuple):
    """The jobs that differ in their seeds only.

    Attributes:
        values: The value of each swept key other than the seeds.
        jobs: The finished jobs. One that the sweep ran twice counts once.
        failed_count: The number of failed jobs.
    """

    values: dict[str, str]
    jobs: list[SweepJob]
    failed_count: int

    @property
    def runs(self) -> list[RunScores]:
        """The scores of the finished evaluations."""
        return [job.scores for job in self.jobs if job.scores]

    @property
    def training_overlap(self) -> str | None:
        """What a trained model under test shares with the test data, if anything."""
        return next(filter(None, (job.metrics.get("training_overlap") for job in self.jobs)), None)


class Ranking(NamedTuple):
    """Settings with the same test utterances, labels and condition names, best first."""

    metric: Metric
    settings: list[Setting]
    estimates: list[SystemEstimates]

    @property
    def varying_keys(self) -> list[str]:
        """The keys that tell these settings apart."""
        return list_varying_keys([setting.values for setting in self.settings])

    @property
    def shared_values(self) -> dict[str, str]:
        """The swept keys that have one value in these settings."""
        varying = self.varying_keys
        return {k: value for k, value in self.settings[0].values.items() if k not in varying}


def list_varying_keys(mappings: Sequence[Mapping[str, str]]) -> list[str]:
    """Return the keys whose values are not the same in all `mappings`, in order of appearance."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if len({mapping.get(key) for mapping in mappings}) > 1]


def group_settings(jobs: Sequence[SweepJob]) -> list[Setting]:
    """Group `jobs` by their swept keys other than the seeds."""
    keys = [k for k in list_varying_keys([job.overrides for job in jobs]) if k not in SEED_KEYS]
    groups = defaultdict(list)
    for job in jobs:
        groups[tuple(job.overrides.get(key, "") for key in keys)].append(job)
    return [
        Setting(
            dict(zip(keys, values, strict=True)),
            list({job.directory: job for job in members if job.directory}.values()),
            sum(job.directory is None for job in members),
        )
        for values, members in groups.items()
    ]


def rank_settings(settings: Sequence[Setting]) -> list[Ranking]:
    """Rank the evaluated settings by their mean over seeds and conditions.

    Only settings that a paired comparison accepts share a ranking. The ranking with the best
    setting of all comes first.
    """
    groups = defaultdict(list)
    for setting in settings:
        if runs := setting.runs:
            test_sets = frozenset((run.evaluation_set, run.audio_digest) for run in runs)
            groups[runs[0].metric, frozenset(runs[0].scores), test_sets].append(setting)
    rankings = []
    for (metric, *_), members in groups.items():
        conditions = list(members[0].runs[0].scores)
        estimates = [estimate_system(setting.runs, conditions) for setting in members]
        errors = [metric.convert_to_error(estimate.overall.mean) for estimate in estimates]
        order = sorted(range(len(members)), key=errors.__getitem__)
        rankings.append(Ranking(metric, [members[i] for i in order], [estimates[i] for i in order]))
    return sorted(rankings, key=lambda r: r.metric.convert_to_error(r.estimates[0].overall.mean))
