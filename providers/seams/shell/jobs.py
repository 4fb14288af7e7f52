"""Background jobs, whose output is buffered within a limit until it is read."""

from dataclasses import replace
from typing import Self

import anyio

from seamkit.capabilities.errors import ProviderError, SeamkitError
from seamkit.capabilities.guards import StreamRedaction
from seamkit.capabilities.shell import JobOutput
from seamkit.capabilities.subprocess import Completed
from seamkit.providers.client.worker_client import WorkerClient
from seamkit.providers.portable.head_tail_buffer import HeadTailBuffer
from seamkit.providers.seams.launcher import MAX_OUTPUT_SIZE, Command, CommandLauncher
from seamkit.providers.seams.subprocess import RunningProcess

_LIVE_DESCENDANTS_NOTE = (
    "the job has exited, but processes that it started are still running. Their output is "
    "discarded, and they can only be killed by pid. To control a program, start its job without &"
)


class BackgroundJob:
    """Implements `Job`."""

    def __init__(self, command: str, process: RunningProcess, worker_client: WorkerClient) -> None:
        self._worker_client = worker_client
        self.command, self._process = command, process
        self._unread_output = HeadTailBuffer(MAX_OUTPUT_SIZE)
        self._outcome: Completed | SeamkitError | None = None
        self._state_changed = anyio.Event()

    @classmethod
    async def start(
        cls,
        launcher: CommandLauncher,
        command: Command,
        timeout: float | None,
        pty: bool | tuple[int, int],
    ) -> Self:
        call = await launcher.start_command(command, timeout, pty, merge_stderr=True)
        worker_client = launcher.compartment.worker_client
        job = cls(str(command.source), RunningProcess(launcher, call, command.cwd), worker_client)
        worker_client.spawn(job._collect_output, launcher.enforcer.redactor.create_stream())
        return job

    @property
    def running(self) -> bool:
        return self._outcome is None

    async def read(self, *, wait: float = 0) -> JobOutput:
        with anyio.move_on_after(wait):
            while self.running and not self._unread_output.total_size:
                await self._state_changed.wait()
        output, self._unread_output = self._unread_output, HeadTailBuffer(MAX_OUTPUT_SIZE)
        outcome = self._outcome
        if outcome is None:  # Otherwise the end of the call has pulled the job's changes.
            await self._pull_changes(output)
        if isinstance(outcome, SeamkitError):
            if not output.total_size:
                raise outcome
            return JobOutput(bytes(output), output.omitted_size, None)
        return JobOutput(bytes(output), output.omitted_size, outcome)

    async def write(self, data: bytes) -> None:
        await self._process.write(data)

    async def close_stdin(self) -> None:
        await self._process.close_stdin()

    async def send_signal(self, signal: int) -> None:
        await self._process.send_signal(signal)

    async def kill(self) -> None:
        await self._process.kill()
        await self.wait_for_exit()

    async def wait(self) -> Completed:
        outcome = await self._wait_for_outcome()
        if isinstance(outcome, SeamkitError):
            raise outcome
        output = await self.read()
        return replace(outcome, stdout=output.data, stdout_omitted=output.omitted)

    async def wait_for_exit(self) -> None:
        await self._wait_for_outcome()

    async def _pull_changes(self, output: HeadTailBuffer) -> None:
        """Pull what the job wrote before `output`. On an error, `output` stays unread."""
        try:
            await self._worker_client.pull_changes()
        except BaseException:
            output.append(bytes(self._unread_output))
            self._unread_output = output
            raise

    async def _wait_for_outcome(self) -> Completed | SeamkitError:
        while self._outcome is None:
            await self._state_changed.wait()
        return self._outcome

    async def _collect_output(self, redactor: StreamRedaction) -> None:
        try:
            async for output in self._process:
                self._unread_output.append(redactor.feed(output.data))
                self._notify_waiters()
            completed = await self._process.wait()
            if completed.signal is None and await self._process.has_live_descendants():
                completed = replace(completed, notes=(*completed.notes, _LIVE_DESCENDANTS_NOTE))
            self._outcome = completed
        except SeamkitError as error:
            self._outcome = error
        finally:
            self._unread_output.append(redactor.flush())
            self._outcome = self._outcome or ProviderError("the sandbox is closed")
            self._notify_waiters()

    def _notify_waiters(self) -> None:
        self._state_changed.set()
        self._state_changed = anyio.Event()
