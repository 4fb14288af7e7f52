"""Shell sessions. Each command gets a new shell, which restores the state that the last saved."""

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from shlex import quote
from typing import Self

from seamkit.capabilities.errors import FileError, InvalidArgument, create_file_error
from seamkit.capabilities.fs import StrPath
from seamkit.capabilities.subprocess import Completed
from seamkit.providers.portable.protocol.frames import MAX_DATA_SIZE
from seamkit.providers.seams.launcher import TERMINAL_ENV, Command, CommandLauncher, validate_env
from seamkit.providers.seams.shell.jobs import BackgroundJob
from seamkit.providers.seams.shell.scripts import build_script_command, validate_command_line

# The start of a declaration of a variable that the shell sets itself.
_SPECIAL_VARIABLE = (
    r"declare -\S+ (?:BASH(?:OPTS|PID|_(?!ENV)\w+)?|COMP_WORDBREAKS|DIRSTACK|E?UID|FUNCNAME|GROUPS"
    r"|EPOCH(?:SECONDS|REALTIME)|HISTCMD|LINENO|OPT(?:ERR|IND)|PIPESTATUS|PPID|PWD|S?RANDOM"
    r"|SECONDS|SHELLOPTS|SHLVL|_|__seamkit_\w+)\b"
    r"|(?:export )?(?:LINENO|OPTIND|PPID|PWD|RANDOM|SHLVL|_|__seamkit_\w+)\b"
)
# A quoted value may span lines, and one of those may look like another declaration.
_STATEMENT = (
    r"""(?:[^\n"'\\$]++|"(?:[^"\\]++|\\.)*+"?|'[^']*+'?|\$'(?:[^'\\]++|\\.)*+'?|\\.?|\$)*+\n?"""
)
_RESTORABLE_DECLARATION = re.compile(
    f"(?:{_SPECIAL_VARIABLE}){_STATEMENT}|({_STATEMENT})", re.DOTALL
)


class ShellSession:
    """Implements `Session`."""

    def __init__(self, launcher: CommandLauncher, init_script: str) -> None:
        self._launcher, self._init_script = launcher, init_script
        self._shell = launcher.compartment.layout.shell
        self._cwd = launcher.compartment.layout.workspace
        self._restore_script: str | None = None
        """Restores the variables, functions and options. None until a command has saved them."""
        self._last_exit_status = 0
        self._non_identifier_env = {
            name: value
            for name, value in launcher.build_environment().items()
            if not _is_shell_identifier(name)
        }
        """Variables such as an image's `node.name`, which a shell passes on but cannot list."""

    async def run(
        self,
        command: str,
        *,
        input: bytes | str = b"",
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Completed:
        initial_script, initial_cwd = self._restore_script, self._cwd
        shell_command = self._build_command(command, cwd, env or {}, save_state=True)
        try:
            result = await self._launcher.run_command(shell_command, input, timeout)
        except FileError as error:
            raise self._handle_start_error(error) from None
        completed = result.completed
        self._last_exit_status = completed.status
        match os.fsdecode(result.shell_state).split("\0"):
            case [final_cwd, variables, other_state, _]:
                final_script = "".join(_RESTORABLE_DECLARATION.findall(variables)) + other_state
            case _:
                note = _describe_lost_state(result.shell_state)
                return replace(completed, notes=(*completed.notes, note))
        # Commands may run concurrently. One that changed nothing must not revert another's changes.
        if final_cwd != initial_cwd:
            self._cwd = final_cwd
        if final_script != initial_script and (
            initial_script is not None or self._restore_script is None
        ):
            self._restore_script = final_script
        return completed

    async def start(
        self,
        command: str,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        pty: bool | tuple[int, int] = False,
    ) -> BackgroundJob:
        """Start a job that inherits the session's state and does not change it."""
        overrides = {**(TERMINAL_ENV if pty else {}), **(env or {})}
        shell_command = self._build_command(command, cwd, overrides, save_state=False)
        try:
            return await BackgroundJob.start(self._launcher, shell_command, timeout, pty)
        except FileError as error:
            raise self._handle_start_error(error) from None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._restore_script = None

    def _build_command(
        self, command_line: str, cwd: StrPath | None, env: Mapping[str, str], *, save_state: bool
    ) -> Command:
        directory = self._launcher.compartment.get_absolute_path(cwd) if cwd else self._cwd
        dialect = "bash" if self._shell.endswith("bash") else "posix"
        save_script = _load_save_script(dialect) if save_state else ""
        if self._restore_script is None:
            # The save script is last, so that an init script that exits runs again next time.
            process_env, prelude = (
                self._launcher.build_environment(),
                [self._init_script, save_script],
            )
        else:
            # The restore script sets the whole environment, so that `unset` persists.
            process_env = dict(self._non_identifier_env)
            prelude = [save_script, self._restore_script]
        validate_env(env)
        for name, value in env.items():
            if not _is_shell_identifier(name):
                raise InvalidArgument(f"{name!r} is not a valid name for a shell variable")
            prelude.append(f"export {name}={quote(value)}")
        if self._restore_script is not None:
            prelude.append(f"return {self._last_exit_status}")  # Restores `$?`.
        process_env["PWD"] = directory
        validate_command_line(command_line)
        return build_script_command(
            self._shell,
            "\n".join(prelude),
            command_line,
            directory,
            process_env,
            save_state=save_state,
        )

    def _handle_start_error(self, error: FileError) -> FileError:
        """Reset the working directory if `error` is about it, and return the error to raise.

        The command is not retried, because it could do damage in a different directory.
        """
        workspace = self._launcher.compartment.layout.workspace
        if error.filename != self._cwd or self._cwd == workspace:
            return error
        missing_directory, self._cwd = self._cwd, workspace
        message = (
            "The command did not run. The session has returned to the workspace, because its "
            "working directory is unavailable"
        )
        return create_file_error(error.errno, message, missing_directory)


def _describe_lost_state(shell_state: bytes) -> str:
    cause = "is over 1 MiB" if len(shell_state) >= MAX_DATA_SIZE else "was not saved"
    return (
        f"the shell's state {cause}, so the directory, variables and functions are as they were "
        "before this command"
    )


def _is_shell_identifier(name: str) -> bool:
    return name.isidentifier() and name.isascii()


@cache
def _load_save_script(dialect: str) -> str:
    return Path(__file__).with_name(f"save_{dialect}.sh").read_text("utf-8")
