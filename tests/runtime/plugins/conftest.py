import json
import shutil

import pytest

from tests.support.plugins import SAMPLES
from tests.targets import create_provider_fixture

# Plugins behave differently when the workspace is the host's directory, a mount or a copy.
provider = create_provider_fixture("local", "docker", "ssh")


@pytest.fixture
def local_config(workspace):
    return {"workspace": str(workspace)}


@pytest.fixture
def make_plugin(tmp_path):
    """A function that creates a plugin directory from a sample, and returns its path."""

    def create_directory(sample, parent=tmp_path, **manifest_keys):
        entry = {} if "command" in manifest_keys else {"entry": f"{sample}.py"}
        manifest = {"name": sample} | entry | manifest_keys
        directory = parent / manifest["name"]
        directory.mkdir()
        shutil.copy(SAMPLES / f"{sample}.py", directory)
        (directory / "plugin.yaml").write_text(json.dumps({"plugin": manifest}))
        return str(directory)

    return create_directory
