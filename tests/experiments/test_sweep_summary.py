"""A sweep's summary files, from synthetic jobs."""

import json
import re
from unittest import mock

import numpy as np
import pytest

from anger.experiments.sweep import Sweep
from anger.reporting import sweep_plots
from tests.helpers import read_csv, run_cli_in_process
from tests.stored_runs import generate_multiclass_rows, generate_rows, write_run


@pytest.fixture
def sweep(tmp_path):
    return Sweep(tmp_path)


@pytest.fixture
def plots():
    """Replaces the slow drawing functions, and records their arguments."""
    names = "plot_heat_maps", "plot_key_effects", "plot_det_curves"
    mocks = {name: mock.Mock(return_value=b"png") for name in names}
    with mock.patch.multiple(sweep_plots, **mocks):
        yield mocks


def add_job(sweep, number, overrides, rows, **metadata):
    metrics = write_run(sweep.jobs_directory / str(number), rows, **metadata)
    record = {"overrides": overrides, "directory": f"jobs/{number}", "metrics": metrics}
    sweep.add_record(number, record | {"ar": [8, 4]})
    return [values.get("eer") for values in metrics["conditions"].values()]


def write_summary(sweep):
    sweep.write_summary()
    page = (sweep.directory / "report.html").read_text("utf-8")
    return read_csv(sweep.directory / "summary.csv"), page


def test_summary_ranks_settings_and_agrees_with_compare(sweep, plots, capsys):
    eers = {}
    for number, (order, seed) in enumerate(np.ndindex(3, 2)):
        rows = generate_rows(number, [1, 3, 2][order], ["clean", "car"])
        eers[order, seed] = add_job(sweep, number, {"folds": 2, "ar.r": order, "seed": seed}, rows)
    rows, page = write_summary(sweep)
    assert [(row["ar.r"], row["condition"], row["seeds"]) for row in rows] == [
        (order, condition, "2") for order in "120" for condition in ("clean", "car")
    ]
    worst, values = rows[-1], [eers[0, seed][1] for seed in (0, 1)]
    assert float(worst["eer"]) == pytest.approx(np.mean(values))
    assert float(worst["eer_sd"]) == pytest.approx(np.std(values, ddof=1))
    selection = ["-a", "ar.r=1", "-b", "ar.r=0", "--format=json"]
    run_cli_in_process("compare", sweep.directory, sweep.directory, *selection)
    result = json.loads(capsys.readouterr().out)
    for name, expected in (("eer", result["conditions"]["car"]), ("overall_eer", result["mean"])):
        actual = [float(worst[f"{name}_difference{suffix}"]) for suffix in ("", "_low", "_high")]
        assert actual == [expected["eer_difference"], *expected["interval"]]
    assert "Best: <code>ar.r=1</code>" in page
    assert "optimistic" in page
    assert '<a href="jobs/5/report.html">ar.r=2 seed=1</a>' in page
    curves = plots["plot_det_curves"].call_args.args[0]
    assert list(curves) == ["1. ar.r=1", "2. ar.r=2", "3. ar.r=0"]


def test_each_component_count_has_a_heat_map(sweep, plots):
    eers = {}
    for number, (components, order) in enumerate([(16, 2), (16, 4), (8, 2), (8, 4)]):
        overrides = {"gmm.components": components, "ar.r": order}
        (eers[components, order],) = add_job(sweep, number, overrides, generate_rows(number))
    write_summary(sweep)
    assert plots["plot_heat_maps"].call_args.args[0] == [
        (f"gmm.components={n}", "ar.r", "ar.s", {("2", "4"): eers[n, 2], ("4", "4"): eers[n, 4]})
        for n in (8, 16)
    ]


def test_failed_and_repeated_jobs_are_in_no_mean(sweep, plots):
    (eer,) = add_job(sweep, 0, {"ar.r": 1, "seed": 0}, generate_rows())
    metrics = {"conditions": {"clean": {"eer": eer}}}
    repeated = {"overrides": {"ar.r": 1, "seed": 0}, "directory": "jobs/0", "metrics": metrics}
    sweep.add_record(1, repeated)
    sweep.add_record(2, {"overrides": {"ar.r": 1, "seed": 1}, "error": "no memory"})
    sweep.add_record(3, {"overrides": {"ar.r": 2, "seed": 0}, "error": ""})
    (row,), page = write_summary(sweep)
    assert (row["seeds"], row["failed_jobs"], row["eer_sd"]) == ("1", "1", "")
    assert float(row["eer"]) == pytest.approx(eer)
    assert "2 of 4" in page
    assert "failed: no memory" in page


def test_sweep_without_a_finished_job_has_an_empty_summary(sweep):
    sweep.add_record(0, {"overrides": {"ar.r": -1}, "error": "out of range"})
    rows, page = write_summary(sweep)
    assert rows == []
    assert "failed: out of range" in page


@pytest.mark.parametrize(
    ("arguments", "digest"), [({"count": 100}, "x"), ({"conditions": ["car"]}, "x"), ({}, "y")]
)
def test_settings_on_other_test_data_are_ranked_apart(arguments, digest, sweep, plots):
    for number, (other, order) in enumerate(np.ndindex(2, 2)):
        rows = generate_rows(number, number, **(arguments if other else {}))
        overrides = {"data": "ab"[other], "ar.r": order}
        add_job(sweep, number, overrides, rows, audio_digest=digest if other else "x")
    rows, _ = write_summary(sweep)
    actual = [row["test_set"] + row["rank"] + row["data"] + row["ar.r"] for row in rows]
    assert actual == ["11b1", "12b0", "21a1", "22a0"]
    assert float(rows[2]["eer_difference"]) == 0


def test_seeds_that_test_other_speakers_stay_paired(sweep, plots):
    for number, (order, seed) in enumerate(np.ndindex(2, 2)):
        rows = generate_rows(seed)[60 * seed : 60 * seed + 60]
        add_job(sweep, number, {"ar.r": order, "fold_seed": seed}, rows)
    _, second = write_summary(sweep)[0]
    assert (second["rank"], second["seeds"]) == ("2", "2")
    assert float(second["eer_difference_low"]) == float(second["eer_difference_high"]) == 0


def test_highest_multiclass_recall_is_best(sweep, plots):
    for number, correct_count in enumerate([60, 90]):
        add_job(sweep, number, {"ar.r": number}, generate_multiclass_rows(correct_count))
    rows, page = write_summary(sweep)
    name = "unweighted_average_recall"
    assert [(float(row[name]), float(row[f"{name}_difference"])) for row in rows] == [
        (0.75, 0),
        (0.5, -0.25),
    ]
    assert read_csv(sweep.directory / "results.csv")[1][name] == "0.75"
    assert "UAR 75.0%" in page
    assert not (sweep.directory / "eer_heatmap.png").exists()


def test_user_text_stays_text(sweep):
    for number, (name, rate) in enumerate([("<script>$\\x$", 1e-5), ("=1+1", 0.123456789)]):
        add_job(sweep, number, {"name": name, "rate": rate}, generate_rows(number, 1 + number))
    rows, page = write_summary(sweep)
    assert rows[0]["name"] == "'=1+1"
    assert "<script>" not in page
    assert len(re.findall("<img ", page)) == 3
