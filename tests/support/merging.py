"""A `ThreeWayMerger` between two local directories, without a worker."""

import os
import stat
from pathlib import Path

from seamkit.providers.portable.archive.direct_extractor import DirectExtractor
from seamkit.providers.portable.change_set import ROOT, ChangeSet
from seamkit.providers.workspace.replica import HostReplica
from seamkit.providers.workspace.report import SyncReport
from seamkit.providers.workspace.sync.journal import SyncJournal
from seamkit.providers.workspace.sync.merge import ThreeWayMerger
from seamkit.providers.workspace.sync.rules import SyncRules, WorkspaceRules

EVERYTHING = ChangeSet(subtrees=[ROOT])


class LocalSandboxReplica(HostReplica):
    """Records the name of each method that would be a round trip to the worker."""

    name = "sandbox"

    def __init__(self, root):
        super().__init__(root)
        self.calls = []

    def __getattribute__(self, name):
        value = super().__getattribute__(name)
        if callable(value) and not name.startswith(("_", "open_extractor")):
            self.calls.append(name)
        return value

    async def populate(self, removed_paths, archive, progress):
        async with archive as chunks:
            data = [chunk async for chunk in chunks]
        with DirectExtractor(self.root) as extractor:
            extractor.remove_trees(removed_paths)
            extractor.extract(data)


class ReplicaPair:
    def __init__(self, directory, excluded_paths=(), state_name="state"):
        self.host, self.sandbox = Path(directory, "host"), Path(directory, "sandbox")
        self.state = Path(directory, state_name)
        for root in (self.host, self.sandbox):
            root.mkdir(parents=True, exist_ok=True)
        self.replica = LocalSandboxReplica(str(self.sandbox))
        self.journal = SyncJournal(self.state / "sync.json", str(self.host))
        self.journal.load()
        rules = SyncRules(WorkspaceRules(str(self.sandbox), ()), WorkspaceRules(str(self.host), ()))
        self.merger = ThreeWayMerger(
            HostReplica(str(self.host)),
            self.replica,
            rules,
            self.journal,
            self.state,
            excluded_paths,
        )

    async def initialize(self, index_path=None, **options):
        report = SyncReport()
        await self.merger.initialize_copy(report, index_path, **options)
        self.replica.calls.clear()
        return report

    async def pull(self, changes=EVERYTHING, **options):
        report = SyncReport()
        await self.merger.pull(changes, report, **options)
        return report

    async def push(self, changes=EVERYTHING, **options):
        report = SyncReport()
        await self.merger.push(changes, report, **options)
        return report


def read_tree(root):
    """Return the mode of each directory, and the mode, content and mtime of each file."""
    tree = {}
    for directory, directory_names, file_names in os.walk(root):
        for name in directory_names + file_names:
            path = Path(directory, name)
            status = path.lstat()
            if stat.S_ISREG(status.st_mode):
                value = status.st_mode, path.read_bytes(), status.st_mtime_ns
            else:
                value = (os.readlink(path),) if path.is_symlink() else (status.st_mode,)
            tree[str(path.relative_to(root))] = value
    return tree
