"""The `policy` section of the config. The docstrings are also the JSON Schema's descriptions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, Literal

from seamkit.capabilities.formats import (
    BuiltInRuleName,
    CommandRuleText,
    Count,
    Duration,
    HostRuleText,
    LiteralPath,
    Name,
    PathRuleText,
    PositiveFloat,
    PositiveInt,
    SetByLoader,
    Size,
)

DEFAULT_TIMEOUT = 120

Protection = Literal["files", "masks", "network", "processes", "memory", "cpus", "process-count"]
"""What the kernel enforces, by the names that `policy.unenforced` accepts."""


@dataclass(frozen=True, slots=True)
class Rule:
    """One item of a list under `allow`, `deny` or `ask`."""

    effect: Literal["allow", "deny", "ask"]
    kind: Literal["read", "write", "commands", "hosts", "tools", "models"]
    pattern: str
    origin: str = ""
    """Where the rule is defined, as file:line."""


@dataclass(frozen=True, slots=True)
class AllowLists:
    """What the sandbox may access. A list that is unset has its default."""

    read: tuple[LiteralPath, ...] | None = None
    """Literal paths that may be read, in addition to the defaults."""
    write: tuple[LiteralPath, ...] | None = None
    """Literal paths that may be written, instead of the workspace. [] allows none."""
    hosts: tuple[HostRuleText, ...] | None = None
    """Hosts that the sandbox may connect to: example.com, *.example.com, example.com:8443."""
    models: tuple[Name, ...] | None = None
    """Models that may be used. The default is every configured model."""


@dataclass(frozen=True, slots=True)
class RestrictionLists:
    """The patterns under `deny` or `ask`."""

    read: tuple[PathRuleText, ...] = ()
    """Gitignore patterns, without "!". A path that cannot be read cannot be written either."""
    write: tuple[PathRuleText, ...] = ()
    """Gitignore patterns, without "!"."""
    commands: tuple[CommandRuleText, ...] = ()
    """Commands, such as "git push". These rules prevent accidents and are no security boundary."""
    hosts: tuple[HostRuleText, ...] = ()
    tools: tuple[Name, ...] = ()


@dataclass(frozen=True, slots=True)
class Limits:
    """Resource limits. A limit that is unset is not enforced."""

    max_timeout: Duration | None = field(default=None, metadata={"alias": "timeout"})
    """The default and the maximum timeout of a command."""
    memory: Size | None = None
    cpus: PositiveFloat | None = None
    processes: PositiveInt | None = None
    calls: Count | None = None
    """The maximum number of tool calls, for each plugin."""
    tokens: Count | None = None
    """The maximum number of model tokens, for each plugin."""

    @property
    def timeout(self) -> float:
        """The timeout in seconds of a command that specifies none."""
        return self.max_timeout or DEFAULT_TIMEOUT


@dataclass(frozen=True)
class PolicySettings:
    """The rules and limits of a sandbox."""

    allow: AllowLists = AllowLists()
    deny: RestrictionLists = RestrictionLists()
    """Always denied. These rules accumulate: a later layer cannot remove one."""
    ask: RestrictionLists = RestrictionLists()
    """Denied unless the approver agrees. These rules also accumulate."""
    without: frozenset[BuiltInRuleName] = frozenset()
    """Built-in deny rules to disable."""
    unenforced: frozenset[Protection] = frozenset()
    """Protections to waive if the target's kernel cannot enforce them."""
    limits: Limits = Limits()
    disposable: bool = False
    """The target is a disposable container: all of it is writable, and its own user is used."""
    origins: SetByLoader[Mapping[tuple[str, str, str], str]] = field(
        default_factory=dict, repr=False, compare=False
    )
    """The file:line of each (effect, kind, pattern), in the order of definition."""

    @cached_property
    def rules(self) -> tuple[Rule, ...]:
        """Every distinct rule, in the order of definition."""
        keys: list[Any] = [
            (effect, kind.name, pattern)
            for effect in ("allow", "deny", "ask")
            for kind in fields(getattr(self, effect))
            for pattern in getattr(getattr(self, effect), kind.name) or ()
        ]
        indexes = {key: index for index, key in enumerate(self.origins)}
        ordered = sorted(dict.fromkeys(keys), key=lambda key: indexes.get(key, len(indexes)))
        return tuple(Rule(key[0], key[1], key[2], self.origins.get(key, "")) for key in ordered)

    @cached_property
    def explicit_allow_kinds(self) -> frozenset[str]:
        """The kinds whose `allow` list is set, even to []."""
        kinds = (kind.name for kind in fields(self.allow))
        return frozenset(kind for kind in kinds if getattr(self.allow, kind) is not None)
