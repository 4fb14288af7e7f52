import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import seamkit
from tests.support.sandbox_processes import create_sleep_command, find_pids
from tests.support.waiting import wait_until_sync
from tests.targets import create_provider_fixture

provider = create_provider_fixture("local")


def test_many_threads_share_a_sandbox(config):
    with seamkit.open_sync(config) as box, ThreadPoolExecutor(8) as executor:
        outputs = executor.map(lambda n: box.shell.run(f"echo {n}").stdout, range(32))
        assert list(map(int, outputs)) == list(range(32))


def test_a_read_stream_can_be_passed_to_write_stream(config):
    content = bytes(range(256)) * 9000
    with seamkit.open_sync(config) as box:
        box.fs.write_stream("a", [content[:5], b"", content[5:]])
        with box.fs.read_stream("a") as chunks:
            box.fs.write_stream("b", chunks)
        assert box.fs.read_bytes("b") == content


def test_a_failed_stream_leaves_the_file_unchanged(config):
    def generate_chunks():
        yield bytes(1 << 20)
        raise KeyError

    with seamkit.open_sync(config) as box:
        box.fs.write_text("a", "old")
        with pytest.raises(KeyError):
            box.fs.write_stream("a", generate_chunks())
        assert box.fs.read_text("a") == "old"


def test_ctrl_c_kills_the_command_but_keeps_the_sandbox_open(config):
    command = create_sleep_command()

    def send_sigint():
        wait_until_sync(lambda: find_pids(command))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with seamkit.open_sync(config) as box, ThreadPoolExecutor(1) as executor:
        executor.submit(send_sigint)
        with pytest.raises(KeyboardInterrupt):
            box.shell.run(command)
        wait_until_sync(lambda: not find_pids(command))
        assert box.shell.run("echo on").stdout == b"on\n"


def test_closing_fails_the_calls_of_other_threads(config):
    command = create_sleep_command()
    with ThreadPoolExecutor(1) as executor:
        with seamkit.open_sync(config) as box:
            future = executor.submit(box.shell.run, command)
            wait_until_sync(lambda: find_pids(command))
        with pytest.raises(seamkit.ProviderError):
            future.result()


def test_a_call_after_closing_raises_provider_error(config):
    with seamkit.open_sync(config) as box:
        pass
    with pytest.raises(seamkit.ProviderError, match="closed"):
        box.fs.list()


def test_a_failed_open_leaks_no_thread(tmp_path):
    before = set(threading.enumerate())
    with pytest.raises(seamkit.ConfigError), seamkit.open_sync({"workspace": str(tmp_path / "no")}):
        pass
    assert set(threading.enumerate()) <= before


def test_the_blocking_sandbox_has_every_member_of_the_async_sandbox(config):
    with seamkit.open_sync(config) as box:
        public_names = {name for name in dir(box.inner) if not name.startswith("_")}
        assert public_names - set(dir(box)) == {"aclose"}  # Leaving the block closes it.
        assert box.shell.run('printf %s "$TMPDIR"').stdout.decode() == box.tmp
        user = box.subprocess.run(["id", "-u"]).stdout
        assert box.as_user(user.decode().strip()).subprocess.run(["id", "-u"]).stdout == user
        assert not box.closed
    assert box.closed
