"""The code that the subprocess and shell seams share: authorize a command, then call `RUN`."""

import math
import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from seamkit.capabilities.errors import InvalidArgument, ProviderError
from seamkit.capabilities.guards import CommandRequest, Enforcer
from seamkit.capabilities.settings import Limits
from seamkit.capabilities.subprocess import Completed
from seamkit.providers.client.call import Call
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.portable.protocol.messages.commands import (
    RUN,
    STDERR_STREAM,
    STDOUT_STREAM,
    RunReply,
    RunRequest,
    TerminalSize,
)
from seamkit.providers.seams.preallocated_buffer import PreallocatedBuffer

MAX_OUTPUT_SIZE = 16 << 20
"""For each stream. Beyond it, the middle of the output is omitted."""
MAX_COMMAND_SIZE = 2 << 20
MAX_TIMEOUT = 1e9
DIAGNOSTIC_TAIL_SIZE = 4096
"""How much of a failed command's output is searched for signs of a policy denial."""
SIGKILL_STATUS = 128 + 9
DEFAULT_TERMINAL_SIZE = (24, 80)

TERMINAL_ENV = frozendict(TERM="xterm-256color")
NON_INTERACTIVE_ENV = frozendict(
    PAGER="cat",
    GIT_PAGER="cat",
    GIT_EDITOR="true",
    GIT_TERMINAL_PROMPT="0",
    DEBIAN_FRONTEND="noninteractive",
    PIP_NO_INPUT="1",
    TERM="dumb",
)


class Command(NamedTuple):
    source: str | tuple[str, ...]
    """The caller's command line or argument list, which is what the policy checks."""
    argv: list[str]
    cwd: str
    env: dict[str, str]
    script: str | None = None


class RunResult(NamedTuple):
    completed: Completed
    shell_state: bytes
    """What the command wrote to `STATE_FD`."""


class CommandLauncher:
    def __init__(
        self, compartment: Compartment, enforcer: Enforcer, limits: Limits, env: Mapping[str, str]
    ) -> None:
        self.compartment, self.enforcer, self._limits = compartment, enforcer, limits
        grant = compartment.grant
        user_env = {"HOME": grant.home, "TMPDIR": grant.tmp}
        if grant.account:
            user_env |= {"USER": grant.account.name, "LOGNAME": grant.account.name}
        self._base_env = {**compartment.layout.env, **NON_INTERACTIVE_ENV, **user_env, **env}
        if compartment.layout.git_directories:  # The workspace can be a mount point below them.
            self._base_env.setdefault("GIT_DISCOVERY_ACROSS_FILESYSTEM", "1")

    def build_environment(
        self, overrides: Mapping[str, str] | None = None, *, has_terminal: bool = False
    ) -> dict[str, str]:
        """Return the complete environment of a command."""
        env = self._base_env.copy()
        if has_terminal:
            env.update(TERMINAL_ENV)
        if overrides:
            validate_env(overrides)
            env.update(overrides)
        return env

    async def run_command(
        self, command: Command, input: bytes | str, timeout: float | None
    ) -> RunResult:
        """Authorize `command`, run it until it exits, and collect its output."""
        stdin = _encode_text(input, "input") if isinstance(input, str) else input
        timeout = self._clamp_timeout(timeout) or self._limits.timeout
        request = build_run_request(
            command, timeout, output_limit=MAX_OUTPUT_SIZE, has_stdin=bool(stdin)
        )
        async with self.enforcer.authorize_request(self._build_policy_request(command)) as outcome:
            result = await self._collect_output(request, stdin)
            completed = result.completed
            if isinstance(command.source, str) and self.enforcer.redactor:
                completed = self._redact_output(completed)
            outcome.summary = "timed out" if completed.timed_out else f"exit {completed.status}"
        if note := self._describe_exceeded_limit(completed, timeout):
            completed = replace(completed, notes=(*completed.notes, note))
        return RunResult(completed, result.shell_state)

    async def start_command(
        self,
        command: Command,
        timeout: float | None,
        pty: bool | tuple[int, int],
        *,
        merge_stderr: bool = False,
    ) -> Call[RunReply]:
        """Authorize `command`, start it, and return the call that streams its output."""
        timeout = self._clamp_timeout(timeout) or self._limits.max_timeout
        size = DEFAULT_TERMINAL_SIZE if pty is True else pty
        terminal_size = build_terminal_size(*size) if size else None
        request = build_run_request(
            command, timeout, terminal_size=terminal_size, merge_stderr=merge_stderr
        )
        async with self.enforcer.authorize_request(self._build_policy_request(command)) as outcome:
            call = await self.compartment.start_call(RUN, request)
            self.compartment.worker_client.track_command(call)
            await wait_until_started(call)
            outcome.summary = "started"
        return call

    def build_completed(
        self, reply: RunReply, cwd: str, stdout: bytes, stderr: bytes, output_tail: bytes = b""
    ) -> Completed:
        """Convert `reply`, and add the pending notices and the probable cause of a failure.

        `output_tail` is the end of the output, if the caller has already consumed part of it.
        """
        notes = self.compartment.worker_client.drain_notices()
        if reply["exit_code"]:
            output_tail = output_tail or b"\n".join(
                (stdout[-DIAGNOSTIC_TAIL_SIZE:], stderr[-DIAGNOSTIC_TAIL_SIZE:])
            )
            if diagnosis := self.enforcer.diagnose_failure(
                output_tail.decode(errors="replace"), cwd
            ):
                notes += (diagnosis,)
        return Completed(
            exit_code=reply["exit_code"],
            signal=reply["signal"],
            timed_out=reply["timed_out"],
            stdout=stdout,
            stderr=stderr,
            stdout_omitted=reply["stdout_omitted"],
            stderr_omitted=reply["stderr_omitted"],
            notes=notes,
        )

    async def _collect_output(self, request: RunRequest, stdin: bytes) -> RunResult:
        stdout, stderr = PreallocatedBuffer(MAX_OUTPUT_SIZE), PreallocatedBuffer(MAX_OUTPUT_SIZE)
        buffers = {STDOUT_STREAM: stdout, STDERR_STREAM: stderr}
        async with self.compartment.stream(RUN, request) as call:
            self.compartment.worker_client.track_command(call)
            if stdin:
                await call.send(stdin)
                call.end_input()
            async for stream_id, chunk in call:
                if stream_id not in buffers or buffers[stream_id].size >= MAX_OUTPUT_SIZE:
                    raise ProviderError(
                        f"the worker sent more output than requested on stream {stream_id}"
                    )
                buffers[stream_id].write(chunk)
            reply = await call.wait_for_result()
        completed = self.build_completed(
            reply.value, request["cwd"], stdout.getvalue(), stderr.getvalue()
        )
        return RunResult(completed, reply.data)

    def _describe_exceeded_limit(self, completed: Completed, timeout: float | None) -> str | None:
        limits = self._limits
        if completed.timed_out and timeout == limits.max_timeout:
            return f"No command may run for more than {timeout:g} s (policy.limits.timeout)."
        if not completed.timed_out and completed.status == SIGKILL_STATUS and limits.memory:
            limit = f"{limits.memory / (1 << 20):,.0f} MiB"
            return f"The policy probably caused this: memory past {limit} (policy.limits.memory)."
        return None

    def _redact_output(self, completed: Completed) -> Completed:
        """Redact a shell's output here, because later truncation could split a secret."""
        redactor = self.enforcer.redactor

        def redact_stream(data: bytes, omitted_size: int) -> bytes:
            if not omitted_size:
                return redactor.redact_bytes(data)
            middle = len(data) // 2
            return b"".join(redactor.redact_head_and_tail(data[:middle], data[middle:]))

        return replace(
            completed,
            stdout=redact_stream(completed.stdout, completed.stdout_omitted),
            stderr=redact_stream(completed.stderr, completed.stderr_omitted),
        )

    def _build_policy_request(self, command: Command) -> CommandRequest:
        return CommandRequest(self.enforcer.plugin, command.source, posixpath.normpath(command.cwd))

    def _clamp_timeout(self, timeout: float | None) -> float | None:
        if timeout is None:
            return None
        if not timeout > 0:
            raise InvalidArgument(f"timeout must be a number of seconds above 0, not {timeout}")
        return min(timeout, self._limits.max_timeout or math.inf, MAX_TIMEOUT)


