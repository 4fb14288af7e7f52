"""The package's imports, read from its source: eager, lazy, function-level and for mypy only."""

import ast
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
LAYERS = ("capabilities", "policies", "providers", "consumers")


def is_in_package(module, package):
    return module == package or module.startswith(package + ".")


@cache
def find_modules():
    """Map each module's installed name to its source file."""
    modules = {}
    for directory in ("runtime", *LAYERS):
        for path in (REPOSITORY / directory).rglob("*.py"):
            parts = ("seamkit", *path.relative_to(REPOSITORY).with_suffix("").parts)
            name = ".".join(parts).replace("seamkit.runtime", "seamkit", 1)
            modules[name.removesuffix(".__init__")] = path
    return modules


def find_imports(source, package):
    """Return the modules that `source` imports. Relative imports start at `package`."""
    imported = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{parent}.{alias.name}"
                imported.add(submodule if submodule in find_modules() else parent)
    return imported


@cache
def build_import_graph():
    """Map each module to the modules that it imports."""
    return {
        name: find_imports(
            path.read_bytes(), name if path.stem == "__init__" else name.rpartition(".")[0]
        )
        for name, path in find_modules().items()
    }


def list_imports(package):
    """Return an (importer, imported) pair for each import in `package`."""
    return [
        (module, imported)
        for module, imports in build_import_graph().items()
        if is_in_package(module, package)
        for imported in sorted(imports)
    ]
