"""Checkpoints on the host's disk.

`objects/<digest>` has each distinct content, and `<checkpoint id>.json` the version of each path.
"""

import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from seamkit.capabilities.errors import InvalidArgument
from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    get_digest,
    is_symlink_version,
)
from seamkit.providers.portable.archive.packer import encode_file
from seamkit.providers.portable.archive.records import DIRECTORY, SYMLINK, encode_record
from seamkit.providers.portable.fs.atomic import write_file
from seamkit.providers.workspace.checkpoints.patch import SYMLINK_MODE, Blob
from seamkit.providers.workspace.formats import decode_state, encode_state


class CheckpointStore:
    """Every method blocks."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._objects_directory = directory / "objects"

    def find_missing_objects(self, versions: Mapping[str, str]) -> dict[str, str]:
        """Return one path and its version for each content that is not stored."""
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._objects_directory.mkdir(exist_ok=True)
        seen_digests = set(os.listdir(self._objects_directory))
        missing_versions = {}
        for path, version in sorted(versions.items()):
            if (digest := get_digest(version)) and digest not in seen_digests:
                seen_digests.add(digest)
                missing_versions[path] = version
        return missing_versions

    def create_download_directory(self) -> str:
        return tempfile.mkdtemp(prefix="inbox-", dir=self._directory)

    def import_objects(self, download_directory: str, versions: Mapping[str, str]) -> None:
        """Move the files and symlinks in `versions` from `download_directory` into the store."""
        for path, version in versions.items():
            source, object_path = f"{download_directory}/{path}", self._get_object_path(version)
            if is_symlink_version(version):
                write_file(str(object_path), [os.fsencode(os.readlink(source))], 0o400)
            else:
                os.chmod(source, 0o400)
                os.replace(source, object_path)

    def save_checkpoint(self, versions: Mapping[str, str]) -> str:
        """Return the id of the new checkpoint. Its objects must be stored already."""
        checkpoint_id = f"{len(self._list_checkpoint_ids()) + 1}-{os.urandom(4).hex()}"
        content = encode_state({"versions": versions})
        write_file(str(self._get_checkpoint_path(checkpoint_id)), [content], 0o600)
        return checkpoint_id

    def load_checkpoint(self, checkpoint_id: str | None) -> dict[str, str]:
        """Return the versions in a checkpoint. None selects the latest."""
        checkpoint_ids = self._list_checkpoint_ids()
        if not checkpoint_ids:
            raise InvalidArgument("this sandbox has no checkpoint yet. Call checkpoint() first.")
        if checkpoint_id is not None and checkpoint_id not in checkpoint_ids:
            latest_ids = ", ".join(checkpoint_ids[-5:])
            raise InvalidArgument(
                f"this sandbox has no checkpoint {checkpoint_id!r}. Latest: {latest_ids}"
            )
        path = self._get_checkpoint_path(checkpoint_id or checkpoint_ids[-1])
        return dict(decode_state(path, path.read_bytes(), {"versions": dict})["versions"])

    def get_creation_time_ns(self, checkpoint_id: str) -> int:
        return self._get_checkpoint_path(checkpoint_id).stat().st_mtime_ns

    def get_object_size(self, version: str) -> int:
        return self._get_object_path(version).stat().st_size if get_digest(version) else 0

    def read_blob(self, version: str) -> Blob | None:
        """Return git's view of `version`: no directories, and only the executable bit of a mode."""
        if version in (ABSENT_VERSION, DIRECTORY_VERSION):
            return None
        if is_symlink_version(version):
            git_mode = SYMLINK_MODE
        else:
            git_mode = "100755" if _get_mode(version) & 0o100 else "100644"
        return Blob(git_mode, self._get_object_path(version).read_bytes())

    def pack_versions(self, versions: Mapping[str, str]) -> Iterator[bytes]:
        """Yield the archive records that recreate `versions`."""
        mtime_ns = time.time_ns()
        for path, version in sorted(versions.items()):
            if version == DIRECTORY_VERSION:
                yield encode_record(DIRECTORY, path, 0o755)
            elif is_symlink_version(version):
                yield encode_record(SYMLINK, path, body=self._get_object_path(version).read_bytes())
            else:
                with self._get_object_path(version).open("rb") as file:
                    size = self.get_object_size(version)
                    yield from encode_file(file.fileno(), path, _get_mode(version), mtime_ns, size)

    def _get_object_path(self, version: str) -> Path:
        return self._objects_directory / get_digest(version)

    def _get_checkpoint_path(self, checkpoint_id: str) -> Path:
        return self._directory / f"{checkpoint_id}.json"

    def _list_checkpoint_ids(self) -> list[str]:
        """Return the ids, oldest first."""
        stems = (path.stem for path in self._directory.glob("*.json"))
        checkpoint_ids = (stem for stem in stems if re.fullmatch(r"\d+-[0-9a-f]{8}", stem))
        return sorted(checkpoint_ids, key=lambda stem: int(stem.partition("-")[0]))


def _get_mode(file_version: str) -> int:
    return int(file_version.partition(":")[0], 8)
