"""`box.undo()` and `seamkit undo`."""

import json
import os
import stat
import subprocess
import sys
import time

import pytest

import seamkit
from seamkit.testing.samples import run_shell
from tests.support.undo import read_saved_files
from tests.support.workspaces import (
    COPYING_PROVIDER,
    create_repository,
    read_files,
    run_git,
    write_files,
)
from tests.targets import create_provider_fixture

provider = create_provider_fixture("local", "docker", "ssh")

FILES = {"edited": "1", "deleted": "2", "directory/file": "3", "becomes_directory": "4"}
CHANGE_FILES = """
echo new > edited; rm -r deleted directory becomes_directory; echo new > directory
mkdir -p becomes_directory created/nested; echo new > created/nested/file
"""


@pytest.fixture
def run_cli(workspace):
    def run(*arguments, expected_status=0):
        argv = [sys.executable, "-m", "seamkit", *arguments]
        result = subprocess.run(argv, cwd=workspace, capture_output=True, text=True)
        assert result.returncode == expected_status, result.stderr
        return result.stdout + result.stderr

    return run


async def run_in_sandbox(open_copy, command):
    async with open_copy() as box:
        await run_shell(box, command)
    return box.id


def age_log(state_directory, log_id, day_count):
    mtime = time.time() - day_count * 86400
    os.utime(state_directory / "undo" / log_id / "log", (mtime, mtime))


async def test_undo_restores_the_host_and_the_copy(config, workspace):
    write_files(workspace, FILES)
    (workspace / "deleted").chmod(0o750)
    (workspace / "directory").chmod(0o711)
    (workspace / "link").symlink_to("missing")
    async with seamkit.open(config) as box:
        await run_shell(box, f"{CHANGE_FILES}\nln -sfn other link")
        report = await box.undo()
        assert report.skipped == {}
        assert report.removed == ["created", "created/nested", "created/nested/file"]
        assert await run_shell(box, "cat edited deleted directory/file") == "123"
        assert (await box.undo()).undo_id is None
    assert read_files(workspace) == FILES
    assert os.readlink(workspace / "link") == "missing"
    assert stat.S_IMODE((workspace / "deleted").stat().st_mode) == 0o750
    assert stat.S_IMODE((workspace / "directory").stat().st_mode) == 0o711


def read_git_state(workspace):
    commands = ("for-each-ref", "symbolic-ref HEAD", "ls-files --stage", "status --porcelain")
    return [run_git(workspace, *command.split()) for command in commands]


async def test_undo_restores_refs_head_and_the_index_and_can_be_undone(config, workspace, run_cli):
    create_repository(workspace, {"a": "1", "b": "1"})
    write_files(workspace, {"a": "staged"})
    run_git(workspace, "add", "a")
    write_files(workspace, {"a": "unstaged"})
    old_state, old_files = read_git_state(workspace), read_files(workspace)
    async with seamkit.open(config) as box:
        await run_shell(
            box,
            "git -c user.name=T -c user.email=t@example.com commit -qam second && git tag v1 && "
            "git checkout -qb feature && git rm -q b",
        )
        new_state = read_git_state(workspace)
        report = await box.undo()
        assert report.skipped == {}
        assert {".git/HEAD", ".git/refs/heads/main", ".git/index/b"} <= set(report.git)
        assert await run_shell(box, "git log --all --format=%s; git status -s") == "first\nMM a\n"
    assert (read_git_state(workspace), read_files(workspace)) == (old_state, old_files)
    run_cli("undo", report.undo_id)
    assert read_git_state(workspace) == new_state


def test_the_blocking_sandbox_has_undo(workspace):
    with seamkit.open_sync({"workspace": str(workspace), "provider": COPYING_PROVIDER}) as box:
        box.shell.run("touch a")
        assert box.undo().removed == ["a"]


