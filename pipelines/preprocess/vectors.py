"""Reads a feature's pretrained embeddings, and stores them by the ids of its vocabulary."""

import logging
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import readers, storage
from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.dataset import PretrainedInfo
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, Result, grouped
from xdeepfm.pipelines.features import hashing, spellings
from xdeepfm.pipelines.features.bags import FIRST_ID
from xdeepfm.pipelines.features.cells import as_strings, is_list
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.preprocess import shards, vocabulary
from xdeepfm.pipelines.preprocess.vocabulary_output import StoredVocabulary
from xdeepfm.pipelines.readers import columnar, lines
from xdeepfm.pipelines.readers.records import FileSplit
from xdeepfm.pipelines.storage import File

log = logging.getLogger(__name__)
IDS_PER_FILE = 500_000
BATCH_ROWS = 4096
MATCH_BYTES = 2**24  # a task matches about this many bytes of the files against the vocabulary
_GIVEN = pa.schema({"key": pa.int64(), "vector": pa.list_(pa.float32())})
_KNOWN = pa.schema({"key": pa.int64(), "id": pa.int32(), "count": pa.int64()})
_KNOWN_ROW_BYTES = 20
_MATCHED = pa.schema({"id": pa.int32(), "count": pa.int64(), "vector": pa.list_(pa.float32())})


@dataclass
class _WrittenFile:
    path: str = ""
    seen: int = 0
    unseen: int = 0
    occurrences: int = 0  # of its ids in training rows
    width: int = 0  # of its vectors


def read_vectors(url: str) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Yields values and their vectors, from Parquet or from lines of `value 0.1 0.2 ...`."""
    batches = _from_parquet(url) if readers.format_of(url) == "parquet" else _from_text(url)
    width = None
    try:
        for values, vectors in batches:
            vectors = vectors.cast(pa.list_(pa.float32()))
            sizes = pc.list_value_length(vectors).fill_null(0).to_numpy()
            width = width or sizes[0]
            if (sizes != width).any():
                at = int(np.argmax(sizes != width))
                raise UserError(
                    f"{url}: the vector of {values[at].as_py()!r} has {sizes[at]} numbers, and "
                    f"others have {width}."
                )
            if not np.isfinite(vectors.flatten().to_numpy(zero_copy_only=False)).all():
                raise UserError(f"{url} has a vector with a missing or infinite number.")
            yield pc.utf8_trim_whitespace(as_strings(values, "value")).fill_null(""), vectors
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(f"{url} must hold a value and then numbers in each row: {error}") from None


def _from_parquet(url: str) -> Iterator[tuple[pa.Array, pa.Array]]:
    with columnar.open_parquet(url) as file:
        for batch in file.iter_batches(BATCH_ROWS):
            columns = sorted(batch.columns, key=is_list)
            if [is_list(column) for column in columns] != [False, True]:
                raise UserError(f"{url} must have two columns: the value, and a list of numbers.")
            yield columns[0], columns[1]


def _from_text(url: str) -> Iterator[tuple[pa.Array, pa.Array]]:
    for number, batch in enumerate(lines.read_lines(FileSplit(url), "utf-8", 2**23)):
        text = pc.utf8_trim_whitespace(batch.keep(batch.where(r"\S")).text)
        if batch.where("\t").any():
            separator = "\t"
        elif batch.where(r",\s*[-\d.e]+\s*$").any():
            separator = r"\s*,\s*"
        else:
            separator = " +"
        words = pc.split_pattern_regex(text, separator)
        if number == 0 and len(words) > 1 and len(words[0]) == 2 and len(words[1]) > 2:
            words = words[1:]  # word2vec's header, which gives the sizes
        if len(words):
            yield pc.list_element(words, 0), pc.list_slice(words, 1)


def _normalised_vectors(url: str, exact: bool) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Yields the values as the vocabulary spells them, and leaves out empty ones."""
    for values, vectors in read_vectors(url):
        is_named = pc.not_equal(values, "")
        values = values.filter(is_named)
        yield values if exact else spellings.plain(values), vectors.filter(is_named)


def vocabulary_entries(encoder: Encoder, table: str, files: list[File]) -> vocabulary.EntrySource:
    """Returns the entries that give an id to each value that has a vector."""
    urls, exact = [file.url for file in files], encoder.kinds[table].is_exact(table)
    table_number = encoder.vocabularies().index(table)

    def read(number: int) -> Batches:
        for values, _ in _normalised_vectors(urls[number], exact):
            yield vocabulary.guaranteed_entries(table, table_number, values)

    return vocabulary.EntrySource(len(urls), read, sum(file.size for file in files))


