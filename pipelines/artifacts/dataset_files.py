"""Writes and reads the files of a dataset's build.

A writer takes the build folder's URL, and returns the file's path as the manifest lists it.
"""

import contextlib
import dataclasses
import errno
import itertools
import json
import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import chains, vocabulary_chain
from xdeepfm.pipelines.artifacts.dataset import ShardFile, StoredDataset
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in, listed_part
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat, upgrade_vocabulary
from xdeepfm.pipelines.artifacts.vocabulary_chain import STATE_COLUMNS, Header
from xdeepfm.pipelines.storage import DamagedError, Json

TREES_FORMAT = ManifestFormat("forest", 1)
_THREADS = 16  # an object store needs one request for each file
_HEADER_KEY, _CHANGES = b"xdeepfm", "changes"
_BATCH_ROWS = 2**16
MOVED_GROUPS = pa.schema({"group": pa.uint64(), "split": pa.int8()})
REBUILD = (
    "Delete that file, and run the `preprocess` stage again, which then builds the dataset anew."
)


class Reject(NamedTuple):
    file: str  # or the name of a table
    line: int | None  # None for a row of a table or a query
    reason: str
    row: str


class StoredReject(TypedDict):
    """A `Reject` as one line of a JSON Lines file."""

    file: str
    line: int | None
    reason: str
    row: str


def _manifest_path(build: str, path: str) -> str:
    return f"{posixpath.basename(build)}/{path}"


@contextlib.contextmanager
def open_parquet(
    url: str, remedy: str = REBUILD, pre_buffer: bool = True
) -> Iterator[pq.ParquetFile]:
    """Opens a Parquet file that xdeepfm wrote. Its pages are verified as they are read.

    `pre_buffer` keeps everything that has been read in memory, so turn it off to stream a file.
    """
    try:
        with storage.open_ranges(url) as file:
            yield pq.ParquetFile(file, pre_buffer=pre_buffer, page_checksum_verification=True)
    except (OSError, pa.ArrowInvalid) as error:
        # Arrow raises an OSError with no errno for a page that it cannot decode.
        if getattr(error, "errno", None) not in (None, errno.ENOENT):
            raise
        raise _damaged(url, error, remedy) from None


def _damaged(url: str, error: Exception, remedy: str) -> DamagedError:
    return DamagedError(f"{url} is damaged or gone ({' '.join(str(error).split())}). {remedy}")


def require_whole(dataset: StoredDataset, paths: Iterable[str], remedy: str = REBUILD) -> None:
    """Raises DamagedError if any of these files, or one that the dataset inherits, is missing or
    truncated. Only footers and sizes are read."""

    def check(path: str) -> None:
        with open_parquet(dataset.url_of(path), remedy):
            pass

    def check_inherited(file: chains.ChainFile) -> None:
        dataclasses.replace(file.listed(dataset.url), checksums=None).verify()

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(check, paths))
        list(pool.map(check_inherited, itertools.chain(*dataset.inherited)))


def damaged_file(dataset: StoredDataset) -> str | None:
    """Returns a message that names a missing or truncated file of the dataset, if there is one."""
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


# Shards of encoded rows


def write_shard(
    build: str, split: str, number: int, schema: pa.Schema, blocks: Iterable[pa.Table]
) -> ShardFile:
    """Writes each block as a row group. Dictionary-coded ids and non-null columns read faster."""
    path, rows = f"{split}/part-{number:05}.parquet", 0
    schema = pa.schema(map(_without_nulls, schema))
    with (
        storage.create(storage.join(build, path)) as file,
        pq.ParquetWriter(
            file,
            schema,
            compression="lz4",
            use_dictionary=[
                f"{column.name}.list.element" if pa.types.is_list(column.type) else column.name
                for column in schema
                if column.name.startswith("ids:")
            ],
            write_statistics=False,
            write_page_checksum=True,
        ) as writer,
    ):
        for block in blocks:
            writer.write_table(block.cast(schema))
            rows += len(block)
    return ShardFile(_manifest_path(build, path), rows)


def _without_nulls(column: pa.Field) -> pa.Field:
    if pa.types.is_list(column.type):
        column = column.with_type(pa.list_(column.type.value_field.with_nullable(False)))
    return column.with_nullable(False)


