"""Each write of another process, at each step of a replacement, is in the tree or is saved."""

import errno
import itertools
import os
import signal
import sys
from contextlib import closing

import pytest

import seamkit
from seamkit.providers.portable.archive.conditional_extractor import VersionChanges
from seamkit.providers.portable.archive.content_versions import read_version
from seamkit.providers.portable.archive.packer import pack_members
from seamkit.providers.portable.archive.records import join_into_chunks
from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.providers.workspace import host_writer
from seamkit.providers.workspace.undo import renames
from seamkit.providers.workspace.undo.log import UndoLog
from seamkit.providers.workspace.undo.recovery import remove_leftovers
from seamkit.providers.workspace.undo.revert import revert_log
from tests.support.undo import list_temporary_paths, read_saved_files
from tests.support.workspaces import read_files, write_files

requires_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux system calls")


@pytest.fixture(autouse=True, params=["exchange", "portable"])
def rename_method(request, monkeypatch):
    if request.param == "portable":
        monkeypatch.setattr(renames, "_load_rename_function", lambda: None)


@pytest.fixture
def undo_log(state_directory, workspace):
    with closing(UndoLog(state_directory, "sandbox", str(workspace))) as log:
        yield log


@pytest.fixture
def prepare_changes(workspace, undo_log, tmp_path):
    """Return a function that takes the new text of each path, or None to remove the path.

    It reads the expected versions, and returns a function that applies the changes.
    """
    indexes = itertools.count()

    def prepare(files):
        (source := tmp_path.resolve() / f"source{next(indexes)}").mkdir()
        write_files(source, {path: text for path, text in files.items() if text is not None})
        with RootDirectory(str(source)) as new_root, RootDirectory(str(workspace)) as old_root:
            changes = VersionChanges(
                {path: read_version(new_root, path) for path in files},
                {path: read_version(old_root, path) for path in files},
            )
        members = [(path, path) for path in changes.written_paths]
        chunks = list(join_into_chunks(pack_members(str(source), members)))

        def apply_changes():
            with host_writer.HostWriter(changes, undo_log) as writer:
                writer.extract(chunks)
                return writer.get_result()

        return apply_changes

    return prepare


def run_with_interruptions(function, interruptions):
    """Call `interruptions[index]` before the index-th function call in `host_writer`.

    Return whether all were called.
    """
    indexes, remaining = itertools.count(), dict(interruptions)

    def profile_call(frame, event, _):
        if event == "call" and frame.f_back.f_code.co_filename == host_writer.__file__:
            remaining.pop(next(indexes), lambda: None)()

    sys.setprofile(profile_call)
    try:
        function()
    finally:
        sys.setprofile(None)
    return not remaining


def write_in_place(path, text):
    path.write_text(text)


def append_text(path, text):
    with path.open("a") as file:
        file.write(text)


def write_by_rename(path, text):
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").rename(path)


@pytest.mark.parametrize("write", [write_in_place, append_text, write_by_rename])
@pytest.mark.parametrize(
    ("old_text", "new_text"), [("old", "new"), ("old", None), (None, "new")], ids=str
)
def test_a_host_write_at_any_step_stays_in_the_tree(
    workspace, prepare_changes, write, old_text, new_text
):
    for index in itertools.count():
        path = workspace / f"file{index}"
        if old_text:
            path.write_text(old_text)
        apply_changes = prepare_changes({path.name: new_text})
        if not run_with_interruptions(
            apply_changes, {index: lambda path=path: write(path, "user")}
        ):
            break
        assert path.read_text().endswith("user"), index
    assert index > 5
    assert list_temporary_paths(workspace) == []


@pytest.mark.parametrize("new_text", ["new", None])
def test_of_two_racing_writes_the_later_is_in_the_tree_and_the_earlier_is_not_lost(
    workspace, state_directory, prepare_changes, new_text
):
    for first_index, distance in itertools.product(range(40), (1, 2, 4, 8)):
        path = workspace / f"file{first_index}-{distance}"
        path.write_text("old")
        interruptions = {
            first_index: lambda path=path: append_text(path, "<first>"),
            first_index + distance: lambda path=path: append_text(path, "<second>"),
        }
        if run_with_interruptions(prepare_changes({path.name: new_text}), interruptions):
            text = path.read_text()
            assert text.endswith("<second>"), path
            assert "<first>" in text or (path.name, "old<first>") in read_saved_files(
                state_directory
            ), path
    assert list_temporary_paths(workspace) == []


