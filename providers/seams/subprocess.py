"""The implementation of the subprocess seam."""

import os
from collections.abc import AsyncIterator, Mapping, Sequence
from signal import Signals
from typing import Self

import anyio

from seamkit.capabilities.errors import InvalidArgument
from seamkit.capabilities.fs import StrPath
from seamkit.capabilities.subprocess import Completed, Output
from seamkit.providers.client.call import Call
from seamkit.providers.portable.head_tail_buffer import HeadTailBuffer
from seamkit.providers.portable.protocol.messages.commands import (
    RUN,
    STDERR_STREAM,
    KillControl,
    ResizeControl,
    RunReply,
    SignalControl,
)
from seamkit.providers.seams.launcher import (
    DIAGNOSTIC_TAIL_SIZE,
    MAX_OUTPUT_SIZE,
    Command,
    CommandLauncher,
    build_run_request,
    build_terminal_size,
    wait_until_started,
)


class SubprocessSeam:
    """Implements `Subprocess`."""

    def __init__(self, launcher: CommandLauncher) -> None:
        self._launcher = launcher

    async def run(
        self,
        argv: Sequence[StrPath],
        *,
        input: bytes | str = b"",
        cwd: StrPath = ".",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Completed:
        command = _build_command(self._launcher, argv, cwd, env)
        return (await self._launcher.run_command(command, input, timeout)).completed

    async def spawn(
        self,
        argv: Sequence[StrPath],
        *,
        cwd: StrPath = ".",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        pty: bool | tuple[int, int] = False,
    ) -> RunningProcess:
        command = _build_command(self._launcher, argv, cwd, env, has_terminal=bool(pty))
        call = await self._launcher.start_command(command, timeout, pty)
        return RunningProcess(self._launcher, call, command.cwd)


class RunningProcess:
    """Implements `Process`."""

    def __init__(self, launcher: CommandLauncher, call: Call[RunReply], cwd: str) -> None:
        self._launcher, self._call, self._cwd = launcher, call, cwd
        self._unread_output = {
            "stdout": HeadTailBuffer(MAX_OUTPUT_SIZE),
            "stderr": HeadTailBuffer(MAX_OUTPUT_SIZE),
        }
        self._worker_client = launcher.compartment.worker_client
        self._output_tail = b""
        self._completed: Completed | None = None
        self._stdin_lock = anyio.Lock(fast_acquire=True)
        self._is_stdin_closed = False

    def output(self) -> AsyncIterator[Output]:
        return self

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Output:
        stream_id, data = await anext(self._call)
        output_tail = self._output_tail + data[-DIAGNOSTIC_TAIL_SIZE:]
        self._output_tail = output_tail[-DIAGNOSTIC_TAIL_SIZE:]
        return Output("stderr" if stream_id == STDERR_STREAM else "stdout", data)

    async def write(self, data: bytes) -> None:
        async with self._stdin_lock:
            if self._is_stdin_closed:
                raise InvalidArgument("cannot write: stdin was closed")
            await self._push_changes()
            await self._call.send(data)

    async def close_stdin(self) -> None:
        async with self._stdin_lock:
            await self._push_changes()
            self._is_stdin_closed = True
            self._call.end_input()

    async def resize(self, rows: int, columns: int) -> None:
        self._call.send_control(
            ResizeControl(action="resize", size=build_terminal_size(rows, columns))
        )

    async def send_signal(self, signal: int) -> None:
        try:
            signal_name = Signals(signal).name
        except ValueError:
            raise InvalidArgument(f"{signal!r} is not a signal") from None
        await self._push_changes()
        self._call.send_control(SignalControl(action="signal", signal_name=signal_name))

    async def kill(self) -> None:
        self._call.send_control(KillControl(action="kill"))

    async def wait(self) -> Completed:
        async for output in self:
            self._unread_output[output.stream].append(output.data)
        reply = (await self._call.wait_for_result()).value
        if not self._completed:
            stdout, stderr = self._unread_output.values()
            # The worker streams all output, so only these buffers omit any.
            reply["stdout_omitted"] = stdout.omitted_size
            reply["stderr_omitted"] = stderr.omitted_size
            self._completed = self._launcher.build_completed(
                reply, self._cwd, bytes(stdout), bytes(stderr), self._output_tail
            )
        return self._completed

    async def has_live_descendants(self) -> bool:
        """Wait for the exit, and return whether a descendant was still running at that time."""
        return (await self._call.wait_for_result()).value["has_live_descendants"]

    async def aclose(self) -> None:
        await self._call.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    async def _push_changes(self) -> None:
        """Input or a signal may make the process read the workspace."""
        if not self._call.is_done:
            await self._worker_client.push_changes()


async def spawn_trusted(
    launcher: CommandLauncher, argv: Sequence[str], cwd: str, env: Mapping[str, str]
) -> RunningProcess:
    """Start one of seamkit's own programs: confined, but with no command rules and no timeout."""
    command = Command(tuple(argv), list(argv), cwd, launcher.build_environment(env))
    call = await launcher.compartment.start_call(RUN, build_run_request(command, timeout=None))
    await wait_until_started(call)
    return RunningProcess(launcher, call, cwd)


def _build_command(
    launcher: CommandLauncher,
    argv: Sequence[StrPath],
    cwd: StrPath,
    env: Mapping[str, str] | None,
    *,
    has_terminal: bool = False,
) -> Command:
    if isinstance(argv, (str, bytes)) or not argv or not argv[0]:
        raise InvalidArgument(
            "argv must be a list that starts with a program. For a command line, use shell.run."
        )
    arguments = list(map(os.fsdecode, argv))
    full_env = launcher.build_environment(env, has_terminal=has_terminal)
    return Command(
        tuple(arguments), arguments, launcher.compartment.get_absolute_path(cwd), full_env
    )
