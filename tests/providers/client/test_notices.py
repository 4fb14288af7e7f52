"""The host validates the worker's notices, and formats each as one bounded, printable line."""

import pytest

from seamkit.providers.client.decoding import ProtocolError
from seamkit.providers.client.notices import MAX_NOTICE_LENGTH, decode_notice, format_notice

NEW_MATCH = {"kind": "new_match", "path": ".git/config", "rule": "git-hooks"}


def test_a_new_match_names_the_path_and_the_rule():
    text = format_notice(decode_notice(NEW_MATCH))
    assert text.startswith(".git/config is new and matches git-hooks")


def test_the_text_is_printable_and_bounded():
    text = format_notice(decode_notice(NEW_MATCH | {"path": "\x1b\n\udcff" * 10_000}))
    assert text.isprintable()
    assert len(text) == MAX_NOTICE_LENGTH


@pytest.mark.parametrize(
    "value",
    [
        None,
        {"kind": "unknown"},
        {"kind": "exempt_paths", "paths": [1]},
        NEW_MATCH | {"rule": None},
    ],
)
def test_a_malformed_notice_is_a_protocol_error(value):
    with pytest.raises(ProtocolError):
        decode_notice(value)
