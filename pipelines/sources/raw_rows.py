"""What is done first with each piece of a file: read it, label it and assign its rows' splits."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts.dataset import SPLITS
from xdeepfm.pipelines.artifacts.dataset_files import MOVED_GROUPS
from xdeepfm.pipelines.artifacts.staged import ROW_HASH, StagedRows
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.cells import ColumnContext
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Parsed
from xdeepfm.pipelines.features.labels import to_labels, to_weights
from xdeepfm.pipelines.features.tasks import TaskLabels, TaskNotes
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.files import File, stamp
from xdeepfm.pipelines.readers.records import ColumnRequest, FileSplit, Records
from xdeepfm.pipelines.sources.added import AddedColumns
from xdeepfm.pipelines.sources.partitions import InputPartition, InputPartitions
from xdeepfm.pipelines.sources.row_batches import RowBatch, resized

# A row's split is one of the three that are stored, or the reason why it is in none.
TRAIN, VALID, TEST, REJECTED, SAMPLED_OUT, UNUSED = range(6)
_SPLIT, _SAMPLE, _SHUFFLE = range(3)  # independent uses of a row's hash
PEEK_BYTES = 2**14
# A run must fit a Spark worker's memory. See `run_bytes` too.
RUN_ROWS, RUN_CELLS = 2**16, 4_000_000
RUN_VALUES = 2**19  # in bags, beyond one a cell
ADDED_BYTES = 2**22  # from joins and aggregates


@dataclass
class FileSet:
    """Files that are split together: those of a config key, or of one day when retraining."""

    name: str
    given: str  # the split that the config names them for
    files: list[File]
    # For the rows that fall in train, valid and test: where they go, and if they are counted.
    destinations: tuple[int, ...] = (TRAIN, VALID, TEST)
    counted: tuple[bool, ...] = (True, True, True)
    cuts: list[float] = field(default_factory=list)  # the times at which valid and test start
    # The groups with rows on both sides of a cut, in order, and the split that each goes to.
    moved_groups: pa.Table = field(default_factory=MOVED_GROUPS.empty_table)
    staged: StagedRows | None = None  # if the files hold a table's or a query's rows

    def stamp(self) -> str:
        """Changes when the rows do."""
        return self.staged.stamp if self.staged else stamp(self.files)

    def size(self) -> int:
        return self.staged.size if self.staged else sum(file.size for file in self.files)


@dataclass
class LabelledRows:
    """A run of raw rows."""

    records: Records
    urls: np.ndarray  # each row's file
    parsed: dict[str, Parsed]
    sizes: np.ndarray  # each row's values
    split: np.ndarray
    counted: np.ndarray  # training rows that are new to the vocabularies
    columns: dict[str, np.ndarray]  # label, shuffle, and any weight, group and tasks
    negatives: Counter[str]
    task_notes: dict[str, TaskNotes]


def run_bytes(features: int) -> int:
    """Each feature has a fixed cost in each run, so many features need long runs."""
    return min(2**25, max(2**21, features * 80_000))


def is_table(data: Data) -> bool:
    return data.in_catalog or readers.FORMATS[data.format].is_table


def is_staged(data: Data) -> bool:
    """Whether the rows have no lasting order or pieces until they are written as files."""
    return is_table(data) or data.sql is not None


def needed_columns(data: Data, encoder: Encoder, given: str) -> dict[str, str]:
    """Each with the config key that asks for it."""
    by_key = {"label": data.label, "weight": data.weight, "group": data.group}
    if given == "train":
        by_key["split.column" if data.split.column else "time"] = data.split_column
    roles = {column: f"data.{key}" for key, column in by_key.items() if column}
    return label_columns(encoder.tasks) | roles | encoder.columns()


def hash_column(name: str, records: Records, data: Data) -> np.ndarray:
    """0 where the cell is missing."""
    text = Values.of(records, name, data).ids()
    return text.spread(hashing.hash_text(text.values), 0)


class RawRows:
    """The rows of some sets of files. Any process can read any partition of them."""

    def __init__(
        self, data: Data, encoder: Encoder, sets: list[FileSet], also: Iterable[str] = ()
    ) -> None:
        """`also` names more columns to read, where they exist."""
        self.data, self.encoder, self.also = data, encoder, frozenset(also)
        self.tasks, self.split = TaskLabels(encoder.tasks, data), data.effective_split
        self.sets = [replace(each, files=[]) for each in sets]  # the partitions list the files
        self.partitions, self.added = InputPartitions(), AddedColumns(frozenset(data.aggregates))
        for each in sets:
            self._add(each)

    def unit(self) -> str:
        """What a rejected row's line counts, for messages."""
        return readers.FORMATS[self._stored_as(self.sets[-1]).format].unit

    def set_of(self, partition: int) -> FileSet:
        return self.sets[self.partitions[partition].set_number]

    def read(self, partition: int) -> Iterator[LabelledRows]:
        files = self.set_of(partition)
        for run in self._resized_runs(partition, self._wanted(files)):
            rows = self._labelled(run, files)
            in_bags = np.cumsum(rows.sizes - len(self.encoder.features))
            starts = np.flatnonzero(np.diff(in_bags // RUN_VALUES, prepend=-1))
            if len(starts) <= 1:
                yield rows
                continue
            del rows
            yield from (self._labelled(part, files) for part in run.cut(starts.tolist()))

    def peek(self, set_number: int, file_split: FileSplit) -> None:
        """Reads the first rows of a file, for the errors that this raises."""
        files = self.sets[set_number]
        runs = self._runs(
            InputPartition(set_number, 0, [file_split]), self._wanted(files), PEEK_BYTES
        )
        if run := next(AddedColumns(self.added.names).attached(0, runs), None):
            self._labelled(run, files)

    def runs(
        self, partition: int, columns: Mapping[str, str], also: Iterable[str] = ()
    ) -> Iterator[RowBatch]:
        """With only these columns, each of which comes with a config key that asks for it."""
        return self._resized_runs(partition, self._only(self.set_of(partition), columns, also))

    def destinations(self, run: RowBatch, files: FileSet) -> np.ndarray:
        """Each row's split, before any is rejected or sampled out. It reads `split_columns`."""
        return np.array(files.destinations)[self._falls_in(run, files)]

    def no_rows(self) -> LabelledRows:
        """For the types of its columns."""
        names = needed_columns(self.data, self.encoder, "train")
        records = Records(dict.fromkeys(names, pa.array([], pa.string())), np.zeros(0, int), 0)
        run = RowBatch(records, np.zeros(0, np.uint64), np.zeros(0, object))
        return self._label(run, FileSet("valid", "valid", []))

    def split_columns(self) -> dict[str, str]:
        """The columns that decide a row's split, each with a config key that asks for it."""
        group = self.data.group if self.split.whole_groups else None
        by_column = {group: "data.group", self.data.split_column: "data.split"}
        return {column: key for column, key in by_column.items() if column}

    def positions(self, partition: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Reads only what a partition is split by: each row's position, and its group."""
        for run in self.runs(partition, self.split_columns()):
            groups = self._groups(run)
            yield self._positions(run, groups), groups

    def cuts(self, files: FileSet) -> list[float]:
        """The positions at which valid and test start."""
        return files.cuts if self.split.by == "time" else self.shares()

    def shares(self) -> list[float]:
        """The shares of `data.train` at which valid and test start."""
        valid = 0 if self.data.valid else self.data.split.valid
        test = 0 if self.data.test else self.data.split.test
        return [1 - valid - test, 1 - test]

    def _add(self, files: FileSet) -> None:
        data = self._stored_as(files)
        self.partitions.add_set(files.files, lambda _: data)

    def _resized_runs(self, partition: int, wanted: ColumnRequest) -> Iterator[RowBatch]:
        features = len(self.encoder.features)
        size, most_rows = run_bytes(features), min(RUN_ROWS, RUN_CELLS // features)
        most_rows = min(most_rows, max(1, int(ADDED_BYTES / max(1, self.added.row_bytes))))
        runs = resized(self._runs(self.partitions[partition], wanted, size), size // 2, most_rows)
        return self.added.attached(partition, runs)

    def _runs(
        self, partition: InputPartition, wanted: ColumnRequest, size: int
    ) -> Iterator[RowBatch]:
        """A row's hash is that of its position, or of its content if it was staged. Either way the
        splits stay the same when the features change."""
        files = self.sets[partition.set_number]
        data = self._stored_as(files)
        seed = f"{data.split.seed} {files.name}"
        for number, file_split in enumerate(partition.file_splits, partition.first_file_split):
            rows = lines = 0
            for records in readers.read(file_split, data, wanted, size):
                if files.staged:
                    content = records.columns.pop(ROW_HASH).to_numpy()
                    hashes = hashing.combine(content, hashing.hash_name(seed))
                else:
                    places = np.arange(rows, rows + len(records))
                    hashes = hashing.combine(places, hashing.hash_name(f"{seed} {number}"))
                records.lines = records.lines + lines
                rows, lines = rows + len(records), lines + records.line_count
                yield RowBatch(
                    records, hashes, np.array([file_split.url], object).repeat(len(records))
                )

    def _stored_as(self, files: FileSet) -> Data:
        return replace(self.data, format="parquet") if files.staged else self.data

    def _wanted(self, files: FileSet) -> ColumnRequest:
        # By its ids a staged row that is rejected can be found in its source.
        also = [*self.also, *(self.data.ids if files.staged else [])]
        return self._only(files, needed_columns(self.data, self.encoder, files.given), also)

    def _only(
        self, files: FileSet, columns: Mapping[str, str], also: Iterable[str]
    ) -> ColumnRequest:
        needed = {name: key for name, key in columns.items() if name not in self.added.names}
        if files.staged:
            needed[ROW_HASH] = "xdeepfm"
        optional = frozenset([*also, self.data.label]).difference(needed, self.added.names)
        return ColumnRequest(
            dict.fromkeys(sorted(optional), "") | needed, self.data.label, optional
        )

    def _labelled(self, run: RowBatch, files: FileSet) -> LabelledRows:
        try:
            return self._label(run, files)
        except UserError as error:
            source = files.staged.source if files.staged else next(iter(run.urls), files.name)
            raise UserError(f"{source}: {error}") from None

    def _label(self, run: RowBatch, files: FileSet) -> LabelledRows:
        data, records, hashes = self.data, run.records, run.hashes
        labels, negatives = to_labels(
            records.columns[data.label], self._source(data.label, records)
        )
        columns = {"label": labels.astype(np.int8), "shuffle": hashing.combine(hashes, _SHUFFLE)}
        if data.weight:
            source = self._source(data.weight, records)
            columns["weight"] = to_weights(records.columns[data.weight], source)
        if data.group:
            columns["group"] = hash_column(data.group, records, data).view(np.int64)
        task_columns, notes = self.tasks.read(records, data, labels)
        columns |= task_columns
        parsed = self.encoder.parse(records, data)

        falls_in = self._falls_in(run, files)
        split = np.array(files.destinations)[falls_in]
        if data.keep_negatives < 1:
            dropped = hashing.uniform(hashing.combine(hashes, _SAMPLE)) >= data.keep_negatives
            split[(split == TRAIN) & ~labels & dropped] = SAMPLED_OUT
        split[~records.readable()] = REJECTED
        counted = (split == TRAIN) & np.array(files.counted)[falls_in]
        sizes = self.encoder.row_sizes(parsed, len(records))
        return LabelledRows(
            records, run.urls, parsed, sizes, split, counted, columns, negatives, notes
        )

    def _falls_in(self, run: RowBatch, files: FileSet) -> np.ndarray:
        """Whether each row falls in train, valid or test."""
        if files.given != "train":
            return np.full(len(run), SPLITS.index(files.given))
        groups = self._groups(run)
        falls_in = np.searchsorted(self.cuts(files), self._positions(run, groups), "right")
        if len(files.moved_groups):
            moved, splits = (column.to_numpy() for column in files.moved_groups.columns)
            at = np.searchsorted(moved, groups) % len(moved)
            falls_in = np.where(moved[at] == groups, splits[at], falls_in)
        return falls_in

    def _groups(self, run: RowBatch) -> np.ndarray:
        """A hash of each row's group, or 0 for a row that need not stay with any other."""
        if not self.split.whole_groups:
            return np.zeros(len(run), np.uint64)
        return hash_column(str(self.data.group), run.records, self.data)

    def _positions(self, run: RowBatch, groups: np.ndarray) -> np.ndarray:
        """Each row's time, or else a draw between 0 and 1."""
        if self.split.by == "time":
            return self._times(run.records)
        keys = groups
        if self.split.column:
            own = hash_column(self.split.column, run.records, self.data)
            keys = np.where(own == 0, groups, own)
        hashes = np.where(keys == 0, run.hashes, hashing.combine(keys, self.split.seed))
        return hashing.uniform(hashing.combine(hashes, _SPLIT))

    def _times(self, records: Records) -> np.ndarray:
        data, source = self.data, self._source(str(self.data.split_column), records)
        layout = data.split.format or (data.time_format if source.name == data.time else None)
        times = Values(records.columns[source.name], source).times(layout)
        source.reject(np.isnan(times), "the time to split by is missing")
        return times

    def _source(self, column: str, records: Records) -> ColumnContext:
        return ColumnContext(column, self.data, records.problems)
