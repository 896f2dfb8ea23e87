"""Breaks metrics down by a feature's commonest values, by ranges of a number, or by new ids."""

import functools
import itertools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.artifacts.dataset import FieldInfo, StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import read_vocabulary
from xdeepfm.pipelines.artifacts.results import Metrics
from xdeepfm.pipelines.evaluation.metrics import ScoreHistogram
from xdeepfm.pipelines.features.bags import FIRST_ID, IDS, MISSING, UNKNOWN, bags_of
from xdeepfm.pipelines.features.encoder import Encoder

MAX_VALUES = 20  # that get a slice of their own
OTHER_VALUES = FIRST_ID + MAX_VALUES  # the slice of all rarer values; ids are ordered by frequency
SPECIAL_SLICE_NAMES = {OTHER_VALUES: "(other values)", UNKNOWN: "(unknown)", MISSING: "(missing)"}
MAX_DEFAULT_FEATURES = 3
MAX_NEW_ID_FEATURES = 5
SLICE_CAPACITY = 2**16  # distinct scores


def default_slices(encoder: Encoder, fields: Mapping[str, FieldInfo]) -> list[str]:
    """Returns the features to slice by if the config names none: the first with few values."""
    suitable = [
        name
        for name, info in fields.items()
        if encoder.kinds[name].sliced_by_default
        and info.cardinality
        and FIRST_ID + 2 <= info.table_rows <= OTHER_VALUES
    ]
    return suitable[:MAX_DEFAULT_FEATURES]


class Slicer:
    """Assigns encoded rows to one feature's slices, which are numbered from 0 to `OTHER_VALUES`."""

    def __init__(self, name: str, encoder: Encoder, info: FieldInfo) -> None:
        self.name = name
        self.bounds = encoder.kinds[name].id_bounds(name, info.fitted or {})
        self.buckets_per_slice = len(self.bounds or []) // MAX_VALUES + 1

    def members(self, table: pa.RecordBatch) -> np.ndarray:
        """Returns a (slices, rows) mask. A row with several values is in the slice of each."""
        bags = bags_of(table, [self.name])
        ids, lengths = bags.ids, bags.lengths[0]
        if self.bounds is not None:  # a number belongs to the range of its first id
            ids, lengths = ids[np.cumsum(lengths) - lengths], np.ones_like(lengths)
            ranges = FIRST_ID + (ids - FIRST_ID) // self.buckets_per_slice
            ids = np.where(ids < FIRST_ID, ids, ranges)
        mask = np.zeros((OTHER_VALUES + 1, len(table)), bool)
        mask[np.minimum(ids, OTHER_VALUES), np.repeat(np.arange(len(table)), lengths)] = True
        mask[MISSING] |= lengths == 0
        return mask

    def range_names(self) -> dict[int, str]:
        step = self.buckets_per_slice
        ends = [None, *(self.bounds or [])[step - 1 :: step], None]
        names = {}
        for number, (low, high) in enumerate(itertools.pairwise(ends), FIRST_ID):
            words = [] if low is None else [f"from {low:g}"]
            if high is not None:
                words.append(f"below {high:g}")
            names[number] = ", ".join(words) or "any"
        return names


class SliceMetrics:
    """Accumulates one model's metrics in each slice of one feature."""

    def __init__(self, name: str, dataset: StoredDataset) -> None:
        self.name, self.dataset = name, dataset
        self.slicer = Slicer(name, Encoder(dataset.features), dataset.fields[name])
        self.scores = [ScoreHistogram(SLICE_CAPACITY) for _ in range(OTHER_VALUES + 1)]

    def add(
        self, table: pa.RecordBatch, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        for scores, rows in zip(self.scores, self.slicer.members(table), strict=True):
            if rows.any():
                scores.add(logits[rows], labels[rows], weights[rows])

    def metrics(self) -> list[Metrics]:
        names = self._value_names() if self.slicer.bounds is None else self.slicer.range_names()
        return [
            {"value": name, **self.scores[number].metrics()}
            for number, name in (names | SPECIAL_SLICE_NAMES).items()
            if self.scores[number].rows
        ]

    def _value_names(self) -> dict[int, str]:
        urls = tuple(map(self.dataset.url_of, self.dataset.vocabulary))
        names = _commonest_values(urls).get(self.dataset.fields[self.name].table, {})
        return dict(sorted(names.items()))


@functools.lru_cache(1)
def _commonest_values(vocabulary_urls: tuple[str, ...]) -> dict[str, dict[int, str]]:
    """Reads a vocabulary once for all features and splits. Its URLs hold its fingerprint."""
    by_table: dict[str, dict[int, str]] = {}
    for url in vocabulary_urls:
        part = read_vocabulary(url, ["table", "value", "id"])
        for entry in part.filter(pc.field("id") < OTHER_VALUES).to_pylist():
            by_table.setdefault(entry["table"], {})[entry["id"]] = entry["value"]
    return by_table


class NewIdMetrics:
    """Accumulates one model's metrics separately for a feature's unknown ids and its known ids."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.scores = [ScoreHistogram(SLICE_CAPACITY), ScoreHistogram(SLICE_CAPACITY)]

    @classmethod
    def for_split(cls, dataset: StoredDataset, split: str) -> list["NewIdMetrics"]:
        """Returns one for each of the single-valued features with the most unknown ids."""
        encoder = Encoder(dataset.features)
        rates = {
            name: dataset.fields[name].unknown_rate[split]
            for name in encoder.id_features()
            if not encoder.kinds[name].is_multi_valued(name)
        }
        ranked = sorted(rates, key=lambda name: -rates[name])[:MAX_NEW_ID_FEATURES]
        return [cls(name) for name in ranked if rates[name] > 0]

    def add(
        self, table: pa.RecordBatch, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        ids = table[f"{IDS}:{self.name}"].to_numpy()
        for scores, rows in zip(self.scores, (ids == UNKNOWN, ids >= FIRST_ID), strict=True):
            scores.add(logits[rows], labels[rows], weights[rows])

    def metrics(self) -> dict[str, Metrics]:
        return {
            name: scores.metrics()
            for name, scores in zip(("new", "known"), self.scores, strict=True)
            if scores.rows
        }
