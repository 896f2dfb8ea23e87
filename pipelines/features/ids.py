"""Text to ids, by a vocabulary or a hash. All the features' values are found in one pass."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.features import hashing, spellings
from xdeepfm.pipelines.features.bags import MISSING, UNKNOWN
from xdeepfm.pipelines.features.cells import Text
from xdeepfm.pipelines.features.kinds.base import Ids, Kind, Learned, hashed_ids

# The hashes of each truth's spellings, and of those to try in their place.
_TRUTHS = [
    (hashing.hash_text(list(others)), hashing.hash_text(list(others.values())))
    for others in spellings.OTHER_TRUTHS
]


class IdFinder:
    def __init__(self, kinds: Mapping[str, Kind]) -> None:
        self._places = {name: at for at, name in enumerate(kinds)}
        self._tables = hashing.hash_text([kind.table(name) for name, kind in kinds.items()])
        self._buckets = np.array([kind.hash_buckets(name) or 0 for name, kind in kinds.items()])
        self._exact = np.array([kind.is_exact(name) for name, kind in kinds.items()])
        self._has_hashed = self._buckets.any()

    def find(self, texts: Mapping[str, Text], learned: Learned) -> Ids:
        if not texts:
            return {}
        sizes = [len(text.given) for text in texts.values()]
        if all(isinstance(text.given, list) for text in texts.values()):
            values = [word for text in texts.values() for word in text.given]
        else:
            values = pa.concat_arrays([text.values for text in texts.values()])
        features = np.array([self._places[name] for name in texts]).repeat(sizes)
        hashes = hashing.hash_text(values)
        if self._has_hashed:
            buckets, ids = self._buckets[features], np.empty(len(hashes), np.int32)
            hashed, listed = buckets > 0, buckets == 0
            ids[hashed] = hashed_ids(hashes[hashed], buckets[hashed])
            ids[listed] = self._look_up(hashes[listed], features[listed], learned)
        else:
            ids = self._look_up(hashes, features, learned).astype(np.int32)
        if learned.is_whole and np.count_nonzero(ids == UNKNOWN):
            self._try_other_spellings(ids, values, hashes, features, learned)

        found, start = {}, 0
        for (name, text), size in zip(texts.items(), sizes, strict=True):
            found[name] = text.spread(ids[start : start + size], MISSING)
            start += size
        return found

    def _look_up(self, hashes: np.ndarray, features: np.ndarray, learned: Learned) -> np.ndarray:
        return learned.lookup(hashing.vocabulary_keys(hashes, self._tables[features]))

    def _try_other_spellings(
        self,
        ids: np.ndarray,
        values: Any,
        hashes: np.ndarray,
        features: np.ndarray,
        learned: Learned,
    ) -> None:
        """Changes the ids of values that are unknown as they stand."""

        def try_hashes(places: np.ndarray, others: np.ndarray) -> None:
            if len(places):
                found = self._look_up(others, features[places], learned)
                ids[places] = np.where(ids[places] == UNKNOWN, found, ids[places])

        (unknown,) = (ids == UNKNOWN).nonzero()
        exact = unknown[self._exact[features[unknown]]]
        if isinstance(values, list):
            exact = np.array([at for at in exact if spellings.has_alternatives(values[at])], int)
        if len(exact):
            array = pa.array(values, pa.string()) if isinstance(values, list) else values
            for places, spelt in spellings.alternatives(array.take(exact)):
                try_hashes(exact[places], hashing.hash_text(spelt))
        for written, others in _TRUTHS:
            words, places = (written[:, None] == hashes[unknown]).nonzero()
            try_hashes(unknown[places], others[words])
