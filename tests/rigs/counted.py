"""A log whose clock and files' times a test sets, and the values that its aggregates have."""

import datetime
import os
import shutil

import numpy as np
import pyarrow as pa
import pytest
from support import write_csv

import xdeepfm
from rigs import plain_lookups
from xdeepfm.configs.durations import SECOND
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in, map_part
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.lookups.columns import NO_KEY, ParsedColumns
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.lookups.timelines import Timeline
from xdeepfm.pipelines.readers.records import Records

HOUR, DAY, REFRESH, PRIOR = 3600, 86400, 1800, 0.25
START = int(datetime.datetime(2026, 3, 1, tzinfo=datetime.UTC).timestamp())
ITEMS = ["a", "b", "c"]
AGGREGATES = {
    "views": {"kind": "count", "by": ["item"], "window": 75 * 60},
    "watched": {"kind": "sum", "by": ["item"], "of": "watch", "window": 5 * HOUR},
    "dwell": {"kind": "mean", "by": ["item"], "of": "watch", "window": 2 * HOUR, "delay": 2700},
    "ctr": {"kind": "rate", "by": ["item"], "of": "clicked", "window": 6 * HOUR, "smoothing": 2},
    "age": {"kind": "age", "by": ["item"], "horizon": 3 * HOUR},
    "history": {"kind": "last", "by": ["item"], "of": "user", "length": 3, "horizon": 3 * HOUR},
    "clickers": {"kind": "last", "by": ["item"], "of": "user", "where": "clicked", "length": 2}
    | {"window": 4 * HOUR, "horizon": 2 * HOUR},
}


def rows_between(start, end, count, seed=0):
    draw = np.random.default_rng([seed, start, count])
    return [
        {"time": int(time), "item": str(draw.choice(ITEMS)), "user": f"u{draw.integers(5)}"}
        | {"watch": int(draw.integers(8)) / 4, "clicked": int(draw.integers(2))}
        for time in np.sort(draw.integers(start // 60, end // 60, count)) * 60
    ]


class CountedLog:
    def __init__(self, folder, patch, train="logs", backfill="4h", aggregates=AGGREGATES):
        self.folder, self.train, self.backfill = folder, train, backfill
        self.aggregates, self.clock, self._writes = dict(aggregates), START + DAY, 0
        for module in ("refresh", "lookups"):
            patch.setattr(f"xdeepfm.pipelines.retraining.{module}.now", lambda: self.clock * SECOND)

    def write(self, name, rows):
        """Writes a file at the clock's time."""
        path, self._writes = self.folder / name, self._writes + 1
        path.parent.mkdir(parents=True, exist_ok=True)
        write_csv(path, rows)
        os.utime(path, ns=(0, self.clock * 10**9 + self._writes * 1000))

    def config(self, *overrides, output="run"):
        data = {"train": f"{self.folder}/{self.train}", "label": "clicked", "time": "time"}
        data |= {"refresh": f"{REFRESH}s", "backfill": self.backfill, "time_format": "unix"}
        data["aggregates"] = {k: plain_lookups.as_config(v) for k, v in self.aggregates.items()}
        tree = {"output": f"{self.folder}/{output}", "data": data, "features": {"item": {}}}
        return load_config(tree, overrides)

    def refresh(self, *overrides, output="run", **options):
        return xdeepfm.refresh(self.config(*overrides, output=output), **options)

    def stored(self, output="run", draft=False):
        return StoredLookups.read(folder_in(f"{self.folder}/{output}"), draft)

    def time(self, output="run"):
        return min(entry.until for entry in self.stored(output).entries.values()) // SECOND

    def values(self, rows, output="run", draft=False):
        """Returns each aggregate's values for these rows, by its name."""
        data, store, found = self.config().data, self.stored(output, draft), {}
        columns = {name: pa.array([row[name] for row in rows]) for name in ("time", "item")}
        parsed = ParsedColumns(Records(columns, np.arange(len(rows)), len(rows)), data)
        keys, times = parsed.keys(["item"]), parsed.times()
        for each in LookupPlan(data, {}).aggregates:
            entry = store.entries[each.fingerprint]
            cutoff_times = each.cutoff_times(times, entry)
            assert entry.since is None or cutoff_times.min() >= entry.since
            results = each.search(
                entry, lambda part: Timeline(map_part(store.url, part)), keys, cutoff_times
            )
            values = each.output_values(results, keys != NO_KEY, times, {"ctr": PRIOR})
            found[each.name] = values[each.name].to_pylist()
        return found

    def recent_rows(self):
        """Returns a row for each item, at each refresh of the three hours to the lookups' time."""
        times = range(self.time() - 3 * HOUR, self.time() + 1, REFRESH)
        return [{"time": time + 7, "item": item} for time in times for item in ITEMS]

    def assert_counts(self, log, labelled=None, draft=False):
        """Compares with the plain loop. Aggregates of the label must have only `labelled`."""
        rows = self.recent_rows()
        for name, found in self.values(rows, draft=draft).items():
            options = self.aggregates[name]
            reads_label = "clicked" in (options.get("of"), options.get("where"))
            own = labelled if reads_label and labelled is not None else log
            expected = [plain_lookups.aggregate(row, own, options, REFRESH, PRIOR) for row in rows]
            assert found == (expected if options["kind"] == "last" else pytest.approx(expected)), (
                name
            )

    def assert_equals_rebuild(self, **options):
        shutil.rmtree(self.folder / "rebuilt", ignore_errors=True)
        shutil.copytree(self.folder / "run", self.folder / "rebuilt")
        self.refresh(output="rebuilt", rebuild=True, **options)
        times = [
            {k: e.until for k, e in self.stored(o).entries.items()} for o in ("run", "rebuilt")
        ]
        assert times[0] == times[1]
        assert self.values(self.recent_rows()) == self.values(self.recent_rows(), "rebuilt")
