"""The base class of the kinds of feature. Its defaults suit a feature with one id in each row."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from xdeepfm.configs.checks import require_defaults
from xdeepfm.configs.schema import MAX_ROWS, Feature
from xdeepfm.pipelines.features.bags import (
    FIRST_ID,
    IDS,
    MISSING,
    UNKNOWN,
    Bag,
    Column,
    Encoded,
    column_of,
)
from xdeepfm.pipelines.features.cells import ColumnContext, Text
from xdeepfm.pipelines.features.sketch import Sketch
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.features.vectors import Vectors
from xdeepfm.pipelines.readers.records import Problems

MAX_VALUES = 10_000  # in one field of one row
VOCABULARY_OPTIONS = frozenset({"min_count", "max_size"})

Fitted = dict[str, Any]  # what a feature learns from the training rows, besides a vocabulary
KeySearch = Callable[[np.ndarray], np.ndarray]  # vocabulary keys to ids
Ids = Mapping[str, np.ndarray]  # by feature: the id of each cell of its text
Observations = Counter[Any]  # what some rows say about the options that a config leaves to the data


@dataclass
class Parsed:
    """Holds a feature's parsed cells: text for a vocabulary or a hash, numbers, or both."""

    text: Text | None = None
    lengths: np.ndarray | None = None  # the values in each row, if a row may have several
    weights: np.ndarray | None = None
    numbers: np.ndarray | None = None
    vectors: Vectors | None = None
    # If some values were given their plain spelling: all as they were written, the same in that
    # spelling, and the row of each.
    respelt: tuple[Text, Text, np.ndarray] | None = None
    has_several: np.ndarray | None = None  # by row, if its values may have been cut out of text
    raw: Values | None = None  # for a kind whose `observe` needs more than was parsed

    def present(self) -> int:
        """Counts the values that are not missing."""
        if self.vectors is not None:
            return int(np.count_nonzero(self.vectors.lengths))
        if self.numbers is not None:
            return int((~np.isnan(self.numbers)).sum())
        return int((self.text.index >= 0).sum()) if self.text else 0


@dataclass(frozen=True)
class Learned:
    """Holds what was learned from the training rows: the fitted statistics and the vocabularies."""

    fitted: Mapping[str, Fitted]
    lookup: KeySearch
    is_whole: bool = False  # whether it knows every key, and not only those that were asked for


@dataclass(frozen=True)
class InferredOptions:
    """Holds the values inferred from the data for options that the config left open."""

    options: dict[str, Any]
    changes_rows: bool  # whether they were parsed in a way that these options do not give
    warning: str | None = None
    note: str | None = None  # for the log
    owner: str | None = None  # the feature that takes them, if it is another


@dataclass(frozen=True)
class ModelInputs:
    ids: bool = True  # into a table
    dense: bool = False  # a number
    continuous: bool = False  # its vector is only that number times one embedding
    linear_only: bool = False  # other towers see it only if their `fields` name it
    projected: int = 0  # the length of a vector of numbers, whose projection is added to its row
    sequence: int = 0  # the places of a history, which is pooled by attention to `target`
    target: str | None = None


@dataclass
class Counts:
    """Counts a feature's values in some encoded rows."""

    values: int = 0
    missing: int = 0  # rows
    unknown: int = 0  # values
    rows: int = 0

    def add(self, other: "Counts") -> None:
        self.values += other.values
        self.missing += other.missing
        self.unknown += other.unknown
        self.rows += other.rows


