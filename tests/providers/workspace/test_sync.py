import os
import shutil

import pytest

import seamkit
from seamkit.providers.portable.archive.scanner import BUCKET_COUNT, scan_tree
from seamkit.testing.samples import run_shell
from seamkit.testing.trees import create_sample_tree, snapshot_tree
from tests.support.waiting import wait_until
from tests.support.workspaces import (
    COPYING_PROVIDER,
    create_repository,
    get_copy_directory,
    read_files,
    run_git,
    write_files,
)


async def wait_for_stable_signatures(root):
    """Wait until each file is older than the timestamp resolution, so that scans trust its stat."""

    def compute_checksums():
        return scan_tree(str(root), [""] * BUCKET_COUNT, use_gitignore=False).checksums

    await wait_until(lambda: compute_checksums() == compute_checksums())


async def test_changes_are_synced_in_both_directions_on_every_provider(config, workspace):
    write_files(workspace, {"edited": "1", "deleted": "1", "d/moved": "1"})
    async with seamkit.open(config) as box:
        await run_shell(box, "printf 2 >> edited; rm deleted; mv d e")
        write_files(workspace, {"from-host": "3"})
        await box.sync()
        await run_shell(box, "cp from-host last")
    assert read_files(workspace) == {"edited": "12", "e/moved": "1", "from-host": "3", "last": "3"}
    assert not (workspace / "d").exists()


async def test_the_copy_is_complete_and_closing_removes_its_state(
    open_copy, workspace, state_directory
):
    initial_contents = snapshot_tree(create_sample_tree(workspace))
    async with open_copy() as box:
        assert snapshot_tree(get_copy_directory(box)) == initial_contents
        report = await box.sync()
    assert (report.sent, report.received, report.conflicts, report.skipped) == ([], [], [], {})
    assert snapshot_tree(workspace) == initial_contents
    assert list((state_directory / "workspaces").iterdir()) == []


async def test_a_change_is_pulled_in_the_background(open_copy, workspace):
    async with open_copy() as box:
        await box.fs.write_text("a", "1")
        await wait_until((workspace / "a").exists)


async def test_denied_files_are_never_pushed(open_copy, workspace):
    create_repository(workspace, {".env.test": "tracked", ".env.changed": "tracked"})
    hidden_files = {".env": "k", ".env.changed": "k", "vault/a": "k", "d/key": "k"}
    write_files(workspace, {**hidden_files, "d/.env/bin": "a venv"})
    async with open_copy(deny={"read": ["vault/", f"{workspace}/d/key"]}) as box:
        assert read_files(get_copy_directory(box)) == {
            ".env.test": "tracked",
            "d/.env/bin": "a venv",
        }
        write_files(workspace, {".env.test": "k"})
        await box.sync()
        assert (get_copy_directory(box) / ".env.test").read_text() == "tracked"
        await run_shell(box, "rm -r d")
    assert read_files(workspace) == {**hidden_files, ".env.test": "k"}


async def test_write_rules_are_enforced_on_a_pull(open_copy, workspace):
    files = {"src/a.lock": "1", "src/b.lock": "1", "top": "1"}
    write_files(workspace, files)
    async with open_copy(allow={"write": ["src"]}, deny={"write": ["*.lock"]}) as box:
        # Written from outside the compartments, to simulate a compromised worker.
        write_files(
            get_copy_directory(box),
            {"src/a.lock": "2", "top": "2", "src/ok": "2", "src/.GIT/config": "2"},
        )
        (get_copy_directory(box) / "src/b.lock").unlink()
        report = await box.sync()
    assert read_files(workspace) == {**files, "src/ok": "2"}
    assert "allow.write" in report.skipped["top"]
    assert "*.lock" in report.skipped["src/a.lock"]


async def test_no_symlink_is_followed_on_the_host(open_copy, workspace, tmp_path):
    write_files(tmp_path, {"outside/f": "canary", "workspace/d/f": "canary"})
    async with open_copy() as box:
        shutil.rmtree(workspace / "d")
        (workspace / "d").symlink_to(tmp_path / "outside")
        write_files(get_copy_directory(box), {"d/f": "changed", "d/new": "new"})
        report = await box.sync()
        assert os.readlink(get_copy_directory(box) / "d") == str(tmp_path / "outside")
    assert read_files(tmp_path / "outside") == {"f": "canary"}
    assert sorted(conflict.saved.read_text() for conflict in report.conflicts) == ["changed", "new"]


async def test_a_conflict_keeps_the_hosts_version_and_saves_the_other(open_copy, workspace):
    write_files(workspace, {"both": "0", "deleted-in-sandbox": "0"})
    async with open_copy() as box:
        write_files(workspace, {"both": "host", "deleted-in-sandbox": "host"})
        write_files(get_copy_directory(box), {"both": "sandbox"})
        (get_copy_directory(box) / "deleted-in-sandbox").unlink()
        conflicts = {conflict.path: conflict.saved for conflict in (await box.sync()).conflicts}
        assert (
            read_files(get_copy_directory(box))
            == read_files(workspace)
            == {"both": "host", "deleted-in-sandbox": "host"}
        )
        assert str(conflicts["both"]) in " ".join((await box.shell.run("true")).notes)
    assert (conflicts["both"].read_text(), conflicts["deleted-in-sandbox"]) == ("sandbox", None)


