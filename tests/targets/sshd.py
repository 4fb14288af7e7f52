"""A private sshd on loopback, for tests that configure it or kill it."""

import contextlib
import os
import pwd
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.support.waiting import wait_until_sync
from tests.targets.services import skip_or_fail

USER = pwd.getpwuid(os.getuid()).pw_name


def generate_key(path, *options):
    subprocess.run(
        ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", *options, "-f", path], check=True
    )
    return path


def read_public_key(key):
    return " ".join(Path(f"{key}.pub").read_text().split()[:2])


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Sshd:
    def __init__(self, program, directory):
        self._program, self.directory, self.port = program, directory, find_free_port()
        self.home = directory / "home"
        self.home.mkdir()
        self.host_key = generate_key(directory / "host_key")
        self.client_key = generate_key(directory / "client_key")
        self.known_hosts = directory / "known_hosts"
        self.known_hosts.write_text(f"127.0.0.1 {read_public_key(self.host_key)}\n")
        self._process = None

    def build_settings(self, **overrides):
        """Return the fields of an `SSH` provider that connects to this server."""
        return {
            "host": "127.0.0.1",
            "port": self.port,
            "user": USER,
            "key_file": self.client_key,
            "known_hosts": self.known_hosts,
            "config_file": Path(os.devnull),
            **overrides,
        }

    def build_provider_config(self, **overrides):
        fields = self.build_settings(**overrides).items()
        return {
            "type": "ssh",
            **{key: str(value) if isinstance(value, Path) else value for key, value in fields},
        }

    def start(self, *options):
        config = self.directory / "sshd_config"
        lines = [
            *options,
            f"ListenAddress 127.0.0.1:{self.port}",
            f"HostKey {self.host_key}",
            f"AuthorizedKeysFile {self.client_key}.pub",
            f"SetEnv HOME={self.home}",
            f"AllowUsers {USER}",
            "AuthenticationMethods publickey",
            "PermitOpen 127.0.0.1:*",
            "PermitUserRC no",
            "PidFile none",
            "StrictModes no",
            "UsePAM no",
        ]
        config.write_text("\n".join(lines) + "\n")
        log = self.directory / "log"
        log.write_text("")
        self._process = subprocess.Popen([self._program, "-D", "-f", config, "-E", log])

        def is_listening():
            assert self._process.poll() is None, log.read_text()
            return "Server listening" in log.read_text()

        wait_until_sync(is_listening)
        return self

    def kill(self):
        """Kill the listener and each session's sshd, but not the sessions' commands."""
        if self._process:
            for pid in [*_iterate_session_pids(self._process.pid), self._process.pid]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self._process.wait()
            self._process = None


def _iterate_session_pids(parent_pid):
    with contextlib.suppress(OSError):
        for child in Path(f"/proc/{parent_pid}/task/{parent_pid}/children").read_text().split():
            if Path(f"/proc/{child}/comm").read_text().startswith("sshd"):
                yield from _iterate_session_pids(child)
                yield int(child)


@pytest.fixture
def new_sshd(tmp_path_factory, monkeypatch):
    """A factory for servers that are not started yet."""
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    program = shutil.which("sshd", path="/usr/sbin:/usr/local/sbin") or skip_or_fail("no sshd")
    if os.getuid() == 0 and not os.path.isdir("/run/sshd"):
        skip_or_fail("as root, sshd needs /run/sshd: run `scripts/services start DIR`")
    with contextlib.ExitStack() as servers:

        def create_server():
            server = Sshd(program, tmp_path_factory.mktemp("sshd"))
            servers.callback(server.kill)
            return server

        yield create_server


@pytest.fixture
def sshd(new_sshd):
    return new_sshd().start()
