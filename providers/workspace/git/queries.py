"""Runs the host's git to read a repository. Unlike `commands`, every open imports this module."""

import os
import subprocess
from collections.abc import Mapping, Sequence

QUERY_TIMEOUT = 120

_QUERY_ENV = frozendict(LC_ALL="C", GIT_NO_LAZY_FETCH="1", GIT_OPTIONAL_LOCKS="0")


def query_git(
    arguments: Sequence[str],
    cwd: str,
    *,
    input: str = "",
    env: Mapping[str, str] = frozendict(),
    timeout: float = QUERY_TIMEOUT,
) -> str:
    """Return stdout, or raise `OSError` or `SubprocessError`. This blocks."""
    inherited_env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name.startswith("GIT_CONFIG_")
    }
    process = subprocess.run(
        ["git", "-c", "core.fsmonitor=", *arguments],
        input=os.fsencode(input),
        capture_output=True,
        cwd=cwd,
        env={**inherited_env, **_QUERY_ENV, **env},
        timeout=timeout,
        check=True,
    )
    return os.fsdecode(process.stdout)


def split_fields(output: str) -> list[str]:
    """Return the fields in the output of a command with the option `-z`."""
    return output.split("\0")[:-1]


def join_fields(fields: Sequence[str]) -> str:
    return "".join(f"{field}\0" for field in fields)
