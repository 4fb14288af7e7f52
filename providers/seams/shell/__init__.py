"""The implementation of the shell seam."""

from collections.abc import Mapping

from seamkit.capabilities.fs import StrPath
from seamkit.capabilities.subprocess import Completed
from seamkit.providers.seams.launcher import Command, CommandLauncher
from seamkit.providers.seams.shell.jobs import BackgroundJob
from seamkit.providers.seams.shell.scripts import build_script_command, validate_command_line
from seamkit.providers.seams.shell.session import ShellSession

MAX_ARGUMENT_LENGTH = 30_000
"""In characters. Linux limits one argument to 128 KiB."""


class ShellSeam:
    """Implements `Shell`."""

    def __init__(self, launcher: CommandLauncher, init_script: str = "") -> None:
        self._launcher, self._init_script = launcher, init_script

    async def run(
        self,
        command: str,
        *,
        input: bytes | str = b"",
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Completed:
        shell_command = self._build_command(command, cwd, env)
        return (await self._launcher.run_command(shell_command, input, timeout)).completed

    async def start(
        self,
        command: str,
        *,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        pty: bool | tuple[int, int] = False,
    ) -> BackgroundJob:
        shell_command = self._build_command(command, cwd, env, has_terminal=bool(pty))
        return await BackgroundJob.start(self._launcher, shell_command, timeout, pty)

    def session(self) -> ShellSession:
        return ShellSession(self._launcher, self._init_script)

    def _build_command(
        self,
        command_line: str,
        cwd: StrPath | None,
        env: Mapping[str, str] | None,
        *,
        has_terminal: bool = False,
    ) -> Command:
        shell = self._launcher.compartment.layout.shell
        directory = self._launcher.compartment.get_absolute_path(cwd or ".")
        full_env = self._launcher.build_environment(env, has_terminal=has_terminal)
        validate_command_line(command_line)
        if self._init_script or len(command_line) > MAX_ARGUMENT_LENGTH:
            return build_script_command(shell, self._init_script, command_line, directory, full_env)
        return Command(command_line, [shell, "-c", "--", command_line], directory, full_env)
