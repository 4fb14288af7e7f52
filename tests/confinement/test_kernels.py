"""On a kernel that lacks features, the policy is either enforced or rejected."""

import base64
import socket
import subprocess
import sys
from errno import EACCES, ECONNREFUSED, ENOENT, EPERM, EROFS, EXDEV
from functools import cache
from pathlib import Path

import anyio
import pytest

import seamkit
from seamkit.providers.worker.isolation import landlock
from tests.support.commands import assert_failed_with, assert_fails_with, run_successfully

ABI_VERSIONS = range(1, landlock.get_abi_version() + 1)
ABI_VERSIONS_WITH_NEW_RIGHTS = [
    version for version in (1, 2, 3, 5, 6, 9) if version in ABI_VERSIONS
]
NO_NAMESPACES_POLICY = {"unenforced": ["masks", "network", "processes"]}
MAX_SOCKET_MASK_DELAY = 0.3
"""Seconds after which a new socket of the host must be masked. The scans are rate-limited."""
WRITE_COMMANDS = (
    "echo changed >{0}",
    "python3 -Sc 'import os; os.truncate(\"{0}\", 0)'",
    "python3 -Sc 'import os; os.open(\"{0}\", os.O_TRUNC)'",
    "ln {0} out/link && echo changed >out/link",
    "mv {0} out/",
    "rm -f {0}",
)


@pytest.fixture(scope="module")
def build_shim(tmp_path_factory):
    @cache
    def build_library(version, namespaces):
        library = tmp_path_factory.mktemp("shim") / "shim.so"
        source = Path(__file__).with_name("older_kernel.c")
        defines = [f"-DABI={version}", f"-DNAMESPACES={namespaces:d}"]
        subprocess.run(["gcc", "-shared", "-fPIC", *defines, "-o", library, source], check=True)
        return library

    return build_library


@pytest.fixture
def open_on_machine(build_shim, workspace):
    def open_sandbox(version, *, namespaces=True, **policy):
        argv = ["env", f"LD_PRELOAD={build_shim(version, namespaces)}", "PATH=/usr/bin:/bin"]
        provider = {"type": "command", "argv": argv, "python": sys.executable}
        provider["directory"] = str(workspace)
        return seamkit.open({"provider": provider, "policy": policy})

    return open_sandbox


@pytest.fixture
def open_in_container(build_shim, workspace, docker_provider):
    def open_sandbox(version, *, mount=False, **policy):
        library = base64.b64encode(build_shim(version, False).read_bytes()).decode()
        setup = f"echo {library} | base64 -d >/lib/shim.so && echo /lib/shim.so >/etc/ld.so.preload"
        provider = {**docker_provider, "setup": [setup], "mount": mount}
        return seamkit.open({"workspace": str(workspace), "provider": provider, "policy": policy})

    return open_sandbox


async def run_connect(box, address):
    program = f"from socket import *; socket(AF_UNIX).connect({address!r})"
    return await box.subprocess.run(["python3", "-Sc", program])


async def assert_connection_blocked(box, address):
    """A socket mask gives ECONNREFUSED, and Landlock or a hidden mask gives EACCES."""
    assert_failed_with(await run_connect(box, address), ECONNREFUSED, EACCES)


async def assert_cross_directory_link(box, command, *, is_allowed):
    if is_allowed:
        await run_successfully(box, command)
    else:
        await assert_fails_with(box, command, EXDEV)


def listen_unix(address):
    return socket.create_server(str(address), family=socket.AF_UNIX)


@pytest.mark.parametrize(
    ("version", "namespaces"),
    [
        (0, True),
        *((v, True) for v in ABI_VERSIONS_WITH_NEW_RIGHTS),
        *((v, False) for v in ABI_VERSIONS),
    ],
)
async def test_only_granted_paths_are_readable_or_writable(
    open_on_machine, workspace, version, namespaces
):
    canaries = workspace / "kept", workspace.parent / "canary"
    for canary in canaries:
        canary.write_text("untouched")
    policy = {"allow": {"write": ["out"]}, **({} if namespaces else NO_NAMESPACES_POLICY)}
    async with open_on_machine(version, namespaces=namespaces, **policy) as box:
        await run_successfully(box, 'cat kept >out/a; mv out/a "$TMPDIR" && echo >"$TMPDIR/a"')
        await assert_fails_with(box, "cat ../canary", ENOENT if namespaces else EACCES)
        commands = [template.format(path) for template in WRITE_COMMANDS for path in canaries]
        await box.shell.run("\n".join(commands))
        command = "cd out; mkdir a b; touch a/x; ln a/x b/"
        await assert_cross_directory_link(box, command, is_allowed=namespaces or version > 1)
    assert [canary.read_text() for canary in canaries] == ["untouched"] * 2


async def test_denied_paths_are_masked_without_landlock(open_on_machine, workspace):
    (workspace / ".env").write_text("private")
    async with open_on_machine(0) as box:
        await assert_fails_with(box, "cat .env", EACCES)
        await assert_fails_with(box, "chmod 644 .env", EROFS)
        await assert_fails_with(box, "unshare -rm umount .env", EPERM)


