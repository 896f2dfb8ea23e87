"""Scores files of raw rows, a run of rows at a time."""

import contextlib
import csv
import io
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import reading, storage
from xdeepfm.pipelines.features.cells import Source, as_strings, single
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.metrics import sigmoid
from xdeepfm.pipelines.reading.files import list_files
from xdeepfm.pipelines.reading.records import Piece, Records, Wanted
from xdeepfm.pipelines.scoring.model import Model

log = logging.getLogger(__name__)
RUN_BYTES = 2**23


def result_schema(data: Data) -> pa.Schema:
    return pa.schema([*((name, pa.string()) for name in data.ids), ("probability", pa.float64())])


def read_piece(model: Model, piece: Piece) -> Iterator[tuple[Records, Data]]:
    """A file's name decides its format where it can: a model may score any of them."""
    data = model.data_for(reading.format_of(piece.url) or model.config.data.format)
    wanted = Wanted(
        Encoder(data, model.config.features).columns() | dict.fromkeys(data.ids, "data.ids"),
        data.label,
    )
    return ((records, data) for records in reading.read(piece, data, wanted, RUN_BYTES))


def score(model: Model, records: Records, data: Data) -> pa.Table:
    """One row for each of the records. One that cannot be read has no probability."""
    ids = [
        as_strings(single(records.columns[name], Source(name, data, records.problems))[0], name)
        for name in data.ids
    ]
    logits = model.logits(model.encode(records, data))
    probabilities, readable = np.zeros(len(records)), records.readable()
    probabilities[readable] = sigmoid(logits)
    return pa.table([*ids, pa.array(probabilities, mask=~readable)], result_schema(data))


def predict(model_url: str, source: str, result: str, max_rejected: float | None = None) -> None:
    if not result.lower().endswith((".csv", ".parquet")):
        raise UserError(f"The result, {result}, must end in .csv or .parquet.")
    files = list_files([source], "INPUT")
    if storage.absolute(result) in (file.url for file in files):
        raise UserError(f"{result} is also the input. Choose another name for the result.")
    model = Model(model_url)
    allowed = model.config.data.max_rejected if max_rejected is None else max_rejected
    rows, unread = 0, 0
    examples: list[str] = []
    filled: Counter[str] = Counter()
    with (
        storage.create(result) as output,
        _writer(output, result, result_schema(model.config.data)) as write,
    ):
        for file in files:
            line = 1
            for records, data in read_piece(model, Piece(file.url)):
                write(score(model, records, data))
                for name, column in records.columns.items():
                    filled[name] += len(column) - column.null_count
                for row in sorted(records.problems)[: 3 - len(examples)]:
                    examples.append(
                        f"\n  {file.url} line {line + records.lines[row]}: {records.problems[row]}"
                    )
                rows, unread, line = (
                    rows + len(records),
                    unread + len(records.problems),
                    line + records.line_count,
                )
        if unread > allowed * rows:
            raise UserError(
                f"{unread:,} of the {rows:,} rows cannot be read, and --max-rejected allows a "
                f"share of {allowed:g}. For example:{''.join(examples)}"
            )
    if unread:
        log.warning(
            f"{unread:,} rows cannot be read, and have no probability. For "
            f"example:{''.join(examples)}"
        )
    if rows and (absent := [name for name, count in filled.items() if not count]):
        log.warning("No row has a value for %s.", ", ".join(map(repr, absent)))
    if model.unknown:
        log.info(
            "Unknown values: %s.",
            ", ".join(f"{count:,} in {name}" for name, count in model.unknown.most_common(8)),
        )
    log.info(f"Wrote {rows:,} rows to {result}")


@contextlib.contextmanager
def _writer(file: IO[bytes], name: str, schema: pa.Schema) -> Iterator[Callable[[pa.Table], None]]:
    if name.lower().endswith(".parquet"):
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
