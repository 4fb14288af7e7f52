"""The subprocess seam. A non-zero exit, a signal and a timeout are results, not errors."""

from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, Self

from seamkit.capabilities.fs import StrPath


@dataclass(frozen=True, slots=True)
class Completed:
    exit_code: int | None
    """None if a signal terminated the command, which includes a timeout."""
    signal: int | None = None
    timed_out: bool = False
    stdout: bytes = b""
    stderr: bytes = b""
    stdout_omitted: int = 0
    """The number of bytes omitted between the two halves of `stdout`, its head and its tail."""
    stderr_omitted: int = 0
    notes: tuple[str, ...] = ()
    """Messages for the caller, such as the rule that probably caused a failure."""

    @property
    def truncated(self) -> bool:
        return bool(self.stdout_omitted or self.stderr_omitted)

    @property
    def status(self) -> int:
        """The exit status as a shell reports it: 128 + N for signal N."""
        return self.exit_code if self.exit_code is not None else 128 + (self.signal or 0)


@dataclass(frozen=True, slots=True)
class Output:
    stream: Literal["stdout", "stderr"]
    data: bytes


class Process(Protocol):
    """A running program. It blocks on writing while its output is not read."""

    def output(self) -> AsyncIterator[Output]:
        """Yield chunks of both streams until the program exits. A PTY has only stdout."""

    async def write(self, data: bytes) -> None: ...

    async def close_stdin(self) -> None: ...

    async def resize(self, rows: int, columns: int) -> None: ...

    async def send_signal(self, signal: int) -> None:
        """Signal the program's process group."""

    async def kill(self) -> None:
        """Kill the program and all its descendants."""

    async def wait(self) -> Completed:
        """Wait for the exit. The result contains the unread output."""

    async def aclose(self) -> None:
        """Kill the program if it is still running."""

    async def __aenter__(self) -> Self: ...

    async def __aexit__(self, *exc_info: object) -> None: ...


class Subprocess(Protocol):
    async def run(
        self,
        argv: Sequence[StrPath],
        *,
        input: bytes | str = b"",
        cwd: StrPath = ".",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Completed:
        """Run a program until it exits. `env` adds to the sandbox's environment.

        A timeout or cancellation kills all its descendants. If it exits by itself, its descendants
        keep running until the sandbox closes.

        Raises:
            NotFound: the program or `cwd` does not exist.
            NoPermission: the program is not executable.
        """

    async def spawn(
        self,
        argv: Sequence[StrPath],
        *,
        cwd: StrPath = ".",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        pty: bool | tuple[int, int] = False,
    ) -> Process:
        """Start a program, by default without a timeout. `pty` may be (rows, columns)."""
