"""The synchronized state of a repository, as a mapping of strings. An absent key has the value "".

HEAD, refs/...       an object ID, or "ref: <target>"
refs/stash           a line "<object ID> <message>" for each stash, oldest first
MERGE_HEAD, ...      the content of the file
rebase-merge, ...    `IN_PROGRESS` if the directory exists
config/<key>         the values of a setting, one on each line
index/<name>         see `StagedEntries.entries`
skip-worktree/<name> `FLAG_SET` if the entry has that flag
"""

from __future__ import annotations

import os
import re
import stat

from seamkit.providers.portable.fs.nofollow import read_file
from seamkit.providers.portable.git.config import parse_config, remove_url_credentials
from seamkit.providers.portable.git.index import MAX_INDEX_SIZE, InvalidIndexError
from seamkit.providers.portable.git.staged import StagedEntries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Callable, Tuple

    Signature = Tuple[int, int, int, int]

HEAD, STASH, SHALLOW = "HEAD", "refs/stash", "shallow"
OBJECT_FORMAT = "config/extensions.objectformat"
SYMBOLIC_PREFIX = "ref: "
CONFIG_PREFIX, INDEX_PREFIX, SKIP_WORKTREE_PREFIX = "config/", "index/", "skip-worktree/"
REF_PREFIXES = ("refs/heads/", "refs/tags/", "refs/remotes/")
HOST_REF_PREFIX = "refs/seamkit/host/"
"""In the sandbox, the host's values of the refs that have diverged."""
COMMIT_FILES = ("MERGE_HEAD", "CHERRY_PICK_HEAD", "REVERT_HEAD", "ORIG_HEAD")
MESSAGE_FILES = ("MERGE_MSG", "MERGE_MODE", "SQUASH_MSG")
OPERATION_DIRECTORIES = ("rebase-merge", "rebase-apply", "sequencer")
IN_PROGRESS, FLAG_SET, UNSAFE_SETTING = "in progress", "set", "(unsafe)"
OBJECT_ID_REGEX = r"(?:[0-9a-f]{64}|[0-9a-f]{40})"
SETTING_KEY_REGEX = (
    r"(?!.*://)(?:branch\..+\.(?:remote|pushremote|merge|rebase)|remote\..+\.(?:url|fetch)"
    r"|submodule\..+\.(?:url|active))"
)

_READ_PREFIXES = (*REF_PREFIXES, HOST_REF_PREFIX, STASH)
_REQUIRED_PATHS = ("config", "objects", "refs")
_PERMANENT_PATHS = ("packed-refs", "logs", "refs/heads", "reftable")
"""Git never removes these once they exist."""


class GitCommandError(Exception):
    """Git failed, or the repository is corrupt."""


class RepositoryLost(Exception):
    """The git directory was removed, or its removal is in progress."""


