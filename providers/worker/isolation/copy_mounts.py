"""The mounts that put the private copy at the workspace's own path, for a worker on the host.

They are made in the unmasked namespace, from which they propagate to all others. The copy covers
the host's directory there, so no compartment reaches that, even if it is granted a parent.
"""

from __future__ import annotations

import contextlib
import os
import sys

from seamkit.providers.portable.fs.nofollow import open_component
from seamkit.providers.portable.git.repository import GITDIR_PREFIX
from seamkit.providers.portable.paths import is_within
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError
from seamkit.providers.worker import syscalls
from seamkit.providers.worker.private_copy import PrivateCopy


class CopyMounts:
    def __init__(
        self, copy: PrivateCopy, host_directory: str, state_path: str, owner: tuple[int, int]
    ) -> None:
        self.copy = copy
        self.host_directory = host_directory
        self.objects_directory = state_path + "/git-objects"
        """Contains a read-only mount of each of the host's git object directories."""
        self.git_directories: list[str] = []
        """`copy.git_directory` as compartments see it, then the `.git` file that names it."""
        self._state_path = state_path
        self._owner = owner
        self._mount_points: list[str] = []
        self._covered_fds: dict[str, int] = {}
        """For each directory of the host that a mount covers, a descriptor of the original."""

    def mount_copy(self) -> None:
        """Mount the copy, and what an earlier worker had mounted in it."""
        os.makedirs(self.objects_directory, exist_ok=True)
        self._relocate_standard_library()
        self._cover_directory(self.copy.path, self.host_directory)
        if self.copy.git_directory:
            self._mount_git_directory(self.copy.git_directory)
        for path in self.copy.in_place_paths:
            with contextlib.suppress(FileNotFoundError):
                self._mount_in_place(path)
        for path in self.copy.object_directories:
            with contextlib.suppress(FileNotFoundError):
                self._mount_read_only(path, self._get_objects_mount_point(path))

    def add_in_place_path(self, relative_path: str) -> None:
        """Mount a directory of the host's workspace at the same path in the copy."""
        if relative_path not in self.copy.in_place_paths:
            self._mount_in_place(relative_path)
            self.copy.in_place_paths.append(relative_path)
            self.copy.save_record()

    def add_object_directory(self, host_path: str) -> str:
        """Mount a git object directory of the host read-only, and return the mount point."""
        mount_point = self._get_objects_mount_point(host_path)
        if mount_point not in self._mount_points:
            self._mount_read_only(host_path, mount_point)
        if host_path not in self.copy.object_directories:
            self.copy.object_directories.append(host_path)
            self.copy.save_record()
        return mount_point

    def require_mounted(self) -> None:
        """Raise if the host's directory was removed or renamed, which takes the mount with it."""
        with contextlib.suppress(OSError):
            if os.path.samefile(self.copy.path, self.host_directory):
                return
        message = f"the workspace {self.host_directory} was removed or replaced on the host"
        raise WorkerError(ErrorCode.SANDBOX_LOST, message)

    def unmount_all(self) -> None:
        while self._mount_points:
            with contextlib.suppress(OSError):  # The host may have removed the mount point.
                syscalls.unmount(self._mount_points.pop())

    def _relocate_standard_library(self) -> None:
        """Keep importing from the original if the worker's Python is installed in the workspace.

        The copy starts empty, and a command can write to it.
        """
        prefix, mount_point = os.path.realpath(sys.base_prefix), self._state_path + "/python"
        if not is_within(prefix, self.host_directory):
            return
        self._mount_read_only(prefix, mount_point)

        def relocate_path(path: str) -> str:
            real_path = os.path.realpath(path)
            return mount_point + real_path[len(prefix) :] if is_within(real_path, prefix) else path

        sys.path[:] = map(relocate_path, sys.path)
        for attributes in map(vars, list(sys.modules.values())):
            if attributes.get("__file__"):
                attributes["__file__"] = relocate_path(attributes["__file__"])
            if attributes.get("__path__"):
                attributes["__path__"] = list(map(relocate_path, attributes["__path__"]))

    def _cover_directory(self, source: str, host_path: str) -> None:
        self._covered_fds[host_path] = open_component(host_path, None, require_directory=True)
        self._bind_mount(source, host_path)

    def _mount_git_directory(self, git_directory: str) -> None:
        host_path = self.host_directory[: -len(self.copy.repository_prefix)] + ".git"
        if os.path.isdir(host_path) and not os.path.islink(host_path):
            self._cover_directory(git_directory, host_path)
            self.git_directories = [host_path]
            return
        self.git_directories = [git_directory]
        if os.path.isfile(host_path) and not os.path.islink(host_path):
            # A directory cannot be mounted on the `.git` file of a linked worktree or a submodule.
            with open(self._state_path + "/git-pointer", "w") as file:
                file.write(f"{GITDIR_PREFIX}{git_directory}\n")
            self._bind_mount(file.name, host_path)
            self.git_directories.append(host_path)

    def _mount_in_place(self, relative_path: str) -> None:
        source_fd = self._open_host_directory(f"{self.host_directory}/{relative_path}")
        try:
            self._create_mount_point(relative_path)
            target = f"{self.host_directory}/{relative_path}"
            self._bind_mount(f"/proc/self/fd/{source_fd}", target)
        finally:
            os.close(source_fd)

    def _create_mount_point(self, relative_path: str) -> None:
        """No process of the sandbox is running, but an earlier one may have left symlinks."""
        path = self.copy.path
        for name in relative_path.split("/"):
            path = f"{path}/{name}"
            if os.path.islink(path):
                os.unlink(path)
            if not os.path.isdir(path):
                os.mkdir(path)
                if not os.geteuid():
                    os.chown(path, *self._owner)

    def _mount_read_only(self, host_path: str, mount_point: str) -> None:
        staging_path = self._state_path + "/staging"
        source_fd = self._open_host_directory(host_path)
        try:
            for path in (staging_path, mount_point):
                os.makedirs(path, exist_ok=True)
            # A mount propagates as read-only only if its source already is.
            syscalls.bind_mount(f"/proc/self/fd/{source_fd}", staging_path, read_only=True)
            try:
                self._bind_mount(staging_path, mount_point)
            finally:
                syscalls.unmount(staging_path)
        finally:
            os.close(source_fd)

    def _get_objects_mount_point(self, host_path: str) -> str:
        paths = self.copy.object_directories
        index = paths.index(host_path) if host_path in paths else len(paths)
        return f"{self.objects_directory}/{index}"

    def _open_host_directory(self, path: str) -> int:
        """Return a descriptor of the host's directory at `path`, even if a mount covers it."""
        root = next((root for root in self._covered_fds if is_within(path, root)), "/")
        fd = open_component("." if root != "/" else "/", self._covered_fds.get(root))
        for name in filter(None, path[len(root) :].split("/")):
            parent_fd = fd
            try:
                fd = open_component(name, parent_fd, require_directory=True)
            finally:
                os.close(parent_fd)
        return fd

    def _bind_mount(self, source: str, target: str) -> None:
        syscalls.bind_mount(source, target)
        self._mount_points.append(target)
