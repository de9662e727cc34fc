"""Detection in uploaded files, in memory and at a lower priority than live calls."""

import asyncio
import io
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from anger.audio.decode import probe_audio, read_blocks
from anger.audio.memory_file import MemoryFile
from anger.inference.recording import Blocks, detect_recording
from anger.inference.results import Result
from anger.server.service import Service

_THREAD_COUNT = 2
_BODY_TIMEOUT_FACTOR = 10  # of the idle timeout, for the whole body
_PAUSE_LAG_SECONDS = 0.1


class UploadScorer:
    """Reads and scores the bodies of `/v1/detect`."""

    def __init__(self, service: Service) -> None:
        self._service, self._limits = service, service.settings.limits
        self._executor = ThreadPoolExecutor(_THREAD_COUNT, initializer=_lower_thread_priority)
        self._upload_count = 0

    async def detect_upload(
        self, request: Request, name: str, channel: int | None, speaker: int | None
    ) -> Result:
        """Score the body of `request`. The other arguments are those of `detect_recording`.

        Raises:
            AngerError: If the body is not audio that can be scored.
            ClientDisconnect: If the client disconnects first.
            HTTPException: If the body is too large, too long or too slow.
            UnavailableError: If there are too many uploads, or the service is stopping.
        """
        self._service.check_running()
        if self._upload_count >= (limit := self._limits.max_uploads):
            raise self._service.build_refusal("max_uploads", f"at the limit of {limit} uploads")
        self._upload_count += 1
        try:
            file = MemoryFile(name, await self._read_body(request))
            is_cancelled = threading.Event()
            disconnect_task = asyncio.ensure_future(request.receive())
            disconnect_task.add_done_callback(lambda _: is_cancelled.set())
            try:
                return await asyncio.get_running_loop().run_in_executor(
                    self._executor, self._detect_file, file, channel, speaker, is_cancelled
                )
            finally:
                disconnect_task.cancel()
                file.release_content()
        finally:
            self._upload_count -= 1

    async def _read_body(self, request: Request) -> bytes:
        limits, body = self._limits, io.BytesIO()
        if request.headers.get("content-type", "").lower().startswith("multipart/"):
            raise HTTPException(415, "send the file itself as the body, not a multipart form")
        self._check_body_size(int(request.headers.get("content-length", 0)))
        loop = asyncio.get_running_loop()
        deadline = loop.time() + _BODY_TIMEOUT_FACTOR * limits.idle_timeout
        try:
            async with asyncio.timeout(limits.idle_timeout) as timeout:
                async for chunk in request.stream():
                    self._check_body_size(body.tell() + len(chunk))
                    body.write(chunk)
                    timeout.reschedule(min(loop.time() + limits.idle_timeout, deadline))
        except TimeoutError:
            detail = f"the body arrived too slowly for --idle-timeout {limits.idle_timeout:g}"
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        return body.getvalue()

    def _check_body_size(self, byte_count: int) -> None:
        if byte_count > (limit := self._limits.max_upload_mb) * 1e6:
            raise HTTPException(413, f"the body is over the limit of {limit:g} MB")

    def _detect_file(
        self,
        file: MemoryFile,
        channel: int | None,
        speaker: int | None,
        is_cancelled: threading.Event,
    ) -> Result:
        minutes, limit = probe_audio(file).seconds / 60, self._limits.max_upload_minutes
        if minutes > limit:
            detail = f"{file}: lasts {minutes:.1f} minutes, over the limit of {limit:g}"
            raise HTTPException(413, detail)
        blocks = self._read_blocks(file, is_cancelled)
        return detect_recording(self._service.detector.model, blocks, str(file), channel, speaker)

    def _read_blocks(self, file: MemoryFile, is_cancelled: threading.Event) -> Blocks:
        service = self._service
        for block in read_blocks(file):
            # A low priority does not give live calls the GIL, so also pause while they lag.
            if service.calls and service.pipeline.lag_seconds > _PAUSE_LAG_SECONDS:
                is_cancelled.wait(1)
            if is_cancelled.is_set():
                raise ClientDisconnect
            if service.is_past_shutdown_deadline:
                service.check_running()
            yield block


def _lower_thread_priority() -> None:
    if sys.platform == "linux":  # elsewhere, `nice` applies to the whole process
        os.nice(10)
