"""Result files, and the account of the rows that went into them."""

import contextlib
import csv
import io
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.dataset import FieldInfo
from xdeepfm.pipelines.evaluation.quality.coverage import describe_gaps, gaps_at_scoring
from xdeepfm.pipelines.features.kinds.base import Counts
from xdeepfm.pipelines.readers.files import File, contains
from xdeepfm.pipelines.readers.records import Records

log = logging.getLogger(__name__)
EXAMPLES = 3
HEADER_BYTES = 2**20
INPUT_ROW = "input_row"  # a result's column, which counts from 1
LEFT_OUT = "data.sql does not put it out"  # a row's problem, which is no fault of the input


@dataclass
class Tally:
    rows: int = 0
    unread: int = 0
    lines: Counter[str] = field(default_factory=Counter)  # by file
    examples: list[tuple[str, int, str]] = field(default_factory=list)  # file, line and reason
    counts: dict[str, Counts] = field(default_factory=dict)  # by feature
    warnings: dict[str, str] = field(default_factory=dict)  # of the lookups, by cause
    left_out: int = 0
    unit: str = "line"  # what the examples count

    @classmethod
    def of(cls, url: str, records: Records, counts: dict[str, Counts] | None = None) -> "Tally":
        unread = sorted(row for row, reason in records.problems.items() if reason != LEFT_OUT)
        first, left_out = unread[:EXAMPLES], len(records.problems) - len(unread)
        return cls(
            len(records),
            len(unread),
            Counter({url: records.line_count}),
            [(url, 1 + int(records.lines[row]), records.problems[row]) for row in first],
            counts or {},
            left_out=left_out,
        )

    def extend(self, later: "Tally") -> None:
        self.rows, self.unread = self.rows + later.rows, self.unread + later.unread
        self.left_out += later.left_out
        self.examples += [(url, self.lines[url] + at, why) for url, at, why in later.examples]
        del self.examples[EXAMPLES:]
        self.lines.update(later.lines)
        self.warnings |= later.warnings
        for name, counts in later.counts.items():
            self.counts.setdefault(name, Counts()).add(counts)

    def judge(self, allowed: float, outcome: str = "have no probability") -> None:
        """Refuses too many unreadable rows, and warns of fewer."""
        examples = "".join(f"\n  {url} {self.unit} {at}: {why}" for url, at, why in self.examples)
        if self.unread > allowed * self.rows:
            raise UserError(
                f"{self.unread:,} of the {self.rows:,} rows cannot be read, and --max-rejected "
                f"allows a share of {allowed:g}. For example:{examples}"
            )
        if self.unread:
            log.warning(
                f"{self.unread:,} rows cannot be read, and {outcome}. For example:{examples}"
            )

    def describe_features(self, fields: Mapping[str, FieldInfo]) -> None:
        if unknown := +Counter({name: own.unknown for name, own in self.counts.items()}):
            counts = (f"{count:,} in {name}" for name, count in unknown.most_common(8))
            log.info("Unknown values: %s.", ", ".join(counts))
        gaps = gaps_at_scoring(fields, self.counts)
        for warning in [*self.warnings.values(), *describe_gaps(gaps, "in these rows")]:
            log.warning("%s", warning)
        absent = {name for name, own in self.counts.items() if own.missing >= own.rows > 0}
        if absent := absent - {gap.feature for gap in gaps}:
            log.warning("No row has a value for %s.", ", ".join(map(repr, sorted(absent))))


def result_format(url: str) -> str:
    if not url.lower().rstrip("/").endswith((".csv", ".parquet")):
        raise UserError(f"The result, {url}, must end in .csv or .parquet.")
    return url.lower().rstrip("/").rsplit(".", 1)[1]


def refuse_inputs(result: str, inputs: Sequence[File]) -> None:
    if any(contains(result, file) for file in inputs):
        raise UserError(f"{result} is also the input. Choose another name for the result.")


def refuse_other_file(url: str, config: Config) -> None:
    """Only an empty file or an earlier result may be replaced."""
    if storage.exists(url) and not _is_replaceable(url, [PROBABILITY, *config.tasks]):
        raise UserError(
            f"{url} is there already, and is not an earlier result. Move it, or choose another "
            "name."
        )


def _is_replaceable(url: str, predicted: list[str]) -> bool:
    """Whether its last columns are these, or its last is the probability."""
    if not storage.is_file(url):
        return False
    if storage.size(url) == 0:
        return True
    with storage.open_file(url) as file:
        if result_format(url) == "csv":
            header = file.readline(HEADER_BYTES).decode(errors="replace")
            names = header.rstrip("\r\n").split(",")
        else:
            try:
                names = pq.read_schema(file).names
            except pa.ArrowInvalid:
                return False
    return names[-1:] == [PROBABILITY] or names[-len(predicted) :] == predicted


def result_schema(config: Config, with_input_row: bool = False) -> pa.Schema:
    ids = [(INPUT_ROW, pa.int64())] if with_input_row else []
    ids += [(name, pa.string()) for name in config.data.ids]
    return pa.schema(ids + [(name, pa.float64()) for name in (PROBABILITY, *config.tasks)])


@contextlib.contextmanager
def result_writer(
    url: str, config: Config, with_input_row: bool = False
) -> Iterator[Callable[[pa.Table], None]]:
    """The file appears only if the block ends without an error."""
    schema = result_schema(config, with_input_row)
    with storage.create(url) as file:
        if result_format(url) == "parquet":
            with pq.ParquetWriter(file, schema) as writer:
                yield writer.write_table
            return

        def write(table: pa.Table) -> None:
            text = io.StringIO()
            columns = (_as_text(column).to_pylist() for column in table.columns)
            csv.writer(text, lineterminator="\n").writerows(zip(*columns, strict=True))
            file.write(text.getvalue().encode())

        write(pa.table([[name] for name in schema.names], schema.names))
        yield write


def _as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """A leading apostrophe keeps a spreadsheet from running an id as a formula."""
    if not pa.types.is_string(column.type):
        return column
    formula = pc.and_not(
        pc.match_substring_regex(column, r"^[=+\-@\t\r]"),
        pc.match_substring_regex(column, r"^[+-][0-9.]+$"),
    )
    return pc.if_else(formula, pc.binary_join_element_wise("'", column, ""), column)
