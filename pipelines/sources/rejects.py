"""Rows that cannot be read: their count, a few examples, and the files that hold them all."""

import logging
import pickle
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa
from pyspark.sql import DataFrame

from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.dataset_files import Reject
from xdeepfm.pipelines.engine.spark import Batches, Engine, one_row
from xdeepfm.pipelines.features.classes import ClassCounts
from xdeepfm.pipelines.readers.files import RejectedRowsError
from xdeepfm.pipelines.sources.partitions import InputPartitions

log = logging.getLogger(__name__)
EXAMPLES = 3
FILE_REJECTS = 10_000


@dataclass
class Rejects:
    """A task counts lines from the start of its piece. Only all the counts give a file's lines."""

    read: Counter[str] = field(default_factory=Counter)  # by the split that files were given for
    rejected: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[tuple[int, Reject]]] = field(default_factory=dict)  # with partitions
    line_counts: Counter[int] = field(default_factory=Counter)  # by partition
    classes: dict[str, ClassCounts] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        given: str,
        partition: int,
        rows: int,
        lines: int,
        found: list[Reject],
        classes: ClassCounts | None = None,
    ) -> "Rejects":
        examples = [(partition, reject._replace(row="")) for reject in found[:EXAMPLES]]
        counts = Counter({given: rows}), Counter({given: len(found)})
        return cls(
            *counts,
            {given: examples},
            Counter({partition: lines}),
            {given: classes} if classes else {},
        )

    def add(self, later: "Rejects") -> None:
        self.read.update(later.read)
        self.rejected.update(later.rejected)
        self.line_counts.update(later.line_counts)
        for given, classes in later.classes.items():
            self.classes.setdefault(given, ClassCounts()).add(classes)
        for given, examples in later.examples.items():
            self.examples[given] = [*self.examples.get(given, []), *examples][:EXAMPLES]


def to_rows(partition: int, found: list[Reject], first_part: int) -> Iterator[pa.RecordBatch]:
    """partition, part, rejects"""
    for start in range(0, len(found), FILE_REJECTS):
        some = pickle.dumps(found[start : start + FILE_REJECTS])
        yield one_row(partition=partition, part=first_part + start // FILE_REJECTS, rejects=some)


def write(
    engine: Engine, frame: DataFrame, counts: Rejects, partitions: InputPartitions, folder: str
) -> None:
    first_lines = partitions.first_lines(counts.line_counts)

    def task(batches: Batches) -> Batches:
        for batch in batches:
            for at in range(len(batch)):
                (row,) = batch.slice(at, 1).to_pylist()
                first = first_lines[row["partition"]]
                found = [_in_its_file(reject, first) for reject in pickle.loads(row["rejects"])]
                dataset_files.write_rejects(folder, row["partition"], row["part"], found)
                yield one_row(rows=len(found))

    if counts.rejected.total():
        parts = engine.having(frame, "rejects", ["partition", "part", "rejects"])
        engine.collect(engine.map(parts, task, "rows long"))


def judge(
    counts: Rejects, partitions: InputPartitions, allowed: float, unit: str, folder: str
) -> None:
    """Refuses too large a share of any split's rows, or of a class's, and otherwise shows a few."""
    first_lines, shown = partitions.first_lines(counts.line_counts), []
    for given, read in counts.read.items():
        examples = []
        for partition, reject in counts.examples[given]:
            file, line, reason, _ = _in_its_file(reject, first_lines[partition])
            examples.append(f"{file} {unit} {line}: {reason}" if line else f"{file}: {reason}")
        rejected = counts.rejected[given]
        if rejected > allowed * read or 0 < rejected == read:
            listed = "".join(f"\n  {example}" for example in examples)
            raise RejectedRowsError(
                f"{rejected:,} of the {read:,} rows of data.{given} cannot be read, and "
                f"data.max_rejected allows a share of {allowed:g}. For example:{listed}\n"
                f"All of them are in {dataset_files.rejects_url(folder)}"
            )
        if excess := counts.classes.get(given, ClassCounts()).excess(allowed):
            raise RejectedRowsError(
                f"In data.{given}, {excess}. Without them the model would be wrong about how "
                f"common that class is.\nAll of them are in {dataset_files.rejects_url(folder)}"
            )
        shown += examples
    for example in shown[:EXAMPLES]:
        log.warning("Rejected %s", example)


def _in_its_file(reject: Reject, first_line: int) -> Reject:
    return reject if reject.line is None else reject._replace(line=first_line + reject.line)
