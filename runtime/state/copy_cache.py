"""The host's record of each cached copy: which workspace it is of, and the index of its files.

The record of the key KEY is the directory `copies/KEY`. A key starts with its target's digest.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from seamkit.capabilities.grant import PathRule
from seamkit.capabilities.provider import Provider
from seamkit.providers.portable.fs.removal import remove_tree
from seamkit.providers.portable.protocol.messages.supervisor import MAX_CACHE_AGE
from seamkit.state.paths import get_state_directory

WORKSPACE_LINK_NAME = "workspace"
"""A symlink to the workspace, which dangles once that is removed."""


def compute_cache_key(
    provider: Provider, workspace: Path, repository_prefix: str, denies: Iterable[PathRule]
) -> str:
    """Return a key that is equal only for sandboxes that may have the same files in their copy."""
    rules = sorted({(rule.regex, rule.hides, rule.asks) for rule in denies})
    host = (os.uname().nodename, os.geteuid(), str(get_state_directory()))
    return _compute_digest(provider) + _compute_digest((host, workspace, repository_prefix, rules))


def generate_cache_id() -> str:
    return os.urandom(16).hex()


def find_index_path(key: str, cache_id: str | None) -> Path | None:
    """Return where the index of a cached copy is stored. The target chose `cache_id`."""
    if cache_id and re.fullmatch("[0-9a-f]{32}", cache_id):
        return _get_record_directory(key) / f"{cache_id}.json"
    return None


def create_record(key: str, cache_id: str, workspace: Path) -> Path:
    """Replace the record of `key`, and return the path at which to save its index."""
    directory = _get_record_directory(key)
    remove_records([key])
    directory.parent.mkdir(mode=0o700, exist_ok=True)
    directory.mkdir(mode=0o700)
    (directory / WORKSPACE_LINK_NAME).symlink_to(workspace)
    return directory / f"{cache_id}.json"


def list_cache_keys(provider: Provider) -> list[str]:
    """Return the keys of the copies that this host has left in the provider's target."""
    return [path.name for path in _get_record_directory("").glob(_compute_digest(provider) + "*")]


def find_stale_keys(provider: Provider) -> list[str]:
    """Return those of `list_cache_keys` whose workspace is gone, or that have expired."""
    return [key for key in list_cache_keys(provider) if _is_stale(_get_record_directory(key))]


def remove_records(keys: Iterable[str]) -> None:
    for key in keys:
        remove_tree(str(_get_record_directory(key)), force=True)


def remove_expired_records() -> None:
    """Remove the records, for any target, of the copies that have expired there."""
    directories = _get_record_directory("").glob("*")
    remove_records([directory.name for directory in directories if _is_expired(directory)])


def _get_record_directory(key: str) -> Path:
    return get_state_directory() / "copies" / key


def _is_stale(directory: Path) -> bool:
    return _is_expired(directory) or not (directory / WORKSPACE_LINK_NAME).is_dir()


def _is_expired(directory: Path) -> bool:
    with suppress(OSError):
        return directory.stat().st_mtime + MAX_CACHE_AGE < time.time()
    return False


def _compute_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]
