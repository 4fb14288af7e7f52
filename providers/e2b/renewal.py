"""Renews each sandbox's timeout until it is released, even while its link is down."""

import asyncio
import contextlib
from collections import Counter
from dataclasses import dataclass

import e2b

RENEWALS_PER_LIFETIME = 4


@dataclass(frozen=True, slots=True)
class _Renewal:
    stop_event: asyncio.Event
    task: asyncio.Task[None]


_renewals: dict[str, _Renewal] = {}
_client_counts: Counter[str] = Counter()
"""By sandbox id: the clients in this process that have opened it or are attaching to it."""


def start_renewal(sandbox: e2b.AsyncSandbox, lifetime: int, *, is_new_client: bool) -> None:
    sandbox_id = sandbox.sandbox_id
    _client_counts[sandbox_id] += is_new_client or not _client_counts[sandbox_id]
    if sandbox_id not in _renewals:
        stop_event = asyncio.Event()
        task = asyncio.create_task(_renew_periodically(sandbox, lifetime, stop_event))
        task.add_done_callback(lambda _: _renewals.pop(sandbox_id))
        _renewals[sandbox_id] = _Renewal(stop_event, task)


async def remove_client(sandbox_id: str) -> None:
    """Remove a client that failed to attach. Stop the renewal if it was the last client."""
    _client_counts[sandbox_id] -= 1
    if _client_counts[sandbox_id] <= 0:
        await stop_renewal(sandbox_id)


async def stop_renewal(sandbox_id: str) -> None:
    """Wait for a renewal request in progress, because it would resume a paused sandbox."""
    del _client_counts[sandbox_id]
    if renewal := _renewals.get(sandbox_id):
        renewal.stop_event.set()
        await asyncio.wait([renewal.task])


async def _renew_periodically(
    sandbox: e2b.AsyncSandbox, lifetime: int, stop_event: asyncio.Event
) -> None:
    interval = lifetime / RENEWALS_PER_LIFETIME
    while True:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(stop_event.wait(), interval)
            return
        try:
            # Unlike `set_timeout`, this never shortens a lifetime that another client has set.
            await sandbox.connect(timeout=lifetime, request_timeout=min(max(interval, 2), 20))
        except e2b.SandboxNotFoundException:
            return
        except Exception:  # The next attempt is still within `lifetime`.
            continue
