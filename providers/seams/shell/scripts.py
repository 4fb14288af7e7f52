"""Passing a command line to the shell through a descriptor instead of an argument."""

from shlex import quote

from seamkit.capabilities.errors import InvalidArgument
from seamkit.providers.portable.protocol.messages.commands import SCRIPT_FD
from seamkit.providers.seams.launcher import Command

_RUN_SCRIPT = f'. /dev/fd/{SCRIPT_FD}; eval "$__seamkit_command"'
_RUN_SCRIPT_AND_SAVE_STATE = _RUN_SCRIPT + "; { __seamkit_save; } 2>/dev/null"


def build_script_command(
    shell: str,
    prelude: str,
    command_line: str,
    cwd: str,
    env: dict[str, str],
    *,
    save_state: bool = False,
) -> Command:
    """Return a command that runs `prelude`, then `command_line`.

    Neither appears in the shell's arguments, so their length is not limited. With `save_state`,
    `prelude` must define `__seamkit_save`.
    """
    # The assignment is first, or `set -a` in the prelude would export it. The final `:` resets
    # the prelude's exit status.
    script = f"__seamkit_command={quote(command_line)}\n{prelude}\n:\n"
    entry_point = _RUN_SCRIPT_AND_SAVE_STATE if save_state else _RUN_SCRIPT
    argv = [shell, "-c", entry_point, shell.rpartition("/")[2]]
    return Command(command_line, argv, cwd, env, script)


def validate_command_line(command_line: object) -> None:
    if not isinstance(command_line, str):
        raise InvalidArgument("command must be a str. For a list of arguments, use subprocess.run.")
