"""The `ssh` provider. paramiko is imported on the first connection."""

from dataclasses import dataclass

from seamkit.capabilities.errors import require_extra
from seamkit.capabilities.provider import Launch, Link, Place
from seamkit.providers.ssh.settings import SSHSettings
from seamkit.providers.transport.login_shell import build_shell_command
lazy from seamkit.providers.ssh.link import open_link


@dataclass(frozen=True)
class SSH(SSHSettings):
    """Unset keys default to the values in the user's ssh config."""

    async def connect(self, launch: Launch) -> Link:
        with require_extra("ssh"):
            open_ssh_link = open_link  # Resolves the lazy import.
        command = build_shell_command(self.python, launch.arguments)
        return await open_ssh_link(self, command, Place(directory=self.directory or None))
