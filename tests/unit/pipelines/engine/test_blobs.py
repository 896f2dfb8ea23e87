"""Blobs give back the rows that were packed."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import grouped
from xdeepfm.pipelines.features.bags import take_rows

ROW = st.fixed_dictionaries({
    "group": st.integers(0, 3),
    "small": st.integers(-128, 127),
    "text": st.text(max_size=9),
    "bag": st.lists(st.integers(0, 2**31 - 1), max_size=4),
    "wide": st.integers(0, 2**64 - 1),
    "fixed": st.binary(min_size=3, max_size=3),
})  # fmt: skip
SCHEMA = pa.schema({
    "group": pa.int32(), "small": pa.int8(), "text": pa.string(), "bag": pa.list_(pa.int32()),
    "wide": pa.uint64(), "fixed": pa.binary(3),
})  # fmt: skip


@given(st.lists(ROW, max_size=30), st.integers(0, 3), st.sampled_from([1, 100, 2**17]))
def test_blobs_give_back_their_rows(rows, skipped, blob_bytes):
    rows.sort(key=lambda row: row["group"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blobs, "BLOB_BYTES", blob_bytes)
        batch = pa.RecordBatch.from_pylist(rows, SCHEMA)[skipped:]
        packed = blobs.pack(batch.drop_columns("group"), group=batch["group"].to_numpy())
    found = [
        row | {"group": group}
        for group, batches in grouped([packed], "group")
        for row in blobs.unpack_all(batches, SCHEMA.remove(0)).to_pylist()
    ]
    assert found == rows[skipped:]


@given(st.lists(ROW, min_size=4, max_size=30), st.integers(0, 3), st.lists(st.integers(0, 99)))
def test_taking_rows_equals_arrows_own(rows, skipped, places):
    batch = pa.RecordBatch.from_pylist(rows, SCHEMA)
    other = pa.array([[row["small"]] * row["group"] for row in rows], pa.list_(pa.float32()))
    batch = batch.append_column("same", batch["bag"]).append_column("other", other)[skipped:]
    places = np.array(places, np.int64) % len(batch)
    assert take_rows(batch, places).equals(batch.take(places))


@pytest.mark.parametrize("blob_bytes", [1, 2**17])
def test_blobs_with_a_schema_hold_any_types_and_know_their_positions(monkeypatch, blob_bytes):
    monkeypatch.setattr(blobs, "BLOB_BYTES", blob_bytes)
    rows = pa.record_batch(
        {"flag": [True, None, False], "words": [["a", None], None, []], "nothing": pa.nulls(3)}
    )
    packed = blobs.pack(rows, with_schema=True, start=10, target=np.array([4, 4, 7]), lookup=2)
    found = list(blobs.unpack_each([packed]))
    assert pa.concat_batches([part for _, part in found]).equals(rows)
    addresses = [(10, 4), (11, 4), (12, 7)] if blob_bytes == 1 else [(10, 4), (12, 7)]
    assert [keys for keys, _ in found] == [
        {"target": target, "lookup": 2, "start": start} for start, target in addresses
    ]
