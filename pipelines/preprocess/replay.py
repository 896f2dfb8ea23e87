"""Mixes older rows into a warm start's training rows, so that the model does not forget them.

Each dataset of retraining keeps a bounded sample of the rows that it and its ancestors trained on.
The rows are raw, and are encoded again for each dataset, so they follow ids that are evicted or
reused. They never count toward a vocabulary, and are never held out.

The sample holds the rows with the smallest random priorities. A row's priority depends only on its
hash and its period, so merging a parent's sample with the new rows gives the sample of all rows, in
whatever order the tasks deliver them.
"""

import copy
import itertools
import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.durations import DAY
from xdeepfm.configs.periods import start_of
from xdeepfm.configs.schema import Retrain
from xdeepfm.pipelines.artifacts import replay_sample
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.replay_sample import BYTES, HASH, IS_POSITIVE, OWN_COLUMNS, PERIOD
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import FIRST_ID, IDS, UNKNOWN, flat, with_ids
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.preprocess.scratch import Record, Scratch
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.sources.partitions import RowBatch
from xdeepfm.pipelines.sources.raw_rows import (
    MAX_BATCH_CELLS,
    TRAIN,
    FileSet,
    LabelledRows,
    RawRows,
    needed_columns,
)
from xdeepfm.pipelines.storage import DamagedError

log = logging.getLogger(__name__)
SET_NAME = "replay"
MAX_BYTES = 2**25  # of a sample's raw columns in memory
# The tasks offer this many times the rows that a sample holds, so that it can prefer recent ones.
OFFERED = 2
LEAST_OCCURRENCES = 10  # among the replayed rows, for an id to be shown in them
_MARKED = -1  # stands for a rarer id, until its shard is written
_PRIORITY, _THINNING = range(2)  # independent uses of a row's hash
# Rows that are given as a validation set need no time or key to be split by.
_REPLAYED = FileSet(SET_NAME, "valid", [], destinations=(TRAIN,) * 3, counted=(False,) * 3)


@dataclass(frozen=True)
class Replay:
    """Says which of the parent's sampled rows a run of retraining may still learn from."""

    since: str = ""  # the first period after a lasting change
    withdrawn: tuple[str, ...] = ()  # periods whose rows have been replaced since they were learned


def rows_to_replay(settings: Retrain, new_rows: float) -> int:
    """Returns the most older rows that a warm start mixes with this many new ones."""
    return int(max(0, min(settings.replay_ratio * new_rows, settings.replay_rows - new_rows)))


