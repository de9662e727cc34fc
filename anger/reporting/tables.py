"""The table type of all reports, its text and Markdown formats, and an evaluation's tables."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from anger.data.labels import DEFAULT_TARGET
from anger.text import escape_control_characters

if TYPE_CHECKING:
    from anger.evaluation.results import BinaryResults, Results

_MAX_ERROR_ROWS = 10
_MAX_RANKING_ROWS = 19  # as in Neiberg and Elenius (2008), Table 2
_MAX_SPEAKER_ROWS = 200


class Table(NamedTuple):
    """A table of formatted cells. Every row has as many cells as `header`; `title` may be empty."""

    title: str
    header: list[str]
    rows: list[list[str]]


def format_percent(fraction: float | None) -> str:
    """Format `fraction` as a percentage with one decimal and no unit; None gives ""."""
    return "" if fraction is None else f"{100 * fraction:.1f}"


def format_difference(difference: float, interval: tuple[float, float] | None) -> str:
    """Format a difference of fractions and its interval in percentage points."""
    value, *bounds = (f"{100 * x:+z.1f}" for x in (difference, *(interval or ())))
    return f"{value} ({' to '.join(bounds)})" if bounds else value


def format_text_table(table: Table) -> str:
    """Format `table` for a terminal, without a trailing newline.

    The first column is left-aligned and the others are right-aligned. Control characters in cells
    are escaped.
    """
    rows = [list(map(escape_control_characters, row)) for row in [table.header, *table.rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    ]
    return "\n".join([table.title, *lines] if table.title else lines)


def format_markdown_table(table: Table) -> str:
    """Format `table` as Markdown below its title in bold, without a trailing newline."""
    lines = [
        "| "
        + " | ".join(escape_control_characters(cell).replace("|", r"\|") for cell in row)
        + " |"
        for row in [table.header, ["---"] * len(table.header), *table.rows]
    ]
    return "\n".join([f"**{table.title}**", "", *lines] if table.title else lines)


def build_summary_table(
    title: str, metrics_by_condition: Mapping[str, Any], target: str = DEFAULT_TARGET
) -> Table:
    """Tabulate the main metrics of each condition. `target` names the positive class."""
    header = ["condition", "EER %", "95% interval", "avg recall", target, "other", "AUC", "Cllr"]
    rows = [
        [
            condition,
            format_percent(metrics["eer"]),
            "-".join(map(format_percent, metrics["eer_interval"] or [])),
            *(format_percent(metrics[f"{key}_recall"]) for key in ("average", "anger", "other")),
            _format_decimal(metrics["auc"]),
            _format_decimal(metrics["cllr"]),
        ]
        for condition, metrics in metrics_by_condition.items()
    ]
    return Table(title, header, rows)


def build_recall_table(
    title: str, metrics_by_name: Mapping[str, Any], name_column: str, target: str = DEFAULT_TARGET
) -> Table:
    """Tabulate the EER and recalls ± one standard deviation; `name_column` heads the keys."""
    rows = [
        [name, format_percent(metrics["eer"])]
        + [
            f"{format_percent(metrics[key])} ± {format_percent(metrics[f'{key}_sd'])}"
            for key in ("average_recall", "other_recall", "anger_recall")
        ]
        for name, metrics in metrics_by_name.items()
    ]
    recall_columns = [f"{name} recall %" for name in ("average", "other", target)]
    return Table(title, [name_column, "EER %", *recall_columns], rows)


def build_subset_table(
    title: str, metrics_by_subset: Mapping[str, Any], name_column: str, target: str
) -> Table:
    """Tabulate the metrics of each fold, corpus or speaker. Undefined metrics are blank."""
    rows = [
        [
            name,
            str(metrics["utterances"]),
            str(sum(metrics["confusion"][1])),
            *(format_percent(metrics[key]) for key in ("eer", "anger_recall", "false_alarm_rate")),
            _format_decimal(metrics["auc"]),
        ]
        for name, metrics in metrics_by_subset.items()
    ]
    metric_columns = ["EER %", f"{target} recall %", "false alarms %", "AUC"]
    return Table(title, [name_column, "utterances", target, *metric_columns], rows)


def build_speaker_table(results: "Results", condition: str, target: str) -> Table:
    """Tabulate the metrics in `condition` of the 200 speakers with the most utterances."""
    speakers = np.array([u.speaker for u in results.utterances])
    names, counts = np.unique(speakers[speakers != ""], return_counts=True)
    selected = np.sort(names[np.argsort(-counts, kind="stable")[:_MAX_SPEAKER_ROWS]])
    metrics_by_speaker = {
        name: results.compute_subset_metrics(condition, speakers == name)
        for name in selected.tolist()
    }
    suffix = f", the {len(selected)} with most utterances" if len(selected) < len(names) else ""
    title = f"By speaker, {condition}{suffix}"
    return build_subset_table(title, metrics_by_speaker, "speaker", target)


def build_confusion_table(
    title: str, metrics: Mapping[str, Any], target: str = DEFAULT_TARGET
) -> Table:
    """Tabulate `metrics["confusion"]` as counts and fractions of each true class."""
    class_names = [f"not {target}", target]
    rows = [
        [name, *(f"{count} ({count / sum(counts):.2f})" for count in counts)]
        for name, counts in zip(class_names, metrics["confusion"], strict=True)
    ]
    return Table(title, ["true class", *(f"predicted {name}" for name in class_names)], rows)


def build_false_alarm_table(metrics_by_condition: Mapping[str, Any]) -> Table:
    """Tabulate the false alarm rate of each negative label (rows) and condition (columns)."""
    columns = [metrics["false_alarms_by_emotion"] for metrics in metrics_by_condition.values()]
    rows = [[label, *(format_percent(rates[label]) for rates in columns)] for label in columns[0]]
    return Table("False alarms by emotion (%)", ["emotion", *metrics_by_condition], rows)


def build_error_table(results: "BinaryResults", condition: str, angry: bool) -> Table:
    """Tabulate the lowest-scoring misses if `angry`, else the highest-scoring false alarms."""
    scores = results.scores[condition][:, 0]
    errors = np.flatnonzero((results.angry == angry) & (results.get_decisions(condition) != angry))
    rows = []
    for index in sorted(errors, key=lambda i: scores[i], reverse=not angry)[:_MAX_ERROR_ROWS]:
        utterance = results.utterances[index]
        offset = "" if utterance.start is None else f" at {utterance.start:g} s"
        rows.append(
            [utterance.name + offset, utterance.speaker, utterance.emotion, f"{scores[index]:.2f}"]
        )
    title = f"Worst {'misses' if angry else 'false alarms'}, {condition}"
    return Table(title, ["path", "speaker", "emotion", "score"], rows)


def build_ranking_table(selection: Mapping[str, Any]) -> Table:
    """Tabulate the top-ranked features in the `selection` entry of `metrics.json`."""
    median_count = round(float(np.median(selection["selected"])))
    rows = [[name, str(rank)] for rank, name in enumerate(selection["ranking"], start=1)]
    title = f"The best features by mean rank over the folds (the median fold uses {median_count})"
    return Table(title, ["feature", "rank"], rows[:_MAX_RANKING_ROWS])


def _format_decimal(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"
