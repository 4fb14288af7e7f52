"""The OpenAI Agents sandbox session.

Its file operations call `sandbox.fs` instead of running commands, so the guards check each path.
"""

import io
import shlex
import stat
import tarfile
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Literal

import anyio

from seamkit.capabilities.errors import (
    AlreadyExists,
    Denied,
    FileError,
    InvalidArgument,
    NotFound,
    require_extra,
)
from seamkit.capabilities.fs import FileInfo, FileSystem
from seamkit.consumers.backends.errors import create_failure_result, prefix_denial_messages
from seamkit.consumers.backends.openai_agents_jobs import JobTable
from seamkit.consumers.backends.output import format_output
from seamkit.consumers.backends.protocols import AsyncSandbox, Seams, require_async_sandbox
from seamkit.consumers.loops import SandboxLoop

with require_extra("openai-agents"):
    from agents.sandbox import Manifest
    from agents.sandbox.errors import ExecTimeoutError, WorkspaceReadNotFoundError
    from agents.sandbox.files import EntryKind, FileEntry
    from agents.sandbox.session.base_sandbox_session import BaseSandboxSession
    from agents.sandbox.session.pty_types import PtyExecUpdate
    from agents.sandbox.session.sandbox_session_state import SandboxSessionState
    from agents.sandbox.snapshot import NoopSnapshot
    from agents.sandbox.types import ExecResult, Permissions, User
    from agents.sandbox.util.tar_utils import safe_extract_tarfile

type UserOption = str | User | None
type ShellOption = bool | list[str]
"""Whether to run a command in a shell, or the argv of that shell."""


class SeamkitSessionState(SandboxSessionState):
    type: Literal["seamkit"] = "seamkit"


