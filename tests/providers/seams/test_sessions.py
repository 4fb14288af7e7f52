import anyio
import pytest

import seamkit
from tests.targets import create_provider_fixture

pytestmark = pytest.mark.anyio
provider = create_provider_fixture("local")


async def test_options_from_the_init_script_apply_to_every_command(config):
    init = "set -a -o pipefail"
    async with seamkit.open({**config, "shell": {"init": init}}) as box:
        session = box.shell.session()
        for shell in (box.shell, session, session):
            assert (await shell.run(f"false | true # {'x' * 200_000}")).exit_code == 1
            assert (await shell.run(f"env true # {'x' * 200_000}")).exit_code == 0


async def test_a_function_keeps_lines_that_look_like_variables(box):
    session = box.shell.session()
    await session.run("f() { cat <<END\nPWD=here\nEND\n}")
    assert (await session.run("f")).stdout == b"PWD=here\n"


async def test_a_session_follows_its_renamed_directory(box):
    session = box.shell.session()
    await session.run("mkdir old; cd old; mv ../old ../new")
    assert (await session.run("basename $PWD")).stdout == b"new\n"


async def test_state_over_the_size_limit_is_reported(box):
    session = box.shell.session()
    assert "over 1 MiB" in (await session.run("x=$(seq 300000)")).notes[0]


async def test_a_concurrent_command_without_changes_does_not_revert_state(box):
    session = box.shell.session()
    await session.run("set -o pipefail; shopt -s globstar; f() { :; }; pushd /tmp; mkfifo up go")
    async with anyio.create_task_group() as task_group:
        task_group.start_soon(session.run, "echo >up; read <go; unset REPLY")
        await session.run("cat up; x=1")
        await box.shell.run("echo >/tmp/go")
    assert (await session.run("echo $x")).stdout == b"1\n"


async def test_a_variable_whose_name_is_no_identifier_persists(box):
    box.layout.env["node.name"] = "one"  # As an image may set it. A config cannot.
    async with box.narrowed(seamkit.Manifest("fresh", permissions=("shell.run",))) as view:
        session = view.shell.session()
        for _ in range(2):
            assert (await session.run("printenv node.name", cwd="/")).stdout == b"one\n"
