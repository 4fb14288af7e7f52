"""A confined plugin's `ctx`. The host authorizes and performs each call.

A proxy class gets a generated stub for each method in `INTERFACES` that it does not define.
"""

import asyncio
import itertools
import os
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self, cast

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import InvalidArgument, SeamkitError
from seamkit.capabilities.fs import FileSystem, StrPath
from seamkit.capabilities.llm import Message, ToolSpec
from seamkit.capabilities.subprocess import Completed, Output
from seamkit.plugins.rpc.interface import INTERFACES, SEAM_PROTOCOLS, CallStyle, RemoteMethod
from seamkit.plugins.rpc.messages import CallMethod, EndOfStream, Initialize
from seamkit.plugins.rpc.peer import MAX_CONCURRENT_REQUESTS, Peer
from seamkit.providers.portable.protocol.frames import CHUNK_SIZE

PROXY_CLASSES: dict[str, type[Proxy]] = {}
"""By interface name."""


class HostConnection:
    """The state that all the proxies share."""

    def __init__(self, peer: Peer) -> None:
        self.peer = peer
        self.ids = itertools.count(1)
        self.callbacks: dict[int, Callable[..., Awaitable[object]]] = {}
        self.exited_job_ids: set[int] = set()
        self.released_handles: list[tuple[str, int]] = []
        # Half the limit, because the host counts a cancelled request until its cleanup ends.
        self.request_slots = asyncio.Semaphore(MAX_CONCURRENT_REQUESTS // 2)

    @contextmanager
    def register_callback(self, function: Callable[..., Awaitable[object]]) -> Iterator[int]:
        callback_id = next(self.ids)
        self.callbacks[callback_id] = function
        try:
            yield callback_id
        finally:
            del self.callbacks[callback_id]


def create_context(connection: HostConnection, request: Initialize) -> Context:
    seams: dict[str, Any] = {name: PROXY_CLASSES[name](connection) for name in SEAM_PROTOCOLS}
    return Context(**seams, workspace=request.workspace, tmp=request.tmp, secrets=request.secrets)


class Proxy:
    _interface: ClassVar[str]

    def __init_subclass__(cls, *, interface: str) -> None:
        cls._interface = interface
        PROXY_CLASSES[interface] = cls
        for name, method in INTERFACES[interface].items():
            if name not in vars(cls):
                setattr(cls, name, _generate_stub(method))

    def __init__(self, connection: HostConnection, object_id: int = 0) -> None:
        self._connection, self._object_id = connection, object_id

    def __del__(self) -> None:
        self._release_handle()

    def _release_handle(self) -> None:
        self._connection.released_handles.append((self._interface, self._object_id))

    def _convert_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Override this to convert arguments to the types that the codec supports."""
        return arguments

    def _record_arguments(self, arguments: dict[str, Any]) -> None:
        """Override this to keep arguments of the call that created the remote object."""

    async def _call_method(
        self, method: str, arguments: dict[str, Any], callback_id: int | None = None
    ) -> Any:
        connection = self._connection
        async with connection.request_slots:
            released, connection.released_handles = connection.released_handles, []
            return await connection.peer.send_request(
                CallMethod(
                    self._interface, self._object_id, method, arguments, callback_id, released
                )
            )

    @asynccontextmanager
    async def _open_stream(
        self, method: str, arguments: dict[str, Any]
    ) -> AsyncIterator[_StreamIterator]:
        items = _StreamIterator()
        with self._connection.register_callback(items.queue.put) as callback_id:
            call = partial(self._call_method, method, arguments, callback_id)
            task = asyncio.create_task(items.run_call(call))
            try:
                await anext(items)  # The first item only signals that the stream is open.
                yield items
            finally:
                task.cancel()


class _StreamIterator:
    def __init__(self) -> None:
        self.queue: asyncio.Queue[object] = asyncio.Queue(1)
        self._is_exhausted = False

    async def run_call(self, call: Callable[[], Awaitable[object]]) -> None:
        """Await the call whose callback fills the queue, and then enqueue its outcome."""
        try:
            await call()
            await self.queue.put(StopAsyncIteration())
        except Exception as error:
            await self.queue.put(error)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        if self._is_exhausted:
            raise StopAsyncIteration
        if isinstance(item := await self.queue.get(), Exception):
            self._is_exhausted = True
            raise item
        return item


def _generate_stub(method: RemoteMethod) -> Callable[..., Any]:
    def bind_arguments(proxy: Proxy, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        method.signature.bind(*args, **kwargs)  # Raises TypeError as a local call would.
        positional = dict(zip(method.signature.parameters, args, strict=False))
        return proxy._convert_arguments(positional | kwargs)

    async def call_method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        arguments = bind_arguments(self, args, kwargs)
        result = await self._call_method(method.name, arguments)
        if not method.result_interface:
            return result
        proxy = PROXY_CLASSES[method.result_interface](self._connection, result)
        proxy._record_arguments(arguments)
        return proxy

    def open_stream(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        return self._open_stream(method.name, bind_arguments(self, args, kwargs))

    match method.style:
        case CallStyle.VALUE | CallStyle.HANDLE:
            return call_method
        case CallStyle.OUTPUT_STREAM:
            return open_stream
    raise TypeError(f"the proxy must define {method.name}, whose style is {method.style.name}")


class SubprocessProxy(Proxy, interface="subprocess"):
    pass


class ProcessProxy(Proxy, interface="process"):
    def __init__(self, connection: HostConnection, object_id: int) -> None:
        super().__init__(connection, object_id)
        self._pending_read: asyncio.Task[Output | None] | None = None
        self._unread = {"stdout": b"", "stderr": b""}

    def output(self) -> Self:
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        if not self._pending_read:
            self._pending_read = asyncio.create_task(self._call_method("output", {}))
        # Shielded, so that cancelling the reader loses no output.
        output = await asyncio.shield(self._pending_read)
        self._pending_read = None
        if output is None:
            raise StopAsyncIteration
        return output

    async def wait(self) -> Completed:
        # Output that was fetched for a cancelled reader counts as unread.
        if self._pending_read and (output := await anext(self, None)):
            self._unread[output.stream] += output.data
        result: Completed = await self._call_method("wait", {})
        stdout, stderr = self._unread.values()
        return replace(result, stdout=stdout + result.stdout, stderr=stderr + result.stderr)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.shield(self._call_method("aclose", {}))


class ShellProxy(Proxy, interface="shell"):
    def session(self) -> SessionProxy:
        return SessionProxy(self._connection, next(self._connection.ids))


class SessionProxy(Proxy, interface="session"):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._release_handle()


class JobProxy(Proxy, interface="job"):
    _command: str

    @property
    def command(self) -> str:
        return self._command

    @property
    def running(self) -> bool:
        return self._object_id not in self._connection.exited_job_ids

    def _record_arguments(self, arguments: dict[str, Any]) -> None:
        self._command = arguments["command"]

    async def _call_method(
        self, method: str, arguments: dict[str, Any], callback_id: int | None = None
    ) -> Any:
        result = await super()._call_method(method, arguments)
        # The host's JobExited request may arrive after this response.
        if method in ("kill", "wait", "wait_for_exit") or (method == "read" and result.result):
            self._connection.exited_job_ids.add(self._object_id)
        return result


class LLMProxy(Proxy, interface="llm"):
    def _convert_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(messages := arguments["messages"], str):
            messages = [
                message if isinstance(message, Message) else Message.from_json(message)
                for message in messages
            ]
        tools = [ToolSpec.from_tool(tool) for tool in arguments.get("tools") or ()]
        return arguments | {"messages": messages, "tools": tools}


class FileSystemProxy(Proxy, interface="fs"):
    async def write_stream(
        self, path: StrPath, chunks: AsyncIterable[bytes] | Iterable[bytes]
    ) -> Any:
        iterator = aiter(chunks) if isinstance(chunks, AsyncIterable) else _iterate_async(chunks)
        iterator_errors: list[Exception] = []

        async def get_next_chunk() -> object:
            try:
                return await anext(iterator)
            except StopAsyncIteration:
                return EndOfStream()
            except Exception as error:
                iterator_errors.append(error)
                raise

        with self._connection.register_callback(get_next_chunk) as callback_id:
            try:
                return await self._call_method("write_stream", {"path": path}, callback_id)
            except SeamkitError as error:  # The iterator's exception lost its type in transit.
                raise iterator_errors[0] if iterator_errors else error from None

    async def upload(self, source: StrPath, destination: StrPath) -> None:
        await _upload_tree(cast(FileSystem, self), source, destination)

    async def download(self, source: StrPath, destination: StrPath) -> None:
        await _download_tree(cast(FileSystem, self), source, Path(destination))


async def _upload_tree(fs: FileSystem, source: StrPath, destination: StrPath) -> None:
    """This process opens the host's files itself, so the kernel enforces its grant."""
    if os.path.isdir(source):
        await fs.mkdir(destination)
        for path in sorted(Path(source).iterdir()):
            if path.is_symlink() or path.is_fifo():
                raise _create_file_type_error(path)
            await _upload_tree(fs, path, os.path.join(destination, path.name))
        return
    with open(source, "rb") as file:
        await fs.write_stream(destination, iter(partial(file.read, CHUNK_SIZE), b""))


async def _download_tree(fs: FileSystem, source: StrPath, destination: Path) -> None:
    info = await fs.stat(source)
    if info.kind == "directory":
        destination.mkdir(parents=True, exist_ok=True)
        for entry in await fs.list(source):
            if entry.kind not in ("file", "directory"):
                raise _create_file_type_error(entry.path)
            await _download_tree(fs, os.path.join(source, entry.name), destination / entry.name)
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = destination.with_name(f".seamkit-{os.urandom(8).hex()}")
    try:
        async with fs.read_stream(source) as chunks:
            with temporary_path.open("xb") as file:
                async for chunk in chunks:
                    file.write(chunk)
        temporary_path.chmod(info.mode & 0o777)
        temporary_path.replace(destination)
    finally:
        temporary_path.unlink(missing_ok=True)


def _create_file_type_error(path: StrPath) -> InvalidArgument:
    return InvalidArgument(f"a confined plugin copies only files and directories, not {path}")


async def _iterate_async(chunks: Iterable[bytes]) -> AsyncIterator[bytes]:
    for chunk in chunks:
        yield chunk
