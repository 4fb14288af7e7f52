"""The shell seam: bash where the target has it, otherwise sh."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, Self

from seamkit.capabilities.fs import StrPath
from seamkit.capabilities.subprocess import Completed


@dataclass(frozen=True, slots=True)
class JobOutput:
    data: bytes
    """The merged stdout and stderr since the last read."""
    omitted: int
    """The number of bytes omitted between the two halves of `data`."""
    result: Completed | None
    """None while the job runs."""


class Job(Protocol):
    """A background command. Unlike a `Process`, it never blocks on unread output."""

    @property
    def command(self) -> str: ...

    @property
    def running(self) -> bool: ...

    async def read(self, *, wait: float = 0) -> JobOutput:
        """Return new output. If there is none, wait up to `wait` seconds for output or the exit."""

    async def write(self, data: bytes) -> None: ...

    async def close_stdin(self) -> None: ...

    async def send_signal(self, signal: int) -> None: ...

    async def kill(self) -> None:
        """Kill the job and all its descendants, and wait until they have exited."""

    async def wait(self) -> Completed:
        """Wait for the exit. The result's `stdout` contains the unread output."""

    async def wait_for_exit(self) -> None:
        """Wait until `running` is False. Unlike `wait`, consume no output and raise no error."""


class Commands(Protocol):
    """The methods that `Shell` and `Session` share."""

    async def run(
        self,
        command: str,
        *,
        input: bytes | str = b"",
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Completed:
        """Run a command line until it exits, as `Subprocess.run` runs a program."""

    async def start(
        self,
        command: str,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        pty: bool | tuple[int, int] = False,
    ) -> Job:
        """Start a command line in the background. `pty` may be (rows, columns)."""


class Session(Commands, Protocol):
    """Commands that share a directory, variables and functions. `exit` does not close it."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exc_info: object) -> None: ...


class Shell(Commands, Protocol):
    def session(self) -> Session: ...
