"""The local provider. The worker is a child process, and works on a copy of the workspace."""

import sys
from dataclasses import dataclass

from seamkit.capabilities.errors import CannotEnforce
from seamkit.capabilities.provider import Launch, Link, Place
from seamkit.providers.transport.pipes import start_piped

_COPY_STATE = frozendict(workspace="copy")
"""In the ref of a sandbox that has a copy. The state of one that works in place is empty."""


@dataclass(frozen=True)
class Local:
    mount: bool = False
    """Work in the workspace itself instead of a private copy. Undo does not cover the changes."""

    async def connect(self, launch: Launch) -> Link:
        if launch.disposable:
            raise CannotEnforce(
                "the container profile makes the whole target writable, and this machine is not "
                "disposable. Use it with the docker or e2b provider.",
                rule="disposable",
            )
        return await start_piped([sys.executable, *launch.arguments], self._create_place(launch))

    def _create_place(self, launch: Launch) -> Place:
        workspace = str(launch.workspace) if launch.workspace else None
        # An existing sandbox keeps its mode, since its copy may have changes that the host lacks.
        is_copied = not self.mount if launch.state is None else launch.state == _COPY_STATE
        if workspace and is_copied:
            return Place(host_directory=workspace, state=_COPY_STATE)
        return Place(directory=workspace, shared=True)
