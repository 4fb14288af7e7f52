"""Copying a file or a tree between the host and the sandbox. Every member is authorized."""

import errno
import os
import stat
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import NamedTuple

from seamkit.capabilities.errors import InvalidArgument, create_file_error
from seamkit.capabilities.fs import StrPath
from seamkit.capabilities.guards import Enforcer
from seamkit.providers.client.compartment import Compartment
from seamkit.providers.portable.archive.extractor import ArchiveExtractor
from seamkit.providers.portable.archive.packer import pack_members
from seamkit.providers.portable.archive.records import (
    DIRECTORY,
    FILE,
    MAX_MEMBERS,
    MORE,
    Record,
    RecordDecoder,
    join_into_chunks,
)
from seamkit.providers.portable.archive.root_directory import list_path_prefixes
from seamkit.providers.portable.fs.regular_files import open_regular, read_chunks, require_regular
from seamkit.providers.portable.fs.walk import walk_tree
from seamkit.providers.portable.paths import add_trailing_slash
from seamkit.providers.portable.protocol.messages.paths import AuthorizedPath
from seamkit.providers.portable.protocol.messages.transfer import (
    DOWNLOAD_ARCHIVE,
    UPLOAD_ARCHIVE,
    UPLOAD_FILE,
    DownloadArchiveRequest,
    UploadArchiveRequest,
    UploadFileRequest,
)
from seamkit.providers.seams.filesystem.authorization import (
    PathAccess,
    PathAuthorizer,
    run_authorized,
)
from seamkit.providers.workspace.host_io import (
    BlockingCallRunner,
    run_host_io,
    send_stream,
    translate_host_errors,
)
from seamkit.providers.workspace.progress import ProgressBar


class _UploadSource(NamedTuple):
    real_path: str
    mode: int
    members: list[str]
    """The relative paths below a directory. A subdirectory's path ends in "/"."""


async def upload(
    compartment: Compartment,
    enforcer: Enforcer,
    source: StrPath,
    destination: StrPath,
    include_filter: Callable[[str], bool] | None = None,
) -> None:
    """Copy `source` into the sandbox. `include_filter` selects members by their host paths."""
    real_path, mode, members = await run_host_io(
        _scan_source, _validate_host_path(source), include_filter
    )

    async def send_file(authorizer: PathAuthorizer, paths: Sequence[AuthorizedPath]) -> None:
        request = UploadFileRequest(path=paths[0], mode=mode & 0o777)
        await send_stream(
            authorizer.compartment, UPLOAD_FILE, request, _stream_host_file(real_path)
        )

    async def send_tree(authorizer: PathAuthorizer, paths: Sequence[AuthorizedPath]) -> None:
        prefix = add_trailing_slash(paths[0]["authorized"])
        member_paths = [prefix + member for member in members]
        selected = await _authorize_uploaded_members(compartment, authorizer, member_paths)
        names = (member.rstrip("/") for member in ("", *members))
        archive = join_into_chunks(pack_members(real_path, ((name, name) for name in names)))
        await send_stream(selected, UPLOAD_ARCHIVE, UploadArchiveRequest(path=paths[0]), archive)

    is_directory = stat.S_ISDIR(mode)
    if not is_directory:
        _reject_trailing_slash(destination)
    access = PathAccess(destination, "write", is_directory)
    action = send_tree if is_directory else send_file
    await run_authorized(compartment, enforcer, "upload", [access], action)


async def download(
    compartment: Compartment, enforcer: Enforcer, source: StrPath, destination: StrPath
) -> None:
    """Copy `source` to the host, without the members that the guards deny."""
    real_destination = await run_host_io(os.path.realpath, _validate_host_path(destination))

    async def try_download(authorizer: PathAuthorizer, paths: Sequence[AuthorizedPath]) -> bool:
        """Return False if the source is a directory that a rule hides."""
        record_filter, decoder = (
            _DownloadFilter(authorizer, paths[0]["authorized"]),
            RecordDecoder(),
        )
        request = DownloadArchiveRequest(path=paths[0])
        stage = await run_host_io(ArchiveExtractor, real_destination)
        async with BlockingCallRunner(stage.close) as steps:
            async with authorizer.compartment.stream(DOWNLOAD_ARCHIVE, request) as call:
                with translate_host_errors(), ProgressBar("Downloading") as progress:
                    async for _, chunk in call:
                        records = await record_filter.filter_records(decoder.feed(chunk))
                        if records and records[0].kind == FILE and not records[0].path:
                            _reject_trailing_slash(destination)
                        await steps.run(stage.add_records, records)
                        progress.advance(len(chunk))
                    if (await call.wait_for_result()).value["status"] == "hidden_directory":
                        return False
                    decoder.finish()
            await steps.run(stage.commit)
        return True

    # A rule for directories applies only once the source is known to be one.
    for is_directory in (False, True):
        access = PathAccess(source, "read", is_directory)
        if await run_authorized(compartment, enforcer, "download", [access], try_download):
            return
    raise create_file_error(errno.EACCES, "A rule hides the directory", os.fspath(source))


