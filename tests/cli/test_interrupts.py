import os
import signal
import sys
from pathlib import Path

import pytest

pytestmark = [
    pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)]),
    pytest.mark.parametrize("command", ["detect", "calibrate"]),
]


@pytest.fixture
def run_with_signal(run_command, calls, tmp_path, monkeypatch, command, number, status):
    """Run `command`, send signal `number` before the given function, and list the files left."""

    def run_and_list_files(target, function):
        def call_after_signal(*arguments):
            signal.raise_signal(number)
            return function(*arguments)

        monkeypatch.setattr(target, call_after_signal)
        monkeypatch.setattr(os, "_exit", sys.exit)
        options = ["--report"] if command == "detect" else ["--alarm-rate", 0.5, "--output"]
        run_command(command, calls / "a-calm.wav", *options, tmp_path / "out.html", status=status)
        return [path.name for path in tmp_path.iterdir()]

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield run_and_list_files
    signal.signal(signal.SIGINT, previous_handler)


def test_signal_during_decoding_exits_without_output(run_with_signal):
    assert run_with_signal("anger.inference.batch.read_blocks", pytest.fail) == []


def test_signal_during_write_exits_after_file_is_complete(run_with_signal):
    assert run_with_signal("pathlib.Path.replace", Path.replace) == ["out.html"]
