import random

from hypothesis import given
from hypothesis import strategies as st

from seamkit.providers.seams.preallocated_buffer import MIN_PREALLOCATION, PreallocatedBuffer


@given(
    st.lists(st.integers(0, MIN_PREALLOCATION), max_size=12), st.integers(0, 12 * MIN_PREALLOCATION)
)
def test_the_value_is_the_concatenated_chunks_for_any_expected_size(sizes, expected_size):
    chunks = [random.Random(size).randbytes(size) for size in sizes]
    buffer = PreallocatedBuffer(expected_size)
    for chunk in chunks:
        buffer.write(chunk)
    assert buffer.size == sum(sizes)
    assert buffer.getvalue() == b"".join(chunks)
