"""ORC, with list, map and struct columns and `name=value` partition folders."""

import contextlib
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.orc

from xdeepfm.configs.errors import JobError
from xdeepfm.pipelines.readers.columnar import Columnar, OpenFileSplit, fields_holding, open_source
from xdeepfm.pipelines.readers.folders import folder_columns
from xdeepfm.pipelines.readers.records import FileSplit
from xdeepfm.pipelines.readers.runs import RUN_ROWS, in_runs
from xdeepfm.pipelines.readers.structs import flat_names

STEP_ROWS = 512  # decoded at a time: few, since nothing says how large a row will be
LEAST_PYARROW = 27  # an earlier one decodes a whole stripe at once


class Stripes(OpenFileSplit):
    def __init__(self, file: pyarrow.orc.ORCFile, file_split: FileSplit) -> None:
        self.file = file
        self.schema = file.schema
        self.sections = file.nstripes
        self.folders = folder_columns(
            file_split.url, [*self.schema.names, *flat_names(self.schema)]
        )
        self.stripes = range(file_split.start, file_split.stop or self.sections)

    def count_rows(self) -> int:
        if len(self.stripes) == self.sections:
            return self.file.nrows
        return sum(map(len, self.file.iter_batches(RUN_ROWS, self.stripes, columns=[])))

    def batches(self, names: Collection[str], size: int) -> Iterator[pa.RecordBatch]:
        columns = [field.name for field in fields_holding(names, self.schema)]
        return in_runs(self.file.iter_batches(STEP_ROWS, self.stripes, columns), size)


class Orc(Columnar):
    suffixes = ("orc",)
    magic = b"ORC"

    @contextlib.contextmanager
    def open(self, file_split: FileSplit, microseconds: bool = False) -> Iterator[OpenFileSplit]:
        if pa.cpp_version_info.major < LEAST_PYARROW:
            raise JobError(
                f"Reading ORC needs pyarrow {LEAST_PYARROW} or later, and this is {pa.__version__}."
            )
        with open_source(file_split.url, "ORC") as source:
            yield Stripes(pyarrow.orc.ORCFile(source), file_split)
