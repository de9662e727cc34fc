"""The state that all connections share: admission, the pipeline and the outputs."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from anger.inference.call_detector import CallDetector
from anger.server.call import Call
from anger.server.metrics import Metrics
from anger.server.pipeline import Pipeline
from anger.server.settings import Settings
from anger.server.webhook import Webhook

# At shutdown: for uploads and audio that are already sent, for the last turns, and for the webhook.
_BACKLOG_TIMEOUT_SECONDS, _RESULT_TIMEOUT_SECONDS, _WEBHOOK_TIMEOUT_SECONDS = 5, 12, 5


class UnavailableError(Exception):
    """The service is at a limit or is stopping. The client may try again later."""


class Service:
    """Admits calls and publishes their events. Create it in the event loop.

    Args:
        detector: The detector.
        settings: The settings, with a value for `limits.max_calls`.
        thread_count: The number of scoring threads.
        write_event: Receives the JSON text of each event that no webhook has received.
    """

    def __init__(
        self,
        detector: CallDetector,
        settings: Settings,
        thread_count: int,
        write_event: Callable[[str], None],
    ) -> None:
        self.detector, self.settings, self._write_event = detector, settings, write_event
        self.metrics, self.pipeline = Metrics(), Pipeline(thread_count)
        self.calls: set[Call] = set()
        self.is_stopping = self.is_past_shutdown_deadline = False
        self.max_calls = settings.limits.max_calls or 0
        url = settings.webhook_url
        self._webhook = Webhook(url, self.metrics, write_event) if url else None
        self.metrics.max_calls.set(self.max_calls)
        self.metrics.active_calls.set_function(lambda: len(self.calls))
        self.metrics.lag.set_function(lambda: self.pipeline.lag_seconds)

    def build_refusal(self, reason: str, message: str) -> UnavailableError:
        """Count a refusal under the label `reason`, and return its exception."""
        self.metrics.refusals.labels(reason).inc()
        return UnavailableError(message)

    def check_running(self) -> None:
        """Raise `UnavailableError` if the service is stopping."""
        if self.is_stopping:
            raise self.build_refusal("shutdown", "the service is stopping")

    @contextmanager
    def admit_call(self, protocol: str) -> Iterator[Call]:
        """Yield a new call that counts towards the limit, or raise `UnavailableError`."""
        self.check_running()
        if len(self.calls) >= self.max_calls:
            raise self.build_refusal("max_calls", f"at the limit of {self.max_calls} live calls")
        if (lag := self.pipeline.lag_seconds) > self.settings.limits.max_lag_seconds:
            raise self.build_refusal("lag", f"overloaded: scoring lags by {lag:.2f} s")
        self.calls.add(call := Call(self, protocol))
        try:
            yield call
        finally:
            self.calls.remove(call)

    def publish_event(self, event: dict[str, Any]) -> None:
        """Send an alert or a result to the webhook, or else to standard output."""
        if self._webhook:
            self._webhook.queue_event(event)
        else:
            self._write_event(json.dumps(event))

    async def shut_down(self) -> None:
        """Refuse new calls, end those in progress, and deliver their results."""
        self.is_stopping = True
        loop = asyncio.get_running_loop()
        loop.call_later(_BACKLOG_TIMEOUT_SECONDS, setattr, self, "is_past_shutdown_deadline", True)
        await asyncio.gather(*(call.shut_down(_BACKLOG_TIMEOUT_SECONDS) for call in self.calls))
        deadline = loop.time() + _RESULT_TIMEOUT_SECONDS
        while self.calls and loop.time() < deadline:
            await asyncio.sleep(0.02)
        self.pipeline.close()
        if self._webhook:
            await self._webhook.close(_WEBHOOK_TIMEOUT_SECONDS)
