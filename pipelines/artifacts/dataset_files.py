"""The files in a dataset's build folder: the writer of each kind, and then its reader.

A writer takes the build's URL, and returns the file's path as the manifest lists it.
"""

import contextlib
import errno
import itertools
import json
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import migrations
from xdeepfm.pipelines.artifacts.dataset import Shard, StoredDataset
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in, listed_part
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.storage import DamagedError, Json

TREES_FORMAT = ManifestFormat("forest", 1)
MOVED_GROUPS = pa.schema({"group": pa.uint64(), "split": pa.int8()})
REBUILD = (
    "Delete that file, and run the `preprocess` stage again, which then builds the dataset anew."
)


class Reject(NamedTuple):
    file: str  # or the name of a table
    line: int | None  # None for a row of a table or a query
    reason: str
    row: str


def _listed(build: str, path: str) -> str:
    return f"{posixpath.basename(build)}/{path}"


@contextlib.contextmanager
def open_parquet(
    url: str, remedy: str = REBUILD, pre_buffer: bool = True
) -> Iterator[pq.ParquetFile]:
    """Opens a Parquet file that the product wrote. Its pages are verified as they are read.

    `pre_buffer` keeps all that has been read in memory, so it is not for a file that is streamed.
    """
    try:
        with storage.open_ranges(url) as file:
            yield pq.ParquetFile(file, pre_buffer=pre_buffer, page_checksum_verification=True)
    except (OSError, pa.ArrowInvalid) as error:
        # Arrow's own OSError, for a page that it cannot decode, has no number.
        if getattr(error, "errno", None) not in (None, errno.ENOENT):
            raise
        raise _damaged(url, error, remedy) from None


def _damaged(url: str, error: Exception, remedy: str) -> DamagedError:
    return DamagedError(f"{url} is damaged or gone ({' '.join(str(error).split())}). {remedy}")


def require_whole(dataset: StoredDataset, paths: Iterable[str], remedy: str = REBUILD) -> None:
    """Raises DamagedError if one of these files is gone or cut short. It reads only their ends."""

    def check(path: str) -> None:
        with open_parquet(dataset.url_of(path), remedy):
            pass

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(check, paths))


def damaged_file(dataset: StoredDataset) -> str | None:
    """Says which of a dataset's files is gone or cut short, if any is."""
    paths = [shard.path for split in dataset.splits.values() for shard in split.shards]
    paths += [*dataset.vocabulary, *dataset.freed.values()]
    try:
        require_whole(dataset, itertools.chain(paths, *dataset.vectors.values()), "")
        lookups = StoredLookups.read(url := folder_in(dataset.build_url))
        if lookups is None and storage.names(storage.join(url, "parts")):
            return f"{storage.join(url, storage.MANIFEST)} is gone."
        for part in lookups.parts() if lookups else ():
            if not storage.exists(part_url := listed_part(url, part).url):
                return f"{part_url} is gone."
    except DamagedError as error:
        return str(error).strip()
    return None


def write_shard(
    build: str, split: str, number: int, schema: pa.Schema, blocks: Iterable[pa.Table]
) -> Shard:
    """Ids are coded by dictionary and no column allows nulls, since those are quicker to read."""
    path, rows = f"{split}/part-{number:05}.parquet", 0
    schema = pa.schema(map(_without_nulls, schema))
    with (
        storage.create(storage.join(build, path)) as file,
        pq.ParquetWriter(
            file,
            schema,
            compression="lz4",
            use_dictionary=[
                f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name
                for field in schema
                if field.name.startswith("ids:")
            ],
            write_statistics=False,
            write_page_checksum=True,
        ) as writer,
    ):
        for block in blocks:
            writer.write_table(block.cast(schema))
            rows += len(block)
    return Shard(_listed(build, path), rows)


def _without_nulls(field: pa.Field) -> pa.Field:
    if pa.types.is_list(field.type):
        field = field.with_type(pa.list_(field.type.value_field.with_nullable(False)))
    return field.with_nullable(False)


class ShardReader:
    """Reads a shard a block at a time, and verifies each block's checksums."""

    def __init__(self, dataset_url: str, shard: Shard, unread: Collection[str] = ()) -> None:
        self.url, self.rows = storage.join(dataset_url, shard.path), shard.rows
        self._unread = unread
        self._file: pq.ParquetFile | None = None
        self._columns: list[str] | None = None

    def block(self, number: int) -> pa.RecordBatch:
        try:
            file = self._open()
            rows = file.read_row_group(number, self._columns, use_threads=False)
            batches = rows.to_batches()
            return batches[0] if len(batches) == 1 else pa.concat_batches(batches)
        except (OSError, ValueError, IndexError, pa.ArrowException) as error:
            raise _damaged(self.url, error, REBUILD) from None

    def _open(self) -> pq.ParquetFile:
        if self._file is None:
            file = pq.ParquetFile(
                storage.open_ranges(self.url), pre_buffer=True, page_checksum_verification=True
            )
            if file.metadata.num_rows != self.rows:
                raise ValueError(f"it has {file.metadata.num_rows} rows, not {self.rows}")
            if self._unread:
                self._columns = [n for n in file.schema_arrow.names if n not in self._unread]
            self._file = file
        return self._file


