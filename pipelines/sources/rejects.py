"""Counts the rows that cannot be read, writes them to files, and enforces `data.max_rejected`."""

import logging
import pickle
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import pyarrow as pa

from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.dataset_files import Reject
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, one_row
from xdeepfm.pipelines.features.classes import ClassCounts
from xdeepfm.pipelines.readers.files import RejectedRowsError
from xdeepfm.pipelines.sources.partitions import InputPartitions

log = logging.getLogger(__name__)
MAX_EXAMPLES = 3
REJECTS_PER_FILE = 10_000
SCHEMA = pa.schema({"partition": pa.int32(), "part": pa.int32(), "rejects": pa.binary()})


@dataclass
class RejectCounts:
    """The counts of read and rejected rows, and a few examples with their partition numbers.

    A task numbers lines from the start of its file split. The line within the file is known only
    once the `line_counts` of all partitions have been added up.
    """

    read: Counter[str] = field(default_factory=Counter)  # like the next two, by `FileSet.given`
    rejected: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[tuple[int, Reject]]] = field(default_factory=dict)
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
    ) -> "RejectCounts":
        """Returns the counts for some rows of one partition, of which `found` were rejected."""
        examples = [(partition, reject._replace(row="")) for reject in found[:MAX_EXAMPLES]]
        counts = Counter({given: rows}), Counter({given: len(found)})
        return cls(
            *counts,
            {given: examples},
            Counter({partition: lines}),
            {given: classes} if classes else {},
        )

    def add(self, later: "RejectCounts") -> None:
        self.read.update(later.read)
        self.rejected.update(later.rejected)
        self.line_counts.update(later.line_counts)
        for given, classes in later.classes.items():
            self.classes.setdefault(given, ClassCounts()).add(classes)
        for given, examples in later.examples.items():
            self.examples[given] = [*self.examples.get(given, []), *examples][:MAX_EXAMPLES]


def to_batches(partition: int, found: list[Reject], first_part: int) -> Iterator[pa.RecordBatch]:
    """Packs rejected rows into batches of `SCHEMA`, one row for each file that `write` makes."""
    for start in range(0, len(found), REJECTS_PER_FILE):
        some = pickle.dumps(found[start : start + REJECTS_PER_FILE])
        yield one_row(
            partition=partition, part=first_part + start // REJECTS_PER_FILE, rejects=some
        )


def write(
    engine: Engine, frame: Frame, counts: RejectCounts, partitions: InputPartitions, folder: str
) -> None:
    """Writes the rejected rows that a frame holds in the columns of `SCHEMA`."""
    first_lines = partitions.first_lines(counts.line_counts)

    def task(batches: Batches) -> Outputs:
        for batch in batches:
            for at in range(len(batch)):
                (row,) = batch.slice(at, 1).to_pylist()
                first = first_lines[row["partition"]]
                found = [_with_file_line(reject, first) for reject in pickle.loads(row["rejects"])]
                dataset_files.write_rejects(folder, row["partition"], row["part"], found)
        return ()

    if counts.rejected.total():
        engine.collect(engine.map(frame.having("rejects", SCHEMA.names), task))


def check_limit(
    counts: RejectCounts, partitions: InputPartitions, allowed: float, unit: str, folder: str
) -> None:
    """Raises if too many rows of a split or of a class were rejected, or else logs examples."""
    first_lines, shown = partitions.first_lines(counts.line_counts), []
    for given, read in counts.read.items():
        examples = []
        for partition, reject in counts.examples[given]:
            file, line, reason, _ = _with_file_line(reject, first_lines[partition])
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
    for example in shown[:MAX_EXAMPLES]:
        log.warning("Rejected %s", example)


def _with_file_line(reject: Reject, first_line: int) -> Reject:
    return reject if reject.line is None else reject._replace(line=first_line + reject.line)
