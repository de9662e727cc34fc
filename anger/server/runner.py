"""Start-up and shutdown of the service."""

import asyncio
import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType

import joblib
import torch
import uvicorn

from anger.errors import AngerError
from anger.inference.call_detector import CallDetector
from anger.server.app import create_app
from anger.server.audiosocket import handle_audiosocket
from anger.server.capacity import estimate_max_calls
from anger.server.connections import HTTPProtocol, StreamProtocol, WebSocketProtocol
from anger.server.output import LineWriter
from anger.server.service import Service
from anger.server.settings import MAX_MESSAGE_BYTES, Settings

_BACKLOG = 2048
_KEEP_ALIVE_SECONDS = 5
_CLOSE_TIMEOUT_SECONDS = 7  # longer than the service lets uploads continue

_logger = logging.getLogger(__name__)


class Server:
    """The listening sockets of `anger serve`.

    Args:
        detector: The detector.
        settings: The settings.

    Attributes:
        port: The HTTP port.
        audiosocket_port: The AudioSocket port, or None.
    """

    def __init__(self, detector: CallDetector, settings: Settings) -> None:
        self._detector, self._settings = detector, settings
        self._uvicorn_server: _UvicornServer | None = None
        self._audiosocket_listener = self.audiosocket_port = None
        with ExitStack() as stack:
            self._http_listener = stack.enter_context(_listen(settings.host, settings.port))
            self.port: int = self._http_listener.getsockname()[1]
            if settings.audiosocket_port is not None:
                listener = _listen(settings.audiosocket_host, settings.audiosocket_port)
                self._audiosocket_listener = stack.enter_context(listener)
                self.audiosocket_port = listener.getsockname()[1]
            self._listeners = stack.pop_all()

    def run(self) -> None:
        """Serve until SIGTERM, SIGINT or `request_shutdown`."""
        with self._listeners, _log_to_stderr(), _use_single_threaded_torch() as core_count:
            settings = self._settings
            if settings.limits.max_calls is None:
                max_calls = estimate_max_calls(self._detector, core_count)
                settings = replace(settings, limits=replace(settings.limits, max_calls=max_calls))
            is_cpu = self._detector.model.threshold.is_cpu
            with closing(LineWriter(sys.stdout)) as event_writer:
                asyncio.run(self._serve(settings, core_count if is_cpu else 1, event_writer))

    def request_shutdown(self) -> None:
        """Act as on SIGTERM. Any thread may call this once the service answers requests."""
        assert self._uvicorn_server
        self._uvicorn_server.should_exit = True

    async def _serve(self, settings: Settings, thread_count: int, writer: LineWriter) -> None:
        service = Service(self._detector, settings, thread_count, writer.write_line)
        config = uvicorn.Config(
            create_app(service),
            http=HTTPProtocol,
            ws=WebSocketProtocol,
            ws_max_size=MAX_MESSAGE_BYTES,
            ws_per_message_deflate=False,
            ws_ping_timeout=None,  # a pong can queue behind audio; the idle timeout applies
            lifespan="off",
            log_config=None,
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_CLOSE_TIMEOUT_SECONDS,
        )
        self._uvicorn_server = _UvicornServer(config, service)
        addresses = f"http://{_format_address(self._http_listener)}"
        with ExitStack() as stack:
            if listener := self._audiosocket_listener:
                handler = partial(handle_audiosocket, service)
                tcp_server = await asyncio.get_running_loop().create_server(
                    lambda: StreamProtocol(asyncio.StreamReader(), handler),
                    sock=listener,
                    backlog=_BACKLOG,
                )
                stack.callback(tcp_server.close)
                addresses += f" and AudioSocket {_format_address(listener)}"
            _logger.info("Listening on %s, for up to %d live calls", addresses, service.max_calls)
            await self._uvicorn_server.serve([self._http_listener])


class _UvicornServer(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service) -> None:
        super().__init__(config)
        self._service = service

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Shut down without raising the signal again, so that the exit status is 0."""
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Send the calls' results before uvicorn closes their connections."""
        _logger.info("Stopping; live calls to finish: %d", len(self._service.calls))
        await self._service.shut_down()
        await super().shutdown(sockets)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise AngerError(f"cannot listen on {host} port {port}: {reason}") from error
    # asyncio sets TCP_NODELAY only on sockets that name their protocol.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


def _format_address(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@contextmanager
def _use_single_threaded_torch() -> Iterator[int]:
    """Yield the usable core count, while this thread and new ones run torch with one thread."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield min(thread_count, joblib.cpu_count())  # torch ignores a container's CPU quota
    finally:
        torch.set_num_threads(thread_count)


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    logging.getLogger("anger.server").setLevel(logging.INFO)
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # INFO has the webhook's URL
    with closing(LineWriter(sys.stderr)) as handler:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logging.root.addHandler(handler)
        try:
            yield
        finally:
            logging.root.removeHandler(handler)
