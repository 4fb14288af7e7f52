import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import seamkit
from seamkit.plugins.rpc.framing import (
    MAX_BUFFERS_SIZE,
    MAX_JSON_SIZE,
    Message,
    MessageDecoder,
    encode_message,
)
from seamkit.providers.portable.protocol import frames
from seamkit.providers.portable.protocol.frames import CALL, DATA, RESULT

FIRST_FRAME = (CALL, 1, [2, frames.CHUNK_SIZE], bytes(frames.CHUNK_SIZE))
"""The arguments of `frames.encode` for the start of an incomplete message."""

scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
values = st.recursive(
    scalars | st.binary() | st.just("\udcff" * 5000) | st.builds(seamkit.Image),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)
tags = st.sampled_from(["dict", "bytes", "text", "found", "error", "Message", "Denied", "eval"])
nodes = st.recursive(scalars | tags, lambda inner: st.lists(inner, max_size=4), max_leaves=10)


@settings(max_examples=30)
@given(values, st.integers(0, 50))
def test_a_value_round_trips_when_the_stream_is_split_at_any_offset(value, offset):
    data, decoder = encode_message(CALL, 7, value) * 2, MessageDecoder()
    messages = [*decoder.feed(data[:offset]), *decoder.feed(data[offset:])]
    assert messages == [Message(CALL, 7, value)] * 2


def test_a_value_that_exceeds_both_limits_of_a_frame_round_trips():
    value = [bytes(MAX_BUFFERS_SIZE), ["x" * 4000] * (frames.MAX_JSON_SIZE // 1500)]
    assert [*MessageDecoder().feed(encode_message(RESULT, 1, value))] == [(RESULT, 1, value)]


@given(tags, st.lists(nodes, max_size=4))
def test_any_json_decodes_to_one_message_or_raises_value_error(tag, children):
    payload = json.dumps([tag, *children]).encode()
    frame = frames.encode(CALL, 1, [len(payload), 0], payload)
    with contextlib.suppress(ValueError):
        assert len([*MessageDecoder().feed(frame)]) == 1


def test_an_oversized_message_is_rejected_at_both_ends():
    with pytest.raises(seamkit.InvalidArgument, match="read_stream"):
        encode_message(CALL, 1, bytes(MAX_BUFFERS_SIZE + 1))
    for sizes in ([2, MAX_BUFFERS_SIZE + 1], [MAX_JSON_SIZE + 1, 0]):
        with pytest.raises(ValueError, match="too large"):
            next(MessageDecoder().feed(frames.encode(CALL, 1, sizes)))


@pytest.mark.parametrize(
    ("frame_arguments", "pattern"),
    [
        ([(CALL, 1, None, b"1")], "does not declare its sizes"),
        ([(CALL, 1, [2, -1], b"1")], "does not declare its sizes"),
        ([(CALL, 1, [1, 0], b"12")], "longer than its declared size"),
        ([FIRST_FRAME, (DATA, 2, None, b"2")], "interrupts"),
        ([(CALL, 1, [2, 0], b"1")], "not full"),
        ([FIRST_FRAME, (CALL, 1, [1, 0], b"2")], "interrupts"),
    ],
)
def test_a_malformed_frame_sequence_is_rejected(frame_arguments, pattern):
    data = b"".join(frames.encode(*arguments) for arguments in frame_arguments)
    with pytest.raises(ValueError, match=pattern):
        next(MessageDecoder().feed(data))
