"""Draws a few of a log's raw rows in this process, for the check before serving."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.cells import Cells
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.sources.added import AddedColumns
from xdeepfm.pipelines.sources.raw_rows import FileSet, RawRows

ROWS, BYTES = 1000, 2**22  # the most of each
PARTITIONS = 8  # whose first rows are read


def draw(
    raw: RawRows, columns: Iterable[str], features: Iterable[str] = ()
) -> pa.RecordBatch | None:
    """Returns rows from all over the log that have these columns, and that the features can read.

    It returns None if it finds no such row.
    """
    names, features = sorted(columns), list(features)
    partitions = np.unique(np.linspace(0, len(raw.partitions) - 1, PARTITIONS).round().astype(int))
    by_types: dict[str, list[pa.RecordBatch]] = {}  # files may differ in their columns' types
    for partition in partitions.tolist() if names and len(raw.partitions) else []:
        if run := next(filter(len, raw.runs(partition, {}, names)), None):
            records = run.records
            raw.encoder.parse(records, raw.data, features)
            for name in set(names).difference(raw.encoder.columns(features)):
                Cells(records, raw.data).ids(name)
            readable = np.flatnonzero(records.readable())
            chosen = readable[np.argsort(run.hashes[readable])[: ROWS // len(partitions)]]
            rows = pa.record_batch(
                {name: _plain(records.columns[name].take(chosen)) for name in names}
            )
            most = max(1, len(rows) * BYTES // len(partitions) // max(1, rows.nbytes))
            by_types.setdefault(str(rows.schema.types), []).append(rows[:most])
    batches = max(by_types.values(), key=lambda own: sum(map(len, own)), default=[])
    return pa.concat_batches(batches) if any(map(len, batches)) else None


def rows_for_trial(
    data: Data, sets: list[FileSet], dataset: StoredDataset
) -> pa.RecordBatch | None:
    """Returns rows with only the columns that the dataset's model would be given."""
    encoder, plan = Encoder(dataset.features), LookupPlan(data, dataset.lookups.joined)
    own = RawRows(data, encoder, sets)
    own.added = AddedColumns(plan.outputs)
    keys = (key for lookup in plan.dependencies_of(encoder.columns()) for key in lookup.keys)
    columns = {*encoder.columns(), *keys} - plan.outputs
    features = [name for name in encoder.features if encoder.columns([name]).keys() <= columns]
    return draw(own, columns, features)


def _plain(column: pa.Array) -> pa.Array:
    """A dictionary would keep the values of all the other rows."""
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
