import tracemalloc
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seamkit.providers.portable.protocol import frames
from seamkit.providers.portable.protocol.frames import (
    HEADER,
    MAX_DATA_SIZE,
    MAX_JSON_SIZE,
    Decoder,
    InvalidFrame,
    encode,
)

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(st.characters()),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=5,
)
messages = st.tuples(
    st.integers(frames.CALL, frames.PING),
    st.integers(0, 2**32 - 1),
    values,
    st.binary(),
    st.integers(0, 255),
    st.integers(0, 2**16 - 1),
)
split_offsets = st.lists(st.integers(0, 300))


def decode_in_pieces(stream, split_offsets):
    decoder, boundaries = Decoder(), [0, *sorted(split_offsets), None]
    pieces = (stream[start:end] for start, end in pairwise(boundaries))
    return [frame for piece in pieces for frame in decoder.feed(piece)]


@given(st.lists(messages, max_size=5), split_offsets)
def test_frames_are_decoded_wherever_the_stream_is_split(sent, split_offsets):
    decoded = decode_in_pieces(b"".join(encode(*message) for message in sent), split_offsets)
    assert [
        (f.kind, f.call_id, f.value, f.data, f.stream_id, f.compartment_id) for f in decoded
    ] == sent


@given(
    st.lists(messages, min_size=1, max_size=3), st.integers(0), st.binary(min_size=1), split_offsets
)
def test_a_corrupt_stream_yields_a_prefix_of_itself_or_an_error(
    sent, index, replacement, split_offsets
):
    stream = b"".join(encode(*message) for message in sent)
    index %= len(stream)
    stream = stream[:index] + replacement + stream[index + 1 :]
    try:
        decoded = decode_in_pieces(stream, split_offsets)
    except InvalidFrame:
        return
    assert stream.startswith(b"".join(frame.raw for frame in decoded))


@pytest.mark.parametrize(
    ("kind", "json_size", "data"),
    [
        (0, 0, 0),
        (99, 0, 0),
        (frames.DATA, MAX_JSON_SIZE + 1, 0),
        (frames.DATA, 0, MAX_DATA_SIZE + 1),
    ],
)
def test_an_invalid_header_is_rejected_before_its_body_arrives(kind, json_size, data):
    with pytest.raises(InvalidFrame):
        Decoder().feed(HEADER.pack(kind, 0, 0, 1, json_size, data))


def test_a_frame_fed_in_small_pieces_uses_memory_proportional_to_its_size():
    frame, decoder = encode(frames.DATA, 1, None, bytes(100_000)), Decoder()
    tracemalloc.start()
    try:
        decoded = [
            f
            for offset in range(0, len(frame), 2)
            for f in decoder.feed(frame[offset : offset + 2])
        ]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(decoded) == 1
    assert peak < 3 * len(frame)


@pytest.mark.parametrize(
    "body", [("x" * MAX_JSON_SIZE, b""), (None, bytes(MAX_DATA_SIZE + 1))], ids=len
)
def test_an_oversized_frame_is_not_encoded(body):
    with pytest.raises(InvalidFrame, match="limit"):
        encode(frames.CALL, 1, *body)
