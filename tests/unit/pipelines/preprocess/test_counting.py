"""The first pass does not depend on how the log is cut into partitions and batches."""

import random

import numpy as np
import pyarrow as pa
from support import config_of, write_csv

from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.preprocess import vocabulary
from xdeepfm.pipelines.readers.files import list_files
from xdeepfm.pipelines.sources import partitions, raw_rows


def test_two_tables_that_share_a_key_stay_apart():
    given = vocabulary.entry_batch(
        np.array([1, 0, 1, 0], np.int32), np.full(4, 5), pa.array(list("abab")), np.arange(4)
    )
    values, places = vocabulary.merge_entries(pa.table(given))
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
    monkeypatch.setattr(raw_rows, "MAX_BATCH_VALUES", 8)
    partition_count, run_count, apart = read()
    assert partition_count == 31 and run_count > 100 and apart == together
