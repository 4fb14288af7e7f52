"""Which paths of a workspace may be pushed to the sandbox, and which may be pulled to the host."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

from seamkit.capabilities.grant import PathRule
from seamkit.providers.portable.archive.content_versions import (
    ABSENT_VERSION,
    DIRECTORY_VERSION,
    UNKNOWN_VERSION,
    is_symlink_version,
)
from seamkit.providers.portable.backup_names import BACKUP_SUFFIX_REGEX, BackupNames
from seamkit.providers.portable.git.index import is_tracked_content, is_tracked_unchanged
from seamkit.providers.portable.path_rules import GIT_HOOKS, CompiledPathRule, PathRuleSet
from seamkit.providers.portable.paths import is_within, is_within_any, iterate_symlinks
from seamkit.providers.workspace.sync.git_code import GitCodePaths

# Some file systems ignore these characters in a name, or treat these spellings as ".git".
_IGNORABLE_CHARACTERS = "[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]"
_DOT_GIT_SPELLINGS = r"(?i)(?:^|[/\\])(?:\.git|git~1)[. ]*(?:$|[/\\:])"


class WorkspaceRules:
    """The path rules of the workspace at `root`. Every `path` parameter is relative to it.

    Args:
        writable_paths: The absolute paths that may be written. None allows every path.
    """

    def __init__(
        self, root: str, denies: Sequence[PathRule], writable_paths: Sequence[str] | None = None
    ) -> None:
        self.root = root
        self.denies = denies
        self.writable_paths = writable_paths
        self._prefix = os.path.join(root, "")
        self._rule_set = PathRuleSet.from_messages(rule.to_message() for rule in denies)

    def filter_denies(self, predicate: Callable[[PathRule], bool]) -> WorkspaceRules:
        """Return a copy that has the rules which satisfy `predicate` and can match in `root`."""
        return self.replace_denies(
            [
                rule
                for rule in self.denies
                if predicate(rule)
                and (is_within(rule.base, self.root) or is_within(self.root, rule.base))
            ]
        )

    def replace_denies(self, denies: Sequence[PathRule]) -> WorkspaceRules:
        """Return a copy that has `denies`."""
        return WorkspaceRules(self.root, denies, self.writable_paths)

    def match_rules(self, path: str, is_directory: bool) -> list[CompiledPathRule]:
        return self._rule_set.match(self._prefix + path, is_directory)

    def is_hidden(self, path: str, is_directory: bool) -> bool:
        """Return whether a rule denies reading `path`."""
        return self._rule_set.is_denied(self._prefix + path + "/" * is_directory, writing=False)

    def find_rule_denying_change(
        self, path: str, old_version: str, new_version: str, *, is_tracked: bool = False
    ) -> str | None:
        """Return the name of a rule that denies the change, or None if it is allowed.

        With `is_tracked`, the rules that exempt tracked files do not apply.
        """
        absolute_path = self._prefix + path
        if self.writable_paths is not None and not is_within_any(
            absolute_path, self.writable_paths
        ):
            return "allow.write"
        if is_symlink_version(new_version):
            # A symlink could also redirect a protected path to files that are not protected.
            rules = self._rule_set.match_any_type(absolute_path)
            rules += self._rule_set.find_rules_based_in(absolute_path)
        else:
            versions = (old_version, new_version)
            directory_flags = {version == DIRECTORY_VERSION for version in versions if version}
            rules = [rule for flag in directory_flags for rule in self.match_rules(path, flag)]
        for rule in rules:
            if not (is_tracked and rule.exempts_tracked_files):
                return rule.name
        return None


class SyncRules:
    """The rules of both replicas: a rule may name a file by either absolute path. Methods block."""

    def __init__(self, sandbox_rules: WorkspaceRules, host_rules: WorkspaceRules) -> None:
        self.withheld_env_paths: set[str] = set()
        """The paths that `is_push_allowed` refused under the rule env-files, without backups."""
        self.exposed_paths: set[str] = set()
        """The paths at which the copy has a filtered env file. Neither replica's is transferred."""
        self._host_root = host_rules.root
        self._protects_git = any(
            rule.protects_git for rule in (*sandbox_rules.denies, *host_rules.denies)
        )
        # A path under an ask rule is copied. It is masked in the sandbox, and approved there.
        self._sandbox_rules, self._configured_host_rules = (
            rules.filter_denies(lambda rule: not rule.asks and not rule.protects_git)
            for rules in (sandbox_rules, host_rules)
        )
        self.git_code_paths = GitCodePaths(self._host_root)
        self._backup_names = BackupNames()
        self._secret_directories: set[str] = set()
        """The directories in which a hidden file has been seen."""
        self._listed_signature: tuple[str, int] | None = None
        self._set_host_rules(self._configured_host_rules)

    def refresh_git_code_paths(self) -> None:
        """Update the paths that `is_held` reports."""
        if self._protects_git:
            self.git_code_paths.refresh()

    def update_symlinks(self, symlink_paths: Collection[str]) -> bool:
        """Extend the rules to the targets of the host's symlinks. Return whether they changed.

        A target stays covered after its symlink is gone, since `sed -i` replaces a symlink.
        """
        derived_rules = _derive_symlink_rules(self._configured_host_rules, symlink_paths)
        denies = list(dict.fromkeys([*self._host_rules.denies, *derived_rules]))
        if len(denies) == len(set(self._host_rules.denies)):
            return False
        self._set_host_rules(self._host_rules.replace_denies(denies))
        return True

    def is_hidden(self, path: str, is_directory: bool) -> bool:
        """Return whether `path` is never copied, regardless of its content."""
        return bool(self._hide_rules) and self._is_covered(self._hide_rules, path, is_directory)

    def is_push_allowed(self, path: str, version: str) -> bool:
        """Return False for an env file or a possible temporary version of a hidden file.

        A file that git tracks unchanged is allowed. `version` only gives the type.
        """
        if path in self.exposed_paths:
            return False
        if version in (ABSENT_VERSION, DIRECTORY_VERSION):
            return True
        host_path = f"{self._host_root}/{path}"
        if self.requires_content_check(path):
            is_directory_link = is_symlink_version(version) and os.path.isdir(host_path)
            if is_directory_link or is_tracked_unchanged(host_path):
                return True
            if self._is_env_file(path):
                self.withheld_env_paths.add(path)
            return False
        return True

    def requires_content_check(self, path: str) -> bool:
        """Return whether the file at `path` may be pushed only with the content that git tracks."""
        if self._is_covered(self._env_rules, path, False):
            return True
        directory, _, name = path.rpartition("/")
        return self._backup_names.is_temporary_name(name) and self._has_hidden_file(directory)

    def is_content_allowed(self, path: str, content: bytes) -> bool:
        """Return whether git tracks `content` at `path`. The file may have changed since."""
        return is_tracked_content(f"{self._host_root}/{path}", content)

    def find_rule_denying_pull(self, path: str, old_version: str, new_version: str) -> str | None:
        """Return the name of a rule that denies the change on the host, or None if none does."""
        if _has_dot_git_component(path):
            return GIT_HOOKS
        # If a rule that exempts tracked files matches a synced file, that file was exempt.
        is_tracked = (
            old_version not in (ABSENT_VERSION, DIRECTORY_VERSION)
            and path not in self.exposed_paths
        )
        for rules in (self._sandbox_rules, self._host_rules):
            if rule_name := rules.find_rule_denying_change(
                path, old_version, new_version, is_tracked=is_tracked
            ):
                return rule_name
        # A symlink could redirect a held path to files that are not held.
        if is_symlink_version(new_version) and self.git_code_paths.has_path_below(path):
            return GIT_HOOKS
        return None

    def is_held(self, path: str) -> bool:
        """Return whether the host's git would run or load `path`, so that a change needs review."""
        return self.git_code_paths.covers_path(path)

    def find_rule_denying_git_write(self, dot_git_path: str) -> str | None:
        """Return the name of a rule, other than git-hooks, that denies writing a git directory."""
        path = os.path.normpath(f"{dot_git_path}/HEAD")
        if path.startswith("../"):  # It is writable if the workspace is.
            path = ".git/HEAD"
        for rules in (self._sandbox_rules, self._host_rules):
            if rule_name := rules.find_rule_denying_change(path, UNKNOWN_VERSION, UNKNOWN_VERSION):
                return rule_name
        return None

    def _set_host_rules(self, host_rules: WorkspaceRules) -> None:
        def select_hide_rules(exempts_tracked_files: bool) -> list[WorkspaceRules]:
            subsets = (
                rules.filter_denies(
                    lambda rule: rule.hides and rule.exempts_tracked_files == exempts_tracked_files
                )
                for rules in (self._sandbox_rules, host_rules)
            )
            return [rules for rules in subsets if rules.denies]

        self._host_rules = host_rules
        self._hide_rules = select_hide_rules(exempts_tracked_files=False)
        self._env_rules = select_hide_rules(exempts_tracked_files=True)

    def _is_covered(
        self, rule_sets: Sequence[WorkspaceRules], path: str, is_directory: bool
    ) -> bool:
        """Return whether `rule_sets` hide `path`, or a file of which it is a backup."""
        directory, separator, name = path.rpartition("/")
        original_names = () if is_directory else self._backup_names.get_original_names(name)
        for candidate in (name, *original_names):
            for rules in rule_sets:
                if rules.is_hidden(directory + separator + candidate, is_directory):
                    if not is_directory:
                        self._secret_directories.add(directory)
                    return True
        return False

    def _is_env_file(self, path: str) -> bool:
        is_backup = re.search(rf"(?:^|/)\.#[^/]*\Z|{BACKUP_SUFFIX_REGEX}\Z", path)
        return not is_backup and any(
            rule.is_builtin for rules in self._env_rules for rule in rules.match_rules(path, False)
        )

    def _has_hidden_file(self, directory: str) -> bool:
        rule_sets = [*self._hide_rules, *self._env_rules]
        if rule_sets and directory not in self._secret_directories:
            for name in self._list_directory(directory):
                if self._is_covered(rule_sets, os.path.join(directory, name), False):
                    break
        return directory in self._secret_directories

    def _list_directory(self, directory: str) -> list[str]:
        """Return nothing if `directory` is unchanged since the last call, to keep a push linear."""
        path = f"{self._host_root}/{directory}"
        try:
            signature = directory, os.lstat(path).st_ctime_ns
            names = [] if signature == self._listed_signature else os.listdir(path)
        except OSError:
            return []
        self._listed_signature = signature
        return names


