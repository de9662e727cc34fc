import shlex
import shutil
from unittest import mock

import pytest
import yaml
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.backend_context import Context

from anger.models.ar import ARFilter
from tests.helpers import (
    FAST_OVERRIDES,
    create_demo_rows,
    read_csv,
    read_metrics,
    run_cli_in_process,
    run_fast,
    start_script,
    wait_for_success,
    write_manifest,
)

GRID = ["-m", "folds=2", "ar.r=0,2", "ar.s=1,3"]


@pytest.fixture(autouse=True)
def skip_slow_plots(monkeypatch):
    """`test_sweep_summary.py` draws these."""
    for name in ("plot_key_effects", "plot_det_curves"):
        monkeypatch.setattr(f"anger.reporting.sweep_plots.{name}", lambda *_: b"")


def test_sweep_reuses_only_results_of_the_same_data_and_code(tmp_path, capsys):
    rows = create_demo_rows()
    data = write_manifest(tmp_path / "m.csv", rows)

    def count_reused_jobs(*overrides):
        run_fast("evaluate", tmp_path, *GRID, *data, *overrides)
        output = capsys.readouterr().err
        assert output.count("angry: anger (4") == 1
        return output.count("finished earlier")

    assert count_reused_jobs() == 0
    table = read_csv(tmp_path / "results.csv")
    assert [row["ar.r"] + row["ar.s"] for row in table] == ["01", "03", "21", "23"]
    assert float(table[3]["eer"]) == read_metrics(tmp_path / table[3]["folder"])["mean_eer"]
    assert (tmp_path / "eer_heatmap.png").exists()
    summary = read_csv(tmp_path / "summary.csv")
    expected = sorted(float(row["eer"]) for row in table)
    assert [float(row["eer"]) for row in summary] == pytest.approx(expected)
    shutil.rmtree(tmp_path / table[2]["folder"])
    assert count_reused_jobs() == 3
    assert read_csv(tmp_path / "results.csv") == table
    assert read_csv(tmp_path / "summary.csv") == summary
    assert count_reused_jobs("batch_frames=1000") == 4
    with mock.patch("anger.experiments.experiment.compute_code_digest", return_value="edited"):
        assert count_reused_jobs() == 0
    rows[0]["emotion"] = "boredom"
    write_manifest(tmp_path / "m.csv", rows)
    assert count_reused_jobs() == 0
    assert len(read_csv(tmp_path / "results.csv")) == 4

    run_fast("evaluate", tmp_path, "-m", "folds=2", "ar.r=2", "ar.s=3", *data)
    assert not (tmp_path / "eer_heatmap.png").exists()


def test_failed_job_does_not_stop_the_others(tmp_path):
    with pytest.raises(SystemExit, match="1 of 3 jobs failed.*ar.r"):
        run_fast("evaluate", tmp_path, "-m", "folds=2", "ar.r=1,-1,2")
    assert [row["ar.r"] for row in read_csv(tmp_path / "results.csv")] == ["1", "2"]


def test_sweep_never_replaces_a_foreign_results_file(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(SystemExit, match="results.csv was not written by anger"):
        run_fast("evaluate", tmp_path, *GRID, "overwrite=true")
    assert (tmp_path / "results.csv").read_text() == "mine"


def test_sweep_refuses_a_key_without_effect_before_any_job(tmp_path):
    with pytest.raises(SystemExit, match="^error: ar.r has no effect: [^\n]*$"):
        run_fast("evaluate", tmp_path, "-m", "experiment=neiberg2008_lda", "ar.r=4,8")
    assert not list(tmp_path.iterdir())


def test_sweep_accepts_a_fixed_key_that_affects_some_jobs(tmp_path):
    run_fast("evaluate", tmp_path, "-m", "backend=logistic,gmm", "gmm.components=2", "folds=2")
    assert [row["backend"] for row in read_csv(tmp_path / "results.csv")] == ["logistic", "gmm"]


def test_sweep_marks_models_that_were_trained_on_the_test_data(tmp_path):
    seen = run_fast("train", tmp_path / "seen") / "model.safetensors"
    run_fast("evaluate", tmp_path, "-m", f"model={seen},compact")
    overlaps = [row["training_overlap"] for row in read_csv(tmp_path / "results.csv")]
    assert overlaps == ["recordings", ""]
    summary = {row["model"]: row["training_overlap"] for row in read_csv(tmp_path / "summary.csv")}
    assert summary == {str(seen): "recordings", "compact": ""}
    assert "trained on these recordings" in (tmp_path / "report.html").read_text("utf-8")


def test_tensorboard_shows_every_swept_key_and_metric(tmp_path):
    key = "detector.branches.high_bank.frontend.filters"
    overrides = ["experiment=neiberg2008_gmm", "channel=clean,telephone", f"{key}=20,24"]
    run_fast("evaluate", tmp_path, "-m", *overrides, "folds=holdout", "data.utterances=6")
    multiplexer = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(tmp_path))
    provider = data_provider.MultiplexerDataProvider(multiplexer.Reload(), str(tmp_path))
    context, request = Context(TBContext(data_provider=provider)), RequestContext()
    experiment = context.experiment_from_metadata(
        request,
        "",
        True,
        context.hparams_metadata(request, ""),
        context.hparams_from_data_provider(request, "", None),
    )
    assert {key, "groups.channel"} <= {info.name for info in experiment.hparam_infos}
    assert {"eer/clean", "eer/telephone"} <= {info.name.tag for info in experiment.metric_infos}


