"""Mount and unmount masks, and check which are mounted."""

from __future__ import annotations

import errno
import os
import stat

from seamkit.providers.portable.fs.nofollow import PATH_MISSING_ERRNOS, PathHandle
from seamkit.providers.portable.mask_scan import HIDDEN, PINNED, READ_ONLY
from seamkit.providers.worker import syscalls

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

    from seamkit.providers.portable.mask_scan import MaskKind
    from seamkit.providers.portable.protocol.messages.masks import MaskMessage


def is_mounted(mask: MaskMessage, mounts: Mapping[str, list[str]]) -> bool:
    """Return whether `mask` is in effect. `mounts` maps each mount point to its options."""
    path, kind = mask["path"], mask["kind"]
    options = mounts.get(path)
    if options is None or (kind != PINNED and "ro" not in options):
        return False
    try:
        return kind != HIDDEN or not stat.S_IMODE(os.lstat(path).st_mode)
    except OSError as error:
        return error.errno not in PATH_MISSING_ERRNOS


class MaskMounter:
    """Prepares each mask in a private tmpfs, and then moves it onto its path.

    A mount propagates to the compartments with the flags that it has at that moment, so it must
    be read-only before it is moved.
    """

    def __init__(self, staging_directory: str) -> None:
        self._staging_directory = staging_directory
        os.makedirs(staging_directory, 0o700, exist_ok=True)
        flags = syscalls.MS_NOSUID | syscalls.MS_NODEV | syscalls.MS_NOEXEC
        syscalls.mount("seamkit", staging_directory, "tmpfs", flags, "size=16k,mode=700")
        syscalls.mount(None, staging_directory, None, syscalls.MS_PRIVATE)
        for name in ("blank", "stage"):
            os.mkdir(self._get_staging_path(name, is_directory=True), 0)
            os.mknod(self._get_staging_path(name, is_directory=False), stat.S_IFREG)

    def mount_mask(self, mask: MaskMessage, *, compartments_exist: bool) -> None:
        """Mount `mask`. A removed path is skipped, because its inotify event is pending."""
        try:
            with PathHandle(mask["path"]) as target:
                self._mount_onto(target, mask["kind"], compartments_exist)
        except OSError as error:
            if error.errno not in PATH_MISSING_ERRNOS:
                raise OSError(error.errno, error.strerror, mask["path"]) from None

    def unmount_mask(self, path: str) -> None:
        """Unmount everything at `path`. Any mask below it is unmounted too."""
        try:
            while True:
                with PathHandle(path) as mask:
                    syscalls.unmount(mask.proc_path)
        except OSError as error:
            if error.errno not in (errno.EINVAL, *PATH_MISSING_ERRNOS):  # EINVAL: no mount is left.
                raise

    def open_unmasked_directory(self, directory: str) -> int:
        """Return a descriptor of `directory` through which the masks in it are not visible."""
        stage = self._get_staging_path("stage", is_directory=True)
        with PathHandle(directory) as source:
            syscalls.mount(source.proc_path, stage, None, syscalls.MS_BIND)
        try:
            syscalls.mount(None, stage, None, syscalls.MS_PRIVATE)
            return os.open(stage, os.O_PATH)
        finally:
            syscalls.unmount(stage)

    def _mount_onto(self, target: PathHandle, kind: MaskKind, compartments_exist: bool) -> None:
        mode = os.fstat(target.fd).st_mode
        if stat.S_ISLNK(mode):
            syscalls.bind_mount(target.proc_path, target.proc_path)
            return
        stage = self._get_staging_path("stage", is_directory=stat.S_ISDIR(mode))
        blank = self._get_staging_path("blank", is_directory=stat.S_ISDIR(mode))
        syscalls.bind_mount(blank if kind == HIDDEN else target.proc_path, stage)
        try:
            if kind in (HIDDEN, READ_ONLY):
                syscalls.make_read_only(stage)
            if not compartments_exist:
                # As a peer of the underlying mount, it would propagate later masks to processes
                # that are already inside it, but duplicate those masks. No process exists yet.
                _make_private(stage)
            syscalls.mount(stage, target.proc_path, None, syscalls.MS_MOVE)
        except OSError:
            _make_private(stage)  # Otherwise the unmount propagates to the original submounts.
            syscalls.unmount(stage)
            raise

    def _get_staging_path(self, name: str, *, is_directory: bool) -> str:
        return f"{self._staging_directory}/{name}-{'directory' if is_directory else 'file'}"


def _make_private(mount_point: str) -> None:
    syscalls.mount(None, mount_point, None, syscalls.MS_REC | syscalls.MS_PRIVATE)
