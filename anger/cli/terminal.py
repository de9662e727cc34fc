"""Terminal output of the commands. Control characters in user-supplied text are escaped here."""

import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from anger.errors import AngerError
from anger.text import escape_control_characters

_MAX_FALSE_ALARM_LABELS = 8


def configure_output_encoding() -> None:
    """Make stdout and stderr accept any text: UTF-8 replaces the C locale's ASCII."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            encoding = "utf-8" if stream.encoding == "ascii" else stream.encoding
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def print_result(text: str) -> None:
    """Print `text` to stdout, escaping control characters other than newlines."""
    print(escape_control_characters(text, keep="\n"))


def print_status(line: str) -> None:
    """Print `line` to stderr, escaping control characters other than newlines."""
    print(escape_control_characters(line, keep="\n"), file=sys.stderr)


@contextmanager
def report_errors() -> Iterator[None]:
    """Exit without a traceback: status 1 on `AngerError` or `OSError`, 130 on Ctrl-C."""
    try:
        yield
    except (AngerError, OSError) as error:
        sys.exit(escape_control_characters(f"error: {_format_error(error)}", keep="\n"))
    except KeyboardInterrupt:
        sys.exit(130)


def _format_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        # Of a rename's two paths, the destination is the one that the user gave.
        return escape_control_characters(f"{error.filename2 or error.filename}: {error.strerror}")
    return str(error)


def print_metrics(metrics: Mapping[str, Any]) -> None:
    """Print a summary of `metrics`, the content of `metrics.json`, to stdout."""
    from anger.data.labels import DEFAULT_TARGET
    from anger.reporting.class_tables import build_class_confusion_table, build_class_recall_table
    from anger.reporting.tables import build_summary_table, format_percent, format_text_table

    rows, title = dict(metrics["conditions"]), f"{metrics['title']}. {metrics['protocol']}"
    (condition, first), *other_conditions = rows.items()
    for branch, values in () if other_conditions else metrics.get("branches", {}).items():
        rows[f"  {branch} alone"] = values[condition]
    if "classes" in metrics:
        table = build_class_recall_table(title, rows)
        footer = format_text_table(build_class_confusion_table(f"Confusion, {condition}", first))
    else:
        table = build_summary_table(title, rows, metrics.get("target", DEFAULT_TARGET))
        rates = first["false_alarms_by_emotion"]
        labels = sorted(rates, key=rates.get, reverse=True)[:_MAX_FALSE_ALARM_LABELS]
        footer = "False alarms (%): " + ", ".join(
            f"{label} {format_percent(rates[label])}" for label in labels
        )
        if other_conditions:
            footer = f"Mean EER: {format_percent(metrics['mean_eer'])}%"
    print_result("\n".join([format_text_table(table), footer, *metrics["notes"]]))
