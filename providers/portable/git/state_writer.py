"""Applies compare-and-swap changes to the state of a repository, by running git."""

from __future__ import annotations

import os
from contextlib import suppress

from seamkit.providers.portable.fs.removal import remove_tree
from seamkit.providers.portable.git.index_writer import write_index, write_new_file
from seamkit.providers.portable.git.state import (
    CONFIG_PREFIX,
    HEAD,
    INDEX_PREFIX,
    OPERATION_DIRECTORIES,
    SKIP_WORKTREE_PREFIX,
    STASH,
    SYMBOLIC_PREFIX,
    GitCommandError,
    StateReader,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

    Changes = Mapping[str, Sequence[str]]
    """For each key, its expected value and its new value."""

LOCKED = "another git process holds a lock"
CHANGED = "it changed during the sync"
"""After these two failures, a later attempt may succeed."""

_REFLOG_MESSAGE = "seamkit: sync"


def apply_changes(reader: StateReader, changes: Changes) -> dict[str, str]:
    """Return the reason for each change that was not applied.

    The index is locked throughout, so that no commit, checkout or merge runs at the same time.
    """
    lock_path = f"{reader.gitdir}/index.lock"
    try:
        write_new_file(lock_path, b"")
    except FileExistsError:
        return dict.fromkeys(changes, LOCKED)
    try:
        reader.refresh()
        failures = _StateWriter(reader).write(changes)
        reader.refresh()
    finally:
        os.unlink(lock_path)
    return {
        key: failures.get(key, "git did not accept it")
        for key, (_, value) in changes.items()
        if reader.values.get(key, "") != value
    }


class _StateWriter:
    def __init__(self, reader: StateReader) -> None:
        self._reader = reader
        self._run_git = reader.run_git
        self._failures: dict[str, str] = {}

    def write(self, changes: Changes) -> dict[str, str]:
        values = {}
        for key, (expected, value) in changes.items():
            if self._get_value(key) != expected:
                self._failures[key] = CHANGED
            elif value != expected:
                values[key] = value
        staged = {key for key in values if key.startswith((INDEX_PREFIX, SKIP_WORKTREE_PREFIX))}
        refs = {key for key in values if self._is_direct_ref(key, values[key])}
        # One transaction cannot both delete "a" and create "a/b".
        self._write_refs({key: "" for key in refs if not values[key]})
        self._write_refs({key: values[key] for key in refs if values[key]})
        if LOCKED in self._failures.values():  # HEAD and the index depend on the refs.
            return {**dict.fromkeys(changes, LOCKED), **self._failures}
        for key in sorted(values.keys() - staged - refs):
            try:
                self._write_value(key, values[key])
            except (GitCommandError, OSError) as error:
                self._failures[key] = _describe_error(error)
        if staged:
            try:
                self._failures.update(write_index(self._reader, {k: values[k] for k in staged}))
            except (GitCommandError, OSError) as error:
                self._failures.update(dict.fromkeys(staged, _describe_error(error)))
        return self._failures

    def _get_value(self, key: str) -> str:
        return self._reader.values.get(key, "")

    def _is_direct_ref(self, key: str, value: str) -> bool:
        is_symbolic = any(v.startswith(SYMBOLIC_PREFIX) for v in (value, self._get_value(key)))
        return key.startswith("refs/") and key != STASH and not is_symbolic

    def _write_refs(self, values: Mapping[str, str]) -> None:
        if not values:
            return
        commands = []
        for name, value in values.items():
            expected = self._get_value(name)
            zero_id = "0" * len(value or expected)
            commands.append(f"update {name}\0{value or zero_id}\0{expected or zero_id}\0")
        arguments = ("update-ref", "--no-deref", "-m", _REFLOG_MESSAGE, "-z", "--stdin")
        try:
            self._run_git(*arguments, input=os.fsencode("".join(commands)))
        except GitCommandError as error:
            reason = _describe_error(error)
            if len(values) == 1 or reason == LOCKED:
                self._failures.update(dict.fromkeys(values, reason))
                return
            items = list(values.items())  # Bisect, so that the other refs are written.
            self._write_refs(dict(items[: len(items) // 2]))
            self._write_refs(dict(items[len(items) // 2 :]))

    def _write_value(self, key: str, value: str) -> None:
        if key == STASH:
            self._write_stashes(value.split("\n") if value else [])
        elif key == HEAD or key.startswith("refs/"):
            self._write_symbolic_ref(key, value)
        elif key.startswith(CONFIG_PREFIX):
            self._write_setting(key[len(CONFIG_PREFIX) :], value)
        elif key in OPERATION_DIRECTORIES:
            if not value:
                remove_tree(self._reader.get_file_path(key))
        else:
            self._write_file(self._reader.get_file_path(key), value)

    def _write_symbolic_ref(self, name: str, value: str) -> None:
        """Either the current value or `value` may be an object ID."""
        # `git checkout -` parses this message.
        old_name, new_name = (
            text.replace(f"{SYMBOLIC_PREFIX}refs/heads/", "", 1)
            for text in (self._get_value(name), value)
        )
        message = f"checkout: moving from {old_name} to {new_name}"
        if value.startswith(SYMBOLIC_PREFIX):
            target = value[len(SYMBOLIC_PREFIX) :]
            if target in self._failures and not self._get_value(target):
                raise GitCommandError(f"{target} could not be created")
            self._run_git("symbolic-ref", "-m", message, name, target)
        elif value:
            self._run_git("update-ref", "--no-deref", "-m", message, name, value)
        else:
            self._run_git("update-ref", "--no-deref", "-d", name)

    def _write_stashes(self, entries: list[str]) -> None:
        """Drop and append single entries, so that a failure cannot lose the others."""
        current_entries = self._get_value(STASH).split("\n") if self._get_value(STASH) else []
        kept_count, dropped_selectors = 0, []
        for position, entry in enumerate(current_entries, 1):
            if entries[kept_count : kept_count + 1] == [entry]:
                kept_count += 1
            else:
                dropped_selectors.append(f"{STASH}@{{{len(current_entries) - position}}}")
        if dropped_selectors and kept_count:
            self._run_git("reflog", "delete", "--updateref", "--rewrite", *dropped_selectors)
        elif dropped_selectors:
            self._run_git("update-ref", "-d", STASH)
        for entry in entries[kept_count:]:
            object_id, _, message = entry.partition(" ")
            options = ["-m", message] if message else []
            self._run_git("update-ref", "--create-reflog", *options, STASH, object_id)

    def _write_setting(self, key: str, value: str) -> None:
        arguments = ("config", "--file", f"{self._reader.common_directory}/config")
        if not value:
            self._run_git(*arguments, "--unset-all", "--", key)
            return
        for position, line in enumerate(value.split("\n")):
            self._run_git(*arguments, "--add" if position else "--replace-all", "--", key, line)

    def _write_file(self, path: str, value: str) -> None:
        if value:
            write_new_file(f"{path}.lock", os.fsencode(value))
            os.rename(f"{path}.lock", path)
        else:
            with suppress(FileNotFoundError):
                os.unlink(path)


def _describe_error(error: Exception) -> str:
    if ".lock'" in str(error) or "could not lock" in str(error):
        return LOCKED
    return CHANGED if "but expected" in str(error) else str(error)
