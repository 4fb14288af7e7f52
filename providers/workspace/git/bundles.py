"""Saves the sandbox's commits as a bundle, if no repository on the host can receive them."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from seamkit.providers.portable.git.state import OBJECT_ID_REGEX, STASH
from seamkit.providers.workspace.git.commands import GitError, SandboxGit
from seamkit.providers.workspace.git.objects import MAX_EXCLUDED_TIPS, encode_revisions


async def save_bundle(git: SandboxGit, path: Path, known_commits: Sequence[str]) -> bool:
    """Return False if every commit is reachable from `known_commits` or a remote branch."""
    stashes: list[str] = []
    with suppress(GitError):  # Only the reflog refers to the older stashes, if there are any.
        listing = await git.run_command("rev-list", "--walk-reflogs", STASH, "--")
        stashes = re.findall(OBJECT_ID_REGEX, listing.decode(errors="replace"))
    revisions = ["--ignore-missing", "--stdin", "HEAD", "--branches", "--tags", STASH]
    partial_path = path.with_suffix(".partial")
    try:
        with open(partial_path, "wb", opener=_open_private_file) as file:
            await git.run_command(
                *("bundle", "create", "-", *revisions, "--not", "--remotes"),
                input=encode_revisions(stashes, known_commits[:MAX_EXCLUDED_TIPS]),
                stdout=file,
            )
        partial_path.replace(path)
    except GitError as error:
        if "empty bundle" in str(error):
            return False
        raise
    finally:
        partial_path.unlink(missing_ok=True)
    return True


def _open_private_file(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
