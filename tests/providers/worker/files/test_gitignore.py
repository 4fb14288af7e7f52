import os
import re
import shutil
import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from seamkit.providers.portable.fs.walk import walk_tree
from seamkit.providers.portable.git.gitignore import IgnoreRules

DIRECTORIES = ["", "a/", "a/b/", "a/b/a/", "b/", "é/"]
NAMES = ["ab", "c", "a.c", "B", "#c", "!c", "c ", "[c]", "*", "-", "]", "7", "\\", "üc"]
FILES = [directory + name for directory in DIRECTORIES for name in NAMES]
PATTERN_FRAGMENTS = [
    *"aabbcc///***?!# \\[]-^.éü",
    *["**", "**/", "/**", "[a-c]", "[!a]", "[^]]", "[]-]", "[c-a]", "[[:digit:]]", "[[:no:]]"],
    *["\\ ", "\\*", "\\!", "\\#", "[\\]]", "[/]", "\r"],
]
LINES = st.lists(st.sampled_from(PATTERN_FRAGMENTS), min_size=1, max_size=4).map("".join)
# Contrary to its manual, git lets the ** of "a**/b" cross directories.
LINES = LINES.filter(lambda line: not re.search(r"[^/*]\*\*", line))
IGNORE_FILES = st.lists(
    st.tuples(st.sampled_from(["", "", "!"]), LINES).map("".join), max_size=5
).map("\n".join)


def run_git(root, *arguments, stdin=None):
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-C", root, "-c", "user.name=a", "-c", "user.email=a@b", *arguments]
    result = subprocess.run(command, input=stdin, capture_output=True, env=environment)
    assert result.returncode in (0, 1), result.stderr
    return result.stdout.decode()


def list_unignored_files(root, workspace=None):
    rules = IgnoreRules.load_inherited(str(root), str(workspace or root))
    entries = walk_tree(
        str(root), is_hidden=lambda path: "/.git/" in path, on_skipped=str, ignore_rules=rules
    )
    return {os.path.relpath(path, workspace or root) for path, _ in entries if path[-1] != "/"}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    root = tmp_path_factory.mktemp("repository")
    run_git(root, "init")
    for file in FILES:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).touch()
    return root


@settings(max_examples=int(os.environ.get("SEAMKIT_TEST_EXAMPLES", 150)))
@given(IGNORE_FILES, IGNORE_FILES, IGNORE_FILES)
@example("\ufeffc\r\n*\n!*/\n!*.c", "!c\n/b/**", "")
@example("a/**/c\n**/b/ab\n??c", "", "B\n!a/B")
def test_a_walk_omits_exactly_what_git_ignores(repository, root_text, nested_text, exclude_text):
    for name, text in {
        ".gitignore": root_text,
        "a/.gitignore": nested_text,
        ".git/info/exclude": exclude_text,
    }.items():
        (repository / name).write_bytes(text.encode())
    stdin = "\0".join(FILES).encode()
    ignored = run_git(repository, "check-ignore", "--stdin", "-z", stdin=stdin).split("\0")
    expected = set(FILES) - set(ignored)
    assert list_unignored_files(repository) & set(FILES) == expected
    if IgnoreRules.load_inherited(f"{repository}/a/b", str(repository)):
        expected_below = {file for file in expected if file.startswith("a/b/")}
        assert list_unignored_files(repository / "a/b", repository) == expected_below


def test_rules_above_the_workspace_do_not_apply(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / ".gitignore").write_text("f")
    (tmp_path / "workspace").mkdir()
    (tmp_path / "workspace/f").touch()
    assert list_unignored_files(tmp_path / "workspace") == {"f"}


def test_a_nested_repository_inherits_no_rule(tmp_path):
    (tmp_path / ".gitignore").write_text("f")
    (tmp_path / "inner/.git").mkdir(parents=True)
    (tmp_path / "inner/f").touch()
    assert "inner/f" in list_unignored_files(tmp_path)


def test_a_linked_worktree_uses_its_repositorys_excludes(repository, tmp_path):
    run_git(tmp_path, "init", "main")
    run_git(tmp_path / "main", "commit", "--allow-empty", "-m", "first")
    run_git(tmp_path / "main", "worktree", "add", "../linked")
    (tmp_path / "main/.git/info/exclude").write_text("excluded")
    (tmp_path / "linked/excluded").touch()
    assert list_unignored_files(tmp_path / "linked") == {".git"}


def test_a_gitignore_that_is_a_pipe_does_not_hang(tmp_path):
    os.mkfifo(tmp_path / ".gitignore")
    assert list_unignored_files(tmp_path) == {".gitignore"}


def test_a_git_pointer_with_a_nul_byte_is_ignored(tmp_path):
    (tmp_path / ".git").write_bytes(b"gitdir: a\0b\n")
    assert list_unignored_files(tmp_path) == {".git"}
