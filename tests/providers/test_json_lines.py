import io
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamkit.providers.portable.json_lines import (
    InvalidLine,
    LineDecoder,
    LineTooLong,
    LogReader,
    decode_line,
    encode_line,
)

RECORDS = [{"text": "a\nb\udcffé"}, [], None, 1.5]


def test_a_record_is_encoded_as_one_ascii_line():
    assert encode_line({"a": ["\né", 1]}) == b'{"a":["\\n\\u00e9",1]}\n'
    assert encode_line({"a": [1, 2]}, compact=False) == b'{"a": [1, 2]}\n'


@given(st.lists(st.integers(0, 50)))
def test_chunk_boundaries_do_not_affect_decoding(split_offsets):
    data, decoder = b"".join(map(encode_line, RECORDS)), LineDecoder(100)
    chunks = [data[start:end] for start, end in pairwise([0, *sorted(split_offsets), None])]
    assert [record for chunk in chunks for record in decoder.feed(chunk)] == RECORDS
    decoder.finish()


@pytest.mark.parametrize(
    "line", [b"", b"{", b"1 2", b'"\xff"', pytest.param(b"[" * 1_000_000, id="nested")]
)
def test_a_line_that_is_not_one_value_is_invalid(line):
    with pytest.raises(InvalidLine):
        decode_line(line)


@pytest.mark.parametrize("ending", [b"", b"\n"])
def test_the_length_limit_applies_to_each_line_whether_complete_or_not(ending):
    decoder = LineDecoder(4)
    assert decoder.feed(b"1234\n1234\n123") == [1234, 1234]
    with pytest.raises(LineTooLong):
        decoder.feed(b"45" + ending)


@pytest.mark.parametrize(("data", "ends_at_empty_line"), [(b"1\n2", False), (b"1\n", True)])
def test_a_truncated_stream_is_invalid(data, ends_at_empty_line):
    decoder = LineDecoder(100, ends_at_empty_line=ends_at_empty_line)
    assert decoder.feed(data) == [1]
    with pytest.raises(InvalidLine, match="the stream ended"):
        decoder.finish()


def test_the_bytes_after_a_terminating_empty_line_are_not_decoded():
    decoder = LineDecoder(4, ends_at_empty_line=True)
    assert decoder.feed(b"1\n\n\xffbinary\n") == [1]
    assert (decoder.has_ended, decoder.remainder) == (True, b"\xffbinary\n")


def test_a_log_reader_skips_blank_lines_and_a_truncated_last_line():
    reader = LogReader(io.BytesIO(b'\xef\xbb\xbf1\r\n\n2\n{"a"'))
    assert (list(reader), reader.end_offset) == ([1, 2], 9)
    assert list(LogReader(io.BytesIO(b"1\n2"))) == [1, 2]


def test_a_log_reader_reports_the_number_of_an_invalid_line():
    reader = LogReader(io.BytesIO(b"1\n{\n3\n"))
    with pytest.raises(InvalidLine):
        list(reader)
    assert reader.line_number == 2
