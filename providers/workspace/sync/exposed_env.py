"""`env.expose`: write a filtered version of each hidden env file into the copy."""

import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple

from seamkit.providers.portable.archive.conditional_extractor import VersionChanges
from seamkit.providers.portable.archive.content_versions import ABSENT_VERSION, make_file_version
from seamkit.providers.portable.archive.records import END, FILE, encode_record
from seamkit.providers.portable.fs.nofollow import read_file
from seamkit.providers.portable.fs.regular_files import READ_CHUNK_SIZE
from seamkit.providers.workspace.host_io import run_host_io
from seamkit.providers.workspace.progress import ProgressBar
from seamkit.providers.workspace.replica import SandboxReplica
from seamkit.providers.workspace.report import SyncReport
from seamkit.providers.workspace.sync.dotenv import filter_dotenv
from seamkit.providers.workspace.sync.rules import SyncRules

_FILE_MODE = 0o600
_MAX_FILE_SIZE = READ_CHUNK_SIZE
"""What one record can hold."""
_FILE_VERSION = make_file_version(_FILE_MODE, "0" * 40)
"""A change needs only the type of its new version."""

type _Signature = tuple[int, int, int] | None


class _HostFile(NamedTuple):
    signature: _Signature
    content: bytes | None
    """Filtered. None if the file is missing or unreadable."""


_MISSING_FILE = _HostFile(None, None)


class ExposedEnvFiles:
    """A file in the copy is replaced only when its exposed entries change on the host."""

    def __init__(
        self, host_root: str, sandbox: SandboxReplica, rules: SyncRules, key_patterns: Sequence[str]
    ) -> None:
        self._host_root = host_root
        self._sandbox = sandbox
        self._rules = rules
        self._key_patterns = key_patterns
        self._sent_files: dict[str, _HostFile] = {}

    async def push(self, report: SyncReport) -> None:
        """Update the filtered files. Call after a push, which finds the host's env files."""
        if not self._key_patterns:
            return
        stale_paths = [
            path
            for path in self._rules.withheld_env_paths
            if self._read_signature(path) != self._sent_files.get(path, _MISSING_FILE).signature
        ]
        if not stale_paths:
            return
        files = await run_host_io(lambda: {path: self._read_file(path) for path in stale_paths})
        contents = {
            path: file.content
            for path, file in files.items()
            if file.content != self._sent_files.get(path, _MISSING_FILE).content
        }
        self._rules.exposed_paths.update(contents)
        for path in await self._write_files(contents):
            report.skipped[path] = "its exposed keys cannot be written in the sandbox"
            del files[path]
        self._sent_files |= files

    def _read_signature(self, path: str) -> _Signature:
        try:
            status = os.stat(f"{self._host_root}/{path}")
        except OSError:
            return None
        return status.st_ino, status.st_ctime_ns, status.st_size

    def _read_file(self, path: str) -> _HostFile:
        signature = self._read_signature(path)
        content = read_file(os.path.realpath(f"{self._host_root}/{path}"), _MAX_FILE_SIZE)
        return _HostFile(signature, content and filter_dotenv(content, self._key_patterns))

    async def _write_files(self, contents: Mapping[str, bytes | None]) -> list[str]:
        """Replace each file, or remove it if its content is None. Return the rejected paths."""
        if not contents:
            return []
        changes = VersionChanges(
            {
                path: ABSENT_VERSION if content is None else _FILE_VERSION
                for path, content in contents.items()
            },
            await self._sandbox.read_versions(list(contents)),
        )
        with ProgressBar(None, 0) as progress:
            result = await self._sandbox.apply_changes(changes, _open_archive(contents), progress)
        return result.rejected_paths


@asynccontextmanager
async def _open_archive(
    contents: Mapping[str, bytes | None],
) -> AsyncIterator[AsyncIterator[bytes]]:
    async def iterate_records() -> AsyncIterator[bytes]:
        for path, content in contents.items():
            if content is not None:
                yield encode_record(FILE, path, _FILE_MODE, time.time_ns(), len(content), content)
        yield encode_record(END)

    yield iterate_records()
