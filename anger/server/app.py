"""The HTTP and WebSocket routes."""

import uuid
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response, Security, WebSocket, WebSocketDisconnect
from fastapi.exceptions import RequestValidationError, WebSocketRequestValidationError
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import ClientDisconnect, HTTPConnection

import anger
from anger.audio.decode import MAX_CHANNELS
from anger.errors import AngerError
from anger.inference.results import Result
from anger.server.access import TWILIO_PATH, AccessMiddleware
from anger.server.call import Call, EndReason, EventHandler
from anger.server.raw_stream import SAMPLE_RATES, read_raw_call, send_event
from anger.server.service import Service, UnavailableError
from anger.server.twilio import read_twilio_call
from anger.server.uploads import UploadScorer

_DESCRIPTION = """\
Detects anger in recorded and live calls. OpenAPI cannot describe the two WebSocket routes:

- `/v1/stream?encoding=ulaw&sample_rate=8000&call_id=ID` takes binary messages of raw mono audio
  (`ulaw`, `alaw` or `s16le`), then the text message `{"type": "end"}`. It sends JSON messages whose
  `type` is `turn`, `alert` or `result`.
- `/v1/twilio` takes Twilio Media Streams. Its alerts and results go to the webhook.
"""
_AUDIO_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}
_DETECT_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"model": Result, "description": "A line of `anger detect --format jsonl`"},
    413: {"description": "The file is too large or too long"},
    422: {"description": "The file or a parameter is invalid"},
    503: {"description": "Too many uploads"},
}
_CLOSE_CODES = {"shutdown": 1001, "idle": 1008, "limit": 1008, "error": 1008}

type _Reader = Callable[[WebSocket, Call], Coroutine[Any, Any, EndReason]]


def create_app(service: Service) -> FastAPI:
    """Return the ASGI application of `service`."""
    app = FastAPI(
        title="anger", version=anger.__version__, description=_DESCRIPTION, redoc_url=None
    )
    app.add_middleware(AccessMiddleware, settings=service.settings)
    for error_type in (
        AngerError,
        ClientDisconnect,
        RequestValidationError,
        UnavailableError,
        WebSocketRequestValidationError,
    ):
        app.add_exception_handler(error_type, _build_error_response)
    upload_scorer = UploadScorer(service)
    bearer = [Security(HTTPBearer(auto_error=False))]  # only documents `AccessMiddleware`

    @app.post(
        "/v1/detect",
        dependencies=bearer,
        responses=_DETECT_RESPONSES,
        openapi_extra={"requestBody": _AUDIO_BODY},
    )
    async def detect_upload(
        request: Request,
        channel: Annotated[int | None, Query(ge=1, le=MAX_CHANNELS)] = None,
        speaker: Annotated[int | None, Query(ge=1, le=2)] = None,
        name: Annotated[str, Query(min_length=1, max_length=255)] = "upload",
    ) -> Response:
        """Score the audio file in the body. The suffix of `name` identifies a headerless format."""
        try:
            result = await upload_scorer.detect_upload(request, name, channel, speaker)
        except AngerError as error:
            target = service.detector.model.target_name
            result = Result(name, "error", message=str(error), target=target)
            return JSONResponse(result.to_dict(), 422)
        service.metrics.uploads.inc()
        return JSONResponse(result.to_dict())

    @app.websocket("/v1/stream")
    async def serve_raw_stream(
        websocket: WebSocket, encoding: str, sample_rate: int = 8000, call_id: str | None = None
    ) -> None:
        if sample_rate not in SAMPLE_RATES:
            raise AngerError(f"sample_rate must be one of {SAMPLE_RATES}, not {sample_rate}")
        with service.admit_call("stream") as call:
            call.set_id(str(uuid.uuid4()) if call_id is None else call_id)
            call.set_audio_format(encoding, sample_rate)
            await _run_call(websocket, call, read_raw_call, partial(send_event, websocket))

    @app.websocket(TWILIO_PATH)
    async def serve_twilio(websocket: WebSocket) -> None:
        with service.admit_call("twilio") as call:
            await _run_call(websocket, call, read_twilio_call)

    @app.get("/healthz", responses={503: {"description": "The service is stopping"}})
    async def get_health() -> Response:
        """Report readiness. The port opens only after the model is loaded."""
        if service.is_stopping:
            return JSONResponse({"status": "stopping"}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics", dependencies=bearer, response_class=Response)
    async def get_metrics() -> Response:
        """Return the metrics in Prometheus's text format."""
        text = generate_latest(service.metrics.registry)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return app


async def _run_call(
    websocket: WebSocket, call: Call, read_call: _Reader, send: EventHandler | None = None
) -> None:
    await websocket.accept()
    reason = await call.run(read_call(websocket, call), send)
    with suppress(WebSocketDisconnect, RuntimeError):  # the connection is already closed
        await websocket.close(_CLOSE_CODES.get(reason, 1000), reason)


async def _build_error_response(connection: HTTPConnection, error: Exception) -> Response:
    """Return the response to a request or a WebSocket handshake that raised `error`."""
    if isinstance(error, UnavailableError):
        return JSONResponse({"detail": str(error)}, 503, {"Retry-After": "5"})
    detail = str(error)
    if isinstance(error, RequestValidationError | WebSocketRequestValidationError):
        detail = "; ".join(f"{item['loc'][-1]}: {item['msg']}" for item in error.errors())
    return JSONResponse({"detail": detail}, 422)
