"""Asterisk's AudioSocket. A frame is a type (1 byte), a length (2, big-endian) and a payload."""

import asyncio
import logging
import struct
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from ipaddress import ip_address

import numpy as np

from anger.audio.resample_stream import StreamResampler
from anger.errors import AngerError
from anger.server.call import Call, EndReason
from anger.server.service import Service, UnavailableError

_HEADER = struct.Struct(">BH")
_HANG_UP, _UUID, _DTMF, _ERROR = 0x00, 0x01, 0x03, 0xFF
# By frame type. The payload is mono 16-bit little-endian PCM.
_SAMPLE_RATES = dict(
    enumerate([8000, 12_000, 16_000, 24_000, 32_000, 44_100, 48_000, 96_000, 192_000], 0x10)
)
_READ_BYTES = 2**13
# `AudioSocket()` hangs up after 2 s without a frame in either direction, as during a hold.
_KEEP_ALIVE_SECONDS = 0.5
_CLOSE_TIMEOUT_SECONDS = 1

_logger = logging.getLogger(__name__)


async def handle_audiosocket(
    service: Service, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Run the call of one connection, and end it with a hang-up frame."""
    try:
        if (address := writer.get_extra_info("peername")) is None:  # already disconnected
            return
        peer = ip_address(address[0])
        networks = service.settings.audiosocket_networks
        if not (any(peer in network for network in networks) if networks else peer.is_loopback):
            _logger.warning("Refused AudioSocket peer %s: not in --audiosocket-allow", peer)
            return
        with suppress(UnavailableError), service.admit_call("audiosocket") as call:
            await call.run(_Connection(reader, writer, call).read_call())
        writer.write(_HEADER.pack(_HANG_UP, 0))
        # Closing with unread data resets the connection, and Asterisk then aborts the dialplan.
        with suppress(OSError):  # includes TimeoutError
            writer.write_eof()
            async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                while await reader.read(_READ_BYTES):
                    pass
    finally:
        writer.close()


class _Connection:
    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, call: Call
    ) -> None:
        self._reader, self._writer, self._call = reader, writer, call
        self._audio_type: int | None = None  # of the last audio frame
        self._call_rate = 0  # of the first audio frame
        self._resampler: StreamResampler | None = None

    async def read_call(self) -> EndReason:
        keep_alive_task = asyncio.create_task(self._send_silence())
        has_uuid, ignored_types = False, {_DTMF}
        try:
            async with aclosing(self._read_frames()) as frames:
                async for frame_type, payload in frames:
                    if not has_uuid:
                        if frame_type != _UUID or len(payload) != 16:
                            raise AngerError("the first AudioSocket frame must be a 16-byte UUID")
                        self._call.set_id(str(uuid.UUID(bytes=payload)))
                        has_uuid = True
                    elif frame_type in _SAMPLE_RATES:
                        self._append_audio(frame_type, payload)
                    elif frame_type == _HANG_UP:
                        return "end"
                    elif frame_type == _ERROR:
                        raise AngerError(f"Asterisk sent the error code 0x{payload[:4].hex()}")
                    elif frame_type not in ignored_types:
                        ignored_types.add(frame_type)
                        _logger.warning("Ignoring AudioSocket frames of type %#04x", frame_type)
            return "end"  # Asterisk closes the connection without a hang-up frame
        finally:
            keep_alive_task.cancel()

    async def _read_frames(self) -> AsyncGenerator[tuple[int, bytes]]:
        buffer = bytearray()
        while data := await self._reader.read(_READ_BYTES):
            buffer += data
            while len(buffer) >= _HEADER.size:
                frame_type, length = _HEADER.unpack_from(buffer)
                if len(buffer) < (end := _HEADER.size + length):
                    break
                yield frame_type, bytes(buffer[_HEADER.size : end])
                del buffer[:end]
            await self._call.wait_for_buffer_space()
            if len(data) == _READ_BYTES:
                await asyncio.sleep(0)  # `read` does not yield to other calls while it has data

    def _append_audio(self, frame_type: int, payload: bytes) -> None:
        if len(payload) % 2:
            raise AngerError(f"an AudioSocket audio frame has the odd length {len(payload)}")
        if frame_type != self._audio_type:
            self._change_audio_type(frame_type)
        self._call.append_audio(self._resample_payload(payload) if self._resampler else payload)

    def _change_audio_type(self, frame_type: int) -> None:
        """Start the call's stream, or convert from a new rate to that of the stream."""
        sample_rate = _SAMPLE_RATES[frame_type]
        if self._audio_type is None:
            self._call_rate = sample_rate
            self._call.set_audio_format("s16le", sample_rate)
        elif self._resampler:
            self._call.append_audio(self._resample_payload(b"", is_final=True))
        self._audio_type, self._resampler = frame_type, None
        if sample_rate != self._call_rate:
            self._resampler = StreamResampler(sample_rate, self._call_rate)

    def _resample_payload(self, payload: bytes, is_final: bool = False) -> bytes:
        assert self._resampler
        samples = self._resampler.feed(np.frombuffer(payload, "<i2"), is_final)
        return samples.round().clip(-(2**15), 2**15 - 1).astype("<i2").tobytes()

    async def _send_silence(self) -> None:
        """Send 20 ms at intervals. Asterisk accepts only audio and hang-up frames."""
        while True:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            frame_type = self._audio_type or min(_SAMPLE_RATES)
            length = 2 * _SAMPLE_RATES[frame_type] // 50
            # Asterisk is never far ahead of real time. A faster client may have closed its
            # socket already, and a frame would reset the connection before its audio is read.
            if not (self._writer.is_closing() or self._call.is_ahead_of_real_time):
                self._writer.write(_HEADER.pack(frame_type, length) + bytes(length))
