"""The contract tests that every provider must pass, as pytest classes.

To check a provider, subclass `ProviderContract` and give it a `box` fixture that opens a sandbox
on an empty workspace with the default policy. The tests run on anyio's pytest plugin.
"""

import pkgutil

from seamkit.capabilities.errors import require_extra

with require_extra("testing"):
    import pytest

pytest.register_assert_rewrite(
    *(module.name for module in pkgutil.iter_modules(__path__, f"{__name__}."))
)

from seamkit.testing import commands, file_tools, files, trees  # noqa: E402

__all__ = ["ProviderContract"]


@pytest.mark.anyio
class ProviderContract(
    files.FileSystemContract,
    file_tools.FileToolsContract,
    trees.TreeContract,
    commands.SubprocessContract,
    commands.ShellContract,
    commands.ShellToolsContract,
):
    """The complete contract suite."""
