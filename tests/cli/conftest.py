"""Fixtures for the tests of `anger detect` and `anger calibrate`."""

import numpy as np
import pytest
import soundfile

from anger.models import serialization
from examples.demo_calls import CALLS, create_demo_call
from tests.helpers import run_cli_in_process

UNSAFE_NAME = "=<img src=x onerror=alert(1)>\x1b[2J.wav"


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calls")
    soundfile.write(directory / "a-calm.wav", create_demo_call(["neutral"] * 4)[0].T, 8000)
    soundfile.write(directory / UNSAFE_NAME, create_demo_call(CALLS["billing.wav"])[0].T, 8000)
    soundfile.write(directory / "silent.wav", np.zeros(8000), 8000)
    for name in ("broken.wav", "notes.txt", "._hidden.wav"):
        (directory / name).write_text("not audio")
    return directory


@pytest.fixture
def run_command(call_model, capsys):
    """Run a command with `call_model`; `status` is the expected exit code or message part."""

    def run_and_check(name, *arguments, status=None):
        capsys.readouterr()
        try:
            run_cli_in_process(name, "--model", call_model, *arguments)
        except SystemExit as exit_error:
            assert status == exit_error.code or (
                isinstance(status, str) and status in exit_error.code
            )
        else:
            assert status is None
        return capsys.readouterr()

    return run_and_check


@pytest.fixture
def sadness_target(monkeypatch):
    """Make every loaded model a detector of sadness, without changing its scores."""
    load_model = serialization.load_model

    def load_with_target(*arguments):
        model = load_model(*arguments)
        model.target_name, model.target_labels = "sadness", ["sadness"]
        return model

    monkeypatch.setattr(serialization, "load_model", load_with_target)
