"""A sample of a log's raw rows, on which a model is tried before it serves.

It has only the columns that the model reads. It lies outside the bundle, which may be passed on.
"""

import gzip
import logging
import zlib

import pyarrow as pa

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.storage import ownership

log = logging.getLogger(__name__)


def write(folder: str, dataset: str, rows: pa.RecordBatch) -> None:
    """`folder` is a dataset's build or a run's output, and `dataset` is a fingerprint."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_batch(rows)
    with storage.create(_url(folder, dataset)) as file:
        file.write(gzip.compress(sink.getvalue().to_pybytes(), 1, mtime=0))  # for its CRC-32


def read(folder: str, dataset: str) -> pa.RecordBatch | None:
    """Returns None if there are none, as for a bundle that was copied alone."""
    url = _url(folder, dataset)
    if not storage.exists(url):
        return None
    try:
        return pa.ipc.open_stream(gzip.decompress(storage.read_bytes(url))).read_next_batch()
    except (gzip.BadGzipFile, EOFError, zlib.error, pa.ArrowInvalid):
        log.warning("%s is damaged, so the model is tried on an empty row. Delete that file.", url)
        return None


def remove_others(folder: str, dataset: str) -> None:
    url = storage.join(folder, layouts.TRIAL_ROWS_NAME)
    ownership.remove(url, layouts.TRIAL_ROWS, keep=lambda name: name.startswith(dataset))


def _url(folder: str, dataset: str) -> str:
    return storage.join(folder, layouts.TRIAL_ROWS_NAME, f"{dataset}.arrow.gz")
