"""Writes the files of an evaluation from synthetic scores, without training."""

import json

import numpy as np

from anger.evaluation.eer import compute_eer
from anger.text import format_csv


def generate_rows(seed=0, separation=2.0, conditions=("clean",), count=120):
    """Return the rows of a binary `scores.csv`, with 20 utterances for each speaker."""
    rng = np.random.default_rng(seed)
    return [
        {"path": f"{i}.wav", "speaker": f"s{i // 20}", "condition": condition}
        | {"label": int(i % 3 == 0), "score": rng.normal() + separation * (i % 3 == 0)}
        for condition in conditions
        for i in range(count)
    ]


def generate_multiclass_rows(correct_count):
    """Return 120 rows of three classes, of which the first `correct_count` are correct."""
    return [
        {"path": f"{i}.wav", "speaker": f"s{i // 20}", "condition": "clean", "label": "abc"[i % 3]}
        | {"prediction": "abc"[(i + (i >= correct_count)) % 3]}
        for i in range(120)
    ]


def write_run(directory, rows, **metadata):
    """Write `scores.csv` and `metrics.json`, and return the content of the latter."""
    conditions = {}
    for name in dict.fromkeys(row["condition"] for row in rows):
        columns = {k: np.array([r[k] for r in rows if r["condition"] == name]) for k in rows[0]}
        if "prediction" in columns:  # the classes have equal sizes
            recall = np.mean(columns["prediction"] == columns["label"])
            conditions[name] = {"unweighted_average_recall": recall}
        else:
            conditions[name] = {"eer": compute_eer(columns["score"], columns["label"] == 1)}
    metrics = {"conditions": conditions, **metadata}
    directory.mkdir(parents=True)
    (directory / "metrics.json").write_text(json.dumps(metrics))
    text = format_csv([rows[0], *(row.values() for row in rows)])
    (directory / "scores.csv").write_text(text, encoding="utf-8")
    return metrics
