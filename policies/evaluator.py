"""Evaluation of a request against one plugin's manifest, grant and rules."""

from collections.abc import Iterable, Set
from fnmatch import fnmatchcase
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from seamkit.capabilities.grant import Grant, Layout
from seamkit.capabilities.guards import (
    CommandRequest,
    FileRequest,
    HostRequest,
    Request,
    ToolRequest,
)
from seamkit.capabilities.manifest import Manifest
from seamkit.capabilities.settings import Rule
from seamkit.policies.paths import get_absolute_path
from seamkit.policies.policy import Policy, format_rule_name
from seamkit.policies.rules.builtin import PINNED_GIT_DIRECTORY
from seamkit.policies.rules.hosts import HostPattern
from seamkit.providers.portable.path_rules import CompiledPathRule, PathRuleSet
from seamkit.providers.portable.paths import is_within, is_within_any

# Lazy, so that only a policy with command rules loads the bash parser.
lazy from seamkit.policies.rules.commands import CommandRuleSet

type Access = Literal["none", "read", "write"]

IMAGE_SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".gif", ".webp", ".bmp"),
    *(".tif", ".tiff", ".svg", ".ico", ".avif"),
)
_STAT_OPERATIONS = ("stat", "exists")
"""The operations that reveal no more than a listing of the parent directory does."""
METADATA_OPERATIONS = (*_STAT_OPERATIONS, "list", "glob")
"""The operations that reveal no file content."""
_UNLINKING_OPERATIONS = ("move", "remove")


class Violation(NamedTuple):
    """The reason that a request is denied, or that it requires approval."""

    rule: str
    cause: str
    remedy: str = ""
    requires_approval: bool = False

    def format_message(self, request_summary: str) -> str:
        return f"{request_summary} ({self.cause}). {self.remedy}".rstrip()


