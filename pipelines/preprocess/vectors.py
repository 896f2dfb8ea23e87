"""Pretrained embeddings from a file, matched to a table's ids."""

import logging
import posixpath
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines import readers, storage
from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.engine import legacy_blobs as blobs, session
from xdeepfm.pipelines.engine.properties import sql_options
from xdeepfm.pipelines.engine.spark import Batches, Engine, one_row
from xdeepfm.pipelines.features import hashing, spellings
from xdeepfm.pipelines.features.bags import FIRST_ID
from xdeepfm.pipelines.features.cells import as_strings, is_list
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.preprocess import entries
from xdeepfm.pipelines.preprocess.vocabulary import StoredVocabulary
from xdeepfm.pipelines.readers import lines, parquet
from xdeepfm.pipelines.readers.files import File
from xdeepfm.pipelines.readers.records import FileSplit
from xdeepfm.pipelines.storage import Json

log = logging.getLogger(__name__)
FILE_ROWS = 500_000
BATCH_ROWS = 4096
_SUMS = ("seen", "unseen", "count")


def read_vectors(url: str) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Values and their vectors, from Parquet or from lines of `value 0.1 0.2 ...`."""
    runs = _from_parquet(url) if readers.format_of(url) == "parquet" else _from_text(url)
    width = None
    try:
        for values, vectors in runs:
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
    with parquet.open_parquet(url) as file:
        for batch in file.iter_batches(BATCH_ROWS):
            columns = sorted(batch.columns, key=is_list)
            if [is_list(column) for column in columns] != [False, True]:
                raise UserError(f"{url} must have two columns: the value, and a list of numbers.")
            yield columns[0], columns[1]


def _from_text(url: str) -> Iterator[tuple[pa.Array, pa.Array]]:
    for number, run in enumerate(lines.read_lines(FileSplit(url), "utf-8", 2**23)):
        text = pc.utf8_trim_whitespace(run.keep(run.where(r"\S")).text)
        if run.where("\t").any():
            separator = "\t"
        elif run.where(r",\s*[-\d.e]+\s*$").any():
            separator = r"\s*,\s*"
        else:
            separator = " +"
        words = pc.split_pattern_regex(text, separator)
        if number == 0 and len(words) > 1 and len(words[0]) == 2 and len(words[1]) > 2:
            words = words[1:]  # word2vec's line of sizes
        if len(words):
            yield pc.list_element(words, 0), pc.list_slice(words, 1)


def _in_spelling(url: str, exact: bool) -> Iterator[tuple[pa.Array, pa.Array]]:
    for values, vectors in read_vectors(url):
        named = pc.not_equal(values, "")
        values = values.filter(named)
        yield values if exact else spellings.plain(values), vectors.filter(named)


def as_entries(engine: Engine, encoder: Encoder, table: str, files: list[File]) -> DataFrame:
    """Blobs of `ENTRY`. A value with a vector gets an id, even if no training row has it."""
    urls, exact = [file.url for file in files], encoder.kinds[table].is_exact(table)
    table_number = encoder.vocabularies().index(table)

    def read(number: int) -> Batches:
        for values, _ in _in_spelling(urls[number], exact):
            tables, counts = (
                np.full(len(values), table_number, np.int32),
                np.zeros(len(values), int),
            )
            keys = hashing.keys_in(table, values)
            yield blobs.pack(entries.of(tables, keys, values, counts, entries.OWED_ID))

    return engine.for_each(len(urls), read, blobs.BLOB_COLUMNS)


def match(
    engine: Engine, vocabulary: list[str], table: str, exact: bool, files: list[File]
) -> DataFrame:
    """id, count, vector: for the values that the vocabulary's files hold."""
    urls = [file.url for file in files]

    def read(number: int) -> Batches:
        for values, vectors in _in_spelling(urls[number], exact):
            yield pa.record_batch({"key": hashing.keys_in(table, values), "vector": vectors})

    given = engine.for_each(len(urls), read, "key long, vector array<float>")
    matched = given.join(_known(engine, vocabulary, table).dropna(), "key", "inner")
    return matched.groupBy("id", "count").agg(F.min("vector").alias("vector"))


def _known(engine: Engine, vocabulary: list[str], table: str) -> DataFrame:
    def read(number: int) -> Batches:
        for values in dataset_files.vocabulary_batches(vocabulary[number]):
            yield values.filter(pc.equal(values["table"], table)).select(["key", "id", "count"])

    return engine.for_each(len(vocabulary), read, "key long, id int, count long")


def store(
    engine: Engine, matched: DataFrame, feature_number: int, vocabulary_size: int, build: str
) -> tuple[list[str], Json]:
    """The files, and how many ids they hold that were `seen` and `unseen`, and their `count`."""

    def write(number: int, batches: Batches) -> Batches:
        sums = np.zeros(3, np.int64)

        def counted(batch: pa.RecordBatch) -> pa.RecordBatch:
            counts = batch["count"].to_numpy()
            sums[:] += (counts > 0).sum(), (counts == 0).sum(), counts.sum()
            return batch

        path = dataset_files.write_vectors(build, feature_number, number, map(counted, batches))
        yield one_row(path=path, **dict(zip(_SUMS, sums.tolist(), strict=True)))

    parts = matched.withColumn("part", F.expr(f"id div {FILE_ROWS}"))
    count = (FIRST_ID + vocabulary_size) // FILE_ROWS + 1
    schema = ", ".join(["path string", *(f"{name} long" for name in _SUMS)])
    written = engine.for_each_group(parts, ["part", "id"], count, write, schema).collect()
    sums = {name: sum(row[name] for row in written) for name in _SUMS}
    return sorted(row.path for row in written), sums


def add_to_dataset(
    engine: Engine,
    encoder: Encoder,
    table: str,
    files: list[File],
    stored: StoredVocabulary,
    build: str,
) -> tuple[list[str], Json]:
    """Returns the files that it wrote, and `FieldInfo.pretrained`."""
    vocabulary = [storage.join(posixpath.dirname(build), path) for path in stored.files]
    matched = match(engine, vocabulary, table, encoder.kinds[table].is_exact(table), files)
    number = list(encoder.features).index(table)
    with sql_options(engine.spark, {session.BATCH_ROWS: str(BATCH_ROWS)}, {}):
        written, sums = store(engine, matched, number, stored.sizes[table], build)
    if not sums["seen"]:
        raise UserError(
            f"features.{table}.vectors: no value in {files[0].url} is in the feature's vocabulary."
        )
    ((total,),) = _known(engine, vocabulary, table).agg(F.sum("count")).collect()
    share = sums.pop("count") / total
    log.log(
        logging.WARNING if share < 0.5 else logging.INFO,
        f"{sums['seen']:,} of the {stored.cardinalities[table]:,} ids of {table} have a pretrained "
        f"vector, which covers {share:.1%} of its training values. {sums['unseen']:,} more ids, "
        "which training does not have, keep theirs.",
    )
    return written, sums | {"share": share}
