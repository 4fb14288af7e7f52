"""The probe must reject every Python that lacks a module which the worker imports."""

import ast
import sys
from pathlib import Path

from seamkit.providers import portable, worker
from seamkit.providers.docker.probe import REQUIRED_MODULES

# Built into every interpreter, or needed to start it or to import a required module.
ALWAYS_AVAILABLE_MODULES = {
    *("__future__", "_socket", "collections", "contextlib", "enum", "errno", "functools", "gc"),
    *("importlib", "itertools", "marshal", "os", "stat", "sys", "time"),
}


def iterate_unconditional_imports(package):
    for path in Path(package.__file__).parent.rglob("*.py"):
        for node in ast.parse(path.read_text()).body:
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_the_probe_checks_every_optional_module_that_the_worker_imports():
    imported = {*iterate_unconditional_imports(worker), *iterate_unconditional_imports(portable)}
    expected = (imported & sys.stdlib_module_names) - ALWAYS_AVAILABLE_MODULES
    assert expected - set(REQUIRED_MODULES.split()) == set()
