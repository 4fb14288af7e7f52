"""Copies the Git LFS objects that the sandbox created to the host's repository."""

import hashlib
import os
import re
import tempfile
from functools import partial
from typing import IO

from seamkit.providers.portable.fs.atomic import write_file
from seamkit.providers.portable.fs.regular_files import READ_CHUNK_SIZE
from seamkit.providers.portable.git.object_files import LFS_DIRECTORY, LFS_OBJECT_REGEX
from seamkit.providers.portable.protocol.messages.git_export import (
    GIT_LIST_LFS_OBJECTS,
    GIT_READ_LFS_OBJECT,
    ListLfsObjectsRequest,
    ReadLfsObjectRequest,
)
from seamkit.providers.workspace.git.commands import GitError, SandboxGit
from seamkit.providers.workspace.host_io import run_host_io


async def pull_lfs_objects(git: SandboxGit, common_directory: str) -> None:
    """Copy the objects that the host's git directory lacks. Call before writing refs or the index.

    Raises:
        GitError: The content of an object does not have its SHA-256. The others were copied.
    """
    request = ListLfsObjectsRequest(repository_path=git.repository_path)
    _, listing = await git.call(GIT_LIST_LFS_OBJECTS, request)
    if not listing:
        return
    paths = await run_host_io(_select_missing_paths, common_directory, listing)
    corrupt_paths = [path for path in paths if not await _pull_object(git, common_directory, path)]
    if corrupt_paths:
        raise GitError(
            f"the content of {LFS_DIRECTORY}/{corrupt_paths[0]} in the sandbox's git directory "
            "does not have that SHA-256. Remove it there, and add the file again."
        )


def _select_missing_paths(common_directory: str, listing: bytes) -> list[str]:
    return [
        path
        for path in listing.decode("ascii", "replace").split("\n")
        if re.fullmatch(LFS_OBJECT_REGEX, path)
        and not os.path.exists(f"{common_directory}/{LFS_DIRECTORY}/{path}")
    ]


async def _pull_object(git: SandboxGit, common_directory: str, path: str) -> bool:
    """Return False if the object is corrupt."""
    request = ReadLfsObjectRequest(repository_path=git.repository_path, object_path=path)
    with tempfile.TemporaryFile(dir=common_directory) as file:
        await git.call(GIT_READ_LFS_OBJECT, request, stdout=file)
        return await run_host_io(_store_object, file, common_directory, path)


def _store_object(file: IO[bytes], common_directory: str, path: str) -> bool:
    digest = hashlib.sha256()
    file.seek(0)
    while chunk := file.read(READ_CHUNK_SIZE):
        digest.update(chunk)
    if digest.hexdigest() != os.path.basename(path):
        return False
    file.seek(0)
    relative_path = f"{LFS_DIRECTORY}/{path}"
    destination = os.path.realpath(f"{common_directory}/{relative_path}")
    write_file(destination, iter(partial(file.read, READ_CHUNK_SIZE), b""))
    owner = os.stat(common_directory)
    # Files created by root would be read-only to the repository's owner.
    while relative_path and owner.st_uid and not os.geteuid():
        os.lchown(f"{common_directory}/{relative_path}", owner.st_uid, owner.st_gid)
        relative_path = os.path.dirname(relative_path)
    return True
