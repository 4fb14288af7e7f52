"""Running a program in the sandbox."""

from __future__ import annotations

from seamkit.providers.portable.protocol.base import Operation, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

# The stream ids of the DATA frames that the worker sends.
STARTED_STREAM = 0
"""One placeholder byte, sent before any streamed output: the program has started."""
STDOUT_STREAM = 1
STDERR_STREAM = 2

# High numbers, so that they do not collide with a script's own redirections.
SCRIPT_FD = 252
"""The descriptor from which the program reads `RunRequest.script`."""
STATE_FD = 253
"""What a program with a script writes to this descriptor becomes the data of the reply."""


class TerminalSize(TypedDict):
    rows: int
    columns: int


class RunRequest(TypedDict):
    argv: list[str]
    cwd: str
    env: dict[str, str]
    timeout: float | None
    script: str | None
    output_limit: int | None
    """Buffer at most this many bytes of each stream, and send them at exit. None streams them."""
    has_stdin: bool
    """Whether the host sends stdin as DATA frames. Otherwise stdin is /dev/null."""
    terminal_size: TerminalSize | None
    """The size of the PTY to run on. None uses pipes."""
    merge_stderr: bool


class RunReply(TypedDict):
    exit_code: int | None
    signal: int | None
    timed_out: bool
    has_live_descendants: bool
    stdout_omitted: int
    """The number of bytes that `output_limit` removed from the middle of stdout."""
    stderr_omitted: int


class ResizeControl(TypedDict):
    action: Literal["resize"]
    size: TerminalSize


class SignalControl(TypedDict):
    action: Literal["signal"]
    signal_name: str
    """A name, because the target may number its signals differently from the host."""


class KillControl(TypedDict):
    action: Literal["kill"]


RUN = Operation("run", RunRequest, RunReply, in_executor=True, creates_unchecked_paths=True)
"""Run a program until it exits. Meanwhile the host may send the control messages above."""
