import json
import shlex
import subprocess
from itertools import pairwise
from urllib.parse import quote

from hypothesis import given
from hypothesis import strategies as st

from seamkit.policies.redaction import Redactor

SECRETS = {"A": "abab", "B": "bac", "C": "cé"}
TEXT = st.text("abcé ", max_size=30)


def test_a_secret_is_replaced_by_its_name_in_text_bytes_and_json():
    redactor = Redactor({"KEY": 's"3\n', "EMPTY": ""})
    assert (
        redactor.redact_text('\udcff s"3 and s\\"3\\n')
        == "\udcff [redacted KEY] and [redacted KEY]"
    )
    assert redactor.redact_bytes(b'\xffs"3\n') == b"\xff[redacted KEY]"


def test_overlapping_secrets_are_both_redacted_completely():
    assert Redactor({"A": "1234", "B": "3456"}).redact_text("x123456y") == "x[redacted B]y"


def test_added_secrets_are_redacted_along_with_earlier_ones():
    redactor = Redactor({"KEY": "1234"})
    redactor.add_secrets({"KEY": "5678"})
    assert redactor.redact_text("1234 5678") == "[redacted KEY] [redacted KEY]"


@given(TEXT, st.lists(st.integers(0, 40)))
def test_chunk_boundaries_do_not_affect_redaction(text, split_offsets):
    redactor, data = Redactor(SECRETS), text.encode()
    stream, boundaries = redactor.create_stream(), [0, *sorted(split_offsets), None]
    output = b"".join(stream.feed(data[start:end]) for start, end in pairwise(boundaries))
    assert output + stream.flush() == redactor.redact_bytes(data)


def test_a_stream_buffers_only_a_possible_prefix_of_a_secret():
    assert Redactor({"KEY": "1234"}).create_stream().feed(b"password? 12") == b"password? "


@given(st.integers(0, 12), st.integers(0, 12))
def test_truncation_leaves_no_fragment_of_a_secret(head_end, tail_start):
    data = b"--12345678--"
    output = b"".join(
        Redactor({"KEY": "12345678"}).redact_head_and_tail(data[:head_end], data[tail_start:])
    )
    assert not any(chr(byte).isdigit() for byte in output)


def test_a_secret_is_redacted_in_its_common_escaped_forms():
    value = "zq9'p@ss/w$rd\"é-77"
    shell_result = subprocess.run(
        ["bash", "-c", "export | grep KEY; set | grep ^KEY"],
        env={"KEY": value, "LC_ALL": "C.UTF-8"},
        capture_output=True,
        encoding="utf-8",
    )
    escaped_forms = [repr(value), json.dumps(value, ensure_ascii=False), shlex.quote(value)]
    escaped_forms += [quote(value), quote(value, safe=""), *shell_result.stdout.splitlines()]
    assert len(escaped_forms) == 7
    for text in map(Redactor({"KEY": value}).redact_text, escaped_forms):
        assert "[redacted KEY]" in text and "zq9" not in text
