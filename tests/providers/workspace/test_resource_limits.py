"""Limits on the size of a synchronized file, and on the host's git processes."""

import os

import pytest

from seamkit.providers.portable.archive.content_versions import MAX_FILE_SIZE
from seamkit.providers.portable.change_set import ChangeSet
from seamkit.providers.portable.git.state import GitCommandError
from seamkit.providers.workspace.git import commands
from tests.support.merging import ReplicaPair
from tests.support.workspaces import create_repository, read_files, write_files


@pytest.fixture
def git(workspace):
    create_repository(workspace, {"a": "1"})
    return commands.HostGit(str(workspace), f"{workspace}/.git", f"{workspace}/.git")


def list_diff_arguments(git, depth):
    """Return the arguments of a diff with 10 ** `depth` paths."""
    entry = f"100644 blob {git.run_blocking('rev-parse', '@:a').decode().strip()}"
    for _ in range(depth):
        listing = "".join(f"{entry}\t{index}\n" for index in range(10))
        tree_id = git.run_blocking("mktree", input=listing.encode()).decode().strip()
        entry = f"040000 tree {tree_id}"
    return "diff-tree", "-r", "@", tree_id


def test_git_fails_at_the_output_limit(git, monkeypatch):
    arguments = list_diff_arguments(git, 3)
    monkeypatch.setattr(commands, "MAX_OUTPUT_SIZE", 1000)
    with pytest.raises(GitCommandError, match="exceeds 1000 bytes"):
        git.run_blocking(*arguments)


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="only Linux limits the heap")
def test_git_fails_at_the_memory_limit(git):
    with pytest.raises(GitCommandError, match="memory"):
        git.run_blocking(*list_diff_arguments(git, 6), max_memory_size=16 << 20)


def test_git_fails_at_the_timeout(git):
    read_fd, write_fd = os.pipe()
    with (
        open(read_fd, "rb") as stdin,
        open(write_fd, "wb"),
        pytest.raises(GitCommandError, match="timed out"),
    ):
        git.run_blocking("hash-object", "--stdin", input=stdin, timeout=0.1)


def test_git_input_and_output_may_exceed_the_pipe_buffer(git):
    assert git.run_blocking("cat-file", "--batch", input=b"@:a\n" * 20_000).count(b"blob") == 20_000


@pytest.mark.parametrize("direction", ["pull", "push"])
@pytest.mark.parametrize("changes", [ChangeSet(["old", "new"]), ChangeSet(subtrees=[""])])
async def test_an_oversized_file_is_skipped_and_not_deleted(tmp_path, direction, changes):
    pair = ReplicaPair(tmp_path)
    write_files(pair.host, {"old": "1"})
    await pair.initialize()
    source, destination = (pair.sandbox, pair.host)[:: 1 if direction == "pull" else -1]
    transfer = getattr(pair, direction)
    write_files(source, {"new": ""})
    for name in ("old", "new"):
        os.truncate(source / name, MAX_FILE_SIZE + 1)
    expected = dict.fromkeys(["old", "new"], "it exceeds the limit of 4 GiB for a file")
    assert (await transfer(changes)).skipped == expected
    assert read_files(destination) == {"old": "1"}
    write_files(source, {"old": "2", "new": "3"})
    await transfer(changes)
    assert read_files(destination) == {"old": "2", "new": "3"}


async def test_a_pull_does_not_replace_an_oversized_file(tmp_path):
    pair = ReplicaPair(tmp_path)
    write_files(pair.host, {"a": "1"})
    await pair.initialize()
    os.truncate(pair.host / "a", MAX_FILE_SIZE + 1)
    write_files(pair.sandbox, {"a": "2"})
    assert [conflict.path for conflict in (await pair.pull(ChangeSet(["a"]))).conflicts] == ["a"]
    assert (pair.host / "a").stat().st_size == MAX_FILE_SIZE + 1
