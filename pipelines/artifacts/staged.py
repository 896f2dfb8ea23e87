"""Staged rows: those of a table, a DataFrame or a query, written once as Parquet.

Later passes read them as they read any files. They can always be made again from their source.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.readers.files import File
from xdeepfm.pipelines.storage import ownership, stores

FORMAT = ManifestFormat("staged", 1)
ROW_HASH = "xdeepfm_row_hash"  # a column


@dataclass
class StagedRows:
    source: str  # its name, for messages
    stamp: str  # of that name and the rows' content, whatever their order
    rows: int
    size: int  # an estimate of their bytes, also from the content alone
    columns: list[str]  # those that are kept
    # With `data.sql`: the rows that the query was given, and those that could not be read for it.
    before_sql: int | None = None
    rejected_before_sql: int = 0
    file_sizes: dict[str, int] = field(default_factory=dict)  # by name
    all_columns: list[str] = field(default_factory=list)  # that the source has

    @classmethod
    def read(cls, folder: str) -> "StagedRows | None":
        """Returns None if any of the files is gone or cut short, so that they are staged again."""
        content = FORMAT.read(folder)
        if content is None:
            return None
        found = {name: it["size"] for name, it in storage.entries(*stores.locate(folder), folder)}
        rows = cls(**content)
        return rows if rows.file_sizes.items() <= found.items() else None

    def publish(self, folder: str) -> None:
        FORMAT.write(folder, dataclasses.asdict(self))

    def files(self, folder: str) -> list[File]:
        sizes = sorted(self.file_sizes.items())
        return [File(storage.join(folder, name), size, self.stamp) for name, size in sizes]


def folder_for(parent: str, name: str) -> str:
    """`parent` is a dataset or a registry, and `name` a split or a date."""
    return storage.absolute(storage.join(parent, layouts.STAGED_NAME, name))


def write_part(folder: str, number: int, batches: Iterator[pa.RecordBatch]) -> tuple[str, int]:
    """Returns the file's name and size."""
    name, first = f"part-{number:05}.parquet", next(batches)
    with storage.create(storage.join(folder, name)) as file:
        with pq.ParquetWriter(file, first.schema, compression="lz4") as writer:
            for batch in itertools.chain([first], batches):
                writer.write_batch(batch)
        return name, file.tell()


def remove(folder: str) -> None:
    ownership.remove(folder, layouts.STAGED_ROWS)


def remove_all(parent: str, but: Iterable[str] = ()) -> None:
    kept = set(but)
    folder = storage.join(parent, layouts.STAGED_NAME)
    ownership.remove(folder, layouts.STAGED_SETS, lambda path: path.split("/")[0] in kept)
