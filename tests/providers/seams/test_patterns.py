import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from wcmatch import glob

from seamkit.capabilities.errors import InvalidArgument
from seamkit.providers.seams.filesystem.globs import compile_glob
from seamkit.providers.seams.filesystem.regex_analysis import analyze_regex
from seamkit.providers.seams.filesystem.regex_syntax import downgrade_regex
from seamkit.providers.seams.filesystem.regexes import compile_regex
from seamkit.providers.worker.operations.files import line_matcher
from seamkit.providers.worker.operations.files.search import build_path_filter


def concatenations(fragments, **sizes):
    return st.lists(st.sampled_from(fragments), **sizes).map("".join)


REGEX_FRAGMENTS = [
    *"abKséÉ|.^$?*",
    "(a|bk)",
    "(?i:A)",
    "(?!a)",
    "(?<=b)",
    "(ab)+",
    "[^a]",
    r"\b",
    r"\s",
    r"\n",
]


@settings(max_examples=400)
@given(
    st.sampled_from(["", "(?i)"]),
    concatenations(REGEX_FRAGMENTS, max_size=4),
    concatenations([*"aabbAkKsſéÉ \n\n\r\u212a", "\r\n"], max_size=30),
    st.sampled_from([3, 1 << 20]),
)
def test_the_literal_prefilter_does_not_change_the_matches(
    tmp_path_factory, flags, regex, text, block_size
):
    try:
        matcher = line_matcher.LineMatcher(compile_regex(flags + regex), root_is_directory=True)
    except InvalidArgument:
        assume(False)
    file = tmp_path_factory.getbasetemp() / "searched"
    file.write_bytes(text.encode())
    lines = text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
    expected = [
        (number, line) for number, line in enumerate(lines, 1) if re.search(flags + regex, line)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(line_matcher, "_BLOCK_SIZE", block_size)
        batches = list(matcher.search_files([str(file)]))
    assert not any(batch["skipped_paths"] for batch in batches)
    assert [
        row for batch in batches for row in zip(batch["line_numbers"], batch["lines"], strict=True)
    ] == expected


@settings(max_examples=200)
@given(
    st.lists(
        st.sampled_from(["a", "b", "*", "**", "?", "{a,b/a}", "[!a]", ".*"]), min_size=1, max_size=4
    )
)
def test_pruning_loses_no_match(names):
    pattern = "/".join(names)
    is_included = build_path_filter("/w", compile_glob(pattern))
    for path in ["a", "b", ".c", "a/a", "b/a", "a/b/a", "b/.c/a", "b/a/b/a", "a/a/a/a/b"]:
        prefixes = [path[: index + 1] for index, letter in enumerate(path) if letter == "/"] + [
            path
        ]
        expected = glob.globmatch(path, pattern, flags=glob.G | glob.B | glob.D)
        assert all(is_included(f"/w/{prefix}") for prefix in prefixes) == expected, path


@pytest.mark.parametrize(
    "pattern", ["(", "a++", "(?>a)", "a" * 10_001, "(" * 3000, "a{99999999999}"], ids=len
)
def test_a_regex_that_some_target_cannot_run_is_rejected(pattern):
    with pytest.raises(InvalidArgument):
        compile_regex(pattern)


@pytest.mark.parametrize("pattern", ["", "{1..99999999}", "{a,b}" * 40, "*" * 1001], ids=len)
def test_a_glob_that_exceeds_the_limits_is_rejected(pattern):
    with pytest.raises(InvalidArgument):
        compile_glob(pattern)


@pytest.mark.parametrize("pattern", ["*a*b*", "**/a/**/b/**", "{*.*,*-*}", r"*[(]*\(*"])
def test_a_compiled_glob_has_no_atomic_group(pattern):
    assert not analyze_regex(compile_glob(pattern)["regex"]).has_atomic_syntax


@pytest.mark.parametrize("regex", ["(?>a*)a", "(?>a|ab)b", r"(?>(?>a)[)]?)+\z", r"\(?>", r"\\z"])
def test_a_downgraded_regex_matches_the_same_strings(regex):
    downgraded = downgrade_regex(regex)
    assert not analyze_regex(downgraded).has_atomic_syntax
    for text in ["a", "aa", "ab", "abb", "a)a", "(>", ">", "\\z"]:
        assert bool(re.fullmatch(downgraded, text)) == bool(re.fullmatch(regex, text)), text


def test_required_literals_are_extracted_from_sequences_repeats_and_branches():
    analysis = analyze_regex(r"(?:Alpha)+\d(beta|gam)x?")
    assert analysis.required_literals == [["Alpha"], ["beta", "gam"]]
