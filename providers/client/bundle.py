"""The worker's modules, in the forms that the first stage accepts."""

import importlib.machinery
import importlib.util
import marshal
import os
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from seamkit.providers.worker import bootstrap

_PROVIDERS_DIRECTORY = os.path.dirname(os.path.dirname(bootstrap.__file__))
_PORTABLE_MARSHAL_VERSION = 4
"""Every supported Python reads plain data in this version."""

# The real parent packages import host code, so the worker gets empty ones.
_PARENT_PACKAGES = ("seamkit", "seamkit.providers")


class _ModuleFile(NamedTuple):
    name: str
    is_package: bool
    path: str


@cache
def build_source_bundle() -> bytes:
    """Return the marshalled source of every module."""
    modules = dict.fromkeys(_PARENT_PACKAGES, (True, b""))
    for module in _list_module_files():
        with open(module.path, "rb") as file:
            modules[module.name] = module.is_package, file.read()
    return marshal.dumps(modules, _PORTABLE_MARSHAL_VERSION)


@cache
def build_bytecode_bundle() -> bytes:
    """Return the marshalled code of every module, for a target with the host's bytecode version."""
    # A code object rather than b"", since the first `compile` in a process takes over 1 ms.
    empty_code = compile("", "<empty>", "exec")
    modules: dict[str, object] = dict.fromkeys(_PARENT_PACKAGES, (True, empty_code))
    for module in _list_module_files():
        loader = importlib.machinery.SourceFileLoader(module.name, module.path)
        modules[module.name] = module.is_package, loader.get_code(module.name)
    return marshal.dumps(modules)


def has_host_bytecode() -> bool:
    """Return whether `build_bytecode_bundle` will find .pyc files, and so be fast."""
    # The host never imports this module, so only an installer or an earlier bundle compiles it.
    path = os.path.join(_PROVIDERS_DIRECTORY, "worker", "calls.py")
    return os.path.exists(importlib.util.cache_from_source(path))


def _list_module_files() -> Iterator[_ModuleFile]:
    for package in ("portable", "worker"):
        for directory, subdirectories, file_names in os.walk(f"{_PROVIDERS_DIRECTORY}/{package}"):
            subdirectories[:] = sorted(set(subdirectories) - {"__pycache__"})
            relative_path = directory.removeprefix(_PROVIDERS_DIRECTORY)
            package_name = "seamkit.providers" + relative_path.replace("/", ".")
            for file_name in sorted(file_names):
                path = f"{directory}/{file_name}"
                if file_name == "__init__.py":
                    yield _ModuleFile(package_name, True, path)
                elif file_name.endswith(".py"):
                    yield _ModuleFile(f"{package_name}.{file_name[:-3]}", False, path)
