"""The pass over the log: parses the rows, counts every feature's values, and summarises."""

import dataclasses
import pickle
from collections import Counter
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts.dataset_files import Reject
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, Result
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.classes import ClassCounts
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Observations
from xdeepfm.pipelines.features.labels import TaskLabels
from xdeepfm.pipelines.features.positions import PositionCounts
from xdeepfm.pipelines.features.sketch import POINTS, Sketch
from xdeepfm.pipelines.preprocess import parsed_rows, replay, vocabulary
from xdeepfm.pipelines.preprocess.groups import GroupSizes
from xdeepfm.pipelines.preprocess.scratch import Scratch, in_smallest_type, to_record
from xdeepfm.pipelines.sources import rejects
from xdeepfm.pipelines.sources.raw_rows import TRAIN, UNUSED, FileSet, LabelledRows, RawRows
from xdeepfm.pipelines.sources.rejects import RejectCounts

# A summary crosses a shuffle in parts: one for each sketch, and one for everything else.
SUMMARY_SCHEMA = pa.schema(
    {"merger": pa.int32(), "partition": pa.int32(), "part": pa.int32(), "summary": pa.binary()}
)
# A row of the pass's output holds a part of a summary, or some rejected rows.
OUTPUT_SCHEMA = pa.schema([*SUMMARY_SCHEMA, ("rejects", pa.binary())])
TASK_MERGES, DRIVER_MERGES = 32, 4  # the most summaries that a task, and the driver, adds up
SKETCH_POINTS = 2**21  # the most that a summary holds, over all features
SPAN_BYTES = 2**25  # a task adds up entries of this `entry_bytes` before it writes them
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
    doubles: set[str] = field(default_factory=set)  # features with a number too fine for float32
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
        self.doubles |= other.doubles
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


def count_values(
    engine: Engine,
    raw: RawRows,
    scratch: Scratch,
    tree: SummaryTree,
    grouped: bool,
    sampler: replay.Sampler | None,
) -> Frame:
    """Returns the step that writes the scratch files, and puts out rejected rows and summaries."""

    def task(partition: int) -> Outputs:
        summary = Summary()
        yield from count_partition(raw, partition, scratch, summary, grouped, sampler)
        yield tree.send(summary, partition)

    return engine.generate(len(raw.partitions), task, OUTPUT_SCHEMA)


def count_partition(
    raw: RawRows,
    partition: int,
    scratch: Scratch,
    summary: Summary,
    grouped: bool = False,
    sampler: replay.Sampler | None = None,
) -> Batches:
    """Writes a partition's parsed rows and entries, adds to `summary`, and yields rejected rows.

    A span of batches gives one entry for each distinct value in it, so a value that fills half the
    log weighs no more in the shuffle than a rare one.
    """
    files, reject_parts = raw.set_of(partition), 0
    span: list[pa.RecordBatch] = []
    span_bytes = counted_rows = 0
    with (
        scratch.writer("rows", partition) as write_rows,
        scratch.writer("places", partition) as write_places,
        scratch.writer("entries", partition) as write_entries,
        scratch.writer("offered", partition) if sampler else nullcontext() as write_offered,
    ):

        def end_span() -> None:
            entries, places = vocabulary.merge_entries(
                pa.Table.from_batches(span, vocabulary.LOG_ENTRY)
            )
            write_places(parsed_rows.span_record(len(span), places))
            span.clear()
            entries = entries.cast(vocabulary.LOG_ENTRY)
            write_entries(to_record(entries))
            summary.entry_bytes += vocabulary.entry_bytes(entries)

        for rows in raw.read(partition):
            rejected = _rejected_rows(rows, files)
            for part in rejects.to_batches(partition, rejected, reject_parts):
                reject_parts += 1
                yield part
            summary.add(_summarise(rows, raw))
            if grouped:
                summary.groups.add(GroupSizes.of(rows))
            classes = ClassCounts.of(rows.records, raw.data, raw.encoder.tasks)
            read, lines = len(rows.split), rows.records.line_count
            counts = RejectCounts.of(files.given, partition, read, lines, rejected, classes)
            summary.rejects.add(counts)
            write_rows(parsed_rows.to_record(raw.encoder, rows))
            if sampler and write_offered:
                counted_rows += int(rows.counted.sum())
                expected_rows = counted_rows * len(raw.partitions)
                write_offered(sampler.candidates(rows, files.name, expected_rows))
            # If replayed rows renewed their values, those could stay in the vocabulary for ever.
            span.append(_entries(raw.encoder, rows, renews=files.name != replay.SET_NAME))
            span_bytes += vocabulary.entry_bytes(span[-1])
            if span_bytes > SPAN_BYTES:
                end_span()
                span_bytes = 0
        if span:
            end_span()


def _entries(encoder: Encoder, rows: LabelledRows, renews: bool) -> pa.RecordBatch:
    """Returns each value with its count in training rows.

    A value with a count of 0 is listed too, so that the span learns its id.
    """
    if not (texts := parsed_rows.texts_to_look_up(encoder, rows)):
        return pa.RecordBatch.from_pylist([], vocabulary.LOG_ENTRY)
    names = encoder.vocabularies()
    table_numbers = {name: number for number, name in enumerate(names)}
    table_hashes = hashing.hash_text(names)
    # Rows that are read again only to find their period's held-out rows renew no value.
    is_used = (rows.split != UNUSED) & renews
    tables, keys, counts, is_seen = [], [], [], []
    for name, text in texts.items():
        table, lengths = table_numbers[encoder.kinds[name].table(name)], rows.parsed[name].lengths
        tables.append(np.full(len(text.given), table, np.int32))
        keys.append(hashing.vocabulary_keys(text.hashes, table_hashes[table : table + 1]))
        counts.append(text.counts(_by_cell(rows.counted, lengths)))
        is_seen.append(text.counts(_by_cell(is_used, lengths)) > 0)
    columns = {
        "table": np.concatenate(tables),
        "key": np.concatenate(keys),
        "value": pa.concat_arrays([text.values for text in texts.values()]),
        "count": np.concatenate(counts, dtype=np.int32),
        "seen": np.concatenate(is_seen).view(np.int8),
    }
    return pa.record_batch(columns, vocabulary.LOG_ENTRY)


def _by_cell(by_row: np.ndarray, lengths: np.ndarray | None) -> np.ndarray:
    return by_row if lengths is None else by_row.repeat(lengths)


def _summarise(rows: LabelledRows, raw: RawRows) -> Summary:
    summary = Summary(negatives=rows.negatives, values=int(rows.sizes.sum()))
    summary.positions = rows.positions
    summary.label_sums = _label_sums(raw.tasks, rows)
    is_positive, is_training = rows.columns["label"] == 1, rows.split == TRAIN
    summary.rows += np.bincount(rows.split, minlength=UNUSED)[:UNUSED]
    summary.positives += np.bincount(rows.split[is_positive], minlength=UNUSED)[:UNUSED]
    weights = np.bincount(2 * rows.split + is_positive, rows.columns.get("weight"), 2 * UNUSED)
    summary.weights += weights[: 2 * UNUSED].reshape(-1, 2)
    urls = rows.urls
    is_one_file = not len(urls) or urls[0] == urls[-1]  # comparing each row's URL is slow
    file_numbers = np.where(
        is_training, 0 if is_one_file else np.cumsum(urls != np.roll(urls, 1)), -1
    )
    for name, cells in rows.parsed.items():
        kind = raw.encoder.kinds[name]
        summary.present[name] = cells.present()
        if cells.numbers is not None and in_smallest_type(cells.numbers).dtype == np.float64:
            summary.doubles.add(name)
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
