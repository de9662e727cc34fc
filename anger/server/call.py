"""One live call, whatever its protocol: buffered audio in, events out."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, Literal

from anger.audio.track import MAX_HOURS
from anger.errors import AngerError
from anger.inference.stream import Stream
from anger.server.connections import READ_INTERVAL_SECONDS
from anger.server.pipeline import Block
from anger.server.settings import MAX_CALL_ID_LENGTH

if TYPE_CHECKING:
    from anger.server.service import Service

type EndReason = Literal["end", "disconnect", "idle", "limit", "shutdown", "error"]
type EventHandler = Callable[[dict[str, Any]], Awaitable[None]]

_MAX_BLOCK_SECONDS = 1
_MAX_BUFFERED_SECONDS = 2
_SHUTDOWN_READ_COUNT = 4

_logger = logging.getLogger(__name__)


class Call:
    """A protocol's reader fills the buffer, while `run` passes it through the pipeline.

    Args:
        service: The service that admitted the call.
        protocol: The protocol's name in metrics.
    """

    def __init__(self, service: "Service", protocol: str) -> None:
        self._service, self._protocol = service, protocol
        self._id: str | None = None
        self._stream: Stream | None = None
        self._send_to_client: EventHandler | None = None
        self._bytes_per_second = 1
        self._audio, self._reference = bytearray(), bytearray()
        self._has_work, self._has_space = asyncio.Event(), asyncio.Event()
        self._reader_task: asyncio.Task[EndReason] | None = None
        self._stop_reason: EndReason | None = None
        self._has_alerted = False
        self._start_time = self._read_time = self._due_time = time.monotonic()
        self._reads_since_backlog = 0  # read intervals, counted during shutdown
        self._processed_seconds = 0.0

    @property
    def is_ahead_of_real_time(self) -> bool:
        """Whether audio is buffered that is well ahead of the time since the call started."""
        seconds = self._processed_seconds + len(self._audio) / self._bytes_per_second
        lead_seconds = seconds - (time.monotonic() - self._start_time)
        return bool(self._audio) and lead_seconds > _MAX_BLOCK_SECONDS

    def set_id(self, call_id: str | None) -> None:
        """Set the ID in the call's events. A call without an ID publishes none."""
        if not (call_id and len(call_id) <= MAX_CALL_ID_LENGTH and call_id.isprintable()):
            raise AngerError(f"the call ID must be 1 to {MAX_CALL_ID_LENGTH} printable characters")
        self._id = call_id

    def set_audio_format(self, encoding: str, sample_rate: int) -> None:
        """Create the stream. Call this once, before `append_audio`."""
        self._stream = self._service.detector.stream(sample_rate, encoding)
        self._bytes_per_second = sample_rate * (2 if encoding == "s16le" else 1)

    def append_audio(self, audio: bytes, reference: bytes | None = None) -> None:
        """Buffer `audio`. `reference` is either always None, or has the same length."""
        if audio and not self._audio:
            self._read_time = self._due_time = time.monotonic()
            self._has_work.set()
        self._audio += audio
        if reference:
            self._reference += reference

    async def wait_for_buffer_space(self) -> None:
        """Wait while the buffer is full. TCP's flow control then slows the client down."""
        while self._is_buffer_full():
            self._has_space.clear()
            await self._has_space.wait()
            self._reads_since_backlog = 0

    async def run(
        self, reader: Coroutine[Any, Any, EndReason], send_to_client: EventHandler | None = None
    ) -> EndReason:
        """Process the call until it ends, send its result, and return why it ended.

        Args:
            reader: Reads the connection into this call, and returns at the end of the audio.
            send_to_client: Receives every event, if the protocol can carry them.
        """
        self._send_to_client = send_to_client
        self._reader_task = reader_task = asyncio.create_task(reader)
        reader_task.add_done_callback(lambda _: self._has_work.set())
        details = {}
        try:
            await self._process_audio(reader_task)
            reason = self._stop_reason or reader_task.result()
        except AngerError as error:
            reason, details = "error", {"message": str(error)}
            _logger.warning("Call %r failed: %s", self._id, error)
        except Exception:
            reason, details = "error", {"message": "internal error"}
            _logger.exception("Call %r failed", self._id)
        finally:
            reader_task.cancel()
        await asyncio.wait([reader_task])
        result = (self._stream or self._service.detector.stream()).result
        if details and not result.turns:
            details["status"] = "error"
        self._service.metrics.calls.labels(self._protocol, reason).inc()
        await self._send_event("result", {"reason": reason} | result.to_dict() | details)
        return reason

    async def shut_down(self, timeout: float) -> None:
        """End the call after the audio that is already sent, or after `timeout` seconds."""
        self._reads_since_backlog = 0
        try:
            async with asyncio.timeout(timeout):
                while self._is_buffer_full() or self._reads_since_backlog < _SHUTDOWN_READ_COUNT:
                    self._reads_since_backlog += 1
                    await asyncio.sleep(READ_INTERVAL_SECONDS)
        except TimeoutError:
            self._audio.clear()
            self._reference.clear()
            self._stop_reason = "shutdown"
        self._stop_reading("shutdown")

    def _is_buffer_full(self) -> bool:
        return len(self._audio) > _MAX_BUFFERED_SECONDS * self._bytes_per_second

    def _stop_reading(self, reason: EndReason) -> None:
        if self._reader_task and self._reader_task.cancel():
            self._stop_reason = reason

    async def _process_audio(self, reader_task: asyncio.Task) -> None:
        while self._audio or not reader_task.done():
            if self._audio:
                await self._process_block(self._pop_block())
                continue
            self._has_work.clear()
            try:
                async with asyncio.timeout(self._service.settings.limits.idle_timeout):
                    await self._has_work.wait()
            except TimeoutError:
                self._stop_reading("idle")
        if self._stream:
            self._read_time = self._due_time = time.monotonic()
            await self._process_block(Block(self._stream, b"", is_final=True))

    def _pop_block(self) -> Block:
        assert self._stream
        size = _MAX_BLOCK_SECONDS * self._bytes_per_second
        block = Block(
            self._stream, bytes(self._audio[:size]), bytes(self._reference[:size]) or None
        )
        del self._audio[:size], self._reference[:size]
        self._has_space.set()
        return block

    async def _process_block(self, block: Block) -> None:
        metrics, read_time, due_time = self._service.metrics, self._read_time, self._due_time
        seconds = len(block.audio) / self._bytes_per_second
        self._processed_seconds += seconds
        self._due_time += seconds  # a client that is faster than real time yields to the others
        if self._processed_seconds > MAX_HOURS * 3600:
            self._stop_reading("limit")
        for turn in await self._service.pipeline.process_block(block, due_time):
            await self._send_event("turn", turn.to_dict())
            metrics.turn_latency.observe(time.monotonic() - read_time)
        metrics.audio.inc(seconds)
        if (alert := block.stream.alert) and not self._has_alerted:
            self._has_alerted = True
            metrics.alerts.inc()
            await self._send_event("alert", asdict(alert))

    async def _send_event(self, event_type: str, fields: dict[str, Any]) -> None:
        event = {"type": event_type, "call_id": self._id} | fields
        if self._id and event_type != "turn":
            self._service.publish_event(event)
        if self._send_to_client:
            await self._send_to_client(event)
