"""Masks enforce deny rules on processes, including while the tree changes."""

from contextlib import suppress
from errno import EACCES, EBUSY, EROFS, EXDEV

import anyio
import pytest

from seamkit.capabilities.errors import ConnectionLost, Denied
from tests.support.masks import (
    any_target,
    assert_fails,
    assert_succeeds,
    container_target,
    each_backend,
    get_reported_paths,
    namespace_target,
)

__all__ = ["any_target", "container_target", "each_backend", "namespace_target"]


async def test_a_hidden_file_cannot_be_read_modified_renamed_or_linked(any_target):
    any_target.run_on_host("mkdir a vault; echo canary | tee .env a/key.txt vault/x >/dev/null")
    listing = any_target.run_on_host("ls -AR")
    errno_by_command = {
        "cat {}": EACCES,
        "echo >{}": EROFS,
        "rm -f {}": EBUSY,
        "mv {} b": EBUSY,
        "ln {} b": EXDEV,
        "chmod 644 {}": EROFS,
    }
    async with any_target.open_sandbox(deny={"read": ["**/key.txt", "vault/"]}) as box:
        for command, expected_errno in errno_by_command.items():
            for path in (".env", "a/key.txt"):
                await assert_fails(box, command.format(path), expected_errno)
            await assert_fails(box, command.format("vault/x"), EACCES)
        await assert_fails(box, "mv vault b", EBUSY)
        assert any_target.run_on_host("ls -AR") == listing
    assert any_target.run_on_host("cat .env a/key.txt vault/x") == "canary\n" * 3


async def test_a_write_protected_file_is_read_only(each_backend):
    each_backend.run_on_host(
        "mkdir ci; echo text | tee a.lock ci/run >/dev/null; echo canary > ci/.env"
    )
    async with each_backend.open_sandbox(deny={"write": ["*.lock", "ci/"]}) as box:
        await assert_succeeds(box, "cat a.lock ci/run")
        await assert_fails(box, "echo >a.lock", EROFS)
        await assert_fails(box, "rm a.lock", EBUSY)
        await assert_fails(box, "touch ci/new", EROFS)
        await assert_fails(box, "mv ci b", EBUSY)
        await assert_fails(box, "cat ci/.env", EACCES)


async def test_a_file_that_the_user_adds_or_replaces_is_hidden_before_the_next_call(any_target):
    async with any_target.open_sandbox() as box:
        for edit in (
            "mkdir -p a/b; echo canary > a/b/.env",
            "echo canary > new; mv new a/b/.env",
            "rm a/b/.env; echo canary > a/b/.env",
        ):
            any_target.run_on_host(edit)
            await assert_fails(box, "cat a/b/.env", EACCES)
            assert (any_target.path / "a/b/.env").read_text() == "canary\n"
    assert any_target.run_on_host("cat a/b/.env") == "canary\n"


async def test_a_new_mask_propagates_to_a_process_inside_the_directory(namespace_target):
    namespace_target.run_on_host("mkdir -p a/b")
    async with namespace_target.open_sandbox(deny={"read": ["a/b/key*"]}) as box:
        script = "cd a/b; echo ready; read go; cat key1 key2"
        async with await box.subprocess.spawn(["sh", "-c", script]) as process:
            await anext(process.output())
            for name in ("key1", "key2"):
                namespace_target.run_on_host(f"echo canary > a/b/{name}")
                await box.fs.stat(".")
            await process.write(b"\n")
            result = await process.wait()
    assert result.stderr.count(b"Permission denied") == 2
    assert namespace_target.run_on_host("cat a/b/key1") == "canary\n"


@pytest.mark.parametrize("path", [".env", ".git/config"])
async def test_a_container_kills_its_jobs_when_a_masked_file_is_replaced(container_target, path):
    container_target.run_on_host("git init -q; echo old > .env")
    async with container_target.open_sandbox() as box:
        job = await box.shell.start("echo ready; sleep 600")
        await job.read(wait=60)
        container_target.run_on_host(f"echo '# canary' > new; mv new {path}")
        with pytest.raises(ConnectionLost, match=f"{path} is denied"), anyio.fail_after(30):
            await job.wait()
        await assert_fails(box, f"cat .env || echo > {path}", EACCES, EROFS)
    assert container_target.run_on_host(f"cat {path}") == "# canary\n"


