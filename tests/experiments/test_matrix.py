from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from anger.data import store
from anger.data.cross_corpus import create_cross_corpus_folds
from anger.data.utterance import Utterance
from anger.errors import AngerError
from tests.helpers import create_demo_rows, read_csv, read_metrics, run_fast, write_manifest


def create_corpus(name, speakers):
    return [
        Utterance(Path(f"{name}{speaker}-{i}"), "", "", i % 2 == 0, str(speaker), corpus=name)
        for speaker in speakers
        for i in range(4)
    ]


@pytest.mark.parametrize("scheme", ["speaker", 3, "holdout", "given"])
@pytest.mark.parametrize("seed", range(3))
def test_no_test_speaker_or_test_row_is_trained_on(scheme, seed):
    rng = np.random.default_rng(seed)
    utterances = [u for n in "abc" for u in create_corpus(n, rng.choice(12, 7, replace=False))]
    if scheme == "given":
        splits = ["train", "dev", "test"]
        utterances = [replace(u, split=splits[i // 4 % 3]) for i, u in enumerate(utterances)]
    folds = create_cross_corpus_folds(utterances, "b", scheme, seed)
    for fold in folds:
        trained = [utterances[index] for index in (*fold.train, *fold.dev)]
        assert {u.corpus for u in trained} == {"b"}
        assert not {u.speaker for u in trained} & {utterances[i].speaker for i in fold.test}
    tested = sorted(np.concatenate([fold.test for fold in folds]))
    if scheme in ("speaker", 3):
        assert tested == list(range(len(utterances)))
        assert len(folds[0].train) == 28
    elif scheme == "given":
        assert {utterances[index].split for index in tested} == {"test"}
    assert len(set(tested)) == len(tested)


@pytest.mark.parametrize(
    ("names", "scheme", "expected"),
    [("b", 2, "several manifests"), ("ac", 2, "one of a, c, not 'b'"), ("ab", "corpus", "within")],
)
def test_invalid_train_corpus_is_refused(names, scheme, expected):
    utterances = [u for name in names for u in create_corpus(name, range(4))]
    with pytest.raises(AngerError, match=expected):
        create_cross_corpus_folds(utterances, "b", scheme, 0)


def test_matrix_holds_each_job_by_corpus_and_extracts_once(tmp_path, monkeypatch, capsys):
    rows, names = create_demo_rows()[::2], ["it's, é/b.csv", "x/a.csv"]
    for name, part in zip(names, (rows[:36], rows[36:]), strict=True):
        (tmp_path / name).parent.mkdir()
        write_manifest(tmp_path / name, part)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ANGER_CACHE", str(tmp_path / "cache"))
    overrides = ["data=manifest", f'data.path=["{names[0]}",{names[1]}]', "logger=none"]
    with mock.patch.object(store, "read_utterance", wraps=store.read_utterance) as spy:
        run_fast("matrix", "out", *overrides)
    assert spy.call_count == len(rows)
    matrix, jobs = (read_csv(tmp_path / "out" / name) for name in ("matrix.csv", "results.csv"))
    assert [row["train_corpus"] for row in matrix] == names
    for row, job in zip(matrix, jobs, strict=True):
        metrics = read_metrics(tmp_path / "out" / job["folder"])["conditions"]["clean"]
        assert [float(row[n]) for n in names] == [metrics["by_corpus"][n]["eer"] for n in names]
        assert len(metrics["by_fold"]) == 4
    assert (tmp_path / "out/matrix.png").read_bytes().startswith(b"\x89PNG")
    assert "trained on" in capsys.readouterr().out


def test_matrix_needs_several_manifests(tmp_path):
    with pytest.raises(SystemExit, match="two manifests or more"):
        run_fast("matrix", tmp_path)
