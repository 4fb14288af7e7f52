"""The `shell` plugin: the `bash` tool, and the tools that manage background jobs."""

import codecs
import itertools
import signal
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import anyio

from seamkit.capabilities.context import Context
from seamkit.capabilities.errors import InvalidArgument, NotFound, SeamkitError, TimedOut
from seamkit.capabilities.manifest import Filesystem, Manifest, Network
from seamkit.capabilities.shell import Job, Session
from seamkit.capabilities.subprocess import Completed
from seamkit.capabilities.tools import ToolResult, tool

MANIFEST = Manifest(
    "shell",
    permissions=("shell.run", "fs.read", "fs.write"),
    network=Network(allow=("*",)),
    filesystem=Filesystem(read=("*",), write=("*",)),
    secrets=("*",),
)

MAX_INLINE_SIZE = 28_000
"""In bytes. The rest of a tool result's 30,000 characters is for the status and the notes."""
MAX_OUTPUT_FILE_SIZE = 4 << 20
MAX_OUTPUT_FILES = 16
MAX_JOBS = 256
MAX_OUTPUT_WAIT = 600
INPUT_TIMEOUT = 30


@dataclass(eq=False, repr=False)
class _PluginState:
    session: Session
    jobs: dict[int, Job] = field(default_factory=dict)
    partial_characters: dict[int, bytes] = field(default_factory=dict)
    """By job id: the incomplete UTF-8 sequence at the end of the output that was last read."""
    job_ids: Iterator[int] = field(default_factory=lambda: itertools.count(1))
    file_ids: Iterator[int] = field(default_factory=itertools.count)


