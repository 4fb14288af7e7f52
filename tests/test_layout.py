"""The layers of the package, and what each may import."""

import ast
import re
import subprocess
import sys
from graphlib import CycleError, TopologicalSorter

import pytest

from tests.support.import_graph import (
    LAYERS,
    REPOSITORY,
    build_import_graph,
    find_imports,
    find_modules,
    is_in_package,
    list_imports,
)

PORTABLE = "seamkit.providers.portable"
WORKER = "seamkit.providers.worker"


def find_imports_outside(package, allowed_packages):
    imports = list_imports(package)
    assert imports
    return [
        (module, imported)
        for module, imported in imports
        if not any(is_in_package(imported, allowed) for allowed in allowed_packages)
    ]


def find_cycles(graph):
    """Return one cycle for each import that has to be removed to make `graph` acyclic."""
    graph = {module: set(imports) for module, imports in graph.items()}
    cycles = []
    while True:
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            cycles.append(" -> ".join(cycle))
            graph[cycle[0]].remove(cycle[1])
        else:
            return cycles


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_itself_the_capabilities_and_the_portable_package(layer):
    package = f"seamkit.{layer}"
    imports = find_imports_outside(package, [package, "seamkit.capabilities", PORTABLE])
    assert [pair for pair in imports if is_in_package(pair[1], "seamkit")] == []


@pytest.mark.parametrize("package", [PORTABLE, WORKER])
def test_code_for_the_target_imports_only_itself_and_the_standard_library(package):
    standard_library = [*sys.stdlib_module_names, "_sha1", "_sha256"]
    assert find_imports_outside(package, [package, PORTABLE, *standard_library]) == []


def test_the_host_imports_nothing_from_the_worker_but_its_bootstrap():
    imported_by_host = {
        imported
        for module, imported in list_imports("seamkit")
        if is_in_package(imported, WORKER) and not is_in_package(module, WORKER)
    }
    assert imported_by_host == {f"{WORKER}.bootstrap"}


def test_no_import_cycle_exists():
    cycles = find_cycles(build_import_graph())
    assert not cycles, "\n".join(cycles)


@pytest.mark.parametrize(
    "statement",
    [
        "import seamkit.llm",
        "lazy import seamkit.llm",
        "lazy from seamkit import llm",
        "from .llm import Message",
        "def load():\n    from seamkit.llm import Message",
        "if TYPE_CHECKING:\n    from seamkit.llm import Message",
    ],
)
def test_a_cycle_is_found_through_each_form_of_import(statement):
    graph = {"seamkit.agent": find_imports(statement, "seamkit"), "seamkit.llm": {"seamkit.agent"}}
    assert len(find_cycles(graph)) == 1


def test_code_for_the_target_has_python_38_syntax():
    scripts = ("seamkit.providers.docker.bundle", "seamkit.providers.docker.probe")
    paths = [
        path
        for module, path in find_modules().items()
        if any(is_in_package(module, package) for package in (PORTABLE, WORKER, *scripts))
    ]
    assert len(paths) > len(scripts)
    for path in paths:
        ast.parse(path.read_bytes(), path, feature_version=(3, 8))


def test_no_test_module_imports_another():
    imports = [
        (path.name, imported)
        for path in (REPOSITORY / "tests").rglob("*.py")
        for imported in find_imports(path.read_bytes(), "tests")
        if is_in_package(imported, "tests")
    ]
    assert imports
    assert [pair for pair in imports if ".test_" in pair[1]] == []


def test_a_sandbox_with_no_config_imports_no_heavy_library(tmp_path):
    program = (
        "import seamkit, sys\n"
        "with seamkit.open_sync() as box: box.subprocess.run(['true'])\n"
        "print(*sys.modules)"
    )
    result = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    libraries = {"pydantic", "yaml", "jinja2", "tree_sitter", "jsonschema", "tqdm", "wcmatch"}
    sdks = {"docker", "paramiko", "e2b", "mcp", "openai", "anthropic"}
    assert set(result.stdout.split()) & (libraries | sdks) == set()


def test_the_docs_and_the_examples_import_only_public_modules():
    patterns = ("*.md", "docs/**/*.md", "examples/**/*.py")
    text = "\n".join(path.read_text() for pattern in patterns for path in REPOSITORY.glob(pattern))
    imported = set(re.findall(r"(?:from|import) seamkit\.([\w.]+)", text))
    assert imported == {"adapters", "agent", "backends", "llm", "testing"}
