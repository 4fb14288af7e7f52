"""Gives the sandbox a repository's objects: by read-only mounts, or by copying missing files."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress

from seamkit.providers.portable.archive.packer import pack_members
from seamkit.providers.portable.archive.records import SYMLINK, encode_record
from seamkit.providers.portable.fs.nofollow import read_file
from seamkit.providers.portable.fs.regular_files import open_regular
from seamkit.providers.portable.git.object_files import (
    GIT_OBJECT_REGEX,
    LFS_DIRECTORY,
    LFS_OBJECT_REGEX,
    OBJECTS_DIRECTORY,
    list_object_files,
)
from seamkit.providers.workspace.git.discovery import HostRepository

MAX_ALTERNATES_DEPTH = 5
MAX_LFS_SIZE = 1 << 30
"""In bytes. The newest Git LFS objects are copied up to this total."""
SHARED_DIRECTORY = "host"
"""In the git directory. It has symlinks to the mounts, in the layout that Git LFS expects."""


def list_shareable_directories(repository: HostRepository) -> dict[str, str]:
    """Return the real path of each object store, by its path in the git directory."""
    # The paths in an alternates file are not valid in the sandbox.
    if os.path.exists(f"{repository.common_directory}/objects/info/alternates"):
        return {}
    names = (OBJECTS_DIRECTORY, LFS_DIRECTORY)
    paths = {name: f"{repository.common_directory}/{name}" for name in names}
    return {
        name: path
        for name, path in paths.items()
        if os.path.isdir(path) and os.path.realpath(path) == path
    }


class ObjectExporter:
    """Its methods block. Paths are relative to the git directory.

    Args:
        mount_points: The sandbox's path of each store that is shared.
        cached_digests: The SHA-1 of each object file that the sandbox already has.
    """

    def __init__(
        self,
        repository: HostRepository,
        mount_points: Mapping[str, str],
        cached_digests: Mapping[str, str],
        is_hidden: Callable[[str], bool],
    ) -> None:
        self.omitted_lfs_count = 0
        self._common_directory = repository.common_directory
        self._mount_points = mount_points
        self._cached_digests = cached_digests
        self._is_hidden = is_hidden
        self._exported_paths: set[str] = set()

    def list_stale_paths(self) -> list[str]:
        """Return the cached files that the host does not have. Call after `encode_records`."""
        return sorted(self._cached_digests.keys() - self._exported_paths)

    def encode_records(self, *, includes_lfs: bool) -> Iterator[bytes]:
        for name, mount_point in self._mount_points.items():
            yield encode_record(
                SYMLINK, f"{SHARED_DIRECTORY}/{name}", body=os.fsencode(mount_point)
            )
        if OBJECTS_DIRECTORY not in self._mount_points:
            objects_directory = os.path.realpath(f"{self._common_directory}/{OBJECTS_DIRECTORY}")
            for directory in (objects_directory, *_find_alternates(objects_directory)):
                yield from self._encode_git_objects(directory)
        if includes_lfs and LFS_DIRECTORY not in self._mount_points:
            directory = os.path.realpath(f"{self._common_directory}/{LFS_DIRECTORY}")
            yield from self._encode_files(
                directory, LFS_DIRECTORY, self._select_lfs_files(directory)
            )

    def _encode_git_objects(self, directory: str) -> Iterator[bytes]:
        """Repeat until no file is new, since a concurrent `git gc` moves objects to a new pack."""
        listed_names: set[str] = set()
        while names := set(list_object_files(directory, GIT_OBJECT_REGEX)) - listed_names:
            listed_names |= names
            yield from self._encode_files(directory, OBJECTS_DIRECTORY, sorted(names))

    def _select_lfs_files(self, directory: str) -> list[str]:
        statuses = {}
        for name in list_object_files(directory, LFS_OBJECT_REGEX):
            with suppress(FileNotFoundError):
                statuses[name] = os.lstat(f"{directory}/{name}")
        names, total_size = [], 0
        for name in sorted(statuses, key=lambda name: -statuses[name].st_mtime_ns):
            if total_size + statuses[name].st_size <= MAX_LFS_SIZE:
                total_size += statuses[name].st_size
                names.append(name)
        self.omitted_lfs_count = len(statuses) - len(names)
        return names

    def _encode_files(self, directory: str, store: str, names: list[str]) -> Iterator[bytes]:
        members = []
        for name in names:
            path = f"{store}/{name}"
            if path not in self._exported_paths and not self._is_hidden(path):
                with suppress(FileNotFoundError):
                    digest = self._cached_digests.get(path)
                    if not digest or digest != _compute_file_digest(f"{directory}/{name}"):
                        members.append((name, path))
                    self._exported_paths.add(path)
        if members:
            yield from pack_members(directory, members)


def _compute_file_digest(path: str) -> str:
    fd, _ = open_regular(path)
    with open(fd, "rb") as file:
        return hashlib.file_digest(file, "sha1").hexdigest()


def _find_alternates(objects_directory: str, depth: int = MAX_ALTERNATES_DEPTH) -> Iterator[str]:
    """Yield the alternate object directories of `objects_directory`, recursively."""
    content = read_file(f"{objects_directory}/info/alternates") if depth else None
    for line in os.fsdecode(content or b"").splitlines():
        path = os.path.realpath(os.path.join(objects_directory, line.strip()))
        if path != objects_directory and os.path.isdir(path):
            yield path
            yield from _find_alternates(path, depth - 1)
