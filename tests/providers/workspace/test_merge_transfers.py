"""What one pull or push costs, and what it carries."""

import os
import shutil

import pytest

import seamkit
from seamkit.providers.portable.archive.packer import pack_unchanged_paths
from seamkit.providers.portable.archive.records import join_into_chunks
from seamkit.providers.portable.change_set import ChangeSet
from seamkit.providers.workspace.report import SyncReport
from seamkit.providers.workspace.sync import merge
from seamkit.testing.samples import run_shell
from tests.support.merging import ReplicaPair, read_tree
from tests.support.workspaces import create_repository, read_files, write_files

IGNORED_OUTPUT = {f"out/{index // 100}/{index}": str(index) for index in range(1200)}


@pytest.fixture
async def pair(tmp_path):
    pair = ReplicaPair(tmp_path)
    write_files(pair.host, {".gitignore": "out/\n", "a": "1", "d/b": "2"})
    await pair.initialize()
    return pair


async def test_one_small_file_takes_one_round_trip_and_its_echo_no_transfer(pair):
    write_files(pair.sandbox, {"a": "pulled"})
    assert (await pair.pull(ChangeSet(["a"]))).received == ["a"]
    await pair.push(ChangeSet(["a"]))
    assert pair.replica.calls == ["inspect_paths"]
    pair.replica.calls.clear()
    write_files(pair.host, {"d/b": "pushed"})
    assert (await pair.push(ChangeSet(["d/b"]))).sent == ["d/b"]
    assert pair.replica.calls == ["apply_changes"]
    assert await pair.pull(ChangeSet(["d/b"])) == SyncReport()
    assert pair.replica.calls == ["apply_changes", "inspect_paths"]
    assert read_tree(pair.host) == read_tree(pair.sandbox)


async def test_a_path_outside_the_change_set_is_not_examined(pair):
    write_files(pair.sandbox, {"a": "changed", "d/b": "changed"})
    assert (await pair.pull(ChangeSet(["d"]))).received == []
    assert (await pair.pull(ChangeSet(subtrees=["d"]))).received == ["d/b"]


async def test_a_failed_pull_is_repeated_by_the_next_one(pair, monkeypatch):
    write_files(pair.sandbox, {"a": "changed"})
    with monkeypatch.context() as patch:
        patch.setattr(pair.replica, "root", str(pair.sandbox / "missing"))
        with pytest.raises(seamkit.NotFound):
            await pair.pull(ChangeSet(["a"]))
    assert (await pair.pull(ChangeSet())).received == ["a"]


async def test_a_pull_that_finds_a_conflict_pushes_the_hosts_version(pair):
    write_files(pair.host, {"a": "host"})
    write_files(pair.sandbox, {"a": "sandbox"})
    [conflict] = (await pair.pull(ChangeSet(["a"]))).conflicts
    assert (conflict.saved.read_text(), (pair.sandbox / "a").read_text()) == ("sandbox", "host")


async def test_a_large_volume_of_ignored_output_is_deferred(pair):
    write_files(pair.sandbox, {**IGNORED_OUTPUT, "new": "3"})
    assert (await pair.pull(defer_ignored=True)).received == ["new"]
    while pair.merger.has_deferred_changes:
        await pair.merger.pull_deferred(SyncReport())
    assert read_tree(pair.host) == read_tree(pair.sandbox)


async def test_a_deletion_is_not_pulled_before_the_deferred_files(pair):
    write_files(pair.sandbox, {**IGNORED_OUTPUT, "out/a.gz": "compressed"})
    await pair.pull(defer_ignored=True)
    assert pair.merger.has_deferred_changes
    (pair.sandbox / "a").unlink()
    await pair.pull(ChangeSet(["a"]), defer_ignored=True)
    assert read_tree(pair.host) == read_tree(pair.sandbox)


async def test_a_deferred_file_that_is_deleted_is_not_pulled(pair):
    write_files(pair.sandbox, IGNORED_OUTPUT)
    await pair.pull(defer_ignored=True)
    shutil.rmtree(pair.sandbox / "out")
    await pair.pull(ChangeSet())
    assert not pair.merger.has_deferred_changes
    assert read_tree(pair.host) == read_tree(pair.sandbox)


async def test_a_withheld_file_is_not_pushed_by_a_rescan(pair):
    write_files(pair.host, {"a": "incomplete", "new": "3"})
    assert (await pair.push(withheld_paths={"a"})).sent == ["new"]


