"""Builds the sandbox's git directory from a repository of the host.

The result has the same layout for a linked worktree, a submodule, a repository with alternates and
one with reftables: a single directory, with refs in files and no record of other worktrees.
"""

import json
import os
import re
import subprocess
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from functools import partial

from seamkit.providers.client.compartment import get_workspace_compartment
from seamkit.providers.client.worker_client import WorkerClient
from seamkit.providers.portable.archive.packer import pack_members
from seamkit.providers.portable.archive.records import (
    DIRECTORY,
    FILE,
    MORE,
    SYMLINK,
    encode_record,
    join_into_chunks,
)
from seamkit.providers.portable.fs.regular_files import READ_CHUNK_SIZE
from seamkit.providers.portable.git.index import InvalidIndexError
from seamkit.providers.portable.git.object_files import OBJECTS_DIRECTORY
from seamkit.providers.portable.protocol.messages.git_export import (
    GIT_FINISH_EXPORT,
    GIT_PREPARE_EXPORT,
    FinishExportInput,
    FinishExportRequest,
    PrepareExportRequest,
)
from seamkit.providers.portable.protocol.messages.paths import trust_path
from seamkit.providers.portable.protocol.messages.transfer import (
    UPLOAD_ARCHIVE,
    UploadArchiveRequest,
)
from seamkit.providers.workspace.git.commands import GitError, SandboxGit
from seamkit.providers.workspace.git.discovery import HostRepository
from seamkit.providers.workspace.git.export_content import GitDirectoryContent
from seamkit.providers.workspace.git.export_objects import (
    MAX_LFS_SIZE,
    SHARED_DIRECTORY,
    ObjectExporter,
    list_shareable_directories,
)
from seamkit.providers.workspace.host_io import run_host_io, send_stream
from seamkit.providers.workspace.host_mounts import share_git_objects

_DIRECTORIES = ("", "hooks", "info", "objects/info", "objects/pack", "refs/heads", "refs/tags")
_COMMON_FILES = ("shallow", "info/exclude", "info/attributes")
_WORKTREE_FILES = (
    "info/sparse-checkout",
    *(f"{name}_HEAD" for name in ("MERGE", "CHERRY_PICK", "REVERT", "REBASE")),
    *("MERGE_MSG", "MERGE_MODE", "SQUASH_MSG"),
)
_OPERATION_DIRECTORIES = ("rebase-merge", "rebase-apply", "sequencer")


def find_main_path(worker_client: WorkerClient) -> str:
    """Return the working tree that is or encloses the workspace, relative to the workspace."""
    prefix = worker_client.launch.repository_prefix
    # Only a directory that the worker chose has room for a git directory above it.
    if not prefix or worker_client.place.directory or not worker_client.layout.git_directories:
        return ""
    return os.path.relpath("/", f"/{prefix}")


