"""A run replaces only its own files, and only one run writes to a directory."""

import errno
import hashlib
import json
import shutil
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from anger import AngerError
from anger.experiments import output_files
from anger.experiments.output_files import OutputFiles
from anger.experiments.run_directory import acquire_lock
from tests.helpers import create_demo_rows, read_scores, run_fast, write_manifest

run_evaluation = partial(run_fast, "evaluate")


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    return run_evaluation(tmp_path_factory.mktemp("finished"), "folds=2")


@pytest.fixture
def directory(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_results_of_other_settings_are_replaced_only_with_overwrite(directory):
    scores = read_scores(directory)
    with pytest.raises(SystemExit, match="overwrite=true"):
        run_evaluation(directory, "folds=3")
    assert np.array_equal(read_scores(directory), scores)
    run_evaluation(directory, "folds=3", "overwrite=true")
    assert not np.array_equal(read_scores(directory), scores)


@pytest.mark.parametrize("overwrite", ["false", "true"])
@pytest.mark.parametrize(
    ("command", "name"),
    [("evaluate", "report.html"), ("evaluate", "metrics.json"), ("train", "model.safetensors")],
)
def test_foreign_file_is_never_replaced(command, name, overwrite, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(SystemExit, match=f"{name} was not written by anger"):
        run_fast(command, tmp_path, f"overwrite={overwrite}")
    assert (tmp_path / name).read_text() == "mine"


def test_edited_output_is_never_replaced(directory):
    (directory / "report.html").write_text("my notes")
    with pytest.raises(SystemExit, match="report.html .* edited"):
        run_evaluation(directory, "folds=2", "overwrite=true")


@pytest.mark.parametrize("is_own_output", [False, True])
def test_input_manifest_is_never_replaced(is_own_output, tmp_path):
    manifest = tmp_path / "scores.csv"
    data = write_manifest(tmp_path / "m.csv" if is_own_output else manifest, create_demo_rows())
    if is_own_output:  # scores.csv is itself a valid manifest
        run_evaluation(tmp_path, *data, "folds=2")
    content = manifest.read_bytes()
    with pytest.raises(SystemExit, match="scores.csv is an input"):
        run_evaluation(tmp_path, "data=manifest", f"data.path={manifest}", "overwrite=true")
    assert manifest.read_bytes() == content


def test_overwrite_deletes_stale_outputs_and_events(tmp_path):
    run_evaluation(tmp_path, "experiment=neiberg2008_gmm", "folds=2")
    assert (tmp_path / "branch_scores.csv").exists()
    old_events = list(tmp_path.rglob("events.*"))
    foreign_events = tmp_path / "evaluate" / "events.out.tfevents.1.mine"
    foreign_events.touch()
    run_evaluation(tmp_path, "folds=2", "overwrite=true")
    assert not (tmp_path / "branch_scores.csv").exists()
    assert old_events and not any(path.exists() for path in old_events)
    assert foreign_events.exists()


def test_second_concurrent_run_is_refused(tmp_path):
    with (
        acquire_lock(tmp_path / "train", wait=False),
        pytest.raises(SystemExit, match="another run"),
    ):
        run_fast("train", tmp_path, "seed=1")
    assert not (tmp_path / "model.safetensors").exists()


def test_format_1_results_are_recognised_as_own(directory):
    (directory / "evaluate" / "anger-run.json").unlink()
    digest = hashlib.sha256((directory / "metrics.json").read_bytes()).hexdigest()
    (directory / "evaluate" / f"{'0' * 32}.json").write_text(json.dumps({"results": [digest]}))
    with pytest.raises(SystemExit, match="overwrite=true"):
        run_evaluation(directory, "folds=3")
    run_evaluation(directory, "folds=3", "overwrite=true")


def test_full_disk_names_the_file_and_keeps_the_earlier_model(tmp_path):
    model_path, write_bytes = run_fast("train", tmp_path) / "model.safetensors", Path.write_bytes
    content = model_path.read_bytes()

    def write_until_full(path, data):
        if path.parent != tmp_path:
            return write_bytes(path, data)
        write_bytes(path, data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    with (
        mock.patch.object(Path, "write_bytes", write_until_full),
        pytest.raises(SystemExit, match="model.safetensors: No space"),
    ):
        run_fast("train", tmp_path, "seed=1", "overwrite=true")
    assert model_path.read_bytes() == content
    assert not list(tmp_path.rglob("*partial*"))
    run_fast("train", tmp_path, "seed=1", "overwrite=true")
    assert model_path.read_bytes() != content


@pytest.mark.parametrize("seed", range(20))
def test_output_files_stay_owned_wherever_a_write_is_interrupted(seed, tmp_path):
    rng, outputs = np.random.default_rng(seed), OutputFiles(tmp_path, "abc", tmp_path / "record")
    for _ in range(4):
        contents = {
            name: rng.bytes(4) for name in rng.permutation(list("abc"))[: rng.integers(1, 4)]
        }
        remaining_writes = iter(range(rng.integers(4)))

        def write_or_fail(path, data, remaining_writes=remaining_writes):
            next(remaining_writes)
            path.write_bytes(data)

        try:
            with mock.patch.object(output_files, "write_bytes", write_or_fail):
                outputs.write_files(contents, {})
        except StopIteration:
            assert not outputs.is_complete()
        else:
            assert outputs.is_complete()
            assert {
                name: (tmp_path / name).read_bytes() for name in outputs.list_existing()
            } == contents
        outputs.check_writable()
    (tmp_path / "a").write_bytes(b"foreign")
    with pytest.raises(AngerError, match="not written by anger"):
        outputs.write_files({"b": b""}, {})
