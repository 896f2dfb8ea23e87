"""Reads all of a file's columns with types, for `data.sql`, staging and side tables.

The rows come from the usual readers, in two passes. `inspect` finds each file split's schema, and
schemas.py merges those. `read` then yields each split's rows in the merged schema.
"""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers import FORMATS, jsonl, sparse, text_types
from xdeepfm.pipelines.readers.arrow_types import convert, match_by_name
from xdeepfm.pipelines.readers.columnar import Columnar
from xdeepfm.pipelines.readers.delimited import Csv
from xdeepfm.pipelines.readers.layout import MAX_COLUMNS
from xdeepfm.pipelines.readers.records import (
    ColumnRequest,
    FileSplit,
    Records,
    folder_columns,
    rebatch,
    simplify,
)
from xdeepfm.pipelines.readers.schemas import (
    FILE_KEY,
    ColumnHints,
    ColumnPath,
    merge_schemas,
    spark_type,
)
from xdeepfm.pipelines.readers.text_types import JsonObject

BATCH_BYTES = 2**22
JSON_BYTES = 2**20  # parsed at a time, since Python objects take over ten times as much memory
SAMPLE_ROWS = 1000
UNREADABLE = "xdeepfm_unread"  # the column that marks rejected rows


@dataclass
class Inspection:
    """What the first pass finds in one file split."""

    schema: pa.Schema
    rows: int = 0  # not counting rejected rows
    lines: int = 0
    # Each rejected row's line (from 0 within the split), the reason, and the row's text.
    rejects: list[tuple[int, str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class TypedReader:
    """Reads one file split."""

    file_split: FileSplit
    data: Data
    hints: ColumnHints

    def inspect(self) -> Inspection:
        """Reads a text file in full, and only the metadata of a columnar file."""
        format = FORMATS[self.data.format]
        found = self._inspect_columnar(format) if isinstance(format, Columnar) else self._inspect()
        fields = [each.with_name(self.hints.spelling(each.name)) for each in found.schema]
        found.schema = pa.schema(fields, {FILE_KEY: self.file_split.url})
        return found

    def read(self, schema: pa.Schema, keep_rejected: bool = False) -> Iterator[pa.RecordBatch]:
        """Yields the rows in `schema`, which is the final schema of the whole source.

        With `keep_rejected`, a rejected row keeps its place and its readable cells, and the
        column `UNREADABLE` marks it.
        """
        format = FORMATS[self.data.format]
        if isinstance(format, Columnar):
            batches = self._read_columnar(format, schema, keep_rejected)
        else:
            batches = (self._typed(each, schema, keep_rejected) for each in self._text_batches())
        return rebatch(batches, BATCH_BYTES)

    def first_cells(self, names: Collection[str]) -> Iterator[tuple[ColumnPath, Any]]:
        """Yields the path and value of each cell with one of these simplified names, at any depth.

        Only the first rows of a text file are read.
        """
        for batch in itertools.islice(self._text_batches(), 1):
            yield from (pair for pair in batch.first_cells() if pair[0][-1] in names)

    def _inspect(self) -> Inspection:
        url, found = self.file_split.url, Inspection(pa.schema([]))
        for batch in self._text_batches():
            try:
                schema = pa.schema(batch.infer_fields())
            except UserError as error:
                raise UserError(f"{url}: {error}") from None
            found.schema, records = merge_schemas([found.schema, schema], self.hints), batch.records
            found.rejects += [
                (found.lines + int(records.lines[row]), reason, records.show(row))
                for row, reason in sorted(records.problems.items())
            ]
            found.rows += len(records) - len(records.problems)
            found.lines += records.line_count
            if len(found.schema) > MAX_COLUMNS:
                raise UserError(f"{url} has over {MAX_COLUMNS:,} columns, the limit.")
        return found

    def _typed(
        self, batch: "_FlatBatch | _JsonBatch", schema: pa.Schema, keep_rejected: bool
    ) -> pa.RecordBatch:
        with _naming_misfit(self.file_split.url):
            rows = batch.typed(schema)
        readable, parsed = batch.records.readable(), batch.parsed
        if not keep_rejected:
            return rows if readable[parsed].all() else rows.filter(readable[parsed])
        rows = rows.take(pa.array(np.cumsum(parsed) - 1, mask=~parsed))
        return rows.append_column(UNREADABLE, pa.array(~readable))

    def _text_batches(self) -> Iterator["_FlatBatch | _JsonBatch"]:
        if isinstance(FORMATS[self.data.format], jsonl.JsonLines):
            for records, objects in jsonl.read_objects(self.file_split, self.data, JSON_BYTES):
                yield _JsonBatch(records, objects, self)
        else:
            yield from (_FlatBatch(records, self) for records in self._flat_records())

    def _flat_records(self) -> Iterator[Records]:
        format, data = FORMATS[self.data.format], self.data
        if isinstance(format, Csv):
            wanted = replace(self._header_request(), select=self._header_columns)
            yield from format.read_text(self.file_split, data, wanted, BATCH_BYTES)
            return
        # libffm and libsvm have a column for any name of the right form.
        names = sorted(n for n in self.hints.mentioned if re.fullmatch(sparse.COLUMN_NAME, n))
        wanted = ColumnRequest(dict.fromkeys(names, "the config"), data.label)
        for records in format.read(self.file_split, data, wanted, BATCH_BYTES):
            records.columns = dict(sorted(records.columns.items()))
            yield records

    def _header_columns(self, header: Sequence[str]) -> dict[str, int]:
        if indices := self._distinct_columns(header):
            return indices
        raise UserError(f"{self.file_split.url} has no header. List its columns in data.columns.")

    def _header_request(self) -> ColumnRequest:
        """Returns the names that identify a CSV header, leaving out words that a cell may hold."""
        data, hints, words = self.data, self.hints, {"true", "false", *text_types.NOT_AVAILABLE}
        names = [n for n in hints.mentioned if n.lower() not in words and not n.isdigit()]
        if data.columns:  # a line counts as a header only if it has all of these
            names = [name for name in data.columns if hints.is_mentioned(name)] or data.columns
        if not hints.labelled:
            return ColumnRequest({n: "the config" for n in names if n != data.label}, data.label)
        # Requesting the label keeps the file from being read as unlabelled rows to score.
        optional = frozenset({data.label}.difference(names))
        required = dict.fromkeys([*names, data.label], "the config")
        return ColumnRequest(required, data.label, optional)

    def _distinct_columns(self, names: Sequence[str]) -> dict[str, int]:
        """Returns the index of each named column. A name that repeats keeps its first column."""
        indices: dict[str, int] = {}
        for at, name in enumerate(names):
            is_repeat = indices.setdefault(simplify(name), at) != at
            if is_repeat and name and self.hints.is_mentioned(name):
                raise UserError(
                    f"{self.file_split.url} has several columns named {name!r}. Rename all but one."
                )
        return {names[at]: at for key, at in indices.items() if key}

    def _inspect_columnar(self, format: Columnar) -> Inspection:
        with format.open(self.file_split, microseconds=True) as reader:
            fields = [pa.field(each.name, spark_type(each.type)) for each in reader.schema]
            cells = {name: pa.array([value], pa.string()) for name, value in reader.folders.items()}
            fields += _infer_fields(cells, self.data, self.hints)
            indices = self._distinct_columns([each.name for each in fields])
            rows = reader.count_rows()
        return Inspection(pa.schema([fields[at] for at in indices.values()]), rows, rows)

    def _read_columnar(
        self, format: Columnar, schema: pa.Schema, keep_rejected: bool
    ) -> Iterator[pa.RecordBatch]:
        url = self.file_split.url
        with format.open(self.file_split, microseconds=True) as reader:
            names = list(self._distinct_columns([*reader.schema.names, *reader.folders]))
            for batch in reader.batches(names, BATCH_BYTES):
                # Arrow reads every column of a repeated name, in the file's order.
                batch = batch.select([batch.schema.get_all_field_indices(n)[0] for n in names])
                with _naming_misfit(url):
                    batch = _conform(batch, schema, reader.folders, self.data, url)
                if keep_rejected:
                    batch = batch.append_column(UNREADABLE, pa.repeat(False, len(batch)))
                yield batch


class _FlatBatch:
    """Rows of CSV, libffm or libsvm, with their partition folders, after the hints' cleaners.

    `parsed` marks the records that the reader accepted. A cleaner may reject more of them.
    """

    def __init__(self, records: Records, reader: TypedReader) -> None:
        self.records, self.parsed, self.reader = records, records.readable(), reader
        for name, value in folder_columns(reader.file_split.url, records.columns).items():
            records.columns[name] = pa.repeat(pa.scalar(value, pa.string()), len(records))
        self.rows = pa.record_batch(records.columns)
        if records.problems:
            self.rows = self.rows.take(np.flatnonzero(self.parsed))
        for at, name in enumerate(self.rows.schema.names):
            if (simplify(name),) in reader.hints.cleaners and self.rows[at].type == pa.string():
                self.rows = self.rows.set_column(at, name, self._cleaned(name, self.rows[at]))

    def infer_fields(self) -> list[pa.Field]:
        columns = dict(zip(self.rows.schema.names, self.rows.columns, strict=True))
        return _infer_fields(columns, self.reader.data, self.reader.hints)

    def typed(self, schema: pa.Schema) -> pa.RecordBatch:
        reader = self.reader
        return _conform(self.rows, schema, self.records.columns, reader.data, reader.file_split.url)

    def first_cells(self) -> Iterator[tuple[ColumnPath, Any]]:
        for name, column in zip(self.rows.schema.names, self.rows.columns, strict=True):
            if pa.types.is_string(column.type):
                yield from (((simplify(name),), cell) for cell in column[:SAMPLE_ROWS].to_pylist())

    def _cleaned(self, name: str, column: pa.Array) -> pa.Array:
        """Cleans each distinct cell once. A cell that fails becomes null, and rejects its row."""
        clean = self.reader.hints.cleaners[simplify(name),]
        coded = column.dictionary_encode(null_encoding="encode")
        cells, codes, reasons = coded.dictionary.to_pylist(), coded.indices.to_numpy(), {}
        for code, cell in enumerate(cells):
            try:
                cells[code] = clean(cell)
            except ValueError as error:
                cells[code], reasons[code] = None, f"column {name!r}: {error}"
        record_of = np.flatnonzero(self.parsed)
        for row in np.flatnonzero(np.isin(codes, list(reasons))):
            self.records.problems.add([record_of[row]], reasons[codes[row]])
        return pa.array(cells, pa.string()).take(codes)


class _JsonBatch:
    """The counterpart of `_FlatBatch` for JSON Lines, whose rows keep their nesting."""

    def __init__(
        self, records: Records, objects: Sequence[JsonObject | None], reader: TypedReader
    ) -> None:
        self.records, self.data, self.hints = records, reader.data, reader.hints
        too_deep = (at for at, row in enumerate(objects) if row and _is_too_deep(row))
        records.problems.add(too_deep, f"nested over {jsonl.MAX_DEPTH} levels deep")
        self.parsed, url = records.readable(), reader.file_split.url
        indices = np.flatnonzero(self.parsed).tolist()
        self.rows = [objects[at] or {} for at in indices]
        if folder_columns(url):
            self.rows = [row | folder_columns(url, row) for row in self.rows]
        if self.hints.cleaners:
            for at, row in zip(indices, self.rows, strict=True):
                self._clean(at, row)

    def infer_fields(self) -> list[pa.Field]:
        fields = text_types.infer_json_fields(self.rows, (), self.data, self.hints)
        return [each for each in fields if each.name.strip()]

    def typed(self, schema: pa.Schema) -> pa.RecordBatch:
        columns = text_types.parse_json(self.rows, list(schema), self.data)
        return pa.RecordBatch.from_arrays(columns, schema=schema)

    def first_cells(self) -> Iterator[tuple[ColumnPath, Any]]:
        return ((path, parent[key]) for path, parent, key in _walk(self.rows[:SAMPLE_ROWS]))

    def _clean(self, at: int, row: JsonObject) -> None:
        for path, parent, key in _walk(row):
            if clean := self.hints.cleaners.get(path):
                try:
                    parent[key] = clean(parent[key])
                except ValueError as error:
                    parent[key] = None
                    self.records.problems.add([at], f"column {'.'.join(path)!r}: {error}")


def _is_too_deep(row: JsonObject) -> bool:
    level: list[Any] = [row]
    for _ in range(jsonl.MAX_DEPTH):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) is dict or type(inner) is list
        ]
        if not level:
            return False
    return True


