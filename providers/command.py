"""Any program that runs its last arguments in a target and connects their stdin and stdout."""

import os
from dataclasses import dataclass

from seamkit.capabilities.errors import ConfigError
from seamkit.capabilities.provider import Launch, Link, Place
from seamkit.providers.transport.login_shell import build_shell_command
from seamkit.providers.transport.pipes import start_piped
from seamkit.providers.transport.printable import PrintableLink


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    """Such as [kubectl, exec, -i, mypod, --]. The worker's command is added to it."""
    directory: str | None = None
    python: str = "python3"
    shell: bool | None = None
    """The program hands its arguments to a shell as one line. By default, true for ssh."""
    printable: bool | None = None
    """The program is not 8-bit clean. By default, true for podman."""

    def __post_init__(self) -> None:
        if not self.argv or isinstance(self.argv, str):
            raise ConfigError(
                "give the program and its arguments as a list, such as [docker, exec, -i, NAME]",
                key="provider.argv",
            )

    async def connect(self, launch: Launch) -> Link:
        is_printable = self._invokes_program("podman") if self.printable is None else self.printable
        arguments = (
            (*launch.arguments, PrintableLink.ARGUMENT) if is_printable else launch.arguments
        )
        link = await start_piped(
            [*self.argv, *self._build_worker_command(arguments)],
            Place(directory=self.directory or None),
        )
        return PrintableLink(link) if is_printable else link

    def _build_worker_command(self, arguments: tuple[str, ...]) -> list[str]:
        uses_shell = self._invokes_program("ssh") if self.shell is None else self.shell
        return (
            [build_shell_command(self.python, arguments)]
            if uses_shell
            else [self.python, *arguments]
        )

    def _invokes_program(self, program: str) -> bool:
        """Return whether `argv` runs `program`, possibly through a wrapper such as sudo.

        Arguments after `exec` are ignored, because they name a container.
        """
        names = [os.path.basename(argument) for argument in self.argv]
        return program in (names[: names.index("exec")] if "exec" in names else names)
