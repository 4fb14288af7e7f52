"""Copies objects between the replicas of a repository, as a pack."""

import itertools
import re
import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import IO

from seamkit.providers.portable.git.state import COMMIT_FILES, HEAD, INDEX_PREFIX, OBJECT_ID_REGEX
from seamkit.providers.workspace.git.commands import GitError, GitRunner
from seamkit.providers.workspace.git.replicas import HostGitReplica, SandboxGitReplica

MAX_EXCLUDED_TIPS = 2000
MAX_LOOSE_OBJECTS = 100
"""A pack with fewer objects is unpacked, as `git fetch` does."""
QUERY_BATCH_SIZE = 2000
"""The reply to one batch fits in the window of a call, which is not read while it is sent."""

_TIP_KEY_PREFIXES = (HEAD, "refs/", *COMMIT_FILES)
_TIP_PATTERN = re.compile(rf"(?m)^{OBJECT_ID_REGEX}\b")
_BLOB_PATTERN = re.compile(rf"\b1[02]0\d+ ({OBJECT_ID_REGEX}) \d(?:,|$)")

type Replica = HostGitReplica | SandboxGitReplica


class ObjectsRejected(GitError):
    """The pack was transferred, but the destination's git did not accept it."""


def list_object_ids(key: str, value: str) -> list[str]:
    """Return the objects that a repository must have for `key` to have `value`."""
    if key.startswith(INDEX_PREFIX):
        return _BLOB_PATTERN.findall(value)
    return _TIP_PATTERN.findall(value) if key.startswith(_TIP_KEY_PREFIXES) else []


def list_tips(values: Mapping[str, str]) -> list[str]:
    """Return the objects that refs name, with the branches before the tags."""
    keys = sorted(key for key in values if key.startswith(("refs/", HEAD)))
    return list(dict.fromkeys(tip for key in keys for tip in _TIP_PATTERN.findall(values[key])))


def encode_revisions(included: Iterable[str], excluded: Iterable[str] = ()) -> bytes:
    lines = itertools.chain(included, (f"^{revision}" for revision in excluded))
    return "".join(f"{line}\n" for line in lines).encode()


async def read_object_types(git: GitRunner, object_ids: Iterable[str]) -> dict[str, str]:
    """Return the type of each object that exists."""
    object_types: dict[str, str] = {}
    for batch in itertools.batched(object_ids, QUERY_BATCH_SIZE, strict=False):
        listing = await git.run_command(
            "cat-file", "--batch-check", "--buffer", input=encode_revisions(batch)
        )
        rows = re.findall(r"(?m)^(\w+) (blob|tree|commit|tag) ", listing.decode(errors="replace"))
        object_types |= dict(rows)
    return object_types


async def copy_objects(
    source: Replica, destination: Replica, object_ids: Collection[str], directory: Path
) -> dict[str, str]:
    """Copy what `destination` lacks, and return the type of each of `object_ids` that it then has.

    Raises:
        ObjectsRejected: An object is malformed, or refers to one that is missing.
        GitError: The source's git cannot read an object that one of `object_ids` refers to.
    """
    object_types = await read_object_types(destination.git, object_ids)
    missing_ids = [object_id for object_id in object_ids if object_id not in object_types]
    if not missing_ids:
        return object_types
    source_tips = {*list_tips(source.values), *list_tips(source.base)}
    tips = list(dict.fromkeys([*list_tips(destination.values), *list_tips(destination.base)]))
    try:
        shared_tips = [tip for tip in tips if tip in source_tips]
        await _copy_pack(source, destination, missing_ids, shared_tips, directory)
    except GitError:  # Either side may have pruned an object. Checking that costs a round trip.
        tips = list(await read_object_types(destination.git, tips))
        source_types = await read_object_types(source.git, [*missing_ids, *tips])
        missing_ids = [object_id for object_id in missing_ids if object_id in source_types]
        shared_tips = [tip for tip in tips if tip in source_types]
        await _copy_pack(source, destination, missing_ids, shared_tips, directory)
    return object_types | await read_object_types(destination.git, missing_ids)


async def _copy_pack(
    source: Replica, destination: Replica, object_ids: list[str], tips: list[str], directory: Path
) -> None:
    revisions = encode_revisions(object_ids, tips[:MAX_EXCLUDED_TIPS])
    with tempfile.TemporaryFile(dir=directory, buffering=0) as pack:
        arguments = ("pack-objects", "-q", "--revs", "--thin", "--stdout")
        await source.git.run_command(*arguments, input=revisions, stdout=pack)
        try:
            await _import_pack(destination, pack)
        except GitError as error:
            raise ObjectsRejected(str(error)) from None


async def _import_pack(destination: Replica, pack: IO[bytes]) -> None:
    pack.seek(8)
    object_count = int.from_bytes(pack.read(4))
    pack.seek(0)
    is_small = object_count < MAX_LOOSE_OBJECTS
    arguments = ["unpack-objects", "-q"] if is_small else ["index-pack", "--stdin", "--fix-thin"]
    if isinstance(destination, HostGitReplica):
        arguments.append("--strict")
    await destination.git.run_command(*arguments, input=pack)
