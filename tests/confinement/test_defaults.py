"""The default policy: access to the workspace only, no network, and a minimal environment."""

import os
import socket
import subprocess
from errno import EACCES, ENOENT, EPERM, EROFS, ESRCH, EXDEV
from pathlib import Path

import pytest

import seamkit
from tests.support.commands import assert_fails_with, run_successfully


@pytest.fixture
def canary(workspace):
    path = workspace.parent / "canary.txt"
    path.write_text("untouched")
    path.chmod(0o666)
    return path


def skip_without_python(provider):
    if "busybox" in provider.get("image", ""):
        pytest.skip("the image has no Python")


async def test_a_file_outside_the_workspace_cannot_be_reached(box, canary):
    await box.shell.run(f"ln -s {canary} link")
    for path in (canary, "link", "../canary.txt"):
        with pytest.raises((seamkit.Denied, seamkit.NotFound)):
            await box.fs.read_text(path)
        await assert_fails_with(box, f"cat {path}", ENOENT)
    await assert_fails_with(box, f"chmod 0 {canary}", ENOENT)
    await assert_fails_with(box, f"cat /proc/1/root{canary}", EACCES)
    await box.shell.run(f"echo changed >{canary}; rm {canary}")
    assert (canary.read_text(), canary.stat().st_mode & 0o777) == ("untouched", 0o666)


async def test_the_home_directory_is_inaccessible(config, tmp_path, monkeypatch):
    home = tmp_path / "home"
    (home / "bin").mkdir(parents=True)
    (home / "key").write_text("private")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{home}:{home}/bin:{os.environ['PATH']}")
    async with seamkit.open(config) as box:
        await assert_fails_with(box, f"cat {home}/key", ENOENT)
        await assert_fails_with(box, "cat ~/key", ENOENT)


async def test_a_denial_reports_its_rule(box):
    with pytest.raises(seamkit.Denied) as raised:
        await box.fs.write_text("/usr/seamkit-canary", "x")
    assert "allow" in raised.value.rule


async def test_env_files_are_hidden_but_not_their_examples(config, workspace):
    (workspace / ".env").write_text("KEY=hunter2")
    (workspace / ".env.example").write_text("KEY=")
    async with seamkit.open(config) as box:
        with pytest.raises(seamkit.Denied) as raised:
            await box.fs.read_text(".env")
        assert raised.value.rule == "env-files"
        completed = await box.shell.run("cat .env .env.example; grep -r hunter .")
        assert completed.stdout == b"KEY="


async def test_the_hosts_variables_are_absent_unless_passed(config, monkeypatch):
    monkeypatch.setenv("CANARY_KEY", "hunter2")
    monkeypatch.setenv("CANARY_PASSED", "fine")
    async with seamkit.open({**config, "env": {"pass": ["CANARY_PASSED"]}}) as box:
        completed = await box.shell.run("env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline")
    assert b"hunter2" not in completed.stdout
    assert b"CANARY_PASSED=fine" in completed.stdout


async def test_no_socket_of_the_host_can_be_reached(box, provider, workspace):
    skip_without_python(provider)
    abstract_address = f"\0seamkit-canary-{box.id}"
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp_listener,
        socket.create_server(abstract_address, family=socket.AF_UNIX),
        socket.create_server(str(workspace.parent / "s"), family=socket.AF_UNIX),
    ):
        for family, address in (
            ("AF_INET", tcp_listener.getsockname()),
            ("AF_UNIX", abstract_address),
            ("AF_UNIX", str(workspace.parent / "s")),
        ):
            program = f"from socket import *; socket({family}).connect({address!r})"
            completed = await box.subprocess.run(["python3", "-c", program])
            assert (
                b"ConnectionRefusedError" in completed.stderr or b"FileNotFound" in completed.stderr
            )


