"""Background tasks that belong to a sandbox rather than to the task that started them.

No task group could own them, because one task may open a sandbox and another may close it.
"""

import contextvars
import logging
from collections.abc import Awaitable, Callable
from functools import partial
lazy import asyncio

import anyio
import sniffio
lazy import trio

logger = logging.getLogger("seamkit")

type AsyncFunction = Callable[[], Awaitable[object]]

_running_tasks: set[BackgroundTask] = set()  # asyncio keeps only weak references to its tasks.


class BackgroundTask:
    """A task that keeps running when the tasks that wait for it are cancelled."""

    def __init__(
        self, function: AsyncFunction, on_done: Callable[[BackgroundTask], object] | None = None
    ) -> None:
        self.cancel_scope = anyio.CancelScope()
        self.done_event = anyio.Event()
        self._on_done = on_done
        self._error: Exception | None = None
        if sniffio.current_async_library() == "trio":
            trio.lowlevel.spawn_system_task(self._run, function, context=contextvars.copy_context())
        else:
            self._asyncio_task = asyncio.create_task(self._run(function))
            # The task can be cancelled before `_run` starts.
            self._asyncio_task.add_done_callback(lambda _: self._mark_done())
        _running_tasks.add(self)

    async def wait(self) -> None:
        """Wait for the task to finish, and raise its error if it failed."""
        await self.done_event.wait()
        self.raise_if_failed()

    def raise_if_failed(self) -> None:
        if self._error:
            raise self._error

    async def _run(self, function: AsyncFunction) -> None:
        try:
            with self.cancel_scope:
                await function()
        except Exception as error:
            self._error = error
        finally:
            self._mark_done()

    def _mark_done(self) -> None:
        if not self.done_event.is_set():
            _running_tasks.discard(self)
            self.done_event.set()
            if self._on_done:
                self._on_done(self)


class BackgroundTasks:
    """A task that starts after `aclose` is cancelled at its first wait, so its cleanup runs."""

    def __init__(self) -> None:
        self._tasks: set[BackgroundTask] = set()
        self._is_closed = False

    def create_task(self, function: AsyncFunction) -> BackgroundTask:
        """Start a task whose error the caller retrieves with `wait`."""
        task = BackgroundTask(function, self._tasks.discard)
        self._tasks.add(task)
        if self._is_closed:
            task.cancel_scope.cancel()
        return task

    def spawn(self, function: Callable[..., Awaitable[object]], *args: object) -> None:
        """Start a task whose error is logged."""
        self.create_task(partial(_run_and_log_error, function, args))

    async def aclose(self) -> None:
        self._is_closed = True
        for task in self._tasks:
            task.cancel_scope.cancel()
        while self._tasks:
            await next(iter(self._tasks)).done_event.wait()


async def run_shielded(function: AsyncFunction) -> None:
    """Run `function` to completion, and only then propagate a cancellation.

    A shielded cancel scope is not enough, because native asyncio cancellation ignores it.
    """
    task, cancellation = BackgroundTask(function), None
    task.cancel_scope.shield = True
    with anyio.CancelScope(shield=True):
        while not task.done_event.is_set():
            try:
                await task.done_event.wait()
            except anyio.get_cancelled_exc_class() as error:
                cancellation = error
    try:
        task.raise_if_failed()
    finally:
        if cancellation:
            raise cancellation


async def run_in_cancel_scope(function: AsyncFunction) -> None:
    """Deliver any cancellation through a cancel scope, since a thread cannot detect asyncio's."""
    task = BackgroundTask(function)
    try:
        await task.wait()
    except anyio.get_cancelled_exc_class():
        task.cancel_scope.cancel()
        await run_shielded(task.done_event.wait)
        raise


async def _run_and_log_error(
    function: Callable[..., Awaitable[object]], args: tuple[object, ...]
) -> None:
    try:
        await function(*args)
    except Exception:
        logger.exception("a background task failed")