@pytest.mark.parametrize("version", [0, ABI_VERSIONS[-1]])
async def test_without_namespaces_one_error_lists_all_unenforced_rules(open_on_machine, version):
    with pytest.raises(seamkit.CannotEnforce, match="network, processes to policy") as raised:
        async with open_on_machine(version, namespaces=False):
            pass
    assert raised.value.rule == ("network" if version else "files")


@pytest.mark.parametrize(
    "setup_command",
    ["echo 0 >/proc/sys/user/max_user_namespaces", "mount --bind /dev/null /proc/version"],
    ids=["no user namespaces", "a partly covered /proc"],
)
async def test_unusable_namespaces_are_rejected_unless_waived(setup_command):
    # Both last only as long as this user namespace, whose capabilities the worker does not get.
    argv = ["unshare", "-rm", "sh", "-c", f'{setup_command} && exec "$@"', "sh"]
    argv += ["setpriv", "--bounding-set=-all,+setfcap", "--no-new-privs"]
    config = {"provider": {"type": "command", "argv": argv, "python": sys.executable}}
    with pytest.raises(seamkit.CannotEnforce, match="user namespaces are not available"):
        await seamkit.start(config)
    async with seamkit.open({**config, "policy": NO_NAMESPACES_POLICY}) as box:
        await run_successfully(box, "touch a")


async def test_a_seatbelt_that_does_not_confine_is_refused(workspace):
    (workspace / ".env").write_text("private")
    argv = [sys.executable, str(Path(__file__).with_name("as_macos.py"))]
    provider = {"type": "command", "argv": argv, "directory": str(workspace)}
    with pytest.raises(seamkit.CannotEnforce, match="does not hold"):
        await seamkit.start({"provider": provider})


async def test_waiving_other_rules_does_not_waive_files_or_masks(open_on_machine, workspace):
    (workspace / ".env").write_text("private")
    for version, policy, rule in (
        (0, NO_NAMESPACES_POLICY, "files"),
        (ABI_VERSIONS[-1], {"unenforced": ["network", "processes"]}, "masks"),
    ):
        with pytest.raises(seamkit.CannotEnforce) as raised:
            async with open_on_machine(version, namespaces=False, **policy):
                pass
        assert raised.value.rule == rule


@pytest.mark.parametrize("version", [0, *ABI_VERSIONS_WITH_NEW_RIGHTS[-2:]])
async def test_a_host_socket_is_reachable_only_if_the_policy_lists_it(
    open_on_machine, workspace, version
):
    data_directory = workspace.parent / "d"
    data_directory.mkdir()
    with (
        listen_unix(workspace / "s"),
        listen_unix(data_directory / "s"),
        listen_unix(workspace.parent / "n"),
    ):
        allow = {"read": [str(data_directory)], "write": [".", str(workspace.parent / "n")]}
        async with open_on_machine(version, allow=allow) as box:
            assert (await run_connect(box, str(workspace.parent / "n"))).exit_code == 0
            await assert_connection_blocked(box, "s")
            await assert_connection_blocked(box, str(data_directory / "s"))
            with listen_unix(workspace / "l"):
                await anyio.sleep(MAX_SOCKET_MASK_DELAY)
                await assert_connection_blocked(box, "l")
            program = (
                "import multiprocessing.managers as m; m.SyncManager('own').__enter__().list()"
            )
            assert (await box.subprocess.run(["python3", "-Sc", program])).status == 0


@pytest.mark.skipif(6 not in ABI_VERSIONS, reason="needs Landlock 6")
async def test_landlock_alone_blocks_signals_and_abstract_sockets(open_on_machine):
    async with open_on_machine(6, namespaces=False, **NO_NAMESPACES_POLICY) as box:
        with listen_unix(f"\0canary-{box.id}"), subprocess.Popen(["sleep", "60"]) as canary:
            try:
                assert_failed_with(await run_connect(box, f"\0canary-{box.id}"), EPERM)
                await assert_fails_with(box, f"kill {canary.pid}", EPERM)
            finally:
                canary.kill()


@pytest.mark.parametrize("version", [1, 3])
async def test_a_container_on_an_older_kernel_enforces_the_policy(
    open_in_container, workspace, version
):
    with listen_unix(workspace / "s"):
        async with open_in_container(version, mount=True) as box:
            await assert_connection_blocked(box, "s")
            await assert_fails_with(box, "touch /var/tmp/a", EACCES)
    # In place, the masks of a new repository would make `r/.git` a separate mount.
    async with open_in_container(version) as box:
        await run_successfully(box, "git init -q r && echo a >/tmp/a && mv /tmp/a r/")
        await assert_fails_with(box, "touch /var/tmp/a", EACCES)
        await assert_cross_directory_link(box, "ln r/a r/.git/", is_allowed=version > 1)


async def test_a_container_without_landlock_is_refused_unless_disposable(open_in_container):
    with pytest.raises(seamkit.CannotEnforce, match=r"no Landlock.*files to policy"):
        async with open_in_container(0):
            pass
    async with open_in_container(0, disposable=True) as box:
        await run_successfully(box, "touch /var/tmp/a")
