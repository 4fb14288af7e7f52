import subprocess
import sys

import pytest

PROGRAM = """
import sys

import seamkit
from seamkit import backends

name, package = sys.argv[1:]
assert package not in sys.modules
sys.modules[package] = None
try:
    getattr(backends, name)
except seamkit.ConfigError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("name", "package", "extra"),
    [
        ("DeepAgentsBackend", "deepagents", "deepagents"),
        ("InspectSandbox", "inspect_ai", "inspect"),
        ("MiniSweEnvironment", "minisweagent", "mini-swe-agent"),
        ("OpenAIAgentsSession", "agents", "openai-agents"),
        ("PydanticAIWorkspace", "pydantic_ai", "pydantic-ai"),
    ],
)
def test_missing_framework_raises_config_error_naming_the_extra(name, package, extra):
    argv = [sys.executable, "-c", PROGRAM, name, package]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"Add the {extra} extra" in result.stdout
