"""What lets preprocessing grow: blobs, partitions, runs, the tree of summaries, and retries."""

import random

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import config_of, write_csv

from xdeepfm.pipelines.engine import blobs, spark
from xdeepfm.pipelines.engine.new_session import JobNeeds
from xdeepfm.pipelines.features.bags import take_rows
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.preprocess import entries
from xdeepfm.pipelines.readers.files import list_files
from xdeepfm.pipelines.sources import partitions, raw_rows

ROW = st.fixed_dictionaries({
    "group": st.integers(0, 3),
    "small": st.integers(-128, 127),
    "text": st.text(max_size=9),
    "bag": st.lists(st.integers(0, 2**31 - 1), max_size=4),
    "wide": st.integers(0, 2**64 - 1),
})  # fmt: skip
SCHEMA = pa.schema({
    "group": pa.int32(), "small": pa.int8(), "text": pa.string(), "bag": pa.list_(pa.int32()),
    "wide": pa.uint64(),
})  # fmt: skip


@given(st.lists(ROW, max_size=30), st.integers(0, 3), st.sampled_from([1, 100, 2**17]))
def test_blobs_give_back_their_rows(rows, skipped, blob_bytes):
    rows.sort(key=lambda row: row["group"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blobs, "BLOB_BYTES", blob_bytes)
        packed = blobs.pack(pa.RecordBatch.from_pylist(rows, SCHEMA)[skipped:], ["group"])
    found = [
        row | {"group": group}
        for group, batches in spark.grouped([packed], "group")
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


def test_two_tables_that_share_a_key_stay_apart():
    given = entries.of(
        np.array([1, 0, 1, 0], np.int32), np.full(4, 5), pa.array(list("abab")), np.arange(4)
    )
    values, places = entries.add_up(pa.table(given))
    assert (values["value"].to_pylist(), values["count"].to_pylist()) == (["b", "a"], [4, 2])
    assert places.tolist() == [1, 0, 1, 0]


def scattered(folder, sizes):
    """Files of numbered rows, each with a bad row at its line 3."""
    draw, numbers = random.Random(0), iter(range(1, 10**6))
    folder.mkdir()
    for at, size in enumerate(sizes):
        rows = [
            {"label": n % 2, "n": n, "user": f"u{draw.randrange(300)}", "tags": "a|b|c" * (n % 3)}
            for n, _ in zip(numbers, range(size), strict=False)
        ]
        rows[1]["label"] = rows[-1]["label"] = "bad"
        write_csv(folder / f"{at:03}.csv", rows)
    features = {"user": {}, "tags": {"kind": "multi"}, "x": {"kind": "numeric", "column": "n"}}
    features["cross"] = {"kind": "cross", "of": ["user", "tags"]}
    data = {"train": str(folder), "weight": "n", "max_rejected": 0.5}
    return config_of(output=str(folder.with_name("run")), data=data, features=features)


def test_how_rows_are_cut_into_runs_changes_no_rows_split_or_line(tmp_path, monkeypatch):
    config = scattered(tmp_path / "log", [20] * 30 + [700])
    files = raw_rows.FileSet("train", "train", list_files(config.data.train, "data.train"))

    def read():
        raw = raw_rows.RawRows(config.data, Encoder(config.features), [files])
        runs = [rows for partition in range(len(raw.partitions)) for rows in raw.read(partition)]
        rows = [
            (run.urls[at], run.records.lines[at], run.split[at], run.records.show(at))
            for run in runs
            for at in range(len(run.split))
        ]
        return len(raw.partitions), len(runs), rows

    partition_count, run_count, together = read()
    assert (partition_count, run_count) == (1, 1)
    monkeypatch.setattr(partitions, "PARTITION_BYTES", 1)
    monkeypatch.setattr(raw_rows, "RUN_VALUES", 8)
    partition_count, run_count, apart = read()
    assert partition_count == 31 and run_count > 100 and apart == together


def test_a_job_with_many_features_asks_for_memory_unless_the_user_has():
    assert JobNeeds(features=39).properties({}) == {}
    asked = JobNeeds(features=2000).properties({"spark.executor.cores": "2"})
    assert asked == {"spark.executor.memoryOverhead": "3004m"}
    assert JobNeeds(features=2000).properties({"spark.executor.memoryOverhead": "1g"}) == {}
