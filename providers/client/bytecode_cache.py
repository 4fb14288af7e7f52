"""Stores the bytecode that a target compiled, so that its next worker need not compile it again.

The host does not trust that bytecode, which leads to these rules:

- It is opaque. The host never unmarshals it.
- It is returned only to a target with the same `Place.identity`.
- It is accepted only from a new sandbox, before any of the sandbox's code has run.
- It is stored in the host's state directory, which every sandbox is denied.

An entry that is missing, corrupt or cannot be written only costs the time to compile.
"""

import contextlib
import hashlib
import json
import os
from dataclasses import dataclass
from pathlib import Path

from seamkit.capabilities.provider import Launch, Place

DIRECTORY_NAME = "bytecode"
MAX_ENTRY_COUNT = 32
MAGIC_NUMBER_LENGTH = 4
_CHECKSUM_LENGTH = hashlib.sha256().digest_size


@dataclass(frozen=True, slots=True)
class CachedBytecode:
    magic_number: bytes
    bundle: bytes


class BytecodeCache:
    """The entry for one target and one version of the worker's source."""

    def __init__(self, launch: Launch, place: Place, source_bundle: bytes) -> None:
        # A mounted workspace is part of the target, and earlier sandboxes have written to it. It
        # could hold the interpreter, or a library that the interpreter loads.
        mounted_workspace = str(launch.workspace) if place.shared else None
        target_key = json.dumps([place.identity, mounted_workspace]).encode()
        self._key = hashlib.sha256(target_key + source_bundle).digest()
        self._path = launch.state_directory / DIRECTORY_NAME / self._key.hex()
        self.is_writable = launch.state is None
        """False for a resumed target, where sandbox code has already run."""

    def load(self) -> CachedBytecode | None:
        try:
            content = self._path.read_bytes()
        except OSError:
            return None
        checksum, body = content[:_CHECKSUM_LENGTH], content[_CHECKSUM_LENGTH:]
        if checksum != self._compute_checksum(body):
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path)  # Eviction removes the least recently used entries.
        return CachedBytecode(body[:MAGIC_NUMBER_LENGTH], body[MAGIC_NUMBER_LENGTH:])

    def store(self, bytecode: CachedBytecode) -> None:
        body, directory = bytecode.magic_number + bytecode.bundle, self._path.parent
        with contextlib.suppress(OSError):
            directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            directory.mkdir(mode=0o700, exist_ok=True)
            # No atomic rename is needed: a partial or interleaved write fails the checksum.
            self._path.write_bytes(self._compute_checksum(body) + body)
            _evict_old_entries(directory)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    def _compute_checksum(self, body: bytes) -> bytes:
        return hashlib.sha256(self._key + body).digest()


def _evict_old_entries(directory: Path) -> None:
    paths = sorted(directory.iterdir(), key=lambda path: path.stat().st_mtime)
    for path in paths[:-MAX_ENTRY_COUNT]:
        path.unlink()
