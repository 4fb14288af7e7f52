"""Collects the layers of a config, in order."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.manifest import Manifest
from seamkit.config.model import Config
from seamkit.state.paths import get_user_config_path
lazy from seamkit.config.build import build_config
lazy from seamkit.config.export import export_config
lazy from seamkit.config.manifest_file import read_manifest
lazy from seamkit.config.nodes import Node, build_tree
lazy from seamkit.config.profiles import find_profile
lazy from seamkit.config.reader import parse_override, read_file

LayerSource = str | os.PathLike[str] | Mapping[str, Any] | Config
ConfigSource = LayerSource | Sequence[LayerSource] | None


def load_config(
    source: ConfigSource = None, *, profile: str | None = None, overrides: Sequence[str] = ()
) -> Config:
    """Merge the profile, the user's config file, each source and each `key=value` override.

    No file in the current directory is read unless `source` names it.

    Raises:
        ConfigError: a value is invalid. The error has its file, line and key.
    """
    items: list[Any] = list(source) if isinstance(source, list | tuple) else [source]
    sources = [item for item in items if item is not None]
    if len(sources) == 1 and isinstance(sources[0], Config) and not (profile or overrides):
        return sources[0]
    if os.path.lexists(user_file := get_user_config_path()):
        sources.insert(0, user_file)
    if not (sources or overrides or profile is not None):
        return Config()
    config = _load_layers(
        sources, profile, [overrides] if isinstance(overrides, str) else overrides
    )
    if profile == "read-only":
        _warn_about_writable_paths(config)
    return config


def parse_config(data: Mapping[str, Any]) -> Config:
    """Validate `data` as the only layer, without the user's config file."""
    return build_config([build_tree(data, Node(None))], [])


def load_manifest(path: str | os.PathLike[str]) -> Manifest:
    """Read a plugin.yaml file. Raise `ConfigError`, as `load_config` does."""
    return read_manifest(_get_absolute_path(path))


def _load_layers(
    sources: list[LayerSource], profile_name: str | None, overrides: Sequence[str]
) -> Config:
    files: list[Path] = []
    if profile_name is not None:
        profile = find_profile(profile_name)
        files += [profile.file] if profile.file else []
        sources = [*profile.bundles, *sources]
    layers = []
    for source in sources:
        if isinstance(source, Config):
            layers.append(export_config(source))
            files += source.files
        elif isinstance(source, Mapping):
            layers.append(build_tree(source, Node(None)))
        else:
            layers.append(read_file(path := _get_absolute_path(source)))
            if path.is_file():  # It may be a pipe, as from <(...).
                files += [path, path.resolve()]
    return build_config([*layers, *map(parse_override, overrides)], files)


def _warn_about_writable_paths(config: Config) -> None:
    for rule in config.policy.rules:
        if (rule.effect, rule.kind) == ("allow", "write"):
            logging.getLogger("seamkit").warning(
                "%s stays writable: allow.write at %s replaces the read-only profile's. "
                "Add --set 'policy.allow.write=[]'.",
                rule.pattern,
                rule.origin,
            )


def _get_absolute_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"expected a path, a dict or a Config; found {type(path).__name__}")
    return Path(os.path.expanduser(path)).absolute()
