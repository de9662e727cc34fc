"""Flow control and timeouts of TCP connections, below the protocols that they carry."""

import asyncio
import time
from typing import Any, cast

from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

# One read of several packets costs little more than a read of one. Reads resume at multiples of
# the tick, so that connections share the wake-ups of the event loop and of the threads.
READ_INTERVAL_SECONDS, _TICK_SECONDS = 0.12, 0.04

_MAX_READ_BYTES = 2**16
_MAX_UNSENT_BYTES = 2**22
_PAUSE_PER_CPU_SECOND = 10  # limits a connection to a tenth of the event loop's time
_CLOSE_TIMEOUT_SECONDS = 5


class _PacedTransport:
    """A transport that reads only while neither its protocol nor `delay_reading` pauses it."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._loop = transport, asyncio.get_running_loop()
        self._is_paused = self._is_delayed = False
        transport.max_size = _MAX_READ_BYTES  # type: ignore[attr-defined]
        transport.set_write_buffer_limits(_MAX_UNSENT_BYTES)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def pause_reading(self) -> None:
        self._is_paused = True
        self._transport.pause_reading()

    def resume_reading(self) -> None:
        self._is_paused = False
        if not self._is_delayed:
            self._transport.resume_reading()

    def delay_reading(self, seconds: float) -> None:
        self._is_delayed = True
        self._transport.pause_reading()
        end_time = self._loop.time() + seconds
        if seconds > _TICK_SECONDS:
            end_time = round(end_time / _TICK_SECONDS) * _TICK_SECONDS
        self._loop.call_at(end_time, self._end_delay)

    def close(self) -> None:
        self._transport.close()
        if self._transport.get_write_buffer_size():  # `close` waits until the peer has read it
            self._loop.call_later(_CLOSE_TIMEOUT_SECONDS, self._abort_if_unsent)

    def _abort_if_unsent(self) -> None:
        if self._transport.get_write_buffer_size():
            self._transport.abort()

    def _end_delay(self) -> None:
        self._is_delayed = False
        if not self._is_paused:
            self._transport.resume_reading()


class _PacedProtocol(asyncio.Protocol):
    """A mixin that reads at intervals, and disconnects a peer instead of waiting to write."""

    def connection_made(self, transport: Any) -> None:
        self._paced_transport = _PacedTransport(transport)
        super().connection_made(cast(asyncio.Transport, self._paced_transport))

    def data_received(self, data: bytes) -> None:
        start_time = time.thread_time()
        super().data_received(data)
        minimum = READ_INTERVAL_SECONDS if len(data) < _MAX_READ_BYTES else 0
        cpu_seconds = time.thread_time() - start_time
        self._paced_transport.delay_reading(max(minimum, _PAUSE_PER_CPU_SECOND * cpu_seconds))

    def pause_writing(self) -> None:
        self._paced_transport.abort()


class WebSocketProtocol(_PacedProtocol, WebSocketsSansIOProtocol):
    """uvicorn's WebSocket protocol with paced reads."""


class StreamProtocol(_PacedProtocol, asyncio.StreamReaderProtocol):
    """asyncio's stream protocol with paced reads. A reset connection reads as a closed one."""

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(None)  # with an exception, the reader discards its buffer


class HTTPProtocol(H11Protocol):
    """uvicorn's HTTP protocol, with the keep-alive timeout also while headers are incomplete."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._close_if_idle(previous_cycle=object())

    def _close_if_idle(self, previous_cycle: object) -> None:
        if self not in self.connections:  # closed, or upgraded to a WebSocket
            return
        is_idle = self.cycle is None or self.cycle.response_complete
        if is_idle and self.cycle is previous_cycle:
            self.transport.abort()
        else:
            cycle = self.cycle if is_idle else object()
            self.loop.call_later(self.timeout_keep_alive, self._close_if_idle, cycle)
