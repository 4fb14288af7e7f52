"""Imports a plugin's Python code, in the host process or in a confined one."""

import importlib
import importlib.util
import inspect
import itertools
import re
import sys
import traceback
from contextlib import AsyncExitStack
from pathlib import Path
from types import ModuleType

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.tools import Tool

TOOL_NAME_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"

_package_ids = itertools.count(1)


def import_entry(
    exit_stack: AsyncExitStack,
    directory: Path,
    entry: str,
    package: str | None,
    *,
    is_single_file: bool,
) -> ModuleType:
    """Import the file `entry` in `directory`.

    An installed plugin is imported from `package`. Any other is read from disk on every call, into
    a new package that `exit_stack` unloads. Unless `is_single_file`, it may import its siblings.
    """
    if package:
        parts = [part for part in Path(entry).with_suffix("").parts if part != "__init__"]
        return importlib.import_module(".".join([package, *parts]))
    entry_path, package_name = directory / entry, f"seamkit_plugin_{next(_package_ids)}"
    exit_stack.callback(_unload_package, package_name)
    importlib.invalidate_caches()
    init_path = entry_path.with_name("__init__.py")
    search_locations = [] if is_single_file else [str(entry_path.parent)]
    package_module = _create_module(package_name, init_path, search_locations)
    if entry_path == init_path:
        return _execute_module(package_module, entry_path)
    if not is_single_file and init_path.is_file():
        _execute_module(package_module, init_path)
    # The module has its regular name, so that a sibling that imports it gets the same instance.
    name = f"{package_name}.{entry_path.stem.replace('.', '_')}"
    if module := sys.modules.get(name):
        return module
    return _execute_module(_create_module(name, entry_path, None), entry_path)


def collect_tools(source: object) -> list[Tool]:
    """Return `source.TOOLS` or, if that is undefined, every attribute that is a `Tool`."""
    tools = getattr(source, "TOOLS", None)
    if tools is None:
        attributes = {**vars(type(source)), **getattr(source, "__dict__", {})}.values()
        return list({id(value): value for value in attributes if isinstance(value, Tool)}.values())
    if invalid := [value for value in tools if not isinstance(value, Tool)]:
        raise ConfigError(f"TOOLS contains {invalid[0]!r:.80}. Decorate it with seamkit.tool.")
    return list(tools)


def validate_tool(tool: Tool) -> None:
    """Reject an invalid tool at load time, before it can break the listing of all tools."""
    if not isinstance(tool, Tool):
        raise ConfigError(f"{tool!r:.80} is not a tool. Decorate it with seamkit.tool.")
    try:
        if not re.fullmatch(TOOL_NAME_PATTERN, tool.name):
            raise ValueError("a name has up to 128 ASCII letters, digits, _ . and -")
        if inspect.isasyncgenfunction(tool.function):
            raise TypeError("it must return its result, not yield it")
        if tool.schema is None and not _has_context_parameter(tool):
            raise TypeError(f"its first parameter must be ctx, as in def {tool.name}(ctx, ...)")
        _ = tool.input_schema
    except Exception as error:
        reason = str(error).partition("\n")[0]
        raise ConfigError(f"the tool {tool.name!r:.80} is invalid: {reason}") from error


def describe_exception(error: BaseException, directory: Path | None) -> str:
    """Format `error`, with the innermost traceback frame whose file is in `directory`."""
    description = f"{type(error).__name__}: {error}"
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if directory and Path(frame.filename).is_relative_to(directory):
            return f"{description} ({frame.filename}, line {frame.lineno})"
    return description


def has_setup(source: object) -> bool:
    return callable(getattr(source, "setup", None))


def _create_module(name: str, path: Path, search_locations: list[str] | None) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec  # Every path that ends in .py has a spec.
    spec.submodule_search_locations = search_locations
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    return module


def _execute_module(module: ModuleType, path: Path) -> ModuleType:
    # Bypass the bytecode cache: the sandbox can write the __pycache__ of a single-file plugin.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _has_context_parameter(tool: Tool) -> bool:
    """Without this check, the tool's first argument would silently receive the context."""
    first = next(iter(inspect.signature(tool.function).parameters.values()), None)
    if first is None:
        return False
    label = first.name if first.annotation is first.empty else str(first.annotation)
    return first.name.strip("_") in ("", "ctx") or "context" in label.lower()


def _unload_package(package: str) -> None:
    for name in list(sys.modules):
        if name.partition(".")[0] == package:
            del sys.modules[name]
