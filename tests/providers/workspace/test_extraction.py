"""Archive extraction, with valid and invalid input."""

import errno
import os
import struct
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seamkit.providers.portable.archive.conditional_extractor import (
    ConditionalExtractor,
    VersionChanges,
)
from seamkit.providers.portable.archive.content_versions import ABSENT_VERSION, read_version
from seamkit.providers.portable.archive.extractor import ArchiveExtractor
from seamkit.providers.portable.archive.records import (
    DIRECTORY,
    END,
    FILE,
    MORE,
    SYMLINK,
    InvalidArchive,
    RecordDecoder,
    encode_record,
)
from seamkit.providers.portable.archive.root_directory import RootDirectory
from seamkit.testing.trees import snapshot_tree

FILE_VERSION = "644:" + "0" * 40


def encode_file(path, body=b"x", mode=0o644, size=None):
    return encode_record(FILE, path, mode, 0, len(body) if size is None else size, body)


def encode_symlink(path, target):
    return encode_record(SYMLINK, path, body=os.fsencode(target))


def extract_archive(extractor, data, chunk_size=1 << 20):
    with extractor:
        decoder = RecordDecoder()
        for offset in range(0, len(data), chunk_size):
            extractor.add_records(decoder.feed(data[offset : offset + chunk_size]))
        decoder.finish()
        extractor.commit()
    return extractor


def create_destination(directory):
    """Create a destination with symlinks to a sibling directory, which has a canary file."""
    for name in ("inside/d", "outside"):
        (directory / name).mkdir(parents=True)
    (directory / "outside/canary").write_text("safe")
    (directory / "inside/out").symlink_to("../outside")
    (directory / "inside/to-canary").symlink_to("../outside/canary")
    return directory / "inside"


INVALID_RECORDS = {
    "a leading parent component": encode_file("../outside/new"),
    "a later parent component": encode_file("d/../../outside/new"),
    "a dot component": encode_file("d/./new"),
    "a NUL byte": encode_file("a\0b"),
    "through an existing symlink": encode_file("out/new"),
    "through a symlink in the archive": encode_symlink("l", "../outside") + encode_file("l/new"),
    "through a symlink in a new directory": encode_symlink("n/l", "../../outside")
    + encode_file("n/l/new"),
    "over a symlink in the archive": encode_symlink("n/l", "../../outside/canary")
    + encode_file("n/l"),
    "a directory, then a symlink": encode_record(DIRECTORY, "n", 0o755)
    + encode_symlink("n", "../outside"),
    "a file over a directory": encode_file("d"),
    "setuid": encode_file("new", mode=0o4755),
    "a size over the free space": encode_file("new", size=1 << 62),
    "content over the declared size": encode_file("new") + encode_record(MORE, body=b"y"),
    "content without a file": encode_record(DIRECTORY, "n", 0o755) + encode_record(MORE, body=b"y"),
    "an oversized record": struct.pack("!BHqQHI", FILE, 0, 0, 1 << 40, 1, 0xFFFFFFFF),
    "too deep": encode_file("a/" * 200 + "f"),
    "an unknown kind": encode_record(9, "new"),
    "records after the end": encode_record(END) + encode_file("new"),
    "an empty symlink": encode_symlink("l", ""),
}
EXPECTED_ERRNOS = {
    "through an existing symlink": errno.ENOTDIR,
    "a directory, then a symlink": errno.EISDIR,
    "a file over a directory": errno.EISDIR,
    "a size over the free space": errno.ENOSPC,
}
"""The cases that raise `OSError`. The others raise `InvalidArchive`."""


@pytest.mark.parametrize("case", INVALID_RECORDS)
def test_an_invalid_archive_raises_and_changes_nothing(tmp_path, case):
    destination = create_destination(tmp_path)
    initial_contents = snapshot_tree(tmp_path)
    data = encode_file("valid") + INVALID_RECORDS[case] + encode_record(END)
    with pytest.raises(OSError if case in EXPECTED_ERRNOS else InvalidArchive) as raised:
        extract_archive(ArchiveExtractor(str(destination)), data)
    assert getattr(raised.value, "errno", None) == EXPECTED_ERRNOS.get(case)
    assert snapshot_tree(tmp_path) == initial_contents


def test_an_absolute_path_is_rejected(tmp_path):
    with pytest.raises(InvalidArchive, match="not a normalized relative path"):
        extract_archive(
            ArchiveExtractor(str(create_destination(tmp_path))),
            encode_file(f"{tmp_path}/outside/new") + encode_record(END),
        )


def test_an_archive_truncated_at_any_offset_changes_nothing(tmp_path):
    (tmp_path / "a").write_text("old")
    data = (
        encode_file("a", b"ne", size=3)
        + encode_record(MORE, body=b"w")
        + encode_file("d/b")
        + encode_record(END)
    )
    for length in range(len(data)):
        with pytest.raises(InvalidArchive, match="truncated"):
            extract_archive(ArchiveExtractor(str(tmp_path)), data[:length])
        assert snapshot_tree(tmp_path) == {"a": (0o644, b"old")}
    extract_archive(ArchiveExtractor(str(tmp_path)), data, chunk_size=1)
    assert (tmp_path / "a").read_text() == "new"


