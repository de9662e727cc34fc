"""The tables of a sweep: `summary.csv`, and those of its report and of the terminal."""

from collections.abc import Mapping, Sequence
from typing import Any

from anger.evaluation.comparison import Estimate
from anger.evaluation.sweep_summary import Ranking, Setting
from anger.reporting.tables import Table, format_difference, format_percent

SELECTION_NOTE = (
    "The best of many settings is optimistic: it was chosen on the utterances that measure it, "
    "and no interval corrects for that. Confirm it on other speakers."
)
_METRIC_SUFFIXES = ("sd", "difference", "difference_low", "difference_high")


def format_overrides(values: Mapping[str, str]) -> str:
    """Format `values` as they are typed on a command line."""
    return " ".join(f"{key}={value}" for key, value in values.items())


def list_summary_rows(
    settings: Sequence[Setting], rankings: Sequence[Ranking]
) -> list[dict[str, Any]]:
    """Return the rows of `summary.csv`. Those of `train` have no condition and no metrics."""
    if not rankings:
        return [s.values | _describe_jobs(s) for s in settings if s.jobs]
    rows = []
    for test_set, ranking in enumerate(rankings, start=1):
        key, best = ranking.metric.key, ranking.estimates[0]
        for index, setting in enumerate(ranking.settings):
            estimates = ranking.estimates[index]
            overall = _describe_estimate(f"overall_{key}", estimates.overall, best.overall)
            rows += [
                setting.values
                | {"condition": name, "rank": index + 1}
                | _describe_estimate(key, estimate, best.conditions[name])
                | overall
                | {"test_set": test_set, "training_overlap": setting.training_overlap}
                | _describe_jobs(setting)
                for name, estimate in estimates.conditions.items()
            ]
    return rows


def _describe_estimate(name: str, estimate: Estimate, best: Estimate) -> dict[str, float | None]:
    difference, interval = estimate.subtract(best)
    values = estimate.deviation, difference, *(interval or (None, None))
    columns = (f"{name}_{suffix}" for suffix in _METRIC_SUFFIXES)
    return {name: estimate.mean, **dict(zip(columns, values, strict=True))}


def _describe_jobs(setting: Setting) -> dict[str, Any]:
    return {
        "seeds": len(setting.jobs),
        "failed_jobs": setting.failed_count,
        "directories": " ".join(str(job.directory) for job in setting.jobs),
    }


def build_setting_table(ranking: Ranking) -> Table:
    """Tabulate each setting's mean over conditions, and its difference from the best."""
    keys, best, rows = ranking.varying_keys, ranking.estimates[0].overall, list[list[str]]()
    for setting, (_, estimate) in zip(ranking.settings, ranking.estimates, strict=True):
        notes = [f"{setting.failed_count} failed"] * bool(setting.failed_count)
        notes += [f"trained on these {setting.training_overlap}"] * bool(setting.training_overlap)
        rows.append(
            [str(len(rows) + 1), *(setting.values[key] for key in keys), str(len(setting.jobs))]
            + [format_percent(estimate.mean), format_percent(estimate.deviation)]
            + [format_difference(*estimate.subtract(best)) if rows else "", ", ".join(notes)]
        )
    header = ["rank", *keys, "seeds", f"{ranking.metric.label} %", "SD"]
    header += ["minus the best (95% interval)", ""]
    names = list(ranking.estimates[0].conditions)
    title = names[0] if len(names) == 1 else f"Mean of {len(names)} conditions"
    return Table(
        ", ".join(filter(None, [title, format_overrides(ranking.shared_values)])), header, rows
    )


def build_condition_table(ranking: Ranking) -> Table:
    """Tabulate each setting's mean over seeds in each condition."""
    keys, rows = ranking.varying_keys, list[list[str]]()
    for setting, (conditions, _) in zip(ranking.settings, ranking.estimates, strict=True):
        means = (format_percent(estimate.mean) for estimate in conditions.values())
        rows.append([str(len(rows) + 1), *(setting.values[key] for key in keys), *means])
    header = ["rank", *keys, *ranking.estimates[0].conditions]
    return Table(f"{ranking.metric.label} (%) by condition", header, rows)
