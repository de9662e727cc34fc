"""A signal saves a checkpoint, prints a message, and ends the process with the usual status."""

import os
import signal
from unittest import mock

import pytest
from submitit.core.job_environment import SignalHandler

from anger.cli.job import run_single_job
from anger.models.backends.pooled import PooledBackEnd
from tests.helpers import run_fast
from tests.training.signal_callback import format_signal_override


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A shell's background job starts with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


@pytest.fixture(scope="module")
def expected_model(tmp_path_factory):
    return (run_fast("train", tmp_path_factory.mktemp("whole")) / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "status"), [("SIGTERM", 143), ("SIGINT", 130), ("SIGUSR1", 138), ("SIGUSR2", 140)]
)
def test_signal_saves_and_exits(name, status, expected_model, tmp_path, capsys):
    handler = signal.getsignal(getattr(signal, name))
    with pytest.raises(SystemExit) as exit_info:
        run_fast("train", tmp_path, format_signal_override(name))
    assert exit_info.value.code == status
    assert signal.getsignal(getattr(signal, name)) == handler
    assert f"Received {name}: saved the checkpoint" in capsys.readouterr().err
    run_fast("train", tmp_path)
    assert "Resuming at stage em, iteration 2" in capsys.readouterr().err
    assert (tmp_path / "model.safetensors").read_bytes() == expected_model


def test_signal_interrupts_a_long_step(tmp_path):
    def send_signal_during_fit(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        pytest.fail("the signal was deferred")

    with (
        mock.patch.object(PooledBackEnd, "fit", send_signal_during_fit),
        pytest.raises(SystemExit) as exit_info,
    ):
        run_fast("train", tmp_path, "backend=logistic")
    assert exit_info.value.code == 143
    assert list(tmp_path.rglob("*.ckpt"))


def test_signal_during_extraction_exits_with_the_usual_status(tmp_path, monkeypatch):
    monkeypatch.setenv("ANGER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(
        "anger.data.store.FeatureStore.fill_shard", lambda *_: os.kill(os.getpid(), signal.SIGTERM)
    )
    with pytest.raises(SystemExit) as exit_info:
        run_fast("train", tmp_path, "data.utterances=6")
    assert exit_info.value.code == 143


def test_preemption_under_submitit_requeues_and_resumes(expected_model, tmp_path, capsys):
    environment = mock.Mock(global_rank=0)
    submission = mock.Mock(_timeout_min=60, _timeout_countdown=3)
    submission._checkpoint_function().dump = lambda path: path.touch()
    handler = SignalHandler(environment, mock.Mock(submitted_pickle=tmp_path / "job"), submission)

    def run_job_with_submitit_handlers(*arguments):
        signal.signal(signal.SIGTERM, handler.bypass)
        signal.signal(signal.SIGUSR2, handler.checkpoint_and_try_requeue)
        try:
            run_single_job(*arguments)
        finally:
            signal.signal(signal.SIGUSR2, signal.SIG_DFL)  # the command restores SIGTERM

    with (
        mock.patch("anger.cli.launch.run_single_job", run_job_with_submitit_handlers),
        pytest.raises(SystemExit),
    ):
        run_fast("train", tmp_path, format_signal_override("SIGTERM", "SIGUSR2"))
    environment._requeue.assert_called_once()
    run_fast("train", tmp_path)
    assert "Resuming" in capsys.readouterr().err
    assert (tmp_path / "model.safetensors").read_bytes() == expected_model
