"""Helpers for testing a provider in isolation, with a small program instead of the worker."""

from pathlib import Path

import anyio

from seamkit.capabilities.provider import Launch

ECHO_PROGRAM = (
    "import os\nwhile data := os.read(0, 65536): open(1, 'wb', closefd=False).write(data)"
)


def build_launch(program=ECHO_PROGRAM, **fields):
    return Launch("0123abcd", ("-I", "-S", "-c", program), Path("/nonexistent"), **fields)


async def receive_bytes(link, count):
    """Return at least `count` bytes, or fewer if the link ends."""
    data = bytearray()
    while len(data) < count and (chunk := await link.receive()):
        data += chunk
    return bytes(data)


async def send_and_receive(link, data):
    async with anyio.create_task_group() as group:
        group.start_soon(link.send, data)
        return await receive_bytes(link, len(data))
