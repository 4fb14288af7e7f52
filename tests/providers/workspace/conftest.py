import pytest

import seamkit
from tests.support.workspaces import COPYING_PROVIDER


@pytest.fixture
def open_copy(workspace):
    """Return a function that opens a sandbox on a copy of the workspace."""

    def open_sandbox(workspace=workspace, **policy):
        config = {"workspace": str(workspace), "provider": COPYING_PROVIDER, "policy": policy}
        return seamkit.open(config)

    return open_sandbox