def test_a_file_replaces_a_symlink_and_not_its_target(tmp_path):
    extract_archive(
        ArchiveExtractor(str(create_destination(tmp_path))),
        encode_file("to-canary") + encode_record(END),
    )
    assert (tmp_path / "outside/canary").read_text() == "safe"
    assert snapshot_tree(tmp_path)["inside/to-canary"] == (0o644, b"x")


def test_a_concurrently_created_directory_is_merged(tmp_path):
    with ArchiveExtractor(str(tmp_path)) as extractor:
        extractor.add_records(RecordDecoder().feed(encode_file("d/ours")))
        (tmp_path / "d").mkdir()
        (tmp_path / "d/theirs").touch()
        extractor.commit()
    assert sorted(snapshot_tree(tmp_path)) == ["d", "d/ours", "d/theirs"]


def test_a_read_only_directory_gets_its_files_and_then_its_mode(tmp_path):
    extract_archive(
        ArchiveExtractor(str(tmp_path)),
        encode_record(DIRECTORY, "d", 0o555) + encode_file("d/f") + encode_record(END),
    )
    assert snapshot_tree(tmp_path) == {"d": (0o555, False), "d/f": (0o644, b"x")}


def test_conditional_extraction_rejects_paths_without_the_expected_version(tmp_path):
    for name in ("written", "removed"):
        (tmp_path / name).write_text("old")
    with RootDirectory(str(tmp_path)) as root:
        old_version = read_version(root, "written")
    for name in ("written", "removed", "new"):
        (tmp_path / name).write_text("theirs")
    initial_contents = snapshot_tree(tmp_path)
    new_versions = {"written": FILE_VERSION, "new": FILE_VERSION, "removed": ABSENT_VERSION}
    changes = VersionChanges(new_versions, {"written": old_version, "removed": old_version})
    data = encode_file("written") + encode_file("new") + encode_record(END)
    extractor = extract_archive(ConditionalExtractor(str(tmp_path), changes), data)
    result = extractor.get_result()
    assert (result.applied_versions, sorted(result.rejected_paths)) == (
        {},
        sorted(initial_contents),
    )
    assert snapshot_tree(tmp_path) == initial_contents


def test_conditional_extraction_accepts_only_authorized_paths_and_file_types(tmp_path):
    with pytest.raises(InvalidArchive, match="not requested"):
        extract_archive(
            ConditionalExtractor(str(tmp_path), VersionChanges({"a": FILE_VERSION})),
            encode_file("b") + encode_record(END),
        )
    extract_archive(
        ConditionalExtractor(str(tmp_path), VersionChanges({"a": FILE_VERSION})),
        encode_symlink("a", "b") + encode_record(END),
    )
    assert snapshot_tree(tmp_path) == {}


def test_a_size_over_the_free_space_is_rejected_before_writing(tmp_path):
    with pytest.raises(OSError, match="No space left") as raised:
        extract_archive(ArchiveExtractor(str(tmp_path)), encode_file("big", size=1 << 60))
    assert (raised.value.errno, raised.value.filename) == (errno.ENOSPC, str(tmp_path / "big"))


names = st.sampled_from(["a", "a", "b", "d", "out", "to-canary", "canary", "outside", "..", ""])
paths = st.lists(names, min_size=1, max_size=3).map("/".join).filter(lambda p: p[:1] != "/")
members = st.tuples(st.sampled_from([FILE, DIRECTORY, SYMLINK]), paths, st.integers(1, 2))


@settings(max_examples=300)
@given(st.lists(members, max_size=5), st.booleans(), st.none() | st.integers(0, 200))
def test_no_stream_writes_outside_the_destination(members, is_conditional, corrupted_offset):
    data, new_versions = bytearray(), {}
    for kind, path, parent_count in members:
        body = {FILE: b"x", SYMLINK: b"../" * parent_count + b"outside"}.get(kind, b"")
        data += encode_record(kind, path, 0o755, 0, len(body), body)
        new_versions[path] = {FILE: FILE_VERSION, SYMLINK: "link:", DIRECTORY: "directory"}[kind]
    data += encode_record(END)
    if corrupted_offset is not None:
        data[corrupted_offset % len(data)] ^= 0x81
    with tempfile.TemporaryDirectory() as directory:
        destination = str(create_destination(Path(directory)))
        with suppress(InvalidArchive, OSError):
            extract_archive(
                ConditionalExtractor(destination, VersionChanges(new_versions))
                if is_conditional
                else ArchiveExtractor(destination),
                bytes(data),
                chunk_size=7,
            )
        final_contents = snapshot_tree(Path(directory))
    assert [path for path in sorted(final_contents) if not path.startswith("inside")] == [
        "outside",
        "outside/canary",
    ]
    assert final_contents["outside/canary"] == (0o644, b"safe")
    assert not any(".seamkit-" in path for path in final_contents)
