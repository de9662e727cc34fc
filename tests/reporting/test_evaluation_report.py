import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.special import ndtri
from sklearn.metrics import det_curve

from anger.cli.terminal import print_metrics
from anger.data.utterance import Utterance
from anger.evaluation.results import BinaryResults
from anger.reporting import plots
from anger.reporting.evaluation_report import render_evaluation_report


@pytest.fixture
def results():
    """Three folds of four utterances: separable, inverted, and without the positive class."""
    labels = ["sadness", "joy"] * 4 + ["<b>joy"] * 4
    utterances = [
        Utterance(Path(), f"{i}.wav", label, label == "sadness", f"s{i // 4}", corpus=f"c{i // 8}")
        for i, label in enumerate(labels)
    ]
    scores = np.array([2.0, -2, 1, -1, -2, 2, -1, 1, 3, -3, -3, -3])
    folds = [f"f{index // 4}" for index in range(12)]
    scores_by_condition = {"clean": np.column_stack([scores, scores])}
    return BinaryResults(
        utterances, folds, np.arange(12) // 4, ["a"], scores_by_condition, np.zeros(12)
    )


@pytest.fixture
def metrics(results):
    text_fields = {"title": "T", "protocol": "P", "labels": "", "notes": [], "target": "sadness"}
    return json.loads(json.dumps(results.compute_metrics() | text_fields, allow_nan=False))


def test_results_compute_metrics_by_fold_and_corpus(metrics):
    by_fold, by_corpus = (metrics["conditions"]["clean"][key] for key in ("by_fold", "by_corpus"))
    assert {name: fold["eer"] for name, fold in by_fold.items()} == {"f0": 0, "f1": 1, "f2": None}
    assert {name: corpus["auc"] for name, corpus in by_corpus.items()} == {"c0": 0.5, "c1": None}
    assert by_corpus["c1"]["false_alarm_rate"] == 0.25


def test_render_evaluation_report_shows_folds_and_target(results, metrics):
    html = render_evaluation_report(results, metrics, {}, {})
    assert "<td>f1</td><td>4</td><td>2</td><td>100.0</td>" in html
    assert "<td>f2</td><td>4</td><td>0</td><td></td>" in html
    assert "By corpus" in html and "sadness recall" in html
    assert "anger" not in html and "angry" not in html and "<b>" not in html


def test_print_metrics_shows_target(metrics, capsys):
    print_metrics(metrics)
    assert capsys.readouterr().out.splitlines()[1].split()[-4:-2] == ["sadness", "other"]


def test_plot_det_curves_matches_scikit_learn(monkeypatch):
    monkeypatch.setattr(plots, "_render_png", lambda axes: axes)
    angry = np.arange(200) % 4 == 0
    scores = (np.random.default_rng(0).normal(size=200) + angry).round(1)
    axes = plots.plot_det_curves({"clean": scores}, angry, "T", target="sadness")
    expected = ndtri(np.clip(det_curve(angry, scores)[:2], 1e-5, 1 - 1e-5)).T
    distances = np.abs(expected[:, None] - axes.lines[1].get_xydata()).sum(2)
    assert distances.min(1).max() < 1e-9
    assert "sadness" in axes.get_ylabel()


def test_plot_det_curves_treats_dollar_signs_as_text(results):
    name = r"$\unknown$"
    png = plots.plot_det_curves({name: results.scores["clean"][:, 0]}, results.angry, name, name)
    assert Image.open(io.BytesIO(png)).format == "PNG"