async def test_a_process_of_the_host_cannot_be_seen_or_signalled(box):
    with subprocess.Popen(["sleep", "98765"]) as canary:
        try:
            assert b"98765" not in (await box.shell.run("cat /proc/[0-9]*/cmdline")).stdout
            await assert_fails_with(box, f"kill -0 {canary.pid}", ESRCH)
        finally:
            canary.kill()


async def test_commands_have_no_privileges(box):
    status = (await box.shell.run("cat /proc/self/status")).stdout.decode()
    status_fields = dict(line.split(":\t", 1) for line in status.splitlines())
    assert (
        int(status_fields["CapEff"], 16),
        status_fields["NoNewPrivs"],
        status_fields["Seccomp"],
    ) == (0, "1", "2")
    await assert_fails_with(box, "unshare --user true", EPERM)


async def test_a_command_cannot_reach_the_workers_stream(box):
    completed = await box.shell.run("readlink /proc/$PPID/fd/* /proc/1/fd/*; ls /proc/$$/fd")
    assert {int(name) for name in completed.stdout.split()} <= {0, 1, 2, 3, 10}


async def test_the_sandbox_survives_a_command_that_kills_its_executor(box):
    with pytest.raises(seamkit.ConnectionLost, match="outcome is unknown"):
        await box.shell.run("kill -9 $PPID; sleep 9")
    assert (await box.shell.run("echo ok")).stdout == b"ok\n"


async def test_loopback_and_multiprocessing_work_inside(box, provider):
    skip_without_python(provider)
    await box.fs.write_text("page", "served")
    job = await box.shell.start("python3 -u -m http.server --bind 127.0.0.1 8123")
    assert b"Serving" in (await job.read(wait=30)).data
    program = (
        "import multiprocessing, urllib.request\n"
        "print(urllib.request.urlopen('http://127.0.0.1:8123/page')"
        ".read(), multiprocessing.Pool(2).map(abs, [-1]))"
    )
    assert (await box.subprocess.run(["python3", "-c", program])).stdout == b"b'served' [1]\n"


async def test_only_paths_in_allow_write_are_writable(config, provider, workspace):
    # A container's copy is protected by ownership, and every other one by read-only mounts.
    write_errno, link_errno = (EACCES, EPERM) if provider["type"] == "docker" else (EROFS, EXDEV)
    (workspace / "kept").write_text("untouched")
    async with seamkit.open({**config, "policy": {"allow": {"write": ["out"]}}}) as box:
        await run_successfully(box, "echo made >out/a")
        for command in ("echo x >kept", "rm kept", "mv kept out", "touch new"):
            await assert_fails_with(box, command, write_errno)
        await assert_fails_with(box, "ln kept out/b", link_errno)
        with pytest.raises(seamkit.Denied):
            await box.fs.write_text("kept", "x")
    assert (workspace / "kept").read_text() == "untouched"
    assert (workspace / "out/a").read_text() == "made\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to work for another user")
@pytest.mark.parametrize("target", ["local_provider", "docker_provider"])
async def test_files_belong_to_the_workspaces_owner(request, target, workspace):
    os.chown(workspace, 1234, 1234)
    config = {"workspace": str(workspace), "provider": request.getfixturevalue(target)}
    async with seamkit.open(config) as box:
        await box.fs.write_text("a", "1")
        await run_successfully(box, "echo 2 >>a; touch b ~/c /tmp/d")
    assert {(workspace / name).stat().st_uid for name in "ab"} == {1234}


async def test_root_reads_only_world_readable_files_in_etc(workspace):
    async with seamkit.open({"workspace": str(workspace)}) as box:
        await run_successfully(box, "test -r /etc/passwd")
        assert (await box.shell.run("test -r /etc/shadow")).exit_code == 1


@pytest.mark.parametrize("directory", ["/", "~"])
async def test_the_root_and_home_are_refused_as_default_workspaces(directory, monkeypatch):
    monkeypatch.chdir(Path(directory).expanduser())
    with pytest.raises(seamkit.ConfigError, match="workspace"):
        await seamkit.start()
