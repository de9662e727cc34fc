"""Signal handling of the commands. During training, `ResumeCheckpoint` saves first."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from anger.cli.terminal import print_status


@contextmanager
def exit_on_signal() -> Iterator[None]:
    """Exit immediately with status 130 on SIGINT and 143 on SIGTERM, without running cleanup.

    Raising an exception is unreliable: PyAV's read callback swallows it and ends the audio early,
    and the interpreter would wait for worker threads. Write files inside `defer_signals`.
    """
    from tqdm import tqdm

    tqdm.set_lock(threading.RLock())  # the default is a semaphore, which `os._exit` would leak
    with _handle_signals(lambda number: os._exit(128 + number)):
        yield


@contextmanager
def raise_on_signal() -> Iterator[None]:
    """Print a message and raise `SystemExit` with 128 plus the signal number."""

    def report_and_exit(number: int) -> None:
        print_status(f"Stopped by {signal.Signals(number).name}; run the command again to resume")
        sys.exit(128 + number)

    with _handle_signals(report_and_exit):
        yield


@contextmanager
def defer_signals() -> Iterator[None]:
    """Delay SIGINT and SIGTERM until the block ends."""
    received: list[int] = []
    with _handle_signals(received.append):
        yield
    for number in received:
        signal.raise_signal(number)


@contextmanager
def _handle_signals(handler: Callable[[int], None]) -> Iterator[None]:
    previous_handlers = {
        number: signal.signal(number, lambda number, _: handler(number))
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) != signal.SIG_IGN  # a shell's background job ignores SIGINT
    }
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)