@dataclass(frozen=True)
class Sampler:
    """Draws older rows from a parent's sample, and makes the new dataset's sample in its tasks."""

    settings: Retrain
    replay: Replay
    columns: list[str]  # the raw columns that a row must have
    newest: str  # the latest period of the new rows
    parent_urls: list[str]
    negatives_ratio: float  # `data.keep_negatives` over the parent's
    offered_share: float = 1.0  # of the new rows

    @classmethod
    def of(
        cls, settings: Retrain, replay: Replay, raw: RawRows, parent: StoredDataset | None
    ) -> "Sampler":
        columns = sorted(needed_columns(raw.data, raw.encoder, _REPLAYED.given))
        newest = max(files.name for files in raw.sets)
        urls = _usable_urls(parent, columns) if parent else []
        ratio = raw.data.keep_negatives / parent.data.keep_negatives if parent else 1.0
        return cls(settings, replay, columns, newest, urls, ratio)

    def for_log(self, rows: int, values_per_row: float) -> "Sampler":
        """Returns a sampler whose tasks offer a bounded number of this many training rows."""
        capacity = min(self.settings.replay_rows, MAX_BYTES / values_per_row)
        return replace(self, offered_share=min(1.0, OFFERED * capacity / rows))

    def candidates(self, rows: LabelledRows, period: str, expected_rows: int) -> Record:
        """Returns a batch's raw rows that would be offered if the log had half the expected rows.

        They are kept while the log is parsed, since its size is not known until then.
        """
        share = min(1.0, 2 * OFFERED * self.settings.replay_rows / max(1, expected_rows))
        content = blobs.ipc_stream(self._drawn(rows, period, share))
        return {"share": np.array([share]), "rows": np.frombuffer(content, np.uint8)}

    def offered(self, raw: RawRows, scratch: Scratch, partition: int) -> Iterator[pa.RecordBatch]:
        """Yields those of a partition's newly learned rows that may enter the sample."""
        for rows in self._kept_candidates(raw, scratch, partition):
            rows = rows.filter(_draws(rows[HASH].to_numpy(), _PRIORITY) < self.offered_share)
            if len(rows):
                row_bytes = math.ceil(rows.select(self.columns).nbytes / len(rows))
                yield rows.append_column(BYTES, pa.repeat(row_bytes, len(rows)))

    def _kept_candidates(
        self, raw: RawRows, scratch: Scratch, partition: int
    ) -> Iterator[pa.RecordBatch]:
        for number, record in enumerate(scratch.read("offered", partition)):
            if record["share"][0] < self.offered_share:  # it has far more rows than the others
                for rows in itertools.islice(raw.read(partition), number, None):
                    yield self._drawn(rows, raw.set_of(partition).name, self.offered_share)
                return
            yield pa.ipc.open_stream(pa.py_buffer(record["rows"])).read_next_batch()

    def _drawn(self, rows: LabelledRows, period: str, share: float) -> pa.RecordBatch:
        hashes = rows.columns["shuffle"]
        chosen = np.flatnonzero(rows.counted & (_draws(hashes, _PRIORITY) < share))
        cells = {name: _decoded(rows.records.columns[name].take(chosen)) for name in self.columns}
        own = {
            PERIOD: pa.repeat(period, len(chosen)),
            HASH: hashes[chosen],
            IS_POSITIVE: rows.columns["label"][chosen] == 1,
        }
        return pa.record_batch(cells | own)

    def write(self, offered: Iterable[pa.RecordBatch], build: str) -> list[str]:
        """Writes the sample of the parent's rows and the offered ones, and returns its paths."""
        parts, size = self._inherited(), 0
        for batch in offered:
            parts.append(pa.table(batch))
            size += batch.nbytes
            if size > MAX_BYTES:
                parts, size = self._trimmed(parts), 0
        return replay_sample.write(build, self._trimmed(parts))

    def draw(self, count: int) -> list[pa.Table]:
        """Returns up to `count` of the parent's rows. Each period draws other ones."""
        parts = self._inherited()
        if not parts:
            return []
        draws = _draws(_joined(parts, HASH), start_of(self.newest))
        return _taken(parts, np.argsort(draws, kind="stable")[:count])

    def _inherited(self) -> list[pa.Table]:
        """Returns the parent's sampled rows that are still like those that the model will score."""
        parts = []
        for rows in replay_sample.read(self.parent_urls):
            stale = [name for name in rows[PERIOD].unique().to_pylist() if self._is_stale(name)]
            is_stale = pc.is_in(rows[PERIOD], pa.array(stale, pa.string())).to_numpy()
            # Whichever label the parent kept too much of is thinned to today's proportion.
            ratio = self.negatives_ratio
            shares = np.where(rows[IS_POSITIVE].to_numpy(), 1 / ratio, ratio)
            draws = _draws(hashing.combine(rows[HASH].to_numpy(), _THINNING), start_of(self.newest))
            parts.append(
                rows.select([*self.columns, *OWN_COLUMNS]).filter(~is_stale & (draws < shares))
            )
        return parts

    def _is_stale(self, period: str) -> bool:
        is_evicted = self._age_in_days(period) > (self.settings.evict_days or math.inf)
        return is_evicted or period < self.replay.since or period in self.replay.withdrawn

    def _age_in_days(self, period: str) -> float:
        return (start_of(self.newest) - start_of(period)) / DAY

    def _trimmed(self, parts: list[pa.Table]) -> list[pa.Table]:
        """Returns the rows of the smallest priorities that fit, as one table for each schema.

        The row that crosses `MAX_BYTES` is kept, so that no later row can ever take its place.
        """
        by_types: dict[str, list[pa.Table]] = {}
        for rows in parts:
            by_types.setdefault(str(rows.schema.types), []).append(rows)
        parts = [pa.concat_tables(by_types[types]) for types in sorted(by_types)]
        if not parts:
            return []
        sizes = _joined(parts, BYTES)
        priorities = np.concatenate([self._priorities(rows) for rows in parts])
        order = np.lexsort((sizes, priorities))[: self.settings.replay_rows]
        return _taken(parts, order[np.cumsum(sizes[order]) - sizes[order] < MAX_BYTES])

    def _priorities(self, rows: pa.Table) -> np.ndarray:
        """Returns the logs of exponential draws, whose rate halves with each half-life of age."""
        periods = rows[PERIOD].combine_chunks().dictionary_encode()
        ages = np.array([self._age_in_days(name) for name in periods.dictionary.to_pylist()])
        halvings = ages[periods.indices.to_numpy()] / (self.settings.half_life_days or math.inf)
        with np.errstate(divide="ignore"):
            return np.log2(-np.log1p(-_draws(rows[HASH].to_numpy(), _PRIORITY))) + halvings


