import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seamkit
from seamkit.providers.workspace.checkpoints.line_matching import MAX_COMPARED_LINES
from seamkit.providers.workspace.checkpoints.patch import Blob, format_file_patch
from seamkit.testing.samples import run_shell
from seamkit.testing.trees import snapshot_tree
from tests.support.workspaces import create_repository, read_files, run_git, write_files

UNUSUAL_NAMES = [
    "a b",
    'q"uote',
    "back\\slash",
    "tab\t",
    "new\nline",
    "é",
    "\udcff",
    " lead",
    "-x",
    "end ",
]


@pytest.fixture
def open_local(workspace):
    return lambda **policy: seamkit.open({"workspace": str(workspace), "policy": policy})


async def test_git_apply_reproduces_the_workspace_from_a_diff(open_local, workspace, tmp_path):
    edited_files = {"crlf": "a\r\nb\r\n", "open": "a", "binary": "\0\1", "latin": "M\udcfcller\n"}
    other_names = ["gone", "emptied", "mode", "to-link", "to-directory", "directory/f"]
    write_files(
        workspace,
        {**edited_files, **dict.fromkeys([*UNUSUAL_NAMES, *other_names], "1\n"), "empty-gone": ""},
    )
    (workspace / "link").symlink_to("a")
    shutil.copytree(workspace, tmp_path / "old", symlinks=True)
    async with open_local() as box:
        await box.checkpoint()
        write_files(workspace, {name: text + "2" for name, text in edited_files.items()})
        write_files(
            workspace,
            {f"{prefix}{name}": "2\n" for name in UNUSUAL_NAMES for prefix in ("", "new/")},
        )
        await run_shell(box, "rm -r gone empty-gone to-* directory; : > emptied; : > 'new empty'")
        await run_shell(
            box, "chmod +x mode crlf; ln -s a to-link; ln -sf b link; echo 2 > directory"
        )
        await run_shell(box, "mkdir to-directory; head -c 5000 /dev/urandom > to-directory/f")
        patch = (await box.diff()).encode()
    old_contents = snapshot_tree(tmp_path / "old")
    run_git(tmp_path / "old", "apply", input=patch)
    assert snapshot_tree(tmp_path / "old") == snapshot_tree(workspace)
    run_git(tmp_path / "old", "apply", "--reverse", "--exclude=to-link", input=patch)
    assert snapshot_tree(tmp_path / "old")["binary"] == old_contents["binary"]


repeated_lines = st.sampled_from([b"a\n", b"b\n", b"\n", b"c\r\n", b"\x0c", b"-- \n"])
line_lists = st.lists(repeated_lines | st.integers(0, 20).map(b"%d\n".__mod__), max_size=25)


@settings(max_examples=40)
@given(st.lists(st.tuples(line_lists, line_lists, line_lists), min_size=1, max_size=8))
def test_git_apply_accepts_the_patch_of_any_text_change(cases):
    with tempfile.TemporaryDirectory() as directory:
        patch, expected = "", {}
        for index, (common, old, new) in enumerate(cases):
            old, expected[index] = (b"".join(common + part + common) for part in (old, new))
            Path(directory, str(index)).write_bytes(old)
            blobs = Blob("100644", old), Blob("100644", expected[index])
            patch += "".join(format_file_patch(str(index), *blobs))
        if patch:
            run_git(directory, "apply", input=patch.encode())
        assert {index: Path(directory, str(index)).read_bytes() for index in expected} == expected


def test_one_change_in_a_very_long_file_is_one_short_hunk():
    old = b"same\n" * 5 * MAX_COMPARED_LINES
    patch = format_file_patch(
        "f", Blob("100644", old + b"1\n" + old), Blob("100644", old + b"2\n" + old)
    )
    assert len(list(patch)) == 13


def test_distant_changes_in_a_very_long_file_are_short_hunks():
    old = b"".join(b"%d\n" % index for index in range(20 * MAX_COMPARED_LINES))
    patch = format_file_patch(
        "f", Blob("100644", old), Blob("100644", b"first\n" + old + b"last\n")
    )
    assert [line for line in list(patch)[4:] if line[0] in "+-"] == ["+first\n", "+last\n"]


async def test_an_unchanged_file_is_stored_once(open_local, workspace, state_directory):
    write_files(workspace, {"a": "same", "b": "same", "c": "1"})
    async with open_local() as box:
        first = await box.checkpoint()
        await box.fs.write_text("c", "2")
        await box.checkpoint()
        assert sorted(path.read_text() for path in state_directory.rglob("objects/*")) == [
            "1",
            "2",
            "same",
        ]
        assert (await box.diff(), "+2" in await box.diff(first)) == ("", True)
        assert (await box.shell.run(f"ls {state_directory}/workspaces")).exit_code
    assert not list(state_directory.rglob("objects"))


async def test_hidden_files_are_neither_diffed_nor_stored(open_local, workspace, state_directory):
    write_files(workspace, {".env": "SECRET", "vault/a": "SECRET"})
    async with open_local(deny={"read": ["vault/"]}) as box:
        await box.checkpoint()
        write_files(workspace, {".env": "SECRET 2", "vault/b": "SECRET 2", "d/.env.new": "SECRET"})
        assert await box.diff() == ""
        assert not list(state_directory.rglob("objects/*"))


