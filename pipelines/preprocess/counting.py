"""The first pass over the log: counts every feature's values, and summarises the rows."""

import dataclasses
import pickle
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts.dataset_files import Reject
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, Result
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.classes import ClassCounts
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Observations
from xdeepfm.pipelines.features.labels import TaskLabels
from xdeepfm.pipelines.features.positions import PositionCounts
from xdeepfm.pipelines.features.sketch import POINTS, Sketch
from xdeepfm.pipelines.preprocess import replay, vocabulary
from xdeepfm.pipelines.preprocess.groups import GroupSizes
from xdeepfm.pipelines.sources import rejects
from xdeepfm.pipelines.sources.raw_rows import TRAIN, UNUSED, FileSet, LabelledRows, RawRows
from xdeepfm.pipelines.sources.rejects import RejectCounts

# A summary crosses a shuffle in parts: one for each sketch, and one for everything else.
SUMMARY_SCHEMA = pa.schema(
    {"merger": pa.int32(), "partition": pa.int32(), "part": pa.int32(), "summary": pa.binary()}
)
# A row of the first pass holds a part of a summary, some rejected rows, or a blob of entries.
_OUTPUT_SCHEMA = pa.schema([*SUMMARY_SCHEMA, ("rejects", pa.binary()), *blobs.frame_schema()])
TASK_MERGES, DRIVER_MERGES = 32, 4  # the most summaries that a task, and the driver, adds up
SKETCH_POINTS = 2**21  # the most that a summary holds, over all features
SPAN_BYTES = 20 * 2**20  # a task adds up this many bytes of entries before it passes them on
_COMMONEST = 100  # the number of distinct values that a counter of examples keeps


@dataclass
class LabelSums:
    """Weighted sums of a task's label, over the training rows that meet the task's condition."""

    reached: float = 0.0
    labelled: float = 0.0
    total: float = 0.0
    squares: float = 0.0
    # These two are counts over all rows.
    negatives: Counter[str] = field(default_factory=Counter)
    without_condition: int = 0

    def add(self, other: "LabelSums") -> None:
        for name, value in vars(other).items():
            setattr(self, name, getattr(self, name) + value)
        self.negatives = _commonest(self.negatives)