def _walk(value: Any, path: ColumnPath = ()) -> Iterator[tuple[ColumnPath, JsonObject, str]]:
    """Yields the simplified path, the parent object and the key of every member, at any depth."""
    if type(value) is list:
        for item in value:
            yield from _walk(item, path)
    elif type(value) is dict:
        for key in value:
            inner = (*path, simplify(key))
            yield inner, value, key
            if type(value[key]) is dict or type(value[key]) is list:
                yield from _walk(value[key], inner)


def _infer_fields(columns: dict[str, pa.Array], data: Data, hints: ColumnHints) -> list[pa.Field]:
    text = {name: column for name, column in columns.items() if pa.types.is_string(column.type)}
    are_ids = [hints.is_id((name,)) for name in text]
    types = dict(zip(text, text_types.infer_types([*text.values()], are_ids, data), strict=True))
    return [pa.field(name, types.get(name, column.type)) for name, column in columns.items()]


def _conform(
    batch: pa.RecordBatch, schema: pa.Schema, text: Collection[str], data: Data, url: str
) -> pa.RecordBatch:
    """Converts a batch to the schema. `text` names the columns whose cells must be parsed."""
    present, fields = list(batch.schema), list(schema)
    columns, unparsed = [], []
    for wanted, at in zip(fields, match_by_name(present, fields), strict=True):
        if at is None:
            columns.append(pa.nulls(len(batch), wanted.type))
        elif present[at].name in text and not pa.types.is_nested(wanted.type):
            unparsed.append(len(columns))
            columns.append(batch.column(at))
        else:
            with _naming_misfit(url, f"column {wanted.name!r}"):
                columns.append(convert(batch.column(at), wanted.type))
    types = [fields[at].type for at in unparsed]
    parsed = text_types.parse_text([columns[at] for at in unparsed], types, data)
    for at, column in zip(unparsed, parsed, strict=True):
        columns[at] = column
    return pa.RecordBatch.from_arrays(columns, schema=schema)


@contextlib.contextmanager
def _naming_misfit(url: str, what: str = "a value") -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(f"{url}: {what} does not fit the type found for it: {error}") from None
