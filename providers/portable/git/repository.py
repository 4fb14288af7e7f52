"""Locate a workspace's git directories, and the files from which git loads code."""

from __future__ import annotations

import os
import re

from seamkit.providers.portable.fs.nofollow import list_names, read_file
from seamkit.providers.portable.git.config import Setting, parse_config
from seamkit.providers.portable.git.hook_managers import find_manager_inputs
from seamkit.providers.portable.paths import is_within, iterate_parents, iterate_symlinks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

GITDIR_PREFIX = "gitdir: "
"""Precedes the path in a `.git` file. The files `commondir` and `gitdir` have no prefix."""

_PROTECTED_PATH_REGEX = r"""(?sx) (.*\.git | .*/(?:modules|worktrees)/.+)
    / (?:hooks | config | config\.worktree | commondir | gitdir)"""
_CODE_FILE_NAMES = ("hooks", "config", "config.worktree", "commondir")
_CONFIG_SUFFIX_BY_VARIABLE = {
    "XDG_CONFIG_HOME": "/git/config",
    "GIT_CONFIG_GLOBAL": "",
    "GIT_CONFIG_SYSTEM": "",
}


class RepositoryPaths:
    def __init__(self, worktree: str, git_directory: str) -> None:
        self.worktree = worktree
        self.git_directory = git_directory


def parse_pointer(content: bytes, prefix: str = "") -> str | None:
    """Return the path in a pointer file as it is written, or None if the content is invalid."""
    text = os.fsdecode(content).rstrip("\r\n")
    if not text.startswith(prefix) or text == prefix or "\0" in text:
        return None
    return text[len(prefix) :]


def resolve_pointer_file(path: str, prefix: str = "") -> str | None:
    """Return the real path that the pointer file names, or None if it is missing or invalid."""
    target = _join_pointer_file(path, prefix)
    return None if target is None else os.path.realpath(target)


def find_git_directory(worktree: str) -> str | None:
    """Return `worktree`/.git if it is a directory, or else the directory that it points to."""
    dot_git = os.path.join(worktree, ".git")
    return dot_git if os.path.isdir(dot_git) else resolve_pointer_file(dot_git, GITDIR_PREFIX)


def find_common_directory(git_directory: str) -> str:
    """Return the directory with the objects, refs and config. A linked worktree shares them."""
    return resolve_pointer_file(f"{git_directory}/commondir") or git_directory


def find_repository(directory: str) -> RepositoryPaths | None:
    """Return the innermost repository whose working tree contains `directory`."""
    for worktree in (directory, *iterate_parents(directory)):
        git_directory = find_git_directory(worktree)
        if git_directory:
            return RepositoryPaths(worktree, git_directory)
    return None


def find_repository_directories(workspace: str) -> list[str]:
    """Return the workspace's git directory if it lies outside and points back to the workspace.

    A sandbox can write a `.git` file, but not the pointer back from outside the workspace.
    """
    git_directory = resolve_pointer_file(f"{workspace}/.git", GITDIR_PREFIX)
    if git_directory is None or is_within(git_directory, workspace):
        return []
    common_directory = resolve_pointer_file(f"{git_directory}/commondir")
    if common_directory is None:
        return [git_directory] if _find_configured_worktree(git_directory) == workspace else []
    points_back = resolve_pointer_file(f"{git_directory}/gitdir") == f"{workspace}/.git"
    is_linked = os.path.dirname(git_directory) == f"{common_directory}/worktrees"
    return [common_directory] if points_back and is_linked else []


def find_code_paths(workspace: str, home: str) -> list[str]:
    """Return what the user's git loads, besides the usual names in `.git`. Some may not exist."""
    paths, symlinked_hooks = _find_unresolved_code_paths(workspace, home)
    return _resolve_code_paths(paths | set(map(os.path.realpath, symlinked_hooks)))


def find_code_symlinks(workspace: str, home: str) -> set[str]:
    """Return each symlink that git follows to reach one of `find_code_paths`."""
    paths, symlinked_hooks = _find_unresolved_code_paths(workspace, home)
    return {link for path in paths | symlinked_hooks for link, _ in iterate_symlinks(path)}


def find_discovery_paths(worktree: str) -> set[str]:
    """Return the git directories of `worktree`, and each symlink that leads to them.

    They may not exist. A write to one could select another repository.
    """
    dot_git = f"{worktree}/.git"
    git_directory = _join_pointer_file(dot_git, GITDIR_PREFIX) or dot_git
    directories = {git_directory, _join_pointer_file(f"{git_directory}/commondir") or git_directory}
    links = {link for path in directories for link, _ in iterate_symlinks(path)}
    return links | set(map(os.path.realpath, directories))


def _join_pointer_file(path: str, prefix: str = "") -> str | None:
    """Like `resolve_pointer_file`, but the result keeps its symlinks."""
    target = parse_pointer(read_file(path) or b"", prefix)
    return None if target is None else os.path.join(os.path.dirname(path), target)


