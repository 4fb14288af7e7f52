"""The operator's rules, compiled into what one plugin may access in one target."""

import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
lazy import hashlib

from seamkit.capabilities.errors import ConfigError, InvalidArgument
from seamkit.capabilities.grant import Grant, Layout, PathRule
from seamkit.capabilities.manifest import Manifest
from seamkit.capabilities.settings import PolicySettings, Rule
from seamkit.capabilities.syntax import WORKSPACE
from seamkit.policies.paths import (
    get_absolute_path,
    get_outermost_paths,
    intersect_roots,
    split_components,
)
from seamkit.policies.rules import builtin, hosts
from seamkit.policies.rules.case_sensitivity import is_case_insensitive
from seamkit.policies.rules.hosts import HostPattern
from seamkit.policies.rules.paths import PathPattern, escape_wildcards
from seamkit.policies.rules.scope import scope_rules_to_copy
from seamkit.providers.portable.paths import is_within, is_within_any
lazy from seamkit.policies.rules.commands import CommandPattern
lazy from seamkit.providers.portable.git.tracked import find_repository_root

_EMPTY_MAPPING: Mapping[str, str] = frozendict()
_READ_PERMISSIONS = frozenset({"fs.read", "image.read"})
_WRITE_PERMISSIONS = frozenset({"fs.write", "shell.run", "subprocess.spawn"})
_HASHED_LIMITS = ("timeout", "max_timeout", "memory", "cpus", "processes", "calls", "tokens")


class _AllowedRoots(NamedTuple):
    read: list[str]
    write: list[str]


class _PrivateDirectories(NamedTuple):
    home: str
    tmp: str
    writable: tuple[str, ...]


def format_rule_name(rule: Rule) -> str:
    return f"{rule.effect}.{rule.kind} {rule.pattern}"


