"""Starting the worker through a target's login shell."""

import shlex
from collections.abc import Sequence


def build_shell_command(python: str, arguments: Sequence[str]) -> str:
    """Return a command line that sh, bash, zsh, fish and tcsh all parse the same way."""
    home_prefix = "~/" if python.startswith("~/") else ""
    return f"exec {home_prefix}{shlex.join([python.removeprefix(home_prefix), *arguments])}"
