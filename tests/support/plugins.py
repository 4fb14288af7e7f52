"""Helpers for tests that load plugins and call their tools."""

import re
from pathlib import Path
from types import SimpleNamespace

from seamkit import Manifest

SAMPLES = Path(__file__).parents[1] / "runtime/plugins/samples"
EXAMPLES = Path(__file__).parents[2] / "examples/plugins"

FULL_ACCESS = frozendict(
    permissions=["fs.read", "fs.write", "shell.run", "subprocess.spawn", "model.invoke"],
    filesystem={"write": ["."]},
)
"""Manifest keys that grant every permission and the whole workspace."""

READ_BLOCKED = "No such file or directory|Permission denied"
"""The kernel's errors for a path that is outside the compartment's root, or is masked."""
WRITE_BLOCKED = f"{READ_BLOCKED}|Read-only file system"


async def call_tool(box, tool, /, **arguments):
    """Return the text of a tool call that must succeed."""
    result = await box.tools.call(tool, arguments)
    assert not result.is_error, result.text
    return result.text


async def assert_tool_error(box, tool, pattern, /, **arguments):
    """Assert that a tool call fails with text that matches `pattern`, and return the text."""
    result = await box.tools.call(tool, arguments)
    assert result.is_error, result.text
    assert re.search(pattern, result.text), result.text
    return result.text


def create_trusted_plugin(name, setup=None, tools=(), **manifest_keys):
    return SimpleNamespace(MANIFEST=Manifest(name, **manifest_keys), setup=setup, TOOLS=tools)


def create_service_plugin(name, events, needs=()):
    """Return a plugin that provides the service `name` and logs its start and stop to `events`."""

    def setup(host):
        events.append(f"start {name} {dict(host.services)}")
        host.provide(name, name.upper())
        host.on_stop(lambda: events.append(f"stop {name}"))

    return create_trusted_plugin(name, setup, needs=needs, provides=(name,))
