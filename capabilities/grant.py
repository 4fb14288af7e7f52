"""Compiled path rules, the target's layout, and the grants that the kernel enforces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from seamkit.capabilities.settings import Protection
lazy from seamkit.providers.portable.path_rules import PathRuleMessage

type RuleScope = Literal["processes", "calls", "sync"]


@dataclass(frozen=True, slots=True)
class PathRule:
    """A deny or ask pattern, compiled for one target. `PathRuleSet` evaluates it."""

    name: str
    """As shown to the user: "env-files", or "deny.read secrets/"."""
    hides: bool
    """True denies reading and writing. False denies only writing."""
    regex: str
    """For `re.match` on an absolute path, which ends in "/" if it is a directory. It also matches
    everything below a matching directory."""
    literal: str
    """A substring of the last component of every topmost match, for use as a prefilter."""
    base: str
    """The directory that contains every match."""
    depth: int | None = None
    """The maximum number of components between `base` and a topmost match. None is unlimited."""
    pins: int = 0
    """The number of a match's parents that the pattern names. They must not be renamed."""
    asks: bool = False
    """A match requires approval, instead of being denied."""
    is_builtin: bool = False
    """The rule is on by default, and `policy.without` turns it off by `name`."""
    exempts_tracked_files: bool = False
    """The rule does not cover a file that git tracks unchanged."""
    protects_git: bool = False
    """The rule covers paths from which git loads code: hooks, config and `.git` pointers."""
    ignores_case: bool = False
    """The rule also matches paths that differ in case, as the host's file system does."""
    scope: RuleScope = "processes"
    """What the rule binds. "processes": sync, file calls and, through masks, processes. "calls":
    sync and file calls. "sync": only what passes between a private copy and the host."""

    def to_message(self) -> PathRuleMessage:
        """Convert the rule to the form that `PathRuleSet` and the worker take."""
        return PathRuleMessage(
            name=self.name,
            hides=self.hides,
            regex=self.regex,
            literal=self.literal,
            base=self.base,
            depth=self.depth,
            pins=self.pins,
            asks=self.asks,
            is_builtin=self.is_builtin,
            exempts_tracked_files=self.exempts_tracked_files,
            protects_git=self.protects_git,
            ignores_case=self.ignores_case,
            scope=self.scope,
        )


@dataclass(frozen=True, slots=True)
class Mask:
    """A mount that enforces a `PathRule` on one path."""

    path: str
    kind: Literal["hidden", "read-only", "pinned"]
    is_directory: bool


@dataclass(frozen=True, slots=True)
class Layout:
    """The target's directories and features, as the worker reports them. Paths are real paths."""

    workspace: str
    user_home: str
    """The expansion of `~` in a rule."""
    system_paths: tuple[str, ...]
    """The paths that every process may read, so that programs can start."""
    git_directories: tuple[str, ...]
    """The workspace's git directories that lie outside it, as those of a linked worktree do."""
    git_code_paths: tuple[str, ...]
    """Further paths from which the user's git loads code: config includes, `core.hooksPath`."""
    compartments_directory: str
    """The directory that contains each compartment's `<name>/home` and `<name>/tmp`."""
    has_private_tmp: bool
    """Each compartment has its own /tmp and /dev/shm. Otherwise only the main one may use them."""
    env: Mapping[str, str]
    shell: str
    real_paths: Mapping[str, str]
    """The real path of each literal path in the policy."""
    enforced: frozenset[Protection]
    has_shared_tmp: bool = False
    """/tmp is shared with other programs, so not even the main compartment may use it."""
    git_objects_directory: str | None = None
    """Where the host's git objects are mounted read-only, if the target can mount them."""
    host_directory: str | None = None
    """The host's workspace, if the target is the host and `workspace` is a copy of it."""
    is_private: bool = False
    """The workspace was created for this sandbox, and only the sandbox and sync write to it."""
    mounted_paths: tuple[str, ...] = ()
    """The directories in a private workspace that are the host's own, mounted in place."""


@dataclass(frozen=True, slots=True)
class Account:
    name: str
    ids: tuple[int, ...]
    """The uid, the primary gid, then the supplementary gids."""


@dataclass(frozen=True, slots=True)
class Grant:
    """What one plugin's compartment may access."""

    compartment_name: str
    """The compartment's name: "main" for the built-in plugins and direct calls."""
    read: tuple[str, ...]
    """Absolute paths. Of the entries in `read`, `write` and `private` that contain a path, the
    longest decides."""
    write: tuple[str, ...]
    private: tuple[str, ...]
    """Writable, and not shared with other compartments: HOME and the temporary directories."""
    home: str
    tmp: str
    denies: tuple[PathRule, ...] = ()
    hosts: tuple[str, ...] = ()
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    account: Account | None = None
    """The user to run as, if not the sandbox's. Only a disposable container allows another."""
