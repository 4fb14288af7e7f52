"""Find the paths that deny rules match in the granted trees, and the masks that they require."""

from __future__ import annotations

import errno
import os
import stat

from seamkit.providers.portable.fs.nofollow import PATH_MISSING_ERRNOS
from seamkit.providers.portable.git.index import is_tracked_unchanged
from seamkit.providers.portable.git.repository import get_owning_repository
from seamkit.providers.portable.path_rules import DirectoryRuleSet, PathRuleSet
from seamkit.providers.portable.paths import (
    add_trailing_slash,
    is_within,
    is_within_any,
    iterate_parents,
)
from seamkit.providers.portable.protocol.messages.masks import MaskMessage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container, Iterable, Iterator, Mapping
    from typing import Final, Literal

    from seamkit.providers.portable.path_rules import CompiledPathRule, PathRuleMessage

    MaskKind = Literal["hidden", "read-only", "pinned"]

HIDDEN: Final = "hidden"
READ_ONLY: Final = "read-only"
PINNED: Final = "pinned"
"""A bind mount of a path onto itself, so that the path cannot be renamed or removed."""

_STRICTNESS = {PINNED: 0, READ_ONLY: 1, HIDDEN: 2}
_VIRTUAL_DIRECTORIES = ("/dev/", "/proc/", "/sys/")
_SYSTEM_DIRECTORIES = (
    *("/bin", "/dev", "/etc", "/lib", "/lib32", "/lib64"),
    *("/proc", "/sbin", "/sys", "/usr"),
)


def find_required_masks(
    rules: Iterable[PathRuleMessage], roots: Iterable[str]
) -> list[MaskMessage]:
    """Return the masks that `rules` require below `roots`, in mount order."""
    scan = _UnprivilegedScan(rule for rule in rules if rule["scope"] == "processes")
    scan.add_roots(roots)
    return scan.get_masks()


class RuleMatch:
    """The rules that match one topmost path, and the type of that path."""

    def __init__(self, rules: list[CompiledPathRule], is_directory: bool, is_symlink: bool) -> None:
        self.rules = rules
        self.is_directory = is_directory
        self.is_symlink = is_symlink
        self.hides = any(rule.hides for rule in rules)
        self.kind: MaskKind = HIDDEN if self.hides else READ_ONLY
        self.pinned_parent_count = max(rule.pins for rule in rules)
        self.rule_name = max(rules, key=lambda rule: rule.hides).name
        """Of the strictest rule."""
        self.only_protects_git = all(rule.protects_git for rule in rules)


