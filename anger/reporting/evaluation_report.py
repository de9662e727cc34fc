"""`report.html`: one self-contained page with an evaluation's tables, plots and settings."""

import base64
import json
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

import jinja2

from anger.data.labels import DEFAULT_TARGET
from anger.evaluation.results import BinaryResults, Results
from anger.reporting import tables
from anger.reporting.class_tables import build_class_confusion_table, build_class_recall_table

# Takes a title, the metrics of each row, and the heading of the row names.
type _TableBuilder = Callable[[str, Mapping[str, Any], str], tables.Table]


def render_evaluation_report(
    results: Results, metrics: Mapping[str, Any], pictures: Mapping[str, bytes], settings: Any
) -> str:
    """Render an evaluation as HTML.

    Args:
        results: The scores of the test utterances.
        metrics: The content of `metrics.json`.
        pictures: PNG images to embed, by name.
        settings: The run's configuration, serialisable as JSON.
    """
    target = metrics.get("target", DEFAULT_TARGET)
    title, conditions = "Results by condition", metrics["conditions"]
    if isinstance(results, BinaryResults):
        summary = tables.build_summary_table(title, conditions, target)
        details = _build_binary_tables(results, metrics, target)
    else:
        summary = build_class_recall_table(title, conditions)
        details = _build_multiclass_tables(metrics)
    return _load_template().render(
        metrics=metrics,
        summary=summary,
        details=[table for table in details if table.rows],
        images={name: base64.b64encode(png).decode() for name, png in pictures.items()},
        settings=json.dumps(settings, indent=2, ensure_ascii=False),
    )


def _build_binary_tables(
    results: BinaryResults, metrics: Mapping[str, Any], target: str
) -> Iterator[tables.Table]:
    conditions = metrics["conditions"]
    first_condition = next(iter(conditions))
    first_metrics = conditions[first_condition]
    yield tables.build_recall_table(
        "Recalls, with one standard deviation", conditions, "condition", target
    )
    yield tables.build_confusion_table(
        f"Confusion matrix, {first_condition}", first_metrics, target
    )
    yield tables.build_false_alarm_table(conditions)
    yield from _build_branch_tables(metrics, partial(tables.build_recall_table, target=target))
    if "selection" in metrics:
        yield tables.build_ranking_table(metrics["selection"])
    yield from _build_subset_tables(metrics, partial(tables.build_subset_table, target=target))
    yield tables.build_speaker_table(results, first_condition, target)
    for angry in (True, False):
        yield tables.build_error_table(results, first_condition, angry)


def _build_multiclass_tables(metrics: Mapping[str, Any]) -> Iterator[tables.Table]:
    for condition, values in metrics["conditions"].items():
        yield build_class_confusion_table(f"Confusion matrix, {condition}", values)
    yield from _build_branch_tables(metrics, build_class_recall_table)
    yield from _build_subset_tables(metrics, build_class_recall_table)


def _build_branch_tables(
    metrics: Mapping[str, Any], build_table: _TableBuilder
) -> Iterator[tables.Table]:
    for condition in metrics["conditions"] if "branches" in metrics else ():
        rows = {branch: values[condition] for branch, values in metrics["branches"].items()}
        rows["whole detector"] = metrics["conditions"][condition]
        yield build_table(f"Each branch alone, {condition}", rows, "branch")


def _build_subset_tables(
    metrics: Mapping[str, Any], build_table: _TableBuilder
) -> Iterator[tables.Table]:
    """Tabulate the first condition by fold, by corpus and by each extra manifest column."""
    condition, values = next(iter(metrics["conditions"].items()))
    groupings = [("fold", values["by_fold"]), ("corpus", values["by_corpus"])]
    for name, subsets in [*groupings, *values["by_column"].items()]:
        if len(subsets) > 1 or name == "fold":
            yield build_table(f"By {name}, {condition}", subsets, name)


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    return environment.get_template("report.html.jinja")
