"""Scratch files give back what was written, and last only as long as the job."""

import numpy as np
import pyarrow as pa
import pytest
from support import config_of, read_split, read_vocabulary, write_csv

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.preprocess import counting, shards
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.preprocess.scratch import Scratch, to_batch, to_record
from xdeepfm.pipelines.sources import partitions, raw_rows


def test_records_come_back_exactly(tmp_path):
    edges = [0, -1, 127, 128, -129, 255, 256, 2**15, 2**16, 2**31, -(2**31) - 1]
    records = [{"whole": np.array([1, edge]), "none": np.zeros(0, np.int32)} for edge in edges]
    records += [{"real": np.array([np.nan, -0.0, x])} for x in (0.5, 0.1, 2.0**24 + 1, 1e300)]
    records += [{"hashes": np.array([2**64 - 1], np.uint64), "strided": np.arange(9.0)[::2]}]
    rows = pa.record_batch({"text": ["left out", "", "né", "x" * 300], "flag": [True] * 4})[1:]
    scratch = Scratch(str(tmp_path))
    with scratch.writer("rows", 3) as write:
        for record in [*records, to_record(rows), to_record(rows[:0])]:
            write(record)

    def described(record):
        return [(name, array.dtype, array.tobytes()) for name, array in record.items()]

    *found, some, none = scratch.read("rows", 3)
    assert list(map(described, found)) == list(map(described, records))
    assert to_batch(some).equals(rows) and to_batch(none).equals(rows[:0])
    scratch.remove("entries")
    assert scratch.peak_bytes == next(tmp_path.glob("scratch/*")).stat().st_size
    scratch.remove()
    with pytest.raises(UserError, match="is gone"):
        next(scratch.read("rows", 3))


def config_with(tmp_path, rows, features, files=1):
    for number in range(files):
        write_csv(tmp_path / f"{number:02}.csv", rows[number::files])
    return config_of(
        output=str(tmp_path / "run"),
        data={"train": f"{tmp_path}/*.csv", "weight": "n"},
        features=features,
        dataset={"min_count": 1},
    )


def test_each_row_is_parsed_once_and_keeps_its_own_values(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_BYTES", 1)  # and a task deals two of the 16
    monkeypatch.setattr(raw_rows, "MAX_BATCH_ROWS", 20)
    monkeypatch.setattr(counting, "SPAN_BYTES", 1500)
    monkeypatch.setattr(shards, "BUFFER_BYTES", 1000)
    read, partitions_read = raw_rows.RawRows.read, []
    monkeypatch.setattr(
        raw_rows.RawRows, "read", lambda raw, at: partitions_read.append(at) or read(raw, at)
    )
    # The ids of `most` just fit in one byte, and those of `more` do not. Only `fine` needs float64.
    rows = [
        {"label": n % 3 // 2, "n": n, "most": n % 126, "more": n % 127, "fine": 2**24 + (n == 900)}
        for n in range(1, 1001)
    ]
    fine = {"kind": "numeric", "encoding": "edges", "edges": [2**24 + 1]}
    dataset = preprocess(config_with(tmp_path, rows, {"most": {}, "more": {}, "fine": fine}, 16))
    assert partitions_read == list(range(16))
    assert [dataset.fields[name].table_rows for name in ("most", "more")] == [128, 129]
    ids = {value: number for value, (_, number) in read_vocabulary(dataset.url).items()}
    found = {
        int(row["weight"]): (row["ids:most"], row["ids:more"], row["ids:fine"])
        for split in dataset.splits
        for row in read_split(dataset.url, split).to_pylist()
    }
    assert found == {
        n: (ids["most", str(n % 126)], ids["more", str(n % 127)], 2 + (n == 900))
        for n in range(1, 1001)
    }
    assert not list(tmp_path.glob("run/**/scratch"))


def test_a_job_that_fails_leaves_no_scratch_files(tmp_path):
    rows = [{"label": n % 2 if n < 50 else "bad", "n": 1, "user": n} for n in range(100)]
    with pytest.raises(UserError, match="cannot be read"):
        preprocess(config_with(tmp_path, rows, {"user": {}}))
    assert list(tmp_path.glob("run/**/rejects")) and not list(tmp_path.glob("run/**/scratch"))
