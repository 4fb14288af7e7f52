import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamkit.providers.portable.protocol.errors import WorkerError
from seamkit.providers.worker.operations.files.editing import TextReplacement
from seamkit.providers.worker.operations.files.mismatch import explain_mismatch


def apply_edit(data, old, new):
    return b"".join(TextReplacement(data, old, new).iterate_segments())


def concatenations(*fragments, **sizes):
    return st.lists(st.sampled_from(fragments), **sizes).map(b"".join)


@pytest.mark.parametrize(
    ("data", "old", "new", "expected"),
    [
        (b"a\r\nb\nc\r\n", b"a\nb\nc", b"a\nB\nc", b"a\r\nB\nc\r\n"),
        (b"a\r\nb\r\n", b"\nb", b"", b"a\r\n"),
        (b"a\r\nb\r\n", b"a\n", b"", b"b\r\n"),
        (b"a\r\nb", b"b", b"b\nc\n", b"a\r\nb\r\nc\r\n"),
        (b"a\nb\r\n", b"a", b"a\nx", b"a\nx\nb\r\n"),
        (b"a\r\nb\r\n", b"\r\n", b"\n", b"a\nb\n"),
        (b"a\nb\r\n", b"\n", b"\r\n", b"a\r\nb\r\n"),
        (b"\0a\r\n", b"a", b"\n", b"\0\n\r\n"),
    ],
)
def test_new_lines_take_the_line_ending_of_the_file(data, old, new, expected):
    assert apply_edit(data, old, new) == expected


@given(
    concatenations(b"a", b"b", b"\n", b"\r\n", b"\r", b"\xff"),
    concatenations(b"a", b"b", b"\n", min_size=1, max_size=3),
)
def test_only_the_matches_change(data, old):
    pattern = old.replace(b"\n", rb"(?:\r\n|(?<!\r)\n)")
    assert apply_edit(data, old, b"!") == re.sub(pattern, b"!", data)


def test_matches_that_overlap_are_ambiguous():
    with pytest.raises(WorkerError, match="2 times"):
        TextReplacement(b"aaa", b"aa", b"b").require_match("f", replace_all=False)


@pytest.mark.parametrize(
    ("data", "old", "advice"),
    [
        ("all:\n\tcc x\n", "all:\n  cc x", "line 2, which has a tab at column 1"),
        ("a = 1 \nb = 2\n", "a = 1\nb = 2", "a space at column 6 where your text has the end"),
        ("x\r\nsay(“hi”)\r\n", 'say("hi")', "line 2, which has '“' (U+201C) at column 5"),
        ("    total = price * count\n", "total = price + count", "'*' at column 19"),
        ("def f():\n    pass\n", "     1\tdef f():\n     2\t    pass", "line numbers"),
        ("name = M\udcfcller\n", "name = M\ufffdller", "a byte that is not UTF-8"),
        ("last line", "last line\n", "The file ends before line 2"),
        ("one\n", "nothing like it", "Read the file again"),
    ],
)
def test_a_mismatch_is_explained(data, old, advice):
    assert advice in explain_mismatch(data.encode(errors="surrogateescape"), old.encode())


@given(*[concatenations(b"a", b"b ", b"\t", b"\n", b"\r\n", b"\xff", b"1")] * 2)
def test_any_mismatch_has_an_explanation(data, old):
    assert explain_mismatch(data, old)
