"""Metrics for each of a field's commonest values, or for each range of a number."""

import itertools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.artifacts.dataset import FieldInfo, StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import vocabulary_parts
from xdeepfm.pipelines.evaluation.metrics import Scores
from xdeepfm.pipelines.features.bags import FIRST_ID, IDS, MISSING, UNKNOWN, bags_of
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.storage import Json

MOST_VALUES = 20
OTHERS = FIRST_ID + MOST_VALUES  # ids are in order of frequency
LAST_NAMES = {OTHERS: "(other values)", UNKNOWN: "(unknown)", MISSING: "(missing)"}
CHOSEN = 3  # fields, if the config names none
MOST_WITH_NEW_IDS = 5  # fields
SLICE_CAPACITY = 2**16  # distinct scores


def default_slices(encoder: Encoder, fields: Mapping[str, FieldInfo]) -> list[str]:
    suitable = [
        name
        for name, info in fields.items()
        if encoder.kinds[name].sliced_by_default
        and info.cardinality
        and FIRST_ID + 2 <= info.table_rows <= OTHERS
    ]
    return suitable[:CHOSEN]


class Slicer:
    """Numbers a field's slices, from 0 to `OTHERS`."""

    def __init__(self, name: str, encoder: Encoder, info: FieldInfo) -> None:
        self.name = name
        self.bounds = encoder.kinds[name].id_bounds(name, info.fitted or {})
        self.step = len(self.bounds or []) // MOST_VALUES + 1  # ranges in a slice

    def members(self, table: pa.RecordBatch) -> np.ndarray:
        """(slices, rows). A row with several values is in the slice of each."""
        bags = bags_of(table, [self.name])
        ids, lengths = bags.ids, bags.lengths[0]
        if self.bounds is not None:  # a number is in the range of its first id
            ids, lengths = ids[np.cumsum(lengths) - lengths], np.ones_like(lengths)
            ids = np.where(ids < FIRST_ID, ids, FIRST_ID + (ids - FIRST_ID) // self.step)
        member = np.zeros((OTHERS + 1, len(table)), bool)
        member[np.minimum(ids, OTHERS), np.repeat(np.arange(len(table)), lengths)] = True
        member[MISSING] |= lengths == 0
        return member

    def range_names(self) -> dict[int, str]:
        ends = [None, *(self.bounds or [])[self.step - 1 :: self.step], None]
        names = {}
        for at, (low, high) in enumerate(itertools.pairwise(ends), FIRST_ID):
            words = [] if low is None else [f"from {low:g}"]
            if high is not None:
                words.append(f"below {high:g}")
            names[at] = ", ".join(words) or "any"
        return names


class NewIds:
    """One model's scores on the rows whose id of a feature it does not know, and on the others."""

    def __init__(self, name: str) -> None:
        self.name, self.scores = name, [Scores(SLICE_CAPACITY), Scores(SLICE_CAPACITY)]

    @classmethod
    def worth_showing(cls, dataset: StoredDataset, split: str) -> list["NewIds"]:
        encoder = Encoder(dataset.features)
        single = [
            name for name in encoder.id_features() if not encoder.kinds[name].is_multi_valued(name)
        ]
        rates = {name: dataset.fields[name].unknown_rate[split] for name in single}
        ranked = sorted(rates, key=lambda name: -rates[name])[:MOST_WITH_NEW_IDS]
        return [cls(name) for name in ranked if rates[name] > 0]

    def add(
        self, table: pa.RecordBatch, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        ids = table[f"{IDS}:{self.name}"].to_numpy()
        for scores, rows in zip(self.scores, (ids == UNKNOWN, ids >= FIRST_ID), strict=True):
            scores.add(logits[rows], labels[rows], weights[rows])

    def metrics(self) -> Json:
        return {
            name: own.metrics()
            for name, own in zip(("new", "known"), self.scores, strict=True)
            if own.rows
        }


class Slices:
    """One model's scores in each slice of a dataset's field."""

    def __init__(self, name: str, dataset: StoredDataset) -> None:
        self.name, self.dataset = name, dataset
        self.slicer = Slicer(name, Encoder(dataset.features), dataset.fields[name])
        self.scores = [Scores(SLICE_CAPACITY) for _ in range(OTHERS + 1)]

    def add(
        self, table: pa.RecordBatch, logits: np.ndarray, labels: np.ndarray, weights: np.ndarray
    ) -> None:
        for scores, rows in zip(self.scores, self.slicer.members(table), strict=True):
            if rows.any():
                scores.add(logits[rows], labels[rows], weights[rows])

    def metrics(self) -> list[Json]:
        names = self._values() if self.slicer.bounds is None else self.slicer.range_names()
        return [
            {"value": name, **self.scores[at].metrics()}
            for at, name in (names | LAST_NAMES).items()
            if self.scores[at].rows
        ]

    def _values(self) -> dict[int, str]:
        table = self.dataset.fields[self.name].table
        names: dict[int, str] = {}
        for part in vocabulary_parts(self.dataset, ["table", "value", "id"]):
            common = part.filter((pc.field("table") == table) & (pc.field("id") < OTHERS))
            names |= dict(zip(common["id"].to_pylist(), common["value"].to_pylist(), strict=True))
        return dict(sorted(names.items()))
