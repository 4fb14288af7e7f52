"""Limits on the duration, output size and memory of the host's git processes."""

import os
import select
import selectors
import subprocess
import time
from contextlib import suppress

from seamkit.providers.portable.fs.regular_files import READ_CHUNK_SIZE
from seamkit.providers.portable.git.state import GitCommandError

TERMINATION_TIMEOUT = 5


def add_memory_limit(argv: list[str], max_memory_size: int) -> list[str]:
    """Return `argv` with a limit on its heap, in bytes. Only Linux enforces it."""
    script = f'ulimit -d {max_memory_size >> 10} 2>/dev/null; exec "$@"'
    return ["/bin/sh", "-c", script, "sh", *argv]


def collect_output(
    process: subprocess.Popen[bytes], input: bytes, timeout: float, max_output_size: int
) -> tuple[bytes, bytes]:
    """Write `input`, wait for `process` to exit, and return its stdout and stderr.

    Raises:
        GitCommandError: The process exceeded `timeout` or `max_output_size`, and was terminated.
    """
    deadline = time.monotonic() + timeout
    try:
        output = _communicate(process, input, deadline, max_output_size)
        process.wait(deadline - time.monotonic())
    except TimeoutError, subprocess.TimeoutExpired:
        raise GitCommandError(f"git timed out after {timeout} s") from None
    finally:
        process.terminate()  # Git removes its lock files on SIGTERM.
        with suppress(subprocess.TimeoutExpired):
            process.wait(TERMINATION_TIMEOUT)
        process.kill()
    return output


def _communicate(
    process: subprocess.Popen[bytes], input: bytes, deadline: float, max_output_size: int
) -> tuple[bytes, bytes]:
    stdout, stderr, pending_input = bytearray(), bytearray(), memoryview(input)
    with selectors.DefaultSelector() as selector:
        if process.stdin:
            selector.register(process.stdin, selectors.EVENT_WRITE)
        for pipe, buffer in (process.stdout, stdout), (process.stderr, stderr):
            if pipe:
                selector.register(pipe, selectors.EVENT_READ, buffer)
        while selector.get_map():
            if (timeout := deadline - time.monotonic()) <= 0:
                raise TimeoutError
            for key, _ in selector.select(timeout):
                if process.stdin and key.fileobj is process.stdin:
                    pending_input = _write_chunk(key.fd, pending_input)
                    if not pending_input:
                        selector.unregister(process.stdin)
                        process.stdin.close()
                elif chunk := os.read(key.fd, READ_CHUNK_SIZE):
                    key.data.extend(chunk)
                else:
                    selector.unregister(key.fileobj)
            if len(stdout) + len(stderr) > max_output_size:
                raise GitCommandError(f"git's output exceeds {max_output_size} bytes")
    return bytes(stdout), bytes(stderr)


def _write_chunk(fd: int, data: memoryview) -> memoryview:
    """Return the part of `data` that remains to be written."""
    try:
        return data[os.write(fd, data[: select.PIPE_BUF]) :]
    except BrokenPipeError:
        return data[:0]
