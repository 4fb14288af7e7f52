"""A replica is one copy of the workspace. Both replicas run the same portable code."""

import re
import shutil
import time
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from itertools import filterfalse
from typing import Any, NamedTuple, Protocol, Self

from seamkit.capabilities.errors import NotFound, ProviderError, SandboxLost
from seamkit.providers.client.call import Call
from seamkit.providers.client.compartment import Compartment, get_workspace_compartment
from seamkit.providers.client.decoding import ProtocolError, decode
from seamkit.providers.client.worker_client import WorkerClient
from seamkit.providers.portable.archive.attributes import set_attributes
from seamkit.providers.portable.archive.conditional_extractor import (
    ApplyResult,
    ConditionalExtractor,
    VersionChanges,
)
from seamkit.providers.portable.archive.content_versions import VERSION_PATTERN, read_version
from seamkit.providers.portable.archive.inspection import (
    find_ignored_paths,
    inspect_paths,
    list_subtrees,
    open_root,
    pack_small_changes,
)
from seamkit.providers.portable.archive.packer import pack_paths
from seamkit.providers.portable.archive.records import (
    MAX_MEMBERS,
    InvalidArchive,
    RecordDecoder,
    join_into_chunks,
    validate_member_path,
)
from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.providers.portable.archive.scanner import (
    BUCKET_COUNT,
    ScanResult,
    scan_tree,
)
from seamkit.providers.portable.archive.stat_signatures import SIGNATURE_PATTERN
from seamkit.providers.portable.json_lines import InvalidLine, LineDecoder, encode_line
from seamkit.providers.portable.protocol.base import Empty, Operation
from seamkit.providers.portable.protocol.frames import CHUNK_SIZE
from seamkit.providers.portable.protocol.messages.workspace import (
    MAX_BATCH_LINE_LENGTH,
    WORKSPACE_APPLY,
    WORKSPACE_ATTRIBUTES,
    WORKSPACE_IGNORED,
    WORKSPACE_INSPECT,
    WORKSPACE_LIST,
    WORKSPACE_PACK,
    WORKSPACE_POPULATE,
    WORKSPACE_SCAN,
    WORKSPACE_VERSIONS,
    ApplyRequest,
    ApplyResultBatch,
    AttributeBatch,
    ChangeBatch,
    InspectRequest,
    KnownStateBatch,
    ListRequest,
    PathBatch,
    ScanBatch,
    ScanRequest,
    SignatureBatch,
    StateBatch,
    VersionBatch,
    split_into_batches,
)
from seamkit.providers.workspace.host_io import BlockingCallRunner, iterate_in_thread, run_host_io
from seamkit.providers.workspace.progress import ProgressBar

type ArchiveStream = AbstractAsyncContextManager[AsyncIterator[bytes]]
type Archive = ArchiveStream | bytes
type PathState = tuple[str, str]
"""`(stat_signature, version)`"""
type AttributeUpdate = tuple[str, str, int]
"""`(path, expected_version, attribute)`"""

MAX_LISTING_SIZE = 512 << 20
MAX_CHECKSUM_LENGTH = 64

_match_version = re.compile(VERSION_PATTERN).fullmatch
_match_signature = re.compile(SIGNATURE_PATTERN).fullmatch


class Listing(NamedTuple):
    root_inode: int
    signatures: dict[str, str]
    free_size: int | None
    """The bytes that are available on the file system, if it has a limit."""
    clock_offset_ns: int = 0
    """By how much the replica's clock is known to be ahead of the host's. Negative if behind."""


class Inspection(NamedTuple):
    root_inode: int
    states: dict[str, PathState]
    archive: bytes
    """The content of the changed paths. It is empty unless it was requested and is small."""