def build_run_request(
    command: Command,
    timeout: float | None,
    *,
    output_limit: int | None = None,
    has_stdin: bool = True,
    terminal_size: TerminalSize | None = None,
    merge_stderr: bool = False,
) -> RunRequest:
    """Raise `InvalidArgument` if `command` is too long, is not encodable or contains a NUL."""
    source = command.source
    encoded = _encode_text(source if isinstance(source, str) else " ".join(source), "the command")
    if len(encoded) > MAX_COMMAND_SIZE:
        raise InvalidArgument(
            f"the command has {len(encoded):,} bytes, and the limit is {MAX_COMMAND_SIZE >> 20} "
            "MiB. Write the data to a file, or pass it as input."
        )
    if b"\0" in encoded:
        raise InvalidArgument("the command contains a NUL character. Pass such data as input.")
    return RunRequest(
        argv=command.argv,
        cwd=command.cwd,
        env=command.env,
        timeout=timeout,
        script=command.script,
        output_limit=output_limit,
        has_stdin=has_stdin,
        terminal_size=terminal_size,
        merge_stderr=merge_stderr,
    )


def build_terminal_size(rows: int, columns: int) -> TerminalSize:
    if not (0 <= rows < 1 << 16 and 0 <= columns < 1 << 16):
        raise InvalidArgument(f"a terminal cannot have {rows} rows and {columns} columns")
    return TerminalSize(rows=int(rows), columns=int(columns))


def validate_env(env: Mapping[str, str]) -> None:
    for name, value in env.items():
        if not (isinstance(value, str) and name) or "=" in name or "\0" in name + value:
            raise InvalidArgument(
                f"invalid environment variable {name!r}: expected a non-empty name without '=', "
                "a str value, and no NUL character"
            )


def _encode_text(text: str, description: str) -> bytes:
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeError as error:
        raise InvalidArgument(f"{description} is not valid text: {error}") from None


async def wait_until_started(call: Call[RunReply]) -> None:
    """Consume the `STARTED_STREAM` frame. On an error or cancellation, close `call`."""
    try:
        await anext(call, None)
    except BaseException:
        await call.aclose()
        raise
