import subprocess
import sys

import pytest

SCRIPT = """
import atexit, sys
from anger.cli.startup import pause_garbage_collection, skip_interpreter_teardown
with skip_interpreter_teardown():
    with pause_garbage_collection():
        import json
    atexit.register(print, "exit handler")
    unclosed_file = open(sys.argv[1], "w")
    unclosed_file.write("content")
    if int(sys.argv[2]):
        sys.exit(int(sys.argv[2]))
"""


@pytest.mark.parametrize("status", [0, 3])
def test_exit_keeps_status_handlers_and_buffered_output(status, tmp_path):
    command = [sys.executable, "-c", SCRIPT, tmp_path / "file", str(status)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (status, "exit handler\n")
    assert (tmp_path / "file").read_text() == "content"
