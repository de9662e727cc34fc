import json
import subprocess
import sys

import numpy as np
import pytest

from anger.experiments.sweep import Sweep
from tests.helpers import read_csv, read_metrics, run_cli_in_process, run_fast
from tests.stored_runs import generate_multiclass_rows, generate_rows, write_run


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def compare_runs(capsys):
    def run_command(*arguments):
        capsys.readouterr()
        run_cli_in_process("compare", *arguments, "--format", "json")
        return json.loads(capsys.readouterr().out)

    return run_command


def test_difference_is_b_minus_a_in_each_condition(tmp_path, compare_runs, capsys):
    names = ["clean", "-10 dB"]
    a = write_run(tmp_path / "a", generate_rows(0, 0.5, [*names, "extra"]))["conditions"]
    b = write_run(tmp_path / "b", generate_rows(1, 3, names))["conditions"]
    result = compare_runs("a", "b")
    expected = {name: b[name]["eer"] - a[name]["eer"] for name in names}
    assert {n: x["eer_difference"] for n, x in result["conditions"].items()} == pytest.approx(
        expected
    )
    difference, (low, high) = result["mean"]["eer_difference"], result["mean"]["interval"]
    assert low < difference == pytest.approx(np.mean([*expected.values()]))
    assert difference < high < 0

    run_cli_in_process("compare", "a", "b")
    output = capsys.readouterr()
    assert output.out.endswith(f"{100 * difference:.1f} ({100 * low:.1f} to {100 * high:.1f})\n")
    assert "extra" in output.err


def test_row_order_has_no_effect(tmp_path, compare_runs):
    rows = [row | {"path": f"{i % 20}.wav"} for i, row in enumerate(generate_rows())]
    write_run(tmp_path / "a", rows)
    write_run(tmp_path / "b", rows[::-1])
    assert compare_runs("a", "b")["conditions"]["clean"]["interval"] == [0, 0]


def test_anonymous_utterances_are_resampled_by_group(tmp_path, compare_runs):
    for name, seed in (("a", 0), ("b", 1)):
        rows = [row | {"path": row["speaker"] + row["path"]} for row in generate_rows(seed)]
        write_run(tmp_path / name, rows)
        anonymous = [row | {"speaker": "", "speaker_group": name + row["speaker"]} for row in rows]
        write_run(tmp_path / f"anonymous-{name}", anonymous)
    assert compare_runs("anonymous-a", "anonymous-b") == compare_runs("a", "b")


def test_multiclass_runs_give_the_recall_difference(tmp_path, compare_runs):
    write_run(tmp_path / "a", generate_multiclass_rows(60))
    write_run(tmp_path / "b", generate_multiclass_rows(90))
    result = compare_runs("a", "b")["conditions"]["clean"]
    assert result["unweighted_average_recall_difference"] == pytest.approx(0.25)


@pytest.mark.parametrize(
    ("rows", "digest", "expected"),
    [
        (generate_rows(count=119), "y", "different utterances.*only A has 119.wav"),
        (generate_rows(), "y", "different utterances.*audio"),
        ([r | {"start": 1} for r in generate_rows()], "x", "different utterances"),
        ([r | {"label": 1 - r["label"]} for r in generate_rows()], "x", "different labels: 0.wav"),
        ([r | {"speaker": "t"} for r in generate_rows()], "x", "different speakers"),
        (generate_multiclass_rows(60), "x", "different labels"),
        (generate_rows(conditions=["car"]), "x", "no test condition.*clean, car"),
        ([r | {"score": np.inf} for r in generate_rows()], "x", "scores.csv is not as"),
    ],
)
def test_incomparable_runs_are_refused(rows, digest, expected, tmp_path, compare_runs):
    write_run(tmp_path / "a", generate_rows(), audio_digest="x")
    write_run(tmp_path / "b", rows, audio_digest=digest)
    with pytest.raises(SystemExit, match=expected):
        compare_runs("a", "b")


def test_common_compares_the_shared_utterances(tmp_path, compare_runs):
    write_run(tmp_path / "a", generate_rows(0), audio_digest="x")
    write_run(tmp_path / "subset", generate_rows(0)[7:])
    write_run(tmp_path / "b", generate_rows(1)[7:], audio_digest="y")
    assert compare_runs("a", "b", "--common") == compare_runs("subset", "b")


def test_sweep_stands_for_the_mean_of_the_selected_jobs(tmp_path, compare_runs):
    sweep, eers = Sweep(tmp_path / "sweep"), []
    for number in range(4):
        overrides = {"ar.learnable": number > 1, "rate": 0.001, "seed": number % 2}
        metrics = write_run(sweep.jobs_directory / str(number), generate_rows(number, number))
        record = {"overrides": overrides, "directory": f"jobs/{number}", "metrics": metrics}
        sweep.add_record(number, record)
        eers.append(metrics["conditions"]["clean"]["eer"])
    selection = ["-a", "ar.learnable=false", "-b", "ar.learnable=true", "-b", "rate=1e-3"]
    result = compare_runs("sweep", "sweep", *selection)["mean"]
    assert result["eer_difference"] == pytest.approx(np.mean(eers[2:]) - np.mean(eers[:2]))
    assert compare_runs("sweep/jobs/0", "sweep")["mean"]["eer_b"] == pytest.approx(np.mean(eers))
    for arguments, expected in [
        ("sweep sweep -a seed=7", "no job with seed=7; it has 0, 1"),
        ("sweep sweep -a sead=0", "no key sead; choose from ar.learnable, rate, seed"),
        ("sweep/jobs/0 sweep -a seed=0", "results.csv of a sweep"),
        ("sweep sweep --branch-a low", "branch 'low'"),
        ("sweep missing", "missing: no such directory"),
        ("sweep .", "scores.csv or results.csv"),
    ]:
        with pytest.raises(SystemExit, match=expected):
            compare_runs(*arguments.split())


def test_branches_of_a_real_run_match_its_metrics(tmp_path, compare_runs):
    overrides = ["experiment=neiberg2008_gmm", "folds=holdout", "data.utterances=6", "logger=none"]
    metrics = read_metrics(run_fast("evaluate", tmp_path, *overrides))
    result = compare_runs(".", ".", "--branch-a", "low_bank")["mean"]
    assert result["eer_a"] == pytest.approx(metrics["branches"]["low_bank"]["clean"]["eer"])
    assert result["eer_b"] == pytest.approx(metrics["mean_eer"])


def test_real_runs_on_other_audio_with_equal_names_are_refused(tmp_path, compare_runs):
    overrides = ["task=multiclass", "folds=holdout", "data.utterances=6", "logger=none"]
    run_fast("evaluate", tmp_path, "-m", *overrides, "data.seed=0,1")
    first, second = read_csv(tmp_path / "summary.csv")
    assert (first["test_set"], second["test_set"]) == ("1", "2")
    expected = read_metrics(tmp_path / first["directories"])["mean_unweighted_average_recall"]
    assert float(first["unweighted_average_recall"]) == pytest.approx(expected)
    with pytest.raises(SystemExit, match="the audio is not"):
        compare_runs(first["directories"], second["directories"])


def test_command_does_not_import_torch():
    code = "import sys, anger.cli.compare; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