async def test_a_changed_ignored_directory_is_pulled_whole(workspace):
    gitignore_file = {".gitignore": "packages/\n"}
    write_files(workspace, {**gitignore_file, "packages/a/1.0": "1", "packages/b": "1"})
    config = {"workspace": str(workspace), "provider": COPYING_PROVIDER}
    box = await seamkit.start(config)
    await run_shell(box, "rm -r packages/a")
    box = await seamkit.start(config, attach=await box.detach())
    await run_shell(box, "mkdir packages/a; printf 2 > packages/a/2.0")
    await box.destroy()
    assert read_files(workspace) == {**gitignore_file, "packages/a/2.0": "2", "packages/b": "1"}


async def test_an_edit_that_preserves_size_and_mtime_is_detected(open_copy, workspace):
    write_files(workspace, {"a": "0", "b": "0"})
    async with open_copy() as box:
        for text, is_stable in (("1", False), ("2", True), ("3", False)):
            for path in (workspace / "a", get_copy_directory(box) / "b"):
                path.write_text(text)
                os.utime(path, (1, 1))
            if is_stable:
                await wait_for_stable_signatures(workspace)
                await wait_for_stable_signatures(get_copy_directory(box))
            await box.sync()
            assert (
                read_files(workspace)
                == read_files(get_copy_directory(box))
                == {"a": text, "b": text}
            )


async def test_a_change_of_file_type_is_synced(open_copy, workspace):
    write_files(workspace, {"f": "1", "d/e/f": "2", "l/f": "3"})
    async with open_copy() as box:
        await run_shell(box, "mv f t; mv d f; mv t d; rm -r l; ln -s f l")
        assert (await box.sync()).conflicts == []
        assert snapshot_tree(workspace) == snapshot_tree(get_copy_directory(box))


@pytest.mark.parametrize("is_recreated", [False, True])
async def test_a_missing_root_is_an_error_and_deletes_nothing(
    open_copy, workspace, is_recreated, tmp_path
):
    write_files(workspace, {"a": "1"})
    with pytest.raises(seamkit.SandboxLost):
        async with open_copy() as box:
            await box.sync()
            os.remove(get_copy_directory(box) / "a")
            directory_fd = os.open(get_copy_directory(box), os.O_RDONLY)  # Prevents inode reuse.
            get_copy_directory(box).rmdir()
            if is_recreated:
                get_copy_directory(box).mkdir()
            os.close(directory_fd)
    assert read_files(workspace) == {"a": "1"}


async def test_an_unreadable_directory_does_not_count_as_deleted(open_copy, workspace):
    write_files(workspace, {"d/a": "1", "f": "1"})
    async with open_copy() as box:
        await run_shell(box, "echo 2 > f; chmod 0 d f")
        report = await box.sync()
    assert read_files(workspace) == {"d/a": "1", "f": "1"}
    assert sorted(report.skipped) == ["d", "f"]


async def test_a_tree_over_the_depth_limit_does_not_block_other_paths(open_copy, workspace):
    async with open_copy() as box:
        await run_shell(box, f"mkdir -p {'d/' * 140}; printf 1 > a")
        assert len((await box.sync()).skipped) == 1
    assert read_files(workspace) == {"a": "1"}


async def test_a_missing_provider_directory_is_created(workspace, tmp_path):
    write_files(workspace, {"a": "1"})
    provider = {**COPYING_PROVIDER, "directory": str(tmp_path / "new/copy")}
    async with seamkit.open({"workspace": str(workspace), "provider": provider}):
        assert read_files(tmp_path / "new/copy") == {"a": "1"}


async def test_the_target_of_a_denied_symlink_is_never_pushed(open_copy, workspace):
    hidden_files = dict.fromkeys(["settings/dev", "store/a", "real/key"], "k")
    write_files(workspace, {**hidden_files, "real/other": "1", "later": "1"})
    for link, target in {".env": "settings/dev", "vault": "store", "named": "real"}.items():
        (workspace / link).symlink_to(target)
    async with open_copy(deny={"read": ["vault/", "named/key"]}) as box:
        (workspace / ".env.later").symlink_to(workspace / "later")
        write_files(workspace, {"later": "k"})
        await box.sync()
        assert read_files(get_copy_directory(box)) == {"real/other": "1", "later": "1"}
        await run_shell(box, "echo x > settings/dev")
    assert read_files(workspace).items() >= hidden_files.items()


async def test_a_reused_provider_directory_does_not_restore_deleted_files(workspace, tmp_path):
    create_repository(workspace, {"d/deleted": "1", "edited": "1", "old-name": "2"})
    provider = {**COPYING_PROVIDER, "directory": str(tmp_path / "copy")}
    config = {"workspace": str(workspace), "provider": provider}
    await (await seamkit.start(config)).aclose()
    run_git(workspace, "rm", "-r", "d", "edited")
    run_git(workspace, "mv", "old-name", "new-name")
    run_git(workspace, "commit", "-m", "second")
    await wait_for_stable_signatures(tmp_path / "copy")
    box = await seamkit.start(config)
    result = await box.shell.run("git log --format=%s; printf 3 > edited; mv new-name old-name")
    await (await seamkit.start(config, attach=await box.detach())).destroy()
    assert result.stdout == b"second\nfirst\n"
    assert "do not exist on the host" in result.notes[0]
    assert read_files(workspace) == {"edited": "3", "old-name": "2"}
