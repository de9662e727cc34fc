"""Checkpoints: an interrupted run gives the results of an uninterrupted one."""

import multiprocessing
import os
import shutil
import time
from unittest import mock

import numpy as np
import pytest
import torch

from anger.data import store
from anger.training.module import StagedTrainingModule
from tests.helpers import read_scores, run_fast


def fail_in_epoch(epoch):
    """Raise in the middle of an epoch of this process, with part of its statistics accumulated."""
    training_step = StagedTrainingModule.training_step

    def run_step_and_fail(module, batches, batch_idx):
        training_step(module, batches, batch_idx)
        if module.current_epoch == epoch:
            raise OSError("killed")

    return mock.patch.object(StagedTrainingModule, "training_step", run_step_and_fail)


@pytest.fixture(scope="module")
def expected_scores(tmp_path_factory):
    return read_scores(run_fast("evaluate", tmp_path_factory.mktemp("whole"), "folds=2"))


@pytest.fixture(scope="module")
def paused_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paused")
    with pytest.raises(SystemExit, match="paused the run at stage em, iteration 2, 2 folds"):
        run_fast("evaluate", directory, "folds=2", "trainer.max_epochs=3")
    return directory


@pytest.fixture
def checkpoint(paused_run, tmp_path):
    shutil.copytree(paused_run, tmp_path, dirs_exist_ok=True)
    (path,) = tmp_path.rglob("*.ckpt")
    return path


@pytest.mark.parametrize(
    ("settings", "epoch_count"),
    [
        ("ar.learnable=true gradient.steps=3", 10),
        ("experiment=neiberg2008_gmm", 6),
        ("experiment=neiberg2008_lda", 6),
    ],
)
def test_run_interrupted_in_every_epoch_gives_the_same_model(settings, epoch_count, tmp_path):
    overrides = [*settings.split(), "checkpoint_seconds=0", "data.utterances=12"]
    run_fast("train", tmp_path / "whole", *overrides)
    for _ in range(epoch_count - 1):
        with fail_in_epoch(1), pytest.raises(SystemExit, match="killed"):
            run_fast("train", tmp_path / "resumed", *overrides)
    with fail_in_epoch(1):  # only the last epoch remains
        run_fast("train", tmp_path / "resumed", *overrides)
    whole, resumed = (tmp_path / name / "model.safetensors" for name in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()
    assert not list(tmp_path.rglob("*.ckpt"))


def test_checkpoint_names_its_folds_stage_and_iteration(checkpoint):
    state = torch.load(checkpoint, weights_only=True)["anger"]
    assert (state["folds"], state["stage"], state["iteration"]) == (["1", "2"], "em", 1)


def test_paused_run_resumes_after_a_code_change(checkpoint, expected_scores, tmp_path, capsys):
    with (
        mock.patch("anger.experiments.experiment.compute_code_digest", return_value="upgraded"),
        mock.patch.object(store, "compute_code_digest", return_value="upgraded"),
    ):
        run_fast("evaluate", tmp_path, "folds=2")
    assert "Resuming at stage em, iteration 2" in capsys.readouterr().err
    assert np.array_equal(read_scores(tmp_path), expected_scores)


def test_paused_run_resumes_with_less_memory(checkpoint, expected_scores, tmp_path, capsys):
    run_fast("evaluate", tmp_path, "folds=2", "batch_frames=2000", "memory_gb=0")
    assert "Resuming" in capsys.readouterr().err
    np.testing.assert_allclose(read_scores(tmp_path), expected_scores, atol=5e-3)


def test_paused_run_restarts_if_its_features_changed(checkpoint, tmp_path, capsys):
    extract_features = store.extract_features

    def extract_scaled_features(*arguments):
        return [1.01 * frames for frames in extract_features(*arguments)]

    with (
        mock.patch.object(store, "extract_features", extract_scaled_features),
        mock.patch.object(store, "compute_code_digest", return_value="edited"),
    ):
        run_fast("evaluate", tmp_path, "folds=2")
        run_fast("evaluate", tmp_path / "fresh", "folds=2")
    assert "features have changed" in capsys.readouterr().err
    assert np.array_equal(read_scores(tmp_path), read_scores(tmp_path / "fresh"))


@pytest.mark.parametrize("size", [0, 1000])
def test_damaged_checkpoint_gives_one_line_that_names_it(checkpoint, size, tmp_path):
    checkpoint.write_bytes(checkpoint.read_bytes()[:size])
    with pytest.raises(SystemExit, match=f"^error: {checkpoint}: the checkpoint is damaged"):
        run_fast("evaluate", tmp_path, "folds=2")


def test_newer_checkpoint_is_refused(checkpoint, tmp_path):
    torch.save({"anger": {"format": 99}}, checkpoint)
    with pytest.raises(SystemExit, match="upgrade anger"):
        run_fast("evaluate", tmp_path, "folds=2")


def test_foreign_hpc_checkpoint_is_ignored(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    checkpoint.rename("hpc_ckpt_1.ckpt")
    for name, value in {"NTASKS": "1", "JOB_NAME": "sweep", "JOB_ID": "1"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    run_fast("evaluate", tmp_path, "folds=2", "seed=1")
    assert "Resuming" not in capsys.readouterr().err


def run_in_child(command, directory, overrides, started):
    os.environ["ANGER_CACHE"] = str(directory / "cache")  # so that extraction can be killed too
    started.set()
    run_fast(command, directory, *overrides)


@pytest.mark.parametrize(
    ("command", "result_name"), [("train", "model.safetensors"), ("evaluate", "scores.csv")]
)
def test_run_killed_at_ten_random_times_gives_the_same_result(
    command, result_name, tmp_path, monkeypatch
):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["anger.experiments.experiment", "anger.cli.launch", "sklearn.model_selection"]
    )
    overrides = ["gmm.iterations=9", "checkpoint_seconds=0", "data.utterances=12"]
    overrides += ["folds=3", "memory_gb=0.003"] * (command == "evaluate")

    def run_with_timeout(directory, timeout):
        started = context.Event()
        process = context.Process(
            target=run_in_child, args=(command, directory, overrides, started)
        )
        process.start()
        assert started.wait(120)
        start_time = time.monotonic()
        process.join(timeout)
        process.kill()
        process.join()
        duration = time.monotonic() - start_time
        if process.exitcode:
            monkeypatch.setenv("ANGER_CACHE", str(directory / "cache"))
            run_fast(command, directory, *overrides)
        return duration, process.exitcode, (directory / result_name).read_bytes()

    duration, status, expected = run_with_timeout(tmp_path / "whole", 300)
    assert status == 0
    timeouts = np.random.default_rng(0).uniform(0, duration, 10)
    runs = [run_with_timeout(tmp_path / str(index), t) for index, t in enumerate(timeouts)]
    assert any(status for _, status, _ in runs)
    assert {result for *_, result in runs} == {expected}
