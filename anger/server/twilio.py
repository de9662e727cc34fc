"""Twilio Media Streams. Twilio accepts no messages on a one-way stream, so none are sent."""

import base64
from typing import Annotated, Literal, NotRequired, TypedDict

from pydantic import Field, TypeAdapter, ValidationError
from starlette.websockets import WebSocket

from anger.errors import AngerError
from anger.server.call import Call, EndReason

_SAMPLE_RATE = 8000  # one byte per sample
_SILENCE = b"\xff"  # zero in µ-law
_JITTER_SAMPLES = 120  # below one packet of 20 ms, so that a single lost packet is a gap
_MAX_GAP_SAMPLES = 600 * _SAMPLE_RATE
_MIN_REFERENCE_WAIT, _MAX_REFERENCE_WAIT = _SAMPLE_RATE // 5, _SAMPLE_RATE
_MAX_REFERENCE_LEAD = 5 * _SAMPLE_RATE


class _MediaFormat(TypedDict, total=False):
    encoding: Literal["audio/x-mulaw"]
    sampleRate: Literal[8000, "8000"]
    channels: Literal[1, "1"]


class _Start(TypedDict, total=False):
    callSid: str
    streamSid: str
    tracks: list[str]
    mediaFormat: _MediaFormat


class _Media(TypedDict):
    track: NotRequired[Literal["inbound", "outbound"]]
    timestamp: Annotated[int, Field(ge=0)]  # milliseconds since the start of the stream
    payload: str


class _Message(TypedDict):
    event: str
    start: NotRequired[_Start]
    media: NotRequired[_Media]


_MESSAGE_ADAPTER = TypeAdapter(_Message)


async def read_twilio_call(websocket: WebSocket, call: Call) -> EndReason:
    """Pass the inbound track to `call`, with the outbound track as the echo reference."""
    aligner = None
    try:
        while (frame := await websocket.receive())["type"] == "websocket.receive":
            message = _parse_message(frame.get("text") or frame.get("bytes") or "")
            if media := message.get("media"):
                if aligner is None:
                    raise AngerError("a `media` message arrived before `start`")
                is_inbound = media.get("track") != "outbound"
                aligner.add_packet(is_inbound, media["timestamp"], _decode_payload(media))
                call.append_audio(*aligner.pop_aligned_audio())
                await call.wait_for_buffer_space()
            elif message["event"] == "start" and aligner is None:
                start = message.get("start", {})
                call.set_id(start.get("callSid") or start.get("streamSid"))
                if "inbound" not in (tracks := start.get("tracks", ["inbound"])):
                    raise AngerError("`start.tracks` lacks `inbound`; set track to both_tracks")
                call.set_audio_format("ulaw", _SAMPLE_RATE)
                aligner = TrackAligner(has_reference="outbound" in tracks)
            elif message["event"] == "stop":
                return "end"
        return "disconnect"
    finally:
        if aligner:
            call.append_audio(*aligner.pop_aligned_audio(is_final=True))


class TrackAligner:
    """Aligns the two µ-law tracks by their timestamps. Positions are sample indices.

    Inbound audio is never dropped. Outbound audio that arrives after its inbound audio was
    returned is dropped, and inbound audio then waits longer.

    Args:
        has_reference: Whether the stream has an outbound track.
    """

    def __init__(self, has_reference: bool) -> None:
        self._has_reference = has_reference
        self._inbound, self._outbound = bytearray(), bytearray()  # both start at `_position`
        self._position = self._outbound_end = self._timestamp_offset = 0
        self._reference_wait = _MIN_REFERENCE_WAIT

    def add_packet(self, is_inbound: bool, timestamp: int, payload: bytes) -> None:
        """Add `payload`, which starts at `timestamp` milliseconds, after silence for any gap."""
        if not (is_inbound or self._has_reference):
            return
        inbound_end = self._position + len(self._inbound)
        start = timestamp * (_SAMPLE_RATE // 1000) - self._timestamp_offset
        latest_end = max(inbound_end, self._outbound_end)
        if start - latest_end > _MAX_GAP_SAMPLES:  # a clock change: count it as one second
            self._timestamp_offset += start - latest_end - _SAMPLE_RATE
            start = latest_end + _SAMPLE_RATE
        track_end = inbound_end if is_inbound else self._outbound_end
        if start - track_end <= _JITTER_SAMPLES:
            start = track_end
        if not is_inbound:
            self._outbound_end = start + len(payload)
            if start < self._position:
                self._reference_wait = min(inbound_end - start + len(payload), _MAX_REFERENCE_WAIT)
                payload, start = payload[self._position - start :], self._position
        track = self._inbound if is_inbound else self._outbound
        track += _SILENCE * (start - self._position - len(track)) + payload

    def pop_aligned_audio(self, is_final: bool = False) -> tuple[bytes, bytes | None]:
        """Return the next inbound audio, and outbound audio of the same length or None."""
        count = len(self._inbound)
        if self._has_reference and not is_final:
            count = max(
                min(count, len(self._outbound)),
                count - self._reference_wait,
                len(self._outbound) - _MAX_REFERENCE_LEAD,
            )
        self._position += count
        audio = _pop_samples(self._inbound, count)
        return audio, _pop_samples(self._outbound, count) if self._has_reference else None


def _pop_samples(track: bytearray, count: int) -> bytes:
    samples = bytes(track[:count]).ljust(count, _SILENCE)
    del track[:count]
    return samples


def _parse_message(text: str | bytes) -> _Message:
    try:
        return _MESSAGE_ADAPTER.validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]  # the error's own text quotes the input, which may be audio
        location = ".".join(map(str, first["loc"])) or "message"
        raise AngerError(f"invalid Twilio {location}: {first['msg']}") from None


def _decode_payload(media: _Media) -> bytes:
    try:
        return base64.b64decode(media["payload"], validate=True)
    except ValueError:
        raise AngerError("invalid Twilio media.payload: not base64") from None
