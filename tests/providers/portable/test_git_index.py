"""The index parser agrees with git on every format, and fails closed on a corrupted index."""

import hashlib
import os
import random
import struct

import pytest

from seamkit.providers.portable.git import index, repository
from seamkit.providers.portable.git.index import IndexFile, InvalidIndexError, read_entries
from seamkit.providers.portable.git.tracked import read_tracked_paths
from tests.support.masks import WorkspaceFixture

LONG_DIRECTORY = "d" * 200
"""Version 4 needs two bytes to strip it from the previous name."""
CREATE_FILES = f"""
    mkdir -p app/a app/b lib/deep {LONG_DIRECTORY}
    for n in $(seq 100 299); do echo $n > app/f$n; done
    echo 1 | tee .env app/a/.env lib/deep/file {LONG_DIRECTORY}/file 'zoë 1' > run
    chmod +x run; ln -s run link
    git add .; git commit -qm first
"""
SPLIT_AND_EDIT = """
    git config splitIndex.maxPercentChange 100; git update-index --split-index
    git rm -q app/f1[0-3]? app/f299; echo 2 | tee app/f2[0-8]? new > app/a/.env; git add .
"""
FORMATS = {
    "plain": "true",
    "empty": "git rm -qr --cached .",
    "extended_flags": "touch n; git add -N n; git update-index --skip-worktree run",
    "split": "git update-index --split-index",
    "split_with_edits": SPLIT_AND_EDIT,
    "unsplit": SPLIT_AND_EDIT + "git update-index --no-split-index",
    "sparse": "git sparse-checkout set --cone --sparse-index app",
    "offset_table": "git -c index.threads=4 update-index --force-write-index",
    "untracked_cache": "git config core.untrackedCache true; git status",
    "conflict": """
        git checkout -qb topic; echo topic > run; git commit -qam topic
        git checkout -q -; echo main > run; git commit -qam main; ! git merge topic
    """,
    "long_name_and_submodule": """
        name=$(printf 'x/%.0s' $(seq 2100))y
        git update-index --add --cacheinfo 100644,$(git rev-parse :run),$name
        git update-index --add --cacheinfo 160000,$(git rev-parse HEAD),submodule
    """,
}


def create_repository(parent, format_name, version, algorithm="sha1"):
    fixture = WorkspaceFixture(parent.resolve())
    fixture.run_on_host(
        f"git init -q --object-format={algorithm}; git config index.version {version}"
    )
    fixture.run_on_host(CREATE_FILES + FORMATS[format_name])
    return fixture


def list_entries(fixture):
    """Return the entries in the format of `git ls-files --stage`."""
    return [
        f"{entry.mode:06o} {entry.object_id.hex()} {entry.stage}\t{os.fsdecode(entry.name)}"
        for entry in read_entries(f"{fixture.path}/.git")
    ]


def is_tracked(fixture, name):
    return index.is_tracked_unchanged(f"{fixture.path}/{name}")


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
@pytest.mark.parametrize("version", [2, 4])
@pytest.mark.parametrize("format_name", FORMATS)
def test_the_parser_agrees_with_git(tmp_path, format_name, version, algorithm):
    fixture = create_repository(tmp_path, format_name, version, algorithm)
    data = (fixture.path / ".git/index").read_bytes()
    needs_version_3 = version == 2 and format_name in ("extended_flags", "sparse")
    assert IndexFile(data).version == (3 if needs_version_3 else version)
    extensions = IndexFile(data).parse()[2]
    assert (b"link" in extensions) == format_name.startswith("split")
    assert (b"sdir" in extensions) == (format_name == "sparse")
    assert (b"IEOT" in extensions) == (format_name == "offset_table")

    expected = fixture.run_on_host("git ls-files --stage --sparse -z").split("\0")[:-1]
    assert list_entries(fixture) == expected
    names = [line.partition("\t")[2].rstrip("/").split("/") for line in expected]
    expected_paths = {"/".join(name[: end + 1]) for name in names for end in range(len(name))}
    assert read_tracked_paths(str(fixture.path)) == expected_paths

    fixture.run_on_host("mkdir -p app/b; cp app/a/.env app/b/.env")
    assert is_tracked(fixture, ".env") == is_tracked(fixture, "app/a/.env") == bool(expected)
    assert not is_tracked(fixture, "app/b/.env")
    fixture.run_on_host("cp app/a/.env copy; mv copy app/a/.env")  # A new inode.
    assert is_tracked(fixture, "app/a/.env") == bool(expected)
    fixture.run_on_host("echo modified > app/a/.env")
    assert not is_tracked(fixture, "app/a/.env")


def test_entries_that_a_split_index_replaces_or_deletes_are_not_tracked(tmp_path):
    fixture = create_repository(tmp_path, "split_with_edits", 2)
    fixture.run_on_host("echo 1 > app/a/.env; echo 299 > app/f299")
    assert not is_tracked(fixture, "app/a/.env")
    assert not is_tracked(fixture, "app/f299")