def add_to_dataset(
    engine: Engine,
    encoder: Encoder,
    table: str,
    files: list[File],
    stored: StoredVocabulary,
    build: str,
) -> tuple[list[str], PretrainedInfo]:
    """Writes the vectors of the table's ids. Returns the files' paths, and what they cover."""
    urls = [storage.join(posixpath.dirname(build), path) for path in stored.files]
    exact, size = encoder.kinds[table].is_exact(table), stored.sizes[table]
    matched = _match(engine, files, exact, urls, table, size)
    written = _write(engine, matched, list(encoder.features).index(table), size, build)
    seen, unseen = sum(file.seen for file in written), sum(file.unseen for file in written)
    if not seen:
        raise UserError(
            f"features.{table}.vectors: no value in {files[0].url} is in the feature's vocabulary."
        )

    def occurrences_in(number: int) -> int:
        return sum(int(rows["count"].to_numpy().sum()) for rows in _known(urls[number], table))

    share = sum(file.occurrences for file in written) / sum(engine.call(len(urls), occurrences_in))
    log.log(
        logging.WARNING if share < 0.5 else logging.INFO,
        f"{seen:,} of the {stored.cardinalities[table]:,} ids of {table} have a pretrained "
        f"vector, which covers {share:.1%} of its training values. {unseen:,} more ids, "
        "which training does not have, keep theirs.",
    )
    width = max(file.width for file in written)
    coverage = PretrainedInfo(seen=seen, unseen=unseen, share=share, width=width)
    return sorted(file.path for file in written), coverage


def _known(vocabulary_url: str, table: str) -> Batches:
    for values in dataset_files.vocabulary_batches(vocabulary_url, ["table", *_KNOWN.names]):
        yield values.filter(pc.equal(values["table"], table)).select(_KNOWN.names).cast(_KNOWN)


def _match(
    engine: Engine,
    files: list[File],
    exact: bool,
    vocabulary_urls: list[str],
    table: str,
    table_size: int,
) -> Frame:
    """Joins the vectors to the vocabulary. Returns blobs of `_MATCHED`, by file and block."""
    urls = [file.url for file in files]
    tasks = (sum(file.size for file in files) + table_size * _KNOWN_ROW_BYTES) // MATCH_BYTES + 1

    def pack(rows: pa.RecordBatch, is_vector: int) -> pa.RecordBatch:
        targets = rows["key"].to_numpy() % tasks
        order = np.argsort(targets)
        return blobs.pack(rows.take(order), target=targets[order], is_vector=is_vector)

    def read_known(number: int) -> Batches:
        return (pack(rows.drop_null(), 0) for rows in _known(vocabulary_urls[number], table))

    def read_given(number: int) -> Batches:
        for values, vectors in _normalised_vectors(urls[number], exact):
            yield pack(pa.record_batch([hashing.keys_in(table, values), vectors], _GIVEN), 1)

    def join(_: int, batches: Batches) -> Batches:
        sides = {
            is_vector: blobs.unpack_all(own, _GIVEN if is_vector else _KNOWN)
            for is_vector, own in grouped(batches, "is_vector")
        }
        if len(sides) < 2:
            return
        known, given = sides[0], _one_vector_per_key(sides[1])
        positions = pc.index_in(known["key"], given["key"].combine_chunks())
        joined = known.append_column("vector", given["vector"].take(positions)).drop_null()
        for rows in joined.sort_by("id").select(_MATCHED.names).to_batches():
            ids = rows["id"].to_numpy()
            yield blobs.pack(rows, file=ids // IDS_PER_FILE, block=ids // BATCH_ROWS)

    schema = blobs.frame_schema("target", "is_vector")
    both = engine.generate(len(vocabulary_urls), read_known, schema).union(
        engine.generate(len(urls), read_given, schema)
    )
    order = ["target", "is_vector"]
    return engine.shuffle(both, order, tasks, join, blobs.frame_schema("file", "block"))


def _one_vector_per_key(given: pa.Table) -> pa.Table:
    """Keeps the least of a repeated key's vectors, so that the order of the files has no effect."""
    keys, vectors = given["key"].to_numpy(), given["vector"]
    order = np.argsort(keys)
    _, starts, counts = np.unique(keys[order], return_index=True, return_counts=True)
    chosen = order[starts]
    for repeated in np.flatnonzero(counts > 1):
        rows = order[starts[repeated] : starts[repeated] + counts[repeated]]
        chosen[repeated] = min(rows.tolist(), key=lambda row: vectors[row].as_py())
    return given.take(chosen)


def _write(
    engine: Engine, matched: Frame, feature_number: int, table_size: int, build: str
) -> list[_WrittenFile]:
    def write(number: int, batches: Batches) -> Outputs:
        written = _WrittenFile()

        def sorted_rows() -> Batches:
            for _, own in grouped(batches, "block"):
                rows = blobs.unpack_all(own, _MATCHED).sort_by("id")
                counts = rows["count"].to_numpy()
                written.seen += int((counts > 0).sum())
                written.unseen += int((counts == 0).sum())
                written.occurrences += int(counts.sum())
                written.width = len(rows["vector"][0])
                yield from rows.to_batches()

        blocks = shards.in_blocks(sorted_rows(), _MATCHED, BATCH_ROWS)
        row_groups = (batch for block in blocks for batch in block.to_batches())
        written.path = dataset_files.write_vectors(build, feature_number, number, row_groups)
        yield Result(written)

    files = (FIRST_ID + table_size) // IDS_PER_FILE + 1
    return engine.collect(engine.shuffle(matched, ["file", "block"], files, write))
