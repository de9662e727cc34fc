"""Byte-level checks for container faults that FFmpeg skips without an error."""

import os
import re
import struct
import zlib
from dataclasses import dataclass
from typing import BinaryIO, Literal

_SCAN_BYTES = 2**16

# Tags and chunks that may follow the samples. They count as metadata even if truncated or padded.
_METADATA_IDS = (b"LIST", b"id3 ", b"ID3", b"TAG", b"APETAGEX", b"cue ", b"bext", b"iXML", b"JUNK")
_CHUNK_ID = re.compile(rb"[ -~]{4}")

_OGG_HEADER = struct.Struct("<4sxB8x4sIIB")  # magic, flags, serial, sequence, CRC, segment count
_OGG_END_OF_STREAM = 4
_MAX_PAGE_END_ZEROS = 16  # more zeros at the end of the file are space that was never written
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))

_MATROSKA_SEGMENT, _MATROSKA_CLUSTER = b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"

_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_ASF_DATA_HEADER_BYTES = 50


@dataclass(frozen=True)
class _ChunkLayout:
    first_offset: int
    id_bytes: int
    size_bytes: int
    byte_order: Literal["little", "big"]
    alignment: int
    data_id: bytes = b"data"
    size_includes_header: bool = False

    def read_header(self, file: BinaryIO, offset: int) -> tuple[bytes, int]:
        """Return the ID of the chunk at `offset` and the offset of its end, without padding."""
        file.seek(offset)
        chunk_id = file.read(self.id_bytes)
        size = int.from_bytes(file.read(self.size_bytes), self.byte_order)
        header_end = offset + self.id_bytes + self.size_bytes
        return chunk_id[:4], max(
            size + (offset if self.size_includes_header else header_end), header_end
        )

    def align_offset(self, offset: int) -> int:
        return offset + -offset % self.alignment


_CHUNK_LAYOUTS = {
    b"RIFF": _ChunkLayout(12, 4, 4, "little", 2),
    b"RIFX": _ChunkLayout(12, 4, 4, "big", 2),
    b"RF64": _ChunkLayout(12, 4, 4, "little", 2),
    b"riff": _ChunkLayout(40, 16, 8, "little", 8, size_includes_header=True),  # W64
    b"FORM": _ChunkLayout(12, 4, 4, "big", 2, data_id=b"SSND"),  # AIFF
    b"caff": _ChunkLayout(8, 4, 8, "big", 1),
}
_RF64_DATA_SIZE_OFFSET = 28


class ContainerError(Exception):
    """A fault in a container's structure. The message does not name the file."""


def find_data_size_patch(file: BinaryIO) -> tuple[int, bytes] | None:
    """Detect samples after the declared end of the data chunk of a WAV, W64, AIFF or CAF file.

    A recorder that is killed between two updates of the header leaves such a file.

    Returns:
        The offset of the data size field and its correct bytes, or None if it needs no correction.

    Raises:
        ContainerError: If a second file is appended to the first.
    """
    file.seek(0)
    signature = file.read(4)
    if (layout := _CHUNK_LAYOUTS.get(signature)) is None:
        return None
    file_size, offset = file.seek(0, os.SEEK_END), layout.first_offset
    while True:
        chunk_id, end = layout.read_header(file, offset)
        if chunk_id == layout.data_id:
            break
        offset = layout.align_offset(end)
        if offset >= file_size or not any(chunk_id):
            return None
    size_offset, size_bytes = offset + layout.id_bytes, layout.size_bytes
    data_start = offset if layout.size_includes_header else size_offset + size_bytes
    if signature == b"RF64":
        size_offset, size_bytes = file.seek(_RF64_DATA_SIZE_OFFSET), 8
        end = data_start + int.from_bytes(file.read(size_bytes), layout.byte_order)
    # Some writers omit the padding after a chunk of odd size.
    if any(_is_metadata(file, layout, signature, at) for at in (layout.align_offset(end), end)):
        return None
    size = min(file_size - data_start, 256**size_bytes - 1)  # in a WAV, the maximum means "unknown"
    return size_offset, size.to_bytes(size_bytes, layout.byte_order)


def _is_metadata(file: BinaryIO, layout: _ChunkLayout, signature: bytes, offset: int) -> bool:
    """Return whether only chunks, tags and zero padding follow `offset`."""
    file_size = file.seek(0, os.SEEK_END)
    content_end = _find_content_end(file) if offset < file_size else file_size
    is_metadata = False
    while offset + layout.id_bytes <= content_end:
        file.seek(offset)
        is_metadata = is_metadata or file.read(8).startswith(_METADATA_IDS)
        chunk_id, end = layout.read_header(file, offset)
        if chunk_id == signature:
            raise ContainerError(f"a second file starts at byte {offset:,}; split or re-encode it")
        if not _CHUNK_ID.fullmatch(chunk_id) or end > file_size:
            return is_metadata
        offset += layout.align_offset(end - offset)
    return True