class Replica(Protocol):
    name: str
    """Identifies the replica in the sync journal."""

    async def scan(
        self, previous_checksums: list[str], included_directories: Collection[str]
    ) -> ScanResult:
        """Return the rows that may have changed. `scanner.scan_tree` describes the parameters."""

    async def read_versions(self, paths: Sequence[str]) -> dict[str, str]:
        """Return the current version of each of `paths`."""

    async def list_subtrees(
        self, subtrees: Collection[str], excluded_paths: Collection[str]
    ) -> Listing:
        """Return the stat signatures in `subtrees`, without entering `excluded_paths`."""

    async def inspect_paths(
        self, known_states: Mapping[str, PathState], *, includes_content: bool = False
    ) -> Inspection:
        """Return the current states. `inspection.inspect_paths` says which files are hashed."""

    async def find_ignored_paths(self, paths: Sequence[str]) -> list[str]:
        """Return those of `paths` that git ignores. In `paths`, a directory ends in "/"."""

    async def set_attributes(self, updates: Sequence[AttributeUpdate]) -> None:
        """Set the mtime of files and the mode of directories that have the expected version."""

    def open_archive(self, paths: Sequence[str]) -> ArchiveStream:
        """Stream an archive of `paths`. A directory's members are not included implicitly."""

    async def apply_changes(
        self, changes: VersionChanges, archive: Archive, progress: ProgressBar
    ) -> ApplyResult:
        """Apply each change whose path has the expected version, with content from `archive`."""


class HostReplica:
    """A directory on the host. Its scan treats no path as git-ignored, so all of it is copied."""

    name = "host"

    def __init__(self, root: str) -> None:
        self.root = root

    async def scan(
        self, previous_checksums: list[str], included_directories: Collection[str]
    ) -> ScanResult:
        return await run_host_io(
            lambda: scan_tree(self.root, previous_checksums, use_gitignore=False)
        )

    async def read_versions(self, paths: Sequence[str]) -> dict[str, str]:
        def read_blocking() -> dict[str, str]:
            with RootDirectory(self.root) as root:
                return {path: read_version(root, path) for path in paths}

        return await run_host_io(read_blocking) if paths else {}

    async def list_subtrees(
        self,
        subtrees: Collection[str],
        excluded_paths: Collection[str],
        is_hidden: Callable[[str, bool], bool] = lambda path, is_directory: False,
    ) -> Listing:
        def should_enter(directory: str) -> bool:
            return directory not in excluded_paths and not is_hidden(directory, True)

        def list_blocking() -> Listing:
            root, root_inode = open_root(self.root)
            with root:
                signatures = list_subtrees(root, subtrees, should_enter)
            return Listing(root_inode, signatures, shutil.disk_usage(self.root).free)

        return await run_host_io(list_blocking)

    async def inspect_paths(
        self, known_states: Mapping[str, PathState], *, includes_content: bool = False
    ) -> Inspection:
        def inspect_blocking() -> Inspection:
            root, root_inode = open_root(self.root)
            with root:
                states = dict(zip(known_states, inspect_paths(root, known_states), strict=True))
                archive = includes_content and pack_small_changes(root, known_states, states)
            return Inspection(root_inode, states, archive or b"")

        return await run_host_io(inspect_blocking)

    async def find_ignored_paths(self, paths: Sequence[str]) -> list[str]:
        def find_blocking() -> list[str]:
            with RootDirectory(self.root) as root:
                return list(find_ignored_paths(root, paths))

        return await run_host_io(find_blocking)

    async def set_attributes(self, updates: Sequence[AttributeUpdate]) -> None:
        def set_blocking() -> None:
            with RootDirectory(self.root) as root:
                set_attributes(root, updates)

        await run_host_io(set_blocking)

    def open_archive(self, paths: Sequence[str]) -> ArchiveStream:
        def generate_chunks() -> Generator[bytes]:
            with RootDirectory(self.root) as root:
                yield from join_into_chunks(pack_paths(root, paths))

        return iterate_in_thread(generate_chunks())

    def open_extractor(self, changes: VersionChanges) -> ConditionalExtractor:
        """Return the object through which `changes` are written. This blocks."""
        return ConditionalExtractor(self.root, changes)

    async def apply_changes(
        self, changes: VersionChanges, archive: Archive, progress: ProgressBar
    ) -> ApplyResult:
        if isinstance(archive, bytes):
            return await run_host_io(self._apply_blocking, changes, archive)
        decoder = RecordDecoder()
        extractor = await run_host_io(self.open_extractor, changes)
        async with BlockingCallRunner(extractor.close) as runner:
            async with archive as chunks:
                async for chunk in chunks:
                    await runner.run(lambda data: extractor.add_records(decoder.feed(data)), chunk)
                    progress.advance(len(chunk))
            await runner.run(decoder.finish)
            await runner.run(extractor.commit)
            return await runner.run(extractor.get_result)

    def _apply_blocking(self, changes: VersionChanges, archive: bytes) -> ApplyResult:
        with self.open_extractor(changes) as extractor:
            extractor.extract([archive])
            return extractor.get_result()


