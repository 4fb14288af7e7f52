import errno
import os
import selectors
import sys
from pathlib import Path

import pytest

from seamkit.providers.portable.change_set import ROOT, ChangeSet
from seamkit.providers.portable.watch import inotify
from seamkit.providers.portable.watch.tree_watcher import TreeWatcher
from seamkit.providers.portable.watch.workspace_changes import WorkspaceChanges
from seamkit.providers.worker.supervisor.change_reporter import ChangeReporter
from tests.support.workspaces import create_repository, run_git, write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="inotify requires Linux")


@pytest.fixture
def start_watcher(workspace):
    watchers = []

    def start(root=workspace, excluded_paths=(), git_directories=()):
        watchers.append(watcher := TreeWatcher(str(root), excluded_paths.__contains__))
        watcher.add_git_directories(git_directories)
        assert ROOT in consume_changes(watcher).subtrees
        return watcher

    yield start
    for watcher in watchers:
        watcher.close()


def consume_changes(watcher):
    changes = watcher.take_changes()
    watcher.watch_subtrees(changes)
    return changes


def count_watches(watcher):
    return Path(f"/proc/self/fdinfo/{watcher.fd}").read_text().count("inotify wd:")


def raise_os_error(error_number):
    def fail(*_):
        raise OSError(error_number, os.strerror(error_number))

    return fail


def test_each_kind_of_file_change_is_an_entry(start_watcher, workspace):
    write_files(workspace, dict.fromkeys(["d/edited", "removed", "old", "chmod", "read"], "1"))
    watcher = start_watcher()
    write_files(workspace, {"d/edited": "2", "created": "", ".seamkit-0123456789abcdef": ""})
    (workspace / "removed").unlink()
    (workspace / "old").rename(workspace / "new")
    (workspace / "chmod").chmod(0o700)
    (workspace / "read").read_text()
    changes = consume_changes(watcher)
    assert changes.entries == {"d/edited", "created", "removed", "old", "new", "chmod"}
    assert not changes.subtrees
    assert not watcher.has_changes()


def test_a_new_directory_is_a_subtree_and_is_then_watched(start_watcher, workspace):
    watcher = start_watcher()
    write_files(workspace, {"a/b/c": "1"})
    assert consume_changes(watcher).subtrees == {"a"}
    write_files(workspace, {"a/b/c": "2"})
    assert consume_changes(watcher).entries == {"a/b/c"}


def test_a_renamed_directory_reports_under_its_new_path(start_watcher, workspace):
    write_files(workspace, {"a/b/c": "1", "other/x": "1"})
    watcher = start_watcher()
    (workspace / "a").rename(workspace / "z")
    (workspace / "other").rename(workspace / "a")
    assert consume_changes(watcher).subtrees == {"a", "z", "other"}
    write_files(workspace, {"z/b/c": "2", "a/x": "2"})
    assert consume_changes(watcher).entries == {"z/b/c", "a/x"}


def test_a_directory_that_leaves_the_tree_loses_its_watches(start_watcher, workspace, tmp_path):
    write_files(workspace, {"a/b/c": "1"})
    watcher = start_watcher()
    (workspace / "a").rename(tmp_path / "outside")
    assert consume_changes(watcher).subtrees == {"a"}
    assert count_watches(watcher) == 1


@pytest.mark.parametrize("renamed_path", ["parent", "parent/root"])
def test_a_replaced_root_is_rescanned_and_watched(start_watcher, workspace, renamed_path):
    write_files(workspace, {"parent/root/a": "1"})
    watcher = start_watcher(workspace / "parent/root")
    (workspace / renamed_path).rename(workspace / "old")
    write_files(workspace, {"parent/root/d/b": "1"})
    assert ROOT in consume_changes(watcher).subtrees
    write_files(workspace, {"parent/root/d/b": "2"})
    assert consume_changes(watcher).entries == {"d/b"}


def test_a_queue_overflow_causes_a_rescan_that_watches_the_missed_directories(
    start_watcher, workspace
):
    write_files(workspace, {"a": "", "b": ""})
    watcher = start_watcher()
    for index in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) + 1):
        os.utime(workspace / "ab"[index % 2])
    (workspace / "missed").mkdir()
    assert consume_changes(watcher).subtrees == {ROOT}
    write_files(workspace, {"missed/c": ""})
    assert consume_changes(watcher).entries == {"missed/c"}


