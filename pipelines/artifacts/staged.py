"""Writes, reads and removes staged rows: the Parquet copy of a table's or a query's rows."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.storage import File, ownership, stores

STAGED_FORMAT = ManifestFormat("staged", 1, stored_keys={"fingerprint": "stamp"})
ROW_HASH = "xdeepfm_row_hash"  # the name of a column of staged rows


@dataclass
class StagedRows:
    """The rows of a table, a DataFrame or a query, written once as Parquet.

    Later passes read them like any other files. They can always be staged again from their source.
    """

    source: str  # the source's name, for messages
    fingerprint: str  # covers that name and the content of the rows, but not their order
    rows: int
    size: int  # an estimate in bytes, which also depends only on the content
    columns: list[str]  # the columns that were staged
    before_sql: int | None = None  # with `data.sql`: how many rows the query was given
    rejected_before_sql: int = 0  # and how many more could not be read
    file_sizes: dict[str, int] = field(default_factory=dict)  # by file name
    all_columns: list[str] = field(default_factory=list)  # every column of the source

    @classmethod
    def read(cls, folder: str) -> "StagedRows | None":
        """Returns None if any file is missing or truncated, so that the rows are staged again."""
        content = STAGED_FORMAT.read(folder)
        if content is None:
            return None
        entries = storage.entries(*stores.locate(folder), folder)
        sizes = {name: details["size"] for name, details in entries}
        rows = cls(**content)
        return rows if rows.file_sizes.items() <= sizes.items() else None

    def publish(self, folder: str) -> None:
        STAGED_FORMAT.write(folder, dataclasses.asdict(self))

    def files(self, folder: str) -> list[File]:
        sizes = sorted(self.file_sizes.items())
        return [File(storage.join(folder, name), size, self.fingerprint) for name, size in sizes]


def staged_folder(parent: str, name: str) -> str:
    """`parent` is the folder of a dataset or a registry, and `name` is a split or a date."""
    return storage.absolute(storage.join(parent, owned.STAGED_NAME, name))


def write_staged_part(
    folder: str, number: int, batches: Iterator[pa.RecordBatch]
) -> tuple[str, int]:
    """Writes one Parquet file, and returns its name and size."""
    name, first = f"part-{number:05}.parquet", next(batches)
    with storage.create(storage.join(folder, name)) as file:
        with pq.ParquetWriter(file, first.schema, compression="lz4") as writer:
            for batch in itertools.chain([first], batches):
                writer.write_batch(batch)
        return name, file.tell()


def remove_staged(folder: str) -> None:
    ownership.remove(folder, owned.STAGED_ROWS)


def remove_all_staged(parent: str, but: Iterable[str] = ()) -> None:
    """Removes the staged rows of every split or date, except those named in `but`."""
    kept = set(but)
    folder = storage.join(parent, owned.STAGED_NAME)
    ownership.remove(folder, owned.STAGED_SETS, lambda path: path.split("/")[0] in kept)
