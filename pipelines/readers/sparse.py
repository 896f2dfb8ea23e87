"""Reads libffm (`label field:index:value ...`) and libsvm or libfm (`label index:value ...`).

Column `3` is field 3 in libffm, and a row's third entry in libsvm. `index_7` is the entry whose
index is 7, `all` is every entry, and `id` is what follows a `%` or `#`.
"""

import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers.base import TextFormat
from xdeepfm.pipelines.readers.lines import Lines, lines_for_names, matches, read_lines
from xdeepfm.pipelines.readers.records import ColumnRequest, FileSplit, Records

COLUMN_NAME = r"[0-9]{1,9}|index_.+|all|id|qid"
MAX_INDEX_COLUMNS = 200  # with more indexes, `init` makes one bag of them all


@dataclass
class Entries:
    """The entries of a batch of rows, in order. Each array has one item for each entry."""

    rows: np.ndarray
    fields: np.ndarray
    indexes: pa.Array
    values: pa.Array

    def column(self, name: str, row_count: int) -> pa.Array:
        if name == "all":
            chosen = np.arange(len(self.rows))
        elif name.isdigit():
            chosen = np.flatnonzero(self.fields == int(name))
        else:
            chosen = np.flatnonzero(pc.equal(self.indexes, name.removeprefix("index_")))
        offsets = np.searchsorted(self.rows[chosen], np.arange(row_count + 1)).astype(np.int32)
        taken = pa.array(chosen, pa.int64())
        return pa.MapArray.from_arrays(offsets, self.indexes.take(taken), self.values.take(taken))


class Sparse(TextFormat):
    """A format whose lines are a label and then entries that are separated by spaces."""

    entry_shape: str  # for messages
    entry_pattern: str

    @abstractmethod
    def fields(self, parts: pa.StructArray, rows: np.ndarray) -> np.ndarray:
        """Returns each entry's field number, given its row and the groups of `entry_pattern`."""

    @abstractmethod
    def entry_columns(self, records: Records, entries: Entries) -> list[str]:
        """Returns the names of the columns that `init` makes of these entries."""

    def names_in_text(self, url: str, data: Data, no_header: bool) -> list[str]:
        records, entries = self.parse(lines_for_names(url, data.encoding), data)
        query = ["qid"] if records.columns["qid"].null_count < len(records) else []
        return [data.label, *query, *self.entry_columns(records, entries)]

    def read_text(
        self, file_split: FileSplit, data: Data, wanted: ColumnRequest, size: int
    ) -> Iterator[Records]:
        names = {name for name in wanted.required if re.fullmatch(COLUMN_NAME, name)}
        for name, key in wanted.required.items():
            if name not in (data.label, *names, *wanted.optional):
                raise UserError(
                    f"{data.format} has no column {name!r}, which {key} needs. Its columns are "
                    "field numbers, index_N, all, id and qid: set `column: 3`, for example."
                )
        for lines in read_lines(file_split, data.encoding, size):
            records, entries = self.parse(lines, data)
            for name in names - records.columns.keys():
                records.columns[name] = entries.column(name, len(records))
            yield records

    def parse(self, lines: Lines, data: Data) -> tuple[Records, Entries]:
        """Returns rows with the columns `label`, `id` and `qid`, and their entries.

        A row to be scored may start with an entry, and then has no label.
        """
        lines = lines.keep(matches(lines.raw, r"^\s*[^\s#]"))
        records = lines.records(data.encoding)
        sections = pc.extract_regex(lines.raw, r"^\s*(?P<body>[^%#]*)[%#]?(?P<id>.*)\n$")
        words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(sections.field("body")))
        first = pc.list_element(words, 0)
        has_label = ~matches(first, ":")
        is_entry = np.ones(len(words.values), bool)
        is_entry[words.offsets.to_numpy()[:-1][has_label]] = False
        rows = pc.list_parent_indices(words).to_numpy()[is_entry]
        tokens = words.values.filter(is_entry)
        is_query = pc.starts_with(tokens, "qid:").to_numpy(zero_copy_only=False)
        query = np.full(len(records), -1)
        query[rows[is_query]] = np.flatnonzero(is_query)
        records.columns = {
            data.label: pc.if_else(has_label, first, None),
            "id": sections.field("id"),
            "qid": pc.utf8_slice_codeunits(tokens.take(pa.array(query, mask=query < 0)), 4),
        }
        parts = pc.extract_regex(tokens, self.entry_pattern)
        valid = parts.is_valid().to_numpy(zero_copy_only=False)
        for at in np.flatnonzero(~valid & ~is_query):
            reason = f"{tokens[at].as_py()[:40]!r} is not {self.entry_shape}"
            records.problems.add([rows[at]], reason)
        valid &= ~is_query
        parts, rows = parts.filter(valid), rows[valid]
        fields = self.fields(parts, rows)
        return records, Entries(rows, fields, parts.field("index"), parts.field("value"))


class Libffm(Sparse):
    suffixes = ("libffm", "ffm")
    first_line = r"([-+.\d]+\s+)?(qid:\S+\s+)?\d+:[^\s:]+:[-+.\de]+(\s|$)"
    entry_shape = "field:index:value"
    entry_pattern = r"^0*(?P<field>\d{1,9}):(?P<index>[^:]+):(?P<value>[^:]+)$"

    def fields(self, parts: pa.StructArray, rows: np.ndarray) -> np.ndarray:
        return parts.field("field").cast(pa.int64()).to_numpy()

    def entry_columns(self, records: Records, entries: Entries) -> list[str]:
        return list(map(str, np.unique(entries.fields)))


class Libsvm(Sparse):
    suffixes = ("libsvm", "libfm", "svm")
    first_line = r"[-+.\d]+\s+(qid|\d+):[-+.\de]+(\s|$)"
    entry_shape = "index:value"
    entry_pattern = r"^(?P<index>[^:]+):(?P<value>[^:]+)$"

    def fields(self, parts: pa.StructArray, rows: np.ndarray) -> np.ndarray:
        return np.arange(len(rows)) - np.searchsorted(rows, rows) + 1

    def entry_columns(self, records: Records, entries: Entries) -> list[str]:
        """Names columns by position if all rows have equally many entries, each of value 1."""
        sizes = np.bincount(entries.rows, minlength=len(records))[records.readable()]
        if len(set(sizes)) == 1 and set(entries.values.to_pylist()) <= {"1", "1.0"}:
            return list(map(str, np.unique(entries.fields)))
        indexes = entries.indexes.unique().to_pylist()
        if len(indexes) > MAX_INDEX_COLUMNS:
            return ["all"]
        return [f"index_{index}" for index in indexes]

    def list_kind(self, name: str) -> str:
        return "numeric" if name.startswith("index_") else "categorical"
