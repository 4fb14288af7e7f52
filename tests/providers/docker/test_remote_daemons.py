"""The test daemon, accessed through the transports of a remote daemon."""

import asyncio
import hashlib
import os
import ssl
import subprocess
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

import anyio
import pytest
from docker.context import ContextAPI

from seamkit.capabilities.errors import ProviderError
from seamkit.capabilities.grant import Mask
from tests.targets.sshd import USER, read_public_key


@pytest.fixture
async def start_relay(docker_host):
    """Yield a function that starts a loopback relay to the daemon and returns its address."""

    async def copy_stream(source, sink):
        with suppress(OSError):
            while data := await source.read(1 << 16):
                sink.write(data)
                await sink.drain()
        sink.close()

    async def handle_connection(reader, writer):
        daemon_reader, daemon_writer = await asyncio.open_unix_connection(
            docker_host[len("unix://") :]
        )
        await asyncio.gather(copy_stream(reader, daemon_writer), copy_stream(daemon_reader, writer))

    async def listen(tls=None):
        server = await asyncio.start_server(
            lambda *streams: tasks.create_task(handle_connection(*streams)) and None,
            "127.0.0.1",
            0,
            ssl=tls,
        )
        servers.callback(server.close)
        return f"tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}"

    async with asyncio.TaskGroup() as tasks, AsyncExitStack() as servers:
        yield listen


@pytest.fixture
async def tcp(start_relay):
    return {"host": await start_relay()}


@pytest.fixture
async def context(start_relay):
    ContextAPI.create_context("remote", host=await start_relay(), skip_tls_verify=True)
    return {"context": "remote"}


@pytest.fixture
async def tls(start_relay, tmp_path, monkeypatch):
    request = "req -x509 -newkey ed25519 -nodes -keyout key.pem -out cert.pem -subj /CN=test"
    extensions = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(["openssl", *request.split(), *extensions], cwd=tmp_path, capture_output=True)
    (tmp_path / "ca.pem").symlink_to("cert.pem")
    server = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=tmp_path / "ca.pem")
    server.load_cert_chain(tmp_path / "cert.pem", tmp_path / "key.pem")
    server.verify_mode = ssl.CERT_REQUIRED
    monkeypatch.setenv("DOCKER_TLS_VERIFY", "1")
    monkeypatch.setenv("DOCKER_CERT_PATH", str(tmp_path))
    monkeypatch.setenv("DOCKER_HOST", await start_relay(server))
    return {}


@pytest.fixture
def ssh(new_sshd, docker_host, tmp_path, monkeypatch):
    server = new_sshd()
    server.start(f"SetEnv HOME={server.home} DOCKER_HOST={docker_host}")
    (tmp_path / ".ssh").mkdir()
    (tmp_path / ".ssh/config").write_text(f"IdentityFile {server.client_key}\n")
    known_hosts = f"[127.0.0.1]:{server.port} {read_public_key(server.host_key)}\n"
    (tmp_path / ".ssh/known_hosts").write_text(known_hosts)
    monkeypatch.setenv("HOME", str(tmp_path))
    return {"host": f"ssh://{USER}@127.0.0.1:{server.port}"}


@pytest.fixture(params=["tcp", "context", "tls", "ssh"])
def remote_provider(request, docker):
    return replace(docker, **{"host": None, **request.getfixturevalue(request.param)})


async def test_a_remote_daemon_supports_the_whole_sandbox_lifecycle(
    start_relay, remote_provider, start_container, list_resources
):
    container = await start_container(remote_provider, workspace=os.curdir)
    assert (container.link.place.directory, container.link.place.shared) == (None, False)
    await container.run_shell("mkdir -p /.seamkit/run/locked; echo secret > /tmp/a")
    masks = (Mask("/tmp/a", "hidden", False), Mask("/.seamkit/run/locked", "read-only", True))
    await container.reconnect(masks=masks)
    assert "Read-only" in await container.run_shell("cat /tmp/a; touch /.seamkit/run/locked/a")

    await container.link.send(b"echo ready; exec cat\n")
    assert await container.link.receive() == b"ready\n"
    payload, echoed = os.urandom(4 << 20), bytearray()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(container.link.send, payload)
        while len(echoed) < len(payload) and (data := await container.link.receive()):
            echoed += data
    assert hashlib.sha1(echoed).digest() == hashlib.sha1(payload).digest()

    await container.link.aclose()
    await container.reconnect(masks=())
    # Not yet copied back, so it is kept.
    assert await container.run_shell("cat /tmp/a") == "secret"
    await container.link.aclose()
    await container.release()
    assert list_resources(container.launch.id) == []


async def test_an_unreachable_daemon_raises_a_one_line_error_with_the_remedy(
    start_container, docker, tmp_path
):
    with pytest.raises(ProviderError) as raised:
        await start_container(replace(docker, host=f"unix://{tmp_path}/absent"))
    assert str(raised.value) == (
        f"Cannot reach Docker at unix://{tmp_path}/absent: [Errno 2] No such file or directory. "
        "Start Docker, or name another daemon with provider.host or provider.context."
    )


async def test_an_unknown_context_does_not_fall_back_to_the_default(start_container, docker):
    with pytest.raises(ProviderError, match="docker context ls"):
        await start_container(replace(docker, host=None, context="absent"))