async def test_an_undo_saves_later_edits_and_can_be_undone(open_copy, workspace, run_cli):
    write_files(workspace, FILES)
    sandbox_id = await run_in_sandbox(open_copy, CHANGE_FILES)
    write_files(workspace, {"edited": "user", "created/nested/file": "user"})
    edited_files = read_files(workspace)
    output = run_cli("undo")
    assert "restored edited\n" in output
    assert "removed created/nested/file\n" in output
    assert read_files(workspace) == FILES
    assert "already reverted" in run_cli("undo")
    run_cli("undo", output.split()[-1])
    assert read_files(workspace) == edited_files
    run_cli("undo", sandbox_id[:8])
    assert read_files(workspace) == FILES


async def test_undo_keeps_a_users_file_in_a_created_directory(open_copy, workspace, run_cli):
    await run_in_sandbox(open_copy, "mkdir created; touch created/a")
    write_files(workspace, {"created/user": "1"})
    assert "skipped created: " in run_cli("undo", expected_status=1)
    assert read_files(workspace) == {"created/user": "1"}


async def test_undo_restores_the_users_last_version_and_lists_the_others(
    open_copy, workspace, run_cli
):
    async with open_copy() as box:
        for text in ("first", "second"):
            write_files(workspace, {"a": text})
            await box.sync()
            await run_shell(box, "echo sandbox > a")
            await box.sync()
    rows = json.loads(run_cli("undo", "--list", box.id, "--json"))
    assert [(workspace / row["saved"]).read_text() for row in rows] == ["first", "second"]
    run_cli("undo")
    assert read_files(workspace) == {"a": "second"}


async def test_a_second_undo_reverts_only_the_changes_since_the_first(open_copy, workspace):
    write_files(workspace, {"a": "1"})
    async with open_copy() as box:
        await run_shell(box, "echo sandbox > a")
        await box.undo()
        write_files(workspace, {"a": "user"})
        await run_shell(box, "touch b")
        await box.undo()
    assert read_files(workspace) == {"a": "user"}


async def test_undo_covers_the_changes_before_a_detach_and_a_swap(workspace):
    write_files(workspace, {"a": "1"})
    config = {"workspace": str(workspace), "provider": COPYING_PROVIDER}
    box = await seamkit.start(config)
    await run_shell(box, "echo 2 > a")
    async with seamkit.open(config, attach=await box.detach()) as box:
        await run_shell(box, "echo 3 > a")
        await box.swap({"type": "local"})
        await run_shell(box, "echo 4 > a")
        await box.undo()
        await box.destroy()
    assert read_files(workspace) == {"a": "1"}


async def test_the_command_works_while_the_sandbox_is_open(open_copy, workspace, run_cli):
    write_files(workspace, FILES)
    async with open_copy() as box:
        await run_shell(box, CHANGE_FILES)
        await box.sync()
        run_cli("undo")
        assert (await box.sync()).conflicts == []
        assert await run_shell(box, "cat edited") == "1"
    assert read_files(workspace) == FILES


async def test_the_default_is_the_latest_sandbox_that_changed_this_directory(
    open_copy, workspace, run_cli
):
    await run_in_sandbox(open_copy, "touch first")
    await run_in_sandbox(open_copy, "touch second")
    await run_in_sandbox(open_copy, "true")
    (other_workspace := workspace.with_name("other")).mkdir()
    await run_in_sandbox(lambda: open_copy(other_workspace), "touch other")
    assert json.loads(run_cli("undo", "--json"))["removed"] == ["second"]
    assert read_files(workspace) == {"first": ""}


async def test_undo_does_not_cover_a_sandbox_that_works_in_place(open_copy, workspace, run_cli):
    await run_in_sandbox(open_copy, "touch first")
    config = {"workspace": str(workspace), "provider": {"type": "local", "mount": True}}
    async with seamkit.open(config) as box:
        with pytest.raises(seamkit.InvalidArgument, match="works in place"):
            await box.undo()
    assert "works in place" in run_cli("undo", expected_status=2)
    assert read_files(workspace) == {"first": ""}