def write_vocabulary(build: str, number: int, values: pa.Table) -> str:
    """`values` has table, key, value, count, id and idle, in the order of the keys.

    A value that is left out has a null id.
    """
    path = f"vocabulary/part-{number:05}.parquet"
    with storage.create(storage.join(build, path)) as file:
        pq.write_table(
            values, file, use_dictionary=["table", "count", "idle"], write_page_checksum=True
        )
    return _listed(build, path)


def read_vocabulary(url: str, columns: list[str] | None = None) -> pa.Table:
    with open_parquet(url) as file:
        return file.read(columns)


def vocabulary_batches(url: str) -> Iterator[pa.RecordBatch]:
    with open_parquet(url, pre_buffer=False) as file:
        for batch in file.iter_batches(use_threads=False):
            yield migrations.upgrade_vocabulary(batch)


def write_freed(build: str, table_number: int, ids: np.ndarray) -> str:
    """`ids` are in order."""
    path = f"free/part-{table_number:05}.parquet"
    with storage.create(storage.join(build, path)) as file:
        pq.write_table(pa.table({"id": pa.array(ids, pa.int32())}), file, use_dictionary=False)
    return _listed(build, path)


def read_freed(url: str) -> np.ndarray:
    with open_parquet(url) as file:
        return file.read()["id"].to_numpy()


def write_moved_groups(build: str, by_set: Mapping[str, pa.Table]) -> None:
    for name, groups in by_set.items():
        if len(groups):
            with storage.create(storage.join(build, f"groups/{name}.parquet")) as file:
                pq.write_table(groups, file)


def read_moved_groups(dataset: StoredDataset, set_name: str) -> pa.Table:
    url = storage.join(dataset.build_url, f"groups/{set_name}.parquet")
    return storage.read_parquet(url) if storage.exists(url) else MOVED_GROUPS.empty_table()


def vocabulary_parts(dataset: StoredDataset, columns: list[str]) -> Iterator[pa.Table]:
    """All values, in the order of their keys."""
    return (read_vocabulary(dataset.url_of(path), columns) for path in dataset.vocabulary)


def write_vectors(
    build: str, feature_number: int, number: int, vectors: Iterable[pa.RecordBatch]
) -> str:
    path = f"vectors/{feature_number}-{number:05}.parquet"
    schema = pa.schema({"id": pa.int32(), "vector": pa.list_(pa.float32())})
    with (
        storage.create(storage.join(build, path)) as file,
        pq.ParquetWriter(file, schema) as writer,
    ):
        for batch in vectors:
            writer.write_batch(batch.select(schema.names).cast(schema))
    return _listed(build, path)


def read_vectors(dataset: StoredDataset, table: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Ids (n,) and their initial embeddings (n, D), in blocks."""
    for path in dataset.vectors.get(table, []):
        with open_parquet(dataset.url_of(path), pre_buffer=False) as file:
            for rows in file.iter_batches():
                vectors = rows["vector"].flatten().to_numpy().reshape(len(rows), -1)
                yield rows["id"].to_numpy(), vectors


def rejects_path(build: str) -> str:
    return _listed(build, "rejects")


def rejects_url(folder: str) -> str:
    return storage.join(folder, "rejects")


def write_rejects(folder: str, partition: int, part: int, rejects: Iterable[Reject]) -> None:
    entries = (reject._replace(file=redact(reject.file))._asdict() for reject in rejects)
    storage.write_text(
        storage.join(rejects_url(folder), f"part-{partition:05}-{part:05}.jsonl"),
        "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries),
    )


def copy_rejects(staged_folder: str, set_number: int, build: str) -> None:
    """Those of the files that a query read, which outlive the staged rows."""
    source = rejects_url(staged_folder)

    def copy(name: str) -> None:
        with storage.create(
            storage.join(rejects_url(build), f"source-{set_number}-{name}")
        ) as file:
            file.write(storage.read_bytes(storage.join(source, name)))

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(copy, (name for name in storage.names(source) if name.endswith(".jsonl"))))


def read_rejects(dataset: StoredDataset, count: int) -> list[Json]:
    """The first ones."""
    folder = dataset.url_of(dataset.rejects)
    found: list[Json] = []
    for name in [name for name in storage.names(folder) if name.endswith(".jsonl")][:count]:
        with storage.open_file(storage.join(folder, name)) as file:
            found += map(json.loads, itertools.islice(file, count - len(found)))
    return [entry | {"file": redact(entry["file"])} for entry in found]  # format 1 did not redact


def write_seconds(build: str, seconds: float) -> None:
    storage.write_json(storage.join(build, "seconds.json"), {"preprocessing": seconds})


def read_seconds(dataset: StoredDataset) -> dict[str, float]:
    return storage.read_json(storage.join(dataset.build_url, "seconds.json"))


def _trees_url(dataset: StoredDataset, settings: Json) -> str:
    return storage.join(dataset.build_url, f"trees-{storage.fingerprint(settings)}")


def write_trees(dataset: StoredDataset, settings: Json, description: Json) -> None:
    TREES_FORMAT.write(_trees_url(dataset, settings), description)


def read_trees(dataset: StoredDataset, settings: Json) -> Json | None:
    return TREES_FORMAT.read(_trees_url(dataset, settings))
