"""Reports what sync could not transfer: to the model, to the user and to the audit log."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Literal, NamedTuple

from seamkit.providers.client.worker_client import LoggedNotice
from seamkit.providers.portable.protocol.notices import escape_unprintable
from seamkit.providers.workspace.report import SyncReport

logger = logging.getLogger("seamkit")

MAX_MESSAGE_COUNT = 10
"""For each kind of event in one report. The audit log has every event."""


class SyncEvent(NamedTuple):
    kind: Literal["conflict", "held", "skipped"]
    path: str
    """Relative to the workspace."""
    detail: str


class SyncReporter:
    def __init__(self, notify: Callable[[str], None]) -> None:
        self._notify = notify
        self._sent_messages: set[str] = set()
        self._skipped_events: set[SyncEvent] = set()
        self._unrecorded_events: list[SyncEvent] = []
        self._record_event: Callable[[SyncEvent], None] = self._unrecorded_events.append

    def set_recorder(self, record_event: Callable[[SyncEvent], None]) -> None:
        """Pass every event to `record_event`, including those since the sandbox was opened."""
        self._record_event = record_event
        for event in self._unrecorded_events:
            record_event(event)
        self._unrecorded_events.clear()

    def publish_report(self, report: SyncReport) -> None:
        for path, bundle_path in report.bundles.items():
            self.warn_once(
                f"the commits in {path or '.'!r} are on the host, in the bundle {bundle_path}"
            )
        if report.conflicts:
            self._publish_events(list(_iterate_conflicts(report)), "changed on both sides:")
        if report.held:
            self._publish_events(list(_iterate_held_paths(report)), "was not copied:")
        if report.skipped:
            events = [SyncEvent("skipped", *item) for item in report.skipped.items()]
            events = [event for event in events if event not in self._skipped_events]
            self._skipped_events.update(events)
            self._publish_events(events, "was not copied:")

    def notify_withheld_paths(self, paths: Collection[str]) -> None:
        for path in sorted(paths)[:MAX_MESSAGE_COUNT]:
            self._notify(
                f"{path!r} is open for writing on the host, so its latest content was not copied. "
                "The next call has it."
            )

    def warn_once(self, message: str) -> None:
        if message not in self._sent_messages:
            self._sent_messages.add(message)
            self._warn(message)

    def _publish_events(self, events: Sequence[SyncEvent], predicate: str) -> None:
        for event in events:
            self._record_event(event)
        for event in events[:MAX_MESSAGE_COUNT]:
            self._warn(f"{event.path!r} {predicate} {event.detail}")
        if (omitted_count := len(events) - MAX_MESSAGE_COUNT) > 0:
            self._warn(
                f"{omitted_count} more paths have the status {events[0].kind!r}. "
                "`seamkit log --kind sync` lists them."
            )

    def _warn(self, message: str) -> None:
        message = LoggedNotice(escape_unprintable(message))
        self._notify(message)
        logger.warning("%s", message)


def _iterate_conflicts(report: SyncReport) -> Iterator[SyncEvent]:
    for conflict in report.conflicts:
        detail = "the host's version is kept"
        if conflict.saved:
            detail += f", and the sandbox's is saved at {str(conflict.saved)!r}"
        yield SyncEvent("conflict", conflict.path, detail)


def _iterate_held_paths(report: SyncReport) -> Iterator[SyncEvent]:
    for path, saved_path in report.held.items():
        detail = "a rule holds the change for review"
        if saved_path:
            detail += f", and the sandbox's version is saved at {str(saved_path)!r}"
        yield SyncEvent("held", path, detail)
