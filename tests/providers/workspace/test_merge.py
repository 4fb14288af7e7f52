"""The merge between two directories, with transfers interrupted at any point."""

import itertools
import os
import shutil
import tempfile
from collections import Counter
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import anyio
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from seamkit import ConnectionLost, ProviderError
from seamkit.providers.portable.change_set import ROOT, ChangeSet
from seamkit.providers.workspace.replica import HostReplica
from seamkit.providers.workspace.report import SyncReport
from seamkit.providers.workspace.sync.journal import SyncJournal
from seamkit.providers.workspace.sync.merge import ThreeWayMerger
from seamkit.providers.workspace.sync.rules import SyncRules, WorkspaceRules
from seamkit.testing.trees import snapshot_tree
from tests.support.workspaces import read_files


class FaultyReplica(HostReplica):
    """Raises `ConnectionLost` in the middle of an archive, or after applying changes."""

    def __init__(self, root, name, failure_schedule):
        super().__init__(str(root))
        self.name, self._failure_schedule = name, failure_schedule

    def _inject_failure(self):
        if next(self._failure_schedule, False):
            raise ConnectionLost("injected failure")

    @asynccontextmanager
    async def open_archive(self, paths):
        async with super().open_archive(paths) as chunks:
            data = b"".join([chunk async for chunk in chunks])
        yield SplitStream(data, self._inject_failure)

    async def apply_changes(self, changes, archive, progress):
        result = await super().apply_changes(changes, archive, progress)
        self._inject_failure()
        return result


class SplitStream:
    def __init__(self, data, inject_failure):
        self._chunks, self._inject_failure = (
            [data[len(data) // 2 :], data[: len(data) // 2]],
            inject_failure,
        )

    def __aiter__(self):
        return self

    async def __anext__(self):
        if not self._chunks:
            raise StopAsyncIteration
        if len(self._chunks) == 1:
            self._inject_failure()
        return self._chunks.pop()


async def run_sync(directory, failure_index=None, should_push=True):
    """Sync with new objects, like a new process that has only the journal."""
    failure_schedule = iter([] if failure_index is None else [False] * failure_index + [True])
    host, sandbox = (
        FaultyReplica(directory / name, name, failure_schedule) for name in ("host", "sandbox")
    )
    rules = SyncRules(WorkspaceRules(sandbox.root, ()), WorkspaceRules(host.root, ()))
    journal = SyncJournal(directory / "state/sync.json", host.root)
    journal.load()
    merger = ThreeWayMerger(host, sandbox, rules, journal, directory / "state")
    with suppress(ConnectionLost):
        await merger.pull(ChangeSet(subtrees=[ROOT]), SyncReport())
        if should_push:
            await merger.push(ChangeSet(subtrees=[ROOT]), SyncReport())


def remove_path(path):
    if path.is_dir():
        shutil.rmtree(path)
    elif path.exists():
        path.unlink()


def prepare_path(root, path):
    for parent in reversed(Path(path).parents[:-1]):
        if (root / parent).is_file():
            (root / parent).unlink()
    (root / path).parent.mkdir(parents=True, exist_ok=True)
    remove_path(root / path)


def apply_action(root, action, path, destination, text):
    if action == "write":
        prepare_path(root, path)
        (root / path).write_text(text)
        os.utime(root / path, (1, 1))  # With the fixed size, only the content differs.
    elif action == "delete":
        remove_path(root / path)
    elif (root / path).exists():
        temporary_path = (root / path).rename(root.parent / "moving")
        prepare_path(root, destination)
        temporary_path.rename(root / destination)


replica_names = st.sampled_from(["host", "sandbox"])
paths = st.sampled_from(["a", "b", "d", "a/x", "d/x", "d/y", "d/x/z"])
actions = st.tuples(
    replica_names, st.sampled_from(["write", "write", "delete", "rename"]), paths, paths
)
sync_options = st.tuples(st.none() | st.integers(0, 4), st.booleans())


@settings(max_examples=120)
@given(st.lists(st.tuples(st.lists(actions, max_size=4), sync_options), max_size=5))
@example(
    [
        ([("host", "rename", "b", "a")], (1, True)),
        ([("host", "rename", "a", "b"), ("sandbox", "write", "a", "")], (None, True)),
    ]
)
def test_no_version_is_lost_and_the_replicas_converge(rounds):
    async def run_rounds(directory):
        unique_texts = (f"{index:04}" for index in itertools.count())
        for replica_name in ("host", "sandbox"):
            (directory / replica_name).mkdir()
        for path in ("b", "d/y"):
            apply_action(directory / "host", "write", path, "", next(unique_texts))
        await run_sync(directory)
        live_texts = set(read_files(directory / "host").values())
        for actions, (failure_index, should_push) in [*rounds, ([], (None, True))]:
            for replica_name, *action in actions:
                old_counts = Counter(read_files(directory / replica_name).values())
                apply_action(directory / replica_name, *action, next(unique_texts))
                new_counts = Counter(read_files(directory / replica_name).values())
                live_texts |= set(new_counts - old_counts)
                live_texts -= set(old_counts - new_counts)  # The action itself destroyed these.
            await run_sync(directory, failure_index, should_push)
            assert live_texts <= set(read_files(directory).values())
        assert live_texts <= {
            *read_files(directory / "host").values(),
            *read_files(directory / "state/conflicts").values(),
        }
        assert snapshot_tree(directory / "host") == snapshot_tree(directory / "sandbox")

    with tempfile.TemporaryDirectory() as directory:
        anyio.run(run_rounds, Path(directory))


def test_a_truncated_journal_line_does_not_corrupt_later_lines(tmp_path):
    journal = SyncJournal(tmp_path / "sync.json", "/w")
    journal.load()
    with (tmp_path / "sync.json").open("a") as file:
        file.write('\n{"base":{"a":')
    journal.record_synced({"b": "directory"})
    reloaded_journal = SyncJournal(tmp_path / "sync.json", "/w")
    reloaded_journal.load()
    assert reloaded_journal.base_versions == {"b": "directory"}


def test_a_journal_of_another_workspace_or_a_newer_format_is_rejected(tmp_path):
    SyncJournal(tmp_path / "sync.json", "/w").load()
    with pytest.raises(ProviderError, match="a copy of /w, not of /other"):
        SyncJournal(tmp_path / "sync.json", "/other").load()
    (tmp_path / "sync.json").write_text('{"format": 2}')
    with pytest.raises(ProviderError, match="newer seamkit"):
        SyncJournal(tmp_path / "sync.json", "/w").load()
