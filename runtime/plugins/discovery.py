"""Resolves a plugin's specifier to its manifest and files, without running any of its code."""

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Literal, NamedTuple
lazy from importlib.metadata import entry_points

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.manifest import Filesystem, Manifest, Network, validate_manifest
from seamkit.capabilities.tools import Tool
from seamkit.config import PluginEntry, load_manifest, parse_config
from seamkit.consumers.tools import files, shell
from seamkit.plugins.fingerprint import CodeFingerprint
from seamkit.state.paths import get_state_directory

BUILT_IN_PLUGINS = frozendict(files=files, shell=shell)
ENTRY_POINT_GROUP = "seamkit.plugins"
MANIFEST_FILE_NAME = "plugin.yaml"

type PluginKind = Literal["built-in", "trusted", "confined", "mcp"]


@dataclass(frozen=True)
class Plugin:
    manifest: Manifest
    kind: PluginKind
    configured_secrets: tuple[str, ...] = ()
    """The secrets that the plugin's entry in the config lists."""
    source: object = None
    """The module or object that defines the tools, if it is already loaded in this process."""
    directory: Path | None = None
    """The base of relative paths in the manifest's `entry` or `command`."""
    code_paths: tuple[Path, ...] = ()
    """Paths that the plugin may read regardless of its manifest."""
    manifest_path: Path | None = None
    package: str | None = None
    """The import name of `directory`, for an installed plugin."""
    fingerprint: CodeFingerprint = field(default_factory=CodeFingerprint, compare=False, repr=False)

    @property
    def name(self) -> str:
        return self.manifest.name

    @property
    def is_in_process(self) -> bool:
        return self.kind in ("built-in", "trusted")

    @property
    def protected_paths(self) -> list[Path]:
        """The plugin's code and manifest, which the sandbox must not write."""
        path = self.manifest_path
        if path and not any(_contains_path(code_path, path) for code_path in self.code_paths):
            return [*self.code_paths, path]
        return [*self.code_paths]

    def read_secrets(self) -> dict[str, str]:
        """Return the environment variables that both the config and the manifest list."""
        requested = self.manifest.secrets
        names = [name for name in self.configured_secrets if name in requested or "*" in requested]
        if missing := [name for name in names if name not in os.environ]:
            raise ConfigError(
                f"the plugin {self.name} is given the secret {missing[0]}, but that variable is "
                "not set. Set it, or remove it from the plugin's secrets in the config.",
                key="plugins",
            )
        return {name: os.environ[name] for name in names}


class _InstalledPackage(NamedTuple):
    name: str
    """The dotted name in the entry point."""
    directory: Path
    top_level_directory: Path


def find_plugin(specifier: object, workspace: Path | None) -> Plugin:
    """Resolve an item of the config's `plugins`, a `Tool`, or an object with a MANIFEST."""
    if isinstance(specifier, Mapping) and not _is_name_or_path(specifier.get("use", "")):
        if unknown := set(specifier) - {"use", "secrets", "trusted"}:
            raise ConfigError(f"{unknown.pop()!r} is not a key of a plugin's entry", key="plugins")
        if isinstance(secrets := specifier.get("secrets", ()), str):
            raise ConfigError("secrets takes a list of names", key="plugins")
        plugin = replace(_resolve_object(specifier["use"]), configured_secrets=tuple(secrets))
    elif isinstance(specifier, PluginEntry | Mapping) or _is_name_or_path(specifier):
        entry = specifier if isinstance(specifier, PluginEntry) else _parse_entry(specifier)
        plugin = replace(_resolve_entry(entry, workspace), configured_secrets=entry.secrets)
    else:
        plugin = _resolve_object(specifier)
    _validate_plugin(plugin)
    return plugin


def _validate_plugin(plugin: Plugin) -> None:
    if plugin.kind != "built-in" and plugin.name.lower() in BUILT_IN_PLUGINS:
        raise _create_error(plugin, "has the name of a built-in plugin. Rename it.")
    if plugin.manifest.provides and plugin.kind != "trusted":
        raise _create_error(
            plugin,
            f"provides {plugin.manifest.provides[0]}, and a service runs in the host process. "
            "That requires Python code, and trusted: true in the plugin's entry in the config.",
        )
    plugin.read_secrets()  # Raises if one is unset.


def _is_name_or_path(specifier: object) -> bool:
    return isinstance(specifier, str | os.PathLike)


def _parse_entry(specifier: object) -> PluginEntry:
    entry = dict(specifier) if isinstance(specifier, Mapping) else {"use": specifier}
    if isinstance(use := entry.get("use"), os.PathLike):
        entry["use"] = os.path.abspath(use)
    return parse_config({"plugins": [entry]}).plugins[0]


