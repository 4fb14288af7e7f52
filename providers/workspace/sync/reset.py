"""Planning how to make an empty or a cached copy equal to the host's workspace."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from seamkit.capabilities.errors import ProviderError
from seamkit.providers.portable.archive.content_versions import DIRECTORY_VERSION
from seamkit.providers.portable.archive.root_directory import list_path_prefixes
from seamkit.providers.portable.archive.stat_signatures import (
    get_attribute,
    get_size,
    is_directory_signature,
)
from seamkit.providers.workspace.sync.cache_index import make_index_key

MAX_WORKSPACE_SIZE = 4 << 30


@dataclass(slots=True)
class ResetPlan:
    reused_versions: dict[str, str] = field(default_factory=dict)
    """The paths that the copy already has."""
    removed_paths: list[str] = field(default_factory=list)
    """The topmost of all other paths in the copy."""
    freed_size: int = 0
    missing_signatures: dict[str, str] = field(default_factory=dict)
    """The host's stat signature of each path to send, parents first."""


def plan_reset(
    host_signatures: Mapping[str, str],
    sandbox_signatures: Mapping[str, str],
    index: Mapping[str, str],
    mount_points: Collection[str],
) -> ResetPlan:
    """Both mappings list parents first. No mount point, or parent of one, is removed."""
    plan = ResetPlan()
    reused_versions = plan.reused_versions
    mount_parents = {parent for path in mount_points for parent in list_path_prefixes(path)[:-1]}
    for path, signature in sandbox_signatures.items():
        parent = path.rpartition("/")[0]
        is_parent_kept = not parent or parent in reused_versions or parent in mount_parents
        host_signature = host_signatures.get(path) if is_parent_kept else None
        version = host_signature and _find_common_version(path, host_signature, signature, index)
        if version:
            reused_versions[path] = version
        elif path in mount_parents:
            _require_listed_directory(path, signature)
        elif path not in mount_points:
            plan.freed_size += get_size(signature)
            if is_parent_kept:
                plan.removed_paths.append(path)
    plan.missing_signatures = {
        path: signature
        for path, signature in host_signatures.items()
        if path not in reused_versions
    }
    return plan


def check_workspace_size(host_signatures: Mapping[str, str], can_mount: bool) -> None:
    """Raise `ProviderError` if the files exceed `MAX_WORKSPACE_SIZE`."""
    size = sum(map(get_size, host_signatures.values()))
    if size > MAX_WORKSPACE_SIZE:
        raise ProviderError(
            f"the workspace has {_format_size(size)}, and the limit for a copy is "
            f"{_format_size(MAX_WORKSPACE_SIZE)}. {_describe_remedy(host_signatures, can_mount)}"
        )


def check_free_space(plan: ResetPlan, free_size: int | None, can_mount: bool) -> None:
    """Raise `ProviderError` if the files to send exceed `free_size` and what the plan frees."""
    size = sum(map(get_size, plan.missing_signatures.values())) - plan.freed_size
    if free_size is not None and size > free_size:
        remedy = _describe_remedy(plan.missing_signatures, can_mount)
        raise ProviderError(
            f"copying the workspace needs {_format_size(size)}, and the target has "
            f"{_format_size(free_size)} free. {remedy}"
        )


def _find_common_version(
    path: str, host_signature: str, sandbox_signature: str, index: Mapping[str, str]
) -> str | None:
    if not is_directory_signature(host_signature):
        return index.get(make_index_key(path, host_signature, sandbox_signature))
    is_equal = sandbox_signature == host_signature or (
        sandbox_signature == f"directory {get_attribute(host_signature)}"
    )
    return DIRECTORY_VERSION if is_equal else None


def _require_listed_directory(path: str, signature: str) -> None:
    if not is_directory_signature(signature):
        raise ProviderError(
            f"the cached copy cannot be reset: {path!r} must contain a mounted directory, but is "
            "not a readable directory. Delete the cached copy."
        )


def _describe_remedy(signatures: Mapping[str, str], can_mount: bool) -> str:
    sizes: Counter[str] = Counter()
    for path, signature in signatures.items():
        sizes[path.partition("/")[0]] += get_size(signature)
    [(name, size)] = sizes.most_common(1)
    remedy = "Set provider.mount to true to work in place, select" if can_mount else "Select"
    return (
        f"Its largest entry is {name!r} ({_format_size(size)}). {remedy} a smaller workspace, or "
        "omit large paths with policy.deny.read."
    )


def _format_size(size: int) -> str:
    return f"{size / (1 << 30):,.1f} GiB" if size >= 1 << 30 else f"{size / (1 << 20):,.1f} MiB"
