"""A link over the stdin and stdout of a child process."""

import contextlib
import os
import select
import signal
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence

import anyio

from seamkit.capabilities.errors import ProviderError
from seamkit.capabilities.provider import Link, Place
from seamkit.providers.transport.sockets import Socket, close_on_fork

MAX_STDERR_SIZE = 4096
EXIT_TIMEOUT = 2.0
POLL_INTERVAL = 0.25


async def start_piped(
    argv: Sequence[str], place: Place, *, env: Mapping[str, str] | None = None
) -> Link:
    """Run `argv` in a new session, so that the terminal's Ctrl-C does not signal it.

    Raises:
        ProviderError: the program cannot be started.
    """
    # With one pair, a child that made its stdout non-blocking would change its stdin too.
    (sender, stdin), (receiver, stdout) = socket.socketpair(), socket.socketpair()
    with stdin, stdout:
        try:
            process = subprocess.Popen(
                argv,
                stdin=stdin.fileno(),
                stdout=stdout.fileno(),
                stderr=subprocess.PIPE,
                env=env,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            sender.close()
            receiver.close()
            raise ProviderError(
                f"Cannot start {argv[0]}: {error}. Check that it is installed and on PATH."
            ) from error
    return PipedLink(process, Socket(sender), Socket(receiver), place)


class PipedLink:
    def __init__(
        self, process: subprocess.Popen[bytes], stdin: Socket, stdout: Socket, place: Place
    ) -> None:
        self.place = place
        self._process, self._stdin, self._stdout = process, stdin, stdout
        self._stderr = b""
        # A thread, because a link belongs to no task group. It closes `exit_writer` on exit.
        self._exit_reader, exit_writer = socket.socketpair()
        close_on_fork(exit_writer)
        self._exit_lock = anyio.Lock()
        threading.Thread(
            target=self._drain_stderr_and_reap, args=(exit_writer,), daemon=True
        ).start()

    def send_nowait(self, data: bytes) -> int:
        return self._stdin.send_nowait(data)

    async def send(self, data: bytes) -> None:
        await self._stdin.send(data)

    async def receive(self) -> bytes:
        return await self._stdout.receive()

    async def diagnose(self) -> str:
        await self._wait_for_exit(EXIT_TIMEOUT)
        stderr = self._stderr.decode(errors="replace").strip()
        status = self._process.returncode
        if not status:
            return stderr
        exit_description = f"exit code {status}" if status > 0 else f"signal {-status}"
        return f"{stderr} ({exit_description})" if stderr else exit_description

    async def aclose(self) -> None:
        self._stdin.close()
        self._stdout.close()
        with anyio.CancelScope(shield=True):
            if not await self._wait_for_exit(EXIT_TIMEOUT):
                with contextlib.suppress(OSError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                await self._wait_for_exit(EXIT_TIMEOUT)
            async with self._exit_lock:
                self._exit_reader.close()

    async def _wait_for_exit(self, timeout: float) -> bool:
        """Return whether the child has exited within `timeout` seconds."""
        with anyio.move_on_after(timeout):
            async with self._exit_lock:
                if self._exit_reader.fileno() >= 0:
                    await anyio.wait_readable(self._exit_reader)
        return self._process.returncode is not None

    def _drain_stderr_and_reap(self, exit_writer: socket.socket) -> None:
        """Drain stderr, so that the child never blocks on it, and then reap the child."""
        assert self._process.stderr
        with exit_writer, self._process.stderr as stderr:
            poller = select.poll()
            poller.register(stderr, select.POLLIN)
            while True:
                # A grandchild, such as ssh's control master, may keep stderr open indefinitely.
                has_exited = self._process.poll() is not None
                if poller.poll(0 if has_exited else POLL_INTERVAL * 1000):
                    if not (chunk := os.read(stderr.fileno(), 1 << 16)):
                        break
                    self._stderr = (self._stderr + chunk)[-MAX_STDERR_SIZE:]
                if has_exited:
                    break
            self._process.wait()
