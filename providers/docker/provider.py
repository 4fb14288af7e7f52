"""The provider's async interface. The Docker SDK blocks, so every operation runs in a thread."""

import importlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import anyio

from seamkit.capabilities.errors import require_extra
from seamkit.capabilities.provider import Launch, Link, Remains
from seamkit.providers.client.tasks import run_in_cancel_scope
from seamkit.providers.docker.settings import DockerSettings

# These modules import the SDK, which is optional and slow to load.
lazy from seamkit.providers.docker.copy_volumes import remove_surplus_volumes
lazy from seamkit.providers.docker.daemon import Daemon, connect_daemon
lazy from seamkit.providers.docker.inventory import list_sandboxes
lazy from seamkit.providers.docker.persistence import collect_garbage, keep_sandbox, remove_sandbox
lazy from seamkit.providers.docker.startup import discard_link, start_sandbox


@dataclass(frozen=True)
class Docker(DockerSettings):
    async def connect(self, launch: Launch) -> Link:
        abandoned: Future[None] = Future()

        def open_link(daemon: Daemon) -> Link:
            link = start_sandbox(daemon, self, launch)
            abandoned.add_done_callback(lambda _: discard_link(link, self, launch))
            return link

        try:
            return await self._run_with_daemon(open_link)
        except BaseException:  # The thread may have finished despite a cancellation.
            abandoned.set_result(None)
            raise

    async def release(self, launch: Launch) -> None:
        if launch.attaching:
            self._leave_files_unchanged()
        elif launch.ttl is not None:
            await self._keep_files(launch)
        else:
            await self._remove_files(launch)

    async def sandboxes(self) -> list[Remains]:
        def list_all(daemon: Daemon) -> list[Remains]:  # Defers the lazy import to the thread.
            remove_surplus_volumes(daemon)
            return list_sandboxes(daemon)

        return await self._run_with_daemon(list_all)

    def _leave_files_unchanged(self) -> None:
        """Do nothing: the container is another client's, or has a ttl and stops with its link."""

    async def _keep_files(self, launch: Launch) -> None:
        """Keep the files for `launch.ttl` seconds.

        The link must still be open if the container has no ttl, since Docker then removes it.
        """

        def keep_and_collect(daemon: Daemon) -> None:
            keep_sandbox(daemon, launch)
            collect_garbage(daemon, launch)

        await self._run_with_daemon(keep_and_collect)

    async def _remove_files(self, launch: Launch) -> None:
        """Remove the sandbox's containers, images and volumes."""

        def remove_and_collect(daemon: Daemon) -> None:
            remove_sandbox(daemon, launch)
            collect_garbage(daemon, launch)

        await self._run_with_daemon(remove_and_collect)

    async def _run_with_daemon[T](self, operation: Callable[[Daemon], T]) -> T:
        """Import the SDK, connect to the daemon and call `operation`, all in a thread."""
        results: list[T] = []

        def run_operation() -> None:
            with require_extra("docker"):
                importlib.import_module("docker")
            with connect_daemon(self) as daemon:
                results.append(operation(daemon))

        # A separate limiter, so that many slow pulls cannot exhaust the default thread pool.
        await run_in_cancel_scope(
            lambda: anyio.to_thread.run_sync(run_operation, limiter=anyio.CapacityLimiter(1))
        )
        return results[0]
