"""The wire format, for both ends: a fixed header, then JSON, then raw bytes."""

from __future__ import annotations

import json
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HEADER = struct.Struct(">BBHIII")
"""The kind, stream id, compartment id, call id, size of the JSON and size of the raw bytes."""

CALL, RESULT, ERROR, DATA, END, CREDIT, CONTROL, CANCEL, NOTICE, PING = range(1, 11)

SUPERVISOR_ID = 0
"""The compartment id of a call that the supervisor handles itself."""

HAS_CHILD_PROCESSES = 2
"""A flag in the stream id of an executor's last frame: the command left child processes running,
so the executor accepts no further call."""

REPORTS_CHANGES = 1
"""A flag in the stream id of a CALL frame: the supervisor reports the workspace's changes before
it forwards the call's last frame."""

MAX_JSON_SIZE = 4 << 20
MAX_DATA_SIZE = 1 << 20
CHUNK_SIZE = 1 << 18
WINDOW = 1 << 19
"""The bytes that a stream may send before its reader has consumed any."""
CHUNK_COST = 128
"""Charged against the window for each chunk, so that tiny chunks cannot fill memory."""

_HEADER_SIZE = HEADER.size
_MAX_OPERATION_NAME_LENGTH = 64

_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode_json = json.JSONDecoder().raw_decode


class InvalidFrame(ValueError):
    pass


def encode(
    kind: int,
    call_id: int = 0,
    value: object = None,
    data: bytes | memoryview = b"",
    stream_id: int = 0,
    compartment_id: int = SUPERVISOR_ID,
) -> bytes:
    text = b"" if value is None else _encode_json(value).encode()
    if len(text) > MAX_JSON_SIZE or len(data) > MAX_DATA_SIZE:
        raise InvalidFrame(f"a message of {len(text) + len(data)} bytes exceeds the limit of 4 MiB")
    header = HEADER.pack(kind, stream_id, compartment_id, call_id, len(text), len(data))
    return b"".join((header, text, data))


class Frame:
    """A view of one frame. The supervisor forwards `raw` without parsing its JSON."""

    __slots__ = ("_data_offset", "call_id", "compartment_id", "kind", "raw", "stream_id")

    def __init__(
        self,
        kind: int,
        stream_id: int,
        compartment_id: int,
        call_id: int,
        data_offset: int,
        raw: memoryview,
    ) -> None:
        self.kind = kind
        self.stream_id = stream_id
        self.compartment_id = compartment_id
        self.call_id = call_id
        self.raw = raw
        self._data_offset = data_offset

    @property
    def value(self) -> Any:
        if self._data_offset == _HEADER_SIZE:
            return None
        return _decode_json(str(self.raw[_HEADER_SIZE : self._data_offset], "ascii"))[0]

    @property
    def data(self) -> bytes:
        return bytes(self.raw[self._data_offset :])

    @property
    def operation_name(self) -> str:
        """The name in a CALL frame's JSON, which is [name, request]. The request is not parsed."""
        prefix = bytes(self.raw[_HEADER_SIZE : _HEADER_SIZE + _MAX_OPERATION_NAME_LENGTH])
        return prefix.split(b'"', 2)[1].decode()


class Decoder:
    """Splits a byte stream into frames. It buffers at most one incomplete frame."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self._required_size = 0

    def feed(self, data: bytes | bytearray) -> list[Frame]:
        if self._buffer:
            self._buffer += data
            if len(self._buffer) < self._required_size:
                return []
            data, self._buffer = self._buffer, bytearray()
        frames = []
        remaining = memoryview(data)
        while remaining:
            size = _HEADER_SIZE
            if len(remaining) >= size:
                kind, stream_id, compartment_id, call_id, json_size, data_size = HEADER.unpack_from(
                    remaining
                )
                if (
                    not CALL <= kind <= PING
                    or json_size > MAX_JSON_SIZE
                    or data_size > MAX_DATA_SIZE
                ):
                    raise InvalidFrame(f"a frame of kind {kind} and {json_size + data_size} bytes")
                data_offset = size + json_size
                size = data_offset + data_size
                if len(remaining) >= size:
                    raw = remaining[:size]
                    frames.append(Frame(kind, stream_id, compartment_id, call_id, data_offset, raw))
                    remaining = remaining[size:]
                    continue
            self._buffer, self._required_size = bytearray(remaining), size
            break
        return frames
