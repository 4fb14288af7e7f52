"""The Pydantic AI workspace capability and its backend."""

import copy
import operator
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any, Self

import anyio
from pydantic import BaseModel

from seamkit.capabilities.errors import (
    ConnectionLost,
    Denied,
    FileError,
    InvalidArgument,
    NoPermission,
    ProviderError,
    require_extra,
)
from seamkit.capabilities.fs import FileInfo
from seamkit.consumers.backends.errors import (
    capture_start_failure,
    create_failure_result,
    format_error,
    is_fatal_error,
)
from seamkit.consumers.backends.output import TIMEOUT_MESSAGE, format_output, sanitize_text
from seamkit.consumers.backends.protocols import AsyncSandbox, require_async_sandbox
from seamkit.consumers.loops import SandboxLoop

with require_extra("pydantic-ai"):
    from pydantic_ai import RunContext
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import ToolFailed
    from pydantic_ai.workspaces import (
        CommandResult,
        FileEntry,
        WorkspaceCommand,
        WorkspaceOutputLimitError,
        WorkspaceRef,
        WorkspaceTimeoutError,
        WorkspaceUnavailableError,
    )
    from pydantic_ai.workspaces.protocol import validate_timeout

PROVIDER_NAME = "seamkit"

type SandboxFactory = Callable[[], Awaitable[AsyncSandbox]]


class PydanticAIWorkspace(AbstractCapability[Any]):
    """A capability that makes a sandbox the `ctx.workspace` of an agent's runs.

    If `source` is a sandbox, every run uses it. If it is a function that starts one, each
    conversation starts a sandbox on first use, which stays open until `destroy` or `aclose`.
    """

    def __init__(self, source: AsyncSandbox | SandboxFactory) -> None:
        require_async_sandbox(source)
        self._source = source
        self._sandboxes: dict[str, AsyncSandbox] = {} if callable(source) else {source.id: source}

    def backend(self, ref: WorkspaceRef | None = None) -> SandboxWorkspaceBackend:
        if ref is None and not callable(self._source):
            ref = WorkspaceRef(provider=PROVIDER_NAME, id=self._source.id)
        return SandboxWorkspaceBackend(self._sandboxes, self._source, ref)

    async def destroy(self, ref: WorkspaceRef) -> None:
        if sandbox := self._sandboxes.pop(ref.id, None):
            await sandbox.aclose()

    async def aclose(self) -> None:
        """Close the sandboxes that this capability started."""
        async with AsyncExitStack() as exit_stack:
            while callable(self._source) and self._sandboxes:
                exit_stack.push_async_callback(self._sandboxes.popitem()[1].aclose)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_workspace(
        self, ctx: RunContext[Any], *, ref: WorkspaceRef | None
    ) -> SandboxWorkspaceBackend | None:
        return self.backend(ref) if ref is None or ref.provider == PROVIDER_NAME else None

    async def on_tool_execute_error(
        self, ctx: RunContext[Any], *, error: Exception, **kwargs: Any
    ) -> Any:
        """Convert an error that the model can recover from to a failed tool result."""
        recoverable = ConnectionLost | Denied | FileError | InvalidArgument
        if isinstance(error, recoverable | WorkspaceTimeoutError | WorkspaceOutputLimitError):
            raise ToolFailed(self._sanitize_value(ctx, format_error(error))) from error
        raise error

    async def after_tool_execute(self, ctx: RunContext[Any], *, result: Any, **kwargs: Any) -> Any:
        """Redact `result`. `read_bytes` does not redact, so that an edit preserves secrets."""
        return self._sanitize_value(ctx, result)

    def _sanitize_value(self, ctx: RunContext[Any], value: Any) -> Any:
        ref = ctx.workspace.ref
        sandbox = self._sandboxes.get(ref.id) if ref else None
        return _map_strings(value, partial(sanitize_text, sandbox)) if sandbox else value