def test_jobs_with_equal_filters_share_filtered_frames(tmp_path):
    def count_filter_calls(components):
        with mock.patch.object(
            ARFilter, "filter_packed", autospec=True, side_effect=ARFilter.filter_packed
        ) as spy:
            overrides = ["-m", "folds=2", "gmm.iterations=2", f"gmm.components={components}"]
            run_cli_in_process(
                "evaluate", *overrides, f"output_dir={tmp_path / str(len(components))}"
            )
        return spy.call_count

    gmm_count = 2 * 3 * 2  # folds, models per fold, classes
    assert count_filter_calls("2,4") == 2 * count_filter_calls("2") - gmm_count


@pytest.mark.parametrize("launcher", ["joblib", "submitit_local"])
def test_launcher_runs_all_jobs(launcher, tmp_path):
    overrides = ["-m", "folds=2", "frontend=mfcc,lp_mfcc", f"hydra/launcher={launcher}"]
    wait_for_success(
        start_script("evaluate", *FAST_OVERRIDES, *overrides, f"output_dir={tmp_path}")
    )
    assert [row["frontend"] for row in read_csv(tmp_path / "results.csv")] == ["mfcc", "lp_mfcc"]
    assert {row["frontend"] for row in read_csv(tmp_path / "summary.csv")} == {"mfcc", "lp_mfcc"}


def test_training_sweep_links_its_models(tmp_path):
    run_fast("train", tmp_path, "-m", "seed=0,1", "logger=none")
    (row,), page = read_csv(tmp_path / "summary.csv"), (tmp_path / "report.html").read_text("utf-8")
    assert row["seeds"] == "2"
    for seed, directory in enumerate(row["directories"].split()):
        assert (tmp_path / directory / "model.safetensors").exists()
        assert f'href="{directory}/model.safetensors">seed={seed}<' in page


@pytest.mark.filterwarnings("ignore:The ``declarative_base")  # in Optuna 2
def test_optuna_minimises_the_eer_despite_failed_trials(tmp_path):
    (tmp_path / "mine/hydra/sweeper").mkdir(parents=True)
    (tmp_path / "mine/hydra/sweeper/search.yaml").write_text(
        "defaults: [optuna]\nn_trials: 4\nsampler: {seed: 0, n_startup_trials: 2}\n"
        "params:\n  ar.r: choice(-1, 2)\n"
    )
    overrides = ["--config-dir", tmp_path / "mine", "hydra/sweeper=search", "folds=holdout"]
    overrides += ["gmm.variance_floor=tag(log,interval(1e-3,0.5))", "logger=none"]
    with pytest.raises(SystemExit, match="[123] of 4 jobs failed.*ar.r"):
        run_fast("evaluate", tmp_path, "-m", *overrides)
    best = read_csv(tmp_path / "summary.csv")[0]
    study = yaml.safe_load((tmp_path / "jobs/.hydra/optimization_results.yaml").read_text())
    assert study["best_value"] == pytest.approx(float(best["eer"]))
    assert study["best_params"] == {
        "ar.r": 2,
        "gmm.variance_floor": float(best["gmm.variance_floor"]),
    }


@pytest.mark.parametrize(
    ("command", "direction", "expected"),
    [("train", "minimize", "no objective"), ("evaluate", "maximize", "must be minimize")],
)
def test_optuna_without_an_error_to_minimise_is_refused(command, direction, expected, tmp_path):
    overrides = ["hydra/sweeper=optuna", f"hydra.sweeper.direction={direction}", "ar.r=1,2"]
    with pytest.raises(SystemExit, match=expected):
        run_fast(command, tmp_path, "-m", *overrides)


def test_slurm_preset_composes(capsys):
    run_cli_in_process("evaluate", "hydra/launcher=slurm", "--cfg", "hydra", "-p", "hydra.launcher")
    output = capsys.readouterr().out
    assert "SlurmLauncher" in output
    assert "max_num_timeout: 10" in output


def test_sweep_with_ddp_is_refused_with_a_working_command(tmp_path):
    with pytest.raises(SystemExit) as exit_info:
        run_fast("evaluate", tmp_path, *GRID, "trainer=ddp", "trainer.devices=2")
    assert not (tmp_path / "jobs").exists()
    command = shlex.split(exit_info.value.code.split("side by side: ")[1])
    expected = [*FAST_OVERRIDES, *GRID, f"output_dir={tmp_path}", "hydra/launcher=joblib"]
    assert command == ["anger", "evaluate", *expected]