def test_a_compressed_name_with_the_same_suffix_is_not_tracked(tmp_path):
    fixture = create_repository(tmp_path, "plain", 4)
    fixture.run_on_host("touch app/a/.ena; git add app; cp app/a/.env app/b/.env")
    assert is_tracked(fixture, "app/a/.env")
    assert not is_tracked(fixture, "app/b/.env")


@pytest.mark.parametrize("script", ["rm $f", "rm $f; mkfifo $f", "echo >> $f"])
def test_a_missing_or_modified_shared_index_is_an_error(tmp_path, script):
    fixture = create_repository(tmp_path, "split", 2)
    fixture.run_on_host(f"for f in .git/sharedindex.*; do {script}; done")
    with pytest.raises(InvalidIndexError):
        list_entries(fixture)
    assert not is_tracked(fixture, ".env")
    assert not read_tracked_paths(str(fixture.path))


def corrupt_bytes(data, generator):
    offset = generator.choice([generator.randrange(len(data)), generator.randrange(-150, 150)])
    offset %= len(data)
    replacement = generator.choice([b"", b"\0", b"\xff" * 4, generator.randbytes(2)])
    removed_count = generator.choice([len(replacement), len(replacement), 1, len(data)])
    return data[:offset] + replacement + data[offset + removed_count :]


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
@pytest.mark.parametrize("version", [2, 4])
@pytest.mark.parametrize("format_name", ["extended_flags", "split_with_edits"])
def test_corruption_raises_only_invalid_index_error(tmp_path, format_name, version, algorithm):
    fixture = create_repository(tmp_path, format_name, version, algorithm)
    fixture.run_on_host("echo untracked > .env.local")
    generator = random.Random(f"{format_name} {version} {algorithm}")
    paths = [fixture.path / ".git/index", *fixture.path.glob(".git/sharedindex.*")]
    error_count = 0
    for _ in range(150):
        path = generator.choice(paths)
        original = path.read_bytes()
        corrupted = corrupt_bytes(original, generator)
        path.write_bytes(corrupted)
        try:
            list_entries(fixture)
        except InvalidIndexError:
            error_count += 1
        is_tracked(fixture, "app/a/.env")
        assert not is_tracked(fixture, ".env.local")
        path.write_bytes(original)
    assert error_count > 30


def build_index(version, entry_count, body):
    data = struct.pack(">4sII", b"DIRC", version, entry_count) + body
    return data + hashlib.sha1(data).digest()


def build_compressed_entry(name_length, suffix):
    return struct.pack(">24xI32xHx", 0o100644, min(name_length, 0xFFF)) + suffix + b"\0"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        build_index(5, 0, b""),
        build_index(2, 0xFFFFFFFF, b""),
        build_index(2, 0, b"abcd\0\0\0\0"),
        build_index(2, 0, b"TREE\xff\xff\xff\xff"),
    ],
    ids=["empty", "version", "entry_count", "required_extension", "extension_size"],
)
def test_a_malformed_index_is_rejected(data):
    with pytest.raises(InvalidIndexError):
        IndexFile(data).parse()


def test_the_total_size_of_decompressed_names_is_bounded(monkeypatch):
    body = build_compressed_entry(4000, b"a" * 4000) + build_compressed_entry(4000, b"") * 99
    parsed = IndexFile(build_index(4, 100, body))
    assert parsed.parse()[0] == [b"a" * 4000] * 100
    monkeypatch.setattr(index, "MAX_INDEX_SIZE", 100_000)
    with pytest.raises(InvalidIndexError, match="compressed name"):
        parsed.parse()


def test_a_bitmap_run_beyond_the_shared_index_is_rejected(tmp_path):
    fixture = create_repository(tmp_path, "split", 2)
    path = fixture.path / ".git/index"
    shared_id = IndexFile(path.read_bytes()).parse()[2][b"link"][:20]
    link = shared_id + struct.pack(">IIQI", 0, 1, (1 << 33) - 1, 0) * 2
    path.write_bytes(build_index(2, 0, struct.pack(">4sI", b"link", len(link)) + link))
    with pytest.raises(InvalidIndexError, match="bitmap does not fit"):
        list_entries(fixture)


def test_pointer_files_resolve_as_in_git(tmp_path):
    fixture = create_repository(tmp_path, "plain", 2)
    fixture.run_on_host("git worktree add -q ../linked")
    git_directory = repository.find_git_directory(f"{fixture.parent}/linked")
    expected = fixture.run_on_host(
        "git -C ../linked rev-parse --path-format=absolute --git-dir --git-common-dir"
    )
    assert [git_directory, repository.find_common_directory(git_directory)] == expected.split()


@pytest.mark.parametrize("content", [b"", b"gitdir: \n", b"gitdir: a\0b", b"x gitdir: a"])
def test_an_invalid_pointer_is_rejected(content):
    assert repository.parse_pointer(content, repository.GITDIR_PREFIX) is None
