import os
import socket

import pytest

import seamkit
from seamkit.providers.docker import direct_socket
from seamkit.providers.docker.direct_socket import SOCKET_NAME, DirectSocket


@pytest.fixture
def accepted_connections(monkeypatch):
    """The connections that workers made."""
    connections, accept_connection = [], DirectSocket.accept_connection

    def record_connection(listener):
        connections.extend(filter(None, [connection := accept_connection(listener)]))
        return connection

    monkeypatch.setattr(DirectSocket, "accept_connection", record_connection)
    return connections


async def test_a_sandbox_with_a_workspace_bypasses_the_daemon_and_leaves_no_socket(
    docker_provider, workspace, state_directory, accepted_connections
):
    async with seamkit.open({"workspace": str(workspace), "provider": docker_provider}) as box:
        assert (await box.shell.run("echo up")).stdout == b"up\n"
        assert len(accepted_connections) == 1
        assert os.listdir(state_directory / "docker/sockets" / box.id) == []


async def test_a_worker_that_cannot_reach_the_socket_uses_the_attach_stream(
    docker_provider, accepted_connections
):
    async with seamkit.open({"provider": docker_provider}) as box:
        assert (await box.shell.run("echo up")).stdout == b"up\n"
        assert not accepted_connections


async def test_a_command_cannot_expose_the_socket_directory_to_other_users(
    docker_provider, workspace, state_directory
):
    config = {"workspace": str(workspace), "provider": docker_provider}
    async with seamkit.open(config, profile="container") as box:
        assert b"Read-only" in (await box.shell.run("chmod 777 /.seamkit/socket")).stderr
        assert (state_directory / "docker/sockets" / box.id).stat().st_mode & 0o777 == 0o700


async def test_a_copy_opens_if_the_daemon_cannot_see_the_state_directory(
    docker_provider, workspace, tmp_path, monkeypatch, accepted_connections
):
    monkeypatch.setattr(direct_socket, "create_directory", lambda _: tmp_path / "absent")
    async with seamkit.open({"workspace": str(workspace), "provider": docker_provider}) as box:
        assert (await box.shell.run("echo up")).stdout == b"up\n"
        assert not accepted_connections


async def test_a_recreated_container_gets_a_new_socket(
    mounted_config, workspace, state_directory, accepted_connections
):
    async with seamkit.open(mounted_config) as box:
        (workspace / ".env").write_text("secret")
        assert (await box.shell.run("cat .env; echo up")).stdout == b"up\n"
        assert len(accepted_connections) == 2
        assert os.listdir(state_directory / "docker/sockets" / box.id) == []


def test_the_directory_path_may_exceed_the_socket_address_limit(tmp_path, monkeypatch):
    (directory := tmp_path / ("long" * 50)).mkdir()
    monkeypatch.chdir(directory)
    listener = DirectSocket(directory)
    with socket.socket(socket.AF_UNIX) as worker:
        worker.connect(SOCKET_NAME)
        with listener.accept_connection() as host:
            worker.send(b"!")
            assert host.recv(1) == b"!"
