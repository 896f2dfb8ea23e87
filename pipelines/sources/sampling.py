# ruff: noqa
"""Draws a few of a log's raw rows in this process, for the check before serving."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.sources.added import AddedColumns
from xdeepfm.pipelines.sources.raw_rows import FileSet, RawRows

from xdeepfm.pipelines.sources.raw_rows import sample_rows as draw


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
