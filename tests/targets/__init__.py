"""The targets that every test of the `provider` fixture runs on."""

import os

import pytest

TARGETS = {
    "local": "local_provider",
    "docker": "docker_provider",
    "busybox": "busybox_provider",
    "ssh": "ssh_provider",
    "command": "command_provider",
    "e2b": "e2b_provider",
}
"""Each target's id, and the fixture that returns its provider config."""

if os.environ.get("SEAMKIT_TEST_E2B_KEY"):
    TARGETS["cloud"] = "e2b_cloud_provider"

PLUGINS = [
    "tests.targets.services",
    "tests.targets.command",
    "tests.targets.docker",
    "tests.targets.e2b",
    "tests.targets.local",
    "tests.targets.ssh",
    "tests.targets.sshd",
]
"""The modules that define those fixtures."""


def create_provider_fixture(*target_ids):
    """Return a `provider` fixture that is parametrized with `target_ids` only."""

    @pytest.fixture(params=target_ids)
    def provider(request):
        return request.getfixturevalue(f"{request.param}_provider")

    return provider
