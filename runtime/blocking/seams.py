"""Blocking counterparts of the seams. A test checks that they match the Protocols."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Self, Unpack

import anyio.to_thread

from seamkit.blocking.bridge import BlockingWrapper, make_blocking, make_blocking_factory
from seamkit.capabilities.fs import FileSystem, StrPath, WriteResult
from seamkit.capabilities.llm_seam import LLM
from seamkit.capabilities.shell import Job, Session, Shell
from seamkit.capabilities.subprocess import Output, Process, Subprocess
from seamkit.providers.portable.protocol.frames import CHUNK_SIZE
lazy from seamkit.capabilities.llm import Event, Messages, Options
lazy from seamkit.providers.seams.filesystem.contents import ByteChunks, coerce_bytes


class SyncFileSystem(BlockingWrapper[FileSystem]):
    read_bytes = make_blocking(FileSystem.read_bytes)
    read_text = make_blocking(FileSystem.read_text)
    read_lines = make_blocking(FileSystem.read_lines)
    write_bytes = make_blocking(FileSystem.write_bytes)
    write_text = make_blocking(FileSystem.write_text)
    edit = make_blocking(FileSystem.edit)
    stat = make_blocking(FileSystem.stat)
    exists = make_blocking(FileSystem.exists)
    list = make_blocking(FileSystem.list)
    mkdir = make_blocking(FileSystem.mkdir)
    remove = make_blocking(FileSystem.remove)
    move = make_blocking(FileSystem.move)
    glob = make_blocking(FileSystem.glob)
    grep = make_blocking(FileSystem.grep)
    upload = make_blocking(FileSystem.upload)
    download = make_blocking(FileSystem.download)

    @contextmanager
    def read_stream(self, path: StrPath) -> Iterator[Iterator[bytes]]:
        with self.portal.wrap_async_context_manager(self.inner.read_stream(path)) as chunks:
            yield self.iterate_on_loop(chunks)

    def write_stream(self, path: StrPath, chunks: ByteChunks) -> WriteResult:
        source = _ThreadedIterator(chunks) if isinstance(chunks, Iterable) else chunks
        return self.run_on_loop(partial(self.inner.write_stream, path, source))


class _ThreadedIterator:
    """Iterates in a worker thread, because `chunks` may block or call the sandbox."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = map(coerce_bytes, chunks)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if data := await anyio.to_thread.run_sync(self._read_batch, abandon_on_cancel=True):
            return data
        raise StopAsyncIteration

    def _read_batch(self) -> bytes:
        batch, size = [], 0
        while size < CHUNK_SIZE and (chunk := next(self._chunks, None)) is not None:
            batch.append(chunk)
            size += len(chunk)
        return b"".join(batch)


class SyncProcess(BlockingWrapper[Process]):
    write = make_blocking(Process.write)
    close_stdin = make_blocking(Process.close_stdin)
    resize = make_blocking(Process.resize)
    send_signal = make_blocking(Process.send_signal)
    kill = make_blocking(Process.kill)
    wait = make_blocking(Process.wait)
    close = make_blocking(Process.aclose)

    def output(self) -> Iterator[Output]:
        return self.iterate_on_loop(self.inner.output())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


class SyncSubprocess(BlockingWrapper[Subprocess]):
    run = make_blocking(Subprocess.run)
    spawn = make_blocking_factory(SyncProcess, Subprocess.spawn)


class SyncJob(BlockingWrapper[Job]):
    read = make_blocking(Job.read)
    write = make_blocking(Job.write)
    close_stdin = make_blocking(Job.close_stdin)
    send_signal = make_blocking(Job.send_signal)
    kill = make_blocking(Job.kill)
    wait = make_blocking(Job.wait)
    wait_for_exit = make_blocking(Job.wait_for_exit)

    @property
    def command(self) -> str:
        return self.inner.command

    @property
    def running(self) -> bool:
        return self.inner.running


class SyncSession(BlockingWrapper[Session]):
    run = make_blocking(Session.run)
    start = make_blocking_factory(SyncJob, Session.start)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.run_on_loop(self.inner.__aexit__)


class SyncShell(BlockingWrapper[Shell]):
    run = make_blocking(Shell.run)
    start = make_blocking_factory(SyncJob, Shell.start)

    def session(self) -> SyncSession:
        return SyncSession(self.portal, self.inner.session())


class SyncLLM(BlockingWrapper[LLM]):
    complete = make_blocking(LLM.complete)

    @contextmanager
    def stream(self, messages: Messages, **options: Unpack[Options]) -> Iterator[Iterator[Event]]:
        stream = self.inner.stream(messages, **options)
        with self.portal.wrap_async_context_manager(stream) as events:
            yield self.iterate_on_loop(aiter(events))
