"""Read the outputs of finished evaluations and sweeps, without importing torch."""

import csv
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from anger.errors import AngerError
from anger.evaluation.comparison import EER, UAR, EvaluationSet, Metric, RunScores

type _Row = dict[str, str]

_ID_COLUMNS = ("path", "start", "end", "channel")
_FORMULA_ESCAPE = re.compile(r"^'(?=[-=+@\t])")  # as `format_csv` writes it


def get_metric(metrics: Mapping[str, Any]) -> Metric:
    """Return the metric that ranks the run whose `metrics.json` holds `metrics`."""
    return EER if EER.key in next(iter(metrics["conditions"].values())) else UAR


def read_run_scores(directory: Path, branch: str | None = None) -> RunScores:
    """Read the evaluation in `directory`: the detector's scores, or those of `branch` alone."""
    path = directory / "metrics.json"
    try:
        metrics = json.loads(path.read_bytes())
        metric, conditions = get_metric(metrics), list(metrics["conditions"])
        branches = list(metrics.get("branches", ())) if metric == EER else []
        if branch and branch not in branches:
            choices = f"; choose from {', '.join(branches)}" if branches else ""
            raise AngerError(f"{directory} has no separate scores of a branch {branch!r}{choices}")
        path = directory / ("branch_scores.csv" if branch else "scores.csv")
        rows_by_condition = defaultdict(list)
        for row in sorted(_read_rows(path), key=lambda row: (_get_id(row), row["speaker"])):
            rows_by_condition[_FORMULA_ESCAPE.sub("", row["condition"])].append(row)
        blocks = {condition: rows_by_condition[condition] for condition in conditions}
        if len({tuple(map(_get_id, rows)) for rows in blocks.values()}) > 1:
            raise ValueError("its conditions have different utterances")
        evaluation_set = _build_evaluation_set(blocks[conditions[0]])
        if len(set(evaluation_set.labels)) < 2:
            raise ValueError("it has fewer than two classes")
        scores = {
            condition: _parse_scores(rows, metric, branch or "score")
            for condition, rows in blocks.items()
        }
    except AngerError:
        raise
    except (ValueError, KeyError, TypeError, csv.Error) as error:
        raise AngerError(f"{path} is not as `anger evaluate` wrote it ({error!r})") from error
    return RunScores(evaluation_set, metrics.get("audio_digest"), metric, scores)


def list_run_directories(directory: Path, selection: Mapping[str, str]) -> list[Path]:
    """Return `directory` if it holds an evaluation, or else the selected jobs of its sweep.

    Args:
        directory: The `output_dir` of `anger evaluate`.
        selection: The value that each of these keys must have in a job's overrides.
    """
    if not directory.is_dir():
        raise AngerError(f"{directory}: no such directory; give the output_dir of `anger evaluate`")
    if (directory / "scores.csv").exists() and not selection:
        return [directory]
    if not (path := directory / "results.csv").exists():
        expected = "the results.csv of a sweep" if selection else "scores.csv or results.csv"
        raise AngerError(f"{directory} does not have {expected}")
    try:
        rows = _read_rows(path)
    except (ValueError, csv.Error) as error:
        raise AngerError(f"{path} is not as `anger evaluate` wrote it ({error!r})") from error
    if not (rows := [row for row in rows if row.get("condition") and row.get("folder")]):
        raise AngerError(f"{path} lists no finished evaluation")
    for key, value in selection.items():
        keys = list(rows[0])[: list(rows[0]).index("condition")]
        if key not in keys:
            raise AngerError(f"{path} has no key {key}; choose from {', '.join(keys)}")
        choices = dict.fromkeys(row[key] for row in rows)
        rows = [row for row in rows if _normalise_value(row[key]) == _normalise_value(value)]
        if not rows:
            raise AngerError(f"{path} has no job with {key}={value}; it has {', '.join(choices)}")
    return list(dict.fromkeys(directory / row["folder"] for row in rows))


def _read_rows(path: Path) -> list[_Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, restval=""))


def _get_id(row: _Row) -> tuple[str, ...]:
    return tuple([row.get(column, "") for column in _ID_COLUMNS])


def _build_evaluation_set(rows: list[_Row]) -> EvaluationSet:
    """Name each speaker group after its first row, so that the manifest's order has no effect."""
    ids, groups = [], []
    id_counts: Counter[tuple[str, ...]] = Counter()  # two manifests may list equal relative paths
    group_names: dict[str, str] = {}
    for row in rows:
        id_counts[key := _get_id(row)] += 1
        ids.append((*key, str(id_counts[key])))
        name = row["speaker"] or row["path"]
        groups.append(group_names.setdefault(row.get("speaker_group", name), name))
    labels = tuple(row["label"] for row in rows)
    return _intern_set(EvaluationSet(tuple(ids), labels, tuple(groups)))


@lru_cache(maxsize=16)
def _intern_set(evaluation_set: EvaluationSet) -> EvaluationSet:
    """Return an earlier equal object, so that the jobs of a sweep share its memory."""
    return evaluation_set


def _parse_scores(rows: list[_Row], metric: Metric, column: str) -> np.ndarray:
    if metric == UAR:
        return np.array([row["prediction"] == row["label"] for row in rows])
    return np.asarray_chkfinite([float(row[column]) for row in rows])


def _normalise_value(text: str) -> str | float:
    """Equate Hydra's spelling of a value with Python's, such as `1e-3` with `0.001`."""
    text = re.sub(r"[\s'\"]", "", text)
    try:
        return float(text)
    except ValueError:
        return {"true": "True", "false": "False", "null": ""}.get(text, text)
