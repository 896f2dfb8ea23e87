"""Decides which of the lookups' columns have exact ids, by the rule that features follow."""

from collections.abc import Collection, Mapping

import numpy as np

from xdeepfm.configs.schema import Data, Feature
from xdeepfm.pipelines.engine import exchange
from xdeepfm.pipelines.engine.spark import Batches, Engine
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.spellings import two_spellings
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.sources.raw_rows import RawRows


def declared(data: Data, features: Mapping[str, Feature], are_trained: bool) -> dict[str, bool]:
    """Returns, by column, what the features say. Those of a trained model leave nothing open."""
    found: dict[str, bool] = {}
    for name, kind in Encoder(features).kinds.items():
        column, exact = kind.raw_column(name), features[kind.table(name)].exact
        if column in data.aggregates:
            column = data.aggregates[column].of
        if column and "share" in kind.options and (are_trained or exact is not None):
            found[column] = found.get(column, False) or bool(exact)
    return found


def in_two_spellings(engine: Engine, raw: RawRows, columns: Collection[str]) -> set[str]:
    """Returns the columns in which one file has two spellings of a value, such as 1.1 and 1.10."""

    def task(partition: int) -> Batches:
        found: set[str] = set()
        for run in raw.runs(partition, {}, columns):
            for name in set(columns) - found:
                written, merged = Values.of(run.records, name, raw.data).written_and_ids()
                if merged is not written:
                    files = np.unique(run.urls, return_inverse=True)[1]
                    if two_spellings(written, merged, files):
                        found.add(name)
        yield exchange.account(partition, found)

    if not (columns and len(raw.partitions)):
        return set()
    reporting = exchange.reporting_bad_input(task)
    return set().union(
        *exchange.accounts(engine.for_each(len(raw.partitions), reporting, exchange.MESSAGES))
    )