def _derive_symlink_rules(
    rules: WorkspaceRules, symlink_paths: Collection[str]
) -> Iterator[PathRule]:
    """Yield rules for the real paths that a rule covers through symlinks, and for the symlinks."""
    for path in symlink_paths:
        link = f"{rules.root}/{path}"
        for rule in rules.denies:
            if is_within(rule.base, link):
                yield _move_rule(rule, link, os.path.realpath(link))
                yield from _protect_symlinks(rule.name, rule.base, rules.root)
        if not rules.match_rules(path, False) and not rules.match_rules(path, True):
            continue
        target, is_directory = os.path.realpath(link), os.path.isdir(link)
        if is_within(link, target):
            continue
        for match in rules.match_rules(path, False) + rules.match_rules(path, is_directory):
            if not (is_directory and match.exempts_tracked_files):
                yield PathRule(
                    f"{match.name} (through a symlink)",
                    match.hides,
                    re.escape(target) + r"(?:/|\Z)",
                    literal=os.path.basename(target),
                    base=target,
                    exempts_tracked_files=match.exempts_tracked_files,
                    ignores_case=match.ignores_case,
                )
                yield from _protect_symlinks(match.name, link, rules.root)


def _protect_symlinks(rule_name: str, path: str, root: str) -> Iterator[PathRule]:
    """Deny writing each symlink in `root` that `path` follows.

    If one were retargeted or removed, no rule would cover its target in the next sandbox.
    """
    for link, _ in iterate_symlinks(path):
        if is_within(link, root):
            yield PathRule(
                f"{rule_name} (through a symlink)",
                hides=False,
                regex=re.escape(link) + r"(?:/|\Z)",
                literal=os.path.basename(link),
                base=link,
            )


def _move_rule(rule: PathRule, link: str, target: str) -> PathRule:
    """Return `rule`, whose base passes through the symlink `link`, for the real paths."""
    return replace(
        rule,
        name=f"{rule.name} (through a symlink)",
        regex=rule.regex.replace(re.escape(link), re.escape(target)),
        literal="",
        base=target + rule.base.removeprefix(link),
    )


def _has_dot_git_component(path: str) -> bool:
    return re.search(_DOT_GIT_SPELLINGS, re.sub(_IGNORABLE_CHARACTERS, "", path)) is not None
