"""Decides when to sync: before and after each call, and in the background between calls.

A transfer runs in a task of its own, so a cancelled call does not interrupt it for the others.
"""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

import anyio

from seamkit.capabilities.errors import ConnectionLost, ProviderError, SandboxLost, SeamkitError
from seamkit.providers.client.worker_client import WorkerClient
from seamkit.providers.workspace.sync.coherence.transfers import TransferRunner

logger = logging.getLogger("seamkit")

MIN_FLOW_DELAY = 0.2
MAX_FLOW_DELAY = 0.6
"""Between these, the background waits for as long as its last transfer took."""
FLOOD_PATH_COUNT = 200
"""While more paths than this change in each delay, a pull would only slow the command down."""
MAX_FLOOD_DURATION = 10.0

PUSH_ERROR = (
    "the call was not started, because the host's changes could not be copied to the sandbox: "
    "{error}. They stay pending. Remove the cause, and repeat the call."
)
PULL_ERROR = (
    "the sandbox's changes could not be copied to the host: {error}. They stay pending in the "
    "sandbox. Remove the cause, and call sync()."
)


class CoherenceScheduler:
    """Implements `CallBarrier`."""

    def __init__(self, worker_client: WorkerClient, transfers: TransferRunner) -> None:
        self._worker_client = worker_client
        self._transfers = transfers
        self._change_event = anyio.Event()
        self._flood_start_time: float | None = None
        transfers.sandbox_watcher.on_change = self.wake_background

    async def before_call(self) -> None:
        if self._transfers.is_push_required():
            # Reconnect before the transfer lock is taken, so that all callers share one attempt.
            await self._worker_client.get_multiplexer()
            await self._run_transfer(partial(self._transfers.push, is_call=True), PUSH_ERROR)

    async def after_call(self) -> None:
        if self._transfers.is_pull_required():
            await self._run_transfer(partial(self._transfers.pull, is_call=True), PULL_ERROR)

    async def pull_changes(self) -> None:
        # Without a link every process has ended. The next call reconnects, and then pulls.
        watcher = self._transfers.sandbox_watcher
        with contextlib.suppress(ConnectionLost):
            await watcher.request_changes()
        if watcher.is_watching:
            await self.after_call()

    def invalidate_sandbox(self) -> None:
        self._transfers.sandbox_watcher.pending_changes.add_whole_tree()

    def wake_background(self) -> None:
        self._change_event.set()

    async def run_background(self) -> None:
        """Transfer changes in both directions, until cancelled."""
        async with anyio.create_task_group() as task_group:
            task_group.start_soon(self._transfers.host_watcher.watch_events, self.wake_background)
            delay = MIN_FLOW_DELAY
            while True:
                await self._change_event.wait()
                is_flooded = await self._wait_and_detect_flood(delay)
                self._change_event = anyio.Event()
                start_time = time.monotonic()
                await self._run_background_transfer(is_flooded)
                delay = min(max(MIN_FLOW_DELAY, time.monotonic() - start_time), MAX_FLOW_DELAY)
                if is_flooded or self._is_polling():
                    self.wake_background()

    def _is_polling(self) -> bool:
        """Without events, only a rescan finds the changes, and only a running command needs it."""
        transfers = self._transfers
        return bool(self._worker_client.command_count) and (
            transfers.host_watcher.has_unwatched_subtrees
            or transfers.sandbox_watcher.has_unwatched_subtrees
        )

    async def _wait_and_detect_flood(self, delay: float) -> bool:
        watcher = self._transfers.sandbox_watcher
        initial_count = watcher.reported_path_count
        await anyio.sleep(delay)
        if watcher.reported_path_count - initial_count > FLOOD_PATH_COUNT:
            self._flood_start_time = self._flood_start_time or time.monotonic()
            if time.monotonic() - self._flood_start_time < MAX_FLOOD_DURATION:
                return True
        self._flood_start_time = None
        return False

    async def _run_background_transfer(self, is_flooded: bool) -> None:
        transfers, tasks = self._transfers, self._worker_client
        if not transfers.sandbox_watcher.is_watching:
            return
        try:
            if transfers.sandbox_watcher.has_unwatched_subtrees and self._is_polling():
                await transfers.sandbox_watcher.request_changes()
            if transfers.host_watcher.has_changes():
                push = partial(transfers.push, is_call=False, pulls_first=not is_flooded)
                await tasks.create_task(push).wait()
            if transfers.is_pull_required() and not is_flooded:
                await tasks.create_task(partial(transfers.pull, is_call=False)).wait()
            if transfers.has_deferred_files and not is_flooded:
                await tasks.create_task(partial(transfers.pull_deferred, MAX_FLOW_DELAY)).wait()
                self.wake_background()
        except ConnectionLost:
            pass  # The next call reconnects, and reports that.
        except SeamkitError as error:
            transfers.reporter.warn_once(
                f"changes could not be synchronized, and stay pending for the next call: {error}"
            )
        except Exception:
            logger.exception("a background sync failed")

    async def _run_transfer(self, function: Callable[[], Awaitable[None]], template: str) -> None:
        try:
            await self._worker_client.create_task(function).wait()
        except ConnectionLost, SandboxLost:
            raise
        except SeamkitError as error:
            raise ProviderError(template.format(error=str(error).rstrip("."))) from error
        if self._transfers.has_deferred_files:
            self.wake_background()