def test_a_write_through_a_hard_link_causes_a_rescan(start_watcher, workspace):
    write_files(workspace, {"a": "1"})
    (workspace / "b").hardlink_to(workspace / "a")
    watcher = start_watcher()
    write_files(workspace, {"a": "2"})
    assert ROOT in consume_changes(watcher).subtrees


def test_reaching_the_watch_limit_frees_every_watch_and_causes_rescans(
    start_watcher, workspace, monkeypatch
):
    watcher = start_watcher()
    monkeypatch.setattr(inotify.Inotify, "add_watch", raise_os_error(errno.ENOSPC))
    (workspace / "d").mkdir()
    consume_changes(watcher)
    assert count_watches(watcher) == 0
    assert [consume_changes(watcher).subtrees for _ in range(2)] == [{ROOT}, {ROOT}]


def test_without_an_inotify_instance_every_change_set_is_the_whole_tree(start_watcher, monkeypatch):
    monkeypatch.setattr(inotify.Inotify, "__init__", raise_os_error(errno.EMFILE))
    assert consume_changes(start_watcher()).subtrees == {ROOT}


def test_only_the_subtree_on_a_network_file_system_is_always_rescanned(
    start_watcher, workspace, monkeypatch
):
    write_files(workspace, {"nfs/d/a": "", "local/a": ""})
    monkeypatch.setattr(inotify, "has_complete_events", lambda path: "/nfs" not in path)
    watcher = start_watcher()
    assert [consume_changes(watcher).subtrees for _ in range(2)] == [{"nfs"}, {"nfs"}]


def test_an_unlisted_file_system_type_has_incomplete_events():
    assert not inotify.has_complete_events("/proc")


def test_excluded_directories_objects_and_symlink_targets_are_not_watched(
    start_watcher, workspace, tmp_path
):
    create_repository(workspace, {"data/d/a": "", "src/objects/a": ""})
    run_git(workspace, "branch", "objects/first")
    write_files(tmp_path, {"outside/d/a": ""})
    (workspace / "link").symlink_to(tmp_path / "outside")
    watcher = start_watcher(excluded_paths={"data"})
    watched_paths = {"src/objects/a", ".git/refs/heads/objects/second"}
    paths = ["data/d/a", ".git/objects/info/a", "link/d/a", *watched_paths]
    write_files(workspace, dict.fromkeys(paths, "2"))
    assert consume_changes(watcher).entries == watched_paths


def test_a_git_directory_outside_the_root_is_watched(start_watcher, workspace):
    create_repository(workspace, {"web/a": ""})
    watcher = start_watcher(workspace / "web", git_directories=[str(workspace / ".git")])
    run_git(workspace, "branch", "new")
    changes = WorkspaceChanges()
    changes.add_watcher_changes(consume_changes(watcher))
    assert changes.has_git_changes
    assert not changes.files


def test_a_repository_in_a_new_directory_is_found(start_watcher, workspace):
    watcher = start_watcher()
    create_repository(workspace / "a/b", {"c": ""})
    changes = WorkspaceChanges()
    changes.add_watcher_changes(consume_changes(watcher))
    assert (changes.files.subtrees, changes.working_trees) == ({"a"}, {"a/b"})


def test_limiting_the_size_replaces_paths_with_subtrees_that_contain_them():
    changes = WorkspaceChanges()
    changes.files = ChangeSet(["top", *(f"a/b/{index}" for index in range(100))])
    changes.limit_size(10)
    assert (changes.files.entries, changes.files.subtrees) == ({"top"}, {"a/b"})
    changes.limit_size(1)
    assert (changes.files.entries, changes.files.subtrees) == (set(), {ROOT})


def test_a_supervisor_without_inotify_reports_the_whole_tree_on_request(workspace, monkeypatch):
    monkeypatch.setattr(inotify.Inotify, "__init__", raise_os_error(errno.ENOSYS))
    notices, request = [], {"excluded_paths": [], "git_directories": []}
    with selectors.DefaultSelector() as selector:
        reporter = ChangeReporter(str(workspace), request, selector, notices.append)
        assert (notices, reporter.deadline) == ([], None)
        reporter.report_changes()
    [notice] = notices
    assert notice["subtrees"] == [ROOT]
    assert notice["has_git_changes"]
    assert notice["has_unwatched_subtrees"]
