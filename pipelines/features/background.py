"""The background: the typical encoded rows with which an explanation compares a row.

A bundle stores them beside the network's weights. It may be passed on, so they are no real rows:
each feature's values are drawn separately, and lists and vectors trade their entries.
"""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts.arrays import BlockedArray
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import open_parquet
from xdeepfm.pipelines.features.bags import IDS, VALUE, Column, column_of
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds.base import Kind

ROWS = 64
_BLOCKS = 16  # of one shard, from which they are drawn
PREFIX = "background/"  # of the arrays' names
_VALUES, _LENGTHS = f"{PREFIX}values/", f"{PREFIX}lengths/"


def draw(dataset: StoredDataset) -> dict[str, BlockedArray]:
    """Draws from validation rows, which are not down-sampled and have unknown ids too."""
    shard = max(dataset.splits["valid"].shards, key=lambda each: each.rows)
    with open_parquet(dataset.url_of(shard.path)) as file:
        blocks = file.read_row_groups(range(min(_BLOCKS, file.num_row_groups)))
    rows = pa.concat_batches(blocks.to_batches())
    arrays, random = {}, np.random.default_rng(0)
    for name, kind in Encoder(dataset.features).kinds.items():
        for key, (values, lengths) in _draw_feature(name, kind, rows, random).items():
            arrays[_VALUES + key] = BlockedArray.of(values)
            if lengths is not None:
                arrays[_LENGTHS + key] = BlockedArray.of(lengths)
    return arrays


def _draw_feature(
    name: str, kind: Kind, rows: pa.RecordBatch, random: np.random.Generator
) -> dict[str, Column]:
    """Takes evenly spaced quantiles, so that each value has its share of the few rows."""
    own = rows.select([f"{column}:{name}" for column in kind.stored_columns(name)])
    values, lengths = column_of(own, own.column_names[-1])
    order = np.argsort(values if lengths is None else lengths, kind="stable")
    chosen = order[(2 * np.arange(ROWS) + 1) * len(order) // (2 * ROWS)]
    drawn = own.take(random.permutation(chosen))
    columns = {key: column_of(drawn, key) for key in drawn.column_names}
    width = kind.model_inputs(name).projected
    if width or kind.is_multi_valued(name):
        key = f"{VALUE if width else IDS}:{name}"
        entries = random.permuted(columns[key].values.reshape(-1, width or 1), axis=0)
        columns[key] = columns[key]._replace(values=entries.ravel())
    return columns


def stored_among(arrays: Mapping[str, np.ndarray]) -> dict[str, Column]:
    """Returns the columns in a bundle's network file. An earlier release's bundle has none."""
    keys = [name.removeprefix(_VALUES) for name in arrays if name.startswith(_VALUES)]
    return {key: Column(arrays[_VALUES + key], arrays.get(_LENGTHS + key)) for key in keys}
