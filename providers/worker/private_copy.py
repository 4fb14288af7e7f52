"""The workspace that a worker keeps in its state directory."""

from __future__ import annotations

import json
import os

from seamkit.providers.portable.fs.atomic import write_file
from seamkit.providers.portable.protocol.errors import ErrorCode, WorkerError

RECORD_VERSION = 1


class PrivateCopy:
    """Its layout is recorded in `copy.json`, so that a later worker resumes with the same one."""

    def __init__(
        self, state_path: str, repository_prefix: str = "", root: str | None = None
    ) -> None:
        self._record_path = state_path + "/copy.json"
        self._root = root or state_path + "/workspace"
        self.repository_prefix = repository_prefix
        """The workspace's path in a repository that contains it, or "" if there is none."""
        self.in_place_paths: list[str] = []
        """The host's directories that are mounted in the copy, relative to the workspace."""
        self.object_directories: list[str] = []
        """The host's git object directories that are mounted read-only."""

    @property
    def path(self) -> str:
        return f"{self._root}/{self.repository_prefix}".rstrip("/")

    @property
    def git_directory(self) -> str | None:
        """The git directory of the repository that contains the workspace."""
        return self._root + "/.git" if self.repository_prefix else None

    def create_directories(self, owner: tuple[int, int], mode: int) -> None:
        paths = [self._root]
        for name in filter(None, self.repository_prefix.split("/")):
            paths.append(f"{paths[-1]}/{name}")
        if self.git_directory:
            paths.append(self.git_directory)
            self.save_record()
        for path in paths:
            os.makedirs(path, 0o700, exist_ok=True)
            os.chmod(path, mode)
            if not os.geteuid():
                os.chown(path, *owner)

    def load_record(self) -> None:
        """Without a record, the copy has no prefix and no mounts."""
        record = {"repository_prefix": "", "in_place_paths": [], "object_directories": []}
        if os.path.exists(self._record_path):
            with open(self._record_path) as file:
                record = json.load(file)
            if record["version"] != RECORD_VERSION:
                message = f"{self._record_path} was written by a newer seamkit. Upgrade seamkit."
                raise WorkerError(ErrorCode.PROVIDER_ERROR, message)
        self.repository_prefix = str(record["repository_prefix"])
        self.in_place_paths = list(record["in_place_paths"])
        self.object_directories = list(record["object_directories"])

    def save_record(self) -> None:
        record = {
            "version": RECORD_VERSION,
            "repository_prefix": self.repository_prefix,
            "in_place_paths": self.in_place_paths,
            "object_directories": self.object_directories,
        }
        write_file(self._record_path, [json.dumps(record).encode()])