class SandboxWorkspaceBackend:
    """An implementation of the `WorkspaceBackend` protocol for one sandbox."""

    def __init__(
        self,
        sandboxes: dict[str, AsyncSandbox],
        source: AsyncSandbox | SandboxFactory,
        ref: WorkspaceRef | None,
    ) -> None:
        self.ref = ref
        self._sandboxes = sandboxes
        self._source = source
        self._start_lock = anyio.Lock()

    async def working_dir(self) -> str:
        async with self._use_sandbox() as sandbox:
            return sandbox.layout.workspace

    async def run(
        self,
        command: WorkspaceCommand,
        *,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        return await self.run_in_directory(command, cwd=".", shell=shell, env=env, timeout=timeout)

    async def run_in_directory(
        self,
        command: WorkspaceCommand,
        *,
        cwd: str,
        shell: bool = False,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        validate_timeout(timeout)
        if isinstance(command, str) != shell:
            raise TypeError("pass a string with shell=True, or a sequence with shell=False")
        async with self._use_sandbox() as sandbox:
            try:
                result = await capture_start_failure(
                    sandbox.shell.run(command, cwd=cwd, env=env, timeout=timeout)
                    if isinstance(command, str)
                    else sandbox.subprocess.run(command, cwd=cwd, env=env, timeout=timeout)
                )
            except NoPermission as error:
                result = create_failure_result(error)
        stdout, stderr = format_output(sandbox, result)
        if result.timed_out:
            raise WorkspaceTimeoutError(TIMEOUT_MESSAGE, stdout=stdout, stderr=stderr)
        if result.truncated:
            limit = max(len(result.stdout), len(result.stderr))
            message = f"the command's output exceeds {limit:,} bytes. Redirect it to a file."
            raise WorkspaceOutputLimitError(message, limit=limit, stdout=stdout, stderr=stderr)
        return CommandResult(exit_code=result.status, stdout=stdout, stderr=stderr)

    async def read_bytes(self, path: str) -> bytes:
        async with self._use_sandbox() as sandbox:
            return await sandbox.fs.read_bytes(path)

    async def write_bytes(self, path: str, data: bytes) -> None:
        async with self._use_sandbox() as sandbox:
            await sandbox.fs.write_bytes(path, data)

    async def stat(self, path: str) -> FileEntry:
        async with self._use_sandbox() as sandbox:
            return _convert_entry(path, await sandbox.fs.stat(path))

    async def list_dir(self, path: str) -> Sequence[FileEntry]:
        async with self._use_sandbox() as sandbox:
            return [
                _convert_entry(
                    posixpath.join(path, info.name), await _follow_symlink(sandbox, info)
                )
                for info in await sandbox.fs.list(path)
            ]

    async def make_dir(self, path: str) -> None:
        async with self._use_sandbox() as sandbox:
            await sandbox.fs.mkdir(path)

    async def remove(self, path: str) -> None:
        async with self._use_sandbox() as sandbox:
            await sandbox.fs.remove(path, recursive=True)

    async def move(self, src: str, dst: str) -> None:
        async with self._use_sandbox() as sandbox:
            await sandbox.fs.move(src, dst)

    async def exists(self, path: str) -> bool:
        async with self._use_sandbox() as sandbox:
            return await sandbox.fs.exists(path)

    async def realpath(self, path: str) -> str:
        async with self._use_sandbox() as sandbox:
            _, real_path = await sandbox.locate(path)
            return real_path

    @asynccontextmanager
    async def _use_sandbox(self) -> AsyncIterator[AsyncSandbox]:
        """Yield the sandbox, starting it if necessary, and translate fatal errors."""
        sandbox_id = (self.ref or await self._ensure_started()).id
        sandbox = self._sandboxes.get(sandbox_id)
        if not sandbox or sandbox.closed:
            raise WorkspaceUnavailableError(f"the sandbox {sandbox_id} is not open in this process")
        SandboxLoop(sandbox).require_current_loop()
        try:
            yield sandbox
        except ProviderError as error:
            if is_fatal_error(sandbox, error):
                raise WorkspaceUnavailableError(str(error)) from error
            raise

    async def _ensure_started(self) -> WorkspaceRef:
        async with self._start_lock:
            if not self.ref:
                assert callable(self._source)
                sandbox = await self._source()
                self._sandboxes[sandbox.id] = sandbox
                self.ref = WorkspaceRef(provider=PROVIDER_NAME, id=sandbox.id)
            return self.ref


async def _follow_symlink(sandbox: AsyncSandbox, info: FileInfo) -> FileInfo:
    if info.kind == "symlink":
        with suppress(Denied, FileError):
            return await sandbox.fs.stat(info.path)
    return info


def _convert_entry(path: str, info: FileInfo) -> FileEntry:
    return FileEntry(
        name=posixpath.basename(path),
        path=path,
        is_dir=info.kind == "directory",
        size=info.size if info.kind == "file" else None,
    )


def _map_strings(value: Any, transform: Callable[[str], str]) -> Any:
    """Return a copy of `value` with `transform` applied to each string that it contains.

    If no string changes, return `value` itself, which preserves its type.
    """
    if isinstance(value, str):
        transformed = transform(value)
        return value if transformed == value else transformed
    if isinstance(value, list | tuple | set):
        items = [_map_strings(item, transform) for item in value]
        return value if _are_identical(items, value) else items
    if isinstance(value, Mapping):
        mapping = {key: _map_strings(item, transform) for key, item in value.items()}
        return value if _are_identical(mapping.values(), value.values()) else mapping
    if isinstance(value, BaseModel) or is_dataclass(type(value)):
        if isinstance(value, BaseModel):
            attributes = dict(value)
        else:
            attributes = {field.name: getattr(value, field.name) for field in fields(value)}
        new_attributes = _map_strings(attributes, transform)
        if new_attributes is not attributes:
            value = copy.copy(value)
            for name, item in new_attributes.items():
                object.__setattr__(value, name, item)  # `value` may be frozen.
    return value


def _are_identical(first: Iterable[object], second: Iterable[object]) -> bool:
    return all(map(operator.is_, first, second, strict=True))