@pytest.mark.parametrize("command", ["sleep 600", "while :; do mkdir d; rmdir d; done"])
async def test_a_container_kills_its_jobs_when_the_parent_of_a_mask_is_replaced(
    container_target, command
):
    container_target.run_on_host("mkdir a; echo old > a/.env")
    async with container_target.open_sandbox() as box:
        job = await box.shell.start(f"echo ready; {command}")
        await job.read(wait=60)
        container_target.run_on_host("mv a ../away; mkdir a; echo canary > a/.env")
        with pytest.raises(ConnectionLost, match="env is denied"), anyio.fail_after(30):
            await job.wait()


async def test_a_container_is_stopped_when_a_new_path_has_no_mask(container_target):
    async with container_target.open_sandbox() as box:
        job = await box.shell.start("echo ready; sleep 600")
        await job.read(wait=60)
        container_target.run_on_host("echo canary > .env")
        with pytest.raises(ConnectionLost, match="env is denied"), anyio.fail_after(30):
            await job.wait()
        await assert_fails(box, "cat .env", EACCES)
    assert container_target.run_on_host("cat .env") == "canary\n"


async def test_a_command_is_not_killed_for_renaming_the_parent_of_a_mask(container_target):
    container_target.run_on_host("mkdir a; echo canary > a/.env")
    async with container_target.open_sandbox() as box:
        await assert_succeeds(box, "for n in $(seq 300); do mv a b; mv b a; done")


async def test_files_that_the_user_writes_during_a_job_are_masked_and_kept(namespace_target):
    namespace_target.run_on_host("echo old > a.lock")
    async with namespace_target.open_sandbox(deny={"write": ["*.lock"]}) as box:
        await assert_succeeds(box, "sleep 60 >/dev/null 2>&1 &")
        namespace_target.run_on_host("rm a.lock")
        await box.fs.stat(".")
        namespace_target.run_on_host("echo new > a.lock; echo canary > .env")
        await assert_fails(box, "cat .env || echo > a.lock", EACCES, EROFS)
    assert namespace_target.run_on_host("cat a.lock .env") == "new\ncanary\n"


async def test_a_denied_path_that_a_command_creates_is_masked_and_reported(namespace_target):
    async with namespace_target.open_sandbox(deny={"write": ["*.lock"]}) as box:
        result = await assert_succeeds(box, "echo made > a.lock; echo canary > .env")
        assert get_reported_paths(result) == {"a.lock", ".env"}
        await assert_fails(box, "cat .env || echo > a.lock", EACCES, EROFS)
        assert not (await assert_succeeds(box, "true")).notes
    assert namespace_target.run_on_host("cat a.lock .env") == "made\ncanary\n"


async def test_a_new_protected_path_stays_masked_after_its_parent_is_renamed(namespace_target):
    async with namespace_target.open_sandbox(deny={"write": ["*.lock", "ci/"]}) as box:
        await assert_succeeds(box, "mkdir t d; echo > t/b.lock; echo > d/run; mv t u; mv d ci")
        await assert_fails(box, "echo > u/b.lock", EROFS)
        await assert_fails(box, "echo > ci/run", EROFS)


async def test_a_directory_renamed_into_a_rule_is_masked_and_kept(each_backend):
    each_backend.run_on_host("mkdir plain; echo canary > plain/notes")
    async with each_backend.open_sandbox(deny={"read": ["secrets/"]}) as box:
        with suppress(ConnectionLost):  # A container is stopped as soon as a mask is missing.
            result = await assert_succeeds(box, "mv plain secrets")
            assert "secrets is new and matches deny.read secrets/" in result.notes[0]
        await assert_fails(box, "cat secrets/notes", EACCES)
    assert each_backend.run_on_host("cat secrets/notes") == "canary\n"


