"""The first pass: every field's value counts, numeric sketches and rejected rows, all at once."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from xdeepfm.pipelines.artifacts.dataset_files import Reject
from xdeepfm.pipelines.engine import legacy_blobs as blobs
from xdeepfm.pipelines.engine.spark import Batches, Engine, in_sql, padded
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.classes import ClassCounts
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.preprocess import entries, summary, task_labels
from xdeepfm.pipelines.preprocess.summary import SUMMARY, Summary
from xdeepfm.pipelines.sources import rejects
from xdeepfm.pipelines.sources.raw_rows import TRAIN, UNUSED, FileSet, LabelledRows, RawRows

# A row holds a part of a summary, some rejects, or a blob of vocabulary entries.
SEEN = pa.schema([*SUMMARY, ("rejects", pa.binary()), ("rows", pa.int32()), ("blob", pa.binary())])
SPAN_BYTES = 20 * 2**20  # of entries that a task adds up before it passes them on


def scan(engine: Engine, raw: RawRows) -> DataFrame:
    """The columns of `SEEN`."""
    survey = summary.reporting_bad_input(lambda partition: _survey(raw, partition))

    def task(partition: int) -> Batches:
        return (padded(rows, SEEN) for rows in survey(partition))

    return engine.for_each(len(raw.partitions), task, in_sql(SEEN))


def _survey(raw: RawRows, partition: int) -> Batches:
    """A span of runs gives one entry for each distinct value in it, so a value that fills half the
    log weighs no more in a shuffle than a rare one."""
    files, total, reject_parts = raw.set_of(partition), Summary(), 0
    span: list[pa.RecordBatch] = []
    first_run = 0

    def end_span() -> Batches:
        values, _ = entries.add_up(pa.Table.from_batches(span, entries.ENTRY))
        span.clear()
        total.entry_bytes += values.nbytes
        yield blobs.pack(values)

    for run, rows in enumerate(raw.read(partition)):
        found = _rejects(rows, files)
        for part in rejects.to_rows(partition, found, reject_parts):
            reject_parts += 1
            yield part
        total.add(_summarise(rows, raw))
        lines, classes = (
            rows.records.line_count,
            ClassCounts.of(rows.records, raw.data, raw.encoder.tasks),
        )
        total.rejects.add(
            rejects.Rejects.of(files.given, partition, len(rows.split), lines, found, classes)
        )
        span += _entries(raw.encoder, rows, partition, first_run)
        if sum(batch.get_total_buffer_size() for batch in span) > SPAN_BYTES:
            yield from end_span()
            first_run = run + 1
    yield from end_span()
    if partition == 0:
        yield from map(blobs.pack, _fixed_entries(raw.encoder))
    yield total.to_rows(partition)


def _entries(
    encoder: Encoder, rows: LabelledRows, partition: int, span: int
) -> Iterator[pa.RecordBatch]:
    """Each value with its training count. Those with none are listed to be looked up."""
    numbers = {name: number for number, name in enumerate(encoder.vocabularies())}
    tables, values, counts = [], [], []
    for name, cells in rows.parsed.items():
        kind = encoder.kinds[name]
        if cells.text is None or not kind.has_vocabulary(name):
            continue
        counted = rows.counted if cells.lengths is None else np.repeat(rows.counted, cells.lengths)
        size = len(cells.text.values)
        tables.append(np.full(size, numbers[kind.table(name)], np.int32))
        values.append(cells.text.values)
        counts.append(np.bincount(cells.text.index[counted] + 1, minlength=size + 1)[1:])
    if tables:
        table, value = np.concatenate(tables), pa.concat_arrays(values)
        table_hashes = hashing.hash_text(pa.array(list(numbers)))[table]
        key = hashing.vocabulary_keys(hashing.hash_text(value), table_hashes)
        yield entries.of(table, key, value, np.concatenate(counts), partition=partition, span=span)


def _fixed_entries(encoder: Encoder) -> Iterator[pa.RecordBatch]:
    for number, table in enumerate(encoder.vocabularies()):
        if values := encoder.kinds[table].fixed_values(table):
            tables, counts = np.full(len(values), number, np.int32), np.zeros(len(values), np.int64)
            keys = hashing.keys_in(table, pa.array(values))
            yield entries.of(tables, keys, pa.array(values), counts, entries.OWED_ID)


def _summarise(rows: LabelledRows, raw: RawRows) -> Summary:
    found = Summary(negatives=rows.negatives, values=int(rows.sizes.sum()))
    found.task_labels = task_labels.summarise(raw.tasks, rows)
    positive, trained_on = rows.columns["label"] == 1, rows.split == TRAIN
    found.rows += np.bincount(rows.split, minlength=UNUSED)[:UNUSED]
    found.positives += np.bincount(rows.split[positive], minlength=UNUSED)[:UNUSED]
    weights = np.bincount(2 * rows.split + positive, rows.columns.get("weight"), 2 * UNUSED)
    found.weights += weights[: 2 * UNUSED].reshape(-1, 2)
    files = np.where(trained_on, np.cumsum(rows.urls != np.roll(rows.urls, 1)), -1)
    for name, cells in rows.parsed.items():
        kind = raw.encoder.kinds[name]
        found.present[name] = cells.present()
        if (sketch := kind.sketch(name, cells, trained_on)) is not None:
            found.sketches[name] = sketch
        if findings := kind.observe(name, cells, files):
            found.findings[name] = findings
    return found


def _rejects(rows: LabelledRows, files: FileSet) -> list[Reject]:
    """A staged row has no line that would mean anything to the user."""
    records = rows.records
    return [
        Reject(files.staged.source, None, reason, records.show(row))
        if files.staged
        else Reject(rows.urls[row], int(records.lines[row]), reason, records.show(row))
        for row, reason in sorted(records.problems.items())
    ]