class WithReplayedRows(RawRows):
    """A log's rows, followed by one more partition that holds older rows from the sample."""

    def __init__(self, raw: RawRows, sampler: Sampler, count: int) -> None:
        vars(self).update(vars(raw))
        self.sampler, self.count, self.replayed_partition = sampler, count, len(raw.partitions)

    def set_of(self, partition: int) -> FileSet:
        return _REPLAYED if partition == self.replayed_partition else super().set_of(partition)

    def read(self, partition: int) -> Iterator[LabelledRows]:
        if partition != self.replayed_partition:
            yield from super().read(partition)
            return
        unsampled = copy.copy(self)  # the sample's negatives have been sampled already
        unsampled.data = replace(self.data, keep_negatives=1.0)
        batch_rows = MAX_BATCH_CELLS // len(self.encoder.features)
        for part in self.sampler.draw(self.count):
            for batch in part.to_batches(batch_rows):
                rows = unsampled._labelled(self._row_batch(batch), _REPLAYED)
                if rows.records.problems:  # a changed config no longer reads them
                    batch = batch.filter(rows.records.readable())
                    rows = unsampled._labelled(self._row_batch(batch), _REPLAYED)
                yield rows

    def _row_batch(self, rows: pa.RecordBatch) -> RowBatch:
        columns = {name: rows[name] for name in self.sampler.columns}
        records = Records(columns, np.arange(len(rows)), len(rows))
        return RowBatch(records, rows[HASH].to_numpy(), np.full(len(rows), SET_NAME, object))


def with_rare_ids_marked(rows: pa.RecordBatch, encoder: Encoder) -> pa.RecordBatch:
    """Marks the ids that occur only a few times in these encoded, replayed rows, to be hidden.

    A rare id's embedding has memorised the labels of its few rows. If the model saw them again, it
    would learn to trust such embeddings far more than new rows bear out.
    """
    for name, ids in _ids_by_feature(rows, encoder):
        _, places, counts = np.unique(ids, return_inverse=True, return_counts=True)
        is_rare = (counts[places] < LEAST_OCCURRENCES) & (ids >= FIRST_ID)
        rows = with_ids(rows, name, np.where(is_rare, _MARKED, ids))
    return rows


def with_marked_ids_hidden(rows: pa.RecordBatch, encoder: Encoder) -> pa.RecordBatch:
    """Makes the marked ids unknown. Until then they do not count toward the unknown rate."""
    for name, ids in _ids_by_feature(rows, encoder):
        if ids.min(initial=0) == _MARKED:
            rows = with_ids(rows, name, np.where(ids == _MARKED, UNKNOWN, ids))
    return rows


def _ids_by_feature(rows: pa.RecordBatch, encoder: Encoder) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the ids of each feature, except those whose ids stand for ranges or times."""
    for name, kind in encoder.kinds.items():
        if "hash_buckets" in kind.options:
            yield name, flat(rows[f"{IDS}:{name}"])


def _usable_urls(parent: StoredDataset, columns: list[str]) -> list[str]:
    """Returns the files of the parent's sample, or none if they are damaged or lack a column.

    To fill a new column with missing values would teach the model that they mean an older row.
    """
    urls = [parent.url_of(path) for path in parent.replay]
    try:
        parts = replay_sample.read(urls)
    except DamagedError as error:
        log.warning("%s", error)
        return []
    if lacking := sorted({name for rows in parts for name in {*columns} - {*rows.schema.names}}):
        log.info("The sample of older rows starts anew, since it lacks %s.", ", ".join(lacking))
        return []
    return urls


def _draws(hashes: np.ndarray, use: int) -> np.ndarray:
    return hashing.uniform(hashing.combine(hashes, use))


def _joined(parts: list[pa.Table], column: str) -> np.ndarray:
    return np.concatenate([rows[column].to_numpy() for rows in parts])


def _taken(parts: list[pa.Table], places: np.ndarray) -> list[pa.Table]:
    """Returns the rows at these places of the parts laid end to end, and drops empty parts."""
    taken, start = [], 0
    for rows in parts:
        own = places[(places >= start) & (places < start + len(rows))] - start
        start += len(rows)
        if len(own):
            taken.append(rows.take(own).combine_chunks())
    return taken


def _decoded(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
