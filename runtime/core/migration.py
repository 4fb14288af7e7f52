"""Migrates a running sandbox from one deployment to another, for `Sandbox.swap`."""

import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from seamkit.capabilities.errors import ConfigError, InvalidArgument, SeamkitError
from seamkit.capabilities.guards import Request
from seamkit.capabilities.provider import Provider
from seamkit.config import Config, parse_config
from seamkit.core.barrier import SwapBarrier
from seamkit.core.deployment import Deployment
from seamkit.plugins.discovery import Plugin
from seamkit.plugins.manager import PluginManager
from seamkit.policies.enforcer import SandboxEnforcement
from seamkit.providers.client.compartment import get_workspace_compartment
from seamkit.providers.client.tasks import run_shielded
from seamkit.providers.client.worker_client import WorkerClient
from seamkit.providers.local import Local
from seamkit.providers.portable.archive.records import RecordDecoder
from seamkit.providers.portable.protocol.messages.paths import trust_path
from seamkit.providers.portable.protocol.messages.transfer import (
    DOWNLOAD_ARCHIVE,
    UPLOAD_ARCHIVE,
    DownloadArchiveRequest,
    UploadArchiveRequest,
)
from seamkit.providers.registry import get_provider_name
from seamkit.state.sandboxes import get_sandbox_state_directory

logger = logging.getLogger("seamkit")

PROVIDER_SERVICE_PREFIX = "provider."
"""`swap("NAME")` uses the service provider.NAME, if a plugin provides it."""


@dataclass(frozen=True, slots=True)
class Migration:
    source: Deployment
    destination: Deployment
    plugin_manager: PluginManager
    enforcement: SandboxEnforcement
    barrier: SwapBarrier
    activate_deployment: Callable[[Deployment, Sequence[Plugin]], Awaitable[None]]
    """Makes a deployment the sandbox's current one, and starts the given plugins on it."""

    async def run(self) -> None:
        """Activate `destination`, or on failure `source`. The caller discards the other one."""
        await self.destination.open()
        await _require_empty_directory(self.destination)
        async with self.barrier.block_calls(self.destination.config.policy.limits.timeout):
            with (
                self.plugin_manager.freeze_listings(),
                self.plugin_manager.deny_unguarded_calls(self.barrier.is_in_call),
            ):
                await self._switch_deployment()
                self._report_success()

    async def _switch_deployment(self) -> None:
        plugins = self.plugin_manager.get_start_order()
        try:
            await self.plugin_manager.stop_plugins()
            await self.source.worker_client.kill_all_processes()
            await _transfer_workspace(self.source, self.destination)
            await self.activate_deployment(self.destination, plugins)
            _move_checkpoints(self.source, self.destination)
        except BaseException:
            await run_shielded(partial(self._roll_back, plugins))
            raise

    async def _roll_back(self, plugins: Sequence[Plugin]) -> None:
        await self.plugin_manager.stop_plugins()
        try:
            await self.activate_deployment(self.source, plugins)
        except BaseException:
            self.enforcement.guards.append(failed_swap)  # A plugin's guard may be missing.
            raise
        self.source.worker_client.notify(
            "a swap failed, so the sandbox has not moved; its jobs were terminated"
        )

    def _report_success(self) -> None:
        worker_client = self.destination.worker_client
        for notice in self.source.worker_client.drain_notices():
            worker_client.notify(notice)
        worker_client.notify(
            f"the sandbox moved to {get_provider_name(self.destination.config.provider)}, "
            "where the "
            f"workspace is {worker_client.layout.workspace}. Jobs, the shell's state, /tmp and "
            "HOME did not move."
        )


def failed_swap(request: Request) -> str:
    """A guard that denies every request. Its name appears as the rule in the audit log."""
    return "The plugins did not start again. Close or detach the sandbox: its files are intact."


def create_destination(
    source: Deployment, provider: Provider | Mapping[str, Any] | str, services: Mapping[str, Any]
) -> Deployment:
    """Return an unopened deployment that differs from `source` in its provider."""
    if isinstance(provider, str):
        provider = services.get(PROVIDER_SERVICE_PREFIX + provider, provider)
    config = _replace_provider(source, provider)
    # Use a new id: with the source's sync journal, the empty copy would look like deletions.
    destination = Deployment(config, source.policy, os.urandom(8).hex(), source.host_workspace)
    destination.sandbox_id = source.sandbox_id
    return destination


async def discard_deployment(deployment: Deployment) -> None:
    """Close `deployment` without copying changes back: they were migrated, or are not needed."""
    deployment.workspace_sync = None
    try:
        await run_shielded(deployment.aclose)
    except SeamkitError as error:
        logger.warning("the unused target could not be cleaned up after a swap: %s", error)


def _replace_provider(source: Deployment, provider_setting: object) -> Config:
    config = source.config
    if isinstance(provider_setting, str):
        provider_setting = {"type": provider_setting}
    layer = {"provider": provider_setting, "policy": {"disposable": config.policy.disposable}}
    provider = parse_config(layer).provider
    if source.host_workspace and not config.workspace and not isinstance(provider, Local):
        raise ConfigError(
            "workspace is unset and defaults to the current directory, and nothing leaves the "
            "machine unless workspace is set. Open the sandbox with workspace: .",
            key="workspace",
        )
    origins = {
        key: origin for key, origin in config.origins.items() if key.partition(".")[0] != "provider"
    }
    return replace(config, provider=provider, origins=origins)


async def _require_empty_directory(destination: Deployment) -> None:
    """Without a host workspace there is no sync journal, so existing files cannot be merged."""
    worker_client = destination.worker_client
    if destination.host_workspace or not worker_client.place.directory:
        return
    path = worker_client.layout.workspace
    request = DownloadArchiveRequest(path=trust_path(path))
    decoder = RecordDecoder()
    async with get_workspace_compartment(worker_client).stream(DOWNLOAD_ARCHIVE, request) as stream:
        async for _, chunk in stream:
            if any(record.path for record in decoder.feed(chunk)):
                raise InvalidArgument(
                    f"{path} is not empty in the new target, and moving the workspace there would "
                    "overwrite its files. Unset provider.directory, or select an empty directory."
                )


async def _transfer_workspace(source: Deployment, destination: Deployment) -> None:
    if not source.host_workspace:
        await _stream_workspace(source.worker_client, destination.worker_client)
    if source.workspace_sync:
        await source.workspace_sync.pull()
    if destination.workspace_sync:
        await destination.workspace_sync.sync()


async def _stream_workspace(source: WorkerClient, destination: WorkerClient) -> None:
    """Copy between workers, bypassing the host's disk. The receiver validates each entry."""
    reader, writer = get_workspace_compartment(source), get_workspace_compartment(destination)
    download_request = DownloadArchiveRequest(path=trust_path(source.layout.workspace))
    upload_request = UploadArchiveRequest(path=trust_path(destination.layout.workspace))
    async with (
        reader.stream(DOWNLOAD_ARCHIVE, download_request) as download,
        writer.stream(UPLOAD_ARCHIVE, upload_request) as upload,
    ):
        async for _, chunk in download:
            await upload.send(chunk)
        upload.end_input()
        await upload.wait_for_result()


def _move_checkpoints(source: Deployment, destination: Deployment) -> None:
    source_path = get_sandbox_state_directory(source.worker_client.launch.id) / "checkpoints"
    destination_path = (
        get_sandbox_state_directory(destination.worker_client.launch.id) / "checkpoints"
    )
    if source_path.exists():
        destination_path.parent.mkdir(mode=0o700, exist_ok=True)
        source_path.rename(destination_path)
