"""Inspect's conformance suite for sandbox environments."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

import seamkit
from seamkit.backends import InspectSandbox
from tests.targets.services import skip_or_fail

TESTS_THAT_ADD_USERS = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}


class NoOpSandbox(InspectSandbox):
    """Replaces each command with `true`, so that a regression cannot add users to this host."""

    async def exec(self, cmd, **options):
        return await super().exec(["true"], user="root")


@pytest.fixture(scope="module")
async def shared_box(suite_config):
    """Some tests need an unprivileged default user, and others need `user="root"` to work."""
    provider, profile = suite_config["provider"], None
    if provider["type"] == "docker":
        suite_config, profile = {"provider": provider | {"user": "nobody"}}, "container"
    async with seamkit.open(suite_config, profile=profile) as box:
        yield box


@pytest.fixture
async def sandbox_env(shared_box, request):
    if request.node.originalname in TESTS_THAT_ADD_USERS:
        if not shared_box.config.policy.disposable:
            reason = "only a disposable container supports the user parameter"
            request.applymarker(
                pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError)
            )
            return NoOpSandbox(shared_box)
        if not await shared_box.fs.exists("/sbin/adduser"):
            skip_or_fail("the test image lacks adduser: remove it, and start the services again")
    return InspectSandbox(shared_box)
