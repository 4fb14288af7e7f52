"""Background tasks that a plugin stops before its sandbox closes."""

from collections.abc import Awaitable, Callable

import anyio

from seamkit.providers.client.worker_client import WorkerClient


class PluginTask:
    """Runs `function` in the background. Call `stop` before `worker_client` is closed."""

    def __init__(
        self, worker_client: WorkerClient, function: Callable[[], Awaitable[object]]
    ) -> None:
        self._function = function
        self._cancel_scope, self._finished = anyio.CancelScope(), anyio.Event()
        worker_client.spawn(self._run)

    async def stop(self) -> None:
        """Cancel the task and wait until it has finished."""
        self._cancel_scope.cancel()
        await self._finished.wait()

    async def _run(self) -> None:
        try:
            with self._cancel_scope:
                await self._function()
        finally:
            self._finished.set()