async def test_a_host_file_that_changes_while_it_is_read_is_not_sent_torn(pair, monkeypatch):
    contents = [character * (1 << 20) for character in "abcdefgh"]

    def pack_during_writes(*arguments):
        for record in pack_unchanged_paths(*arguments):
            yield record
            (pair.host / "a").write_text(contents.pop() + "." * len(contents))

    write_files(pair.host, {"a": contents.pop()})
    with monkeypatch.context() as patch:
        patch.setattr(merge, "pack_unchanged_paths", pack_during_writes)
        await pair.push(ChangeSet(["a"]))
    assert sorted(read_files(pair.sandbox).items())[1] == ("a", "1")
    await pair.push(ChangeSet())
    assert read_tree(pair.host) == read_tree(pair.sandbox)


async def test_a_recent_file_is_omitted_if_its_content_is_not_allowed(tmp_path):
    pair = ReplicaPair(tmp_path)
    write_files(pair.sandbox, {"a": "secret"})
    signature = (await pair.replica.list_subtrees(["a"], ())).signatures["a"]
    records = pack_unchanged_paths(str(pair.sandbox), {"a": f"{signature} racy"}, lambda *_: False)
    assert b"secret" not in b"".join(join_into_chunks(records))


async def test_a_skipped_path_is_reported_once(pair):
    write_files(pair.sandbox, {".GIT": "1"})
    assert list((await pair.pull()).skipped) == [".GIT"]
    assert (await pair.pull()).skipped == {}
    assert list(pair.merger.skipped_paths) == [".GIT"]
    (pair.sandbox / ".GIT").unlink()
    await pair.pull(ChangeSet([".GIT"]))
    assert pair.merger.skipped_paths == {}


async def test_an_excluded_directory_is_never_examined_or_changed(tmp_path):
    pair = ReplicaPair(tmp_path, excluded_paths=["d/data"])
    write_files(pair.host, {"d/data/host": "1", "d/a": "2"})
    write_files(pair.sandbox, {"d/data/mounted": "3"})
    (pair.sandbox / "d").chmod(0o700)
    await pair.initialize()
    await pair.pull(ChangeSet(["d/data/mounted"], ["", "d/data"]))
    await pair.push()
    assert read_files(pair.host) == {"d/data/host": "1", "d/a": "2"}
    assert read_files(pair.sandbox) == {"d/data/mounted": "3", "d/a": "2"}


async def test_ignored_output_is_returned_on_every_provider(config, workspace):
    write_files(workspace, {".gitignore": "data/\n*.log\n", "results.csv": "1"})
    async with seamkit.open(config) as box:
        await run_shell(box, "mkdir data; mv results.csv data/; mv data/results.csv data/r.gz")
        await run_shell(box, "printf 2 > new.log")
        assert read_files(workspace) == {
            ".gitignore": "data/\n*.log\n",
            "data/r.gz": "1",
            "new.log": "2",
        }
        await run_shell(box, "cd data; for n in $(seq 300); do printf 3 > $n; done")
    assert len(os.listdir(workspace / "data")) == 301


async def test_mtimes_and_directory_modes_are_carried_on_every_provider(config, workspace):
    write_files(workspace, {"replaced": "1", "touched": "1", "from-host": "1", "d/a": "1"})
    async with seamkit.open(config) as box:
        os.utime(workspace / "from-host", (3000, 3000))
        await run_shell(
            box, "printf 2 > replaced; touch -r from-host replaced touched; chmod 750 d"
        )
        assert [(workspace / name).stat().st_mtime for name in ("replaced", "touched")] == [
            3000
        ] * 2
        assert (workspace / "d").stat().st_mode & 0o777 == 0o750


async def test_a_held_change_is_saved_once_and_outlives_the_sandbox(open_copy, workspace):
    create_repository(workspace, {".pre-commit-config.yaml": "old"})
    write_files(workspace, {".git/hooks/pre-commit": "#!/bin/sh\n# File generated by pre-commit\n"})
    async with open_copy() as box:
        result = await box.shell.run("printf new > .pre-commit-config.yaml")
        assert (await box.sync()).held == {}
    [note] = [note for note in result.notes if "holds the change" in note]
    with open(note.rsplit("'", 2)[1]) as saved_file:
        assert saved_file.read() == "new"
    assert read_files(workspace) == {".pre-commit-config.yaml": "old"}