@dataclass
class Summary:
    """What a pass has learned about some rows."""

    rows: np.ndarray = field(default_factory=lambda: np.zeros(UNUSED, np.int64))  # by split
    positives: np.ndarray = field(default_factory=lambda: np.zeros(UNUSED, np.int64))  # by split
    weights: np.ndarray = field(default_factory=lambda: np.zeros((UNUSED, 2)))  # by split and label
    negatives: Counter[str] = field(default_factory=Counter)  # the labels that were read as 0
    sketches: dict[str, Sketch] = field(default_factory=dict)  # by feature
    present: Counter[str] = field(default_factory=Counter)  # cells that are not missing, by feature
    observations: dict[str, Observations] = field(default_factory=dict)  # by feature
    label_sums: dict[str, LabelSums] = field(default_factory=dict)  # by task
    values: int = 0  # how many numbers the rows will hold once they are encoded
    entry_bytes: int = 0  # the size of the vocabulary entries that the pass has put out
    rejects: RejectCounts = field(default_factory=RejectCounts)
    positions: PositionCounts = field(default_factory=PositionCounts)
    groups: GroupSizes = field(default_factory=GroupSizes)  # only for `train.ranking_loss`

    def add(self, other: "Summary") -> None:
        self.rows += other.rows
        self.positives += other.positives
        self.negatives = _commonest(self.negatives + other.negatives)
        self.weights += other.weights
        for name, observed in other.observations.items():
            self.observations[name] = _commonest(self.observations.get(name, Counter()) + observed)
        for name, sums in other.label_sums.items():
            self.label_sums.setdefault(name, LabelSums()).add(sums)
        self.present.update(other.present)
        self.values += other.values
        self.entry_bytes += other.entry_bytes
        self.rejects.add(other.rejects)
        self.positions.add(other.positions)
        self.groups.add(other.groups)
        for name, sketch in other.sketches.items():
            own = self.sketches.setdefault(name, Sketch())
            own.add(sketch, int(np.clip(SKETCH_POINTS // len(self.sketches), 2048, 32 * POINTS)))


class SummaryTree:
    """Adds up the summaries of a step's tasks, in a tree whose shape depends only on their number.

    Sketches and floating-point sums depend on the order of addition, and a dataset must not depend
    on the cluster. The step's schema must include `SUMMARY_SCHEMA`.
    """

    def __init__(self, tasks: int) -> None:
        self._fan_in = TASK_MERGES
        self._mergers = -(-tasks // TASK_MERGES) if tasks > DRIVER_MERGES else 0

    def send(self, summary: Summary, task: int, points: int = POINTS) -> pa.RecordBatch | Result:
        """Returns what a task must yield to contribute its summary."""
        parts = [dataclasses.replace(summary, sketches={})]
        for name, sketch in summary.sketches.items():
            sketch.thin(points)
            parts.append(Summary(sketches={name: sketch}))
        pickled = list(map(pickle.dumps, parts))
        if not self._mergers:
            return Result(pickled)
        columns = [[task // self._fan_in] * len(parts), [task] * len(parts), range(len(parts))]
        return pa.record_batch([*map(list, columns), pickled], SUMMARY_SCHEMA)

    def total(self, engine: Engine, step: Frame) -> Summary:
        if not self._mergers:
            return _sum_of(part for parts in engine.collect(step) for part in parts)
        upper = SummaryTree(self._mergers)

        def merge(merger: int, batches: Batches) -> Outputs:
            parts = (part for batch in batches for part in batch["summary"].to_pylist())
            yield upper.send(_sum_of(parts), merger, 4 * POINTS)

        sent, order = step.having("summary", SUMMARY_SCHEMA.names), ["merger", "partition", "part"]
        return upper.total(
            engine, engine.shuffle(sent, order, self._mergers, merge, SUMMARY_SCHEMA)
        )


def count_values(engine: Engine, raw: RawRows, tree: SummaryTree, grouped: bool = False) -> Frame:
    """Returns the step that puts out vocabulary entries, rejected rows and summaries."""

    def task(partition: int) -> Outputs:
        summary = Summary()
        yield from count_partition(raw, partition, summary, grouped)
        if partition == 0:
            yield from map(blobs.pack, _fixed_entries(raw.encoder))
        yield tree.send(summary, partition)

    return engine.generate(len(raw.partitions), task, _OUTPUT_SCHEMA)


def count_partition(
    raw: RawRows, partition: int, summary: Summary, grouped: bool = False
) -> Batches:
    """Yields a partition's entries and rejected rows, and adds its rows to `summary`.

    A span of batches gives one entry for each distinct value in it, so a value that fills half the
    log weighs no more in the shuffle than a rare one.
    """
    files, reject_parts = raw.set_of(partition), 0
    span: list[pa.RecordBatch] = []
    first_batch = 0
    # If replayed rows renewed their values, those could stay in the vocabulary for ever.
    idle = vocabulary.NOT_SEEN if files.name == replay.SET_NAME else 0

    def end_span() -> pa.RecordBatch:
        entries, _ = vocabulary.merge_entries(pa.Table.from_batches(span, vocabulary.ENTRY))
        span.clear()
        summary.entry_bytes += entries.nbytes
        return blobs.pack(entries)

    for number, rows in enumerate(raw.read(partition)):
        rejected = _rejected_rows(rows, files)
        for part in rejects.to_batches(partition, rejected, reject_parts):
            reject_parts += 1
            yield part
        summary.add(_summarise(rows, raw))
        if grouped:
            summary.groups.add(GroupSizes.of(rows))
        classes = ClassCounts.of(rows.records, raw.data, raw.encoder.tasks)
        read, lines = len(rows.split), rows.records.line_count
        summary.rejects.add(RejectCounts.of(files.given, partition, read, lines, rejected, classes))
        span += _entries(raw.encoder, rows, partition, first_batch, idle)
        if sum(batch.get_total_buffer_size() for batch in span) > SPAN_BYTES:
            yield end_span()
            first_batch = number + 1
    yield end_span()


def _entries(
    encoder: Encoder, rows: LabelledRows, partition: int, span: int, idle: int
) -> Iterator[pa.RecordBatch]:
    """Yields each value with its count in training rows.

    A value with a count of 0 is listed too, so that the span learns its id.
    """
    table_numbers = {name: number for number, name in enumerate(encoder.vocabularies())}
    tables, values, counts, is_seen = [], [], [], []
    # Rows that are read again only to find their period's held-out rows renew no value.
    is_used = rows.split != UNUSED
    for name, cells in rows.parsed.items():
        kind = encoder.kinds[name]
        if cells.text is None or not kind.has_vocabulary(name):
            continue
        counted = rows.counted if cells.lengths is None else np.repeat(rows.counted, cells.lengths)
        size = len(cells.text.values)
        tables.append(np.full(size, table_numbers[kind.table(name)], np.int32))
        values.append(cells.text.values)
        counts.append(np.bincount(cells.text.index[counted] + 1, minlength=size + 1)[1:])
        used = is_used if cells.lengths is None else np.repeat(is_used, cells.lengths)
        is_seen.append(np.bincount(cells.text.index[used] + 1, minlength=size + 1)[1:] > 0)
    if tables:
        table, value = np.concatenate(tables), pa.concat_arrays(values)
        table_hashes = hashing.hash_text(pa.array(list(table_numbers)))[table]
        key = hashing.vocabulary_keys(hashing.hash_text(value), table_hashes)
        count = np.concatenate(counts)
        idles = np.where(np.concatenate(is_seen), idle, vocabulary.NOT_SEEN)
        yield vocabulary.entry_batch(
            table, key, value, count, partition=partition, span=span, idle=idles
        )


def _fixed_entries(encoder: Encoder) -> Iterator[pa.RecordBatch]:
    """Yields the values that have an id whether or not the log has them."""
    for number, table in enumerate(encoder.vocabularies()):
        if values := encoder.kinds[table].fixed_values(table):
            yield vocabulary.guaranteed_entries(table, number, pa.array(values))


def _summarise(rows: LabelledRows, raw: RawRows) -> Summary:
    summary = Summary(negatives=rows.negatives, values=int(rows.sizes.sum()))
    summary.positions = rows.positions
    summary.label_sums = _label_sums(raw.tasks, rows)
    is_positive, is_training = rows.columns["label"] == 1, rows.split == TRAIN
    summary.rows += np.bincount(rows.split, minlength=UNUSED)[:UNUSED]
    summary.positives += np.bincount(rows.split[is_positive], minlength=UNUSED)[:UNUSED]
    weights = np.bincount(2 * rows.split + is_positive, rows.columns.get("weight"), 2 * UNUSED)
    summary.weights += weights[: 2 * UNUSED].reshape(-1, 2)
    file_numbers = np.where(is_training, np.cumsum(rows.urls != np.roll(rows.urls, 1)), -1)
    for name, cells in rows.parsed.items():
        kind = raw.encoder.kinds[name]
        summary.present[name] = cells.present()
        if (sketch := kind.sketch(name, cells, is_training)) is not None:
            summary.sketches[name] = sketch
        if observed := kind.observe(name, cells, file_numbers):
            summary.observations[name] = observed
    return summary


def _label_sums(tasks: TaskLabels, rows: LabelledRows) -> dict[str, LabelSums]:
    if not tasks.tasks:
        return {}
    labels, by_task = tasks.matrix(rows.columns).astype(np.float64), {}
    weights = (rows.split == TRAIN) * tasks.unsampled(labels) * rows.columns.get("weight", 1.0)
    for column, (name, notes) in enumerate(rows.task_notes.items(), 1):
        reached = weights.astype(np.float64) * tasks.reached(name, labels)
        labelled, values = reached * ~np.isnan(labels[:, column]), np.nan_to_num(labels[:, column])
        sums = reached.sum(), labelled.sum(), labelled @ values, labelled @ values**2
        by_task[name] = LabelSums(*sums, notes.negatives, notes.without_condition)
    return by_task


def _rejected_rows(rows: LabelledRows, files: FileSet) -> list[Reject]:
    """A staged row gets no line number, since that would mean nothing to the user."""
    records = rows.records
    return [
        Reject(files.staged.source, None, reason, records.show(row))
        if files.staged
        else Reject(rows.urls[row], int(records.lines[row]), reason, records.show(row))
        for row, reason in sorted(records.problems.items())
    ]


def _commonest(counts: Counter[str]) -> Counter[str]:
    return Counter(dict(counts.most_common(_COMMONEST)))


def _sum_of(pickled_parts: Iterable[bytes]) -> Summary:
    summary = Summary()
    for part in pickled_parts:
        summary.add(pickle.loads(part))
    return summary
