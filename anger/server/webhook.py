"""Delivery of alerts and results to a webhook."""

import asyncio
import json
import logging
import uuid
from collections.abc import Callable
from typing import Any

import httpx2

from anger.server.metrics import Metrics

_RETRY_DELAYS_SECONDS = (0.5, 1, 2, 4, 8)
_REQUEST_TIMEOUT_SECONDS = 5
_MAX_CONCURRENT_REQUESTS = 64
_MAX_PENDING_EVENTS = 2000

_logger = logging.getLogger(__name__)


class Webhook:
    """Posts events in the background, in order within each call.

    Args:
        url: The receiver. It is never logged, because it may contain a secret.
        metrics: Counts the outcomes.
        on_failure: Called with the JSON text of each event that is not delivered.
    """

    def __init__(self, url: str, metrics: Metrics, on_failure: Callable[[str], None]) -> None:
        self._url, self._metrics, self._on_failure = url, metrics, on_failure
        self._client = httpx2.AsyncClient(timeout=None)  # `_post_body` limits the whole request
        self._request_slots = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
        self._tasks: set[asyncio.Task] = set()
        self._last_tasks: dict[str, asyncio.Task] = {}  # by call ID

    def queue_event(self, event: dict[str, Any]) -> None:
        """Start the delivery of `event`, which has the keys `type` and `call_id`."""
        call_id, body = event["call_id"], json.dumps(event)
        description = f"{event['type']} of call {call_id!r}"

        def record_outcome(failure: str | None) -> None:
            self._metrics.webhook_events.labels("failed" if failure else "delivered").inc()
            if failure:
                _logger.warning("The webhook did not receive the %s: %s", description, failure)
                self._on_failure(body)

        def finish_delivery(task: asyncio.Task) -> None:
            self._tasks.remove(task)
            if self._last_tasks.get(call_id) is task:
                del self._last_tasks[call_id]
            record_outcome("the service is stopping" if task.cancelled() else task.result())

        if len(self._tasks) >= _MAX_PENDING_EVENTS:
            record_outcome(f"{_MAX_PENDING_EVENTS} events are pending")
            return
        task = asyncio.create_task(self._deliver_body(body, self._last_tasks.get(call_id)))
        task.add_done_callback(finish_delivery)
        self._tasks.add(task)
        self._last_tasks[call_id] = task

    async def close(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the pending deliveries, and cancel the rest."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timeout)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self._client.aclose()

    async def _deliver_body(self, body: str, previous_task: asyncio.Task | None) -> str | None:
        """Return the cause of the last failure, or None on success."""
        if previous_task:
            await asyncio.wait([previous_task])
        headers = {"Content-Type": "application/json", "Idempotency-Key": str(uuid.uuid4())}
        for delay in (0, *_RETRY_DELAYS_SECONDS):
            await asyncio.sleep(delay)
            try:
                status = await self._post_body(body, headers)
            except Exception as error:  # its message may contain the URL
                failure = type(error).__name__
                continue
            if 200 <= status < 300:
                return None
            failure = f"status {status}"
            if status < 500 and status not in (408, 429):
                break
        return failure

    async def _post_body(self, body: str, headers: dict[str, str]) -> int:
        """Return the response's status. Its body, which could have any size, is not read."""
        async with (
            self._request_slots,
            asyncio.timeout(_REQUEST_TIMEOUT_SECONDS),
            self._client.stream("POST", self._url, content=body, headers=headers) as response,
        ):
            return response.status_code
