"""Builds the sandbox's index. The host's git edits a temporary copy of the host's."""

import hashlib
import os
import tempfile
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from seamkit.providers.portable.fs.nofollow import list_names
from seamkit.providers.portable.fs.regular_files import READ_CHUNK_SIZE, open_regular
from seamkit.providers.portable.git.index import SHA1_SIZE, IndexEntry, IndexFile
from seamkit.providers.portable.git.stat_data import has_stat_data
from seamkit.providers.workspace.git.discovery import HostRepository
from seamkit.providers.workspace.git.queries import join_fields, query_git, split_fields

_NORMALIZING_OPTIONS = (
    "--index-version=2",  # Git uses version 3 if an entry needs it.
    "--no-split-index",
    "--no-untracked-cache",
    "--no-fsmonitor",
    "--force-write-index",
)


@dataclass(frozen=True, slots=True)
class ExportedIndex:
    content: bytes = b""
    """Version 2 or 3, neither split nor sparse. Empty if the repository has no index."""
    names: Sequence[str] = ()
    unsynced_names: Sequence[str] = ()
    """The entries that were marked skip-worktree."""
    dirty_names: Sequence[str] = ()
    """The entries that may differ from their files."""

    @property
    def checksum(self) -> str:
        return self.content[-SHA1_SIZE:].hex()


def export_index(
    repository: HostRepository, object_format: str, synced_paths: Container[str]
) -> ExportedIndex:
    """This blocks. It writes nothing in `repository`, and runs no program that its config names."""
    try:
        with open(f"{repository.gitdir}/index", "rb") as file:
            content, status = file.read(), os.fstat(file.fileno())
    except FileNotFoundError:
        return ExportedIndex()
    with tempfile.TemporaryDirectory(prefix="seamkit-index-") as directory:
        git = _TemporaryRepository(Path(directory), repository, object_format)
        git.index_path.write_bytes(content)
        names = split_fields(git.run_command("ls-files", "-z"))
        if unsynced_names := repository.find_unsynced_names(names, synced_paths.__contains__):
            listing = split_fields(git.run_command("ls-files", "-z", "--unmerged"))
            unmerged_names = {row.partition("\t")[2] for row in listing}  # They have no flags.
            unsynced_names = [name for name in unsynced_names if name not in unmerged_names]
        options = (*_NORMALIZING_OPTIONS, "--skip-worktree", "-z", "--stdin")
        git.run_command("update-index", *options, input=join_fields(unsynced_names))
        # Git compares the content of a file that is not older than the index.
        os.utime(git.index_path, ns=(status.st_atime_ns, status.st_mtime_ns))
        arguments = ("diff-files", "-z", "--name-only", "--ignore-submodules")
        dirty_names = git.run_command(*arguments, working_tree=repository.working_tree)
        return ExportedIndex(
            git.index_path.read_bytes(), names, unsynced_names, split_fields(dirty_names)
        )


def find_filtered_names(repository: HostRepository, names: Sequence[str]) -> dict[str, list[str]]:
    """Return `names`, grouped by the value of their attribute `filter`."""
    location = [f"--git-dir={repository.gitdir}", f"--work-tree={repository.working_tree}"]
    arguments = [*location, "check-attr", "-z", "--stdin", "filter"]
    fields = split_fields(query_git(arguments, repository.working_tree, input=join_fields(names)))
    names_by_filter: dict[str, list[str]] = {}
    for name, filter_name in zip(fields[::3], fields[2::3], strict=True):
        names_by_filter.setdefault(filter_name, []).append(name)
    return names_by_filter


def map_content_to_blobs(
    repository: HostRepository, exported_index: ExportedIndex, names: Iterable[str]
) -> dict[str, str]:
    """For each unmodified file in `names`, map the object ID of its content to its entry's."""
    index = IndexFile(exported_index.content)
    entry_names, offsets, _ = index.parse()
    offset_by_name = dict(zip(entry_names, offsets, strict=True))
    blob_ids = {}
    for name in map(os.fsencode, names):
        entry = IndexEntry(index, offset_by_name[name], name)
        with suppress(OSError):
            fd, status = open_regular(f"{repository.working_tree}/{os.fsdecode(name)}")
            with open(fd, "rb") as file:
                digest = hashlib.sha1() if index.hash_size == SHA1_SIZE else hashlib.sha256()
                digest.update(b"blob %d\0" % status.st_size)
                while chunk := file.read(READ_CHUNK_SIZE):
                    digest.update(chunk)
                if has_stat_data(index, entry.offset, os.fstat(fd)):
                    blob_ids[digest.hexdigest()] = entry.object_id.hex()
    return blob_ids


class _TemporaryRepository:
    """A git directory that has the objects of `repository`, but none of the user's config."""

    def __init__(self, directory: Path, repository: HostRepository, object_format: str) -> None:
        self.index_path = directory / "index"
        self._directory = directory
        self._env = {
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CONFIG_COUNT": "0",
            "GIT_CONFIG_PARAMETERS": "",
            "GIT_OBJECT_DIRECTORY": f"{repository.common_directory}/objects",
        }
        for name in ("refs", "empty"):
            (directory / name).mkdir()
        (directory / "HEAD").write_text("ref: refs/heads/main\n")
        (directory / "config").write_text(
            f"[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = {object_format}\n"
        )
        for name in list_names(repository.gitdir):
            if name.startswith("sharedindex."):
                (directory / name).write_bytes(Path(repository.gitdir, name).read_bytes())

    def run_command(self, *arguments: str, input: str = "", working_tree: str = "") -> str:
        """By default the working tree is empty, so that git keeps the entries' stat data."""
        working_tree = working_tree or str(self._directory / "empty")
        location = [f"--git-dir={self._directory}", f"--work-tree={working_tree}"]
        return query_git([*location, *arguments], working_tree, input=input, env=self._env)