def _resolve_object(source: object) -> Plugin:
    manifest = getattr(source, "MANIFEST", None)
    if source in BUILT_IN_PLUGINS.values() and manifest:
        return Plugin(manifest, "built-in", source=source)
    if isinstance(source, Tool):
        manifest = Manifest(
            source.name.lstrip("_"),
            permissions=("fs.read", "fs.write", "shell.run", "subprocess.spawn", "model.invoke"),
            network=Network(("*",)),
            filesystem=Filesystem(("*",), ("*",)),
            secrets=("*",),
        )
        source = SimpleNamespace(TOOLS=[source])
    if not isinstance(manifest, Manifest):
        raise ConfigError(
            f"{source!r:.80} is not a plugin. Pass a name, a path, a function decorated with "
            "seamkit.tool, or an object whose MANIFEST is a seamkit.Manifest."
        )
    validate_manifest(manifest)
    return Plugin(manifest, "trusted", source=source)


def _resolve_entry(entry: PluginEntry, workspace: Path | None) -> Plugin:
    if entry.manifest:
        return _resolve_manifest(
            entry, entry.manifest, (entry.base_directory or Path.cwd()).resolve(), None
        )
    if isinstance(entry.use, Path):
        return _resolve_path(entry, entry.use.resolve(), workspace)
    if module := BUILT_IN_PLUGINS.get(str(entry.use)):
        return _resolve_object(module)
    package = _find_installed_package(str(entry.use))
    plugin = _resolve_path(entry, package.directory, workspace)
    return replace(plugin, package=package.name, code_paths=(package.top_level_directory,))


def _resolve_path(entry: PluginEntry, path: Path, workspace: Path | None) -> Plugin:
    manifest_path = path / MANIFEST_FILE_NAME if path.is_dir() else path
    if not manifest_path.is_file():
        raise ConfigError(
            f"there is no plugin at {path}: {manifest_path.name} is missing", key="plugins"
        )
    directory = manifest_path.parent
    plugin = _resolve_manifest(entry, load_manifest(manifest_path), directory, manifest_path)
    # A directory that contains more than the plugin must not be readable as the plugin's code.
    user_paths = (Path.home().resolve(), get_state_directory().resolve(), workspace)
    is_shared = any(user_path and user_path.is_relative_to(directory) for user_path in user_paths)
    if is_shared or manifest_path.name != MANIFEST_FILE_NAME:
        return plugin
    return replace(plugin, code_paths=(directory,))


def _resolve_manifest(
    entry: PluginEntry, manifest: Manifest, directory: Path, manifest_path: Path | None
) -> Plugin:
    """Return a plugin whose `code` is at most one file: its entry, or its command's script."""
    kind: PluginKind = "mcp" if manifest.command else "trusted" if entry.trusted else "confined"
    plugin = Plugin(manifest, kind, directory=directory, manifest_path=manifest_path)
    if manifest.command:
        for argument in manifest.command:
            path = directory / argument
            is_relative_file = not os.path.isabs(argument) and os.path.isfile(path)
            if is_relative_file and _contains_path(directory, path):
                return replace(plugin, code_paths=(path.resolve(),))
        return plugin
    if not manifest.entry:
        raise _create_error(plugin, "needs an entry (a Python file) or a command (an MCP server)")
    script = directory / manifest.entry
    if script.suffix != ".py" or not os.path.isfile(script):
        raise _create_error(
            plugin, f"has the entry {manifest.entry}, but {script} is not a Python file"
        )
    if manifest_path and not _contains_path(directory, script):
        raise _create_error(plugin, f"has an entry outside its directory, {directory}")
    return replace(plugin, code_paths=(script.resolve(),))


def _contains_path(directory: Path, path: Path) -> bool:
    return path.resolve().is_relative_to(directory)


def _find_installed_package(plugin_name: str) -> _InstalledPackage:
    group = entry_points(group=ENTRY_POINT_GROUP)
    packages = sorted({point.module for point in group if point.name == plugin_name})
    if not packages:
        available = ", ".join([*BUILT_IN_PLUGINS, *sorted(group.names)])
        raise ConfigError(
            f"there is no plugin called {plugin_name}. Available plugins: {available}. "
            f"For a directory, write ./{plugin_name}",
            key="plugins",
        )
    if len(packages) > 1:
        raise ConfigError(
            f"{' and '.join(packages)} both provide a plugin called {plugin_name}. Uninstall one.",
            key="plugins",
        )
    (package,) = packages
    top_level_name, *subpackages = package.split(".")
    # With a dotted name, find_spec would import the parent packages.
    spec = importlib.util.find_spec(top_level_name)
    for location in (spec and spec.submodule_search_locations) or ():
        top_level_directory = Path(location).resolve()
        directory = top_level_directory.joinpath(*subpackages)
        if (directory / MANIFEST_FILE_NAME).is_file():
            return _InstalledPackage(package, directory, top_level_directory)
    raise ConfigError(
        f"the entry point of the plugin {plugin_name} is {package}, "
        f"which is not a package with a {MANIFEST_FILE_NAME}",
        key="plugins",
    )


def _create_error(plugin: Plugin, description: str) -> ConfigError:
    file = str(plugin.manifest_path) if plugin.manifest_path else None
    return ConfigError(f"the plugin {plugin.name} {description}", file=file)