class OpenAIAgentsSession(BaseSandboxSession):
    """A session for `SandboxRunConfig(session=...)`. Closing it leaves the sandbox open."""

    def __init__(self, box: AsyncSandbox) -> None:
        require_async_sandbox(box)
        self._sandbox = box
        self._sandbox_loop = SandboxLoop(box)
        manifest = Manifest(root=box.layout.workspace)
        self.state = SeamkitSessionState(snapshot=NoopSnapshot(id=box.id), manifest=manifest)
        self._jobs = JobTable(box)

    async def running(self) -> bool:
        return not self._sandbox.closed

    async def exec(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: ShellOption = True,
        user: UserOption = None,
    ) -> ExecResult:
        seams = await self._get_seams(user)
        try:
            result = await (
                seams.shell.run(_build_command_line(command, shell), timeout=timeout)
                if shell
                else seams.subprocess.run(command, timeout=timeout)
            )
        except (Denied, FileError, InvalidArgument) as error:
            result = create_failure_result(error)
        if result.timed_out:
            raise ExecTimeoutError(command=command, timeout_s=timeout)
        stdout, stderr = format_output(self._sandbox, result)
        # stdout may be binary, so return the original bytes unless it was redacted or truncated.
        is_unchanged = stdout == result.stdout.decode(errors="replace")
        data = result.stdout if is_unchanged else stdout.encode()
        return ExecResult(stdout=data, stderr=stderr.encode(), exit_code=result.status)

    async def _exec_internal(
        self, *command: str | Path, timeout: float | None = None
    ) -> ExecResult:
        return await self.exec(*command, timeout=timeout, shell=False)

    def supports_pty(self) -> bool:
        """Return True: without PTY support, the SDK kills every command after 10 s."""
        return True

    async def pty_exec_start(
        self,
        *command: str | Path,
        timeout: float | None = None,
        shell: ShellOption = True,
        user: UserOption = None,
        tty: bool = False,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        seams = await self._get_seams(user)
        create_job = partial(
            seams.shell.start, _build_command_line(command, shell), timeout=timeout, pty=tty
        )
        return await self._jobs.start_job(
            create_job, has_tty=tty, yield_time=yield_time_s, max_tokens=max_output_tokens
        )

    async def pty_write_stdin(
        self,
        *,
        session_id: int,
        chars: str,
        yield_time_s: float | None = None,
        max_output_tokens: int | None = None,
    ) -> PtyExecUpdate:
        return await self._jobs.write_stdin(
            session_id, chars, yield_time=yield_time_s, max_tokens=max_output_tokens
        )

    async def pty_terminate_all(self) -> None:
        await self._jobs.kill_all()

    async def read(self, path: Path, *, user: UserOption = None) -> io.IOBase:
        """Return unredacted content: `apply_patch` writes it back, and the model never sees it."""
        try:
            async with self._use_filesystem(user) as fs:
                return io.BytesIO(await fs.read_bytes(self.normalize_path(path)))
        except NotFound as error:
            raise WorkspaceReadNotFoundError(path=path, cause=error) from error

    async def write(self, path: Path, data: io.IOBase, *, user: UserOption = None) -> None:
        content = data.read()
        content = content.encode() if isinstance(content, str) else content
        async with self._use_filesystem(user) as fs:
            await fs.write_bytes(self._normalize_write_path(path), content)

    async def _write_new_file(
        self, path: Path, data: io.IOBase, *, user: UserOption = None, owner_only: bool = False
    ) -> None:
        async with self._use_filesystem(user) as fs:
            if await fs.exists(self._normalize_write_path(path)):
                raise AlreadyExists(f"{path} exists")
        await super()._write_new_file(path, data, user=user, owner_only=owner_only)

    async def ls(self, path: Path | str, *, user: UserOption = None) -> list[FileEntry]:
        directory = self.normalize_path(path)
        async with self._use_filesystem(user) as fs:
            return [_convert_entry(directory, info) for info in await fs.list(directory)]

    async def mkdir(
        self, path: Path | str, *, parents: bool = False, user: UserOption = None
    ) -> None:
        """Create `path` and its missing parents, regardless of `parents`."""
        path = self._normalize_write_path(path)
        async with self._use_filesystem(user) as fs:
            # The SDK calls this for the parent of each file that it writes. That directory may
            # exist without being writable.
            if not await fs.exists(path) or (await fs.stat(path)).kind != "directory":
                await fs.mkdir(path)

    async def rm(
        self, path: Path | str, *, recursive: bool = False, user: UserOption = None
    ) -> None:
        try:
            async with self._use_filesystem(user) as fs:
                await fs.remove(self._normalize_write_path(path), recursive=recursive)
        except NotFound:
            if not recursive:
                raise

    async def mv(
        self, source: Path | str, destination: Path | str, *, user: UserOption = None
    ) -> None:
        async with self._use_filesystem(user) as fs:
            await fs.move(
                self._normalize_write_path(source), self._normalize_write_path(destination)
            )

    async def persist_workspace(self) -> io.IOBase:
        """Return a tar archive of the workspace, without the files that the policy hides."""
        excluded_names = {
            f"./{path.as_posix()}" for path in self._persist_workspace_skip_relpaths()
        }
        with tempfile.TemporaryDirectory() as temporary_directory:
            workspace_copy = Path(temporary_directory, "copy")
            await self._sandbox.fs.download(".", workspace_copy)
            return await anyio.to_thread.run_sync(_create_archive, workspace_copy, excluded_names)

    async def hydrate_workspace(self, data: io.IOBase) -> None:
        with tempfile.TemporaryDirectory() as temporary_directory:
            await anyio.to_thread.run_sync(_extract_archive, data, Path(temporary_directory))
            await self._sandbox.fs.upload(temporary_directory, ".")

    def _normalize_write_path(self, path: Path | str) -> Path:
        return self.normalize_path(path, for_write=True)

    @asynccontextmanager
    async def _use_filesystem(self, user: UserOption) -> AsyncIterator[FileSystem]:
        with prefix_denial_messages():
            yield (await self._get_seams(user)).fs

    async def _get_seams(self, user: UserOption) -> Seams:
        self._sandbox_loop.require_current_loop()
        name = user.name if isinstance(user, User) else user
        return await self._sandbox.as_user(name) if name else self._sandbox


def _build_command_line(command: Sequence[str | Path], shell: ShellOption) -> str:
    """Return a command line for the sandbox's shell.

    The SDK's default, a login shell, would reset `PATH`.
    """
    argv = [str(argument) for argument in command]
    command_line = argv[0] if shell and len(argv) == 1 else shlex.join(argv)
    return shlex.join([*shell, command_line]) if isinstance(shell, list) else command_line


def _convert_entry(directory: Path, info: FileInfo) -> FileEntry:
    mode = info.mode | stat.S_IFDIR if info.kind == "directory" else info.mode
    return FileEntry(
        path=(directory / info.name).as_posix(),
        permissions=Permissions.from_mode(mode),
        owner="",
        group="",
        size=info.size,
        kind=EntryKind(info.kind),
    )


def _create_archive(root: Path, excluded_names: set[str]) -> io.BytesIO:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(root, ".", filter=lambda member: None if member.name in excluded_names else member)
    archive.seek(0)
    return archive


def _extract_archive(data: io.IOBase, root: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(data.read())) as tar:
        safe_extract_tarfile(tar, root=root, allow_external_symlink_targets=False)
