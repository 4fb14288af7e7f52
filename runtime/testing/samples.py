"""Helpers for the contract tests. They create files only through the sandbox's API."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace

lazy from seamkit.core import sandbox
lazy from seamkit.core.sandbox import Sandbox

SPECIAL_FILE_NAMES = (
    "a b",
    "-rf",
    'it\'s "x"',
    "$(id);&",
    "[*?]{a,b}",
    "a\\b",
    "a:1:",
    "a\nb",
    "日本語é🙂",
    "~",
    "9.41\u202fPM",
    "e\u0301",
)


async def run_shell(box: Sandbox, command: str) -> str:
    """Run `command`, assert that it succeeds, and return its stdout."""
    result = await box.shell.run(command)
    assert result.exit_code == 0, result
    return result.stdout.decode()


@asynccontextmanager
async def reopen_with_write_denied(box: Sandbox, pattern: str) -> AsyncIterator[Sandbox]:
    """Close `box`, and open its config with `pattern` as `deny.write`.

    In a private copy, the default policy denies no write inside the workspace.
    """
    await box.aclose()
    policy = box.config.policy
    policy = replace(policy, deny=replace(policy.deny, write=(pattern,)))
    async with sandbox.open(replace(box.config, policy=policy)) as restricted_box:
        yield restricted_box


async def create_files(box: Sandbox, files: Mapping[str, str | bytes]) -> None:
    for path, content in files.items():
        await box.fs.write_bytes(path, content.encode() if isinstance(content, str) else content)
