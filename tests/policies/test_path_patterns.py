import os
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamkit.capabilities.errors import ConfigError
from seamkit.providers.portable.path_rules import PathRuleSet
from tests.support.policies import (
    build_enforcer,
    build_file_request,
    build_policy,
    get_violated_rule,
)


def compile_pattern(pattern, workspace="/w"):
    return build_policy(f"deny.read {pattern}", disposable=True).compile_path_rules(
        workspace, "/home/u"
    )


def is_matching(pattern, path):
    rules = PathRuleSet.from_messages(rule.to_message() for rule in compile_pattern(pattern))
    return bool(rules.match(path))


@pytest.mark.parametrize(
    ("pattern", "matching_path", "other_path"),
    [
        ("key.txt", "/w/a/b/key.txt", "/w/key.txt2"),
        ("key.txt", "/w/line\nbreak/key.txt", "/w/key.txt\n"),
        ("*.pem", "/w/a\nb.pem", "/elsewhere/a.pem"),
        ("secrets/", "/w/a/secrets/b", "/w/secrets"),
        ("./a", "/w/a", "/w/b/a"),
        ("a/**/b", "/w/a/b", "/w/c/a/b"),
        ("a/**", "/w/a/", "/w/a"),
        (".", "/w/anything", "/w2"),
        ("../other", "/other/a", "/w/other"),
        ("*.lock", "/w/.github/a.lock", "/w/.git/index.lock"),
        ("*", "/w/.gitignore", "/w/.git/HEAD"),
        ("**/.git/*.lock", "/w/a/.git/index.lock", "/w/a.lock"),
        ("/data/vault", "/data/vault/a", "/data/vault2/a"),
        ("/vault", "/vault", "/w/vault"),
        ("~/.ssh", "/home/u/.ssh/id", "/w/~/.ssh"),
        ("/workspace/vault", "/w/vault", "/w/a/vault"),
        ("/nowhere/me/project/vault", "/w/vault", "/w/a/vault"),
        ("/nowhere/*/project/vault", "/w/vault", "/w/a/vault"),
        ("/nowhere/**/*.pem", "/w/a/b.pem", "/w/a/b"),
        (r"\[id\].tsx", "/w/[id].tsx", "/w/i.tsx"),
        ("a[!x]b", "/w/ayb", "/w/a/b"),
        ("[[:digit:]]", "/w/7", "/w/d"),
    ],
)
def test_a_pattern_matches_as_documented(pattern, matching_path, other_path):
    assert is_matching(pattern, matching_path)
    assert not is_matching(pattern, other_path)


def test_patterns_agree_with_git(tmp_path):
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, env=env, check=True)
    names = ["a", "b", "ab", "a.c", "]", "-"]
    paths = [parent + name for parent in ("", "a/", "b/", "a/b/", "b/a/ab/") for name in names]
    components = ["a", "b", "*", "a*", "?", "*.c", "[ab]", "[!a]", "[]a]", "[a-]", "**"]
    patterns = [
        *components[:-1],
        *(f"{first}/{last}" for first in components for last in components[:-1]),
    ]
    for pattern in [*patterns, "a/**/ab", "**/a/**/b", "b/**/**/a"]:
        (tmp_path / ".gitignore").write_text(pattern)
        argv = ["git", "check-ignore", "--no-index", "--", *paths]
        git_result = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True)
        matching_paths = [path for path in paths if is_matching(pattern, f"/w/{path}")]
        assert matching_paths == git_result.stdout.split(), pattern


@given(
    st.lists(st.sampled_from(["a", "b", "*", "**", "a*b", "?b", "[ab]"]), min_size=1, max_size=4),
    st.lists(st.sampled_from(["a", "b", "ab", "a\nb", ".git"]), min_size=1, max_size=5),
)
def test_literal_base_and_depth_hold_for_every_topmost_match(components, names):
    for rule in compile_pattern("/".join(components)):
        paths = ["/w/" + "/".join(names[: index + 1]) for index in range(len(names))]
        topmost_match = next((path for path in paths if re.match(rule.regex, path + "/")), None)
        if topmost_match:
            assert rule.literal in topmost_match.rpartition("/")[2]
            assert topmost_match.startswith(rule.base + "/")
            assert rule.depth is None or topmost_match[len(rule.base) :].count("/") <= rule.depth


@pytest.mark.parametrize(("pattern", "pins"), [("k", 0), ("a/b/k", 2), ("**/a/k", 1), ("/d/k", 1)])
def test_a_rule_pins_the_parents_that_it_names(pattern, pins):
    assert [rule.pins for rule in compile_pattern(pattern)] == [pins]


def test_wildcards_in_the_workspace_path_are_literal():
    [rule] = compile_pattern("key", "/a[b]+/*")
    assert re.match(rule.regex, "/a[b]+/*/key")
    assert not re.match(rule.regex, "/ab/c/key")


@pytest.mark.parametrize(
    ("pattern", "symlink"),
    [("/link/*.pem", "/link"), ("conf/*.pem", "conf"), ("vault/", "./vault")],
)
def test_a_pattern_follows_a_symlink_in_its_literal_prefix(pattern, symlink):
    enforcer = build_enforcer(f"deny.read {pattern}", symlinks={symlink: "/w/real"})
    assert (
        get_violated_rule(enforcer, build_file_request("read", "real/a.pem"))
        == f"deny.read {pattern}"
    )


@pytest.mark.parametrize(
    "pattern", ["!keep", " ", "*/../a", "[z-a]", "[[:nope:]]", "a[]", "[!]", r"[a\]"]
)
def test_an_invalid_pattern_is_a_config_error(pattern):
    with pytest.raises(ConfigError, match=r"policy\.deny\.read"):
        compile_pattern(pattern)


def test_the_default_rules_import_no_slow_dependency(pytestconfig):
    program = (
        "from tests.support.policies import build_enforcer; build_enforcer(); "
        "import sys; print(*sys.modules)"
    )
    argv = [sys.executable, "-c", program]
    result = subprocess.run(argv, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert "seamkit.policies.enforcer" in result.stdout.split()
    assert not {"pydantic", "tree_sitter", "wcmatch", "pathspec", "yaml"} & {*result.stdout.split()}
