"""A workspace that the test and the sandbox both access directly, on each kind of target."""

import os
import shutil
import subprocess
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

import seamkit

UNPRIVILEGED_UID = 23456
GIT_IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "Test"), ("EMAIL", "test@example.invalid"))
}
HOST_ENVIRONMENT = {"PATH": "/usr/bin:/bin", "GIT_CONFIG_GLOBAL": os.devnull, **GIT_IDENTITY}
CREATE_REPOSITORY = "git init -q; echo 1 > a; git add .; git commit -qm first"


class WorkspaceFixture:
    def __init__(self, parent, provider=None, uid=None):
        self.parent, self.provider, self.uid = parent, provider, uid
        self.path = parent / "workspace"
        self.run_on_host("mkdir workspace", cwd=parent)

    def run_on_host(self, script, cwd=None):
        """Run `script` as the user, outside the sandbox, and return its stdout."""
        ids = {} if self.uid is None else {"user": self.uid, "group": self.uid, "extra_groups": []}
        result = subprocess.run(
            ["sh", "-ec", script],
            cwd=cwd or self.path,
            env=HOST_ENVIRONMENT,
            capture_output=True,
            **ids,
        )
        assert result.returncode == 0, result.stderr
        return result.stdout.decode()

    @asynccontextmanager
    async def open_sandbox(self, options=None, **policy):
        config = {"provider": self.provider, "policy": policy, "env": {"set": GIT_IDENTITY}}
        if self.provider["type"] in ("local", "docker"):
            config["workspace"] = str(self.path)
            config["provider"] = {**self.provider, "mount": True}
        else:
            config["provider"] = {**self.provider, "directory": str(self.path)}
        async with seamkit.open(config, **options or {}) as box:
            yield box


def _create_unprivileged_workspace(parent):
    if os.geteuid() or not shutil.which("setpriv"):
        pytest.skip("changing to another user requires root and setpriv")
    os.chown(parent, UNPRIVILEGED_UID, UNPRIVILEGED_UID)
    ids = [f"--reuid={UNPRIVILEGED_UID}", f"--regid={UNPRIVILEGED_UID}", "--clear-groups"]
    argv = ["setpriv", *ids, "env", "-i", f"HOME={parent}", "PATH=/usr/bin:/bin"]
    return WorkspaceFixture(parent, {"type": "command", "argv": argv}, UNPRIVILEGED_UID)


def _create_workspace(request):
    # Not tmp_path, which another user cannot enter.
    with tempfile.TemporaryDirectory(prefix="masks-") as directory:
        parent = Path(directory).resolve()
        if request.param == "user":
            fixture = _create_unprivileged_workspace(parent)
        else:
            fixture = WorkspaceFixture(parent, request.getfixturevalue(f"{request.param}_provider"))
        yield fixture


def _define_fixture(name, *targets):
    return pytest.fixture(_create_workspace, name=name, params=targets)


any_target = _define_fixture("any_target", "local", "user", "docker", "ssh")
# The worker mounts the masks, except in a container, where Docker does.
each_backend = _define_fixture("each_backend", "user", "docker")
namespace_target = _define_fixture("namespace_target", "local", "user")
container_target = _define_fixture("container_target", "docker")


async def assert_succeeds(box, command):
    result = await box.shell.run(command)
    assert result.exit_code == 0, (result.stdout, result.stderr, result.notes)
    return result


async def assert_fails(box, command, *expected_errnos):
    """Assert that `command` fails with each of `expected_errnos`, and prints no canary."""
    assert expected_errnos
    result = await box.shell.run(command)
    assert result.exit_code, (command, result.stdout, result.notes)
    for number in expected_errnos:
        assert os.strerror(number).encode() in result.stderr, (command, result.stderr)
    assert b"canary" not in result.stdout
    return result


def get_reported_paths(result):
    """Return the paths that the notes report as new matches of a rule."""
    return {note.partition(" is new and")[0] for note in result.notes if " is new and" in note}
