"""Warnings about rules that are valid but probably do not match what their author intended."""

import difflib
import os
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from seamkit.policies.policy import Policy, format_rule_name
from seamkit.policies.rules.hosts import HostPattern
from seamkit.policies.rules.paths import PathPattern


def find_warnings(
    policy: Policy, workspace: Path | None, tools: Collection[str], plugins: Collection[str]
) -> Iterator[str]:
    """Yield a message for each suspicious rule. `tools` and `plugins` are the loaded names."""
    yield from _check_tool_rules(policy, tools, plugins)
    yield from _check_host_rules(policy)
    if workspace:
        yield from _check_path_rules(policy, workspace)


def _check_path_rules(policy: Policy, workspace: Path) -> Iterator[str]:
    """A leading / means the project's root in a .gitignore, but the file system's in a rule."""
    for rule in policy.get_rules("read", "deny", "ask") + policy.get_rules("write", "deny", "ask"):
        stem = PathPattern.parse(rule.pattern).stem if rule.pattern.startswith("/") else "/"
        if not os.path.lexists(stem) and os.path.lexists(f"{workspace}{stem}"):
            yield (
                f"the rule {format_rule_name(rule)} names an absolute path, and does not cover "
                f"{stem[1:]} in the workspace. For that, write .{rule.pattern}"
            )


def _check_host_rules(policy: Policy) -> Iterator[str]:
    allow_patterns = [
        HostPattern.parse(rule.pattern) for rule in policy.get_rules("hosts", "allow")
    ]
    for rule in policy.get_rules("hosts", "ask"):
        pattern = HostPattern.parse(rule.pattern)
        if not any(
            pattern.is_address  # Any allowed name may resolve to it.
            or pattern.matches_name(allowed.name)
            or allowed.matches_name(pattern.name)
            for allowed in allow_patterns
        ):
            rule_name = format_rule_name(rule)
            yield f"the rule {rule_name} will never ask. Add it to policy.allow.hosts too"


def _check_tool_rules(
    policy: Policy, tools: Collection[str], plugins: Collection[str]
) -> Iterator[str]:
    """Report only probable typos, because a rule may name a tool that is loaded later."""
    for rule in policy.get_rules("tools", "deny", "ask"):
        if any(fnmatchcase(tool, rule.pattern) for tool in tools):
            continue
        prefix = f"the rule {format_rule_name(rule)} matches no tool"
        if rule.pattern in plugins:
            yield f"{prefix}: {rule.pattern} is a plugin. Name its tools, or remove it from plugins"
        elif close_matches := difflib.get_close_matches(rule.pattern.lower(), tools, 1, 0.75):
            yield f"{prefix}. Did you mean {close_matches[0]}?"
