"""The paths in the host's workspace from which the host's git, or a hook manager, runs code."""

import os
from collections.abc import Iterable

from seamkit.providers.portable.git.repository import (
    find_code_paths,
    find_code_symlinks,
    find_common_directory,
    find_discovery_paths,
    find_repository,
)
from seamkit.providers.portable.paths import is_within

type _Signature = tuple[int, int, int] | None


class GitCodePaths:
    """Every `path` parameter is relative to `root`. Case is ignored on every file system."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._working_trees = {root}
        self._folded_paths: list[str] = []
        self._source_signatures: dict[str, _Signature] = {}
        """Of the files and directories that the result depends on."""

    def add_working_trees(self, paths: Iterable[str]) -> None:
        """Make `refresh` include the repositories of those of `paths` that have a `.git`."""
        for path in paths:
            working_tree = f"{self._root}/{path}"
            if (
                working_tree not in self._working_trees
                and os.path.lexists(f"{working_tree}/.git")
                and os.path.realpath(working_tree) == working_tree
            ):
                self._working_trees.add(working_tree)
                self._source_signatures = {}

    def refresh(self) -> None:
        """Read the host's git config again, if it or a hook has changed."""
        signatures = self._source_signatures
        if signatures and all(_read_signature(path) == signatures[path] for path in signatures):
            return
        home = os.path.expanduser("~")
        sources = {path for tree in self._working_trees for path in _list_sources(tree, home)}
        signatures = {path: _read_signature(path) for path in sources}
        code_paths: set[str] = set()
        indirect_paths: set[str] = set()
        for working_tree in self._working_trees:
            code_paths.update(find_code_paths(working_tree, home))
            indirect_paths |= find_code_symlinks(working_tree, home)
            indirect_paths |= find_discovery_paths(working_tree)
        indirect_paths = {path for path in indirect_paths if path.startswith(f"{self._root}/")}
        code_paths.update(filter(os.path.islink, indirect_paths))
        # The signature of a git directory changes with every commit, so it is not a source.
        self._folded_paths = [path.casefold() for path in code_paths | indirect_paths]
        self._source_signatures = {path: _read_signature(path) for path in code_paths} | signatures

    def covers_path(self, path: str) -> bool:
        host_path = f"{self._root}/{path}".casefold()
        return any(is_within(host_path, code_path) for code_path in self._folded_paths)

    def has_path_below(self, path: str) -> bool:
        prefix = f"{self._root}/{path}/".casefold()
        return any(code_path.startswith(prefix) for code_path in self._folded_paths)


def _list_sources(working_tree: str, home: str) -> list[str]:
    repository = find_repository(working_tree)
    git_directory = repository.git_directory if repository else f"{working_tree}/.git"
    common_directory = find_common_directory(git_directory)
    config_home = os.environ.get("XDG_CONFIG_HOME") or f"{home}/.config"
    return [
        os.environ.get("GIT_CONFIG_GLOBAL") or f"{home}/.gitconfig",
        f"{config_home}/git/config",
        f"{working_tree}/.git/config",
        f"{git_directory}/config.worktree",
        f"{git_directory}/modules",
        f"{common_directory}/config",
        f"{common_directory}/hooks",
        *_list_submodule_sources(f"{git_directory}/modules"),
    ]


def _list_submodule_sources(modules_directory: str) -> list[str]:
    sources = []
    for directory, subdirectories, names in os.walk(modules_directory):
        if "config" in names:
            sources += [f"{directory}/{name}" for name in ("config", "hooks", "modules")]
            subdirectories[:] = [name for name in subdirectories if name == "modules"]
    return sources


def _read_signature(path: str) -> _Signature:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size
