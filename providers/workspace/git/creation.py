"""Creates the host's counterpart of a repository that the sandbox created. Functions block."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from seamkit.providers.portable.archive.content_versions import DIRECTORY_VERSION
from seamkit.providers.portable.git.repository import find_repository
from seamkit.providers.workspace.git.commands import HostGit
from seamkit.providers.workspace.git.repository_sync import SyncContext


def can_create_repository(context: SyncContext, path: str) -> bool:
    """Return whether `path` is a writable, synchronized directory that has no `.git`."""
    working_tree = os.path.normpath(os.path.join(context.host_root, path))
    if not path and find_repository(working_tree):  # It would shadow the enclosing repository.
        return False
    if path and (
        context.synced_versions.get(path) != DIRECTORY_VERSION
        or context.rules.find_rule_denying_pull(path, DIRECTORY_VERSION, DIRECTORY_VERSION)
    ):
        return False
    return (
        shutil.which("git") is not None
        and not context.rules.find_rule_denying_git_write(os.path.join(path, ".git"))
        and os.path.isdir(working_tree)
        and os.path.realpath(working_tree) == working_tree
        and not os.path.lexists(f"{working_tree}/.git")
    )


def create_repository(working_tree: str, object_format: str) -> None:
    """Do nothing if git would run hooks from `working_tree`, whose files the sandbox wrote."""
    git = HostGit(working_tree, f"{working_tree}/.git", f"{working_tree}/.git")
    if git.read_settings().get("core.hookspath", "/").startswith(("/", "~")):
        git.run_blocking("init", "-q", "--template=", f"--object-format={object_format}")


def move_repository(git: HostGit, destination: Path, removes_working_tree: bool) -> None:
    shutil.move(git.gitdir, destination)
    if removes_working_tree:
        with suppress(OSError):  # It has files of the user's.
            os.rmdir(git.working_tree)
