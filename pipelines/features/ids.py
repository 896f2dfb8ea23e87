"""Text to ids, by a vocabulary or a hash. All the features' values are found in one pass."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.features import hashing, spellings
from xdeepfm.pipelines.features.bags import MISSING, UNKNOWN
from xdeepfm.pipelines.features.cells import Text
from xdeepfm.pipelines.features.kinds.base import Ids, Kind, Learned, Lookup, hashed_ids
from xdeepfm.pipelines.io.readers.records import Array


class IdFinder:
    def __init__(self, kinds: Mapping[str, Kind]) -> None:
        self._places = {name: at for at, name in enumerate(kinds)}
        tables = pa.array([kind.table(name) for name, kind in kinds.items()], pa.string())
        self._tables = hashing.hash_text(tables)
        self._buckets = np.array([kind.hash_buckets(name) or 0 for name, kind in kinds.items()])
        self._exact = np.array([kind.is_exact(name) for name, kind in kinds.items()])

    def find(self, texts: Mapping[str, Text], learned: Learned) -> Ids:
        if not texts:
            return {}
        sizes = [len(text.values) for text in texts.values()]
        values = pa.concat_arrays([text.values for text in texts.values()])
        features = np.array([self._places[name] for name in texts]).repeat(sizes)
        ids = self._of_values(values, features, learned)
        found, start = {}, 0
        for (name, text), size in zip(texts.items(), sizes, strict=True):
            found[name] = text.spread(ids[start : start + size], MISSING)
            start += size
        return found

    def _of_values(self, values: pa.Array, features: Array, learned: Learned) -> Array:
        hashes, buckets = hashing.hash_text(values), self._buckets[features]
        ids, hashed = np.empty(len(hashes), np.int32), buckets > 0
        if hashed.any():
            ids[hashed] = hashed_ids(hashes[hashed], buckets[hashed])
        if (listed := ~hashed).any():
            keys = hashing.vocabulary_keys(hashes[listed], self._tables[features[listed]])
            ids[listed] = learned.lookup(keys)
        if learned.is_whole and (unknown := ids == UNKNOWN).any():
            own = features[unknown]
            ids[unknown] = _ids_if_respelt(
                values.filter(unknown), self._tables[own], self._exact[own], learned.lookup
            )
        return ids


def _ids_if_respelt(values: pa.Array, tables: Array, exact: Array, lookup: Lookup) -> Array:
    """Of values that are unknown as they stand."""
    ids = np.full(len(values), UNKNOWN)
    for places, spelt in spellings.alternatives(values, exact):
        found = lookup(hashing.vocabulary_keys(hashing.hash_text(spelt), tables[places]))
        ids[places] = np.where(ids[places] == UNKNOWN, found, ids[places])
    return ids