async def export_repository(
    worker_client: WorkerClient,
    repository: HostRepository,
    is_hidden: Callable[[str, bool], bool],
    synced_paths: Container[str],
) -> None:
    """Build the git directory. Of one that exists, only the objects that the host has are kept.

    Args:
        is_hidden: Takes a path in the workspace and whether it is a directory.
        synced_paths: The paths in the workspace that the sandbox has.

    Raises:
        GitError: The host's git is missing, or cannot read the repository.
    """
    compartment, layout = get_workspace_compartment(worker_client), worker_client.layout
    git = SandboxGit(compartment, repository.path)
    working_tree = os.path.normpath(os.path.join(layout.workspace, repository.path))
    gitdir = layout.git_directories[0] if repository.prefix else f"{working_tree}/.git"

    def is_member_hidden(path: str) -> bool:
        return is_hidden(f"{repository.dot_git_path}/{path}", False)

    request = PrepareExportRequest(gitdir=gitdir, search_path=git.env["PATH"])
    reply, listing = await git.call(GIT_PREPARE_EXPORT, request)
    cached_digests = dict(
        re.findall(r"(?m)^(\w[\w/.-]+) (\w+)$", listing.decode("ascii", "ignore"))
    )
    has_git_lfs = reply["has_git_lfs"]
    load_content = partial(GitDirectoryContent, has_git_lfs=has_git_lfs)
    with _translate_read_errors():
        content = await run_host_io(load_content, repository, gitdir, is_hidden, synced_paths)
    mount_points = await _share_objects(worker_client, repository, is_member_hidden)
    if OBJECTS_DIRECTORY in mount_points:
        alternate = f"{gitdir}/{SHARED_DIRECTORY}/{OBJECTS_DIRECTORY}"
        content.files["objects/info/alternates"] = f"{alternate}\n"
    objects = ObjectExporter(repository, mount_points, cached_digests, is_member_hidden)
    records = _encode_records(
        repository, content, objects.encode_records(includes_lfs=has_git_lfs), is_member_hidden
    )
    upload = UploadArchiveRequest(path=trust_path(gitdir))
    await send_stream(compartment, UPLOAD_ARCHIVE, upload, join_into_chunks(records), "Copying git")
    details = FinishExportInput(
        stale_objects=objects.list_stale_paths(), dirty_names=list(content.index.dirty_names)
    )
    finish = FinishExportRequest(
        gitdir=gitdir, working_tree=working_tree, index_checksum=content.index.checksum
    )
    await git.call(GIT_FINISH_EXPORT, finish, json.dumps(details).encode())
    for notice in content.notices:
        worker_client.notify(notice)
    if objects.omitted_lfs_count:
        worker_client.notify(
            f"{objects.omitted_lfs_count} Git LFS objects exceed the limit of {MAX_LFS_SIZE >> 30} "
            "GiB and were not copied. To check one out, git must download it."
        )


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except subprocess.CalledProcessError as error:
        reason = error.stderr.decode(errors="replace").strip()[-500:]
        raise GitError(f"the host's git cannot read the repository: {reason!r}") from None
    except (subprocess.TimeoutExpired, InvalidIndexError, FileNotFoundError) as error:
        raise GitError(f"the host's git cannot read the repository: {error}") from None


async def _share_objects(
    worker_client: WorkerClient,
    repository: HostRepository,
    is_hidden: Callable[[str], bool],
) -> dict[str, str]:
    """Return the mount point of each shared store, by its path in the git directory."""
    directories = await run_host_io(list_shareable_directories, repository)
    directories = {name: path for name, path in directories.items() if not is_hidden(f"{name}/")}
    mount_points = await share_git_objects(worker_client, list(directories.values()))
    return {name: mount_points[path] for name, path in directories.items() if path in mount_points}


def _encode_records(
    repository: HostRepository,
    content: GitDirectoryContent,
    object_records: Iterator[bytes],
    is_hidden: Callable[[str], bool],
) -> Iterator[bytes]:
    for path in _DIRECTORIES:
        yield encode_record(DIRECTORY, path, 0o755)
    yield from object_records
    worktree_paths = [*_WORKTREE_FILES, *_list_operation_files(repository.gitdir)]
    sources = (repository.common_directory, _COMMON_FILES), (repository.gitdir, worktree_paths)
    for directory, paths in sources:
        copied_paths = [path for path in paths if not (path in content.files or is_hidden(path))]
        yield from pack_members(directory, ((path, path) for path in copied_paths))
    for path, target in content.symlinks.items():
        yield encode_record(SYMLINK, path, body=os.fsencode(target))
    if content.index.content:
        yield from _encode_file("index", content.index.content)
    # Git recognizes the directory once it has HEAD.
    for path in sorted(content.files, key=lambda path: path == "HEAD"):
        if path == "config" or not is_hidden(path):
            yield from _encode_file(path, os.fsencode(content.files[path]))


def _list_operation_files(gitdir: str) -> Iterator[str]:
    """Yield the files of a rebase, `git am` or cherry-pick that is in progress."""
    for name in _OPERATION_DIRECTORIES:
        for parent, _, file_names in os.walk(f"{gitdir}/{name}"):
            yield from (f"{parent[len(gitdir) + 1 :]}/{file_name}" for file_name in file_names)


def _encode_file(path: str, content: bytes) -> Iterator[bytes]:
    mode = 0o755 if path.startswith("hooks/") else 0o644
    yield encode_record(FILE, path, mode, time.time_ns(), len(content))
    for offset in range(0, len(content), READ_CHUNK_SIZE):
        yield encode_record(MORE, body=content[offset : offset + READ_CHUNK_SIZE])