@tool
async def bash(
    ctx: Context, command: str, timeout: float | None = None, background: bool = False
) -> str | ToolResult:
    """Run a shell command in the sandbox, starting in the workspace.

    The directory, variables, functions and options persist to later commands, except set -e,
    -u and -x. There is no interactive input. After `timeout` seconds (120 by default) the command
    and its descendants are killed. For a server or a long build, set `background` instead of
    using &: you get a job id for job_output, job_input and job_kill.
    """
    state = _get_state(ctx)
    if background:
        _ensure_job_capacity(state)
        job = await state.session.start(command, timeout=timeout)
        job_id = next(state.job_ids)
        state.jobs[job_id] = job
        return f"Started job {job_id}. Read its output with job_output."
    completed = await state.session.run(command, timeout=timeout)
    # Each stream gets at least half of the limit, plus what the other leaves unused.
    stdout_limit = MAX_INLINE_SIZE - min(len(completed.stderr), MAX_INLINE_SIZE // 2)
    stderr_limit = MAX_INLINE_SIZE - min(len(completed.stdout), stdout_limit)
    stdout = await _format_output(ctx, completed.stdout, completed.stdout_omitted, stdout_limit)
    stderr = await _format_output(ctx, completed.stderr, completed.stderr_omitted, stderr_limit)
    status = _format_exit_status(completed) if completed.status else ""
    sections = [stdout, stderr and f"[stderr]\n{stderr}", status, *_format_notes(completed)]
    return ToolResult(_join_sections(sections) or "[no output]", is_error=completed.status != 0)


@tool(read_only=True)
async def job_output(ctx: Context, job_id: int, wait: float = 0) -> str:
    """Return a background job's output since the last call, and whether it is still running.

    If there is no new output, waits up to `wait` seconds for output or for the job to exit.
    """
    return await _read_job_output(ctx, job_id, min(MAX_OUTPUT_WAIT, max(0, wait)))


@tool
async def job_input(ctx: Context, job_id: int, text: str = "", close: bool = False) -> str:
    """Send `text` to a background job's stdin; end it with a newline. `close` closes stdin."""
    job = _get_job(ctx, job_id)
    if not job.running:
        raise InvalidArgument(f"job {job_id} has ended. Get its exit status with job_output.")
    with anyio.move_on_after(INPUT_TIMEOUT):
        if text:
            await job.write(text.encode())
        if close:
            await job.close_stdin()
        return "Sent. Read the response with job_output."
    raise TimedOut(f"job {job_id} is not reading its input, so not all of the text was sent.")


@tool(idempotent=True)
async def job_kill(ctx: Context, job_id: int) -> str:
    """Kill a background job and its descendants. Returns its remaining output."""
    await _get_job(ctx, job_id).kill()
    return await _read_job_output(ctx, job_id, wait=0)


@tool(read_only=True, idempotent=True)
async def job_list(ctx: Context) -> str:
    """List the background jobs."""
    lines = [
        f"{job_id}\t{'running' if job.running else 'ended'}\t{' '.join(job.command.split())[:100]}"
        for job_id, job in _get_state(ctx).jobs.items()
    ]
    return "\n".join(lines) or "No jobs. Start one with bash and background."


TOOLS = (bash, job_output, job_input, job_kill, job_list)


def _get_state(ctx: Context) -> _PluginState:
    if "shell" not in ctx.state:
        ctx.state["shell"] = _PluginState(ctx.shell.session())
    state: _PluginState = ctx.state["shell"]
    return state


def _get_job(ctx: Context, job_id: int) -> Job:
    if job := _get_state(ctx).jobs.get(job_id):
        return job
    raise InvalidArgument(f"there is no job {job_id}. job_list shows the valid ids.")


def _ensure_job_capacity(state: _PluginState) -> None:
    """At `MAX_JOBS`, evict the oldest job that has exited, or raise `InvalidArgument`."""
    if len(state.jobs) < MAX_JOBS:
        return
    exited_id = next((job_id for job_id, job in state.jobs.items() if not job.running), None)
    if exited_id is None:
        raise InvalidArgument(f"{MAX_JOBS} jobs are running. Kill one with job_kill.")
    del state.jobs[exited_id]
    state.partial_characters.pop(exited_id, None)


async def _read_job_output(ctx: Context, job_id: int, wait: float) -> str:
    output = await _get_job(ctx, job_id).read(wait=wait)
    partial_characters = _get_state(ctx).partial_characters
    data = partial_characters.pop(job_id, b"") + output.data
    if output.result is None:
        data, partial_characters[job_id] = _split_partial_character(data)
    text = await _format_output(ctx, data, output.omitted, MAX_INLINE_SIZE)
    if output.result is None:
        return _join_sections([text or "[no new output]", "[still running]"])
    return _join_sections([text, _format_exit_status(output.result), *_format_notes(output.result)])


def _split_partial_character(data: bytes) -> tuple[bytes, bytes]:
    """Split `data` before a trailing incomplete UTF-8 sequence."""
    tail = data[-3:]
    _, decoded_size = codecs.utf_8_decode(tail, "replace", False)
    partial_character = tail[decoded_size:]
    return data.removesuffix(partial_character), partial_character


async def _format_output(ctx: Context, data: bytes, omitted_size: int, max_size: int) -> str:
    """Decode `data`. Beyond `max_size`, save it to a file and return its head, tail and path."""
    if len(data) <= max_size:
        return data.decode(errors="replace")
    total_size = len(data) + omitted_size
    try:
        path = await _save_output(ctx, _truncate_middle(data, total_size, MAX_OUTPUT_FILE_SIZE))
        hint = f"; {'all' if total_size <= MAX_OUTPUT_FILE_SIZE else 'more'} of it is in {path}"
    except SeamkitError:  # The command has run, so a full disk must not lose its result.
        hint = ""
    return _truncate_middle(data, total_size, max_size, hint).decode(errors="replace")


async def _save_output(ctx: Context, data: bytes) -> str:
    """Write `data` to a new file. A reused path would make an earlier result refer to it."""
    file_id = next(_get_state(ctx).file_ids)
    if file_id >= MAX_OUTPUT_FILES:
        with suppress(NotFound):
            await ctx.fs.remove(_get_output_path(ctx, file_id - MAX_OUTPUT_FILES))
    path = _get_output_path(ctx, file_id)
    await ctx.fs.write_bytes(path, data)
    return path


def _get_output_path(ctx: Context, file_id: int) -> str:
    return f"{ctx.tmp}/seamkit-output-{file_id}.txt"


def _truncate_middle(data: bytes, total_size: int, max_size: int, hint: str = "") -> bytes:
    if len(data) <= max_size:
        return data
    half_size = max_size // 2
    marker = f"\n[{total_size - 2 * half_size:,} of {total_size:,} bytes omitted{hint}]\n"
    return data[:half_size] + marker.encode() + data[-half_size:]


def _format_exit_status(completed: Completed) -> str:
    if completed.timed_out:
        return "[timed out, and was killed. Give a longer timeout, or use background]"
    if completed.signal:
        return f"[killed by signal {completed.signal}: {_get_signal_name(completed.signal)}]"
    return f"[exit code {completed.exit_code}]"


def _get_signal_name(signal_number: int) -> str:
    return signal.Signals(signal_number).name if signal_number in signal.Signals else "unnamed"


def _format_notes(completed: Completed) -> list[str]:
    return [f"[note: {note}]" for note in completed.notes]


def _join_sections(sections: list[str]) -> str:
    return "\n".join(section.removesuffix("\n") for section in sections if section)