@requires_linux
@pytest.mark.parametrize("new_text", ["new", None])
def test_a_file_that_is_open_for_writing_is_rejected(workspace, prepare_changes, new_text):
    write_files(workspace, {"a": "old"})
    with (workspace / "a").open("a") as file:
        assert prepare_changes({"a": new_text})().rejected_paths == ["a"]
        file.write(" and later")
    assert read_files(workspace) == {"a": "old and later"}


@requires_linux
def test_a_write_to_a_displaced_inode_is_saved(
    workspace, state_directory, prepare_changes, undo_log
):
    prepare_changes({"a": "first"})()
    with (workspace / "a").open() as file:  # Like an `open` that has only resolved the path.
        assert prepare_changes({"a": "second"})().rejected_paths == []
        with open(f"/proc/self/fd/{file.fileno()}", "w") as writer:
            writer.write("user")
    undo_log.close()
    assert read_saved_files(state_directory) == [("a", "user")]


@pytest.mark.filterwarnings("ignore:.*use of fork.*:DeprecationWarning")
def test_after_a_kill_at_any_step_each_file_is_old_or_new_and_undo_restores_it(
    workspace, state_directory, prepare_changes, undo_log
):
    old_files = {"replaced": "old", "removed": "old"}
    new_files = {"replaced": "new", "removed": None, "created/a": "new"}
    write_files(workspace, old_files)
    apply_changes = prepare_changes(new_files)
    interrupt = lambda: os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
    for index in itertools.count():
        if (pid := os.fork()) == 0:
            try:
                run_with_interruptions(apply_changes, {index: interrupt})
            finally:
                os._exit(0)
        _, status = os.waitpid(pid, 0)
        remove_leftovers(state_directory, str(workspace))
        assert list_temporary_paths(workspace) == []
        files = read_files(workspace)
        for path, new_text in new_files.items():
            assert files.get(path) in (old_files.get(path), new_text), (index, path)
        if undo_log.header.log_path.exists():
            revert_log(undo_log.header)
        assert read_files(workspace) == old_files, index
        if not os.WIFSIGNALED(status):
            break
    assert index > 20


def test_only_versions_that_the_log_did_not_write_are_saved(
    workspace, state_directory, prepare_changes
):
    write_files(workspace, {"a": "user 1"})
    for text in ("sandbox 1", "sandbox 2"):
        prepare_changes({"a": text})()
    write_files(workspace, {"a": "user 2"})
    prepare_changes({"a": None})()
    assert read_saved_files(state_directory) == [("a", "user 1"), ("a", "user 2")]


def test_other_hard_links_keep_the_old_content_and_cannot_change_the_saved_version(
    workspace, state_directory, prepare_changes
):
    write_files(workspace, {"a": "old"})
    (workspace / "link").hardlink_to(workspace / "a")
    prepare_changes({"a": "new"})()
    assert read_files(workspace) == {"a": "new", "link": "old"}
    write_files(workspace, {"link": "edited"})
    assert read_saved_files(state_directory) == [("a", "old")]


@requires_linux
def test_a_replaced_file_keeps_its_owner_and_extended_attributes(workspace, prepare_changes):
    write_files(workspace, {"a": "old"})
    owner = (os.getuid(), os.getgid()) if os.getuid() else (1234, 2345)
    os.chown(workspace / "a", *owner)
    os.setxattr(workspace / "a", "user.tag", b"value")
    prepare_changes({"a": "new"})()
    status = (workspace / "a").stat()
    assert read_files(workspace) == {"a": "new"}
    assert (status.st_uid, status.st_gid) == owner
    assert os.getxattr(workspace / "a", "user.tag") == b"value"


def test_a_version_is_copied_if_the_state_directory_is_on_another_file_system(
    workspace, state_directory, prepare_changes, monkeypatch
):
    def fail_to_link(*_, **__):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", fail_to_link)
    write_files(workspace, {"a": "old"})
    prepare_changes({"a": "new"})()
    assert read_files(workspace) == {"a": "new"}
    assert read_saved_files(state_directory) == [("a", "old")]


def test_no_change_is_made_if_the_version_cannot_be_saved(workspace, prepare_changes, undo_log):
    write_files(workspace, {"a": "old"})
    undo_log.create()
    undo_log.header.saved_directory.rmdir()
    for new_text in ("new", None):
        with pytest.raises(seamkit.ProviderError, match="SEAMKIT_STATE_DIR"):
            prepare_changes({"a": new_text})()
    assert read_files(workspace) == {"a": "old"}
