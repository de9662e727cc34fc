"""Targets other than anger: another column, several classes, and metrics by extra columns."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from sklearn.metrics import balanced_accuracy_score, confusion_matrix

from anger.data.classes import list_classes, select_target_classes
from anger.data.utterance import Utterance
from anger.errors import AngerError
from anger.models.serialization import load_model
from tests.helpers import create_demo_rows, read_csv, read_metrics, run_fast, write_manifest

CLASSES = ["anger", "fear", "joy", "neutral", "sadness"]
run_evaluation = partial(run_fast, "evaluate")


@pytest.fixture(scope="module")
def rows():
    """The demo corpus, whose even speakers have female voices."""
    return [
        row | {"Sex": "MF"[int(row["speaker"][1:]) % 2 == 0], "score": f"={index}"}
        for index, row in enumerate(create_demo_rows())
    ]


@pytest.mark.parametrize("overrides", [[], ["backend=logistic"], ["experiment=neiberg2008_gmm"]])
def test_multiclass_metrics_match_scikit_learn(overrides, tmp_path, capsys):
    run_evaluation(tmp_path, "task=multiclass", "folds=2", "logger=none", *overrides)
    rows, metrics = read_csv(tmp_path / "scores.csv"), read_metrics(tmp_path)
    labels, predictions = ([row[key] for row in rows] for key in ("label", "prediction"))
    clean = metrics["conditions"]["clean"]
    recall, (low, high) = (clean[f"unweighted_average_recall{x}"] for x in ("", "_interval"))
    assert metrics["classes"] == CLASSES
    assert recall == pytest.approx(balanced_accuracy_score(labels, predictions))
    assert recall > 0.3  # chance is 0.2
    assert low < recall < high
    assert clean["confusion"] == confusion_matrix(labels, predictions).tolist()
    scores = np.array([[float(row[f"score_{name}"]) for name in CLASSES] for row in rows])
    np.testing.assert_allclose(np.exp(scores).sum(1), 1, atol=1e-5)
    assert predictions == [CLASSES[index] for index in scores.argmax(1)]
    assert "sadness" in capsys.readouterr().out
    assert "Confusion matrix" in (tmp_path / "report.html").read_text()


def test_multiclass_model_keeps_its_classes(rows, tmp_path):
    path = run_fast("train", tmp_path, "task=multiclass", "logger=none") / "model.safetensors"
    subset = [row for row in rows if row["emotion"] in ("joy", "sadness")]
    manifest = write_manifest(tmp_path / "subset.csv", subset)
    run_evaluation(tmp_path / "tested", f"model={path}", "logger=none", *manifest)
    recalls = read_metrics(tmp_path / "tested")["conditions"]["clean"]["recall_by_class"]
    assert [name for name in CLASSES if recalls[name] is not None] == ["joy", "sadness"]

    model, first = load_model(path), read_csv(tmp_path / "tested" / "scores.csv")[0]
    assert (model.class_names, model.target_name) == (CLASSES, "anger")
    scores = model(torch.tensor(soundfile.read(first["path"], dtype="float32")[0])[None])
    expected = [float(first[f"score_{name}"]) for name in CLASSES]
    np.testing.assert_allclose(scores[0], expected, atol=1e-3)
    assert float(model.get_target_scores(scores).sigmoid()) == pytest.approx(
        np.exp(expected[0]), rel=1e-2
    )

    subset[0] = subset[0] | {"emotion": "boredom"}
    with pytest.raises(SystemExit, match=r"no class for the labels boredom \(1\)"):
        run_evaluation(tmp_path, f"model={path}", *write_manifest(tmp_path / "new.csv", subset))


def test_label_column_selects_the_target(rows, tmp_path):
    manifest = write_manifest(tmp_path / "m.csv", rows)
    run_evaluation(tmp_path, *manifest, "data.label_column=SEX", "data.positive=[f]", "logger=none")
    scored = read_csv(tmp_path / "scores.csv")
    assert [row["label"] for row in scored] == [str(int(row["Sex"] == "F")) for row in rows]
    assert [row["emotion"] for row in scored] == [row["emotion"] for row in rows]
    assert read_metrics(tmp_path)["target"] == "f"


def test_extra_columns_are_kept_and_reported(rows, tmp_path):
    rows = [rows[0] | {"Sex": "NA"}, rows[1], rows[2] | {"Sex": "m"}, *rows[3:]]
    run_evaluation(tmp_path, *write_manifest(tmp_path / "m.csv", rows), "folds=2", "logger=none")
    scored = read_csv(tmp_path / "scores.csv")
    assert [row["sex"] for row in scored] == [row["Sex"] for row in rows]
    assert scored[3]["manifest_score"] == "'=3"
    by_column = read_metrics(tmp_path)["conditions"]["clean"]["by_column"]
    assert list(by_column) == ["sex"]  # `score` has too many values
    assert {name: x["utterances"] for name, x in by_column["sex"].items()} == {"F": 72, "M": 71}
    assert "By sex, clean" in (tmp_path / "report.html").read_text()


def test_fold_seed_fixes_the_folds(tmp_path):
    def list_folds(*overrides):
        directory = run_evaluation(tmp_path / "".join(overrides).replace("=", ""), *overrides)
        return Counter((row["speaker"], row["fold"]) for row in read_csv(directory / "scores.csv"))

    options = "folds=holdout", "logger=none"
    expected = list_folds(*options, "seed=2")
    assert list_folds(*options, "seed=0", "fold_seed=2") == expected != list_folds(*options)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.label_column=age"], "has no column data.label_column=age; it has path"),
        (["data.label_column=sex"], "no label counts as angry"),
        (["task=multiclass", "data.label_column=score"], "2 to 64 different labels, not 144"),
        (["task=multiclass", "data.label_column=speaker"], "has 0 for the class 's01'"),
        (["task=multiclass", "data.positive=[boredom]"], "'boredom', which no utterance has"),
        (["task=multiclass", "model=compact"], "compact is binary"),
        (["task=multiclass", "backend=lda"], "only task=binary"),
        (["fold_seed=1"], "these folds are not random"),
    ],
)
def test_invalid_target_is_refused(rows, overrides, message, tmp_path):
    with pytest.raises(SystemExit, match=message):
        run_evaluation(tmp_path, *write_manifest(tmp_path / "m.csv", rows), *overrides)


def test_list_classes_merges_spellings_and_refuses_ambiguous_ones():
    def list_for(*labels):
        return list_classes([Utterance(Path(), "", label, False) for label in labels])

    assert list_for("01", "1", "-1", "a+", "a-") == ["-1", "1", "a+", "a-"]
    with pytest.raises(AngerError, match="differ only in punctuation"):
        list_for("joy", "joy?", "fear")


def test_select_target_classes_prefers_anger():
    assert select_target_classes(["emphatic", "negative", "neutral"], None) == ["negative"]
    assert select_target_classes(["f", "m"], None) == ["f"]
    assert select_target_classes(["f", "m"], ["M"]) == ["m"]
