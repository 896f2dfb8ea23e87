"""The as-of join, as a pass of its own and as a part of the event scan."""

from unittest import mock

import numpy as np
import pytest
from rigs import plain_lookups
from support import config_of, write_csv

from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts.lookups import StoredLookups
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.local import LocalEngine
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups import as_of_join, offline, segments, timelines, writer
from xdeepfm.pipelines.lookups.columns import now
from xdeepfm.pipelines.lookups.ledger import LogListing
from xdeepfm.pipelines.lookups.options import UpdateOptions
from xdeepfm.pipelines.sources import raw_rows
from xdeepfm.pipelines.sources.raw_rows import FileSet, RawRows

REFRESH, PRIOR, BAD_ROW = 600, 0.25, 130
AGGREGATES = {
    "views": {"kind": "count", "by": ["item"], "window": 3600},
    "clicks": {"kind": "count", "by": ["item"], "window": 900, "where": "label", "delay": 70},
    "ctr": {"kind": "rate", "by": ["item"], "of": "label", "window": 7200, "smoothing": 5},
    "age": {"kind": "age", "by": ["item"], "horizon": 1800},
    "dwell": {"kind": "mean", "by": ["item"], "of": "watch", "window": 3600},
    "spent": {"kind": "sum", "by": ["user", "item"], "of": "watch", "window": 9000},
}


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Gives a few hundred rows several batches, chunks, blobs, segments, parts and tasks."""
    monkeypatch.setattr(raw_rows, "MAX_BATCH_ROWS", 50)
    monkeypatch.setattr(as_of_join, "CHUNK_VALUES", 800)
    monkeypatch.setattr(blobs, "BLOB_BYTES", 400)
    monkeypatch.setattr(writer, "PART_BYTES", 3000)
    monkeypatch.setattr(segments, "SMALL_BYTES", 3000)
    monkeypatch.setattr(timelines, "MANY_KEYS", 4)


@pytest.mark.parametrize(
    ("items", "priors", "passes"),
    [
        (["a", "b"], None, 2),
        (["a", "b"], {"ctr": PRIOR}, 1),
        (["1.1", "1.10"], {"ctr": PRIOR}, 2),  # the scan is repeated with exact ids
    ],
)
def test_a_log_gets_the_values_of_a_plain_loop_in_the_fewest_passes(
    tmp_path, items, priors, passes
):
    draw = np.random.default_rng(0)
    log = [
        {
            "time": 1_700_000_000 + 90 * number + int(draw.integers(-2000, 2000)),
            "item": [*items, items[0], "c", "d", None][draw.integers(6)],
            "user": f"u{draw.integers(4)}" if number % 11 else None,
            "watch": round(draw.normal(), 2) if number % 7 else None,
            "label": int(draw.random() < 0.3),
        }
        for number in range(230)
    ]
    log[BAD_ROW]["watch"] = "long"
    data = {"train": write_csv(tmp_path / "log.csv", log), "time": "time", "refresh": "10m"}
    data["aggregates"] = {name: plain_lookups.as_config(own) for name, own in AGGREGATES.items()}
    config = config_of(output=str(tmp_path / "run"), data=data, features={"user": {}})
    listing, empty = LogListing(), StoredLookups(str(tmp_path / "lookups"))
    files = readers.list_files([data["train"]], "data.train", "csv")
    listing.add(FileSet("train", "train", files), "the test")
    raw = RawRows(config.data, Encoder(config.features), listing.sets)

    with offline.open_log(LocalEngine(), raw, empty, empty.url) as rows:
        with mock.patch.object(
            RawRows, "batches", autospec=True, side_effect=RawRows.batches
        ) as read:
            updated = offline.update(empty, rows, UpdateOptions(now(), log=listing), priors=priors)
            rows = offline.enrich(updated.rows, updated.store, {"ctr": PRIOR})
        batches = [each.records for each in rows.raw.batches(0, {"user": "the test"})]

    assert read.call_count == passes
    is_readable = np.concatenate([each.readable() for each in batches])
    assert np.flatnonzero(~is_readable).tolist() == [BAD_ROW]
    del log[BAD_ROW]
    for name, options in AGGREGATES.items():
        found = [value for each in batches for value in each.columns[name].to_pylist()]
        del found[BAD_ROW]
        expected = [plain_lookups.aggregate(row, log, options, REFRESH, PRIOR) for row in log]
        assert found == pytest.approx(expected), name
