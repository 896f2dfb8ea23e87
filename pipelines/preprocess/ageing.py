"""How a parent's vocabulary ages: its counts halve, and values that are no longer seen leave it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.artifacts import dataset_files
from xdeepfm.pipelines.artifacts.dataset import Ageing, StoredDataset
from xdeepfm.pipelines.engine.spark import Batches, Engine, one_row
from xdeepfm.pipelines.features.bags import FIRST_ID
from xdeepfm.pipelines.preprocess import entries
from xdeepfm.pipelines.preprocess.entries import NO_ID


@dataclass(frozen=True)
class ParentVocabulary:
    urls: list[str]
    tables: list[str]  # of the new dataset. The parent's other ones are dropped
    days: int  # the parent's own
    ageing: Ageing

    @classmethod
    def of(cls, parent: StoredDataset, tables: list[str], ageing: Ageing) -> "ParentVocabulary":
        return cls([parent.url_of(path) for path in parent.vocabulary], tables, parent.days, ageing)

    def entries(self, number: int) -> Iterator[pa.RecordBatch]:
        """Those of one file that stay, as they are after the new days."""
        for stored in dataset_files.vocabulary_batches(self.urls[number]):
            stays = pc.is_in(stored["table"], pa.array(self.tables, pa.string()))
            if self.ageing.evict_days:
                stays = pc.and_(stays, pc.less(stored["idle"], self.ageing.evict_days))
            if not len(stored := stored.filter(stays)):
                continue
            table = pc.index_in(stored["table"], pa.array(self.tables))
            keys, ids = stored["key"].to_numpy(), stored["id"].fill_null(NO_ID).to_numpy()
            counts = self._halved(stored["count"].to_numpy(), keys, has_id=ids != NO_ID)
            idle = stored["idle"].to_numpy() + self.ageing.days
            yield entries.of(table, keys, stored["value"], counts, ids, idle=idle)

    def _halved(self, counts: np.ndarray, keys: np.ndarray, has_id: np.ndarray) -> np.ndarray:
        """Each value has a day of its own, so that they do not all go at once."""
        if not (half_life := self.ageing.half_life_days):
            return counts
        before = self.days + keys % half_life
        halvings = (before + self.ageing.days) // half_life - before // half_life
        halved = counts >> np.minimum(halvings, 63)
        return np.maximum(halved, has_id & (counts > 0))  # 0 would say that it was never trained


def write_freed(
    engine: Engine, parent: StoredDataset, vocabulary: ParentVocabulary, build: str
) -> dict[str, str]:
    """Lists each table's rows that no value keeps. Returns the files, by table."""
    evict_days = vocabulary.ageing.evict_days or np.inf
    rows = [
        (number, info.table_rows)
        for number, name in enumerate(vocabulary.tables)
        if (info := parent.fields.get(name)) and (info.free_rows or info.longest_idle >= evict_days)
    ]

    def write(place: int) -> Batches:
        number, size = rows[place]
        is_free = np.arange(size, dtype=np.int32) >= FIRST_ID
        for file in range(len(vocabulary.urls)):
            for kept in vocabulary.entries(file):
                is_free[kept["id"].to_numpy()[kept["table"].to_numpy() == number]] = False
        if is_free.any():
            path = dataset_files.write_freed(build, number, np.flatnonzero(is_free))
            yield one_row(table=vocabulary.tables[number], path=path)

    if not rows:
        return {}
    return dict(
        sorted(engine.collect(engine.for_each(len(rows), write, "table string, path string")))
    )
