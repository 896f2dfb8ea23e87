"""Compares a side table with the one that it would replace, by the limits of `retrain.checks`."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.configs.schema.gate import Checks
from xdeepfm.pipelines.artifacts.lookups import IdRule
from xdeepfm.pipelines.features.cells import ColumnContext, is_list, to_lists
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.numbers import to_numbers
from xdeepfm.pipelines.lookups.columns import LATEST, NO_KEY, ParsedColumns
from xdeepfm.pipelines.lookups.joins import SideTable, stored_name
from xdeepfm.pipelines.lookups.snapshots import present_keys
from xdeepfm.pipelines.lookups.timelines import Timeline
from xdeepfm.pipelines.readers.records import Problems, Records

SAMPLED_KEYS = 4096
MIN_VALUES = 10  # a column's values are compared only if the samples have this many
HARMLESS_LOSS = 0.02  # a table may shrink if the match rate of new rows falls by no more than this


class TableState:
    """The newest state of a stored side table, with a sample of its keys."""

    def __init__(self, table: SideTable, timelines: list[pa.RecordBatch]) -> None:
        self.table, self._timelines = table, list(map(Timeline, timelines))
        self.size, self.sampled_keys = 0, np.zeros(0, np.int64)
        for keys in map(present_keys, timelines):  # keys are hashes, so the first are a sample
            self.size += len(keys)
            needed = SAMPLED_KEYS - len(self.sampled_keys)
            self.sampled_keys = np.append(self.sampled_keys, keys[:needed])
        self.match_rate: float | None = None  # set by `join`

    def newest_rows(self, keys: np.ndarray) -> pa.RecordBatch:
        parts, times = self._timelines, np.full(len(keys), LATEST)
        return self.table.search_parts(len(parts), parts.__getitem__, keys, times)

    def share_found(self, keys: np.ndarray) -> float:
        return float(self.newest_rows(keys)["matched"].true_count / max(1, len(keys)))

    def join(self, records: Records, data: Data, ids: IdRule) -> None:
        """Measures the rows' match rate, and adds the columns that later joins may use as keys."""
        if records.columns.keys() >= set(self.table.keys):
            keys = ParsedColumns(records, data).keys(self.table.keys, ids)
            if (keys != NO_KEY).any():
                self.match_rate = self.share_found(keys)
            results = self.newest_rows(keys)
            records.columns |= {name: results[stored_name(name)] for name in self.table.outputs}


@dataclass
class TableChange:
    before: TableState | None  # None if no table was stored, or the stored one is damaged
    after: TableState
    trained_rate: float  # the share of the model's training rows that had a match
    has_new_rows: bool  # whether the match rates were measured on rows as recent as the table
    limits: Checks

    def key_faults(self) -> Iterator[str]:
        """Reports lost keys. A table may lose any number, as long as new rows still match."""
        before, after, limits = self.before, self.after, self.limits
        setting, keys = after.table.setting, ", ".join(after.table.keys)
        baseline = self.trained_rate
        if before and before.match_rate is not None:
            baseline = before.match_rate
        loss = 0.0 if after.match_rate is None else baseline - after.match_rate

        is_harmless = self.has_new_rows and after.match_rate is not None and loss <= HARMLESS_LOSS
        if before and after.size < limits.least_size * before.size and not is_harmless:
            yield (
                f"{setting} has {after.size:,} keys, where it had {before.size:,} "
                "(retrain.checks.least_size)"
            )
        elif loss > limits.missing_rise * max(baseline, self.trained_rate):
            yield (
                f"{after.match_rate:.0%} of a sample of the log's rows have a match in {setting} "
                f"by {keys}, where {baseline:.0%} had (retrain.checks.missing_rise)"
            )
        elif before and not is_harmless:
            gone = 1 - after.share_found(before.sampled_keys)
            if gone > limits.missing_rise:
                yield f"{gone:.0%} of the keys of {setting} are gone (retrain.checks.missing_rise)"

    def column_faults(self, name: str, data: Data, encoder: Encoder) -> Iterator[str]:
        if self.before is None:
            return
        limits, column = self.limits, f"the column {name!r} of {self.after.table.setting}"
        old, new = (
            each.newest_rows(each.sampled_keys)[stored_name(name)]
            for each in (self.before, self.after)
        )
        was_empty, is_empty = _empty_share(old, name, data), _empty_share(new, name, data)
        if is_empty - was_empty > limits.missing_rise:
            yield (
                f"{column} is empty in {is_empty:.0%} of the rows, where it was in {was_empty:.0%} "
                "(retrain.checks.missing_rise)"
            )
            return
        kinds = {
            feature.kind
            for feature_name, feature in encoder.features.items()
            if encoder.kinds[feature_name].raw_column(feature_name) == name
        }
        if "numeric" in kinds and limits.unit_change:
            factor = _typical_size(new, name, data) / _typical_size(old, name, data)
            if max(factor, 1 / factor) > limits.unit_change:
                yield (
                    f"{column} has numbers {factor:.3g} times their former size "
                    "(retrain.checks.unit_change)"
                )
        elif "categorical" in kinds:
            old_ids, new_ids = _ids(old, name, data), _ids(new, name, data)
            if min(len(old_ids), len(new_ids)) >= MIN_VALUES:
                unknown = 1 - np.isin(new_ids, old_ids).mean()
                # The share of values that occur once estimates how often a new one is normal.
                expected = (np.unique(old_ids, return_counts=True)[1] == 1).sum() / len(old_ids)
                if unknown - expected > limits.unknown_rise:
                    yield (
                        f"{column} has a new value in {unknown:.0%} of the rows "
                        "(retrain.checks.unknown_rise)"
                    )


def _ids(values: pa.Array, name: str, data: Data) -> np.ndarray:
    """Returns a hash of each value that is not missing."""
    keys = ParsedColumns(Records({name: values}, np.arange(len(values)), 0), data).keys([name])
    return keys[keys != NO_KEY]


def _empty_share(values: pa.Array, name: str, data: Data) -> float:
    filled = to_lists(values).lengths if is_list(values) else _ids(values, name, data)
    return float(1 - np.count_nonzero(filled) / max(1, len(values)))


def _typical_size(values: pa.Array, name: str, data: Data) -> float:
    """Returns the geometric mean of the numbers other than 0, or NaN if there are too few."""
    sizes = np.abs(to_numbers(values, ColumnContext(name, data, Problems())))
    sizes = sizes[sizes > 0]
    return float(np.exp(np.log(sizes).mean())) if len(sizes) >= MIN_VALUES else np.nan