class SandboxReplica:
    """The workspace in the target. The worker is untrusted, so all of its output is validated.

    Calls run in `compartment`, under its masks. The default is the unmasked compartment.
    """

    name = "sandbox"

    def __init__(self, worker_client: WorkerClient, compartment: Compartment | None = None) -> None:
        self._worker_client = worker_client
        self._compartment = compartment

    async def scan(
        self, previous_checksums: list[str], included_directories: Collection[str]
    ) -> ScanResult:
        request = ScanRequest(previous_checksums=previous_checksums)
        batches = _make_path_batches(included_directories)
        with self._translate_missing_root():
            async with self._start_call(WORKSPACE_SCAN, request, batches) as call:
                rows = await _receive_rows(call, _decode_scan_batch)
                reply = (await call.wait_for_result()).value
        checksums = reply["checksums"]
        if len(checksums) != BUCKET_COUNT or max(map(len, checksums)) > MAX_CHECKSUM_LENGTH:
            raise ProtocolError(checksums, f"{BUCKET_COUNT} bucket checksums")
        return ScanResult(reply["root_inode"], checksums, rows)

    async def read_versions(self, paths: Sequence[str]) -> dict[str, str]:
        if not paths:
            return {}
        async with self._start_call(WORKSPACE_VERSIONS, Empty(), _make_path_batches(paths)) as call:
            versions = await _receive_rows(call, _decode_version_batch)
        if len(versions) != len(paths):
            raise ProtocolError(versions[:3], f"{len(paths)} versions, not {len(versions)}")
        return dict(zip(paths, versions, strict=True))

    async def list_subtrees(
        self, subtrees: Collection[str], excluded_paths: Collection[str]
    ) -> Listing:
        request = ListRequest(excluded_paths=list(excluded_paths))
        batches = _make_path_batches(subtrees)
        start_time_ns = time.time_ns()
        with self._translate_missing_root():
            async with self._start_call(WORKSPACE_LIST, request, batches) as call:
                signatures = dict(await _receive_rows(call, _decode_signature_batch))
                reply = (await call.wait_for_result()).value
        time_ns = reply["time_ns"]
        clock_offset_ns = time_ns - min(max(time_ns, start_time_ns), time.time_ns())
        return Listing(reply["root_inode"], signatures, reply["free_size"], clock_offset_ns)

    async def inspect_paths(
        self, known_states: Mapping[str, PathState], *, includes_content: bool = False
    ) -> Inspection:
        request = InspectRequest(includes_content=includes_content)
        batches = _make_known_state_batches(known_states)
        with self._translate_missing_root():
            async with self._start_call(WORKSPACE_INSPECT, request, batches) as call:
                states = await _receive_rows(call, _decode_state_batch)
                reply, archive = await call.wait_for_result()
        if len(states) != len(known_states):
            raise ProtocolError(states[:3], f"{len(known_states)} states, not {len(states)}")
        states_by_path = dict(zip(known_states, states, strict=True))
        return Inspection(reply["root_inode"], states_by_path, archive)

    async def find_ignored_paths(self, paths: Sequence[str]) -> list[str]:
        async with self._start_call(WORKSPACE_IGNORED, Empty(), _make_path_batches(paths)) as call:
            return await _receive_rows(call, _decode_path_batch)

    async def set_attributes(self, updates: Sequence[AttributeUpdate]) -> None:
        batches = (AttributeBatch(updates=batch) for batch in split_into_batches(updates))
        async with self._start_call(WORKSPACE_ATTRIBUTES, Empty(), batches) as call:
            await call.wait_for_result()

    async def populate(
        self, removed_paths: Sequence[str], archive: ArchiveStream, progress: ProgressBar
    ) -> None:
        """Remove the trees `removed_paths`, and extract `archive` without staging it."""
        batches = _make_path_batches(removed_paths)
        async with self._start_call(WORKSPACE_POPULATE, Empty(), batches) as call:
            await _send_archive(call, archive, progress)
            await call.wait_for_result()

    @asynccontextmanager
    async def open_archive(self, paths: Sequence[str]) -> AsyncIterator[AsyncIterator[bytes]]:
        async with self._start_call(WORKSPACE_PACK, Empty(), _make_path_batches(paths)) as call:
            yield _OutputIterator(call)

    async def apply_changes(
        self, changes: VersionChanges, archive: Archive, progress: ProgressBar
    ) -> ApplyResult:
        result = ApplyResult()

        def add_batch_to_result(value: object) -> list[str]:
            batch = decode(ApplyResultBatch, value)
            _validate_versions(batch["applied_versions"].values())
            result.applied_versions |= batch["applied_versions"]
            result.rejected_paths += batch["rejected_paths"]
            return [*batch["applied_versions"], *batch["rejected_paths"]]

        batches = _make_change_batches(changes)
        request = ApplyRequest(preserves_mtimes=changes.preserves_mtimes)
        async with self._start_call(WORKSPACE_APPLY, request, batches) as call:
            await _send_archive(call, archive, progress)
            reported_paths = await _receive_rows(call, add_batch_to_result)
        for path in reported_paths:
            if path not in changes.new_versions:
                raise ProtocolError(path, "a path of the request")
        return result

    @asynccontextmanager
    async def _start_call[RequestT, ReplyT](
        self, operation: Operation[RequestT, ReplyT], request: RequestT, batches: Iterable[object]
    ) -> AsyncIterator[Call[ReplyT]]:
        """Start `operation`, and send `batches` and the empty line that ends them."""
        compartment = self._compartment or get_workspace_compartment(self._worker_client)
        chunks = _encode_batches(batches)
        async with compartment.stream(operation, request, next(chunks)) as call:
            for chunk in chunks:
                await call.send(chunk)
            yield call

    @contextmanager
    def _translate_missing_root(self) -> Iterator[None]:
        try:
            yield
        except NotFound:
            raise SandboxLost(
                f"the workspace {self._worker_client.layout.workspace} no longer exists in the "
                "sandbox. Nothing on the host was deleted."
            ) from None


