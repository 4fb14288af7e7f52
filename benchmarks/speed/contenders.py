"""One interface over seamkit and each peer, using the fastest calls of its public API.

Each is opened with `open(stack, environment, target, workspace)`. Blocking libraries are called
directly, not in a thread, and every connection is kept open.
"""

import asyncio
import io
import json
import logging
import secrets
import shlex
import socket
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncssh
import docker
import paramiko
from pydantic_ai.workspaces import Workspace
from pydantic_ai_harness.docker_container import DockerContainerBackend
from swerex.runtime import abstract as rex
from swerex.runtime.remote import RemoteRuntime

import seamkit
from benchmarks.speed.environment import IMAGE, TOOLS
from benchmarks.speed.measure import FLOOR_NAME, SEAMKIT_NAME
from tests.targets.sshd import USER, find_free_port


class Contender:
    """`run` returns the exit code and stdout. Paths are relative to the workspace."""

    async def edit(self, path, old, new):
        await self.write(path, (await self.read(path)).replace(old, new))

    async def run_concurrently(self, argv, count):
        return await asyncio.gather(*(self.run(argv) for _ in range(count)))


class Seamkit(Contender):
    name = SEAMKIT_NAME

    async def open(self, stack, environment, target, workspace):
        self.box = await stack.enter_async_context(
            seamkit.open(environment.build_config(target, workspace))
        )
        assert self.box.config.audit
        self._session = self.box.shell.session()
        fs = self.box.fs
        self.read, self.write, self.edit = fs.read_bytes, fs.write_bytes, fs.edit
        self.upload = fs.upload

    async def run(self, argv):
        result = await self.box.subprocess.run(argv)
        return result.exit_code, result.stdout

    async def run_in_session(self, command):
        return (await self._session.run(command)).stdout.decode()


def _start_container(stack, environment, workspace, command, *volumes, network="none"):
    client = docker.DockerClient(environment.docker_host, version="1.41", max_pool_size=64)
    stack.callback(client.close)
    container = client.containers.run(
        IMAGE,
        command,
        detach=True,
        network_mode=network,
        volumes=[f"{workspace}:/workspace", *volumes],
        working_dir="/workspace",
    )
    stack.callback(container.remove, force=True)
    return container


class DockerPy(Contender):
    name = "docker-py"

    async def open(self, stack, environment, target, workspace):
        self._container = _start_container(stack, environment, workspace, ["sleep", "infinity"])

    async def run(self, argv):
        return tuple(self._container.exec_run(argv))

    async def run_concurrently(self, argv, count):
        with ThreadPoolExecutor(count) as threads:
            return [
                tuple(result) for result in threads.map(self._container.exec_run, [argv] * count)
            ]

    async def read(self, path):
        chunks, _ = self._container.get_archive(f"/workspace/{path}")
        with tarfile.open(fileobj=io.BytesIO(b"".join(chunks))) as archive:
            return archive.extractfile(archive.next()).read()

    async def write(self, path, data):
        member = tarfile.TarInfo(path)
        member.size = len(data)
        self._upload_archive(lambda archive: archive.addfile(member, io.BytesIO(data)))

    async def upload(self, source, path):
        self._upload_archive(lambda archive: archive.add(source, path))

    def _upload_archive(self, add_members):
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as archive:
            add_members(archive)
        self._container.put_archive("/workspace", packed.getvalue())


class PydanticAI(Contender):
    name = "Pydantic AI"

    async def open(self, stack, environment, target, workspace):
        mount = ["--volume", f"{workspace}:/workspace"]
        backend = DockerContainerBackend(
            image=IMAGE, allow_internet_access=False, docker_args=mount
        )
        stack.callback(self._remove_container, backend)
        self._workspace = Workspace(backend)
        self.read, self.write = self._workspace.read_bytes, self._workspace.write_bytes

    async def run(self, argv):
        result = await self._workspace.run(argv)
        return result.exit_code, result.stdout.encode()

    def _remove_container(self, backend):
        if backend.ref:
            subprocess.run(["docker", "rm", "--force", backend.ref.id], capture_output=True)


class SweRex(Contender):
    """Its server in a container, on the host's loopback, so without port forwarding."""

    name = "SWE-ReX"

    async def open(self, stack, environment, target, workspace):
        port, token = find_free_port(), secrets.token_hex()
        server = ["env", "PYTHONPATH=/swe-rex", "python3", "-m", "swerex"]
        server += ["--host", "127.0.0.1", "--port", str(port), "--auth-token", token]
        code = f"{TOOLS}/swe-rex:/swe-rex:ro"
        _start_container(stack, environment, workspace, server, code, network="host")
        self._runtime = RemoteRuntime(
            host="http://127.0.0.1", port=port, auth_token=token, logger=logging.getLogger("rex")
        )
        await self._runtime.wait_until_alive()
        await self._runtime.create_session(rex.CreateBashSessionRequest())

    async def run(self, argv):
        result = await self._runtime.execute(rex.Command(command=argv))
        return result.exit_code, result.stdout.encode()

    async def run_in_session(self, command):
        return (await self._runtime.run_in_session(rex.BashAction(command=command))).output

    async def read(self, path):
        return (await self._runtime.read_file(rex.ReadFileRequest(path=path))).content.encode()

    async def write(self, path, data):
        await self._runtime.write_file(rex.WriteFileRequest(path=path, content=data.decode()))

    async def upload(self, source, path):
        await self._runtime.upload(rex.UploadRequest(source_path=str(source), target_path=path))


