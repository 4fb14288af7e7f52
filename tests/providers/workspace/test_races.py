"""Host writes, kills and link cuts race with sync. No version that the user wrote is lost."""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import anyio
import pytest

import seamkit
from tests.support.sandbox_processes import create_sleep_command, find_pids, find_pids_by_role
from tests.support.undo import list_temporary_paths, read_saved_files
from tests.support.waiting import wait_until, wait_until_sync
from tests.support.workspaces import read_files, write_files
from tests.targets import create_provider_fixture

provider = create_provider_fixture("local", "docker", "ssh")

SEED_COUNT = int(os.environ.get("SEAMKIT_TEST_SEED_COUNT", 1))
CLIENT_SCRIPT = Path(__file__).with_name("rewriting_client.py")
FILE_COUNT = 40
REWRITE_FILES = f"""
for n in $(seq 0 {FILE_COUNT - 1}); do
    if [ $((RANDOM % 5)) = 0 ]; then rm -f f$n; else echo sandbox $RANDOM > f$n; fi
done
"""


class HostEditor:
    """Writes unique tokens to random files in a thread. A write keeps the tokens that it read.

    So only sync can remove a token from the tree, and it must then have saved the token.
    """

    def __init__(self, workspace, seed):
        self.tokens = set()
        self._workspace = workspace
        self._random = random.Random(seed)
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._write_until_stopped)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop_event.set()
        self._thread.join()

    def _write_until_stopped(self):
        while not self._stop_event.wait(self._random.uniform(0, 0.004)):
            path = self._workspace / f"f{self._random.randrange(FILE_COUNT)}"
            token = f"<{len(self.tokens)}>"
            self._random.choice([write_in_place, append_token, write_by_rename])(path, token)
            self.tokens.add(token)


def write_in_place(path, token):
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o644), "r+") as file:
        text = file.read()
        file.seek(0)
        file.write(token + text)


def append_token(path, token):
    with path.open("a") as file:
        file.write(token)


def write_by_rename(path, token):
    text = ""
    with contextlib.suppress(FileNotFoundError):
        text = path.read_text()
    temporary_path = path.parent.with_name("editor.tmp")
    temporary_path.write_text(text + token)
    temporary_path.rename(path)


def assert_no_token_is_lost(editor, workspace, state_directory):
    saved_texts = [text for _, text in read_saved_files(state_directory)]
    texts = "".join([*read_files(workspace).values(), *saved_texts])
    assert editor.tokens
    assert editor.tokens - set(re.findall(r"<\d+>", texts)) == set()
    assert list_temporary_paths(workspace) == []


@pytest.mark.parametrize("seed", range(SEED_COUNT))
async def test_host_writes_race_with_sync(seed, config, workspace, state_directory):
    async with seamkit.open(config) as box:
        with HostEditor(workspace, seed) as editor:
            for _ in range(25):
                await box.shell.run(f"RANDOM={seed}$RANDOM\n{REWRITE_FILES}")
    assert_no_token_is_lost(editor, workspace, state_directory)


@pytest.mark.parametrize("seed", range(SEED_COUNT))
async def test_host_writes_race_with_link_cuts(seed, config, workspace, state_directory):
    """Killing the supervisor cuts the link on every provider."""
    generator = random.Random(seed)

    async def rewrite_until_disconnected():
        with contextlib.suppress(seamkit.ConnectionLost):
            while is_connected:
                await box.shell.run(REWRITE_FILES)

    async with seamkit.open(config) as box:
        with HostEditor(workspace, seed) as editor:
            for _ in range(2):
                await box.shell.start(f"exec {(command := create_sleep_command())}")
                await wait_until(lambda command=command: find_pids(command))
                supervisor_pid = find_pids_by_role(command)["supervisor"]
                is_connected = True
                async with anyio.create_task_group() as group:
                    group.start_soon(rewrite_until_disconnected)
                    await anyio.sleep(generator.uniform(0.1, 0.5))
                    os.kill(supervisor_pid, signal.SIGKILL)
                    is_connected = False
                with contextlib.suppress(seamkit.ConnectionLost):
                    await box.shell.run("true")
        await box.sync()
    assert_no_token_is_lost(editor, workspace, state_directory)


@contextlib.contextmanager
def run_client(config, command):
    """Provide the sandbox's id, and kill the client on exit."""
    argv = [sys.executable, CLIENT_SCRIPT, json.dumps(config), command]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as client:
        try:
            sandbox_id = client.stdout.readline().decode().strip()
            assert sandbox_id
            yield sandbox_id
        finally:
            client.kill()


@pytest.mark.parametrize("seed", range(SEED_COUNT))
async def test_host_writes_race_with_a_killed_client(seed, config, workspace, state_directory):
    with HostEditor(workspace, seed) as editor, run_client(config, REWRITE_FILES):
        await anyio.sleep(random.Random(seed).uniform(0.3, 1))
    async with seamkit.open(config):
        assert_no_token_is_lost(editor, workspace, state_directory)


async def test_a_client_killed_during_a_pull_leaves_no_temporary_name_and_can_be_undone(
    config, workspace
):
    old_files = {f"f{index}": "old" for index in range(750)}
    write_files(workspace, old_files)
    command = "for name in f*; do printf %s$RANDOM new > $name; done"
    with run_client(config, command) as sandbox_id:
        wait_until_sync(lambda: (workspace / "f0").read_text() != "old")
        wait_until_sync(lambda: list_temporary_paths(workspace))
    async with seamkit.open(config):
        assert list_temporary_paths(workspace) == []
    assert read_files(workspace).keys() == old_files.keys()
    subprocess.run([sys.executable, "-m", "seamkit", "undo", sandbox_id], check=True)
    assert read_files(workspace) == old_files