class Kind:
    """One instance serves all of a config's features of its kind. Methods take their names."""

    options: ClassVar[frozenset[str]]  # the keys under `features.NAME` that apply
    sliced_by_default: ClassVar[bool] = False
    can_be_crossed: ClassVar[bool] = True
    tree_input: ClassVar[str] = "id"  # see forest.py
    json_types: ClassVar[tuple[str, ...]] = ("string", "number", "boolean")  # of a request's cell
    most_values: ClassVar[int] = MAX_ROWS  # that a vocabulary can reach

    def __init__(self, features: Mapping[str, Feature], kinds: Mapping[str, "Kind"]) -> None:
        """Both mappings hold every feature of the config, since one may share or cross another."""
        self.features, self.kinds = features, kinds

    # What the config declares

    def check(self, name: str) -> None:
        """Raises UserError if the feature's options contradict each other."""
        feature = self.features[name]
        if feature.hash_buckets:
            unused, reason = VOCABULARY_OPTIONS | {"vectors"}, "does not apply to a hashed feature"
            require_defaults(feature, unused, f"features.{name}", reason)

    def raw_column(self, name: str) -> str | None:
        return self.features[name].column or name

    def parts(self, name: str) -> list[str]:
        """Returns the features whose parsed cells this one is made from."""
        return [name]

    def stored_columns(self, name: str) -> list[str]:
        """Returns the feature's columns in a shard, where each is followed by `:NAME`."""
        return [IDS]

    def model_inputs(self, name: str) -> ModelInputs:
        return ModelInputs()

    def is_multi_valued(self, name: str) -> bool:
        return False

    def table(self, name: str) -> str:
        """Returns the feature whose vocabulary and embeddings this one uses."""
        return self.features[name].share or name

    def hash_buckets(self, name: str) -> int | None:
        return self.features[self.table(name)].hash_buckets

    def has_vocabulary(self, name: str) -> bool:
        return self.model_inputs(name).ids and not self.hash_buckets(name)

    def fixed_values(self, name: str) -> list[str]:
        """Returns the values that get an id whether or not a training row has them."""
        return []

    def is_exact(self, name: str) -> bool:
        """Says whether the feature's values are ids exactly as they are written."""
        return bool(self.features[self.table(name)].exact)

    def is_legacy(self, name: str) -> bool:
        """Says whether the feature or its shared table was learned under an earlier encoding."""
        return self.features[name].legacy or self.features[self.table(name)].legacy

    # From raw cells to stored columns

    def parse(self, name: str, cells: pa.Array, context: ColumnContext) -> Parsed:
        """Parses the cells, and rejects the rows of those that cannot be read."""
        raise NotImplementedError

    def parse_plain(self, name: str, cells: list[Any], context: ColumnContext) -> Parsed | None:
        """Parses a few Python values that need no cleaning as `parse` would, or returns None."""
        return None

    def check_rows(self, name: str, parsed: Mapping[str, Parsed], problems: Problems) -> None:
        """Rejects rows that are invalid only when several features are taken together."""

    def observe(self, name: str, cells: Parsed, files: np.ndarray) -> Observations:
        """Counts the evidence that `infer_options` needs.

        `files` numbers each training row's file, and is -1 for other rows.
        """
        return Counter()

    def infer_options(self, name: str, found: Observations) -> InferredOptions | None:
        """Infers options from the sum of what `observe` found.

        It is called only if that is not empty.
        """
        raise NotImplementedError

    def sketch(self, name: str, cells: Parsed, trained_on: np.ndarray) -> Sketch | None:
        """Summarises what `fit` needs to know of the training rows, if anything."""
        if cells.numbers is None:
            return None
        return Sketch.of(cells.numbers[trained_on], len(trained_on))

    def fit(self, name: str, sketch: Sketch) -> Fitted:
        """Fits the feature's statistics from the sum of the sketches."""
        return {}

    def encode(
        self, names: Sequence[str], parsed: Mapping[str, Parsed], learned: Learned, ids: Ids
    ) -> dict[str, Column]:
        """Returns the stored columns of all these features."""
        columns: dict[str, Column] = {}
        for name in names:
            columns |= Bag(ids[name], parsed[name].lengths, parsed[name].weights).columns(name)
        return columns

    def cross_hashes(self, name: str, parsed: Mapping[str, Parsed], learned: Learned) -> Bag:
        """Returns what the feature gives to a cross: a hash of each value, even a rare one."""
        cells = parsed[name]
        assert cells.text is not None
        hashes = cells.text.spread(cells.text.hashes, 0)
        return Bag(hashes, cells.lengths, cells.weights)

    # Describing it

    def table_rows(self, name: str, fitted: Fitted, vocabulary_size: int) -> int:
        if not self.model_inputs(name).ids:
            return 0
        return FIRST_ID + (self.hash_buckets(name) or vocabulary_size)

    def count(self, name: str, rows: Encoded) -> Counts:
        if IDS not in self.stored_columns(name):
            return Counts(values=len(rows), rows=len(rows))
        ids, lengths = column_of(rows, f"{IDS}:{name}")
        missing = np.count_nonzero(ids == MISSING)
        if lengths is not None:
            missing += np.count_nonzero(lengths == 0)
        return Counts(len(ids), int(missing), int(np.count_nonzero(ids == UNKNOWN)), len(rows))

    def can_slice(self, name: str) -> bool:
        """Says whether the feature's ids stand for something that the report can name."""
        return self.has_vocabulary(name)

    def id_bounds(self, name: str, fitted: Fitted) -> list[float] | None:
        """Returns the boundaries between a number's ranges, if the ids stand for ranges."""
        return None

    def largest_fit(self, name: str) -> Fitted:
        """Returns the largest result that `fit` could give, for sizing a cluster."""
        return {}

    def longest_bag(self, name: str) -> int:
        """Returns the most ids that a row can have, for the same estimate."""
        return self.features[name].max_length or 1


def hashed_ids(hashes: np.ndarray, buckets: np.ndarray | int) -> np.ndarray:
    return FIRST_ID + (hashes % np.asarray(buckets, np.uint64)).astype(np.int64)
