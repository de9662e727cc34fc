"""The plain WebSocket protocol: binary audio in, JSON events out."""

import json
from contextlib import suppress
from typing import Any

from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from anger.errors import AngerError
from anger.server.call import Call, EndReason

# The resampler for an uncommon rate takes long to design, which would delay all calls.
SAMPLE_RATES = (8000, 11_025, 12_000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000)

_FILE_SIGNATURES = (b"RIFF", b"OggS", b"fLaC", b"\x1a\x45\xdf\xa3")
_MAX_TEXT_LENGTH = 256


async def read_raw_call(websocket: WebSocket, call: Call) -> EndReason:
    """Pass binary messages to `call` until the text message `{"type": "end"}`."""
    is_first = True
    while (message := await websocket.receive())["type"] == "websocket.receive":
        if (audio := message.get("bytes")) is None:
            _check_end_message(message["text"])
            return "end"
        if is_first and audio.startswith(_FILE_SIGNATURES):
            raise AngerError("the audio has a file header: send raw samples, or POST /v1/detect")
        is_first = False
        call.append_audio(audio)
        await call.wait_for_buffer_space()
    return "disconnect"


async def send_event(websocket: WebSocket, event: dict[str, Any]) -> None:
    """Send `event` as JSON, unless the client has disconnected."""
    if websocket.application_state == WebSocketState.CONNECTED:
        # uvicorn raises RuntimeError once it has closed the connection for a protocol error.
        with suppress(WebSocketDisconnect, RuntimeError):
            await websocket.send_json(event)


def _check_end_message(text: str) -> None:
    with suppress(ValueError, TypeError, KeyError):
        if len(text) <= _MAX_TEXT_LENGTH and json.loads(text)["type"] == "end":
            return
    raise AngerError('the only text message is {"type": "end"}; send audio in binary messages')
