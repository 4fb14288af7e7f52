"""A plugin's manifest, which declares all that the plugin may access, and its validation."""

import re
from dataclasses import dataclass
from typing import Literal, get_args

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.formats import HostRuleText, Name, Text, VariableName, check_literal_path

Permission = Literal[
    "fs.read", "fs.write", "image.read", "shell.run", "subprocess.spawn", "model.invoke"
]


def _require_string_sequences(section: object, *field_names: str) -> None:
    """Reject a bare string: ("./out") would be iterated as ".", "/" and so on."""
    for name in field_names:
        value = getattr(section, name)
        if not isinstance(value, tuple | list) or not all(isinstance(item, str) for item in value):
            problem = f"expected a tuple of strings, such as ('a',), found {value!r:.80}"
            raise ConfigError(problem, key=name)


@dataclass(frozen=True, slots=True)
class Network:
    """The hosts that a plugin requests access to."""

    allow: tuple[HostRuleText, ...] = ()

    def __post_init__(self) -> None:
        _require_string_sequences(self, "allow")


@dataclass(frozen=True, slots=True)
class Filesystem:
    """The literal paths that a plugin requests access to."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _require_string_sequences(self, "read", "write")


@dataclass(frozen=True, slots=True)
class Manifest:
    """In `filesystem` and `network`, "*" requests everything that the policy allows."""

    name: str
    entry: Name | None = None
    command: tuple[Text, ...] | None = None
    permissions: tuple[Permission, ...] = ()
    network: Network = Network()
    filesystem: Filesystem = Filesystem()
    secrets: tuple[VariableName, ...] = ()
    needs: tuple[str, ...] = ()
    provides: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _require_string_sequences(self, "permissions", "secrets", "needs", "provides")
        for name, expected_type in (("network", Network), ("filesystem", Filesystem)):
            if not isinstance(getattr(self, name), expected_type):
                raise ConfigError(f"expected a seamkit.{expected_type.__name__}", key=name)
        permissions = get_args(Permission)
        if unknown := [name for name in self.permissions if name not in permissions]:
            problem = f"{unknown[0]!r} is not known. Choose from: {', '.join(permissions)}."
            raise ConfigError(problem, key="permissions")


class InvalidManifest(ConfigError):
    """`location` is the key of the invalid value, from which the loader finds its line."""

    def __init__(self, name: str, reason: str, location: tuple[str | int, ...] = ()) -> None:
        super().__init__(f"the manifest of {name!r:.80} is invalid: {reason}")
        self.reason, self.location = reason, location


def validate_manifest(manifest: Manifest) -> Manifest:
    """Return `manifest` if a plugin may use it, whether it comes from a file or from Python.

    Raises:
        ConfigError: the name or a path is invalid, or `entry` and `command` conflict.
    """
    name = manifest.name
    if manifest.entry is not None and manifest.command is not None:
        raise InvalidManifest(name, "set entry (Python code) or command (an MCP server), not both")
    if manifest.command is not None and not manifest.command:
        raise InvalidManifest(name, "command names no program", ("command",))
    # The name is also a component of the paths of the plugin's directories.
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}", name):
        reason = f"{name!r:.80} is not a name. Use up to 64 letters, digits, _ . and -"
        raise InvalidManifest(name, reason, ("name",))
    for access in ("read", "write"):
        for index, path in enumerate(getattr(manifest.filesystem, access)):
            try:
                if path != "*":
                    check_literal_path(path)
            except ValueError as error:
                raise InvalidManifest(name, str(error), ("filesystem", access, index)) from None
    return manifest
