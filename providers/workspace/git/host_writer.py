"""Writes to the host's repository, and reverts those writes. Functions block."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, TypedDict

from seamkit.providers.portable.fs.nofollow import read_file
from seamkit.providers.portable.git.state import (
    HEAD,
    OBJECT_ID_REGEX,
    STASH,
    GitCommandError,
    RepositoryLost,
    StateReader,
)
from seamkit.providers.portable.git.state_writer import apply_changes
from seamkit.providers.workspace.git.commands import HostGit
from seamkit.providers.workspace.git.objects import encode_revisions, list_object_ids
from seamkit.providers.workspace.git.validation import list_other_checked_out_branches


class GitChangeRecord(TypedDict):
    """Changes to one repository. See `portable.git.state` for the keys and values."""

    working_tree: str
    gitdir: str
    common_directory: str
    changes: dict[str, list[str]]
    """For each key, its old value and its new value."""


class RevertResult(NamedTuple):
    inverse: GitChangeRecord
    """The changes that were made."""
    skipped: dict[str, str]
    """The reason for each key that was not restored."""


def create_record(git: HostGit, changes: dict[str, list[str]]) -> GitChangeRecord:
    return GitChangeRecord(
        working_tree=git.working_tree,
        gitdir=git.gitdir,
        common_directory=git.common_directory,
        changes=changes,
    )


def merge_records(records: Iterable[GitChangeRecord]) -> list[GitChangeRecord]:
    """Combine `records`, which are in chronological order, into one for each repository."""
    merged_records: dict[str, GitChangeRecord] = {}
    for record in records:
        changes = merged_records.setdefault(record["gitdir"], record | {"changes": {}})["changes"]
        for key, (old_value, new_value) in record["changes"].items():
            # If the user changed the key between two records, that change is not reverted.
            is_consecutive = key in changes and changes[key][1] == old_value
            changes[key] = [changes[key][0] if is_consecutive else old_value, new_value]
    return list(merged_records.values())


def revert_changes(record: GitChangeRecord) -> RevertResult:
    """Restore the old value of each key that still has its new value."""
    git = HostGit(record["working_tree"], record["gitdir"], record["common_directory"])
    reader = StateReader(git.gitdir, git.common_directory, git.run_blocking)
    changes = {key: [new, old] for key, (old, new) in record["changes"].items() if old != new}
    try:
        reader.refresh()
        changes = {
            key: pair for key, pair in changes.items() if reader.values.get(key, "") != pair[1]
        }
        skipped = _find_unrevertable_keys(git, reader, changes)
        revertable_changes = {key: pair for key, pair in changes.items() if key not in skipped}
        retain_displaced_objects(git, revertable_changes)
        skipped |= apply_changes(reader, revertable_changes)
    except RepositoryLost:
        skipped = dict.fromkeys(changes, "the repository no longer exists")
    except (GitCommandError, OSError) as error:
        skipped = dict.fromkeys(changes, str(error))
    applied_changes = {key: pair for key, pair in changes.items() if key not in skipped}
    return RevertResult(create_record(git, applied_changes), skipped)


def retain_displaced_objects(git: HostGit, changes: Mapping[str, list[str]]) -> None:
    """Keep `git gc` from pruning what undo needs, for the refs that have no reflog afterwards.

    Unpacking an object that exists updates its mtime, and gc keeps what a recent object refers to.
    """
    object_ids = {
        object_id
        for key, (old_value, new_value) in changes.items()
        if key.startswith(("refs/tags/", STASH)) or (key.startswith("refs/") and not new_value)
        for object_id in list_object_ids(key, old_value)
        if object_id not in new_value
    }
    if object_ids:
        pack = git.run_blocking(
            "pack-objects", "-q", "--stdout", input=encode_revisions(object_ids)
        )
        git.run_blocking("unpack-objects", "-q", input=pack)


def save_refs(git: HostGit, namespace: str, refs: Mapping[str, str]) -> None:
    """Write `refs`, whose names are below `namespace`. Their reflogs keep the older values."""
    listing = git.run_blocking("for-each-ref", "--format=%(objectname) %(refname)", namespace)
    for object_id, name in (line.split(" ") for line in os.fsdecode(listing).split("\n")[:-1]):
        # Git cannot have both "a" and "a/b".
        if any(new.startswith(f"{name}/") or name.startswith(f"{new}/") for new in refs):
            git.run_blocking("update-ref", f"{namespace}/gone/{object_id}", object_id)
            git.run_blocking("update-ref", "-d", name)
    commands = "".join(f"update {name}\0{object_id}\0\0" for name, object_id in refs.items())
    git.run_blocking("update-ref", "--create-reflog", "--stdin", "-z", input=os.fsencode(commands))


def save_operation_directory(git: HostGit, name: str, namespace: str, state_directory: Path) -> str:
    """Copy the directory of a rebase or cherry-pick, and return a note that says where it is.

    The directory holds the only reference to its autostash commit, so that gets a ref.
    """
    source = f"{git.gitdir}/{name}"
    destination = tempfile.mkdtemp(prefix=f"{name}-", dir=state_directory)
    shutil.copytree(source, destination, symlinks=True, dirs_exist_ok=True)
    note = f"the sandbox ended the operation in {source}. The host's copy is saved in {destination}"
    object_id = os.fsdecode(read_file(f"{destination}/autostash") or b"").strip()
    if re.fullmatch(OBJECT_ID_REGEX, object_id):
        ref_name = f"{namespace}/autostash/{object_id}"
        save_refs(git, namespace, {ref_name: object_id})
        note += f", and its autostash is {ref_name}"
    return note


def _find_unrevertable_keys(
    git: HostGit, reader: StateReader, changes: Mapping[str, list[str]]
) -> dict[str, str]:
    object_ids = {key: list_object_ids(key, value) for key, (_, value) in changes.items()}
    revisions = encode_revisions(object_id for ids in object_ids.values() for object_id in ids)
    listing = git.run_blocking("cat-file", "--batch-check", "--buffer", input=revisions).decode()
    missing_ids = {line.split()[0] for line in listing.splitlines() if line.endswith(" missing")}
    other_branches = list_other_checked_out_branches(git, reader.values.get(HEAD, ""))
    reasons = {}
    for key, (expected, _) in changes.items():
        if reader.values.get(key, "") != expected:
            reasons[key] = "it has changed since"
        elif key.casefold() in other_branches:
            reasons[key] = "it is checked out in another worktree"
        elif missing_ids.intersection(object_ids[key]):
            reasons[key] = "git has pruned its object"
    return reasons