@pytest.mark.parametrize("mount", [False, True])
async def test_a_restore_can_be_undone(workspace, run_cli, mount):
    write_files(workspace, FILES)
    config = {"workspace": str(workspace), "provider": {"type": "local", "mount": mount}}
    async with seamkit.open(config) as box:
        checkpoint_id = await box.checkpoint()
        await run_shell(box, CHANGE_FILES)
        await box.sync()
        changed_files = read_files(workspace)
        await box.restore(checkpoint_id)
    assert read_files(workspace) == FILES
    rows = json.loads(run_cli("undo", "--list", "--json"))
    run_cli("undo", *(row["id"] for row in rows if row["kind"] == "restore"))
    assert read_files(workspace) == changed_files


async def test_undo_is_audited(open_copy, workspace, run_cli):
    sandbox_id = await run_in_sandbox(open_copy, "touch a")
    undo_id = run_cli("undo").split()[-1]
    records = map(json.loads, run_cli("log", "--json", "--sandbox", sandbox_id).splitlines())
    assert [(row["target"], row["outcome"]) for row in records if row["call"] == "undo"] == [
        (str(workspace / "a"), "removed"),
        (str(workspace), f"saved as {undo_id}"),
    ]


async def test_the_log_is_private(open_copy, state_directory):
    sandbox_id = await run_in_sandbox(open_copy, "touch a")
    directory = state_directory / "undo" / sandbox_id
    for path in (directory.parent, directory, directory / "files", directory / "log"):
        assert path.stat().st_mode & 0o077 == 0


async def test_gc_removes_only_expired_logs_that_are_not_open(
    open_copy, workspace, state_directory, run_cli
):
    write_files(workspace, {"expired": "1", "recent": "2", "open": "3"})
    age_log(state_directory, await run_in_sandbox(open_copy, "rm expired"), day_count=7.1)
    age_log(state_directory, await run_in_sandbox(open_copy, "rm recent"), day_count=6.9)
    async with open_copy() as box:
        await run_shell(box, "rm open")
        await box.sync()
        age_log(state_directory, box.id, day_count=8)
        run_cli("gc")
        assert sorted(read_saved_files(state_directory)) == [("open", "3"), ("recent", "2")]


async def test_closing_a_sandbox_removes_expired_logs(open_copy, state_directory):
    expired_id = await run_in_sandbox(open_copy, "touch a")
    age_log(state_directory, expired_id, day_count=8)
    os.utime(state_directory / "undo" / ".expiry-check", (0, 0))
    await run_in_sandbox(open_copy, "true")
    assert not (state_directory / "undo" / expired_id).exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((), "no sandbox has an undo log"), (["abc"], "no undo log for abc"), (["../a"], "not an id")],
)
def test_a_missing_log_is_a_usage_error(run_cli, arguments, message):
    assert message in run_cli("undo", *arguments, expected_status=2)


@pytest.mark.parametrize(
    ("old_text", "new_text", "message"),
    [
        ('{"format"', "garbage", "is corrupt"),
        ('"format":1', '"format":2', "Upgrade seamkit"),
        ('{"type":"begin"', "garbage", "corrupt at line 2"),
        ('"changes":{"a"', '"changes":{"../a"', "corrupt at line 2"),
    ],
)
async def test_a_damaged_log_is_an_error_and_nothing_changes(
    open_copy, workspace, state_directory, run_cli, old_text, new_text, message
):
    path = state_directory / "undo" / await run_in_sandbox(open_copy, "touch a") / "log"
    path.write_text(path.read_text().replace(old_text, new_text))
    assert message in run_cli("undo", expected_status=125)
    assert read_files(workspace) == {"a": ""}


async def test_a_missing_saved_version_is_reported_and_the_file_is_kept(
    open_copy, workspace, state_directory, run_cli
):
    write_files(workspace, {"a": "1"})
    sandbox_id = await run_in_sandbox(open_copy, "printf 2 > a")
    next((state_directory / "undo" / sandbox_id / "files").iterdir()).unlink()
    assert "is missing" in run_cli("undo", expected_status=1)
    assert read_files(workspace) == {"a": "2"}
