import random
import shutil

import pytest

import seamkit
from seamkit.capabilities.errors import CannotEnforce, ConfigError, Denied, ProviderError
from tests.targets.services import skip_or_fail

DATA = b"\x10\x11" + random.Random(0).randbytes(2 << 20)
CONTAINER_POLICY = {"unenforced": ["masks", "network", "processes"]}


def build_config(*argv, **settings):
    return {
        "provider": {"type": "command", "argv": [str(argument) for argument in argv], **settings}
    }


async def check_round_trip(config):
    async with seamkit.open(config) as box:
        await box.fs.write_bytes("file", DATA)
        assert (await box.subprocess.run(["cat", "file"])).stdout == DATA


@pytest.fixture
def docker_exec(docker_api, docker_host, docker_provider):
    """Yield the argv prefix that runs a command in a container with Docker's defaults."""
    if not shutil.which("docker"):
        skip_or_fail("no docker client")
    container = docker_api.create_container(
        docker_provider["image"],
        ["sleep", "300"],
        host_config=docker_api.create_host_config(network_mode="none", init=False),
    )["Id"]
    try:
        docker_api.start(container)
        yield ["docker", "-H", docker_host, "exec", "-i", container]
    finally:
        docker_api.remove_container(container, force=True)


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_arguments_are_passed_one_by_one(anyio_backend):
    await check_round_trip(build_config("env"))


async def test_a_program_that_takes_a_shell_line_gets_one():
    await check_round_trip(build_config("sh", "-c", shell=True))


async def test_ssh_is_recognised_behind_a_wrapper(command_provider):
    await check_round_trip(build_config("env", *command_provider["argv"]))


async def test_podman_gets_only_printable_bytes(tmp_path):
    podman = tmp_path / "podman"
    podman.write_text(f'#!/bin/sh\nprintf Welcome\ntee {tmp_path}/wire | "$@"\n')
    podman.chmod(0o755)
    await check_round_trip(build_config(podman))
    assert (tmp_path / "wire").read_text("ascii").replace("\n", "").isprintable()


async def test_a_default_container_is_rejected_until_rules_are_waived(docker_exec):
    with pytest.raises(CannotEnforce, match=r"policy\.unenforced"):
        await seamkit.start(build_config(*docker_exec))
    await check_round_trip({**build_config(*docker_exec), "policy": CONTAINER_POLICY})


async def test_the_other_rules_are_enforced_in_a_default_container(docker_exec, workspace):
    (workspace / "in").write_text("text")
    (workspace / ".env").write_text("KEY=1")
    config = {**build_config(*docker_exec), "policy": CONTAINER_POLICY, "workspace": str(workspace)}
    async with seamkit.open(config) as box:
        assert (await box.shell.run("cp in out; ls -A")).stdout == b"in\nout\n"
        assert (await box.shell.run("touch /opt/canary")).exit_code == 1
        with pytest.raises(Denied):
            await box.fs.read_text(".env")
        await box.fs.write_text(".env", "KEY=2")
    assert (workspace / ".env").read_text() == "KEY=1"
    assert (workspace / "out").read_text() == "text"


async def test_a_container_without_that_python_fails_with_a_remedy(docker_exec):
    with pytest.raises(ProviderError, match=r"python9.*not found.*set provider\.python"):
        await seamkit.start(build_config(*docker_exec, python="python9"))


async def test_the_error_includes_the_stderr_of_a_failed_program():
    with pytest.raises(ProviderError, match=r"no such pod \(exit code 1\)"):
        await seamkit.start(build_config("sh", "-c", "echo no such pod >&2; exit 1"))


async def test_a_program_that_passes_no_input_fails_with_a_remedy():
    with pytest.raises(ProviderError, match=r"pass its stdin on"):
        await seamkit.start(build_config("sh", "-c", 'exec "$@" < /dev/null', "sh"))


async def test_an_empty_argv_is_rejected():
    with pytest.raises(ConfigError, match="argv"):
        await seamkit.start(build_config())


@pytest.mark.parametrize("shell", ["sh", "bash"])
async def test_a_shell_started_instead_of_python_runs_no_worker_code(shell):
    """As when a login script ends in `exec zsh`."""
    with pytest.raises(ProviderError, match=r"\(A login script started another shell[^:]*\)"):
        await seamkit.start(build_config("sh", "-c", f"exec {shell}"))


async def test_a_transport_with_a_terminal_fails_with_a_remedy(command_provider):
    program, *rest = (argument for argument in command_provider["argv"] if argument != "-T")
    with pytest.raises(ProviderError, match="Ask for none"):
        await seamkit.start(build_config(program, "-tt", *rest))
