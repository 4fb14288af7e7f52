import subprocess
import sys

import seamkit


def list_imported_modules(statement):
    program = f"{statement}\nimport sys\nprint(*sys.modules)"
    stdout = subprocess.check_output([sys.executable, "-c", program], text=True)
    return {name for name in stdout.split() if name.startswith("seamkit")}


def test_importing_the_package_imports_no_submodule():
    assert list_imported_modules("import seamkit; dir(seamkit)") == {"seamkit"}


def test_importing_the_tool_decorator_imports_only_its_module():
    expected = {"seamkit", "seamkit.capabilities", "seamkit.capabilities.tools"}
    assert list_imported_modules("from seamkit import tool") == expected


def test_a_star_import_and_dir_give_the_public_names():
    namespace = {}
    exec("from seamkit import *", namespace)
    del namespace["__builtins__"]
    assert sorted(namespace) == dir(seamkit) == sorted(seamkit.__all__)
    assert namespace["open"] is seamkit.core.sandbox.open
