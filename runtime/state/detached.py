"""Detached sandboxes, whose files outlive their connection: refs, listing and removal."""

import json
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypedDict

from seamkit.capabilities.errors import InvalidArgument, SandboxInUse
from seamkit.capabilities.provider import Keeper, Launch, Provider, Remains
from seamkit.config import ConfigSource, load_config
from seamkit.providers.client.bootstrap import get_python_arguments
from seamkit.providers.client.sandbox_listing import list_sandboxes
from seamkit.providers.registry import get_provider_name
from seamkit.state import copy_cache
from seamkit.state.paths import get_state_directory
from seamkit.state.sandboxes import remove_state

REF_VERSION = 1
DEFAULT_TTL = 24 * 3600.0


class Ref(TypedDict):
    """Identifies a detached sandbox. It can be serialized as JSON."""

    version: int
    id: str
    provider: str
    workspace: str | None
    state: dict[str, str]


def make_ref(provider: Provider, launch: Launch) -> Ref:
    workspace = str(launch.workspace) if launch.workspace else None
    state = dict(launch.state or {})
    name = get_provider_name(provider)
    return Ref(version=REF_VERSION, id=launch.id, provider=name, workspace=workspace, state=state)


def parse_ref(value: Ref | str, provider: Provider, workspace: Path | None) -> Ref:
    """Return `value` as a ref, if it is for `provider` and `workspace`.

    With another workspace, sync would merge unrelated trees.
    """
    ref = _decode_ref(value, provider)
    if ref["workspace"] != (str(workspace) if workspace else None):
        raise InvalidArgument(
            f"the ref is for the workspace {ref['workspace']}, and the config names {workspace}. "
            "Attach with the workspace that it was detached from."
        )
    return ref


def _decode_ref(value: Ref | str, provider: Provider) -> Ref:
    try:
        ref: Any = json.loads(value) if isinstance(value, str) else value
        if ref["version"] > REF_VERSION:
            raise InvalidArgument(
                f"the ref has format {ref['version']}: it requires a newer seamkit"
            )
        state = {str(key): str(value) for key, value in ref["state"].items()}
        if not re.fullmatch("[0-9a-f]{16,64}", ref["id"]):
            raise KeyError("id")
        name, workspace = ref["provider"], ref["workspace"]
    except InvalidArgument:
        raise
    except ValueError, TypeError, KeyError, AttributeError:
        raise InvalidArgument("this is not a ref. Pass what detach() returned.") from None
    if name != get_provider_name(provider):
        raise InvalidArgument(
            f"the ref is for the provider {name}, "
            f"and the config names {get_provider_name(provider)}"
        )
    return Ref(version=REF_VERSION, id=ref["id"], provider=name, workspace=workspace, state=state)


async def destroy(config: ConfigSource, ref: Ref | str) -> None:
    """Remove a detached sandbox's files without attaching. It is not an error if none exist."""
    provider = load_config(config).provider
    sandbox_id = _decode_ref(ref, provider)["id"]
    matching_sandboxes = [
        sandbox for sandbox in await list_provider_sandboxes(provider) if sandbox.id == sandbox_id
    ]
    if any(sandbox.attached for sandbox in matching_sandboxes):
        raise SandboxInUse(f"the sandbox {sandbox_id} is in use. Close it first.")
    await remove_sandboxes(provider, matching_sandboxes)
    await remove_state(sandbox_id)


async def list_provider_sandboxes(provider: Provider) -> list[Remains]:
    """Return the sandboxes that exist in the provider's target."""
    if isinstance(provider, Keeper):
        return await provider.sandboxes()
    return await list_sandboxes(provider, _make_launch(os.urandom(8).hex()))


async def remove_sandboxes(provider: Provider, removed_sandboxes: Collection[Remains]) -> None:
    """Remove the sandboxes from the target, and their state from the host."""
    if isinstance(provider, Keeper):
        for sandbox in removed_sandboxes:
            await provider.release(_make_launch(sandbox.id, sandbox.state))
    elif removed_sandboxes:
        await list_sandboxes(
            provider,
            _make_launch(os.urandom(8).hex()),
            [sandbox.id for sandbox in removed_sandboxes],
        )
    for sandbox in removed_sandboxes:
        await remove_state(sandbox.id)


async def collect_cached_copies(provider: Provider, *, remove_all: bool) -> None:
    """Remove the stale cached copies from the provider's target, or all of this host's."""
    keys = (copy_cache.list_cache_keys if remove_all else copy_cache.find_stale_keys)(provider)
    if not isinstance(provider, Keeper):
        await list_sandboxes(provider, _make_launch(os.urandom(8).hex()), cache_keys_to_remove=keys)
    copy_cache.remove_records(keys)
    copy_cache.remove_expired_records()


def _make_launch(sandbox_id: str, state: Mapping[str, str] | None = None) -> Launch:
    return Launch(sandbox_id, get_python_arguments(), get_state_directory(), state=state)
