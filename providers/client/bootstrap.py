"""Turns a bare Python in the target into the worker, by sending it the code.

`providers.worker.bootstrap` is the other end, and describes the exchange.
"""

import importlib.util
from contextlib import suppress
from functools import cache
from pathlib import Path

from seamkit.capabilities.errors import ProviderError
from seamkit.capabilities.provider import Launch, Link
from seamkit.providers.client.bundle import (
    build_bytecode_bundle,
    build_source_bundle,
    has_host_bytecode,
)
from seamkit.providers.client.decoding import ProtocolError
from seamkit.providers.worker import bootstrap as first_stage
lazy from seamkit.providers.client.bytecode_cache import BytecodeCache, CachedBytecode

MAX_LOGIN_OUTPUT_SIZE = 1 << 16
MAX_BYTECODE_SIZE = 4 << 20

_SHELL_GUARD = (
    b'"exec" "echo" "A login script started another shell. Let it do so only on a terminal."\n'
)
"""A docstring to Python. It stops a shell, which would otherwise run each line as a command."""


@cache
def _read_first_stage() -> bytes:
    _, _, after_docstring = Path(first_stage.__file__).read_bytes().split(b'"""', 2)
    return _SHELL_GUARD + after_docstring


def get_python_arguments() -> tuple[str, ...]:
    # One line without quotes or backslashes is parsed alike by every login shell.
    loader = f"import sys;exec(sys.stdin.buffer.read({len(_read_first_stage())}))"
    return ("-I", "-S", "-X", "utf8", "-c", loader)


def open_bytecode_cache(launch: Launch, link: Link) -> BytecodeCache | None:
    """Return the cache for the target of `link`, or None if no bytecode may be cached for it."""
    place = link.place
    # With the container profile, commands can modify a target that outlives the sandbox.
    if place.identity is None or (launch.disposable and not place.container):
        return None
    return BytecodeCache(launch, place, build_source_bundle())


async def start_worker(link: Link, bytecode_cache: BytecodeCache | None = None) -> None:
    with suppress(OSError):  # If the target has already exited, its output explains why.
        await link.send(_read_first_stage())
    # This work overlaps with the start of the target's Python.
    cached = bytecode_cache.load() if bytecode_cache else None
    if cached is None and has_host_bytecode():
        build_bytecode_bundle()
    try:
        magic_number = await _receive_greeting(link)
        if magic_number == importlib.util.MAGIC_NUMBER:
            await _send_bundle(link, first_stage.BYTECODE, build_bytecode_bundle())
        elif cached and cached.magic_number == magic_number:
            await _send_bundle(link, first_stage.BYTECODE, cached.bundle)
        elif bytecode_cache and bytecode_cache.is_writable:
            await _send_bundle(link, first_stage.SOURCE_TO_CACHE, build_source_bundle())
            bytecode_cache.store(CachedBytecode(magic_number, await _receive_bytecode(link)))
        else:
            await _send_bundle(link, first_stage.SOURCE, build_source_bundle())
    except OSError:
        raise await _create_start_error(link) from None


async def _send_bundle(link: Link, bundle_format: bytes, bundle: bytes) -> None:
    await link.send(first_stage.build_packet(bundle_format + bundle))


async def _receive_greeting(link: Link) -> bytes:
    """Skip what a login shell prints, and return the target's bytecode magic number."""
    output = b""
    magic_length = len(importlib.util.MAGIC_NUMBER)
    while len(magic_number := output.partition(first_stage.GREETING_MARKER)[2]) < magic_length:
        data = await link.receive() if len(output) < MAX_LOGIN_OUTPUT_SIZE else b""
        if not data:
            raise await _create_start_error(link, output)
        output += data
    return magic_number[:magic_length]


async def _receive_bytecode(link: Link) -> bytes:
    """Return the body of the first stage's packet. The worker sends nothing more until called."""
    packet, prefix_length = bytearray(), first_stage.SIZE_PREFIX_LENGTH
    size = 0
    while len(packet) < prefix_length + size:
        if not (data := await link.receive()):
            raise await _create_start_error(link)
        packet += data
        size = int.from_bytes(packet[:prefix_length])
        if size > MAX_BYTECODE_SIZE:
            raise ProtocolError(size, f"at most {MAX_BYTECODE_SIZE} bytes of bytecode")
    return bytes(packet[prefix_length : prefix_length + size])


async def _create_start_error(link: Link, stdout: bytes = b"") -> ProviderError:
    output = f"{stdout[-500:].decode(errors='replace')} {await link.diagnose()}".strip()
    if not output:
        return ProviderError(
            "the worker did not start in the target, and printed nothing. The command that "
            "reaches the target must pass its stdin on, as `docker exec -i` does."
        )
    return ProviderError(
        f"the worker did not start in the target ({' '.join(output.split())}). If it was reached, "
        "the target needs Python 3.8 or later: install it, or set provider.python to its path."
    )
