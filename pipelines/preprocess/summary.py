"""What a pass learns about its rows, added up in a tree whose shape depends on the files alone."""

import dataclasses
import pickle
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.pipelines.engine.spark import Batches, Engine, in_sql
from xdeepfm.pipelines.features.kinds.base import Observations
from xdeepfm.pipelines.features.sketch import POINTS, Sketch
from xdeepfm.pipelines.preprocess.task_labels import LabelSums
from xdeepfm.pipelines.sources.raw_rows import UNUSED
from xdeepfm.pipelines.sources.rejects import Rejects

# A summary travels as one part for each sketch, and one for the rest.
SUMMARY = pa.schema({"partition": pa.int32(), "part": pa.int32(), "summary": pa.binary()})
TASK_MERGES, DRIVER_MERGES = 32, 4
SKETCH_POINTS = 2**21  # held at once, over all features


@dataclass
class Summary:
    rows: np.ndarray = field(default_factory=lambda: np.zeros(UNUSED, np.int64))  # by split
    positives: np.ndarray = field(default_factory=lambda: np.zeros(UNUSED, np.int64))
    weights: np.ndarray = field(default_factory=lambda: np.zeros((UNUSED, 2)))  # by split and label
    negatives: Counter[str] = field(default_factory=Counter)
    sketches: dict[str, Sketch] = field(default_factory=dict)
    present: Counter[str] = field(default_factory=Counter)  # cells that are not missing, by feature
    findings: dict[str, Observations] = field(default_factory=dict)  # by feature
    task_labels: dict[str, LabelSums] = field(default_factory=dict)
    values: int = 0  # that the rows will have once encoded
    entry_bytes: int = 0  # given to the vocabularies' shuffle
    rejects: Rejects = field(default_factory=Rejects)
    error: str | None = None

    def add(self, other: "Summary") -> None:
        self.rows += other.rows
        self.positives += other.positives
        self.negatives = Counter(dict((self.negatives + other.negatives).most_common(100)))
        self.weights += other.weights
        for name, found in other.findings.items():
            together = self.findings.get(name, Counter()) + found
            self.findings[name] = Counter(dict(together.most_common(100)))
        for name, sums in other.task_labels.items():
            self.task_labels.setdefault(name, LabelSums()).add(sums)
        self.present.update(other.present)
        self.values += other.values
        self.entry_bytes += other.entry_bytes
        self.rejects.add(other.rejects)
        self.error = self.error or other.error
        for name, sketch in other.sketches.items():
            own = self.sketches.setdefault(name, Sketch())
            own.add(sketch, int(np.clip(SKETCH_POINTS // len(self.sketches), 2048, 32 * POINTS)))

    def to_rows(self, partition: int, points: int = POINTS) -> pa.RecordBatch:
        parts = [dataclasses.replace(self, sketches={})]
        for name, sketch in self.sketches.items():
            sketch.thin(points)
            parts.append(Summary(sketches={name: sketch}))
        columns = [[partition] * len(parts), range(len(parts)), list(map(pickle.dumps, parts))]
        return pa.record_batch(dict(zip(SUMMARY.names, columns, strict=True)), SUMMARY)


def reporting_bad_input(task: Callable[[int], Batches]) -> Callable[[int], Batches]:
    """Bad input ends a task with a summary that names it. Spark would retry a task that raised,
    which is left to errors that may pass."""

    def run(partition: int) -> Batches:
        try:
            yield from task(partition)
        except JobError:
            raise
        except UserError as error:
            yield Summary(error=str(error)).to_rows(partition)

    return run


def total(engine: Engine, frame: DataFrame, partitions: int) -> Summary:
    """Of a frame that has the columns of `SUMMARY`. Raises the first partition's error."""

    def merge(group: int, batches: Batches) -> Batches:
        parts = (part for batch in batches for part in batch["summary"].to_pylist())
        yield _sum(parts).to_rows(group, 4 * POINTS)

    frame = engine.having(frame, "summary", SUMMARY.names)
    while partitions > DRIVER_MERGES:
        partitions = -(-partitions // TASK_MERGES)
        frame = engine.with_quotient(frame, "group", "partition", TASK_MERGES)
        order = ["group", "partition", "part"]
        frame = engine.for_each_group(frame, order, partitions, merge, in_sql(SUMMARY))
    summary = _sum(part for _, _, part in sorted(engine.collect(frame)))
    if summary.error:
        raise UserError(summary.error)
    return summary


def _sum(parts: Iterable[bytes]) -> Summary:
    summary = Summary()
    for part in parts:
        summary.add(pickle.loads(part))
    return summary
