"""Encodes raw columns as the columns that a model reads. Each feature's kind does its work."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from xdeepfm.configs.checks import require, require_choice, require_defaults
from xdeepfm.configs.schema import Data, Feature, Task
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines.artifacts.dataset import with_inferred_options
from xdeepfm.pipelines.features import hashing, spellings
from xdeepfm.pipelines.features.bags import MISSING, UNKNOWN, Column
from xdeepfm.pipelines.features.cells import ColumnContext, Text
from xdeepfm.pipelines.features.kinds import KINDS
from xdeepfm.pipelines.features.kinds.base import MAX_VALUES, Ids, Kind, Learned, Parsed, hashed_ids
from xdeepfm.pipelines.readers.in_memory import from_values
from xdeepfm.pipelines.readers.records import Problems, Records

# Raise this with any change to what raw files become: in a reader, a parser, a kind or the split.
# Datasets record it, and one of another version is out of date. Where a change would alter a stored
# model's scores, `Feature.legacy` keeps the earlier reading.
ENCODING_VERSION = 3
FEW_TO_HASH = 1000  # features with fewer distinct values, on average, are hashed in one call
Names = Sequence[str] | None  # of some features, or all
_NONE: Ids = {}
# The hashes of each truth's spellings, and of those to try in their place.
_TRUTHS = [
    (hashing.hash_text(list(others)), hashing.hash_text(list(others.values())))
    for others in spellings.OTHER_TRUTHS
]


class IdFinder:
    """Maps text to ids, by a vocabulary or a hash, for all the features in one pass."""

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
        words = None
        if all(isinstance(text.given, list) for text in texts.values()):
            words = [word for text in texts.values() for word in text.given]
            hashes = hashing.hash_text(words)
        elif learned.is_whole and sum(sizes) < len(texts) * FEW_TO_HASH:
            hashes = hashing.hash_text(_all_values(texts))
        else:  # preprocessing has kept only the hashes
            hashes = np.concatenate([text.hashes for text in texts.values()])
        features = np.array([self._places[name] for name in texts]).repeat(sizes)
        if self._has_hashed:
            buckets, ids = self._buckets[features], np.empty(len(hashes), np.int32)
            hashed, listed = buckets > 0, buckets == 0
            ids[hashed] = hashed_ids(hashes[hashed], buckets[hashed])
            ids[listed] = self._look_up(hashes[listed], features[listed], learned)
        else:
            ids = self._look_up(hashes, features, learned).astype(np.int32)
        if learned.is_whole and np.count_nonzero(ids == UNKNOWN):
            self._try_other_spellings(ids, words or _all_values(texts), hashes, features, learned)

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
        """Looks up the unknown values again in other spellings, and changes `ids` in place."""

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


def _all_values(texts: Mapping[str, Text]) -> pa.Array:
    return pa.concat_arrays([text.values for text in texts.values()])


class Encoder:
    """Parses cells by the config alone, and encodes them with what training has fitted."""

    def __init__(
        self, features: Mapping[str, Feature], tasks: Mapping[str, Task] | None = None
    ) -> None:
        """Creates an encoder. Only a caller that reads labelled rows needs `tasks`."""
        self.features, self.tasks = features, tasks or {}
        self.kinds: dict[str, Kind] = {}  # by feature
        instances = {name: kind(features, self.kinds) for name, kind in KINDS.items()}
        for name, feature in features.items():
            require_choice(feature.kind, f"features.{name}.kind", KINDS)
            self.kinds[name] = instances[feature.kind]

    def with_options(self, options: Mapping[str, Mapping[str, Any]]) -> "Encoder":
        """Returns an encoder with these values, by feature, for the options that were inferred."""
        return Encoder(with_inferred_options(self.features, options), self.tasks)

    def check(self, label: str) -> None:
        keys = {field.name for field in dataclasses.fields(Feature)} - {"kind", "legacy", "dim"}
        labels = label_columns(self.tasks)
        for name, kind in self.kinds.items():
            feature, key = self.features[name], f"features.{name}"
            reason = f"does not apply to a {feature.kind} feature"
            require_defaults(feature, keys - kind.options, key, reason)
            column = feature.column or name
            require(column != label, f"{key} reads the label column.")
            require(column not in labels, f"{key} reads the label of {labels.get(column)}.")
            kind.check(name)

    def columns(self, names: Names = None) -> dict[str, str]:
        """Returns the raw columns that are read, each with a config key that asks for it."""
        return {column: f"features.{name}" for name, column in self._raw_columns(names).items()}

    def vocabularies(self) -> list[str]:
        """Returns the tables that have a vocabulary."""
        return [
            name
            for name, kind in self.kinds.items()
            if kind.has_vocabulary(name) and kind.table(name) == name
        ]

    def id_features(self) -> list[str]:
        """Returns the features whose values are ids, of which new ones may appear later."""
        return [
            name
            for name, kind in self.kinds.items()
            if "share" in kind.options and kind.has_vocabulary(name)
        ]

    def number_columns(self) -> set[str]:
        """Returns the raw columns that are read only as single numbers."""
        numeric = [name for name, kind in self.kinds.items() if kind.model_inputs(name).dense]
        others = [
            name
            for name, kind in self.kinds.items()
            if kind.raw_column(name) and name not in numeric
        ]
        return self.columns(numeric).keys() - self.columns(others).keys()

    def parse(
        self,
        records: Records,
        data: Data,
        names: Names = None,
        objects: Mapping[str, list[Any]] | None = None,
    ) -> dict[str, Parsed]:
        """Parses the features' cells, and adds the rows that cannot be read to `records.problems`.

        `objects` has more columns of the same rows, as Python values.
        """
        parsed = {}
        for name, column in self._raw_columns(names).items():
            kind, context = self.kinds[name], self.context(name, data, records.problems)
            if objects and column in objects:
                values = objects[column]
                parsed[name] = kind.parse_plain(name, values, context) or kind.parse(
                    name, from_values(column, values, records.problems), context
                )
            else:
                parsed[name] = kind.parse(name, records.columns[column], context)
        for name in self._chosen(names):
            self.kinds[name].check_rows(name, parsed, records.problems)
        return parsed

    def context(self, name: str, data: Data, problems: Problems) -> ColumnContext:
        """Says how to read the cells of a feature that has a raw column."""
        column = self._all_raw_columns[name]
        # A log's mark for a missing value, such as 0, is no such thing in a count of ours.
        usual = [] if column in data.aggregates else data.missing
        if (missing := [*usual, *self.features[name].missing]) != data.missing:
            data = dataclasses.replace(data, missing=missing)
        return ColumnContext(column, data, problems, None, name in self._legacy)

    def row_sizes(self, parsed: Mapping[str, Parsed], rows: int, names: Names = None) -> np.ndarray:
        """Estimates how many values each row will have once it is encoded."""
        sizes, single_valued = np.zeros(rows, np.int64), 0
        for name in self._chosen(names):
            parts = self.kinds[name].parts(name)
            bags = [each for part in parts if (each := parsed[part].lengths) is not None]
            if bags:
                sizes += np.clip(np.prod(bags, 0, float), 1, MAX_VALUES).astype(np.int64)
            else:
                single_valued += 1
        return sizes + single_valued

    def encode(
        self, parsed: Mapping[str, Parsed], learned: Learned, names: Names = None, ids: Ids = _NONE
    ) -> dict[str, pa.Array]:
        """Returns the columns that shards store, in the order of the features.

        `ids` has each cell's id for the features whose values need not be looked up.
        """
        columns = self.encode_in_numpy(parsed, learned, names, ids)
        declared = [
            f"{column}:{name}"
            for name in self._chosen(names)
            for column in self.kinds[name].stored_columns(name)
        ]
        assert len(declared) == len(columns)
        return {key: columns[key].to_arrow() for key in declared}

    def encode_in_numpy(
        self, parsed: Mapping[str, Parsed], learned: Learned, names: Names = None, ids: Ids = _NONE
    ) -> dict[str, Column]:
        by_kind: dict[Kind, list[str]] = {}
        texts = {}
        for name in self._chosen(names):
            by_kind.setdefault(self.kinds[name], []).append(name)
            if name in parsed and name not in ids and (text := parsed[name].text):
                texts[name] = text
        ids = {**ids, **self._id_finder.find(texts, learned)}
        columns: dict[str, Column] = {}
        for kind, own in by_kind.items():
            columns |= kind.encode(own, parsed, learned, ids)
        return columns

    @functools.cached_property
    def _id_finder(self) -> IdFinder:
        return IdFinder(self.kinds)

    @functools.cached_property
    def _legacy(self) -> frozenset[str]:
        return frozenset(name for name, kind in self.kinds.items() if kind.is_legacy(name))

    @functools.cached_property
    def _all_raw_columns(self) -> dict[str, str]:
        kinds = self.kinds.items()
        return {name: column for name, kind in kinds if (column := kind.raw_column(name))}

    def _chosen(self, names: Names) -> Sequence[str]:
        return list(self.features) if names is None else names

    def _raw_columns(self, names: Names) -> dict[str, str]:
        """Returns the raw column of each of these features, or of those they are made from."""
        if names is None:
            return self._all_raw_columns
        parts = {part for name in names for part in self.kinds[name].parts(name)}
        return {name: column for name, column in self._all_raw_columns.items() if name in parts}


def search(keys: np.ndarray, ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Finds the ids of the `wanted` keys among sorted `keys`. A key that is absent gets UNKNOWN."""
    if not len(keys):
        return np.full(len(wanted), UNKNOWN)
    order = wanted.argsort()  # searching in order stays in cache, and in the mapped pages
    at = np.empty(len(wanted), np.int64)
    at[order] = np.minimum(keys.searchsorted(wanted[order]), len(keys) - 1)
    return np.where(keys[at] == wanted, ids[at], UNKNOWN)
