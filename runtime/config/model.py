"""The config model: the structure of the file, and what the runtime reads.

Validation and the JSON Schema are derived from these dataclasses, and the docstrings become the
schema's descriptions. A field's key in the file is its `alias`, or else its name. The `policy`
section is in `capabilities.settings`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

lazy from pydantic import AfterValidator, BeforeValidator

from seamkit.capabilities.formats import (
    Duration,
    Name,
    Port,
    SetByLoader,
    Text,
    VariableName,
    VariablePattern,
    Variables,
    check_not_blank,
    validate_as,
)
from seamkit.capabilities.manifest import Manifest, validate_manifest
from seamkit.capabilities.provider import Provider
from seamkit.capabilities.settings import PolicySettings
from seamkit.state.paths import get_state_directory
lazy from seamkit.capabilities.llm import Model, Route
lazy from seamkit.providers.local import Local

type WorkspacePath = Annotated[Path, BeforeValidator(check_not_blank)]
type ValidManifest = Annotated[Manifest, AfterValidator(validate_manifest)]
type PluginSource = Annotated[str | Path, validate_as(Name)]
type PluginItem = Annotated[
    PluginEntry, BeforeValidator(_expand_plugin_name, json_schema_input_type=str | PluginEntry)
]
type AuditPath = Annotated[
    Path | None,
    validate_as(bool | Path),
    BeforeValidator(_check_audit_value),
    AfterValidator(_resolve_audit_value),
]
# The class of a provider or route depends on its value, so `config.build` validates these two.
type ProviderSection = Annotated[Provider, validate_as(Any)]
type RouteSection = Annotated[Route | Model, validate_as(Any)]


@dataclass(frozen=True, slots=True)
class EnvSettings:
    """The environment of commands."""

    set: Variables = field(default_factory=dict)
    """Variables to set for every command."""
    passed: tuple[VariableName, ...] = field(default=(), metadata={"alias": "pass"})
    """Names of the host's variables to forward to every command."""
    expose: tuple[VariablePattern, ...] = ()
    """Keys, or patterns such as "VITE_*", that the private copy of each hidden env file keeps."""


@dataclass(frozen=True, slots=True)
class ShellSettings:
    """The shell of the bash tool."""

    init: Text = ""
    """Shell code that runs before commands, such as "source /opt/env/bin/activate"."""


@dataclass(frozen=True, slots=True)
class PluginEntry:
    """One plugin to load."""

    use: PluginSource | None = None
    """The name of a built-in or installed plugin, or a path such as ./plugins/reviewer."""
    manifest: ValidManifest | None = field(default=None, metadata={"alias": "plugin"})
    """An inline manifest, instead of `use`."""
    secrets: tuple[VariableName, ...] = ()
    """Names of the host's variables that this plugin may receive."""
    trusted: bool = False
    """Import the plugin's code into the host process, unconfined."""
    base_directory: SetByLoader[Path | None] = None
    """The directory of the config file. An inline manifest's paths are relative to it."""

    def __post_init__(self) -> None:
        if (self.use is None) == (self.manifest is None):
            raise ValueError("set either use (a name or a path) or plugin (a manifest)")


def _get_default_audit_path() -> Path:
    return get_state_directory() / "audit.jsonl"


@dataclass(frozen=True, slots=True)
class Config:
    """The configuration of a sandbox."""

    workspace: WorkspacePath | None = None
    """A directory on the host. No file is sent to another machine unless this is set."""
    provider: ProviderSection = field(default_factory=lambda: Local())
    """Where the tools run. The default is {type: local}."""
    policy: PolicySettings = field(default_factory=PolicySettings)
    env: EnvSettings = field(default_factory=EnvSettings)
    shell: ShellSettings = ShellSettings()
    ports: tuple[Port, ...] = ()
    """Ports in the sandbox to forward to the host's loopback interface."""
    plugins: tuple[PluginItem, ...] = (PluginEntry("files"), PluginEntry("shell"))
    """The default is [files, shell]."""
    llm: Mapping[str, RouteSection] = field(default_factory=dict)
    """Models, by route name."""
    audit: AuditPath = field(default_factory=_get_default_audit_path)
    """The audit log's path, or false to disable it. The default is in the state directory."""
    ttl: Duration | None = None
    """How long the files of a detached sandbox are retained."""
    files: SetByLoader[tuple[Path, ...]] = ()
    """Every file that was read."""
    workspace_alias: SetByLoader[Path | None] = field(default=None, repr=False, compare=False)
    """`workspace` as it was written: absolute, but with its symlinks unresolved."""
    origins: SetByLoader[Mapping[str, str]] = field(default_factory=dict, repr=False, compare=False)
    """The file:line of each value that is not a default, by key, as in "provider.image"."""

    @property
    def env_set(self) -> Mapping[str, str]:
        return self.env.set

    @property
    def host_variable_names(self) -> list[str]:
        """The names of the host's environment variables that this config reads."""
        api_keys = [getattr(route, "key_variable", None) for route in self.llm.values()]
        api_keys.append(getattr(self.provider, "api_key_env", None))
        secrets = [name for plugin in self.plugins for name in plugin.secrets]
        return list(dict.fromkeys(filter(None, [*self.env.passed, *secrets, *api_keys])))


def _expand_plugin_name(value: object) -> object:
    return {"use": value} if isinstance(value, str) else value


def _check_audit_value(value: object) -> object:
    if str(check_not_blank(value)).lower() in ("none", "null"):
        raise ValueError(f"this would create a file named {value}. To disable the log, write false")
    return value


def _resolve_audit_value(value: bool | Path) -> Path | None:
    return _get_default_audit_path() if value is True else value or None
