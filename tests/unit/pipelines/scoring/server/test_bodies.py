"""The limits on a request's body."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from xdeepfm.pipelines.scoring.server import bodies

TEXT = st.text('[]{}"\\aé', max_size=6)
VALUES = st.recursive(
    TEXT, lambda v: st.lists(v, max_size=3) | st.dictionaries(TEXT, v, max_size=3)
)


def depth(value):
    inner = list(value.values()) if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + max(map(depth, inner), default=0)


def containers(value):
    inner = list(value.values()) if isinstance(value, dict) else value
    return 0 if isinstance(value, str) else 1 + sum(map(containers, inner))


@given(VALUES, st.integers(1, 9))
def test_nesting_is_measured_in_any_pieces(value, size):
    text, nesting = json.dumps(value).encode(), bodies.Nesting()
    for start in range(0, len(text), size):
        nesting.add(text[start : start + size])
    assert (nesting.deepest, nesting.containers) == (depth(value), containers(value))


@pytest.mark.parametrize(("item", "most"), [([1], 100_000), ("a", 2**20)])
def test_a_cell_is_read_up_to_its_limit(item, most):
    request = {"rows": [{"price": 1, "tags": item * most}]}
    assert bodies.parse_object(json.dumps(request).encode()) == request
    request["rows"][0]["tags"] += item
    with pytest.raises(HTTPException, match=f"'tags' has {most + 1:,} .* limit is {most:,}"):
        bodies.parse_object(json.dumps(request).encode())
