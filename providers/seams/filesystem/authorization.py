"""Authorizing the paths of a file operation.

Guards must see real paths, and only the worker can resolve symlinks. So the host authorizes the
normalized path and sends it with the requested one. If the requested path resolves elsewhere,
the worker does nothing and replies with a `Redirect`, and the host repeats with the real path.
"""

import errno
import posixpath
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from typing import Literal, NamedTuple

from seamkit.capabilities.errors import FileError, create_file_error
from seamkit.capabilities.fs import StrPath
from seamkit.capabilities.guards import Enforcer, FileRequest, Outcome
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.client.errors import Redirect
from seamkit.providers.portable.paths import add_trailing_slash
from seamkit.providers.portable.protocol.messages.paths import AuthorizedPath

MAX_REDIRECTS = 8
_MASK_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.EBUSY)
"""The errors with which the kernel rejects access to a masked path."""
_NO_DESTINATION = nullcontext(Outcome())


class PathAccess(NamedTuple):
    """A path that an operation names, and the access that the operation needs."""

    path: StrPath
    mode: Literal["read", "write"]
    is_directory: bool = False


class PathAuthorizer:
    """Authorizes further paths during one file operation, such as the members of a tree.

    A directory's path ends in "/". `is_approved` means that the approver allowed the operation,
    so that `ask` rules no longer apply.
    """

    def __init__(
        self, compartment: Compartment, enforcer: Enforcer, operation: str, is_approved: bool
    ) -> None:
        self.compartment = compartment
        """Where to run the operation. After an approval, it does not mask the `ask` paths."""
        self.enforcer = enforcer
        self._operation, self._is_approved = operation, is_approved

    async def is_allowed(self, mode: Literal["read", "write"], path: str) -> bool:
        """Return whether the guards allow the access. This does not ask the approver or log."""
        request = self._build_request(mode, path)
        return await self.enforcer.is_allowed(request, approved=self._is_approved)

    async def authorize_path(self, mode: Literal["read", "write"], path: str) -> None:
        """Raise the guard's `Denied`, unless the guards or the approver allow the access."""
        if await self.is_allowed(mode, path):
            return
        request = self._build_request(mode, path)
        async with self.enforcer.authorize_request(request) as outcome:
            if outcome.approved:
                self.compartment = await self.compartment.get_approved_compartment()

    def _build_request(self, mode: Literal["read", "write"], path: str) -> FileRequest:
        return FileRequest(
            self.enforcer.plugin, self._operation, mode, path.rstrip("/") or "/", path.endswith("/")
        )


type FileAction[T] = Callable[[PathAuthorizer, Sequence[AuthorizedPath]], Awaitable[T]]


async def run_authorized[T](
    compartment: Compartment,
    enforcer: Enforcer,
    operation: str,
    accesses: Sequence[PathAccess],
    action: FileAction[T],
) -> T:
    """Authorize `accesses`, and return the result of `action`, which gets one path for each.

    There is one access, or two for a move. `operation` is the name that the guards see.
    """
    paths = []
    for access in accesses:
        requested = compartment.get_absolute_path(access.path)
        paths.append(AuthorizedPath(requested=requested, authorized=posixpath.normpath(requested)))
    for _ in range(MAX_REDIRECTS):
        requests = [
            FileRequest(enforcer.plugin, operation, mode, path["authorized"], is_directory)
            for (_, mode, is_directory), path in zip(accesses, paths, strict=True)
        ]
        try:
            return await _authorize_and_run(compartment, enforcer, requests, paths, action)
        except Redirect as redirect:
            _follow_redirect(paths, redirect)
    raise create_file_error(
        errno.ELOOP, "The path kept changing while it was checked", paths[0]["requested"]
    )


async def _authorize_and_run[T](
    compartment: Compartment,
    enforcer: Enforcer,
    requests: Sequence[FileRequest],
    paths: Sequence[AuthorizedPath],
    action: FileAction[T],
) -> T:
    destination = requests[1] if len(requests) > 1 else None
    # Do not ask the approver about the source of a move whose destination is denied.
    if destination and not await enforcer.is_allowed(destination, approved=True):
        async with enforcer.authorize_request(destination):  # Logs the denial and raises it.
            pass
    async with (
        enforcer.authorize_request(requests[0]) as first_outcome,
        enforcer.authorize_request(destination)
        if destination
        else _NO_DESTINATION as second_outcome,
    ):
        selected = compartment
        if first_outcome.approved or second_outcome.approved:
            selected = await compartment.get_approved_compartment()
        authorizer = PathAuthorizer(
            selected, enforcer, requests[0].operation, selected is not compartment
        )
        try:
            return await action(authorizer, paths)
        except FileError as error:
            # A rule can start to cover a path between the guards' check and the kernel's.
            # Check again, so that the error names that rule.
            if error.errno in _MASK_ERRNOS:
                for request in requests:
                    path = add_trailing_slash(request.path) if request.directory else request.path
                    await authorizer.authorize_path(request.access, path)
            raise


def _follow_redirect(paths: Sequence[AuthorizedPath], redirect: Redirect) -> None:
    for path in paths:
        if (path["requested"], path["authorized"]) == (
            redirect.requested_path,
            redirect.authorized_path,
        ):
            path["authorized"] = posixpath.normpath(posixpath.join("/", redirect.real_path))
            return
