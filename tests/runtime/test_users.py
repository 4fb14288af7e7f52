import pytest

import seamkit
from tests.support.commands import run_successfully


@pytest.fixture
async def box(docker_provider):
    config = {
        "provider": docker_provider | {"user": "nobody"},
        "policy": {"deny": {"commands": ["touch"]}},
    }
    async with seamkit.open(config, profile="container") as box:
        yield box


async def get_stdout(seams, command):
    return (await run_successfully(seams, command, cwd="/")).stdout.decode().strip()


async def test_a_user_has_its_own_ids_groups_and_home_and_no_capabilities(box):
    root = await box.as_user("root")
    await get_stdout(root, "echo ada:x:1234:1::/home/ada: >> /etc/passwd")
    await get_stdout(root, "echo team:x:4321:ada >> /etc/group")
    ada = await box.as_user("ada")
    assert (
        await get_stdout(ada, "echo $USER $HOME $(id -u) $(id -Gn)")
        == "ada /home/ada 1234 daemon team"
    )
    assert (await get_stdout(ada, "grep CapEff /proc/self/status")).endswith("\t" + "0" * 16)
    assert await box.as_user("1234") is ada
    assert await get_stdout(box, "whoami") == "nobody"


async def test_a_name_that_gets_another_uid_is_looked_up_again(box):
    root = await box.as_user("root")
    for uid in ("1234", "1235"):
        await get_stdout(
            root, f"sed -i /^ada:/d /etc/passwd; echo ada:x:{uid}:1::/: >> /etc/passwd"
        )
        assert await get_stdout(await box.as_user("ada"), "id -u") == uid


async def test_file_calls_have_the_users_permissions(box):
    root = await box.as_user("root")
    await root.fs.write_text("/etc/mine", "text")
    with pytest.raises(seamkit.NoPermission):
        await (await box.as_user("daemon")).fs.write_text("/etc/mine", "other")


async def test_the_policy_applies_to_root(box):
    with pytest.raises(seamkit.Denied):
        await (await box.as_user("root")).shell.run("touch /tmp/made")


async def test_an_unknown_user_raises_not_found(box):
    with pytest.raises(seamkit.NotFound, match="no user called ada"):
        await box.as_user("ada")


async def test_a_sandbox_that_is_not_disposable_cannot_switch_users(config):
    async with seamkit.open(config) as box:
        uid = await get_stdout(box, "id -u")
        assert await get_stdout(await box.as_user(uid), "id -u") == uid
        with pytest.raises(seamkit.CannotEnforce, match="container profile"):
            await box.as_user("4321")