class _OutputIterator:
    """The chunks of a call's output, without their stream ids."""

    def __init__(self, call: Call[Any]) -> None:
        self._call = call

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        _, chunk = await anext(self._call)
        return chunk


def _encode_batches(batches: Iterable[object]) -> Iterator[bytes]:
    """Yield the lines of `batches` and an empty line, in chunks of at most `CHUNK_SIZE` bytes."""
    data = b""
    for batch in batches:
        data += encode_line(batch)
        while len(data) >= CHUNK_SIZE:
            yield data[:CHUNK_SIZE]
            data = data[CHUNK_SIZE:]
    yield data + b"\n"


async def _send_archive(call: Call[Any], archive: Archive, progress: ProgressBar) -> None:
    if isinstance(archive, bytes):
        await call.send(archive)
    else:
        async with archive as chunks:
            async for chunk in chunks:
                await call.send(chunk)
                progress.advance(len(chunk))
    call.end_input()


def _make_known_state_batches(states: Mapping[str, PathState]) -> Iterator[KnownStateBatch]:
    for paths in split_into_batches(states):
        yield KnownStateBatch(
            paths=paths,
            stat_signatures=[states[path][0] for path in paths],
            versions=[states[path][1] for path in paths],
        )


def _make_path_batches(paths: Iterable[str]) -> Iterator[PathBatch]:
    return (PathBatch(paths=batch) for batch in split_into_batches(paths))


