"""Reads a log's raw rows by partition, labels them, and assigns each row to a split."""

import contextlib
import copy
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from xdeepfm.configs.durations import SECOND
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts.dataset import SPLITS
from xdeepfm.pipelines.artifacts.dataset_files import MOVED_GROUPS
from xdeepfm.pipelines.artifacts.staged import ROW_HASH, StagedRows
from xdeepfm.pipelines.engine.base import read_batch_bytes
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.cells import ColumnContext
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Parsed
from xdeepfm.pipelines.features.labels import TaskLabels, TaskNotes, to_labels, to_weights
from xdeepfm.pipelines.features.positions import POSITION, PositionCounts, read_positions
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.files import stamp
from xdeepfm.pipelines.readers.records import ColumnRequest, FileSplit, Records
from xdeepfm.pipelines.sources import time_bounds
from xdeepfm.pipelines.sources.partitions import (
    AddedColumns,
    InputPartition,
    InputPartitions,
    RowBatch,
    resized,
)
from xdeepfm.pipelines.storage import File

# A row's split is one of the three that are stored, or the reason why it is in none.
TRAIN, VALID, TEST, REJECTED, SAMPLED_OUT, UNUSED = range(6)
_SPLIT, _SAMPLE, _SHUFFLE = range(3)  # independent uses of a row's hash
PEEK_BYTES = 2**14
# These limits, with `read_batch_bytes`, make a batch fit in a Spark worker's memory.
MAX_BATCH_ROWS, MAX_BATCH_CELLS = 2**16, 4_000_000
MAX_BATCH_VALUES = 2**19  # values in list cells, not counting each cell's first
MAX_ADDED_BYTES = 2**22  # the columns from joins and aggregates
SAMPLE_ROWS, SAMPLE_BYTES, SAMPLE_PARTITIONS = 1000, 2**22, 8  # the limits of `sample_rows`


@dataclass
class FileSet:
    """Files that are split together: those of a config key, or of one period when retraining."""

    name: str
    given: str  # the split whose config key names the files: train, valid or test
    files: list[File]
    # For rows that fall in train, valid and test: the split that they are stored in, and whether
    # they count toward the vocabularies.
    destinations: tuple[int, ...] = (TRAIN, VALID, TEST)
    counted: tuple[bool, ...] = (True, True, True)
    cuts: list[float] = field(default_factory=list)  # the times at which valid and test start
    # The groups with rows on both sides of a cut, in order, and the split that each goes to.
    moved_groups: pa.Table = field(default_factory=MOVED_GROUPS.empty_table)
    staged: StagedRows | None = None  # if the files hold a table's or a query's rows
    # A split by time rejects the rows outside these times, which are in microseconds since 1970.
    possible_times: tuple[int, int] | None = None

    def fingerprint(self) -> str:
        """Returns a fingerprint that changes whenever the rows do."""
        return self.staged.fingerprint if self.staged else stamp(self.files)

    def size(self) -> int:
        return self.staged.size if self.staged else sum(file.size for file in self.files)


@dataclass
class LabelledRows:
    """A batch of raw rows, with their parsed features, labels and splits."""

    records: Records
    urls: np.ndarray  # each row's file
    parsed: dict[str, Parsed]
    sizes: np.ndarray  # the number of values in each row
    split: np.ndarray
    counted: np.ndarray  # training rows that are new to the vocabularies
    columns: dict[str, np.ndarray]  # label, shuffle, and any weight, group, position and tasks
    negatives: Counter[str]  # the label's values that counted as negative, for messages
    task_notes: dict[str, TaskNotes]
    positions: PositionCounts = field(default_factory=PositionCounts)  # of the training rows


def is_table(data: Data) -> bool:
    return data.in_catalog or readers.FORMATS[data.format].is_table


def is_staged(data: Data) -> bool:
    """Returns whether the rows have no stable order, so that they must first be staged."""
    return is_table(data) or data.sql is not None


def needed_columns(data: Data, encoder: Encoder, given: str) -> dict[str, str]:
    """Returns the columns that a split must have, each with the config key that needs it."""
    by_key = {"label": data.label, "weight": data.weight, "group": data.group}
    by_key["position"] = data.position
    if given == "train":
        by_key["split.column" if data.split.column else "time"] = data.split_column
    roles = {column: f"data.{key}" for key, column in by_key.items() if column}
    return label_columns(encoder.tasks) | roles | encoder.columns()


def hash_column(name: str, records: Records, data: Data) -> np.ndarray:
    """Returns a hash of each cell's id, or 0 where the cell is missing."""
    text = Values.of(records, name, data).ids()
    return text.spread(text.hashes, 0)


