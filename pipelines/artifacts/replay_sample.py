"""Reads and writes a dataset's replay sample: some of the raw rows that its model has learned.

The rows have the columns that the features and labels read, with the values that joins and
aggregates gave them at their time. A log's files may differ in their columns' types, so the sample
has one Parquet file for each set of types.
"""

import posixpath
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.parquet as pq

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.dataset_files import open_parquet

# The columns that the sample adds to a raw row. Its size is the mean of the rows read with it.
PERIOD, HASH = "xdeepfm_period", "xdeepfm_hash"
IS_POSITIVE, BYTES = "xdeepfm_is_positive", "xdeepfm_bytes"
OWN_COLUMNS = (PERIOD, HASH, IS_POSITIVE, BYTES)


def write(build: str, parts: Iterable[pa.Table]) -> list[str]:
    """Writes each part as a file, and returns the paths that the manifest lists."""
    paths = []
    for number, rows in enumerate(parts):
        path = f"replay/part-{number:05}.parquet"
        with storage.create(storage.join(build, path)) as file:
            pq.write_table(rows, file, compression="zstd", write_page_checksum=True)
        paths.append(f"{posixpath.basename(build)}/{path}")
    return paths


def read(urls: Iterable[str]) -> list[pa.Table]:
    """Returns each file's rows. Raises DamagedError if one is damaged or gone."""
    parts = []
    for url in urls:
        with open_parquet(url, "The sample of older rows starts anew.") as file:
            parts.append(file.read(use_threads=False))
    return parts
