"""Threads that process the event loop's work in batches, earliest due time first."""

import asyncio
import heapq
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence

_MAX_BATCH_SIZE = 16


class BatchQueue[Item, Output]:
    """A priority queue with worker threads. Create it in the event loop.

    Args:
        function: Maps items to an output or an exception each. It must not raise.
        thread_count: The number of worker threads.
    """

    def __init__(
        self, function: Callable[[list[Item]], Sequence[Output | Exception]], thread_count: int
    ) -> None:
        self._function, self._thread_count = function, thread_count
        self._loop = asyncio.get_running_loop()
        self._heap: list[tuple[float, int, Item, asyncio.Future[Output]]] = []
        self._sequence_numbers = itertools.count()
        self._condition = threading.Condition()
        self._is_closed = False
        for _ in range(thread_count):
            threading.Thread(target=self._run_worker, daemon=True).start()

    @property
    def lag_seconds(self) -> float:
        """The time since the earliest queued item was due."""
        with self._condition:
            return max(time.monotonic() - self._heap[0][0], 0) if self._heap else 0

    def submit_item(self, item: Item, due_time: float) -> "asyncio.Future[Output]":
        """Queue `item`. `due_time` is on the clock of `time.monotonic`."""
        future = self._loop.create_future()
        with self._condition:
            heapq.heappush(self._heap, (due_time, next(self._sequence_numbers), item, future))
            self._condition.notify()
        return future

    def close(self) -> None:
        """End each thread after its current batch."""
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()

    def _run_worker(self) -> None:
        while self._process_batch():
            pass

    def _process_batch(self) -> bool:
        with self._condition:
            self._condition.wait_for(lambda: self._heap or self._is_closed)
            if self._is_closed:
                return False
            size = min(math.ceil(len(self._heap) / self._thread_count), _MAX_BATCH_SIZE)
            batch, now = [heapq.heappop(self._heap)], time.monotonic()
            # Items that are not due yet run singly, so that they delay due items the least.
            while len(batch) < size and self._heap[0][0] <= now:
                batch.append(heapq.heappop(self._heap))
        outputs = self._function([item for _, _, item, _ in batch])
        with self._condition:
            if not self._is_closed:
                self._loop.call_soon_threadsafe(_resolve_futures, [x[3] for x in batch], outputs)
        return True


def _resolve_futures(futures: list[asyncio.Future], outputs: Sequence[object]) -> None:
    for future, output in zip(futures, outputs, strict=True):
        if future.cancelled():
            continue
        if isinstance(output, Exception):
            future.set_exception(output)
        else:
            future.set_result(output)
