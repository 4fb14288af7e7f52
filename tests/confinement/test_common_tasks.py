"""Common development tasks succeed under the default policy."""

import os
import re
from pathlib import Path

import pytest

import seamkit
from tests.targets import create_provider_fixture

SCRIPT = Path(__file__).with_name("common_tasks.sh").read_text()


provider = create_provider_fixture("local", "docker", "ssh")


@pytest.mark.parametrize("owner", [None, 4321], ids=["current user", "unknown user"])
async def test_common_tasks_succeed(config, provider, workspace, owner):
    if owner:
        if os.geteuid() or provider["type"] == "ssh":
            pytest.skip("needs root, and a workspace that is not copied")
        os.chown(workspace, owner, owner)
    async with seamkit.open(config) as box:
        await box.fs.write_text("common_tasks.sh", SCRIPT)
        stderr_by_failed_task = {}
        for name in re.findall(r"(?m)^task_(\w+)", SCRIPT):
            completed = await box.subprocess.run(["bash", "common_tasks.sh", name], timeout=30)
            if completed.status:
                stderr_by_failed_task[name] = completed.stderr
    assert not stderr_by_failed_task


async def test_the_passwd_entry_has_the_sandbox_home(workspace):
    async with seamkit.open({"workspace": str(workspace)}) as box:
        completed = await box.shell.run('getent passwd "$(id -u)" | cut -d: -f6; echo "$HOME"')
    passwd_home, home = completed.stdout.split()
    assert passwd_home == home


async def test_localhost_resolves_with_ai_addrconfig(workspace):
    async with seamkit.open({"workspace": str(workspace)}) as box:
        assert b"127.0.0.1" in (await box.shell.run("getent ahostsv4 localhost")).stdout


async def test_pkill_python_would_not_match_the_worker(config):
    async with seamkit.open(config) as box:
        completed = await box.shell.run(
            "ps -o comm=,args= -p $PPID,$(ps -o ppid= -p $PPID | xargs)"
        )
    assert set(completed.stdout.split()) == {b"seamkit"}
