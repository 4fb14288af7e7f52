from hypothesis import given
from hypothesis import strategies as st

from seamkit.providers.docker.link import FRAME_HEADER, Demultiplexer


@given(st.lists(st.tuples(st.sampled_from([1, 2]), st.binary(max_size=30))), st.integers(1, 40))
def test_stdout_is_independent_of_chunk_boundaries(frames, chunk_size):
    stream = b"".join(FRAME_HEADER.pack(stream_id, len(data)) + data for stream_id, data in frames)
    demultiplexer = Demultiplexer()
    stdout = b"".join(
        demultiplexer.feed(stream[offset : offset + chunk_size])
        for offset in range(0, len(stream), chunk_size)
    )
    assert stdout == b"".join(data for stream_id, data in frames if stream_id == 1)
