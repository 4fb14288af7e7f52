"""`box.fs`, `box.subprocess`, `box.shell` and `box.llm`: seams that stay valid across a swap.

Each call passes the swap barrier, and is then forwarded to the current deployment's seam. A method
takes its signature from the Protocol, and mypy reports one that is missing.
"""

import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, Concatenate, Self

from seamkit.capabilities.errors import ProviderError
from seamkit.capabilities.fs import FileSystem
from seamkit.capabilities.llm_seam import LLM
from seamkit.capabilities.shell import Session, Shell
from seamkit.capabilities.subprocess import Subprocess
from seamkit.core.barrier import ActiveCall, SwapBarrier


class Forwarder[Seam]:
    def __init__(self, barrier: SwapBarrier, get_seam: Callable[[], Seam]) -> None:
        self._barrier, self._get_seam = barrier, get_seam


def forward_call[**P, R](
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]:
    name = method.__name__

    @functools.wraps(method)
    async def call(self: Forwarder[Any], /, *args: P.args, **kwargs: P.kwargs) -> R:
        async with ActiveCall(self._barrier):
            result: R = await getattr(self._get_seam(), name)(*args, **kwargs)
            return result

    return call


def forward_stream[**P, R](
    method: Callable[Concatenate[Any, P], AbstractAsyncContextManager[R]],
) -> Callable[Concatenate[Any, P], AbstractAsyncContextManager[R]]:
    """Forward a method that returns a context manager. The call is active until its block ends."""
    name = method.__name__

    @asynccontextmanager
    async def open_stream(
        self: Forwarder[Any], /, *args: P.args, **kwargs: P.kwargs
    ) -> AsyncIterator[R]:
        async with (
            ActiveCall(self._barrier),
            getattr(self._get_seam(), name)(*args, **kwargs) as stream,
        ):
            yield stream

    return functools.wraps(method)(open_stream)


class ForwardingFileSystem(Forwarder[FileSystem]):
    read_bytes = forward_call(FileSystem.read_bytes)
    read_text = forward_call(FileSystem.read_text)
    read_lines = forward_call(FileSystem.read_lines)
    read_stream = forward_stream(FileSystem.read_stream)
    write_bytes = forward_call(FileSystem.write_bytes)
    write_text = forward_call(FileSystem.write_text)
    write_stream = forward_call(FileSystem.write_stream)
    edit = forward_call(FileSystem.edit)
    stat = forward_call(FileSystem.stat)
    exists = forward_call(FileSystem.exists)
    list = forward_call(FileSystem.list)
    mkdir = forward_call(FileSystem.mkdir)
    remove = forward_call(FileSystem.remove)
    move = forward_call(FileSystem.move)
    glob = forward_call(FileSystem.glob)
    grep = forward_call(FileSystem.grep)
    upload = forward_call(FileSystem.upload)
    download = forward_call(FileSystem.download)


class ForwardingSubprocess(Forwarder[Subprocess]):
    run = forward_call(Subprocess.run)
    spawn = forward_call(Subprocess.spawn)


class ForwardingLLM(Forwarder[LLM]):
    complete = forward_call(LLM.complete)
    stream = forward_stream(LLM.stream)


class ForwardingShell(Forwarder[Shell]):
    run = forward_call(Shell.run)
    start = forward_call(Shell.start)

    def session(self) -> Session:
        shell = self._get_seam()
        session = shell.session()

        def get_session() -> Session:
            if self._get_seam() is not shell:
                raise ProviderError("a swap ended this shell session. Open a new session.")
            return session

        return PinnedSession(self._barrier, get_session)


class PinnedSession(Forwarder[Session]):
    """Fails after a swap: in an unexpected working directory, a command could destroy data."""

    run = forward_call(Session.run)
    start = forward_call(Session.start)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        with suppress(ProviderError):
            await self._get_seam().__aexit__(*exc_info)