def _make_change_batches(changes: VersionChanges) -> Iterator[ChangeBatch]:
    for paths in split_into_batches(changes.new_versions):
        yield ChangeBatch(
            paths=paths,
            expected_versions=[changes.expected_versions[path] for path in paths],
            new_versions=[changes.new_versions[path] for path in paths],
        )


async def _receive_rows[RowT](
    call: Call[Any], decode_batch: Callable[[object], Iterable[RowT]]
) -> list[RowT]:
    """Read the call's output as batches, and return their rows."""
    rows: list[RowT] = []
    line_decoder = LineDecoder(MAX_BATCH_LINE_LENGTH)
    listing_size = 0
    async for _, chunk in call:
        listing_size += len(chunk)
        try:
            values = line_decoder.feed(chunk)
        except InvalidLine as error:
            raise ProtocolError(str(error), "one batch per line") from None
        for value in values:
            rows += decode_batch(value)
        if listing_size > MAX_LISTING_SIZE or len(rows) > MAX_MEMBERS:
            raise ProviderError(
                f"the workspace exceeds the limit of {MAX_MEMBERS:,} files or of "
                f"{MAX_LISTING_SIZE >> 20} MiB of paths. Remove the unneeded ones."
            )
    return rows


def _decode_scan_batch(value: object) -> Iterable[tuple[str, str, int, bool]]:
    batch = decode(ScanBatch, value)
    paths, sizes = batch["paths"], batch["sizes"]
    stat_signatures, ignored_flags = batch["stat_signatures"], batch["ignored_flags"]
    if not len(paths) == len(stat_signatures) == len(sizes) == len(ignored_flags):
        raise ProtocolError(batch, "columns of equal length")
    if sizes and not 0 <= min(sizes) <= max(sizes) < 1 << 63:
        raise ProtocolError(sizes, "file sizes")
    _validate_paths(paths)
    return zip(paths, stat_signatures, sizes, ignored_flags, strict=True)


def _decode_signature_batch(value: object) -> Iterable[tuple[str, str]]:
    batch = decode(SignatureBatch, value)
    paths, stat_signatures = batch["paths"], batch["stat_signatures"]
    if len(paths) != len(stat_signatures):
        raise ProtocolError(batch, "columns of equal length")
    _validate_paths(paths)
    _validate_signatures(stat_signatures)
    return zip(paths, stat_signatures, strict=True)


def _decode_state_batch(value: object) -> Iterable[PathState]:
    batch = decode(StateBatch, value)
    stat_signatures, versions = batch["stat_signatures"], batch["versions"]
    if len(versions) != len(stat_signatures):
        raise ProtocolError(batch, "columns of equal length")
    _validate_signatures(stat_signatures)
    _validate_versions(versions)
    return zip(stat_signatures, versions, strict=True)


def _decode_path_batch(value: object) -> list[str]:
    paths = decode(PathBatch, value)["paths"]
    _validate_paths(paths)
    return paths


def _decode_version_batch(value: object) -> list[str]:
    versions = decode(VersionBatch, value)["versions"]
    _validate_versions(versions)
    return versions


def _validate_paths(paths: Iterable[str]) -> None:
    for path in paths:
        try:
            validate_member_path(path)
        except InvalidArchive, UnicodeEncodeError:
            raise ProtocolError(path, "a normalized relative path within the limits") from None


def _validate_versions(versions: Iterable[str]) -> None:
    for version in filterfalse(_match_version, versions):
        raise ProtocolError(version, "a version")


def _validate_signatures(signatures: Iterable[str]) -> None:
    for signature in filterfalse(_match_signature, signatures):
        raise ProtocolError(signature, "a stat signature")
