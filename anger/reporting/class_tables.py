"""The tables of a multi-class evaluation."""

from collections.abc import Mapping
from typing import Any

from anger.reporting.tables import Table, format_percent


def build_class_recall_table(
    title: str, metrics_by_name: Mapping[str, Any], name_column: str = "condition"
) -> Table:
    """Tabulate the unweighted average recall (UAR), the accuracy and each class's recall."""
    first = next(iter(metrics_by_name.values()))
    interval_key = "unweighted_average_recall_interval"
    has_interval = first[interval_key] is not None
    rows = [
        [
            name,
            str(metrics["utterances"]),
            format_percent(metrics["unweighted_average_recall"]),
            *(["-".join(map(format_percent, metrics[interval_key]))] if has_interval else []),
            *map(format_percent, [metrics["accuracy"], *metrics["recall_by_class"].values()]),
        ]
        for name, metrics in metrics_by_name.items()
    ]
    header = [name_column, "utterances", "UAR %", *["95% interval"] * has_interval, "accuracy"]
    return Table(title, [*header, *first["recall_by_class"]], rows)


def build_class_confusion_table(title: str, metrics: Mapping[str, Any]) -> Table:
    """Tabulate the counts of `metrics["confusion"]`, with a row for each true class."""
    names = list(metrics["recall_by_class"])
    rows = [[name, *map(str, row)] for name, row in zip(names, metrics["confusion"], strict=True)]
    return Table(title, ["true \\ predicted", *names], rows)
