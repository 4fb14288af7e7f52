"""The path-rule evaluator: which deny and ask rules match a path.

The policy evaluator, the worker's file operations, the mask scanner and workspace sync all decide
through `PathRuleSet`, so they cannot disagree about what a rule covers. The semantics are:

- A path is absolute and normalized. A directory is matched with a trailing "/".
- A rule that matches a directory matches everything below it.
- A rule with `hides` denies reading and writing. Any other rule denies writing.
- An ask rule matches as a deny rule does. A caller that can request approval checks `asks`.
- The options `ignore_case` and `resolve_base` only ever add matches.
"""

from __future__ import annotations

import os
import re

from seamkit.providers.portable.paths import add_trailing_slash, is_within
from seamkit.providers.portable.protocol.base import TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable
    from typing import Literal

GIT_HOOKS = "git-hooks"
"""The name under which a change to git's files is reported. To test a rule, use `protects_git`."""


class PathRuleMessage(TypedDict):
    """A `capabilities.grant.PathRule` on the wire. That class documents the fields."""

    name: str
    hides: bool
    regex: str
    literal: str
    base: str
    depth: int | None
    pins: int
    asks: bool
    is_builtin: bool
    exempts_tracked_files: bool
    protects_git: bool
    ignores_case: bool
    scope: Literal["processes", "calls", "sync"]


class CompiledPathRule:
    """One rule of a `PathRuleSet`. Its regex is compiled on first use, since most never are."""

    def __init__(self, message: PathRuleMessage, *, ignore_case: bool, resolve_base: bool) -> None:
        self.name = message["name"]
        self.hides = message["hides"]
        self.ignores_case = ignore_case = ignore_case or message["ignores_case"]
        self.literal = "" if ignore_case else message["literal"]
        self.base = message["base"]
        self.depth = message["depth"]
        self.pins = message["pins"]
        self.asks = message["asks"]
        self.is_builtin = message["is_builtin"]
        self.exempts_tracked_files = message["exempts_tracked_files"]
        self.protects_git = message["protects_git"]
        self._base_prefix = add_trailing_slash(self.base)
        real_base = os.path.realpath(self.base) if resolve_base else self.base
        self.real_base_prefix = add_trailing_slash(real_base)
        """`base` with a trailing "/", and with symlinks resolved if `resolve_base` is set."""
        self._is_base_symlinked = self.real_base_prefix != self._base_prefix
        self.prefilter = "" if self._is_base_symlinked else self.literal
        """A substring of every path that the rule matches."""
        regex = message["regex"]
        # Both, because IGNORECASE alone would also widen the exclusions, such as ".env.example".
        self._source = f"(?:{regex})|(?i:{regex})" if ignore_case else regex
        self._pattern: re.Pattern[str] | None = None

    def matches(self, path: str) -> bool:
        """Return whether the rule covers `path`, which ends in "/" if it is a directory."""
        pattern = self._pattern
        if pattern is None:
            pattern = self._pattern = re.compile(self._source)
        if pattern.match(path):
            return True
        if self._is_base_symlinked and path.startswith(self.real_base_prefix):
            return bool(pattern.match(self._base_prefix + path[len(self.real_base_prefix) :]))
        return False

    def forbids_access(self, path: str, *, writing: bool, exempt_paths: Container[str]) -> bool:
        """Return whether the rule forbids this access to `path`, provided that it matches `path`.

        `exempt_paths` are the files that git tracks unchanged.
        """
        return (writing or self.hides) and not (self.exempts_tracked_files and path in exempt_paths)

    def is_based_in(self, path: str) -> bool:
        """Return whether `base` is `path` or lies below it."""
        if self.ignores_case:
            return is_within(self.base.lower(), path.lower())
        return is_within(self.base, path)

    def can_match_below(self, directory: str) -> bool:
        """Return whether a topmost match can lie below `directory`, which ends in "/"."""
        base = self.real_base_prefix
        if self.ignores_case:
            base, directory = base.lower(), directory.lower()
        if not directory.startswith(base):
            return base.startswith(directory)
        return self.depth is None or directory.count("/") - base.count("/") < self.depth


