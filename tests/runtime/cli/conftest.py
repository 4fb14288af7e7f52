import json
import subprocess
import sys

import pytest

from tests.targets import create_provider_fixture

provider = create_provider_fixture("local")


@pytest.fixture
def build_argv(config, tmp_path):
    """Return a function that builds the command line of a subcommand, with the test's config."""
    file = tmp_path / "config.yaml"
    file.write_text(json.dumps(config))
    return lambda name, *arguments: [sys.executable, "-m", "seamkit", name, "-c", file, *arguments]


@pytest.fixture
def run_cli(build_argv):
    def run_cli(*arguments, **options):
        options = options or {"stdin": subprocess.DEVNULL}
        return subprocess.run(build_argv(*arguments), capture_output=True, timeout=60, **options)

    return run_cli