class Policy:
    """The validated rules of one sandbox.

    Args:
        read_only_files: Host paths that the sandbox must not write: configs, manifests and
            plugin code.
        hidden_files: Host paths that it must not read either: the audit log and the state
            directory.

    Raises:
        ConfigError: a rule's pattern is invalid.
    """

    def __init__(
        self,
        settings: PolicySettings,
        host_workspace: Path | None = None,
        read_only_files: Sequence[Path] = (),
        hidden_files: Sequence[Path] = (),
    ) -> None:
        self.settings = settings
        self.read_only_files, self.hidden_files = list(read_only_files), list(hidden_files)
        self._host_workspace = os.path.realpath(host_workspace) if host_workspace else None
        self._path_patterns: list[tuple[Rule, PathPattern]] = []
        for rule in settings.rules:
            try:
                self._parse_rule(rule)
            except ConfigError as error:
                key = f"policy.{rule.effect}.{rule.kind}"
                raise ConfigError(error.reason, file=rule.origin or None, key=key) from None

    @cached_property
    def hash(self) -> str:
        """A digest of the rules and limits, independent of the rules' origins and order.

        Audit logs store it, so the text that is hashed must not change.
        """
        settings = self.settings
        rule_names = map(format_rule_name, settings.rules)
        collections = (
            rule_names,
            settings.explicit_allow_kinds,
            settings.without,
            settings.unenforced,
        )
        sorted_lists = [sorted(set(items)) for items in collections]
        limits = ", ".join(f"{name}={getattr(settings.limits, name)!a}" for name in _HASHED_LIMITS)
        text = f"({sorted_lists!a}, Limits({limits}), {settings.disposable!a})"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def get_rules(self, kind: str, *effects: str) -> list[Rule]:
        """Return the rules of `kind` that have one of `effects`."""
        all_rules = self.settings.rules
        return [rule for rule in all_rules if rule.kind == kind and rule.effect in effects]

    def get_rule_origin(self, rule_name: str) -> str:
        """Return the file:line of the rule called `rule_name`, or "" if it has none."""
        rules = self.settings.rules
        return next((rule.origin for rule in rules if format_rule_name(rule) == rule_name), "")

    def resolve_allowed_path(
        self, rule: Rule, workspace: str, user_home: str, real_paths: Mapping[str, str]
    ) -> str:
        """Return the absolute path in the target that an `allow.read` or `allow.write` names."""
        path = self._strip_workspace(rule.pattern)
        return real_paths.get(path) or get_absolute_path(path, workspace, user_home)

    def get_literal_paths(self, manifest: Manifest | None = None) -> tuple[str, ...]:
        """Return the paths that the target must resolve into the layout before a grant is made."""
        paths = [
            rule.pattern for kind in ("read", "write") for rule in self.get_rules(kind, "allow")
        ]
        if manifest:
            paths += [*manifest.filesystem.read, *manifest.filesystem.write]
        allowed_paths = [self._strip_workspace(path) for path in paths if path != "*"]
        stems = [pattern.stem for _, pattern in self._path_patterns if pattern.stem != "."]
        return tuple(dict.fromkeys(allowed_paths + stems))

    def get_writable_paths(self) -> tuple[str, ...] | None:
        """Return the unresolved paths in `allow.write`, or None if it has its default value."""
        paths = tuple(
            self._strip_workspace(rule.pattern) for rule in self.get_rules("write", "allow")
        )
        return paths if paths or "write" in self.settings.explicit_allow_kinds else None

    def compile_path_rules(
        self,
        workspace: str,
        user_home: str,
        git_directories: Sequence[str] = (),
        git_code_paths: Sequence[str] = (),
        real_paths: Mapping[str, str] = _EMPTY_MAPPING,
        extra_host_paths: Sequence[str] = (),
    ) -> tuple[PathRule, ...]:
        """Compile every deny and ask rule on paths.

        `extra_host_paths` are the host paths that are granted in addition to `allow`.
        """
        rules: list[PathRule] = []
        root = self._find_repository_root(workspace, git_directories)
        if self._is_builtin_enabled(builtin.ENV_FILES):
            rules.append(builtin.create_env_files_rule(root))
        if self._is_builtin_enabled(builtin.GIT_HOOKS):
            rules += builtin.create_git_hooks_rules(root, git_directories, git_code_paths)
        if self._is_builtin_enabled(builtin.OWN_CONFIG):
            roots = self._get_allowed_roots(workspace, user_home, real_paths)
            rules += self._compile_own_config_rules(
                workspace,
                [*roots.read, *roots.write, *extra_host_paths],
                [*roots.write, *extra_host_paths],
            )
        for rule, pattern in self._path_patterns:
            configured_stem = get_absolute_path(pattern.stem, workspace, user_home)
            stems = dict.fromkeys((configured_stem, real_paths.get(pattern.stem, configured_stem)))
            if pattern.stem.startswith("./"):
                # From `anchor_at_stem`. It adds only the target of a symlink.
                del stems[configured_stem]
            name, hides, asks = format_rule_name(rule), rule.kind == "read", rule.effect == "ask"
            rules += [
                replace(pattern, stem=stem).compile(name, workspace, hides=hides, asks=asks)
                for stem in stems
            ]
        if self._ignores_case:
            rules = [replace(rule, ignores_case=True) for rule in rules]
        return tuple(dict.fromkeys(rules))

    def create_grant(
        self,
        layout: Layout,
        manifest: Manifest | None = None,
        *,
        compartment_name: str = "main",
        secrets: Mapping[str, str] = _EMPTY_MAPPING,
        code_paths: Sequence[str] = (),
    ) -> Grant:
        """Return what `manifest` requests within `allow`, or all of `allow` without a manifest."""
        roots = self._get_allowed_roots(layout.workspace, layout.user_home, layout.real_paths)
        symlinks = self._find_allowed_symlinks(layout, roots.write)
        host_patterns = [
            HostPattern.parse(rule.pattern) for rule in self.get_rules("hosts", "allow")
        ]
        if manifest:
            roots = self._restrict_to_manifest(roots, manifest, layout)
            if "*" not in manifest.network.allow:
                requested_hosts = [HostPattern.parse(host) for host in manifest.network.allow]
                host_patterns = hosts.intersect_patterns(requested_hosts, host_patterns)
        for paths in (roots.read, roots.write):
            if is_within_any(layout.workspace, paths):
                paths.extend(layout.git_directories)
        if layout.git_objects_directory and is_within_any(layout.workspace, roots.read):
            roots.read.append(layout.git_objects_directory)
        private = self._get_private_directories(layout, compartment_name, roots)
        used_symlinks = [
            link for link, target in symlinks.items() if intersect_roots([target], roots.read)
        ]
        # A read entry below a private directory must stay: it makes that tree read-only.
        readable = dict.fromkeys(
            (*get_outermost_paths(roots.read), *layout.system_paths, *code_paths, *used_symlinks)
        )
        extra_host_paths: list[str] = []
        if layout.host_directory or self._host_workspace in (None, layout.workspace):
            extra_host_paths = [
                *layout.system_paths,
                *(() if layout.has_private_tmp else private.writable),
            ]
        path_rules = self.compile_path_rules(
            layout.workspace,
            layout.user_home,
            layout.git_directories,
            layout.git_code_paths,
            layout.real_paths,
            extra_host_paths,
        )
        path_rules += self._hide_host_workspace(layout, roots.read)
        if layout.is_private:
            granted_paths = [*roots.read, *roots.write]
            path_rules = tuple(scope_rules_to_copy(path_rules, layout, granted_paths))
        return Grant(
            compartment_name=compartment_name,
            read=tuple(path for path in readable if not is_within_any(path, roots.write)),
            write=get_outermost_paths(roots.write),
            private=private.writable,
            home=private.home,
            tmp=private.tmp,
            denies=path_rules,
            hosts=tuple(dict.fromkeys(map(str, host_patterns))),
            secrets=dict(secrets),
        )

    def _hide_host_workspace(self, layout: Layout, roots: Sequence[str]) -> tuple[PathRule, ...]:
        """Without namespaces the copy does not cover the original, which no other rule matches."""
        path = layout.host_directory
        if not path or path == layout.workspace or not is_within_any(path, roots):
            return ()
        if not self._is_builtin_enabled(builtin.OWN_CONFIG):
            return ()
        return (builtin.create_own_config_rule(PathPattern(path), layout.workspace, hides=True),)

    @cached_property
    def _ignores_case(self) -> bool:
        return self._host_workspace is not None and is_case_insensitive(self._host_workspace)

    def _find_repository_root(self, workspace: str, git_directories: Sequence[str]) -> str:
        """Return the working tree of which `workspace` is a subdirectory, or else `workspace`."""
        if workspace == self._host_workspace:
            return find_repository_root(workspace)
        roots = [path.removesuffix("/.git") for path in git_directories if path.endswith("/.git")]
        return next((root for root in roots if root and is_within(workspace, root)), workspace)

    def _is_builtin_enabled(self, rule_name: str) -> bool:
        return not self.settings.disposable and rule_name not in self.settings.without

    def _parse_rule(self, rule: Rule) -> None:
        if rule.kind == "hosts":
            HostPattern.parse(rule.pattern)
        elif rule.kind == "commands":
            CommandPattern.parse(rule.pattern)
        elif rule.kind in ("read", "write") and rule.effect != "allow":
            patterns = dict.fromkeys(self._expand_pattern(PathPattern.parse(rule.pattern)))
            self._path_patterns += [(rule, pattern) for pattern in patterns]

    def _expand_pattern(self, pattern: PathPattern) -> Iterator[PathPattern]:
        """Yield `pattern` for the target, and what it matches of the workspace by its host path."""
        if is_within(pattern.stem, WORKSPACE):
            yield replace(pattern, stem=posixpath.relpath(pattern.stem, WORKSPACE))
        else:
            yield pattern
        if pattern.stem == "." and (anchored_pattern := pattern.anchor_at_stem()):
            yield anchored_pattern
        if self._host_workspace and pattern.stem.startswith(("/", "~")):
            stem = os.path.realpath(os.path.expanduser(pattern.stem))
            if is_within(stem, self._host_workspace):
                yield replace(pattern, stem=posixpath.relpath(stem, self._host_workspace))
            elif is_within(self._host_workspace, stem):
                components = split_components(self._host_workspace)[len(split_components(stem)) :]
                yield from replace(pattern, stem=".").consume_components(components)

    def _strip_workspace(self, path: str) -> str:
        """Return `path` relative to the workspace if it lies there, and otherwise unchanged."""
        for root in (self._host_workspace, WORKSPACE):
            if root and is_within(path, root):
                return path[len(root) :].lstrip("/") or "."
        return path

    def _get_allowed_roots(
        self, workspace: str, user_home: str, real_paths: Mapping[str, str]
    ) -> _AllowedRoots:
        def resolve_rules(kind: str) -> list[str]:
            rules = self.get_rules(kind, "allow")
            return [
                self.resolve_allowed_path(rule, workspace, user_home, real_paths) for rule in rules
            ]

        default_roots = ["/", workspace] if self.settings.disposable else [workspace]
        write_roots = resolve_rules("write")
        if not write_roots and "write" not in self.settings.explicit_allow_kinds:
            write_roots = list(default_roots)
        return _AllowedRoots([*default_roots, *resolve_rules("read"), *write_roots], write_roots)

    def _find_allowed_symlinks(self, layout: Layout, write_roots: Sequence[str]) -> dict[str, str]:
        """Map each allowed path that passes through a symlink to its real path.

        A compartment can use the configured path only if the symlink is granted too.
        """
        workspace, user_home = layout.workspace, layout.user_home
        symlinks = {}
        for rule in self.get_rules("read", "allow") + self.get_rules("write", "allow"):
            path = self.resolve_allowed_path(rule, workspace, user_home, _EMPTY_MAPPING)
            real_path = self.resolve_allowed_path(rule, workspace, user_home, layout.real_paths)
            if path != real_path and not is_within_any(path, (workspace, *write_roots)):
                symlinks[path] = real_path
        return symlinks

    def _restrict_to_manifest(
        self, roots: _AllowedRoots, manifest: Manifest, layout: Layout
    ) -> _AllowedRoots:
        def resolve_paths(paths: Sequence[str], wildcard_roots: list[str]) -> list[str]:
            real_paths = [self._get_real_path(path, layout) for path in paths if path != "*"]
            return wildcard_roots + real_paths if "*" in paths else real_paths

        can_write = bool(manifest.command or _WRITE_PERMISSIONS.intersection(manifest.permissions))
        can_read = can_write or bool(_READ_PERMISSIONS.intersection(manifest.permissions))
        requested_write = resolve_paths(manifest.filesystem.write, roots.write or roots.read)
        requested_read = resolve_paths(manifest.filesystem.read, roots.read) + requested_write
        return _AllowedRoots(
            read=intersect_roots(requested_read, roots.read) if can_read else [],
            write=intersect_roots(requested_write, roots.write) if can_write else [],
        )

    def _get_real_path(self, path: str, layout: Layout) -> str:
        key = self._strip_workspace(path)
        if key == ".":
            return layout.workspace
        if key not in layout.real_paths:
            # An unresolved symlink could extend the grant beyond what the operator allows.
            raise InvalidArgument(f"{path} was not resolved: the layout has no real path for it")
        return layout.real_paths[key]

    def _get_private_directories(
        self, layout: Layout, compartment_name: str, roots: _AllowedRoots
    ) -> _PrivateDirectories:
        home = f"{layout.compartments_directory}/{compartment_name}/home"
        compartment_tmp = f"{layout.compartments_directory}/{compartment_name}/tmp"
        is_main = compartment_name == "main"
        tmp_directories: tuple[str, ...] = (compartment_tmp,)
        if layout.has_private_tmp and "/tmp" in roots.read:  # The policy names the machine's /tmp.
            tmp_directories = (compartment_tmp, "/dev/shm")
        elif layout.has_private_tmp or (is_main and not layout.has_shared_tmp):
            tmp_directories = ("/tmp", "/dev/shm")
        if self.settings.disposable and is_main:
            image_home = layout.env.get("HOME", layout.user_home)
            if is_within_any(image_home, roots.write):
                return _PrivateDirectories(image_home, tmp_directories[0], tmp_directories)
        return _PrivateDirectories(home, tmp_directories[0], (home, *tmp_directories))

    def _compile_own_config_rules(
        self, workspace: str, read_roots: Sequence[str], write_roots: Sequence[str]
    ) -> Iterator[PathRule]:
        for files, hides, roots in (
            (self.read_only_files, False, write_roots),
            (self.hidden_files, True, read_roots),
        ):
            for file in files:
                path = os.path.realpath(file)
                if self._host_workspace and is_within(path, self._host_workspace):
                    path = get_absolute_path(
                        posixpath.relpath(path, self._host_workspace), workspace, ""
                    )
                if not is_within_any(path, roots) or (hides and is_within(workspace, path)):
                    continue
                patterns = [PathPattern(path)]
                if hides and not file.is_dir():  # A log's rotated files are its siblings.
                    directory, name = posixpath.split(path)
                    patterns.append(PathPattern(directory, (escape_wildcards(name) + ".[0-9]",)))
                for pattern in patterns:
                    yield builtin.create_own_config_rule(pattern, workspace, hides=hides)
