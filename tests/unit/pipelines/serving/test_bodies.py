"""The limits on a request's body."""

import json

from hypothesis import given
from hypothesis import strategies as st

from xdeepfm.pipelines.serving import bodies

TEXT = st.text('[]{}"\\aé', max_size=6)
VALUES = st.recursive(
    TEXT, lambda v: st.lists(v, max_size=3) | st.dictionaries(TEXT, v, max_size=3)
)


def depth(value):
    inner = list(value.values()) if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + max(map(depth, inner), default=0)


@given(VALUES, st.integers(1, 9))
def test_nesting_is_measured_in_any_pieces(value, size):
    text, nesting = json.dumps(value).encode(), bodies.Nesting()
    for start in range(0, len(text), size):
        nesting.add(text[start : start + size])
    assert nesting.deepest == depth(value)
