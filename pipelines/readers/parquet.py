"""Parquet, with list, map and struct columns and `name=value` partition folders."""

import contextlib
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from xdeepfm.pipelines.readers.columnar import Columnar, OpenFileSplit, open_source
from xdeepfm.pipelines.readers.conversion import without_dictionaries
from xdeepfm.pipelines.readers.folders import folder_columns
from xdeepfm.pipelines.readers.records import FileSplit
from xdeepfm.pipelines.readers.runs import in_runs
from xdeepfm.pipelines.readers.structs import flat_names

COLUMN_BUFFER = 2**20  # bytes of each column that are fetched at a time
# Nothing in a file says how large a row is once it is decoded, so few are decoded at a time.
FIRST_STEP_ROWS = 32
MAX_STEP_ROWS = 1024


@contextlib.contextmanager
def open_parquet(url: str, microseconds: bool = False) -> Iterator[pq.ParquetFile]:
    """Spark's INT96 timestamps can lie beyond the years that nanoseconds reach."""
    with open_source(url, "Parquet") as source:
        yield pq.ParquetFile(
            source,
            buffer_size=COLUMN_BUFFER,
            pre_buffer=False,  # which would hold whole row groups
            coerce_int96_timestamp_unit="us" if microseconds else None,
        )


class RowGroups(OpenFileSplit):
    def __init__(self, file: pq.ParquetFile, file_split: FileSplit) -> None:
        self.file = file
        self.schema = file.schema_arrow
        self.sections = file.num_row_groups
        self.folders = folder_columns(
            file_split.url, [*self.schema.names, *flat_names(self.schema)]
        )
        self.groups = range(file_split.start, file_split.stop or self.sections)

    def count_rows(self) -> int:
        return self._rows_in(self.groups)

    def first_row(self) -> int:
        return self._rows_in(range(self.groups.start))

    def batches(self, names: Collection[str], size: int) -> Iterator[pa.RecordBatch]:
        return in_runs(self._steps(sorted(names), size), size)

    def _rows_in(self, groups: range) -> int:
        return sum(self.file.metadata.row_group(group).num_rows for group in groups)

    def _steps(self, names: list[str], size: int) -> Iterator[pa.RecordBatch]:
        """Each step's length follows from the size of the rows before it."""
        if not self.groups:
            return
        decoded = None
        for batch in self.file.iter_batches(FIRST_STEP_ROWS, self.groups, names, use_threads=False):
            if decoded is None:
                decoded = pa.schema(without_dictionaries(pa.struct(batch.schema)))
                has_dictionaries = decoded != batch.schema
            if has_dictionaries:
                batch = batch.cast(decoded)
            fitting = len(batch) * size // (4 * batch.get_total_buffer_size() + 1)
            self.file.reader.set_batch_size(min(max(fitting, 1), MAX_STEP_ROWS))
            yield batch


class Parquet(Columnar):
    suffixes = ("parquet",)
    magic = b"PAR1"

    @contextlib.contextmanager
    def open(self, file_split: FileSplit, microseconds: bool = False) -> Iterator[OpenFileSplit]:
        if type(file_split) is not FileSplit:
            raise TypeError(f"{file_split.url} is part of a table, and must be read in its format.")
        with open_parquet(file_split.url, microseconds) as file:
            yield RowGroups(file, file_split)
