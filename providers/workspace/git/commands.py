"""Running git on a repository of the host, and on its copy in the sandbox."""

import os
import subprocess
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import IO, Protocol

import anyio

from seamkit.capabilities.errors import ProviderError
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.portable.fs.regular_files import READ_CHUNK_SIZE
from seamkit.providers.portable.git.state import GitCommandError
from seamkit.providers.portable.protocol.base import Operation
from seamkit.providers.portable.protocol.messages.git import (
    GIT_RUN,
    MAX_GIT_STDERR_LENGTH,
    GitRequest,
)
from seamkit.providers.workspace.git.process_limits import add_memory_limit, collect_output
from seamkit.providers.workspace.host_io import run_host_io

MAX_OUTPUT_SIZE = 256 << 20
MAX_PACK_SIZE = 4 << 30
HOST_GIT_TIMEOUT = 600
SANDBOX_GIT_TIMEOUT = 600

_CONFIG_VARIABLES = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")
_HOST_SETTINGS = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=",
    "core.protectHFS=true",
    "protocol.allow=never",
)
_HOST_ENV = {"LC_ALL": "C", "GIT_NO_LAZY_FETCH": "1", "GIT_NO_REPLACE_OBJECTS": "1"}


class GitError(ProviderError):
    """A git command failed."""


@contextmanager
def translate_git_errors() -> Iterator[None]:
    try:
        yield
    except GitCommandError as error:
        raise GitError(f"the host's git failed: {str(error)!r}") from None


class GitRunner(Protocol):
    async def run_command(
        self, *arguments: str, input: bytes | IO[bytes] = b"", stdout: IO[bytes] | None = None
    ) -> bytes:
        """Return stdout, unless it is written to the file `stdout`. Raise `GitError`."""


@dataclass(frozen=True, slots=True)
class HostGit:
    """Runs the host's git without hooks, filters, a file system monitor or network access."""

    working_tree: str
    gitdir: str
    common_directory: str

    async def run_command(
        self, *arguments: str, input: bytes | IO[bytes] = b"", stdout: IO[bytes] | None = None
    ) -> bytes:
        with translate_git_errors():
            return await run_host_io(
                partial(self.run_blocking, *arguments, input=input, stdout=stdout)
            )

    def run_blocking(
        self,
        *arguments: str,
        input: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | None = None,
        env: Mapping[str, str] = frozendict(),
        timeout: float = HOST_GIT_TIMEOUT,
        max_memory_size: int | None = None,
    ) -> bytes:
        """Return stdout, or raise `GitCommandError`, also if git exceeds a limit."""
        settings = list(_HOST_SETTINGS)
        if "GIT_INDEX_FILE" in env:  # Git reads files in the working tree when it writes an index.
            settings += self._list_filter_overrides()
        argv = ["git", f"--git-dir={self.gitdir}", f"--work-tree={self.working_tree}"]
        argv += [argument for setting in settings for argument in ("-c", setting)]
        if max_memory_size:
            argv = add_memory_limit(argv, max_memory_size)
        inherited_env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name in _CONFIG_VARIABLES
        }
        status = os.stat(self.gitdir if os.path.isdir(self.gitdir) else self.working_tree)
        # Files created by root would be inaccessible to the repository's owner.
        runs_as_owner = not os.geteuid() and status.st_uid
        with subprocess.Popen(
            [*argv, *arguments],
            stdin=subprocess.PIPE if isinstance(input, bytes) else input,
            stdout=stdout or subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**inherited_env, **_HOST_ENV, **env}
            | ({"HOME": os.devnull} if runs_as_owner else {}),
            cwd=self.working_tree,
            user=status.st_uid if runs_as_owner else None,
            group=status.st_gid if runs_as_owner else None,
        ) as process:
            data = input if isinstance(input, bytes) else b""
            output, error_output = collect_output(process, data, timeout, MAX_OUTPUT_SIZE)
        if process.returncode:
            stderr = error_output.decode(errors="replace").strip()
            raise GitCommandError(stderr[-MAX_GIT_STDERR_LENGTH:])
        return output

    def read_settings(self) -> dict[str, str]:
        """Return the last value of each setting in the user's effective config. This blocks."""
        fields = os.fsdecode(self.run_blocking("config", "--list", "-z", "--show-scope")).split(
            "\0"
        )
        entries = [
            entry
            for scope, entry in zip(fields[::2], fields[1::2], strict=False)
            if scope != "command"
        ]
        return {
            key: value if separator else "true"
            for key, separator, value in (entry.partition("\n") for entry in entries)
        }

    def _list_filter_overrides(self) -> list[str]:
        filters = {key.rpartition(".")[0] for key in self.read_settings() if key[:7] == "filter."}
        overrides = ("clean=", "smudge=", "process=", "required=false")
        return [f"{name}.{override}" for name in filters for override in overrides]


@dataclass(frozen=True, slots=True)
class SandboxGit:
    """Runs git in the sandbox. The repository is untrusted, so `compartment` must be confined."""

    compartment: Compartment
    repository_path: str

    @property
    def env(self) -> dict[str, str]:
        return {
            "PATH": self.compartment.layout.env.get("PATH", os.defpath),
            "LC_ALL": "C",
            "HOME": self.compartment.grant.home,
            "TMPDIR": self.compartment.grant.tmp,
            "GIT_NO_LAZY_FETCH": "1",
            "GIT_NO_REPLACE_OBJECTS": "1",
        }

    async def run_command(
        self, *arguments: str, input: bytes | IO[bytes] = b"", stdout: IO[bytes] | None = None
    ) -> bytes:
        request = GitRequest(
            repository_path=self.repository_path, arguments=list(arguments), env=self.env
        )
        reply, output = await self.call(GIT_RUN, request, input, stdout)
        if reply["outcome"] != "succeeded":
            stderr = reply["stderr"].strip()[-MAX_GIT_STDERR_LENGTH:]
            raise GitError(f"git {arguments[0]} failed in the sandbox: {stderr!r}")
        return output

    async def call[RequestT, ReplyT](
        self,
        operation: Operation[RequestT, ReplyT],
        request: RequestT,
        input: bytes | IO[bytes] | None = None,
        stdout: IO[bytes] | None = None,
    ) -> tuple[ReplyT, bytes]:
        """Send all of `input`, and then return the reply and the output.

        Raises:
            GitError: The call timed out, or its output is too large.
        """
        chunks, size, max_size = [], 0, MAX_PACK_SIZE if stdout else MAX_OUTPUT_SIZE
        with anyio.move_on_after(SANDBOX_GIT_TIMEOUT):
            async with self.compartment.stream(operation, request) as call:
                if input is not None:
                    await _send_input(call.send, input)
                    call.end_input()
                async for _, chunk in call:
                    size += len(chunk)
                    if size > max_size:
                        raise GitError(f"git's output in the sandbox exceeds {max_size >> 20} MiB")
                    if stdout:
                        await run_host_io(stdout.write, chunk)
                    else:
                        chunks.append(chunk)
                return (await call.wait_for_result()).value, b"".join(chunks)
        raise GitError(f"git timed out after {SANDBOX_GIT_TIMEOUT} s in the sandbox")


async def _send_input(send: Callable[[bytes], Awaitable[None]], source: bytes | IO[bytes]) -> None:
    if isinstance(source, bytes):
        await send(source)
        return
    while chunk := await run_host_io(source.read, READ_CHUNK_SIZE):
        await send(chunk)