def _find_unresolved_code_paths(workspace: str, home: str) -> tuple[set[str], set[str]]:
    """Return the paths that git's config and hook managers name, and the symlinked hooks."""
    global_configs = _list_global_configs(home)
    paths = {path for path in global_configs if os.path.exists(path) or is_within(path, workspace)}
    symlinked_hooks: set[str] = set()
    for repository in _list_repositories(workspace):
        common_directory = find_common_directory(repository.git_directory)
        is_inside_dot_git = ".git" in os.path.realpath(common_directory).split("/")
        if os.path.isdir(common_directory) and not is_inside_dot_git:
            paths.update(f"{common_directory}/{name}" for name in _CODE_FILE_NAMES)
        included_paths, hooks_directories = _find_references(repository, global_configs, home)
        manager_inputs = _find_manager_inputs(repository, hooks_directories)
        paths.update(included_paths, hooks_directories, manager_inputs)
        for directory in (f"{common_directory}/hooks", *hooks_directories, *manager_inputs):
            symlinked_hooks.update(_find_symlinked_hooks(directory))
    return paths, symlinked_hooks


def find_hook_manager_paths(workspace: str, home: str) -> list[str]:
    """Return the subset of `find_code_paths` that an installed hook manager runs."""
    global_configs = _list_global_configs(home)
    paths: set[str] = set()
    for repository in _list_repositories(workspace):
        _, hooks_directories = _find_references(repository, global_configs, home)
        paths.update(_find_manager_inputs(repository, hooks_directories))
    return _resolve_code_paths(paths)


def get_owning_repository(path: str) -> str | None:
    """Return the git directory or `.git` file that a hook, config or pointer file belongs to."""
    if path.endswith("/.git"):
        return path
    match = re.fullmatch(_PROTECTED_PATH_REGEX, path)
    return match[1] if match else None


def read_settings(config_path: str) -> list[Setting]:
    """Return the settings in one config file, without following its includes."""
    content = read_file(os.path.realpath(config_path)) or b""
    return [setting for setting in parse_config(content) if "\0" not in setting.value]


def _resolve_path(directory: str, path: str) -> str:
    return os.path.realpath(os.path.join(directory, path))


def _find_configured_worktree(git_directory: str) -> str | None:
    """Return the real path of `core.worktree`, or None if it is unset."""
    for setting in reversed(read_settings(f"{git_directory}/config")):
        if setting.key == "core.worktree":
            return _resolve_path(git_directory, setting.value)
    return None


def _find_submodules(modules_directory: str) -> Iterator[RepositoryPaths]:
    for name in list_names(modules_directory):
        directory = f"{modules_directory}/{name}"
        if os.path.islink(directory):
            continue
        if not os.path.isfile(f"{directory}/config"):  # A submodule's name may contain slashes.
            yield from _find_submodules(directory)
            continue
        worktree = _find_configured_worktree(directory) or os.path.realpath(directory)
        yield RepositoryPaths(worktree, directory)
        yield from _find_submodules(f"{directory}/modules")


def _list_repositories(workspace: str) -> list[RepositoryPaths]:
    main = find_repository(workspace) or RepositoryPaths(workspace, f"{workspace}/.git")
    return [main, *_find_submodules(f"{main.git_directory}/modules")]


def _list_global_configs(home: str) -> list[str]:
    """The defaults are always included, since the user's other shells may lack the variables."""
    paths = [f"{home}/.gitconfig", f"{home}/.config/git/config", "/etc/gitconfig"]
    for variable, suffix in _CONFIG_SUFFIX_BY_VARIABLE.items():
        if os.environ.get(variable):
            paths.append(os.path.abspath(os.environ[variable] + suffix))
    return paths


def _resolve_code_paths(paths: set[str]) -> list[str]:
    paths = {resolve(path) for path in paths for resolve in (os.path.normpath, os.path.realpath)}
    return sorted(path for path in paths if not is_within(path, "/dev"))


def _find_references(
    repository: RepositoryPaths, global_configs: list[str], home: str
) -> tuple[list[str], list[str]]:
    """Return the included config files, and the values of `core.hooksPath`.

    The conditions of includes are ignored, since a checkout can make one true.
    """
    pending_configs = [
        *global_configs,
        f"{find_common_directory(repository.git_directory)}/config",
        f"{repository.git_directory}/config.worktree",
    ]
    visited_configs: set[str] = set()
    included_paths, hooks_directories = [], []
    while pending_configs:
        config_path = pending_configs.pop()
        if os.path.realpath(config_path) in visited_configs:
            continue
        visited_configs.add(os.path.realpath(config_path))
        for setting in read_settings(config_path):
            path = home + setting.value[1:] if setting.value.startswith("~/") else setting.value
            if path and setting.key == "core.hookspath":
                hooks_directories.append(os.path.normpath(os.path.join(repository.worktree, path)))
            elif path and re.fullmatch(r"(?s)include(?:if\..*)?\.path", setting.key):
                included_paths.append(os.path.join(os.path.dirname(config_path), path))
                pending_configs.append(included_paths[-1])
    return included_paths, hooks_directories


def _find_manager_inputs(repository: RepositoryPaths, hooks_directories: list[str]) -> list[str]:
    default_directory = f"{find_common_directory(repository.git_directory)}/hooks"
    return [
        path
        for directory in (default_directory, *hooks_directories)
        for path in find_manager_inputs(directory, repository.worktree)
    ]


def _find_symlinked_hooks(hooks_directory: str) -> list[str]:
    """Return the symlinks among `hooks_directory` and its entries."""
    paths = [
        hooks_directory,
        *(f"{hooks_directory}/{name}" for name in list_names(hooks_directory)),
    ]
    return [path for path in paths if os.path.islink(path)]