async def test_restore_skips_dot_git_and_protected_and_ignored_paths(open_local, workspace):
    create_repository(workspace, {".gitignore": "cache/\n", "a": "1", "x.lock": "1"})
    write_files(workspace, {"cache/old": "1", ".env": "1"})
    async with open_local(deny={"write": ["*.lock"]}) as box:
        checkpoint = await box.checkpoint()
        unrestored = dict.fromkeys(["x.lock", "y.lock", ".env", "cache/old", "cache/new"], "2")
        write_files(workspace, {**unrestored, "a": "2", "b": "2", ".gitignore": ""})
        old_git_contents = snapshot_tree(workspace / ".git")
        await box.restore(checkpoint)
        assert snapshot_tree(workspace / ".git") == old_git_contents
    assert read_files(workspace) == {**unrestored, "a": "1", ".gitignore": "cache/\n"}


async def test_a_file_that_became_ignored_is_not_shown_as_deleted(open_local, workspace):
    write_files(workspace, {"d/a": "1\n"})
    async with open_local() as box:
        await box.checkpoint()
        await box.fs.write_text(".gitignore", "d/\n")
        assert (await box.diff()).count("diff --git") == 1


async def test_a_restore_in_a_copy_is_synced_to_the_host(open_copy, workspace):
    write_files(workspace, {"a": "1"})
    async with open_copy() as box:
        checkpoint = await box.checkpoint()
        await run_shell(box, "echo 2 > a; echo 2 > b")
        await box.sync()
        await box.restore(checkpoint)
    assert read_files(workspace) == {"a": "1"}


async def test_an_unknown_checkpoint_id_is_rejected(open_local):
    async with open_local() as box:
        with pytest.raises(seamkit.InvalidArgument, match="no checkpoint yet"):
            await box.diff()
        checkpoint = await box.checkpoint()
        with pytest.raises(seamkit.InvalidArgument, match=checkpoint):
            await box.restore("../other")


@pytest.mark.parametrize("version", ["2", "4"])
@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
async def test_a_tracked_file_is_included_even_if_gitignore_matches_it(
    open_local, workspace, version, object_format
):
    run_git(workspace, "init", f"--object-format={object_format}")
    tracked = dict.fromkeys(["a.log", f"out/{'long' * 40}", "out/z/b"], "1")
    create_repository(workspace, {".gitignore": "out/\n*.log\n", **tracked})
    run_git(workspace, "update-index", "--index-version", version)
    async with open_local() as box:
        await box.checkpoint()
        write_files(workspace, dict.fromkeys([*tracked, "b.log", "out/z/new"], "2"))
        assert re.findall(r"\+\+\+ b/(.*)", await box.diff()) == list(tracked)


async def test_the_target_of_a_hidden_symlink_is_neither_shown_nor_restored(open_local, workspace):
    write_files(workspace, {"settings/dev": "SECRET"})
    (workspace / ".env").symlink_to("settings/dev")
    async with open_local() as box:
        checkpoint = await box.checkpoint()
        (workspace / "settings/dev").write_text("SECRET 2")
        assert await box.diff() == ""
        await box.restore(checkpoint)
    assert (workspace / "settings/dev").read_text() == "SECRET 2"


async def test_guards_authorize_each_path_of_diff_and_restore(workspace):
    def deny_private(request):
        return "private" if "/private/" in getattr(request, "path", "") else None

    write_files(workspace, {"private/edited": "SECRET", "private/gone": "SECRET", "z": "1"})
    async with seamkit.open({"workspace": str(workspace)}, guards=[deny_private]) as box:
        checkpoint = await box.checkpoint()
        await run_shell(box, "printf 2 | tee z private/edited private/new; rm private/gone")
        assert re.findall(r"diff --git a/(\S+)", await box.diff()) == ["z"]
        assert "'private/edited' and 2 more" in (await box.shell.run("true")).notes[0]
        with pytest.raises(seamkit.Denied, match="deny_private"):
            await box.restore(checkpoint)
    assert read_files(workspace) == {"private/edited": "2", "private/new": "2", "z": "1"}


async def test_a_file_tracked_by_a_nested_repository_is_included_despite_gitignore(
    open_local, workspace
):
    create_repository(
        workspace / "lib", {".gitignore": "out/\n*.log\n", "a.log": "1", "out/b": "1"}
    )
    async with open_local() as box:
        await box.checkpoint()
        write_files(workspace / "lib", dict.fromkeys(["a.log", "new.log", "out/b", "out/new"], "2"))
        assert re.findall(r"\+\+\+ b/(.*)", await box.diff()) == ["lib/a.log", "lib/out/b"]


async def test_restore_backs_up_a_file_that_was_moved_from_an_ignored_path(
    open_local, workspace, state_directory
):
    saved_files = {".gitignore": "data/\n", "a": "1"}
    write_files(workspace, {**saved_files, "data/only-copy": "2"})
    os.utime(workspace / "data/only-copy", (1, 1))
    async with open_local() as box:
        checkpoint = await box.checkpoint()
        await run_shell(box, "mv data old-data; mv a b; printf 3 > new")
        await box.restore(checkpoint)
        [notice] = (await box.shell.run("true")).notes
    [conflict_directory] = state_directory.glob("workspaces/*/conflicts/*")
    assert str(conflict_directory) in notice
    assert (read_files(workspace), read_files(conflict_directory)) == (
        saved_files,
        {"old-data/only-copy": "2"},
    )
