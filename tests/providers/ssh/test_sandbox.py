"""End-to-end tests against SSH servers with unusual configurations."""

import pytest

import seamkit
from seamkit.capabilities.errors import ProviderError


async def test_one_session_carries_any_number_of_jobs(new_sshd):
    async with seamkit.open(
        {"provider": new_sshd().start("MaxSessions 2").build_provider_config()}
    ) as box:
        jobs = [await box.subprocess.spawn(["sleep", "60"]) for _ in range(12)]
        await box.fs.write_text("file", "text")
        assert await box.fs.read_text("file") == "text"
        await jobs[0].kill()
        assert (await jobs[0].wait()).signal


async def test_login_shell_output_is_skipped(sshd):
    login_script = "touch ~/ran; echo Welcome; printf '\\377no newline'; seq 100000 >&2\n"
    (sshd.home / ".bashrc").write_text(login_script)
    async with seamkit.open({"provider": sshd.build_provider_config()}) as box:
        result = await box.shell.run("echo out")
    assert (result.stdout, result.stderr) == (b"out\n", b"")
    if not (sshd.home / "ran").exists():
        pytest.skip("this account's shell does not read .bashrc")


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_workspace_is_synced_through_a_jump_host(sshd, workspace, anyio_backend):
    (workspace / "in").write_text("text")
    provider = sshd.build_provider_config(jump=f"127.0.0.1:{sshd.port}")
    async with seamkit.open({"workspace": str(workspace), "provider": provider}) as box:
        assert (await box.shell.run("seq 2000000 >&2; cp in out")).exit_code == 0
    assert (workspace / "out").read_text() == "text"


async def test_a_directory_may_start_at_the_home_directory(sshd):
    (sshd.home / "project").mkdir()
    async with seamkit.open({"provider": sshd.build_provider_config(directory="~/project")}) as box:
        await box.fs.write_text("file", "text")
    assert (sshd.home / "project/file").read_text() == "text"


async def test_a_missing_interpreter_error_names_the_setting(sshd):
    with pytest.raises(ProviderError, match=r"python9.*not found.*set provider\.python"):
        await seamkit.start({"provider": sshd.build_provider_config(python="python9")})


async def test_the_output_of_a_disabled_account_is_reported(new_sshd):
    sshd = new_sshd().start("ForceCommand echo This account is closed")
    with pytest.raises(ProviderError, match="This account is closed"):
        await seamkit.start({"provider": sshd.build_provider_config()})