class MaskScan:
    """A walk of the granted trees that descends only where a rule can match."""

    def __init__(self, rules: Iterable[PathRuleMessage]) -> None:
        self.rule_set = PathRuleSet.from_messages(rules, resolve_base=True)
        self.roots: list[str] = []
        self.matches: dict[str, RuleMatch] = {}
        self.exempt_paths: set[str] = set()
        """Directories and unchanged tracked files that match an `exempts_tracked_files` rule."""
        self.unreadable_directories: set[str] = set()

    def add_roots(self, roots: Iterable[str]) -> None:
        for root in sorted(set(roots).difference(self.roots)):
            if not is_within_any(root, self.roots):
                self.roots = [other for other in self.roots if not is_within(other, root)] + [root]
                self.scan_root(root)

    def scan_root(self, root: str) -> None:
        self.scan_path(root, self.rule_set)

    def scan_path(self, path: str, rule_set: PathRuleSet) -> None:
        """Record the matches at and below `path`."""
        try:
            mode = os.lstat(path).st_mode
        except OSError as error:
            if error.errno not in PATH_MISSING_ERRNOS and path not in self.roots:
                self.unreadable_directories.add(os.path.dirname(path))
            return
        is_directory = stat.S_ISDIR(mode)
        match = self._match_path(path, rule_set, is_directory, stat.S_ISLNK(mode))
        if not is_directory or (match and match.hides):
            return
        directory = add_trailing_slash(path)
        rules = DirectoryRuleSet(rule_set.rules, directory)
        pending = [(directory, rules.enter_read_only_directory(directory) if match else rules)]
        while pending:
            directory, rules = pending.pop()
            if rules.rules and directory not in _VIRTUAL_DIRECTORIES:
                pending += self._scan_directory(directory, rules)

    def get_masks(self, excluded_paths: Container[str] = ()) -> list[MaskMessage]:
        """Return the masks of the results other than `excluded_paths`, parents first."""
        masks: dict[str, MaskMessage] = {}
        for mask in self._iterate_candidates(excluded_paths):
            previous = masks.get(mask["path"])
            if previous is None or _STRICTNESS[mask["kind"]] > _STRICTNESS[previous["kind"]]:
                masks[mask["path"]] = mask
        return [masks[path] for path in sorted(masks) if not _is_redundant(masks[path], masks)]

    def get_maskable_target(self, symlink: str) -> str | None:
        """Return the target of a matching symlink, if it may be masked. It may not exist yet."""
        target = os.path.realpath(symlink)
        if symlink.endswith("/.git") or "/.git/" in target + "/" or get_owning_repository(target):
            return None  # Git must write there.
        root = next((root for root in self.roots if is_within(target, root)), None)
        if root is None or target == root or is_within(symlink, target):
            return None
        is_same_root = is_within(symlink, root) and root != "/"
        return target if is_same_root or not is_within_any(target, _SYSTEM_DIRECTORIES) else None

    def before_listing(self, directory: str, rules: DirectoryRuleSet) -> None:
        """Hook for subclasses. Raising `OSError` marks `directory` as unreadable."""

    def before_exempting(self, path: str) -> None:
        """Hook for subclasses, called before the content of `path` is compared with the index."""

    def _scan_directory(
        self, directory: str, rules: DirectoryRuleSet
    ) -> list[tuple[str, DirectoryRuleSet]]:
        """Match the entries of `directory`. Return the subdirectories to scan, with their rules."""
        try:
            self.before_listing(directory, rules)
            with os.scandir(directory) as listing:
                entries = list(listing)
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
            matches = self._match_entries(entries, rules)
        except OSError as error:
            if error.errno not in PATH_MISSING_ERRNOS:
                self.unreadable_directories.add(directory[:-1] or "/")
            return []
        subdirectories = []
        for name in names:
            path = f"{directory}{name}/"
            if name not in matches:
                subdirectories.append((path, rules.enter_directory(path)))
            elif not matches[name].hides:
                subdirectories.append((path, rules.enter_read_only_directory(path)))
        return subdirectories

    def _match_entries(
        self, entries: list[os.DirEntry[str]], rules: DirectoryRuleSet
    ) -> dict[str, RuleMatch]:
        joined_names = "/".join([entry.name for entry in entries])
        literals = [literal for literal in rules.literals if literal in joined_names]
        matches: dict[str, RuleMatch] = {}
        if not literals:
            return matches
        for entry in {entry for literal in literals for entry in entries if literal in entry.name}:
            candidates = PathRuleSet([rule for rule in rules.rules if rule.literal in entry.name])
            is_directory = entry.is_dir(follow_symlinks=False)
            match = self._match_path(entry.path, candidates, is_directory, entry.is_symlink())
            if match:
                matches[entry.name] = match
        return matches

    def _match_path(
        self, path: str, rule_set: PathRuleSet, is_directory: bool, is_symlink: bool
    ) -> RuleMatch | None:
        """Record and return the match at `path`, if there is one."""
        links_to_directory = is_symlink and os.path.isdir(path)
        if links_to_directory:
            rules = rule_set.match_any_type(path)
        else:
            rules = rule_set.match(path, is_directory)
        if any(rule.exempts_tracked_files for rule in rules) and (
            is_directory or links_to_directory or self._is_tracked_unchanged(path, is_symlink)
        ):
            self.exempt_paths.add(path)
            rules = [rule for rule in rules if not rule.exempts_tracked_files]
        if not rules:
            return None
        match = self.matches[path] = RuleMatch(rules, is_directory, is_symlink)
        return match

    def _is_tracked_unchanged(self, path: str, is_symlink: bool) -> bool:
        real_path = os.path.realpath(path) if is_symlink else path
        self.before_exempting(real_path)
        return is_tracked_unchanged(real_path)

    def _iterate_candidates(self, excluded_paths: Container[str]) -> Iterator[MaskMessage]:
        for path, match in self.matches.items():
            if path in excluded_paths:
                continue
            yield from self._pin_parents(path, match.pinned_parent_count)
            if not match.is_symlink:
                yield MaskMessage(path=path, kind=match.kind, is_directory=match.is_directory)
                continue
            target = self.get_maskable_target(path)
            if target and os.path.exists(target):
                yield MaskMessage(path=target, kind=match.kind, is_directory=os.path.isdir(target))
                yield from self._pin_parents(target, target.count("/"))
        # Under write rules alone an unreadable directory has no secret. It is scanned on a chmod.
        is_strict = any(rule.hides or rule.protects_git for rule in self.rule_set.rules)
        for path in self.unreadable_directories if is_strict else ():
            if path not in excluded_paths and _can_be_entered(path):
                yield MaskMessage(path=path, kind=HIDDEN, is_directory=True)

    def _pin_parents(self, path: str, count: int) -> Iterator[MaskMessage]:
        for _, parent in zip(range(count), iterate_parents(path)):
            if parent in self.roots or not is_within_any(parent, self.roots):
                return
            yield MaskMessage(path=parent, kind=PINNED, is_directory=True)


class _UnprivilegedScan(MaskScan):
    """Root can list any directory. A container's worker cannot, and the two scans must agree."""

    def before_listing(self, directory: str, rules: DirectoryRuleSet) -> None:
        if not os.stat(directory).st_mode & stat.S_IRUSR:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), directory)


def _can_be_entered(directory: str) -> bool:
    """Return whether a process can enter `directory`, if necessary after a chmod."""
    try:
        return os.geteuid() in (0, os.lstat(directory).st_uid) or os.access(directory, os.X_OK)
    except OSError as error:
        return error.errno not in PATH_MISSING_ERRNOS


def _is_redundant(mask: MaskMessage, masks: Mapping[str, MaskMessage]) -> bool:
    """Return whether the mask of a parent directory is at least as strict as `mask`."""
    kinds = {masks[parent]["kind"] for parent in iterate_parents(mask["path"]) if parent in masks}
    return HIDDEN in kinds or (READ_ONLY in kinds and mask["kind"] != HIDDEN)