class StateReader:
    """Keeps `values` current. If no file changed, that costs one `lstat` for each.

    Args:
        run_git: Takes git's arguments and returns its stdout. Raises `GitCommandError`.
    """

    def __init__(self, gitdir: str, common_directory: str, run_git: Callable[..., bytes]) -> None:
        self.gitdir = gitdir
        self.common_directory = common_directory
        self.run_git = run_git
        self.values: dict[str, str] = {}
        self.changed_keys: set[str] = set()
        """Accumulates until the caller clears it."""
        self.staged = StagedEntries(run_git)
        self._metadata: dict[str, str] = {}
        self._signatures: dict[str, Signature | None] = {}
        self._index_signature: Signature | None = None
        self._expected_paths = set(_REQUIRED_PATHS)

    @property
    def uses_reftable(self) -> bool:
        return "reftable" in self._expected_paths

    def refresh(self) -> None:
        """Raise `RepositoryLost`, `GitCommandError` or `OSError` if the state is unreadable."""
        self._require_intact()
        try:
            self._refresh_metadata()
            self._refresh_index()
        finally:
            self._require_intact()

    def get_file_path(self, key: str) -> str:
        return f"{self.common_directory if key == SHALLOW else self.gitdir}/{key}"

    def _require_intact(self) -> None:
        for name in (*_REQUIRED_PATHS, *_PERMANENT_PATHS):
            if os.path.lexists(f"{self.common_directory}/{name}"):
                self._expected_paths.add(name)
            elif name in self._expected_paths:
                raise RepositoryLost(name)
        if not os.path.lexists(f"{self.gitdir}/{HEAD}"):
            raise RepositoryLost(HEAD)

    def _set_value(self, key: str, value: str) -> None:
        if self.values.get(key, "") != value:
            self.changed_keys.add(key)
            if value:
                self.values[key] = value
            else:
                del self.values[key]

    def _refresh_metadata(self) -> None:
        ref_paths = list(_list_files(f"{self.common_directory}/refs", "refs/"))
        signatures = {path: _get_signature(path) for path in (*ref_paths, *self._list_inputs())}
        if signatures == self._signatures:
            return
        metadata = self._read_reftable() if self.uses_reftable else self._read_refs(ref_paths)
        metadata.update(self._read_settings())
        for key in (*COMMIT_FILES, *MESSAGE_FILES, SHALLOW):
            metadata[key] = _read_text(self.get_file_path(key))
        for key in OPERATION_DIRECTORIES:
            metadata[key] = IN_PROGRESS if os.path.isdir(self.get_file_path(key)) else ""
        for key in {key for key, _ in metadata.items() ^ self._metadata.items()}:
            self._set_value(key, metadata.get(key, ""))
        self._metadata, self._signatures = metadata, signatures

    def _list_inputs(self) -> Iterator[str]:
        for name in ("packed-refs", "config", f"logs/{STASH}", "reftable/tables.list", SHALLOW):
            yield f"{self.common_directory}/{name}"
        for name in (HEAD, "reftable/tables.list", *COMMIT_FILES, *MESSAGE_FILES):
            yield f"{self.gitdir}/{name}"
        yield from map(self.get_file_path, OPERATION_DIRECTORIES)

    def _read_refs(self, ref_paths: list[str]) -> dict[str, str]:
        # `git pack-refs` writes the packed refs before it removes the loose ones.
        prefix_length = len(self.common_directory) + 1
        loose_refs = {path[prefix_length:]: _read_text(path).strip() for path in ref_paths}
        packed_text = _read_text(f"{self.common_directory}/packed-refs")
        packed_refs = re.findall(r"(?m)^([0-9a-f]+) (refs/.+)$", packed_text)
        refs = {name: value for value, name in packed_refs if name.startswith(_READ_PREFIXES)}
        refs.update((name, value) for name, value in loose_refs.items() if value)
        refs[HEAD] = _read_text(f"{self.gitdir}/{HEAD}").strip()
        for name in (HEAD, *loose_refs):
            # An empty ref file is what a crash leaves, and is not a deletion.
            if not loose_refs.get(name, refs.get(name)) and os.path.lexists(
                f"{self.common_directory}/{name}"
            ):
                raise GitCommandError(f"the ref {name!r} is corrupt")
        if STASH in refs:
            log = _read_text(f"{self.common_directory}/logs/{STASH}")
            entries = re.findall(r"(?m)^[0-9a-f]+ ([0-9a-f]+) [^\t\n]*\t?(.*)$", log)
            refs[STASH] = "\n".join(map(" ".join, entries or [(refs[STASH], "")]))
        return refs

    def _read_reftable(self) -> dict[str, str]:
        listing = self.run_git(
            "for-each-ref", "--format=%(refname) %(objectname) %(symref)", *_READ_PREFIXES
        )
        refs = {
            name: SYMBOLIC_PREFIX + target if target else object_id
            for name, object_id, target in re.findall(r"(.+) (.+) (.*)", os.fsdecode(listing))
        }
        try:
            refs[HEAD] = SYMBOLIC_PREFIX + os.fsdecode(self.run_git("symbolic-ref", HEAD)).strip()
        except GitCommandError:
            refs[HEAD] = os.fsdecode(self.run_git("rev-parse", "--verify", HEAD)).strip()
        if STASH in refs:
            log = self.run_git("log", "-g", "--no-show-signature", "--format=%H %gs", STASH, "--")
            refs[STASH] = "\n".join(reversed(os.fsdecode(log).split("\n")[:-1]))
        return refs

    def _read_settings(self) -> dict[str, str]:
        settings: dict[str, list[str]] = {}
        for setting in parse_config(os.fsencode(_read_text(f"{self.common_directory}/config"))):
            if not setting.name:
                raise GitCommandError("the repository's config is not valid")
            is_format = CONFIG_PREFIX + setting.key == OBJECT_FORMAT
            if is_format or re.fullmatch(SETTING_KEY_REGEX, setting.key):
                value = setting.value if setting.is_harmless else UNSAFE_SETTING
                if setting.name.endswith(("url", "remote")):
                    value = remove_url_credentials(value)
                settings.setdefault(CONFIG_PREFIX + setting.key, []).append(value)
        return {key: "\n".join(values) for key, values in settings.items()}

    def _refresh_index(self) -> None:
        """A missing index is not a change, since git never removes it."""
        path = f"{self.gitdir}/index"
        signature = _get_signature(path)
        if signature is None or signature == self._index_signature:
            return
        try:
            names = self.staged.update(read_file(path, MAX_INDEX_SIZE) or b"")
        except InvalidIndexError as error:
            raise GitCommandError(f"the index is corrupt: {error}") from None
        for name in names:
            self._set_value(INDEX_PREFIX + name, self.staged.entries.get(name, ""))
            is_skipped = name in self.staged.skip_worktree_names
            self._set_value(SKIP_WORKTREE_PREFIX + name, FLAG_SET if is_skipped else "")
        self._index_signature = signature


def _get_signature(path: str) -> Signature | None:
    try:
        status = os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read_text(path: str) -> str:
    """Return "" for a missing file. An unreadable one raises, so that it is not a deletion."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, NotADirectoryError):
        return ""
    try:
        status = os.fstat(fd)
        return os.fsdecode(os.read(fd, status.st_size)) if stat.S_ISREG(status.st_mode) else ""
    finally:
        os.close(fd)


def _list_files(directory: str, ref_prefix: str) -> Iterator[str]:
    """Yield the paths of the synchronized loose refs whose names start with `ref_prefix`."""
    try:
        entries = list(os.scandir(directory))
    except (FileNotFoundError, NotADirectoryError):
        return
    for entry in entries:
        name = ref_prefix + entry.name
        if entry.is_dir(follow_symlinks=False):
            if name.startswith(_READ_PREFIXES) or f"{name}/" in (*_READ_PREFIXES, "refs/seamkit/"):
                yield from _list_files(entry.path, f"{name}/")
        elif name.startswith(_READ_PREFIXES) and not name.endswith(".lock"):
            yield entry.path
