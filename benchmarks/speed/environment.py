"""The state of one run: its temporary directory, input files, servers and selected rows."""

import fnmatch
import json
import os
import random
import shutil
import sys
import sysconfig
import threading
from contextlib import ExitStack, suppress
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import seamkit
from tests.targets.relay import Relay
from tests.targets.sshd import Sshd

REPOSITORY = Path(__file__).resolve().parents[2]
TOOLS = REPOSITORY / ".tools/benchmark"
SEAMKIT_EXECUTABLE = str(Path(sys.executable).with_name("seamkit"))
IN_PLACE = {"provider": {"type": "local", "mount": True}}
IMAGE = "seamkit-test:python"
ROUND_TRIP_SECONDS = 0.05
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


def generate_text(size, seed=0):
    """Return `size` characters of distinct 64-byte lines."""
    return (
        random.Random(seed).randbytes(size * 31 // 64).hex("\n", -31).replace("\n", " \n") + " \n"
    )


class BenchmarkEnvironment(ExitStack):
    def __init__(self, temporary_directory, patterns, include_peers):
        super().__init__()
        self.include_peers = include_peers
        self.temporary_directory, self._patterns = temporary_directory, patterns or ["*"]
        self.docker_host = f"unix://{Path(os.environ['SEAMKIT_TEST_SERVICES'], 'docker.sock')}"
        # Nothing reads the user's config, writes to their state, or reaches their daemon.
        (self.make_directory("user") / "config.json").write_text("{}")
        os.environ.pop("SSH_AUTH_SOCK", None)
        os.environ.pop("DOCKER_CONTEXT", None)
        os.environ.update(
            SEAMKIT_STATE_DIR=str(temporary_directory / "user/state"),
            SEAMKIT_USER_CONFIG=str(temporary_directory / "user/config.yaml"),
            DOCKER_CONFIG=str(temporary_directory / "user"),
            DOCKER_HOST=self.docker_host,
            OTEL_SDK_DISABLED="true",
            DO_NOT_TRACK="1",
        )
        # The user config reaches the CLI and MCP rows too. A baseline without the key is in place.
        with suppress(seamkit.ConfigError):
            seamkit.load_config(IN_PLACE)
            Path(os.environ["SEAMKIT_USER_CONFIG"]).write_text(json.dumps(IN_PLACE))

    def is_selected(self, name):
        """A pattern also matches as a prefix: `docker` selects `docker/run`."""
        return any(fnmatch.fnmatch(name + "/", pattern + "/*") for pattern in self._patterns)

    def select_peers(self, *peers):
        return peers if self.include_peers else ()

    def make_directory(self, name):
        (self.temporary_directory / name).mkdir(parents=True, exist_ok=True)
        return self.temporary_directory / name

    def build_config(self, target, workspace):
        """Use the default policy and audit log. Work in place, as the peers do."""
        if target == "local":
            return {"workspace": str(workspace)}
        if target == "docker":
            provider = {"type": "docker", "image": IMAGE, "pull": "never", "mount": True}
            return {"workspace": str(workspace), "provider": provider}
        return {
            "provider": self.sshd.build_provider_config(
                directory=workspace, port=self.get_ssh_port(target)
            )
        }

    def get_ssh_port(self, target):
        return self.relay.port if target == "ssh-50ms" else self.sshd.port

    @cached_property
    def sshd(self):
        server = Sshd(shutil.which("sshd"), self.make_directory("sshd"))
        self.callback(server.kill)
        return server.start("Subsystem sftp internal-sftp")

    @cached_property
    def relay(self):
        return self.enter_context(Relay(self.sshd.port, delay=ROUND_TRIP_SECONDS / 2))

    @cached_property
    def web_port(self):
        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), _ZeroBytesHandler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        self.callback(server.shutdown)
        return server.server_port

    @cached_property
    def small_files(self):
        """2,000 files of 1 KiB."""
        for n in range(2000):
            (self.make_directory(f"small/{n // 50}") / f"{n}.txt").write_text(generate_text(KIB, n))
        return self.temporary_directory / "small"

    @cached_property
    def search_trees(self):
        """`source` has the installed packages. `project` has seamkit, and them as ignored files."""
        root = self.make_directory("trees")
        _copy_python_files(Path(sysconfig.get_path("purelib")), root / "source")
        for package in ("capabilities", "consumers", "policies", "providers", "runtime", "tests"):
            _copy_python_files(REPOSITORY / package, root / "project" / package)
        shutil.copytree(root / "source", root / "project/.venv")
        (root / "project/.gitignore").write_text(".venv/\n")
        os.sync()
        return root


class _ZeroBytesHandler(BaseHTTPRequestHandler):
    """Responds to GET /N with N zero bytes."""

    def do_GET(self):
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(bytes(int(self.path[1:])))


def _copy_python_files(source, destination):
    for file in source.rglob("*.py"):
        copy = destination / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
