"""Applies the sync rules to the differences that a replica has. Every method blocks."""

from collections.abc import Mapping
from typing import NamedTuple

from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    UNKNOWN_VERSION,
    is_symlink_version,
)
from seamkit.providers.portable.archive.root_directory import list_path_prefixes
from seamkit.providers.portable.archive.stat_signatures import get_size, get_unread_version
from seamkit.providers.workspace.sync.rules import SyncRules
from seamkit.providers.workspace.sync.tracker import Differences, PathScope


class PullSelection(NamedTuple):
    changes: dict[str, str]
    attribute_paths: list[str]
    held_changes: dict[str, str]
    denying_rules: dict[str, str]
    """The name of the rule for each denied change that is worth a report."""


class HostSelection(NamedTuple):
    signatures: dict[str, str]
    unreadable_paths: list[str]


class ChangeFilter:
    def __init__(
        self, rules: SyncRules, scope: PathScope, base_versions: Mapping[str, str]
    ) -> None:
        self._rules = rules
        self._scope = scope
        self._base_versions = base_versions
        self._host_symlinks: set[str] = set()

    def select_pullable_changes(self, differences: Differences) -> PullSelection:
        selection = PullSelection({}, [], {}, {})
        if not differences.signatures:
            return selection
        rules, base_versions = self._rules, self._base_versions
        # The host may have a new repository that no push has seen.
        parents = {path.rpartition("/")[0] for path in differences.signatures} - {""}
        rules.git_code_paths.add_working_trees(
            {ancestor for parent in parents for ancestor in list_path_prefixes(parent)}
        )
        rules.refresh_git_code_paths()
        for path, version in differences.versions.items():
            if path in rules.exposed_paths:
                continue
            base_version = base_versions.get(path, ABSENT_VERSION)
            if not (rule_name := rules.find_rule_denying_pull(path, base_version, version)):
                changes = selection.held_changes if rules.is_held(path) else selection.changes
                changes[path] = version
            elif get_size(differences.signatures[path]) or not rules.is_hidden(path, True):
                # An empty hidden path may be the mount point of a mask.
                selection.denying_rules[path] = rule_name
        selection.attribute_paths.extend(
            path
            for path in differences.attribute_paths
            if not rules.find_rule_denying_pull(path, base_versions[path], base_versions[path])
            and not rules.is_held(path)
        )
        return selection

    def select_pushable_changes(self, changes: Mapping[str, str]) -> dict[str, str]:
        rules, base_versions = self._rules, self._base_versions
        return {
            path: version
            for path, version in changes.items()
            if not rules.is_hidden(path, (version or base_versions[path]) == DIRECTORY_VERSION)
            and rules.is_push_allowed(path, version)
        }

    def select_pushable_paths(self, signatures: Mapping[str, str]) -> HostSelection:
        """Return which paths in a listing of the whole host replica belong in the copy."""
        rules, selection = self._rules, HostSelection({}, [])
        versions = self.update_listed_symlinks(signatures)
        for (path, signature), version in zip(signatures.items(), versions, strict=True):
            if not version or path not in self._scope:
                continue
            if rules.is_hidden(path, version in (DIRECTORY_VERSION, UNKNOWN_VERSION)):
                continue
            if version == UNKNOWN_VERSION:
                selection.unreadable_paths.append(path)
            elif rules.is_push_allowed(path, version):
                selection.signatures[path] = signature
        return selection

    def select_visible_paths(self, signatures: Mapping[str, str]) -> dict[str, str]:
        return {
            path: signature
            for path, signature in signatures.items()
            if path in self._scope
            and not self._rules.is_hidden(path, get_unread_version(signature) == DIRECTORY_VERSION)
        }

    def is_content_allowed(self, path: str, content: bytes) -> bool:
        rules = self._rules
        return not rules.requires_content_check(path) or rules.is_content_allowed(path, content)

    def update_listed_symlinks(self, signatures: Mapping[str, str]) -> list[str]:
        """Extend the rules from a listing of the whole host replica. Return its unread versions."""
        versions = list(map(get_unread_version, signatures.values()))
        self._host_symlinks = {
            path
            for path, version in zip(signatures, versions, strict=True)
            if is_symlink_version(version)
        }
        self._rules.update_symlinks(self._host_symlinks)
        self._rules.git_code_paths.add_working_trees(
            path.removesuffix("/.git") for path in signatures if path.endswith("/.git")
        )
        return versions

    def add_symlinks(self, paths: list[str]) -> None:
        """Extend the rules. A new symlink can also redirect one that is known already."""
        self._host_symlinks.update(paths)
        self._rules.update_symlinks(self._host_symlinks)