class ShardReader:
    """Reads a shard one row group at a time, and verifies the checksums of its pages."""

    def __init__(self, dataset_url: str, shard: ShardFile, unread: Collection[str] = ()) -> None:
        self.url, self.rows = storage.join(dataset_url, shard.path), shard.rows
        self._unread = unread
        self._file: pq.ParquetFile | None = None
        self._columns: list[str] | None = None

    def block(self, number: int) -> pa.RecordBatch:
        with self._opened() as file:
            batches = file.read_row_group(number, self._columns, use_threads=False).to_batches()
            return batches[0] if len(batches) == 1 else pa.concat_batches(batches)

    def block_sizes(self) -> list[int]:
        with self._opened() as file:
            footer = file.metadata
            return [footer.row_group(number).num_rows for number in range(footer.num_row_groups)]

    @contextlib.contextmanager
    def _opened(self) -> Iterator[pq.ParquetFile]:
        try:
            yield self._open()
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


# Vocabularies, moved groups and pretrained vectors


def vocabulary_folder(build: str) -> str:
    return storage.join(build, "vocabulary")


def key_range_of(path: str) -> int:
    """Returns the number of the range of keys that a vocabulary file holds."""
    return int(path.removesuffix(".parquet").rpartition("-")[2])


def write_vocabulary(build: str, key_range: int, values: pa.Table, header: Header | None) -> str:
    """Writes the columns table, key, value, count, id and idle, which are sorted by key.

    A value that was left out of the vocabulary has a null id. A retraining version's file also has
    the column guaranteed, and a header.
    """
    name = f"{_CHANGES if header and header.earlier else 'part'}-{key_range:05}.parquet"
    with storage.create(storage.join(vocabulary_folder(build), name)) as file:
        _encode_vocabulary(file, values, header)
    return _manifest_path(build, f"vocabulary/{name}")


def vocabulary_bytes(values: pa.Table) -> int:
    """Returns the size that a file of these values would have."""
    _encode_vocabulary(sink := pa.MockOutputStream(), values, None)
    return int(sink.size())


def _encode_vocabulary(file: object, values: pa.Table, header: Header | None) -> None:
    with pq.ParquetWriter(
        file, values.schema, use_dictionary=["table", "count", "idle"], write_page_checksum=True
    ) as writer:
        writer.write_table(values)
        if header:
            writer.add_key_value_metadata({_HEADER_KEY: header.to_text()})


def read_vocabulary_header(url: str, remedy: str = REBUILD) -> Header | None:
    with open_parquet(url, remedy) as file:
        text = (file.metadata.metadata or {}).get(_HEADER_KEY)
    header = Header.from_text(text) if text else None
    if header is None and (text or _holds_changes(url)):
        raise _damaged(url, ValueError("its footer fails its checksum"), remedy)
    return header


def _holds_changes(url: str) -> bool:
    return posixpath.basename(url).startswith(_CHANGES)


def read_vocabulary(url: str, columns: list[str] | None = None, remedy: str = REBUILD) -> pa.Table:
    """Returns all values in a file's range of keys, including those that the file inherits."""
    header = read_vocabulary_header(url, remedy) if _holds_changes(url) else None
    if header is None:
        with open_parquet(url, remedy) as file:
            return file.read(columns).replace_schema_metadata()
    needed = STATE_COLUMNS if columns and "value" not in columns else None
    with open_parquet(url, remedy) as file:
        own = file.read(needed).replace_schema_metadata()

    def overlap(path: str) -> Iterator[pa.RecordBatch]:
        earlier = chains.resolve(posixpath.dirname(url), path)
        for batch in _stored_batches(earlier, needed, chains.remedy(earlier)):
            ranges = vocabulary_chain.key_ranges(batch["key"].to_numpy(), header.bits)
            start, stop = np.searchsorted(ranges, [header.key_range, header.key_range + 1])
            if start < stop:
                yield batch[start:stop]
            if stop < len(batch):
                return

    def read_link(link: vocabulary_chain.LinkInfo) -> pa.Table:
        return pa.Table.from_batches(itertools.chain(*map(overlap, link.paths)), own.schema)

    with ThreadPoolExecutor(_THREADS) as pool:
        values = vocabulary_chain.merged([*pool.map(read_link, header.earlier), own], header)
    return values.select(columns) if columns else values