def check_ogg_pages(file: BinaryIO) -> bool:
    """Verify the checksum and sequence number of each page. A truncated last page is accepted.

    Returns:
        Whether the file is chained: a stream starts after another one has ended.

    Raises:
        ContainerError: If a page is damaged or missing.
    """
    file_size, content_end, offset = file.seek(0, os.SEEK_END), _find_content_end(file), 0
    next_sequence: dict[bytes, int] = {}
    has_ended = is_chained = False
    file.seek(0)
    while offset + _OGG_HEADER.size <= content_end:
        header = file.read(_OGG_HEADER.size)
        magic, flags, serial, sequence, checksum, segment_count = _OGG_HEADER.unpack(header)
        if magic != b"OggS" and not next_sequence:
            break  # a tag outside any stream
        segment_table = file.read(segment_count)
        end = offset + len(header) + segment_count + sum(segment_table)
        page = header[:22] + bytes(4) + header[26:] + segment_table + file.read(sum(segment_table))
        if (
            _compute_ogg_checksum(page) != checksum
            or next_sequence.get(serial, sequence) != sequence
        ):
            if magic == b"OggS" and (end > file_size or end > content_end + _MAX_PAGE_END_ZEROS):
                break
            raise ContainerError(f"the audio is damaged at byte {offset:,}")
        is_chained = is_chained or (has_ended and not next_sequence)
        next_sequence[serial], offset = sequence + 1, end
        if flags & _OGG_END_OF_STREAM:
            has_ended = True
            del next_sequence[serial]
    return is_chained


def _compute_ogg_checksum(page: bytes) -> int:
    """Ogg's CRC-32 is zlib's with reversed bit order and no initial or final inversion."""
    checksum = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int(f"{checksum:032b}"[::-1], 2)


def check_matroska_elements(file: BinaryIO) -> None:
    """Verify that each element starts where the previous one ends. Truncation is accepted.

    Raises:
        ContainerError: If an element's header is invalid.
    """
    content_end, offset = _find_content_end(file), 0
    segment_end = content_end
    while offset < content_end:
        file.seek(offset)
        header = file.read(12)
        if len(header) < 12:
            return
        # The number of leading zero bits gives the length of an ID (to 4) and of a size (to 8).
        id_bytes = 9 - header[0].bit_length()
        size_bytes = 9 - header[id_bytes].bit_length()
        if id_bytes > 4 or size_bytes > 8:
            if offset + id_bytes >= min(content_end, segment_end):
                return
            raise ContainerError(f"the audio is damaged at byte {offset:,}")
        offset += id_bytes + size_bytes
        size = int.from_bytes(header[id_bytes : id_bytes + size_bytes]) % 128**size_bytes
        if header[:id_bytes] == _MATROSKA_SEGMENT:
            segment_end = content_end if size in (0, 128**size_bytes - 1) else offset + size
        elif header[:id_bytes] != _MATROSKA_CLUSTER:
            offset += size


def check_asf_packets(file: BinaryIO) -> None:
    """Verify that no data packet's header is zeroed. Truncation is accepted.

    Raises:
        ContainerError: If one is.
    """
    content_end = _find_content_end(file)
    file.seek(16)
    header_size = min(int.from_bytes(file.read(8), "little"), content_end)
    properties = file.read(header_size).partition(_ASF_FILE_PROPERTIES)[2]
    packet_count = int.from_bytes(properties[40:48], "little")
    packet_size = int.from_bytes(properties[76:80], "little")
    start = header_size + _ASF_DATA_HEADER_BYTES
    for offset in range(start, content_end, packet_size or content_end)[:packet_count]:
        file.seek(offset)
        if not any(file.read(5)):  # the property flags are among these bytes and never zero
            raise ContainerError(f"the audio is damaged at byte {offset:,}")


def check_flac_start(file: BinaryIO, frame_offset: int) -> None:
    """Verify that the first decodable frame, at `frame_offset`, directly follows the metadata.

    Raises:
        ContainerError: If it does not.
    """
    file.seek(0)
    if file.read(4) != b"fLaC":
        return
    while header := file.read(4):
        offset = file.seek(int.from_bytes(header[1:]), os.SEEK_CUR)
        if header[0] & 0x80:  # the last metadata block
            if offset < frame_offset:
                raise ContainerError(f"the audio is damaged at byte {offset:,}")
            return


def _find_content_end(file: BinaryIO) -> int:
    """Return the file's size without trailing zero bytes, such as preallocated space."""
    end = file.seek(0, os.SEEK_END)
    while end:
        start = file.seek(max(end - _SCAN_BYTES, 0))
        if content := file.read(end - start).rstrip(b"\0"):
            return start + len(content)
        end = start
    return 0
