"""The link to the worker. A socket pair connects the two event loops, and bounds the buffering."""

import asyncio
import contextlib
import socket
import time

import e2b

from seamkit.capabilities.provider import Launch, Link, Place
from seamkit.providers.e2b.account import OUTPUT_TAIL_LENGTH, SHELL, Account, discard_sandbox
from seamkit.providers.e2b.loop import SdkTask
from seamkit.providers.transport.login_shell import build_shell_command
from seamkit.providers.transport.printable import PrintableLink
from seamkit.providers.transport.sockets import Socket

MAX_BATCH_SIZE = 256 << 10
CLOSE_TIMEOUT = 2
RETRY_DELAYS = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2)


class RateLimiter:
    """E2B allows 40,000 requests a minute from one address, so all links share one budget."""

    REQUESTS_PER_SECOND = 500
    BURST_SECONDS = 10

    def __init__(self) -> None:
        self._next_request_time = float("-inf")

    async def wait(self) -> None:
        now = time.monotonic()
        self._next_request_time = (
            max(self._next_request_time, now - self.BURST_SECONDS) + 1 / self.REQUESTS_PER_SECOND
        )
        if self._next_request_time > now:
            await asyncio.sleep(self._next_request_time - now)


_RATE_LIMITER = RateLimiter()


async def open_link(account: Account, launch: Launch) -> Link:
    link_socket, relay_socket = socket.socketpair()
    relay_socket.setblocking(False)
    relay = _Relay(relay_socket)
    try:
        place = await account.run_on_sdk_loop(relay.start_worker(account, launch))
    except BaseException:
        link_socket.close()
        relay_socket.close()
        raise
    return PrintableLink(_E2BLink(link_socket, place, relay, SdkTask(relay.run())))


class _Relay:
    """Forwards bytes between the socket and the worker's stdio. It runs on the SDK's loop."""

    def __init__(self, relay_socket: socket.socket) -> None:
        self.stderr_tail = ""
        self._socket = relay_socket

    async def start_worker(self, account: Account, launch: Launch) -> Place:
        is_new_sandbox = launch.state is None
        sandbox, place = await (
            account.create_sandbox(launch) if is_new_sandbox else account.resume_sandbox(launch)
        )
        try:
            self._worker = await sandbox.commands.run(
                build_shell_command(
                    account.settings.python, (*launch.arguments, PrintableLink.ARGUMENT)
                ),
                background=True,
                user="root",  # The template's user has sudo: only root can confine it.
                cwd="/",
                stdin=True,
                timeout=0,
                retain_output=False,
                shell=SHELL,
                on_stdout=self._forward_output,
                on_stderr=self._append_stderr,
            )
        except BaseException:
            if is_new_sandbox:
                await discard_sandbox(sandbox)
            elif launch.attaching:
                await account.release_sandbox(launch)
            raise
        return place

    async def run(self) -> None:
        """Return at the first error, because output that E2B drops is never replayed."""
        input_task = asyncio.create_task(self._forward_input())
        exit_task = asyncio.create_task(self._worker.wait())
        tasks = [input_task, exit_task]
        with self._socket:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if input_task in done and input_task.exception():  # The worker's exit may explain it.
                done = (await asyncio.wait(tasks[1:], timeout=CLOSE_TIMEOUT / 4))[0] or done
            if error := done.pop().exception():
                has_exited = isinstance(error, e2b.CommandExitException)
                self._append_stderr(
                    f" (exit code {self._worker.exit_code})" if has_exited else f" {error}"
                )
            # The SDK can lose a cancellation that races with a reply. EOF ends the input task.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._worker.disconnect()
        # E2B keeps stdin open after a disconnect. If this fails, the worker's idle timeout ends it.
        if self._worker.exit_code is None:
            with contextlib.suppress(Exception):
                await self._worker.close_stdin(request_timeout=CLOSE_TIMEOUT)

    async def _forward_output(self, text: str) -> None:
        await asyncio.get_running_loop().sock_sendall(self._socket, text.encode())

    async def _forward_input(self) -> None:
        """Keep one request in flight to preserve the order, and batch the queued writes."""
        while data := await asyncio.get_running_loop().sock_recv(self._socket, MAX_BATCH_SIZE):
            await self._send_with_retries(data)

    async def _send_with_retries(self, data: bytes) -> None:
        """Retry only after a rate limit. After any other error the bytes may have arrived."""
        for delay in RETRY_DELAYS:
            await _RATE_LIMITER.wait()
            with contextlib.suppress(e2b.RateLimitException):
                await self._worker.send_stdin(data)
                return
            await asyncio.sleep(delay)
        await self._worker.send_stdin(data)

    def _append_stderr(self, text: str) -> None:
        self.stderr_tail = (self.stderr_tail + text)[-OUTPUT_TAIL_LENGTH:]


class _E2BLink(Socket):
    def __init__(
        self, sock: socket.socket, place: Place, relay: _Relay, relay_task: SdkTask[None]
    ) -> None:
        super().__init__(sock)
        self.place, self._relay, self._relay_task = place, relay, relay_task

    async def diagnose(self) -> str:
        return self._relay.stderr_tail.strip()

    async def aclose(self) -> None:
        self.close()
        await self._relay_task.wait(CLOSE_TIMEOUT)