class PathRuleSet:
    """An immutable sequence of rules. Every result keeps the order of `rules`."""

    def __init__(self, rules: Iterable[CompiledPathRule] = ()) -> None:
        self.rules = list(rules)

    @staticmethod
    def from_messages(
        messages: Iterable[PathRuleMessage],
        *,
        ignore_case: bool = False,
        resolve_base: bool = False,
    ) -> PathRuleSet:
        """Build a rule set.

        Args:
            ignore_case: Also match paths that differ in case, for a case-insensitive file system.
            resolve_base: Also match below the real path of each rule's `base`. This reads the
                local file system once, here, so the rules must describe this machine.
        """
        return PathRuleSet(
            CompiledPathRule(message, ignore_case=ignore_case, resolve_base=resolve_base)
            for message in messages
        )

    def match(self, path: str, is_directory: bool = False) -> list[CompiledPathRule]:
        """Return the rules that cover `path`. A trailing "/" implies `is_directory`."""
        if is_directory and not path.endswith("/"):
            path += "/"
        return [rule for rule in self.rules if rule.prefilter in path and rule.matches(path)]

    def match_any_type(self, path: str) -> list[CompiledPathRule]:
        """Return the rules that cover `path` as a file or as a directory.

        For a path whose type is unknown or can change, such as a symlink or a rename's target.
        """
        file_path = path.rstrip("/")
        directory_path = file_path + "/"
        return [
            rule
            for rule in self.rules
            if rule.prefilter in directory_path
            and (rule.matches(file_path) or rule.matches(directory_path))
        ]

    def is_denied(self, path: str, *, writing: bool, exempt_paths: Container[str] = ()) -> bool:
        """Return whether a matching rule forbids the access. A directory's `path` ends in "/"."""
        for rule in self.rules:
            if (
                rule.prefilter in path
                and rule.forbids_access(path, writing=writing, exempt_paths=exempt_paths)
                and rule.matches(path)
            ):
                return True
        return False

    def find_rules_based_in(self, path: str) -> list[CompiledPathRule]:
        """Return the rules whose `base` is `path` or lies below it.

        Renaming `path`, or replacing it with a symlink, would move files out of these rules.
        """
        return [rule for rule in self.rules if rule.is_based_in(path)]

    def filter(self, predicate: Callable[[CompiledPathRule], bool]) -> PathRuleSet:
        """Return the subset for which `predicate` is true. Compiled regexes are shared."""
        return PathRuleSet(rule for rule in self.rules if predicate(rule))


class DirectoryRuleSet(PathRuleSet):
    """The rules that can have a topmost match below one directory, for pruning a tree walk.

    Every `directory` parameter ends in "/".
    """

    def __init__(self, rules: Iterable[CompiledPathRule], directory: str) -> None:
        self.rules = [rule for rule in rules if rule.can_match_below(directory)]
        self.literals = {rule.literal for rule in self.rules}
        self._applies_at_any_depth = all(
            rule.depth is None and directory.startswith(rule.real_base_prefix)
            for rule in self.rules
        )

    def enter_directory(self, directory: str) -> DirectoryRuleSet:
        """Return the rules for a subdirectory. Most subdirectories share their parent's."""
        return self if self._applies_at_any_depth else DirectoryRuleSet(self.rules, directory)

    def enter_read_only_directory(self, directory: str) -> DirectoryRuleSet:
        """Return the rules for a subdirectory that is already read-only: those with `hides`."""
        return DirectoryRuleSet((rule for rule in self.rules if rule.hides), directory)

    def may_match_name(self, name: str) -> bool:
        """Return whether an entry called `name` can be a topmost match."""
        return any(literal in name for literal in self.literals)