def vocabulary_batches(
    url: str, columns: list[str] | None = None, remedy: str = REBUILD
) -> Iterator[pa.RecordBatch]:
    """Yields the same values in batches, with the columns that an older file lacks filled in."""
    if _holds_changes(url):
        yield from read_vocabulary(url, columns, remedy).to_batches(_BATCH_ROWS)
        return
    for stored in _stored_batches(url, columns, remedy):
        batch = upgrade_vocabulary(stored)
        if "guaranteed" not in batch.schema.names:
            batch = batch.append_column("guaranteed", pa.repeat(False, len(batch)))
        yield batch.select(columns) if columns else batch


def _stored_batches(url: str, columns: list[str] | None, remedy: str) -> Iterator[pa.RecordBatch]:
    with open_parquet(url, remedy, pre_buffer=False) as file:
        yield from file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False)


def write_freed(build: str, table_number: int, ids: np.ndarray) -> str:
    """Writes the sorted ids of the table rows that eviction has freed."""
    path = f"free/part-{table_number:05}.parquet"
    with storage.create(storage.join(build, path)) as file:
        pq.write_table(pa.table({"id": pa.array(ids, pa.int32())}), file, use_dictionary=False)
    return _manifest_path(build, path)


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
    """Yields each vocabulary file as a table, in the order of the keys."""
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
    return _manifest_path(build, path)


def read_vectors(dataset: StoredDataset, table: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields blocks of ids (n,) and their initial embeddings (n, D)."""
    for path in dataset.vectors.get(table, []):
        with open_parquet(dataset.url_of(path), pre_buffer=False) as file:
            for rows in file.iter_batches():
                vectors = rows["vector"].flatten().to_numpy().reshape(len(rows), -1)
                yield rows["id"].to_numpy(), vectors


# Rejected rows


def rejects_path(build: str) -> str:
    return _manifest_path(build, "rejects")


def rejects_url(folder: str) -> str:
    return storage.join(folder, "rejects")


def write_rejects(folder: str, partition: int, part: int, rejects: Iterable[Reject]) -> None:
    entries = (reject._replace(file=redact(reject.file))._asdict() for reject in rejects)
    storage.write_text(
        storage.join(rejects_url(folder), f"part-{partition:05}-{part:05}.jsonl"),
        "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries),
    )


def copy_rejects(staged: str, set_number: int, build: str) -> None:
    """Copies the rejects of a query's input into the build, which outlives the staged rows."""
    source = rejects_url(staged)

    def copy(name: str) -> None:
        target = storage.join(rejects_url(build), f"source-{set_number}-{name}")
        storage.copy(storage.join(source, name), target)

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(copy, (name for name in storage.names(source) if name.endswith(".jsonl"))))


def read_rejects(dataset: StoredDataset, count: int) -> list[StoredReject]:
    """Returns the first `count` rejected rows."""
    folder = dataset.url_of(dataset.rejects)
    found: list[StoredReject] = []
    for name in [name for name in storage.names(folder) if name.endswith(".jsonl")][:count]:
        with storage.open_file(storage.join(folder, name)) as file:
            found += map(json.loads, itertools.islice(file, count - len(found)))
    for entry in found:
        entry["file"] = redact(entry["file"])  # format version 1 stored URLs with their secrets
    return found


# The build time and the boosted trees


def read_seconds(dataset: StoredDataset) -> dict[str, float]:
    usage = storage.read_json(storage.join(dataset.build_url, "seconds.json"))
    return {"preprocessing": usage["preprocessing"]}


def _trees_url(dataset: StoredDataset, settings: Mapping[str, object]) -> str:
    return storage.join(dataset.build_url, f"trees-{storage.fingerprint(settings)}")


def write_trees(
    dataset: StoredDataset, settings: Mapping[str, object], description: Mapping[str, object]
) -> None:
    TREES_FORMAT.write(_trees_url(dataset, settings), description)


def read_trees(dataset: StoredDataset, settings: Mapping[str, object]) -> Json | None:
    return TREES_FORMAT.read(_trees_url(dataset, settings))
