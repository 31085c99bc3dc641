import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.endurance.parsers import SEEDS

PIECES = st.one_of(
    st.binary(max_size=3), st.sampled_from([b"", *(bytes([mark]) for mark in b'0-.:/[]*%"@ ')])
)


@pytest.mark.parametrize("parser", SEEDS, ids=lambda parser: parser.__name__)
@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(data=st.data())
def test_a_damaged_input_is_parsed_or_refused(parser, data):
    text = bytearray(data.draw(st.sampled_from(SEEDS[parser])))
    for at, length, piece in data.draw(
        st.lists(st.tuples(st.integers(0, len(text)), st.integers(0, 4), PIECES), max_size=3)
    ):
        text[at : at + length] = piece
    parser(bytes(text))
