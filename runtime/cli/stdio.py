"""This process's standard streams and terminal, for forwarding to a program."""

import os
import select
import termios
import tty
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import anyio


def is_interactive() -> bool:
    """Return whether all three streams are the terminal, with this process in the foreground."""
    with suppress(OSError):
        return all(map(os.isatty, range(3))) and os.tcgetpgrp(0) == os.getpgrp()
    return False


def get_terminal_size() -> tuple[int, int]:
    columns, rows = os.get_terminal_size(1)
    return rows or 24, columns or 80


async def write_all(descriptor: int, data: bytes) -> None:
    # Use a thread, so that a paused reader such as a pager cannot block the heartbeat.
    await anyio.to_thread.run_sync(_write_blocking, descriptor, data, abandon_on_cancel=True)


def _write_blocking(descriptor: int, data: bytes) -> None:
    remaining = memoryview(data)
    while remaining:
        try:
            remaining = remaining[os.write(descriptor, remaining) :]
        except BlockingIOError:  # A process that shares the stream made it non-blocking.
            select.select([], [descriptor], [])


class Stdin:
    """Standard input, whose reading can be paused while the user answers an approval prompt."""

    def __init__(self) -> None:
        self._saved_mode: list[Any] | None = None
        self._lock = anyio.Lock()
        self._read_scope = anyio.CancelScope()

    async def read(self) -> bytes:
        while True:
            async with self._lock:
                with anyio.CancelScope() as self._read_scope:
                    return await _read_chunk()

    @contextmanager
    def raw_mode(self) -> Iterator[None]:
        self._saved_mode = saved = termios.tcgetattr(0)
        tty.setraw(0, termios.TCSADRAIN)
        try:
            yield
        finally:
            self._saved_mode = None
            _set_terminal_mode(saved)

    @asynccontextmanager
    async def pause_reading(self) -> AsyncIterator[None]:
        self._read_scope.cancel()
        async with self._lock:
            if self._saved_mode:
                _set_terminal_mode(self._saved_mode)
            try:
                yield
            finally:
                if self._saved_mode:
                    tty.setraw(0, termios.TCSADRAIN)


async def _read_chunk() -> bytes:
    try:
        # A regular file is always readable, and the event loop cannot poll one.
        if not select.select([0], [], [], 0)[0]:
            await anyio.wait_readable(0)
        return os.read(0, 1 << 18)
    except OSError:  # The terminal was closed, or this is a background job.
        return b""


def _set_terminal_mode(mode: list[Any]) -> None:
    with suppress(termios.error):  # The terminal was closed.
        termios.tcsetattr(0, termios.TCSADRAIN, mode)
