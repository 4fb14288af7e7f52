"""The jobs of an OpenAI Agents session: commands that may outlive the call that started them."""

import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from seamkit.capabilities.errors import InvalidArgument, SeamkitError, require_extra
from seamkit.capabilities.shell import Job
from seamkit.capabilities.subprocess import Completed
from seamkit.consumers.backends.errors import create_failure_result, is_fatal_error
from seamkit.consumers.backends.output import decode_output, format_combined_output
from seamkit.consumers.backends.protocols import AsyncSandbox

with require_extra("openai-agents"):
    from agents.sandbox.errors import PtySessionNotFoundError
    from agents.sandbox.session.pty_types import (
        PtyExecUpdate,
        clamp_pty_yield_time_ms,
        resolve_pty_write_yield_time_ms,
        truncate_text_by_tokens,
    )

MAX_JOBS = 64
FIRST_JOB_ID = 1000
DEFAULT_YIELD_TIME = 10
"""The number of seconds that a call waits for a new job to exit."""
DEFAULT_MAX_OUTPUT_TOKENS = 10_000


@dataclass(frozen=True)
class _JobEntry:
    job: Job
    has_tty: bool


class JobTable:
    """A session's jobs, by the ID that the SDK calls `session_id`.

    A non-fatal error is returned as a failed command, because the SDK ends the run on any error.
    """

    def __init__(self, sandbox: AsyncSandbox) -> None:
        self._sandbox = sandbox
        self._job_ids = itertools.count(FIRST_JOB_ID)
        self._entries: dict[int, _JobEntry] = {}

    async def start_job(
        self,
        create_job: Callable[[], Awaitable[Job]],
        *,
        has_tty: bool,
        yield_time: float | None,
        max_tokens: int | None,
    ) -> PtyExecUpdate:
        """Start a job, and wait up to `yield_time` seconds for it to exit."""
        requested_ms = int(1000 * (DEFAULT_YIELD_TIME if yield_time is None else yield_time))
        try:
            self._ensure_capacity()
            job = await create_job()
            job_id = next(self._job_ids)
            self._entries[job_id] = _JobEntry(job, has_tty)
            if not has_tty:
                await job.close_stdin()
            timeout_ms = clamp_pty_yield_time_ms(requested_ms)
            return await self._poll_job(job_id, job, timeout_ms, max_tokens)
        except SeamkitError as error:
            return self._handle_error(error)

    async def write_stdin(
        self, job_id: int, text: str, *, yield_time: float | None, max_tokens: int | None
    ) -> PtyExecUpdate:
        """Write `text` to a job, and wait up to `yield_time` seconds for it to exit."""
        entry = self._entries.get(job_id)
        if entry is None:
            raise PtySessionNotFoundError(session_id=job_id)
        if text and not entry.has_tty:
            # The SDK matches this message.
            raise RuntimeError("stdin is not available for this process")
        timeout_ms = resolve_pty_write_yield_time_ms(
            yield_time_ms=int(1000 * (yield_time or 0)), input_empty=not text
        )
        try:
            if text and entry.job.running:
                await entry.job.write(text.encode(errors="replace"))
            return await self._poll_job(job_id, entry.job, timeout_ms, max_tokens)
        except SeamkitError as error:
            return self._handle_error(error)

    async def kill_all(self) -> None:
        while self._entries:
            _, entry = self._entries.popitem()
            if entry.job.running:
                await entry.job.kill()

    def _ensure_capacity(self) -> None:
        """If the table is full, evict the oldest job that has exited."""
        if len(self._entries) < MAX_JOBS:
            return
        for job_id, entry in self._entries.items():
            if not entry.job.running:
                del self._entries[job_id]
                return
        raise InvalidArgument(
            f"the limit of {MAX_JOBS} running commands is reached. Wait for one, or terminate it."
        )

    async def _poll_job(
        self, job_id: int, job: Job, timeout_ms: int, max_tokens: int | None
    ) -> PtyExecUpdate:
        try:
            with anyio.move_on_after(timeout_ms / 1000):
                result = await job.wait()
                self._entries.pop(job_id, None)
                return self._create_exit_update(result, max_tokens)
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True):
                await job.kill()
            raise
        output = await job.read()
        return _create_update(decode_output(output.data, output.omitted), max_tokens, job_id=job_id)

    def _handle_error(self, error: SeamkitError) -> PtyExecUpdate:
        if is_fatal_error(self._sandbox, error):
            raise error
        return self._create_exit_update(create_failure_result(error), DEFAULT_MAX_OUTPUT_TOKENS)

    def _create_exit_update(self, result: Completed, max_tokens: int | None) -> PtyExecUpdate:
        output = format_combined_output(self._sandbox, result)
        return _create_update(output, max_tokens, exit_code=result.status)


def _create_update(
    output: str, max_tokens: int | None, *, job_id: int | None = None, exit_code: int | None = None
) -> PtyExecUpdate:
    """Return an update with `job_id` for a running job, or with `exit_code` for an exited one."""
    text, token_count = truncate_text_by_tokens(output, max_tokens or DEFAULT_MAX_OUTPUT_TOKENS)
    return PtyExecUpdate(job_id, text.encode(), exit_code, token_count)