async def _authorize_uploaded_members(
    compartment: Compartment, authorizer: PathAuthorizer, paths: list[str]
) -> Compartment:
    """Authorize writing all of `paths`, and return the compartment that can write them."""
    restricted_paths = [path for path in paths if not await authorizer.is_allowed("write", path)]
    if not restricted_paths:
        return authorizer.compartment
    # Raise any denial first, so that the approver is not asked about an upload that must fail.
    denial_checker = PathAuthorizer(compartment, authorizer.enforcer, "upload", is_approved=True)
    for path in restricted_paths:
        await denial_checker.authorize_path("write", path)
    for path in restricted_paths:
        await authorizer.authorize_path("write", path)
    return await compartment.get_approved_compartment()


class _DownloadFilter:
    """Drops the archive records of the members that the guards do not allow to be read."""

    def __init__(self, authorizer: PathAuthorizer, root: str) -> None:
        self._authorizer, self._root_prefix = authorizer, add_trailing_slash(root)
        self._denied_directories: set[str] = set()
        self._is_current_member_allowed = True

    async def filter_records(self, records: Iterable[Record]) -> list[Record]:
        allowed_records = []
        for record in records:
            if record.kind != MORE:
                is_directory = record.kind == DIRECTORY
                self._is_current_member_allowed = await self._is_allowed(record.path, is_directory)
                if is_directory and not self._is_current_member_allowed:
                    self._denied_directories.add(record.path)
            if self._is_current_member_allowed:
                allowed_records.append(record)
        return allowed_records

    async def _is_allowed(self, member: str, is_directory: bool) -> bool:
        if not member:  # The root: a denial fails the download.
            if is_directory:
                await self._authorizer.authorize_path("read", self._root_prefix)
            return True
        if self._denied_directories and not self._denied_directories.isdisjoint(
            list_path_prefixes(member)
        ):
            return False
        path = self._root_prefix + member + ("/" if is_directory else "")
        return await self._authorizer.is_allowed("read", path)


def _validate_host_path(path: StrPath) -> str:
    text = os.fspath(path)
    if not isinstance(text, str) or not text or "\0" in text:
        raise InvalidArgument(f"{text!r:.80} is not a path on the host")
    return text


def _reject_trailing_slash(destination: StrPath) -> None:
    """To `cp`, "out/" is a directory. Here it would become a file that each copy replaces."""
    if str(destination).endswith("/"):
        raise InvalidArgument(
            f"the destination {str(destination)!r} ends in a slash, but it names the copy itself. "
            "Add the file's name."
        )


def _scan_source(source: str, include_filter: Callable[[str], bool] | None) -> _UploadSource:
    real_path = os.path.realpath(source)
    status = os.stat(real_path)
    if not stat.S_ISDIR(status.st_mode):
        require_regular(status, source)
        return _UploadSource(real_path, status.st_mode, [])
    prefix_length, members = len(add_trailing_slash(real_path)), []
    for path, _ in walk_tree(
        real_path,
        is_hidden=lambda _: False,
        on_skipped=_reject_unreadable,
        include_filter=include_filter,
    ):
        members.append(path[prefix_length:])
        if len(members) >= MAX_MEMBERS:
            raise InvalidArgument(
                f"{source} contains over {MAX_MEMBERS:,} files. Upload it in parts."
            )
    return _UploadSource(real_path, status.st_mode, members)


def _reject_unreadable(directory: str) -> None:
    raise create_file_error(errno.EACCES, "The directory cannot be read (on the host)", directory)


def _stream_host_file(path: str) -> Generator[bytes]:
    fd, _ = open_regular(path)
    try:
        yield from read_chunks(fd)
    finally:
        os.close(fd)
