"""Helpers for tests of threads and forked processes."""

import multiprocessing
import pickle
import warnings
from contextlib import contextmanager

import torch

FORK_TIMEOUT_SECONDS = 60


@contextmanager
def use_thread_count(thread_count):
    previous_count = torch.get_num_threads()
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


def run_in_fork(function):
    """Return the result of `function` in a forked child, or fail after the timeout."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send_bytes(pickle.dumps(function())))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded, use of fork", DeprecationWarning)
        child.start()
    sender.close()
    try:
        assert receiver.poll(FORK_TIMEOUT_SECONDS), "the forked child timed out"
        return pickle.loads(receiver.recv_bytes())
    finally:
        receiver.close()
        child.kill()
        child.join()