class RawRows:
    """The rows of some file sets. Any process can read any of their partitions."""

    def __init__(
        self, data: Data, encoder: Encoder, sets: list[FileSet], also: Iterable[str] = ()
    ) -> None:
        """`also` names further columns to read from the files that have them."""
        self.data, self.encoder, self.also = data, encoder, frozenset(also)
        self.tasks, self.split = TaskLabels(encoder.tasks, data), data.effective_split
        self.sets = [replace(each, files=[]) for each in sets]  # the partitions list the files
        self.partitions, self.added = InputPartitions(), AddedColumns(frozenset(data.aggregates))
        for each in sets:
            self._add(each)

    def with_added(self, added: AddedColumns) -> "RawRows":
        """Returns the same rows, with these columns from joins and aggregates."""
        extended = copy.copy(self)
        extended.added = added
        return extended

    def unit(self) -> str:
        """Returns "line" or "row": what a rejected row's number counts, for messages."""
        return readers.FORMATS[self._read_options(self.sets[-1]).format].unit

    def set_of(self, partition: int) -> FileSet:
        return self.sets[self.partitions[partition].set_number]

    def read(self, partition: int) -> Iterator[LabelledRows]:
        """Yields a partition's labelled rows. A batch with very long lists is cut into parts."""
        files = self.set_of(partition)
        for batch in self._resized_batches(partition, self._full_request(files)):
            rows = self._labelled(batch, files)
            in_bags = np.cumsum(rows.sizes - len(self.encoder.features))
            starts = np.flatnonzero(np.diff(in_bags // MAX_BATCH_VALUES, prepend=-1))
            if len(starts) <= 1:
                yield rows
                continue
            del rows
            yield from (self._labelled(part, files) for part in batch.cut(starts.tolist()))

    def peek(self, set_number: int, file_split: FileSplit) -> None:
        """Reads the first rows of a file split, so that any error is raised early."""
        files = self.sets[set_number]
        batches = self._read_batches(
            InputPartition(set_number, 0, [file_split]), self._full_request(files), PEEK_BYTES
        )
        if batch := next(AddedColumns(self.added.names).attached(0, batches), None):
            self._labelled(batch, files)

    def batches(
        self, partition: int, columns: Mapping[str, str], also: Iterable[str] = ()
    ) -> Iterator[RowBatch]:
        """Yields only these columns, unlabelled. Each maps to the config key that needs it."""
        return self._resized_batches(
            partition, self._request(self.set_of(partition), columns, also)
        )

    def destinations(self, batch: RowBatch, files: FileSet) -> np.ndarray:
        """Returns each row's split before rejection and sampling. It needs the `split_columns`."""
        return np.array(files.destinations)[self._falls_in(batch, files)]

    def empty_batch(self) -> LabelledRows:
        """Returns an empty batch, from which the columns' types can be read."""
        names = needed_columns(self.data, self.encoder, "train")
        records = Records(dict.fromkeys(names, pa.array([], pa.string())), np.zeros(0, int), 0)
        batch = RowBatch(records, np.zeros(0, np.uint64), np.zeros(0, object))
        return self._label(batch, FileSet("valid", "valid", []))

    def split_columns(self) -> dict[str, str]:
        """Returns the columns that decide a row's split, each with the config key that needs it."""
        group = self.data.group if self.split.whole_groups else None
        by_column = {group: "data.group", self.data.split_column: "data.split"}
        return {column: key for column, key in by_column.items() if column}

    def positions(self, partition: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields each row's split position and group, reading only the `split_columns`."""
        files = self.set_of(partition)
        for batch in self.batches(partition, self.split_columns()):
            groups = self._groups(batch)
            yield self._positions(batch, groups, files), groups

    def cuts(self, files: FileSet) -> list[float]:
        """Returns the split positions at which valid and test start."""
        return files.cuts if self.split.by == "time" else self.shares()

    def shares(self) -> list[float]:
        """Returns the shares of `data.train` at which valid and test start."""
        valid = 0 if self.data.valid else self.data.split.valid
        test = 0 if self.data.test else self.data.split.test
        return [1 - valid - test, 1 - test]

    def _add(self, files: FileSet) -> None:
        data = self._read_options(files)
        self.partitions.add_set(files.files, lambda _: data)

    def _resized_batches(self, partition: int, wanted: ColumnRequest) -> Iterator[RowBatch]:
        features = len(self.encoder.features)
        size = read_batch_bytes(features)
        max_rows_with_added = max(1, int(MAX_ADDED_BYTES / max(1, self.added.row_bytes)))
        max_rows = min(MAX_BATCH_ROWS, MAX_BATCH_CELLS // features, max_rows_with_added)
        batches = self._read_batches(self.partitions[partition], wanted, size)
        return self.added.attached(partition, resized(batches, size // 2, max_rows))

    def _read_batches(
        self, partition: InputPartition, wanted: ColumnRequest, size: int
    ) -> Iterator[RowBatch]:
        """Yields rows with a hash of their position, or of their content if they were staged.

        Neither hash depends on the features, so the splits stay the same when those change.
        """
        files = self.sets[partition.set_number]
        data = self._read_options(files)
        seed = f"{data.split.seed} {files.name}"
        for number, file_split in enumerate(partition.file_splits, partition.first_file_split):
            rows = lines = 0
            for records in readers.read(file_split, data, wanted, size):
                if files.staged:
                    content = records.columns.pop(ROW_HASH).to_numpy()
                    hashes = hashing.combine(content, hashing.hash_name(seed))
                else:
                    row_numbers = np.arange(rows, rows + len(records))
                    hashes = hashing.combine(row_numbers, hashing.hash_name(f"{seed} {number}"))
                records.lines = records.lines + lines
                rows, lines = rows + len(records), lines + records.line_count
                yield RowBatch(
                    records, hashes, np.array([file_split.url], object).repeat(len(records))
                )

    def _read_options(self, files: FileSet) -> Data:
        return replace(self.data, format="parquet") if files.staged else self.data

    def _full_request(self, files: FileSet) -> ColumnRequest:
        # The ids let the user find a rejected staged row in its source.
        also = [*self.also, *(self.data.ids if files.staged else [])]
        return self._request(files, needed_columns(self.data, self.encoder, files.given), also)

    def _request(
        self, files: FileSet, columns: Mapping[str, str], also: Iterable[str]
    ) -> ColumnRequest:
        needed = {name: key for name, key in columns.items() if name not in self.added.names}
        if files.staged:
            needed[ROW_HASH] = "xdeepfm"
        optional = frozenset([*also, self.data.label]).difference(needed, self.added.names)
        return ColumnRequest(
            dict.fromkeys(sorted(optional), "") | needed, self.data.label, optional
        )

    def _labelled(self, batch: RowBatch, files: FileSet) -> LabelledRows:
        """Calls `_label`, and adds the name of the rows' source to any error."""
        try:
            return self._label(batch, files)
        except UserError as error:
            source = files.staged.source if files.staged else next(iter(batch.urls), files.name)
            raise UserError(f"{source}: {error}") from None

    def _label(self, batch: RowBatch, files: FileSet) -> LabelledRows:
        data, records, hashes = self.data, batch.records, batch.hashes
        labels, negatives = to_labels(
            records.columns[data.label], self._context(data.label, records)
        )
        columns = {"label": labels.astype(np.int8), "shuffle": hashing.combine(hashes, _SHUFFLE)}
        if data.weight:
            context = self._context(data.weight, records)
            columns["weight"] = to_weights(records.columns[data.weight], context)
        if data.group:
            columns["group"] = hash_column(data.group, records, data).view(np.int64)
        if data.position:
            columns[POSITION], position_names = read_positions(records, data)
        task_columns, notes = self.tasks.read(records, data, labels)
        columns |= task_columns
        parsed = self.encoder.parse(records, data)

        falls_in = self._falls_in(batch, files)
        split = np.array(files.destinations)[falls_in]
        if data.keep_negatives < 1:
            dropped = hashing.uniform(hashing.combine(hashes, _SAMPLE)) >= data.keep_negatives
            split[(split == TRAIN) & ~labels & dropped] = SAMPLED_OUT
        split[~records.readable()] = REJECTED
        counted = (split == TRAIN) & np.array(files.counted)[falls_in]
        sizes = self.encoder.row_sizes(parsed, len(records))
        rows = LabelledRows(
            records, batch.urls, parsed, sizes, split, counted, columns, negatives, notes
        )
        if data.position:
            keys, trained_on = columns[POSITION], split == TRAIN
            rows.positions = PositionCounts.of(keys[trained_on], labels[trained_on], position_names)
        return rows

    def _falls_in(self, batch: RowBatch, files: FileSet) -> np.ndarray:
        """Returns `TRAIN`, `VALID` or `TEST` for each row, before `destinations` applies."""
        if files.given != "train":
            return np.full(len(batch), SPLITS.index(files.given))
        groups = self._groups(batch)
        positions = self._positions(batch, groups, files)
        falls_in = np.searchsorted(self.cuts(files), positions, "right")
        if len(files.moved_groups):
            moved, splits = (column.to_numpy() for column in files.moved_groups.columns)
            at = np.searchsorted(moved, groups) % len(moved)
            falls_in = np.where(moved[at] == groups, splits[at], falls_in)
        return falls_in

    def _groups(self, batch: RowBatch) -> np.ndarray:
        """Returns a hash of each row's group, or 0 for a row that need not stay with any other."""
        if not self.split.whole_groups:
            return np.zeros(len(batch), np.uint64)
        return hash_column(str(self.data.group), batch.records, self.data)

    def _positions(self, batch: RowBatch, groups: np.ndarray, files: FileSet) -> np.ndarray:
        """Returns each row's split position: its time, or else a uniform number from 0 to 1."""
        if self.split.by == "time":
            return _split_times(batch.records, self.data, files.possible_times)
        keys = groups
        if self.split.column:
            own = hash_column(self.split.column, batch.records, self.data)
            keys = np.where(own == 0, groups, own)
        hashes = np.where(keys == 0, batch.hashes, hashing.combine(keys, self.split.seed))
        return hashing.uniform(hashing.combine(hashes, _SPLIT))

    def _context(self, column: str, records: Records) -> ColumnContext:
        return ColumnContext(column, self.data, records.problems)


def _split_times(records: Records, data: Data, possible: tuple[int, int] | None) -> np.ndarray:
    """Returns the times to split by, in seconds. A row that this rejects gets NaN."""
    context = ColumnContext(str(data.split_column), data, records.problems)
    time_format = data.split.format or (data.time_format if context.name == data.time else None)
    times = Values(records.columns[context.name], context).times(time_format)
    context.reject(np.isnan(times), "the time to split by is missing")
    if possible is None:
        return times
    is_impossible = (times < possible[0] / SECOND) | (times >= possible[1] / SECOND)
    context.reject(is_impossible, time_bounds.IMPOSSIBLE)
    return np.where(is_impossible, np.nan, times)


def has_times_within(data: Data, files: FileSet, possible: tuple[int, int]) -> bool:
    """Returns whether the first rows of a few files have any time to split by in this range."""
    data = replace(data, format="parquet") if files.staged else data
    wanted = ColumnRequest({str(data.split_column): "data.split"}, data.label, frozenset())
    for file in files.files[:: max(1, len(files.files) // SAMPLE_PARTITIONS)]:
        with contextlib.suppress(UserError):  # reading all the rows will report it
            for file_split in readers.file_splits(file, data)[:SAMPLE_PARTITIONS]:
                for records in itertools.islice(readers.read(file_split, data, wanted, 2**18), 1):
                    if not np.isnan(_split_times(records, data, possible)).all():
                        return True
    return False


def sample_rows(
    raw: RawRows, columns: Iterable[str], features: Iterable[str] = ()
) -> pa.RecordBatch | None:
    """Draws a few readable rows from all over the log, in this process, or None if it finds none.

    The rows have the given columns. The features' columns are checked as the features read them,
    and the other columns as ids.
    """
    names, features = sorted(columns), list(features)
    if not (names and len(raw.partitions)):
        return None
    spread = np.linspace(0, len(raw.partitions) - 1, SAMPLE_PARTITIONS)
    partitions = np.unique(spread.round().astype(int)).tolist()
    by_types: dict[str, list[pa.RecordBatch]] = {}  # files may differ in their columns' types
    for partition in partitions:
        if batch := next(filter(len, raw.batches(partition, {}, names)), None):
            records = batch.records
            raw.encoder.parse(records, raw.data, features)
            for name in set(names).difference(raw.encoder.columns(features)):
                Values.of(records, name, raw.data).ids()
            readable = np.flatnonzero(records.readable())
            chosen = readable[np.argsort(batch.hashes[readable])[: SAMPLE_ROWS // len(partitions)]]
            rows = pa.record_batch({n: _decoded(records.columns[n].take(chosen)) for n in names})
            fitting = max(1, len(rows) * SAMPLE_BYTES // len(partitions) // max(1, rows.nbytes))
            by_types.setdefault(str(rows.schema.types), []).append(rows[:fitting])
    batches = max(by_types.values(), key=lambda alike: sum(map(len, alike)), default=[])
    return pa.concat_batches(batches) if any(map(len, batches)) else None


def _decoded(column: pa.Array) -> pa.Array:
    """Decodes a dictionary, which would otherwise keep the values of rows that were not drawn."""
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