class Paramiko(Contender):
    name = "paramiko"

    async def open(self, stack, environment, target, workspace):
        self._workspace, sshd = workspace, environment.sshd
        connection = socket.create_connection(("127.0.0.1", environment.get_ssh_port(target)))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.client = stack.enter_context(paramiko.SSHClient())
        self.client.load_system_host_keys(str(sshd.known_hosts))
        key = paramiko.Ed25519Key(filename=str(sshd.client_key))
        self.client.connect(
            "127.0.0.1", username=USER, pkey=key, sock=connection, look_for_keys=False
        )
        self._sftp = self.client.open_sftp()

    async def run(self, argv):
        with self.client.get_transport().open_session() as channel:
            channel.exec_command(f"cd {self._workspace} && {shlex.join(argv)}")
            output = b"".join(iter(lambda: channel.recv(1 << 20), b""))
            return channel.recv_exit_status(), output

    async def read(self, path):
        with self._sftp.open(f"{self._workspace}/{path}", "rb") as file:
            return file.read()

    async def write(self, path, data):
        with self._sftp.open(f"{self._workspace}/{path}", "wb") as file:
            file.set_pipelined()
            file.write(data)


class Floor(Contender):
    """The lower bound: blocking calls to `bare_server.py`, over a pipe or a paramiko channel."""

    name = FLOOR_NAME

    async def open(self, stack, environment, target, workspace):
        argv = [sys.executable, str(Path(__file__).with_name("bare_server.py"))]
        if target.startswith("ssh"):
            await (ssh := Paramiko()).open(stack, environment, target, workspace)
            command = f"cd {workspace} && {shlex.join(argv)}"
            self._requests, self._replies, _ = ssh.client.exec_command(command)
        else:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            server = stack.enter_context(subprocess.Popen(argv, cwd=workspace, **pipes))
            self._requests, self._replies = server.stdin, server.stdout

    async def run(self, argv):
        return int(self._send_request("run", *argv)), b""

    async def read(self, path):
        return self._send_request("read", path)

    async def write(self, path, data):
        self._send_request("write", path, data)

    def _send_request(self, verb, name, data=b""):
        self._requests.write(f"{verb} {name} {len(data)}\n".encode() + data)
        self._requests.flush()
        return self._replies.read(int(self._replies.readline()))


class AsyncSSH(Contender):
    name = "asyncssh"

    async def open(self, stack, environment, target, workspace):
        self._workspace, sshd = workspace, environment.sshd
        keys = {"client_keys": [sshd.client_key], "known_hosts": str(sshd.known_hosts)}
        self._connection = await stack.enter_async_context(
            asyncssh.connect(
                "127.0.0.1", environment.get_ssh_port(target), username=USER, config=None, **keys
            )
        )
        self._sftp = await self._connection.start_sftp_client()

    async def run(self, argv):
        result = await self._connection.run(
            f"cd {self._workspace} && {shlex.join(argv)}", encoding=None
        )
        return result.exit_status, result.stdout

    async def read(self, path):
        async with self._sftp.open(f"{self._workspace}/{path}", "rb") as file:
            return await file.read()

    async def write(self, path, data):
        async with self._sftp.open(f"{self._workspace}/{path}", "wb") as file:
            await file.write(data)


def run_program(argv, cwd, input=b""):
    result = subprocess.run(argv, cwd=cwd, input=input, stdout=subprocess.PIPE)
    return result.returncode, result.stdout


class Bwrap(Contender):
    name = "bwrap"

    async def open(self, stack, environment, target, workspace):
        self._workspace = workspace
        self._prefix = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session"]
        self._prefix += ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
        self._prefix += ["--tmpfs", "/tmp", "--bind", workspace, workspace]

    async def run(self, argv):
        return run_program([*self._prefix, *argv], self._workspace)


class Ripgrep(Bwrap):
    name = "ripgrep"


def write_sandbox_runtime_settings(environment):
    file = environment.make_directory("sandbox-runtime") / "settings.json"
    files = {"denyRead": [], "allowWrite": ["."], "denyWrite": []}
    network = {"allowedDomains": [], "deniedDomains": []}
    file.write_text(json.dumps({"filesystem": files, "network": network}))
    return file


class SandboxRuntime(Contender):
    """As a library, in a long-lived Node process."""

    name = "sandbox-runtime"

    async def open(self, stack, environment, target, workspace):
        library = TOOLS / "node/node_modules/@anthropic-ai/sandbox-runtime/dist/index.js"
        script = Path(__file__).with_name("sandbox_runtime.mjs")
        argv = ["node", script, library, write_sandbox_runtime_settings(environment)]
        self._node = stack.enter_context(
            subprocess.Popen(argv, cwd=workspace, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        )

    async def run(self, argv):
        self._node.stdin.write(shlex.join(argv).encode() + b"\n")
        self._node.stdin.flush()
        code, output = json.loads(self._node.stdout.readline())
        return code, output.encode()
