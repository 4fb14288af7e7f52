"""Restrict the path rules to what must be enforced in a private copy of the workspace.

Sync keeps hidden files out of the copy, and git's code out of the host's workspace. So a file with
such a name in the copy is the sandbox's own, and needs no mask.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from seamkit.capabilities.grant import Layout, PathRule, RuleScope
from seamkit.providers.portable.paths import is_within, is_within_any


def scope_rules_to_copy(
    rules: Iterable[PathRule], layout: Layout, granted_paths: Sequence[str]
) -> Iterator[PathRule]:
    """Yield each rule with its scope in the copy, and with its full scope for the other paths."""
    copy_roots = (layout.workspace, *layout.git_directories)
    outside_paths = [path for path in granted_paths if not is_within_any(path, copy_roots)]
    for rule in rules:
        scope = _get_scope_in_copy(rule)
        if scope == "processes" or not _overlaps_any(rule.base, copy_roots):
            yield rule
            continue
        yield replace(rule, scope=scope)
        if not is_within_any(rule.base, copy_roots) and _overlaps_any(rule.base, outside_paths):
            yield replace(rule, regex=f"(?!{_match_trees(copy_roots)})(?:{rule.regex})")
        for path in layout.mounted_paths:
            if is_within(rule.base, path):
                yield rule
            elif is_within(path, rule.base):
                regex = f"(?={_match_trees([path])})(?:{rule.regex})"
                yield replace(rule, regex=regex, base=path)


def _get_scope_in_copy(rule: PathRule) -> RuleScope:
    if rule.protects_git or rule.exempts_tracked_files:
        return "sync"
    return "calls" if rule.hides and not rule.asks else "processes"


def _overlaps_any(path: str, roots: Iterable[str]) -> bool:
    return any(is_within(path, root) or is_within(root, path) for root in roots)


def _match_trees(roots: Iterable[str]) -> str:
    return "(?:" + "|".join(re.escape(root.rstrip("/")) for root in roots) + r")(?:/|\Z)"
