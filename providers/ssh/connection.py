"""An SSH connection through any number of hops. Every function in this module blocks."""

import contextlib
import logging
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import paramiko

from seamkit.capabilities.errors import ProviderError
from seamkit.providers.ssh.authentication import authenticate
from seamkit.providers.ssh.known_hosts import KnownHosts
from seamkit.providers.ssh.route import Hop, resolve_route
from seamkit.providers.ssh.settings import SSHSettings
from seamkit.providers.transport.sockets import close_on_fork

WINDOW_SIZE = 16 << 20
CIPHERS = (
    "aes128-gcm@openssh.com",  # One call into OpenSSL for each packet, with no separate MAC.
    "aes256-gcm@openssh.com",
    "aes128-ctr",
    "aes192-ctr",
    "aes256-ctr",
)

# Without a handler, paramiko prints a traceback for each failure that is also raised.
LOGGER = logging.getLogger("seamkit.ssh")
LOGGER.addHandler(logging.NullHandler())


class _Transport(paramiko.Transport):
    known_hosts: KnownHosts

    @property
    def preferred_keys(self) -> tuple[str, ...]:
        return self.known_hosts.sort_algorithms(tuple(super().preferred_keys))


class _QuickAckSocket(socket.socket):
    """Until a command starts, sshd delays each packet until the previous one is acknowledged.
    Linux delays that acknowledgement by 40 ms, unless TCP_QUICKACK is set after each send."""

    uses_quick_ack = hasattr(socket, "TCP_QUICKACK")

    def send(self, data: Any, flags: int = 0, /) -> int:
        sent_size = super().send(data, flags)
        if self.uses_quick_ack:
            self.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
        return sent_size


class _TunnelChannel(paramiko.Channel):
    """Suppresses errors in `close`, which would end the transport's thread with a traceback."""

    def close(self) -> None:
        with contextlib.suppress(OSError, EOFError, paramiko.SSHException):
            super().close()


class Connection:
    """Another thread may call `close` at any time, which makes `start_command` fail."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._is_closed = False
        self._cleanups: list[Callable[[], object]] = []
        self._read_proxy_error: Callable[[], str] = str
        self.hop_identities: list[str] = []
        """The user, address and host key of each hop that has been authenticated."""

    def start_command(self, settings: SSHSettings, command: str) -> paramiko.Channel:
        transport = None
        for hop in resolve_route(settings):
            try:
                stream = self._open_tunnel(transport, hop) if transport else self._open_socket(hop)
                transport = self._start_transport(stream, hop)
                host_key = transport.get_remote_server_key().get_base64()
                address = f"{hop.hostname}:{hop.port} {hop.proxy_command}"
                self.hop_identities.append(f"{transport.get_username()}@{address} {host_key}")
            except (OSError, EOFError, UnicodeError, paramiko.SSHException) as error:
                cause = self._read_proxy_error() or str(error) or "the connection was closed"
                raise ProviderError(
                    f"Cannot reach {hop}: {cause}. Check provider.host, provider.port and "
                    "provider.jump, and that an SSH server runs there."
                ) from error
        assert transport
        try:
            channel = transport.open_session(timeout=hop.timeout)
            channel.exec_command(command)
        except (OSError, EOFError, paramiko.SSHException) as error:
            raise ProviderError(
                f"{hop} accepted the login but would not run a command: {error}. The account "
                "needs a shell, and sshd's MaxSessions must be at least 1."
            ) from error
        if isinstance(transport.sock, _QuickAckSocket):
            transport.sock.uses_quick_ack = False
        return channel

    def close(self) -> None:
        """Close the socket first and then each layer above it, so that none blocks on a stall."""
        with self._lock:
            self._is_closed = True
            while self._cleanups:
                with contextlib.suppress(OSError, EOFError):
                    self._cleanups.pop(0)()

    def _add_cleanup(self, cleanup: Callable[[], object]) -> None:
        with self._lock:
            self._cleanups.append(cleanup)
        if self._is_closed:
            self.close()
            raise ConnectionAbortedError

    def _open_socket(self, hop: Hop) -> socket.socket:
        if hop.proxy_command:
            sock = self._start_proxy(hop.proxy_command)
        else:
            tcp_socket = socket.create_connection((hop.hostname, hop.port), hop.timeout)
            sock = _QuickAckSocket(fileno=tcp_socket.detach())
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        close_on_fork(sock)
        self._add_cleanup(lambda: _shut_down_socket(sock))
        return sock

    def _start_proxy(self, command: str) -> socket.socket:
        """paramiko's `ProxyCommand` uses no shell, never drains stderr and leaves a zombie."""
        client_socket, proxy_socket = socket.socketpair()
        stderr = tempfile.TemporaryFile()  # noqa: SIM115
        with proxy_socket:
            proxy = subprocess.Popen(
                [os.environ.get("SHELL") or "/bin/sh", "-c", command],  # As OpenSSH does.
                stdin=proxy_socket.fileno(),
                stdout=proxy_socket.fileno(),
                stderr=stderr,
                start_new_session=True,
            )

        def read_error() -> str:
            text = b"" if stderr.closed else os.pread(stderr.fileno(), 2048, 0).strip()
            return f"its ProxyCommand printed: {text.decode(errors='replace')}" if text else ""

        def kill_proxy() -> None:
            with stderr, proxy:
                _shut_down_socket(client_socket)
                os.killpg(proxy.pid, signal.SIGKILL)

        self._read_proxy_error = read_error
        self._add_cleanup(kill_proxy)
        return client_socket

    def _open_tunnel(self, jump_transport: paramiko.Transport, hop: Hop) -> paramiko.Channel:
        destination = (hop.hostname, hop.port)
        channel = jump_transport.open_channel(
            "direct-tcpip", destination, ("127.0.0.1", 0), timeout=hop.timeout
        )
        channel.__class__ = _TunnelChannel
        return channel

    def _start_transport(
        self, stream: socket.socket | paramiko.Channel, hop: Hop
    ) -> paramiko.Transport:
        transport = _Transport(stream, default_window_size=WINDOW_SIZE)
        transport.known_hosts = KnownHosts(hop)
        transport.set_log_channel(LOGGER.name)
        transport.get_security_options().ciphers = CIPHERS
        transport.banner_timeout = transport.handshake_timeout = hop.timeout
        self._add_cleanup(transport.close)
        transport.start_client()
        transport.known_hosts.verify_host_key(transport.get_remote_server_key())
        authenticate(transport, hop)
        return transport


def _shut_down_socket(sock: socket.socket) -> None:
    """`close` alone would not wake the threads that are blocked on `sock`."""
    with sock, contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
