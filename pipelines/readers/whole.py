"""All of a source's columns, typed, for `data.sql` and for staging.

It takes two passes. `describe` gives each piece's schema, and the functions of schemas.py
make one of them. `read_whole` then gives each piece's rows in that schema.
"""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers import FORMATS, json_types, jsonl, sparse, text_types
from xdeepfm.pipelines.readers.columnar import Columnar
from xdeepfm.pipelines.readers.conversion import by_spelling, convert
from xdeepfm.pipelines.readers.delimited import Csv, read_rows
from xdeepfm.pipelines.readers.folders import folder_columns
from xdeepfm.pipelines.readers.layout import MAX_COLUMNS, find_layout
from xdeepfm.pipelines.readers.lines import read_lines
from xdeepfm.pipelines.readers.records import ColumnRequest, FileSplit, Records, simplify
from xdeepfm.pipelines.readers.runs import in_runs
from xdeepfm.pipelines.readers.schemas import FILE, Needs, Path, merge_schemas, spark_type

BATCH_BYTES = 2**22
JSON_BYTES = 2**20  # parsed at a time: as Python objects they are over ten times as large
SAMPLE_ROWS = 1000
UNREAD = "xdeepfm_unread"  # a column that marks the rows which cannot be read


@dataclass
class Description:
    schema: pa.Schema
    rows: int = 0  # those that can be read
    lines: int = 0
    # The others: each one's line from 0 within the piece, the reason, and its text.
    rejects: list[tuple[int, str, str]] = field(default_factory=list)


def describe(file_split: FileSplit, data: Data, needs: Needs) -> Description:
    """Text is read for this. Other formats have it in their metadata."""
    format = FORMATS[data.format]
    if isinstance(format, Columnar):
        found = _describe_columnar(format, file_split, data, needs)
    else:
        found = Description(pa.schema([]))
        for records, fields in _typed_runs(file_split, data, needs):
            found.schema = merge_schemas([found.schema, pa.schema(fields)], needs)
            found.rejects += [
                (found.lines + int(records.lines[row]), reason, records.show(row))
                for row, reason in sorted(records.problems.items())
            ]
            found.rows += len(records) - len(records.problems)
            found.lines += records.line_count
            if len(found.schema) > MAX_COLUMNS:
                raise UserError(f"{file_split.url} has over {MAX_COLUMNS:,} columns, the limit.")
    fields = [each.with_name(needs.spelling(each.name)) for each in found.schema]
    found.schema = pa.schema(fields, {FILE: file_split.url})
    return found


def read_whole(
    file_split: FileSplit, data: Data, needs: Needs, schema: pa.Schema, marked: bool = False
) -> Iterator[pa.RecordBatch]:
    """The rows that can be read, in `schema`: the final one of all the pieces.

    If `marked`, the others keep their places and any cells that can be read, and `UNREAD` is added.
    """
    format = FORMATS[data.format]
    if isinstance(format, Columnar):
        batches = _read_columnar(format, file_split, data, needs, schema)
        if marked:
            batches = (each.append_column(UNREAD, pa.repeat(False, len(each))) for each in batches)
    else:
        read = _read_json if isinstance(format, jsonl.JsonLines) else _read_text
        batches = (_placed(*run, marked) for run in read(file_split, data, needs, schema))
    return in_runs(batches, BATCH_BYTES)


def first_cells(
    file_split: FileSplit, data: Data, needs: Needs, names: Collection[str]
) -> Iterator[tuple[Path, Any]]:
    """Yields the cells of these simplified names in a piece's first rows, with their paths."""
    if isinstance(FORMATS[data.format], jsonl.JsonLines):
        for _, _, objects in itertools.islice(_json_runs(file_split, data, needs), 1):
            for path, owner, key in json_types.members_in(objects[:SAMPLE_ROWS]):
                if path[-1] in names:
                    yield path, owner[key]
        return
    for records in itertools.islice(_text_runs(file_split, data, needs), 1):
        for name, column in records.columns.items():
            if simplify(name) in names and pa.types.is_string(column.type):
                cells = column.filter(records.readable())[:SAMPLE_ROWS].to_pylist()
                yield from (((simplify(name),), cell) for cell in cells)


def _placed(
    records: Records, parsed: np.ndarray, batch: pa.RecordBatch, marked: bool
) -> pa.RecordBatch:
    """`batch` has the rows that were `parsed`, some of which may have had an odd cell."""
    readable = records.readable()
    if not marked:
        return batch if readable[parsed].all() else batch.filter(readable[parsed])
    rows = batch.take(pa.array(np.cumsum(parsed) - 1, mask=~parsed))
    return rows.append_column(UNREAD, pa.array(~readable))


