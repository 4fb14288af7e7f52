"""Lines of base64 over a link that is not 8-bit clean."""

import binascii

from seamkit.capabilities.provider import Link, Place

BYTES_PER_LINE = 48 << 10
MAX_LINE_SIZE = 16 << 20
MAX_UNDECODED_SIZE = 2048


class PrintableLink:
    """The first send is the worker's first stage, which is ASCII and is not encoded."""

    ARGUMENT = "printable"
    """Append it to `Launch.arguments`, so that the worker uses the same encoding."""

    def __init__(self, inner: Link) -> None:
        self._inner = inner
        self._has_sent_first_stage = False
        self._partial_line = bytearray()
        self._undecoded_output = b""

    @property
    def place(self) -> Place:
        return self._inner.place

    def send_nowait(self, data: bytes) -> int:
        return 0  # A partially sent line has no equivalent count of input bytes.

    async def send(self, data: bytes) -> None:
        encoded = _encode_lines(data) if self._has_sent_first_stage else data
        self._has_sent_first_stage = True
        await self._inner.send(encoded)

    async def receive(self) -> bytes:
        while len(self._partial_line) <= MAX_LINE_SIZE and (chunk := await self._inner.receive()):
            self._partial_line += chunk
            if b"\n" in chunk:
                *lines, self._partial_line = self._partial_line.split(b"\n")
                if data := b"".join(map(self._decode_line, lines)):
                    return data
        return b""

    async def diagnose(self) -> str:
        output = (self._undecoded_output + self._partial_line[:MAX_UNDECODED_SIZE]).decode(
            errors="replace"
        )
        return f"{output.strip()}\n{await self._inner.diagnose()}".strip()

    async def aclose(self) -> None:
        await self._inner.aclose()

    def _decode_line(self, line: bytearray) -> bytes:
        try:
            return binascii.a2b_base64(line.rstrip(b"\r"), strict_mode=True)
        except binascii.Error:
            self._undecoded_output = (self._undecoded_output + line + b"\n")[-MAX_UNDECODED_SIZE:]
            return b""


def _encode_lines(data: bytes) -> bytes:
    view = memoryview(data)
    offsets = range(0, len(view), BYTES_PER_LINE)
    return b"".join(
        binascii.b2a_base64(view[offset : offset + BYTES_PER_LINE]) for offset in offsets
    )
