"""Grows vocabularies over many periods: as the product stores them, and in a plain dict."""

from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from math import ceil, floor

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.dataset import Ageing, FieldInfo, StoredDataset
from xdeepfm.pipelines.engine.local import LocalEngine
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import FIRST_ID
from xdeepfm.pipelines.preprocess import vocabulary, vocabulary_output
from xdeepfm.pipelines.preprocess.scratch import Scratch


@dataclass
class Period:
    """What one run is given. Each value is a pair of a table and a text."""

    counts: dict[tuple[str, str], int]  # 0 for a value that only held-out rows have
    hours: int = 24
    guaranteed: list[tuple[str, str]] = field(default_factory=list)
    replayed: list[tuple[str, str]] = field(default_factory=list)
    tables: tuple[str, ...] = ("user", "item")
    half_life: int | None = 2
    evict: int | None = 3
    min_count: int = 2
    max_size: int = 10**6


def key_of(table: str, text: str) -> int:
    return int(hashing.keys_in(table, pa.array([text]))[0])


def entries_of(period: Period) -> pa.RecordBatch:
    rows = [
        *((value, count, vocabulary.NO_ID, 0) for value, count in period.counts.items()),
        *((value, 0, vocabulary.GUARANTEED_ID, 0) for value in period.guaranteed),
        *((value, 0, vocabulary.NO_ID, vocabulary.NOT_SEEN) for value in period.replayed),
    ]
    rows = [row for row in rows if row[0][0] in period.tables]
    tables = np.array([period.tables.index(table) for (table, _), *_ in rows], np.int32)
    texts = pa.array([text for (_, text), *_ in rows], pa.string())
    keys = hashing.vocabulary_keys(
        hashing.hash_text(texts), hashing.hash_text(pa.array(period.tables))[tables]
    )
    counts, ids, idle = (np.array([row[at] for row in rows], np.int64) for at in (1, 2, 3))
    return vocabulary.entry_batch(tables, keys, texts, counts, ids, idle=idle)


def grow(url, parent, period, engine=None, entries=None) -> StoredDataset:
    """Writes and publishes a dataset that has only a vocabulary."""
    engine, url, tables = engine or LocalEngine(), str(url), list(period.tables)
    known = parent.fields if parent else {}
    limits = vocabulary.IdLimits(
        tables,
        np.full(len(tables), period.min_count),
        np.array([known[name].table_rows if name in known else FIRST_ID for name in tables]),
        np.full(len(tables), FIRST_ID + period.max_size),
    )
    ageing = Ageing(period.hours / 24, period.half_life, period.evict)
    entries, build = entries_of(period) if entries is None else entries, "0" * 16
    log = vocabulary.LogEntries(Scratch(f"{url}/{build}"), 0, 0)
    source = vocabulary.EntrySource(1, lambda _: [entries], entries.nbytes)
    with vocabulary.write(engine, log, [source], limits, parent, ageing) as new:
        stored = new.stored
    log.scratch.remove()
    files = vocabulary_output.finish(engine, new)
    fields = {
        name: FieldInfo(
            name, FIRST_ID + size, stored.cardinalities[name], 1, {}, {}, None,
            free_rows=size - stored.used[name], longest_idle=stored.longest_idle[name],
        )
        for name, size in stored.sizes.items()
    }  # fmt: skip
    StoredDataset(
        url, build, 0, {}, {}, {}, {}, fields, files.files, {}, "", {}, {},
        days=ageing.age_after(parent.days) if parent else 0,
        freed=files.freed, inherited=files.inherited,
    ).publish()  # fmt: skip
    return StoredDataset.read(url)


def version_url(output, number: int) -> str:
    return f"{output}/versions/2026-03-01-{number:06x}/dataset"


def stored_entries(dataset: StoredDataset) -> dict[tuple[str, str], tuple[int, int | None, int]]:
    """Returns each value's count, id and idle hours, and checks that they come in order."""
    parts = dataset_files.vocabulary_parts(
        dataset, ["table", "key", "value", "count", "id", "idle"]
    )
    rows = [row for part in parts for row in part.to_pylist()]
    assert [row["key"] for row in rows] == sorted({row["key"] for row in rows})
    return {(r["table"], r["value"]): (r["count"], r["id"], round(r["idle"] * 24)) for r in rows}


@dataclass
class _Entry:
    key: int
    last_seen: Fraction
    count: int = 0
    id: int | None = None


class PlainVocabulary:
    """The rules of docs/retraining.md, applied to every value in every period."""

    def __init__(self) -> None:
        self.values: dict[tuple[str, str], _Entry] = {}
        self.days: Fraction | None = None
        self.sizes = Counter()
        self.reused: dict[str, list[int]] = {}
        self.evictions = 0

    def add(self, period: Period) -> None:
        before = self.days or Fraction(0)
        self.days = before if self.days is None else before + Fraction(period.hours, 24)
        self.sizes = Counter({name: self.sizes[name] for name in period.tables})
        for value, entry in list(self.values.items()):
            is_idle = period.evict and floor(before) - entry.last_seen >= period.evict
            if is_idle or value[0] not in period.tables:
                self.evictions += bool(is_idle)
                del self.values[value]
            for day in range(ceil(before) + 1, ceil(self.days) + 1):
                if period.half_life and (day + entry.key) % period.half_life == 0:
                    entry.count = max(entry.count // 2, int(bool(entry.id and entry.count)))
        for value in (*period.counts, *period.guaranteed):
            if value[0] in period.tables and value not in self.values:
                self.values[value] = _Entry(key_of(*value), self.days)
            if value in self.values:
                self.values[value].last_seen = self.days
        for value, count in period.counts.items():
            if value in self.values:
                self.values[value].count += count
        self.reused = {}
        for table in period.tables:
            self._give_ids(table, period)
        self.values = {value: e for value, e in self.values.items() if e.count or e.id}

    def _give_ids(self, table: str, period: Period) -> None:
        own = {value: entry for value, entry in self.values.items() if value[0] == table}
        waiting = [
            entry
            for value, entry in own.items()
            if not entry.id and (entry.count >= period.min_count or value in period.guaranteed)
        ]
        taken, size = {entry.id for entry in own.values()}, self.sizes[table]
        free = (row for row in range(FIRST_ID, FIRST_ID + period.max_size) if row not in taken)
        for entry, row in zip(sorted(waiting, key=lambda e: (-e.count, e.key)), free, strict=False):
            entry.id = row
            self.sizes[table] = max(self.sizes[table], row - FIRST_ID + 1)
            if row < FIRST_ID + size:
                self.reused.setdefault(table, []).append(row)

    def entries(self) -> dict[tuple[str, str], tuple[int, int | None, int]]:
        return {
            value: (entry.count, entry.id, (self.days - entry.last_seen) * 24)
            for value, entry in self.values.items()
        }
