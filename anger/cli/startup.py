"""Start-up and exit with large libraries: less time and memory."""

import atexit
import gc
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def limit_kernel_caches(shared_capacity: int) -> None:
    """Limit the caches of oneDNN's compiled kernels, before their first use.

    oneDNN keeps 1,024 kernels by default, and torch as many again per thread. Each input length
    needs its own, of about 0.6 MB.
    """
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", str(shared_capacity))
    os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector during imports, and exclude the new modules from later collections.

    Importing torch and Lightning creates about a million objects that never become garbage.
    """
    module_count = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > module_count:
            gc.freeze()
            atexit.register(gc.unfreeze)  # or Triton reports its frozen objects as leaks
        gc.enable()


@contextmanager
def skip_interpreter_teardown() -> Iterator[None]:
    """If the block succeeds, end the process after the exit handlers, without unloading modules.

    Unloading torch and Lightning takes over a second.
    """
    has_succeeded = False

    def exit_immediately() -> None:
        if has_succeeded:
            for stream in (sys.stdout, sys.stderr, *gc.get_objects()):
                if issubclass(type(stream), io.TextIOWrapper | io.BufferedWriter):
                    with suppress(ValueError):  # already closed
                        stream.flush()
            os._exit(0)

    atexit.register(exit_immediately)  # registered first, so it runs last
    yield
    has_succeeded = True
