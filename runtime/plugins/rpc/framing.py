"""Carries messages of up to 80 MiB in the worker protocol's frames, which hold 1 MiB of data.

A message's payload is its encoded JSON followed by its buffers. The first frame has the message's
kind, the sizes of those two parts, and the start of the payload. DATA frames with the rest follow
immediately.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from seamkit.capabilities.errors import InvalidArgument
from seamkit.plugins.rpc.codec import decode_value, encode_value
from seamkit.providers.portable.protocol import frames
from seamkit.providers.portable.protocol.frames import CHUNK_SIZE, Frame, InvalidFrame

MAX_JSON_SIZE = 16 << 20
MAX_BUFFERS_SIZE = 64 << 20


class Message(NamedTuple):
    kind: int
    """A frame kind: CALL, RESULT, ERROR or CANCEL."""
    request_id: int
    value: Any


@dataclass(eq=False, repr=False)
class _PartialMessage:
    kind: int
    request_id: int
    json_size: int
    remaining_size: int
    chunks: list[bytes]


def encode_message(kind: int, request_id: int, value: object) -> bytes:
    """Raise `InvalidArgument` if `value` is too large or contains an unsupported type."""
    json_bytes, buffers = encode_value(value)
    buffers_size = sum(map(len, buffers))
    if len(json_bytes) > MAX_JSON_SIZE or buffers_size > MAX_BUFFERS_SIZE:
        raise InvalidArgument(
            f"a message to or from a confined plugin is limited to {MAX_BUFFERS_SIZE >> 20} MiB of "
            f"text and bytes, and {MAX_JSON_SIZE >> 20} MiB of other values. "
            "Use read_stream or write_stream."
        )
    payload = memoryview(b"".join([json_bytes, *buffers]))
    sizes = [len(json_bytes), buffers_size]
    encoded_frames = [frames.encode(kind, request_id, sizes, payload[:CHUNK_SIZE])]
    for offset in range(CHUNK_SIZE, len(payload), CHUNK_SIZE):
        chunk = payload[offset : offset + CHUNK_SIZE]
        encoded_frames.append(frames.encode(frames.DATA, request_id, None, chunk))
    return b"".join(encoded_frames)


class MessageDecoder:
    """Reassembles messages from a byte stream. It buffers at most one incomplete message."""

    def __init__(self) -> None:
        self._frame_decoder = frames.Decoder()
        self._partial: _PartialMessage | None = None

    def feed(self, data: bytes) -> Iterator[Message]:
        """Yield the messages that `data` completes. Raise `ValueError` if it is malformed."""
        for frame in self._frame_decoder.feed(data):
            if (partial := self._partial) is None:
                partial = self._partial = _start_message(frame)
            elif frame.kind != frames.DATA or frame.call_id != partial.request_id:
                raise InvalidFrame("a frame interrupts an incomplete message")
            chunk = frame.data
            partial.chunks.append(chunk)
            partial.remaining_size -= len(chunk)
            if partial.remaining_size < 0:
                raise InvalidFrame("a message is longer than its declared size")
            if partial.remaining_size == 0:
                self._partial = None
                value = decode_value(b"".join(partial.chunks), partial.json_size)
                yield Message(partial.kind, partial.request_id, value)
            elif len(chunk) != CHUNK_SIZE:  # Many tiny chunks would exhaust memory.
                raise InvalidFrame("a frame other than a message's last is not full")


def _start_message(frame: Frame) -> _PartialMessage:
    try:
        sizes = frame.value
    except RecursionError:
        raise InvalidFrame("a frame's JSON is nested too deeply") from None
    match sizes:
        case [int(json_size), int(buffers_size)] if json_size > 0 and buffers_size >= 0:
            if json_size > MAX_JSON_SIZE or buffers_size > MAX_BUFFERS_SIZE:
                raise InvalidFrame("a message is too large")
            payload_size = json_size + buffers_size
            return _PartialMessage(frame.kind, frame.call_id, json_size, payload_size, [])
    raise InvalidFrame("the first frame of a message does not declare its sizes")
