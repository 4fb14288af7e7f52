"""Reading the state of selected paths of a tree. The cost follows the selection, not the tree."""

from __future__ import annotations

import errno
import os
import stat
import time

from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    read_version,
)
from seamkit.providers.portable.archive.packer import pack_paths
from seamkit.providers.portable.archive.records import (
    MAX_DEPTH,
    MAX_PATH_LENGTH,
    is_within_limits,
    join_into_chunks,
)
from seamkit.providers.portable.archive.root_directory import RootDirectory, list_path_prefixes
from seamkit.providers.portable.archive.stat_signatures import (
    ABSENT_SIGNATURE,
    UNKNOWN_SIGNATURE,
    get_size,
    get_unread_version,
    make_signature,
)
from seamkit.providers.portable.fs.nofollow import PATH_MISSING_ERRNOS
from seamkit.providers.portable.fs.regular_files import create_os_error
from seamkit.providers.portable.git.gitignore import IgnoreRules

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping

    PathState = tuple[str, str]
    """`(stat_signature, version)`. A plain tuple, since there is one per file."""

MAX_INLINE_SIZE = 128 << 10
MAX_INLINE_COUNT = 32
"""Content within both limits is sent in the same message as the list of its paths."""

_MAX_NAME_LENGTH = 1024


def open_root(path: str) -> tuple[RootDirectory, int]:
    """Return the open directory and its inode. Raise `FileNotFoundError` if it was removed."""
    try:
        root = RootDirectory(path)
    except NotADirectoryError:
        raise create_os_error(errno.ENOENT, path) from None
    status = os.fstat(root.get_directory_fd(""))
    if not status.st_nlink:  # A deleted directory can still be mounted.
        root.close()
        raise create_os_error(errno.ENOENT, path)
    return root, status.st_ino


def list_subtrees(
    root: RootDirectory, subtrees: Iterable[str], should_enter: Callable[[str], bool]
) -> dict[str, str]:
    """Return the stat signature of each existing path in `subtrees`, parents first.

    A directory is listed, but not entered, if it is called `.git` or `should_enter` is false.
    """
    scan_time_ns = time.time_ns()
    signatures = {}
    for subtree in subtrees:
        if subtree:
            signature = _read_signature(root, subtree, scan_time_ns)
            if signature:
                signatures[subtree] = signature
            if get_unread_version(signature) != DIRECTORY_VERSION:
                continue
        stack = [subtree]
        while stack:
            directory = stack.pop()
            if directory and (
                directory.rpartition("/")[2] == ".git" or not should_enter(directory)
            ):
                continue
            try:
                stack += _list_directory(root, directory, scan_time_ns, signatures)
            except OSError as error:
                if not directory:
                    raise
                if error.errno in PATH_MISSING_ERRNOS:
                    del signatures[directory]
                else:
                    signatures[directory] = UNKNOWN_SIGNATURE
    return signatures


def inspect_paths(
    root: RootDirectory, known_states: Mapping[str, PathState]
) -> Iterator[PathState]:
    """Yield the current state of each path in `known_states`.

    A file is hashed only if its signature differs and its known version is that of a file.
    """
    scan_time_ns = time.time_ns()
    for path, (known_signature, known_version) in known_states.items():
        signature = _read_signature(root, path, scan_time_ns)
        version = get_unread_version(signature)
        if ":" in version and ":" in known_version:
            version = known_version if signature == known_signature else read_version(root, path)
        yield signature, version


def pack_small_changes(
    root: RootDirectory, known_states: Mapping[str, PathState], states: Mapping[str, PathState]
) -> bytes:
    """Return an archive of the paths whose version changed, or b"" if it would not be small."""
    signatures = {
        path: signature
        for path, (signature, version) in states.items()
        if version not in (known_states[path][1], ABSENT_VERSION)
    }
    if not is_small_transfer(signatures):
        return b""
    archive = b"".join(join_into_chunks(pack_paths(root, sorted(signatures))))
    return archive if len(archive) <= 4 * MAX_INLINE_SIZE else b""  # A file may have grown.


def is_small_transfer(signatures: Mapping[str, str]) -> bool:
    return (
        len(signatures) <= MAX_INLINE_COUNT
        and sum(map(get_size, signatures.values())) <= MAX_INLINE_SIZE
    )


def find_ignored_paths(root: RootDirectory, paths: Iterable[str]) -> Iterator[str]:
    """Yield those of `paths` that git ignores. The path of a directory ends in "/"."""
    rules_by_directory: dict[str, IgnoreRules | None] = {"": _enter(root, "", IgnoreRules())}
    for path in paths:
        stripped_path = path.rstrip("/")
        directory = stripped_path.rpartition("/")[0]
        if directory not in rules_by_directory:
            for prefix in list_path_prefixes(directory):
                if prefix not in rules_by_directory:
                    parent_rules = rules_by_directory[prefix.rpartition("/")[0]]
                    rules_by_directory[prefix] = parent_rules and _enter(root, prefix, parent_rules)
        rules = rules_by_directory[directory]
        if not rules or rules.match(root.get_absolute_path(stripped_path), path.endswith("/")):
            yield stripped_path


def _enter(root: RootDirectory, directory: str, rules: IgnoreRules) -> IgnoreRules | None:
    """Return the rules inside `directory`, or None if `rules` ignore it."""
    absolute_path = root.get_absolute_path(directory)
    if rules.match(absolute_path, True):
        return None
    names = [name for name in (".git", ".gitignore") if os.path.lexists(f"{absolute_path}/{name}")]
    return rules.enter_directory(absolute_path, names)


def _read_signature(root: RootDirectory, path: str, scan_time_ns: int) -> str:
    try:
        status = root.lstat(path)
    except OSError:
        return UNKNOWN_SIGNATURE
    return make_signature(status, scan_time_ns) if status else ABSENT_SIGNATURE


def _list_directory(
    root: RootDirectory, directory: str, scan_time_ns: int, signatures: dict[str, str]
) -> list[str]:
    """Add the members of `directory` to `signatures`, and return its subdirectories."""
    prefix = directory + "/" if directory else ""
    subdirectories = []
    fd = os.open(".", os.O_RDONLY, dir_fd=root.get_directory_fd(directory))
    try:
        names = os.listdir(fd)
        is_near_limit = (
            prefix.count("/") >= MAX_DEPTH or 4 * len(prefix) > MAX_PATH_LENGTH - _MAX_NAME_LENGTH
        )
        if is_near_limit and not all(is_within_limits(prefix + name) for name in names):
            raise create_os_error(errno.ENAMETOOLONG, directory)
        for name in names:
            path = prefix + name
            try:
                status = os.lstat(name, dir_fd=fd)
            except FileNotFoundError:
                continue
            except OSError:
                signatures[path] = UNKNOWN_SIGNATURE
                continue
            signatures[path] = make_signature(status, scan_time_ns)
            if stat.S_ISDIR(status.st_mode):
                subdirectories.append(path)
    finally:
        os.close(fd)
    return subdirectories