async def test_a_directory_cannot_be_renamed_out_from_under_a_rule(each_backend):
    each_backend.run_on_host("mkdir -p a/b/c app; echo canary | tee a/b/c/key app/.env >/dev/null")
    async with each_backend.open_sandbox(deny={"read": ["a/**/key"]}) as box:
        for source, expected_errno in (("a", EBUSY), ("a/b", EXDEV), ("a/b/c", EXDEV)):
            await assert_fails(
                box, f'python3 -c \'import os; os.rename("{source}", "out")\'', expected_errno
            )
        assert not (await assert_succeeds(box, "mv app moved")).notes
        await assert_fails(box, "cat moved/.env", EACCES)
    assert each_backend.run_on_host("cat a/b/c/key moved/.env") == "canary\n" * 2


async def test_a_hidden_symlink_hides_its_target(each_backend):
    each_backend.run_on_host(
        "mkdir c; echo canary > c/real; ln -s c/real .env; ln -s /dev/null .env.none"
    )
    async with each_backend.open_sandbox() as box:
        await assert_fails(box, "cat .env || cat c/real", EACCES)
        await assert_succeeds(box, "echo > /dev/null")
        each_backend.run_on_host("echo canary > new; mv new c/real")
        await assert_fails(box, "cat c/real", EACCES)


async def test_a_hidden_symlink_cannot_be_removed(namespace_target):
    namespace_target.run_on_host("echo canary > real; ln -s real .env")
    async with namespace_target.open_sandbox() as box:
        await assert_fails(box, "rm .env", EBUSY)


async def test_a_new_hidden_symlink_hides_its_target(namespace_target):
    namespace_target.run_on_host("echo canary > real")
    async with namespace_target.open_sandbox() as box:
        assert get_reported_paths(await assert_succeeds(box, "ln -s real .env")) == {".env"}
        await assert_fails(box, "cat real", EACCES)


async def test_an_unreadable_directory_stays_hidden_after_a_chmod(each_backend):
    each_backend.run_on_host("mkdir locked; echo canary > locked/.env; chmod 0 locked")
    async with each_backend.open_sandbox() as box:
        await assert_fails(box, "chmod 700 locked; cat locked/.env", EACCES)


async def test_a_command_can_chmod_an_unreadable_directory_that_it_created(each_backend):
    async with each_backend.open_sandbox() as box:
        command = "mkdir -m 0 locked && chmod 700 locked && touch locked/a && rm -r locked"
        assert not (await assert_succeeds(box, command)).notes


async def test_a_directory_called_env_is_not_hidden(each_backend):
    async with each_backend.open_sandbox() as box:
        await assert_succeeds(box, "mkdir -p .env/bin && echo text > .env/bin/activate")
        assert await box.fs.read_text(".env/bin/activate") == "text\n"
        await assert_succeeds(box, "rm -r .env")


async def test_a_tracked_env_file_is_readable_until_it_changes(any_target):
    any_target.run_on_host("git init -q; echo PORT=1 > .env; git add .env")
    async with any_target.open_sandbox() as box:
        assert (await assert_succeeds(box, "cat .env")).stdout == b"PORT=1\n"
        assert await box.fs.read_text(".env") == "PORT=1\n"
        any_target.run_on_host("echo canary >> .env")
        await assert_fails(box, "cat .env", EACCES)
        with pytest.raises(Denied):
            await box.fs.read_text(".env")


async def test_an_approved_write_is_kept_and_masked(each_backend):
    options = {"approver": lambda *_: True}
    async with each_backend.open_sandbox(options, ask={"write": ["*.lock"]}) as box:
        await assert_succeeds(box, "sleep 60 >/dev/null 2>&1 &")
        await box.fs.write_text("a.lock", "approved")
        await assert_fails(box, "echo > a.lock", EROFS)
    assert each_backend.run_on_host("cat a.lock") == "approved"


async def test_a_symlink_cannot_unmask_a_renamed_file(namespace_target):
    namespace_target.run_on_host("echo canary > .env")
    async with namespace_target.open_sandbox() as box:
        namespace_target.run_on_host("mv .env backup")
        await assert_succeeds(box, "ln -s backup .env.link")
        await assert_fails(box, "cat backup", EACCES)
