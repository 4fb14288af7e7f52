import os
from importlib.util import find_spec

import pytest

from tests.support.sample_project import create_project
from tests.targets import create_provider_fixture

if not find_spec("claude_agent_sdk") and os.environ.get("CI") != "true":
    # To run them: scripts/setup --group frameworks
    collect_ignore = ["test_claude_agent.py", "test_examples.py", "test_frameworks.py"]


provider = create_provider_fixture("local", "docker")


@pytest.fixture
def config(config, workspace):
    create_project(workspace)
    return config
