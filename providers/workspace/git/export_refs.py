"""Converts the refs of a repository, in any storage format, to files that every git can read."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from subprocess import CalledProcessError

from seamkit.providers.workspace.git.discovery import HostRepository
from seamkit.providers.workspace.git.queries import query_git

STASH_LOG_PATH = "logs/refs/stash"

_OWN_REF_PREFIX = "refs/seamkit/"


def export_refs(repository: HostRepository) -> dict[str, str]:
    """Return the text of each file, by its path in the git directory. This blocks."""

    def run_git(*arguments: str) -> str:
        return query_git([f"--git-dir={repository.gitdir}", *arguments], repository.working_tree)

    files, packed_lines = {}, []
    listing = run_git("for-each-ref", "--format=%(objectname) %(refname) %(symref)")
    for object_id, name, target in (line.split(" ") for line in listing.split("\n")[:-1]):
        if target:
            files[name] = f"ref: {target}\n"
        elif not name.startswith(_OWN_REF_PREFIX):
            packed_lines.append(f"{object_id} {name}\n")
    files["packed-refs"] = "".join(packed_lines)
    uses_reftable = os.path.isdir(f"{repository.common_directory}/reftable")
    if " refs/stash\n" in files["packed-refs"]:
        if uses_reftable:
            files[STASH_LOG_PATH] = _query_stash_log(run_git)
        else:
            with suppress(FileNotFoundError):
                files[STASH_LOG_PATH] = _read_text(repository.common_directory, STASH_LOG_PATH)
    files["HEAD"] = _query_head(run_git) if uses_reftable else _read_text(repository.gitdir, "HEAD")
    return files


def _read_text(directory: str, name: str) -> str:
    return os.fsdecode(Path(directory, name).read_bytes())


def _query_head(run_git: Callable[..., str]) -> str:
    try:
        return f"ref: {run_git('symbolic-ref', 'HEAD')}"
    except CalledProcessError:
        return run_git("rev-parse", "--verify", "HEAD")


def _query_stash_log(run_git: Callable[..., str]) -> str:
    entry_format = "--format=%H %gn <%ge> %ct +0000%x09%gs"
    listing = run_git("log", "-g", "--no-show-signature", entry_format, "refs/stash", "--")
    lines, previous_id = [], ""
    for entry in reversed(listing.split("\n")[:-1]):
        object_id = entry.partition(" ")[0]
        lines.append(f"{previous_id or '0' * len(object_id)} {entry}\n")
        previous_id = object_id
    return "".join(lines)
