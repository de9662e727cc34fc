"""Output to the standard streams that never blocks the event loop."""

import logging
import queue
import threading
from contextlib import suppress
from typing import TextIO

from anger.text import escape_control_characters

_MAX_QUEUED_LINES = 10_000
_CLOSE_TIMEOUT_SECONDS = 2


class LineWriter(logging.Handler):
    """Writes lines and log records from a thread, and drops them if `file` is not being read."""

    def __init__(self, file: TextIO) -> None:
        super().__init__()
        self._file = file
        self._lines: queue.Queue[str] = queue.Queue(_MAX_QUEUED_LINES)
        self._thread = threading.Thread(target=self._write_queued_lines, daemon=True)
        self._thread.start()

    def write_line(self, line: str) -> None:
        """Queue `line`, which has no line terminator."""
        with suppress(queue.Full, queue.ShutDown):
            self._lines.put_nowait(line)

    def emit(self, record: logging.LogRecord) -> None:
        self.write_line(escape_control_characters(self.format(record), keep="\n"))

    def close(self) -> None:
        """Write the queued lines."""
        self._lines.shutdown()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)
        super().close()

    def _write_queued_lines(self) -> None:
        with suppress(queue.ShutDown, OSError):
            while True:
                print(self._lines.get() + "\n", end="", file=self._file, flush=True)
