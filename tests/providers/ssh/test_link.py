import gc
import os
import random
import socket
import threading
from contextlib import aclosing, closing

import anyio
import paramiko
import pytest

from seamkit.capabilities.errors import ProviderError
from seamkit.providers.ssh import SSH
from seamkit.providers.ssh.connection import Connection
from tests.support.links import build_launch, receive_bytes, send_and_receive
from tests.targets.relay import Relay
from tests.targets.sshd import USER

DATA = random.Random(0).randbytes(6 << 20)


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


async def connect(sshd, *program, **overrides):
    return aclosing(await SSH(**sshd.build_settings(**overrides)).connect(build_launch(*program)))


async def test_data_is_preserved_during_rekeying(new_sshd):
    async with await connect(new_sshd().start("RekeyLimit 1M")) as link:
        assert await send_and_receive(link, DATA) == DATA
        assert await send_and_receive(link, b"small") == b"small"


async def test_data_is_preserved_through_a_jump_host(sshd):
    async with await connect(sshd, jump=f"{USER}@127.0.0.1:{sshd.port}") as link:
        assert await send_and_receive(link, DATA) == DATA


async def test_stderr_larger_than_the_window_does_not_block(sshd):
    program = "import sys; sys.stderr.write('x' * (20 << 20) + 'last'); print('out'); sys.exit(3)"
    async with await connect(sshd, program) as link:
        assert await receive_bytes(link, 99) == b"out\n"
        assert (await link.diagnose()).endswith("xlast (exit code 3)")


async def test_an_empty_packet_does_not_block_the_event_loop(sshd):
    async with await connect(sshd) as link:
        link._channel.settimeout(2)
        link._channel.in_buffer.feed(b"")
        with anyio.move_on_after(0.1) as scope:
            await link.receive()
        assert scope.cancelled_caught


async def test_a_disconnect_ends_the_link(sshd):
    with Relay(sshd.port) as relay:
        async with await connect(sshd, port=relay.port) as link:
            relay.disconnect()
            assert await link.receive() == b""
            assert "SSH connection broke" in await link.diagnose()
            with pytest.raises(OSError):
                await link.send(b"x")


def test_a_jump_host_that_is_lost_leaves_no_traceback_in_a_thread(sshd, monkeypatch):
    tracebacks = []
    monkeypatch.setattr(threading, "excepthook", tracebacks.append)
    with Relay(sshd.port) as relay, closing(Connection()) as connection:
        ssh = SSH(**sshd.build_settings(jump=f"{USER}@127.0.0.1:{relay.port}"))
        inner_transport = connection.start_command(ssh, "cat").get_transport()
        # The inner transport reads EOF first, and cannot send its close message.
        relay.stall()
        inner_transport.sock.get_transport().sock.shutdown(socket.SHUT_WR)
        inner_transport.sock.in_buffer.close()
        inner_transport.join()
    assert tracebacks == []


@pytest.mark.parametrize("jump", [False, True])
async def test_a_stalled_link_blocks_neither_the_event_loop_nor_closing(sshd, jump):
    with Relay(sshd.port) as relay:
        route = {"jump": f"{USER}@127.0.0.1:{relay.port}"} if jump else {"port": relay.port}
        async with await connect(sshd, **route) as link:
            relay.stall()
            while link.send_nowait(DATA[:8000]):
                pass
            with anyio.move_on_after(0.1) as scope:
                await link.send(DATA)
            assert scope.cancelled_caught
        assert await link.receive() == b""


async def test_a_cancelled_login_closes_the_socket(sshd):
    with socket.create_server(("127.0.0.1", 0)) as silent_server:
        with anyio.move_on_after(0.3):
            await connect(sshd, port=silent_server.getsockname()[1])
        silent_server.settimeout(5)
        with silent_server.accept()[0] as peer:
            peer.settimeout(5)
            while peer.recv(999):
                pass


async def test_closing_and_failing_leave_no_thread_or_descriptor(sshd):
    async def connect_and_count_fds():
        async with await connect(sshd) as link:
            assert await send_and_receive(link, b"x") == b"x"
        with pytest.raises(ProviderError):
            await connect(sshd, key_file=sshd.host_key)
        for thread in threading.enumerate():
            if isinstance(thread, paramiko.Transport):
                thread.join(5)
                assert not thread.is_alive()
        gc.collect()
        return len(os.listdir("/dev/fd"))

    assert await connect_and_count_fds() >= await connect_and_count_fds()