def _usable(names: Sequence[str], needs: Needs, url: str) -> dict[str, int]:
    """The place of each column that has a name. Of two that share one, the second is left out."""
    places: dict[str, int] = {}
    for at, name in enumerate(names):
        if places.setdefault(simplify(name), at) != at and name and needs.is_mentioned(name):
            raise UserError(f"{url} has several columns named {name!r}. Rename all but one.")
    return {names[at]: at for key, at in places.items() if key}


def _describe_columnar(
    format: Columnar, file_split: FileSplit, data: Data, needs: Needs
) -> Description:
    with format.open(file_split, microseconds=True) as opened:
        fields = [pa.field(each.name, spark_type(each.type)) for each in opened.schema]
        cells = {name: pa.array([value], pa.string()) for name, value in opened.folders.items()}
        fields += _typed_fields(cells, data, needs)
        places = _usable([each.name for each in fields], needs, file_split.url)
        rows = opened.count_rows()
    return Description(pa.schema([fields[at] for at in places.values()]), rows, rows)


def _read_columnar(
    format: Columnar, file_split: FileSplit, data: Data, needs: Needs, schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    with format.open(file_split, microseconds=True) as opened:
        names = list(_usable([*opened.schema.names, *opened.folders], needs, file_split.url))
        for batch in opened.with_folders(names, BATCH_BYTES):
            # A name that is there twice is read twice, in the file's order.
            batch = batch.select([batch.schema.get_all_field_indices(name)[0] for name in names])
            yield _conform(batch, schema, set(opened.folders), data, file_split.url)


def _conform(
    batch: pa.RecordBatch, schema: pa.Schema, text: set[str], data: Data, url: str
) -> pa.RecordBatch:
    """`text` names the columns whose cells are still to be parsed."""
    present, fields = list(batch.schema), list(schema)
    columns, unparsed = [], []
    for wanted, at in zip(fields, by_spelling(present, fields), strict=True):
        if at is None:
            columns.append(pa.nulls(len(batch), wanted.type))
        elif present[at].name in text and not pa.types.is_nested(wanted.type):
            unparsed.append(len(columns))
            columns.append(batch.column(at))
        else:
            with _converting(url, f"column {wanted.name!r}"):
                columns.append(convert(batch.column(at), wanted.type))
    with _converting(url, "a value"):
        types = [fields[at].type for at in unparsed]
        parsed = text_types.parse([columns[at] for at in unparsed], types, data)
    for at, column in zip(unparsed, parsed, strict=True):
        columns[at] = column
    return pa.RecordBatch.from_arrays(columns, schema=schema)


@contextlib.contextmanager
def _converting(url: str, what: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(f"{url}: {what} does not fit the type found for it: {error}") from None


def _typed_runs(
    file_split: FileSplit, data: Data, needs: Needs
) -> Iterator[tuple[Records, list[pa.Field]]]:
    if isinstance(FORMATS[data.format], jsonl.JsonLines):
        for records, _, objects in _json_runs(file_split, data, needs):
            try:
                fields = json_types.fields_of(objects, (), data, needs)
            except UserError as error:
                raise UserError(f"{file_split.url}: {error}") from None
            yield records, [each for each in fields if each.name.strip()]
        return
    for records in _text_runs(file_split, data, needs):
        batch = _cleaned(records, needs)
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        yield records, _typed_fields(columns, data, needs)


def _typed_fields(columns: dict[str, pa.Array], data: Data, needs: Needs) -> list[pa.Field]:
    text = {name: column for name, column in columns.items() if pa.types.is_string(column.type)}
    are_ids = [needs.is_text((name,)) for name in text]
    types = dict(zip(text, text_types.types_of([*text.values()], are_ids, data), strict=True))
    return [pa.field(name, types.get(name, column.type)) for name, column in columns.items()]


def _read_text(
    file_split: FileSplit, data: Data, needs: Needs, schema: pa.Schema
) -> Iterator[tuple[Records, np.ndarray, pa.RecordBatch]]:
    for records in _text_runs(file_split, data, needs):
        parsed, batch = records.readable(), _cleaned(records, needs)
        yield records, parsed, _conform(batch, schema, set(records.columns), data, file_split.url)


def _cleaned(records: Records, needs: Needs) -> pa.RecordBatch:
    """Returns the rows that were parsed. An odd cell becomes null, and its row gets a problem."""
    batch, rows = pa.record_batch(records.columns), np.flatnonzero(records.readable())
    if records.problems:
        batch = batch.take(rows)
    for at, name in enumerate(batch.schema.names):
        cleaner = needs.cleaners.get((simplify(name),))
        if cleaner is None or not pa.types.is_string(batch[at].type):
            continue
        coded = batch[at].dictionary_encode(null_encoding="encode")
        cells, index, reasons = coded.dictionary.to_pylist(), coded.indices.to_numpy(), {}
        for place, cell in enumerate(cells):
            try:
                cells[place] = cleaner(cell)
            except ValueError as error:
                cells[place], reasons[place] = None, f"column {name!r}: {error}"
        for row in np.flatnonzero(np.isin(index, list(reasons))):
            records.problems.add([rows[row]], reasons[index[row]])
        batch = batch.set_column(at, name, pa.array(cells, pa.string()).take(index))
    return batch


def _text_runs(file_split: FileSplit, data: Data, needs: Needs) -> Iterator[Records]:
    format = FORMATS[data.format]
    if isinstance(format, Csv):
        layout = find_layout(file_split.url, data, _header_hints(data, needs))
        if layout is not None:
            places = _usable(layout.names, needs, file_split.url)
            if not places:
                raise UserError(
                    f"{file_split.url} has no header. List its columns in data.columns."
                )
            labelled = needs.labelled or simplify(data.label) in map(simplify, places)
            for records in read_rows(file_split, data, layout, places, labelled, BATCH_BYTES):
                yield _with_folders(records, file_split.url)
    else:  # libffm and libsvm make a column for any name of the right form
        names = sorted(name for name in needs.mentioned if re.fullmatch(sparse.COLUMN_NAME, name))
        wanted = ColumnRequest(dict.fromkeys(names, "the config"), data.label)
        for records in format.read(file_split, data, wanted, BATCH_BYTES):
            records.columns = dict(sorted(records.columns.items()))
            yield _with_folders(records, file_split.url)


def _with_folders(records: Records, url: str) -> Records:
    for name, value in folder_columns(url, records.columns).items():
        records.columns[name] = pa.repeat(pa.scalar(value, pa.string()), len(records))
    return records


def _header_hints(data: Data, needs: Needs) -> ColumnRequest:
    """The names by which a header is known: not those words of a query that a row may hold."""
    words = {"true", "false", *text_types.NOT_AVAILABLE}
    names = [name for name in needs.mentioned if name.lower() not in words and not name.isdigit()]
    if data.columns:  # a file has a header only if that has all of these
        names = [name for name in data.columns if needs.is_mentioned(name)] or data.columns
    if not needs.labelled:
        return ColumnRequest(
            {name: "the config" for name in names if name != data.label}, data.label
        )
    # With the label among them, no file is taken for one of rows to score, which lacks it.
    optional = frozenset({data.label}.difference(names))
    return ColumnRequest(dict.fromkeys([*names, data.label], "the config"), data.label, optional)


def _read_json(
    file_split: FileSplit, data: Data, needs: Needs, schema: pa.Schema
) -> Iterator[tuple[Records, np.ndarray, pa.RecordBatch]]:
    for records, parsed, objects in _json_runs(file_split, data, needs):
        with _converting(file_split.url, "a value"):
            columns = json_types.members_of(objects, list(schema), data)
        yield records, parsed, pa.RecordBatch.from_arrays(columns, schema=schema)


def _json_runs(
    file_split: FileSplit, data: Data, needs: Needs
) -> Iterator[tuple[Records, np.ndarray, list[json_types.Object]]]:
    """Yields rows with no columns, which of them were parsed, and the cleaned objects of those."""
    in_folders = bool(folder_columns(file_split.url))
    for lines in read_lines(file_split, data.encoding, JSON_BYTES):
        lines = lines.keep(lines.where(r"\S"))
        records, objects = lines.records(data.encoding), []
        for at, row in enumerate(jsonl.parse_objects(lines)):
            if row is None:
                if at == 0:
                    jsonl.refuse_documents(file_split.url, data.encoding)
                records.problems.add([at], jsonl.NOT_AN_OBJECT)
            elif json_types.is_too_deep(row):
                records.problems.add([at], f"nested over {jsonl.MAX_DEPTH} levels deep")
            elif at not in records.problems:
                objects.append(row | folder_columns(file_split.url, row) if in_folders else row)
        parsed = records.readable()
        cleaned = objects if needs.cleaners else []
        for at, row in zip(np.flatnonzero(parsed).tolist(), cleaned, strict=False):
            if reason := json_types.clean(row, needs):
                records.problems.add([at], reason)
        yield records, parsed, objects
