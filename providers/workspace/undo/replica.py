"""The replica for the user's workspace, which other processes also write."""

from seamkit.providers.portable.archive.conditional_extractor import VersionChanges
from seamkit.providers.workspace.host_writer import HostWriter
from seamkit.providers.workspace.replica import HostReplica
from seamkit.providers.workspace.undo.log import UndoLog


class UndoableReplica(HostReplica):
    """The workspace of `undo_log`, in which it records every change."""

    def __init__(self, undo_log: UndoLog) -> None:
        super().__init__(undo_log.header.workspace)
        self._undo_log = undo_log

    def open_extractor(self, changes: VersionChanges) -> HostWriter:
        return HostWriter(changes, self._undo_log)