class PolicyEvaluator:
    """Decides from the manifest, the grant and the rules alone: no I/O, guards or approval.

    `exempt_paths` is read at each request. It holds the files that git tracks unchanged.
    """

    def __init__(
        self,
        policy: Policy,
        grant: Grant,
        layout: Layout,
        manifest: Manifest | None,
        exempt_paths: Set[str],
    ) -> None:
        self.policy, self.grant, self.layout, self.manifest = policy, grant, layout, manifest
        self._exempt_paths = exempt_paths
        self._access_by_path: dict[str, Access] = {layout.compartments_directory: "none"}
        self._access_by_path |= dict.fromkeys(grant.private, "write")
        self._access_by_path |= dict.fromkeys(grant.read, "read")
        self._access_by_path |= dict.fromkeys(grant.write, "write")
        if not is_within_any(layout.workspace, (*grant.read, *grant.write)):
            # The workspace may lie in /tmp, which is private and so writable.
            self._access_by_path[layout.workspace] = "none"
        if "/" in grant.write:
            del self._access_by_path[layout.compartments_directory]
        self._access_by_path |= self._get_access_by_symlinked_path()
        # In each sequence of rules, deny rules precede ask rules.
        self._path_rules = PathRuleSet.from_messages(
            rule.to_message()
            for rule in sorted(grant.denies, key=lambda rule: rule.asks)
            if rule.scope != "sync"
        )
        self._rules_by_kind = {
            kind: policy.get_rules(kind, "deny") + policy.get_rules(kind, "ask")
            for kind in ("commands", "hosts", "tools", "models")
        }
        self._allowed_hosts = [HostPattern.parse(host) for host in grant.hosts]
        self._host_patterns = {
            rule: HostPattern.parse(rule.pattern) for rule in self._rules_by_kind["hosts"]
        }
        self._match_path_cached = lru_cache(4096)(self._path_rules.match)
        self._match_host_cached = lru_cache(256)(self._match_host)
        self._authorize_name_cached = lru_cache(256)(self._authorize_name)

    def authorize_request(self, request: Request) -> Violation | None:
        """Return None if `request` is allowed. A deny takes precedence over an ask rule."""
        if self.manifest and (permission := _find_missing_permission(self.manifest, request)):
            cause = f"the manifest of {self.manifest.name} lacks {permission}"
            remedy = f"To allow it, add {permission} to its permissions."
            return Violation("manifest.permissions", cause, remedy)
        if isinstance(request, FileRequest):
            return self.authorize_path(request)
        if isinstance(request, ToolRequest):
            return self._authorize_name_cached("tools", request.tool)
        if isinstance(request, CommandRequest):
            return self._authorize_command(request.command)
        if isinstance(request, HostRequest):
            return self._authorize_host(request)
        return self._authorize_name("models", request.route, request.model)

    def authorize_path(self, request: FileRequest) -> Violation | None:
        """Check the grant and the path rules, not the manifest, as the kernel does on a process."""
        path, is_write = request.path, request.access == "write"
        is_stat = not is_write and request.operation in _STAT_OPERATIONS
        is_unlinking = request.operation in _UNLINKING_OPERATIONS
        if is_stat:
            rules = self._match_path_cached(path.rpartition("/")[0] + "/")
        elif is_unlinking:
            rules = self._match_path_cached(path) + self._match_path_cached(path + "/")
        else:
            rules = self._match_path_cached(path.rstrip("/") + "/" if request.directory else path)
        ask_rule = None
        for rule in rules:
            if rule.forbids_access(path, writing=is_write, exempt_paths=self._exempt_paths):
                if not rule.asks:
                    return self._create_path_violation(rule)
                ask_rule = ask_rule or rule
        if is_unlinking and (pinning_rule := self._find_pinning_rule(path)):
            if not pinning_rule.asks:
                return self._create_path_violation(pinning_rule)
            ask_rule = ask_rule or pinning_rule
        access = self.get_access(path)
        is_granted = access == "write" or (access == "read" and not is_write)
        if not is_granted and not (is_stat and self._contains_granted_path(path)):
            return self._create_grant_violation(request.access, "the path")
        return self._create_path_violation(ask_rule) if ask_rule else None

    def authorize_missing_path(self, request: FileRequest) -> Violation | None:
        """Check a request whose path does not exist: a rule may have kept it out of the copy.

        The result does not depend on whether the host has that file.
        """
        if request.operation in (*_STAT_OPERATIONS, *_UNLINKING_OPERATIONS):
            return None
        for rule in self._sync_hide_rules.match(request.path, request.directory):
            return self._create_path_violation(rule)
        return None

    @cached_property
    def _sync_hide_rules(self) -> PathRuleSet:
        return PathRuleSet.from_messages(
            rule.to_message()
            for rule in self.grant.denies
            if rule.scope != "processes" and rule.hides
        )

    def get_access(self, path: str) -> Access:
        """Return the access of the longest grant entry that contains `path`."""
        while path:
            if access := self._access_by_path.get(path):
                return access
            path = path.rpartition("/")[0]
        return self._access_by_path.get("/", "none")

    def _get_access_by_symlinked_path(self) -> dict[str, Access]:
        """Return the grant's entries under the symlinked paths that the policy names.

        This widens no access, because the real path of a request is authorized as well.
        """
        access_by_alias: dict[str, Access] = {}
        for path, real_path in self.layout.real_paths.items():
            configured_path = get_absolute_path(path, self.layout.workspace, self.layout.user_home)
            if configured_path == real_path:
                continue
            for entry in (real_path, *self._access_by_path):
                if is_within(entry, real_path) and (access := self.get_access(entry)) != "none":
                    alias = configured_path + entry.removeprefix(real_path)
                    if self.get_access(alias) != "write":
                        access_by_alias[alias] = access
        return access_by_alias

    def _find_pinning_rule(self, path: str) -> CompiledPathRule | None:
        """Return the first rule that would stop covering its files if `path` were renamed."""
        rules_below = self._path_rules.find_rules_based_in(path)
        is_git_directory = PINNED_GIT_DIRECTORY.search(path) and is_within(
            path, self.layout.workspace
        )
        for rule in self._path_rules.rules:
            if rule in rules_below or (is_git_directory and rule.protects_git):
                return rule
        return None

    def _contains_granted_path(self, directory: str) -> bool:
        return any(
            access != "none" and is_within(entry, directory)
            for entry, access in self._access_by_path.items()
        )

    def _authorize_command(self, command: str | tuple[str, ...]) -> Violation | None:
        if not self._rules_by_kind["commands"]:
            return None
        return self._get_first_violation(self._command_rules.match(command))

    @cached_property
    def _command_rules(self) -> CommandRuleSet:
        return CommandRuleSet(self._rules_by_kind["commands"])

    def _authorize_host(self, request: HostRequest) -> Violation | None:
        host, port = request.host, request.port
        rules = self._match_host_cached(host, request.address or host, port)
        violation = self._get_first_violation(rules)
        if violation and not violation.requires_approval:
            return violation
        if any(pattern.allows_host(host, port) for pattern in self._allowed_hosts):
            return violation
        return self._create_grant_violation("hosts", "the host")

    def _match_host(self, host: str, address: str, port: int) -> list[Rule]:
        return [
            rule
            for rule, pattern in self._host_patterns.items()
            if pattern.port in (None, port)
            and (pattern.matches_name(host) or pattern.matches_name(address))
        ]

    def _authorize_name(self, kind: str, *names: str) -> Violation | None:
        """Authorize a tool or a model. A rule applies if it matches any of `names`."""

        def is_matching(rule: Rule) -> bool:
            return any(fnmatchcase(name, rule.pattern) for name in names)

        allow_rules = self.policy.get_rules(kind, "allow")
        has_allow_list = bool(allow_rules) or kind in self.policy.settings.explicit_allow_kinds
        if has_allow_list and not any(map(is_matching, allow_rules)):
            return Violation(
                f"allow.{kind}",
                f"not in allow.{kind}",
                f"To allow it, add {names[0]} to policy.allow.{kind}.",
            )
        return self._get_first_violation(filter(is_matching, self._rules_by_kind[kind]))

    def _get_first_violation(self, rules: Iterable[Rule]) -> Violation | None:
        for rule in rules:
            return self._create_rule_violation(format_rule_name(rule), rule.effect == "ask")
        return None

    def _create_path_violation(self, rule: CompiledPathRule) -> Violation:
        if rule.is_builtin:
            remedy = f"To allow it, add {rule.name} to policy.without."
            return Violation(rule.name, f"built-in rule {rule.name}", remedy)
        return self._create_rule_violation(rule.name, rule.asks)

    def _create_rule_violation(self, rule_name: str, requires_approval: bool) -> Violation:
        origin = self.policy.get_rule_origin(rule_name)
        cause = f"rule {rule_name}" if origin in ("", "code") else f"rule {rule_name}, at {origin}"
        remedy = "" if requires_approval else "To allow it, remove that rule."
        return Violation(rule_name, cause, remedy, requires_approval)

    def _create_grant_violation(self, kind: str, subject: str) -> Violation:
        cause, remedy = f"not in allow.{kind}", f"To allow it, add {subject} to policy.allow.{kind}"
        if manifest := self.manifest:
            manifest_key, requested = {
                "read": ("filesystem.read", manifest.filesystem.read),
                "write": ("filesystem.write", manifest.filesystem.write),
                "hosts": ("network.allow", manifest.network.allow),
            }[kind]
            if "*" not in requested:
                cause = f"not in both allow.{kind} and the manifest of {manifest.name}"
                remedy += f" and to {manifest_key} in the manifest"
        return Violation(f"allow.{kind}", cause, remedy + ".")


def _find_missing_permission(manifest: Manifest, request: Request) -> str | None:
    if isinstance(request, FileRequest):
        permission = "fs." + request.access
        if permission == "fs.read" and "image.read" in manifest.permissions:
            is_image = request.path.lower().endswith(IMAGE_SUFFIXES) and not request.directory
            if request.operation in METADATA_OPERATIONS:
                return None
            if is_image and request.operation != "grep":
                return None
    elif isinstance(request, CommandRequest):
        if request.command == manifest.command:
            return None
        permission = "shell.run" if isinstance(request.command, str) else "subprocess.spawn"
    elif isinstance(request, ToolRequest | HostRequest):
        return None
    else:
        permission = "model.invoke"
    return None if permission in manifest.permissions else permission
