"""Changes entries of an index that the caller has locked. Git edits a copy, which replaces it."""

from __future__ import annotations

import os
from bisect import bisect_left
from contextlib import suppress

from seamkit.providers.portable.fs.nofollow import read_file
from seamkit.providers.portable.fs.regular_files import write_all
from seamkit.providers.portable.fs.removal import remove_tree
from seamkit.providers.portable.git.index import MAX_INDEX_SIZE
from seamkit.providers.portable.git.staged import INTENT_TO_ADD
from seamkit.providers.portable.git.state import (
    FLAG_SET,
    INDEX_PREFIX,
    SKIP_WORKTREE_PREFIX,
    GitCommandError,
    StateReader,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

_PATHSPEC_OPTIONS = ("--pathspec-from-file=-", "--pathspec-file-nul")
_MAX_PATHSPEC_COUNT = 50
"""Git matches each pathspec against each entry, so for more it is faster to refresh them all."""


def write_new_file(path: str, content: bytes) -> None:
    """Create `path`, with its directory's owner if this is root, or raise `FileExistsError`."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        write_all(fd, content)
        if not os.geteuid():
            status = os.stat(os.path.dirname(path))
            with suppress(OSError):
                os.fchown(fd, status.st_uid, status.st_gid)
    finally:
        os.close(fd)


def write_index(reader: StateReader, values: Mapping[str, str]) -> dict[str, str]:
    """Set the entries and flags in `values`, and return the reason for each key that is omitted.

    A replaced entry keeps its skip-worktree flag unless `values` clears it.
    """
    entries = _strip_prefix(values, INDEX_PREFIX)
    collisions = _find_collisions(reader.staged.entries, entries)
    entries = {name: entry for name, entry in entries.items() if name not in collisions}
    flags = dict.fromkeys(entries.keys() & reader.staged.skip_worktree_names, FLAG_SET)
    flags.update(_strip_prefix(values, SKIP_WORKTREE_PREFIX))
    editor = _IndexEditor(reader)
    try:
        editor.write_entries(entries)
        editor.write_flags(
            {
                name: flag
                for name, flag in flags.items()
                if entries.get(name, reader.staged.entries.get(name, "")).endswith(" 0")
            }
        )
        editor.refresh_stat_data([name for name in entries if entries[name].endswith(" 0")])
        editor.commit()
    finally:
        editor.close()
    return {INDEX_PREFIX + name: "it is both a file and a directory" for name in collisions}


def _strip_prefix(values: Mapping[str, str], prefix: str) -> dict[str, str]:
    return {key[len(prefix) :]: value for key, value in values.items() if key.startswith(prefix)}


def _find_collisions(current: Mapping[str, str], changes: Mapping[str, str]) -> set[str]:
    """Return the new names for which git would remove an unchanged parent or descendant."""
    new_names = [name for name, entry in changes.items() if entry and name not in current]
    kept_names = sorted(name for name in current if name not in changes) if new_names else []
    collisions = set()
    for name in new_names:
        position = bisect_left(kept_names, f"{name}/")
        is_colliding = position < len(kept_names) and kept_names[position].startswith(f"{name}/")
        parent = name
        while not is_colliding and (parent := parent.rpartition("/")[0]):
            is_colliding = parent in current and parent not in changes
        if is_colliding:
            collisions.add(name)
    return collisions


class _IndexEditor:
    def __init__(self, reader: StateReader) -> None:
        self._reader = reader
        self._index_path = f"{reader.gitdir}/index"
        self._copy_path = f"{reader.gitdir}/seamkit-index"
        self._placeholder_directory = f"{reader.gitdir}/seamkit-placeholders"
        self.close()  # A process that was killed may have left these files.
        if os.path.lexists(self._index_path):
            status = os.stat(self._index_path)
            write_new_file(self._copy_path, read_file(self._index_path, MAX_INDEX_SIZE) or b"")
            # Git trusts an entry's stat data only if the index is newer.
            os.utime(self._copy_path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def write_entries(self, entries: Mapping[str, str]) -> None:
        current = self._reader.staged.entries
        lines = [
            f"0 {current[name].split(' ')[1]}\t{name}"  # Mode 0 removes every stage.
            for name in entries
            if name in current
        ]
        intents = {name: entry for name, entry in entries.items() if entry.endswith(INTENT_TO_ADD)}
        for name, value in entries.items():
            if value and name not in intents:
                lines += [f"{entry}\t{name}" for entry in value.split(",")]
        self._run_git(lines, "update-index", "-z", "--index-info")
        if intents:
            self._add_intents(intents)

    def write_flags(self, flags: Mapping[str, str]) -> None:
        for option, is_set in (("--skip-worktree", True), ("--no-skip-worktree", False)):
            names = [name for name, flag in flags.items() if bool(flag) == is_set]
            self._run_git(names, "update-index", option, "-z", "--stdin")

    def refresh_stat_data(self, names: list[str]) -> None:
        """Without stat data, `git merge --abort` and `git apply --index` reject a file."""
        with suppress(GitCommandError):  # The entries are correct without it.
            if len(names) <= _MAX_PATHSPEC_COUNT:
                self._run_git(names, "add", "--refresh", *_PATHSPEC_OPTIONS)
            else:
                options = ("-q", "--unmerged", "--ignore-submodules", "--refresh")
                self._reader.run_git("update-index", *options, env=self._get_env())

    def commit(self) -> None:
        if os.path.lexists(self._copy_path):
            os.rename(self._copy_path, self._index_path)

    def close(self) -> None:
        for path in (self._copy_path, f"{self._copy_path}.lock"):
            with suppress(FileNotFoundError):
                os.unlink(path)
        if os.path.lexists(self._placeholder_directory):
            remove_tree(self._placeholder_directory)

    def _add_intents(self, entries: Mapping[str, str]) -> None:
        """Only `git add` sets the flag. It needs files, so it runs on a tree of placeholders."""
        for name in entries:
            os.makedirs(os.path.dirname(f"{self._placeholder_directory}/{name}"), exist_ok=True)
        for name, entry in entries.items():
            # Every directory exists by now, so no placeholder is created through a symlink.
            path = f"{self._placeholder_directory}/{name}"
            if entry.startswith("120000"):
                os.symlink("placeholder", path)
            else:
                write_new_file(path, b"")
                os.chmod(path, 0o755 if entry.startswith("100755") else 0o644)
        status = os.stat(self._copy_path) if os.path.lexists(self._copy_path) else None
        options = ("-C", self._placeholder_directory, "--work-tree=.")
        self._run_git(entries, *options, "add", "--intent-to-add", "--force", *_PATHSPEC_OPTIONS)
        if status:  # Git could not check the stat data of recent entries against their files.
            os.utime(self._copy_path, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _run_git(self, lines: Iterable[str], *arguments: str) -> None:
        if content := "".join(f"{line}\0" for line in lines):
            self._reader.run_git(*arguments, input=os.fsencode(content), env=self._get_env())

    def _get_env(self) -> dict[str, str]:
        return {"GIT_INDEX_FILE": self._copy_path, "GIT_LITERAL_PATHSPECS": "1"}
