"""Delta tables: the live rows of the latest snapshot, in the table's own columns."""

import contextlib
import functools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.readers.columnar import Columnar, OpenFileSplit, fields_holding
from xdeepfm.pipelines.readers.conversion import convert
from xdeepfm.pipelines.readers.delta_log import DeltaFile, LogEntry, live_files
from xdeepfm.pipelines.readers.files import File
from xdeepfm.pipelines.readers.parquet import Parquet, RowGroups, open_parquet
from xdeepfm.pipelines.readers.records import FileSplit
from xdeepfm.pipelines.readers.structs import flat_names


@dataclass(frozen=True, kw_only=True)
class DeltaFileSplit(FileSplit):
    entry: LogEntry


class LiveRows(OpenFileSplit):
    def __init__(self, file: pq.ParquetFile, file_split: DeltaFileSplit) -> None:
        self.stored = RowGroups(file, file_split)
        self.schema = _schema(file_split.entry)
        self.sections = self.stored.sections
        self.folders = {}  # partition values come from the log, whatever the path says
        self.partition = dict(file_split.entry.partition)
        self.match = functools.partial(_match, file_split)
        first = self.stored.first_row()
        self.deleted = file_split.entry.deleted_rows()[first : first + self.stored.count_rows()]

    def count_rows(self) -> int:
        return self.stored.count_rows() - int(np.count_nonzero(self.deleted))

    def batches(self, names: Collection[str], size: int) -> Iterator[pa.RecordBatch]:
        fields = fields_holding(names, self.schema)
        stored_names = {
            field.name: self.stored.schema.field(at).name
            for field, at in zip(fields, self.match(list(self.stored.schema), fields), strict=True)
            if at is not None and field.name not in self.partition
        }
        for batch in self._live(self.stored.batches(stored_names.values(), size)):
            live = batch.select([])  # keeps the number of rows
            for field in fields:
                if field.name in stored_names:
                    column = convert(batch[stored_names[field.name]], field.type, self.match)
                else:  # null for a column that was added after the file was written
                    value = pa.scalar(self.partition.get(field.name), field.type)
                    column = pa.repeat(value, len(batch))
                live = live.append_column(field.name, column)
            yield live

    def _live(self, batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        done = 0
        for batch in batches:
            deleted = self.deleted[done : done + len(batch)]
            done += len(batch)
            if deleted.any():
                batch = batch.filter(~np.pad(deleted, (0, len(batch) - len(deleted))))
            yield batch


class Delta(Columnar):
    is_table = True

    def list_files(self, patterns: Sequence[str], key: str) -> list[File]:
        return list({file.url: file for url in patterns for file in live_files(url, key)}.values())

    def file_splits(self, file: File, data: Data) -> list[FileSplit]:
        assert isinstance(file, DeltaFile), "a table's files come from its own list_files"
        return [
            DeltaFileSplit(file_split.url, file_split.start, file_split.stop, entry=file.entry)
            for file_split in Parquet().file_splits(file, data)
        ]

    @contextlib.contextmanager
    def open(self, file_split: FileSplit, microseconds: bool = False) -> Iterator[OpenFileSplit]:
        assert isinstance(file_split, DeltaFileSplit), "a table's pieces come from `pieces`"
        with open_parquet(file_split.url, microseconds=True) as file:
            yield LiveRows(file, file_split)

    def column_names(self, url: str, data: Data, no_header: bool = False) -> list[str]:
        """`url` is the table's, and not that of one of its files."""
        return flat_names(_schema(live_files(url, "FILE")[0].entry))


def _schema(entry: LogEntry) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(entry.schema))


def _match(
    file_split: DeltaFileSplit, present: Sequence[pa.Field], wanted: Sequence[pa.Field]
) -> list[int | None]:
    """Column mapping: where a file has each of the table's columns, or of a struct's members."""

    def noted(fields: Sequence[pa.Field], key: bytes) -> list[str]:
        return [(field.metadata or {}).get(key, b"").decode() for field in fields]

    if file_split.entry.mapping == "id":
        found, sought = (
            noted(present, b"PARQUET:field_id"),
            noted(wanted, b"delta.columnMapping.id"),
        )
        if not any(found):
            raise UserError(
                f"{file_split.url} has no field ids, which its table's columnMapping needs."
            )
    elif file_split.entry.mapping == "name":
        found = [field.name for field in present]
        sought = noted(wanted, b"delta.columnMapping.physicalName")
    else:  # Delta's names ignore case
        found, sought = ([field.name.lower() for field in fields] for fields in (present, wanted))
    places = {key: at for at, key in enumerate(found)}
    return [places.get(key) for key in sought]
