"""An open sandbox, as the supervisor maintains it: granted paths, masks and confinement."""

from __future__ import annotations

import os

from seamkit.providers.portable.granted_paths import create_if_missing, get_inodes, looks_like_file
from seamkit.providers.portable.paths import is_within
from seamkit.providers.portable.protocol.errors import ErrorCode, MasksMissingError, WorkerError
from seamkit.providers.portable.protocol.messages.masks import MaskMessage
from seamkit.providers.portable.protocol.messages.supervisor import (
    GrantMessage,
    ProtectPathsRequest,
)
from seamkit.providers.portable.protocol.notices import GrantCreationFailedNotice
from seamkit.providers.worker.environment import WorkerEnvironment
from seamkit.providers.worker.isolation import namespaces
from seamkit.providers.worker.isolation.confinement import confine_compartment
from seamkit.providers.worker.masks.manager import MaskManager

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from seamkit.providers.portable.protocol.notices import Notice


class Sandbox:
    def __init__(
        self,
        environment: WorkerEnvironment,
        isolation: namespaces.Isolation,
        system_paths: list[str],
        send_notice: Callable[[Notice], None],
    ) -> None:
        self.environment = environment
        self._isolation = isolation
        self._system_paths = system_paths
        self._send_notice = send_notice
        self._masks: MaskManager | None = None
        self._git_config = self._git_attributes = ""
        self._file_paths: set[str] = set()
        """The resolved paths that the policy spells as files rather than directories."""
        self._seatbelt_masks: list[MaskMessage] = []
        """The masks in the Seatbelt profiles of the running compartments."""

    @property
    def exempt_paths(self) -> set[str]:
        return self._masks.exempt_paths if self._masks else set()

    @property
    def lost_mask_path(self) -> str | None:
        """A file whose mask is missing and cannot be mounted, so no command may continue."""
        is_required = "masks" not in self.environment.unenforced
        if self._masks and is_required and not self._isolation.uses_seatbelt:
            return self._masks.lost_mask_path
        return None

    @property
    def confinement_fds(self) -> list[int]:
        """The descriptors that a compartment needs until it has confined itself."""
        return (
            []
            if self._isolation.unmasked_namespace_fd is None
            else [self._isolation.unmasked_namespace_fd]
        )

    def resolve_paths(self, paths: list[str]) -> dict[str, str]:
        workspace, home = self.environment.workspace, self.environment.home
        real_paths = {path: os.path.realpath(expand_path(path, workspace, home)) for path in paths}
        self._file_paths.update(real_paths[path] for path in paths if looks_like_file(path))
        return real_paths

    def protect_paths(self, request: ProtectPathsRequest) -> int | None:
        """Mount the masks. Return a descriptor that is readable when the tree changes, if any."""
        git_files = request["git_files"]
        self._git_config, self._git_attributes = git_files["config"], git_files["attributes"]
        try:
            self._masks = MaskManager(
                [rule for rule in request["rules"] if rule["scope"] == "processes"],
                request["roots"],
                workspace=self.environment.workspace,
                state_directory=self.environment.state_directory.path,
                can_mount=self._isolation.has_namespaces,
                ownership=self.environment.ownership,
                ignore_patterns=git_files["ignore_patterns"],
                send_notice=self._send_notice,
            )
            if ownership := self.environment.ownership:
                ownership.restrict_writes(self.environment.workspace, request["writable_paths"])
        except OSError as error:
            message = f"the denied paths cannot be masked: {error}"
            raise WorkerError(ErrorCode.CANNOT_ENFORCE, message, rule="masks") from None
        watch_fd = self._masks.fileno()
        return watch_fd if watch_fd >= 0 else None

    def prepare_grant(self, grant: GrantMessage) -> None:
        """Create the paths that a new compartment is granted, and extend the masks to them."""
        environment = self.environment
        directory = os.path.join(
            environment.state_directory.compartments_directory, grant["compartment"]
        )
        if not os.path.isdir(directory):
            os.mkdir(directory, 0o711)
            for name in ("home", "tmp"):
                create_private_directory(f"{directory}/{name}", environment.owner)
            if self._masks:
                self._write_git_files(directory + "/home")
        if environment.is_container and not os.path.exists("/tmp"):
            os.mkdir("/tmp")
            os.chmod("/tmp", 0o1777)
        # A deleted workspace is not re-created: it would be mistaken for an emptied one.
        for path in grant["write"] if os.path.isdir(environment.workspace) else ():
            try:
                create_if_missing(path, environment.owner, is_file=path in self._file_paths)
            except OSError as error:
                self._send_notice(
                    GrantCreationFailedNotice(
                        kind="grant_creation_failed", path=path, error=error.strerror or str(error)
                    )
                )
        roots = [*grant["read"], *grant["write"]]
        if self._masks:
            self._masks.add_roots(roots)
        if self._isolation.socket_masker:
            self._isolation.socket_masker.add_granted_paths(roots)

    def get_granted_inodes(self, grant: GrantMessage) -> dict[str, int | None]:
        """Return the inodes of the granted paths that the user might replace."""
        fixed_paths = {*self._system_paths, self.environment.workspace}
        return get_inodes({*grant["read"], *grant["write"]} - fixed_paths)

    def confine_process(self, grant: GrantMessage, is_masked: bool) -> None:
        """Confine the calling process, which is a fork of the supervisor, to `grant`."""
        confine_compartment(
            self.environment, self._isolation, grant, is_masked, self._seatbelt_masks
        )
        for fd in self.confinement_fds:
            os.close(fd)

    def refresh_masks(self) -> None:
        if self._masks:
            self._masks.handle_events()

    def check_masks(self) -> bool:
        """Refresh the masks before a call, and return whether the compartments must restart.

        They must if the masks changed under Seatbelt, because a profile is immutable.

        Raises:
            MasksMissingError: only the provider can mount a mask that is needed.
        """
        if not self._masks:
            return False
        self._masks.reconcile_masks()
        if self.environment.ownership:
            self.environment.ownership.refresh()
        if not self._masks.has_missing_masks or "masks" in self.environment.unenforced:
            return False
        masks = self._masks.get_required_masks()
        if not self._isolation.uses_seatbelt:
            raise MasksMissingError(masks)
        previous_masks, self._seatbelt_masks = self._seatbelt_masks, masks
        return masks != previous_masks

    def begin_command(self) -> None:
        if self._isolation.socket_masker:
            self._isolation.socket_masker.mask_sockets()

    def end_command(self) -> None:
        """Mask what the command created, so that the notices precede its result."""
        if self._masks:
            self._masks.reconcile_masks()

    def _write_git_files(self, home: str) -> None:
        excludes_file = f"{self.environment.state_directory.public_directory}/gitignore"
        files = {".gitconfig": f"{self._git_config}[core]\nexcludesFile = {excludes_file}\n"}
        if self._git_attributes:
            files[".gitconfig"] += f"attributesFile = {home}/.gitattributes\n"
            files[".gitattributes"] = self._git_attributes
        for name, text in files.items():
            with open(f"{home}/{name}", "xb") as file:
                file.write(os.fsencode(text))
                if not os.geteuid():
                    os.fchown(file.fileno(), *self.environment.owner)


def expand_path(path: str, base: str, home: str) -> str:
    """Return `path` with a leading "~" replaced by `home`, made absolute against `base`."""
    return os.path.join(base, home + path[1:] if is_within(path, "~") else path)


def create_private_directory(path: str, owner: tuple[int, int]) -> None:
    if not os.path.isdir(path):
        os.mkdir(path, 0o700)
        if not os.geteuid():
            os.chown(path, *owner)
