"""A numeric feature gives its standard score as a dense value, and table rows by its `encoding`."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from xdeepfm.configs.checks import require, require_defaults
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import FIRST_ID, IDS, MISSING, VALUE, WEIGHTS, Bag, Column
from xdeepfm.pipelines.features.cells import ColumnContext, whole_numbers
from xdeepfm.pipelines.features.kinds.base import (
    VOCABULARY_OPTIONS,
    Fitted,
    Ids,
    Kind,
    Learned,
    ModelInputs,
    Parsed,
)
from xdeepfm.pipelines.features.numbers import LARGEST, narrowed_number, plain_numbers
from xdeepfm.pipelines.features.sketch import Sketch, signed_log
from xdeepfm.pipelines.features.values import Values

CLIP = 10.0  # standard deviations
VALUES_AT_ONCE = 2**14  # features of few rows are encoded together
# A binary search mispredicts its branches, so it is faster to compare many rows with every edge.
MANY_ROWS, FEW_EDGES = 2**11, 100
_ENCODING_OPTIONS = {
    "interpolated": {"buckets"},
    "quantile": {"buckets"},
    "edges": {"edges"},
    "log_squared": VOCABULARY_OPTIONS,
}


class Numeric(Kind):
    options = VOCABULARY_OPTIONS | {"column", "missing", "encoding", "buckets", "edges"}
    json_types = ("number", "string", "boolean")
    tree_input = "value"
    most_values = 2000

    def check(self, name: str) -> None:
        feature, key = self.features[name], f"features.{name}"
        used = _ENCODING_OPTIONS.get(feature.encoding, set())
        unused = self.options - {"column", "missing", "encoding"} - set(used)
        require_defaults(feature, unused, key, f"does not apply to encoding {feature.encoding!r}")
        edges = feature.edges or []
        require(feature.encoding != "edges" or bool(edges), f"{key}.edges is needed.")
        require(all(a < b for a, b in itertools.pairwise(edges)), f"{key}.edges must increase.")

    def stored_columns(self, name: str) -> list[str]:
        weighted = self._is_continuous(name) or self._is_interpolated(name)
        return [IDS, WEIGHTS, VALUE] if weighted else [IDS, VALUE]

    def model_inputs(self, name: str) -> ModelInputs:
        return ModelInputs(dense=True, continuous=self._is_continuous(name))

    def has_vocabulary(self, name: str) -> bool:
        return self.features[name].encoding == "log_squared"

    def parse(self, name: str, cells: pa.Array, context: ColumnContext) -> Parsed:
        return self._parsed(name, Values(cells, context).numbers())

    def parse_plain(self, name: str, cells: list[Any], context: ColumnContext) -> Parsed | None:
        numbers = plain_numbers(cells, context)
        return None if numbers is None else self._parsed(name, numbers)

    def _parsed(self, name: str, numbers: np.ndarray) -> Parsed:
        if not self.has_vocabulary(name):
            return Parsed(numbers=numbers)
        squared_logs = np.log(np.maximum(numbers, 2)) ** 2
        buckets = np.where(numbers > 2, squared_logs, np.maximum(numbers, -(2**62)))
        return Parsed(whole_numbers(np.trunc(buckets)), numbers=numbers)

    def fit(self, name: str, sketch: Sketch) -> Fitted:
        """Fits the moments and the `edges`, which are bucket bounds or interpolation knots."""
        feature = self.features[name]
        moments = sketch.plain if feature.encoding == "scaled" else sketch.logged
        if self._is_interpolated(name):
            edges = _knots(sketch, feature.buckets)
        else:
            edges = _bucket_edges(sketch, feature.buckets)
        given = [
            edge if feature.legacy else narrowed_number(edge + 0.0) for edge in feature.edges or []
        ]
        return {
            "mean": moments.mean,
            "deviation": moments.deviation,
            "edges": given or np.unique(edges).tolist(),
        }

    def encode(
        self, names: Sequence[str], parsed: Mapping[str, Parsed], learned: Learned, ids: Ids
    ) -> dict[str, Column]:
        looked_up = [name for name in names if self.has_vocabulary(name)]
        columns = super().encode(looked_up, parsed, learned, ids)
        for encoding in dict.fromkeys(self.features[name].encoding for name in names):
            own = [name for name in names if self.features[name].encoding == encoding]
            numbers: list[Any] = [parsed[name].numbers for name in own]
            step = max(1, VALUES_AT_ONCE // max(1, len(numbers[0])))
            for at in range(0, len(own), step):
                columns |= self._encode(
                    own[at : at + step], np.array(numbers[at : at + step]), learned
                )
        return columns

    def _encode(self, names: list[str], numbers: np.ndarray, learned: Learned) -> dict[str, Column]:
        """Encodes features that have the same encoding. `numbers` is (features, rows)."""
        fitted, first = [learned.fitted[name] for name in names], names[0]
        scores = _standard_scores(numbers, fitted, self.features[first].encoding)
        if self._is_continuous(first):
            bags = list(map(_one_row, numbers, scores))
        elif self._is_interpolated(first):
            bags = _blend(numbers, [each["edges"] for each in fitted])
        elif self.has_vocabulary(first):
            bags = []
        else:
            bags = [Bag(_bucket_ids(x, f["edges"])) for x, f in zip(numbers, fitted, strict=True)]
        values = zip(names, scores.astype(np.float32), strict=True)
        columns = {f"{VALUE}:{name}": Column(own) for name, own in values}
        for name, bag in zip(names, bags, strict=False):
            columns |= bag.columns(name)
        return columns

    def cross_hashes(self, name: str, parsed: Mapping[str, Parsed], learned: Learned) -> Bag:
        """Hashes each number's bucket."""
        if self.has_vocabulary(name):
            return super().cross_hashes(name, parsed, learned)
        numbers = parsed[name].numbers
        assert numbers is not None
        return Bag(hashing.mix(_bucket_ids(numbers, learned.fitted[name]["edges"])))

    def table_rows(self, name: str, fitted: Fitted, vocabulary_size: int) -> int:
        if self.has_vocabulary(name):
            return FIRST_ID + vocabulary_size
        if self._is_continuous(name):
            return FIRST_ID + 1
        return FIRST_ID + len(fitted["edges"]) + 1

    def can_slice(self, name: str) -> bool:
        return not self._is_continuous(name)

    def id_bounds(self, name: str, fitted: Fitted) -> list[float] | None:
        if self.has_vocabulary(name):
            return None
        return fitted["edges"][1:] if self._is_interpolated(name) else fitted["edges"]

    def largest_fit(self, name: str) -> Fitted:
        feature = self.features[name]
        return {"edges": feature.edges or list(range(feature.buckets + 1))}

    def longest_bag(self, name: str) -> int:
        return 2 if self._is_interpolated(name) else 1

    def _is_continuous(self, name: str) -> bool:
        return self.features[name].encoding in ("scaled", "log")

    def _is_interpolated(self, name: str) -> bool:
        return self.features[name].encoding == "interpolated"


def _standard_scores(numbers: np.ndarray, fitted: list[Fitted], encoding: str) -> np.ndarray:
    """Standardises and clips the numbers. A missing one becomes 0, which is the mean."""
    moments = np.array([(each["mean"], each["deviation"]) for each in fitted])
    values = numbers if encoding == "scaled" else signed_log(numbers)
    scores = np.minimum(np.maximum((values - moments[:, :1]) / moments[:, 1:], -CLIP), CLIP)
    scores[np.isnan(scores)] = 0
    return scores


def _knots(sketch: Sketch, buckets: int) -> np.ndarray:
    shares = np.arange(buckets + 1) / buckets
    # A value that fills most rows would leave all the others a single span.
    capped = Sketch(sketch.values, np.minimum(sketch.weights, sketch.weights.sum() / buckets))
    choices = sketch.quantiles(shares), capped.quantiles(shares)
    return max(choices, key=lambda knots: len(np.unique(knots)))


def _bucket_edges(sketch: Sketch, buckets: int) -> np.ndarray:
    edges = sketch.quantiles(np.arange(1, buckets) / buckets)
    # A value that fills several quantiles gets a bucket to itself.
    after = np.searchsorted(sketch.values, edges[:-1][edges[:-1] == edges[1:]], "right")
    return np.append(edges, sketch.values[after[after < len(sketch.values)]])


def _bucket_ids(numbers: np.ndarray, edges: list[float]) -> np.ndarray:
    """Returns each number's bucket id. A bucket includes its lower edge."""
    return np.where(np.isnan(numbers), MISSING, FIRST_ID + _edges_reached(numbers, edges))


def _edges_reached(numbers: np.ndarray, edges: list[float]) -> np.ndarray:
    """Counts the edges at or below each number. What NaN gets is left open."""
    if len(numbers) < MANY_ROWS or len(edges) > FEW_EDGES:
        return np.searchsorted(edges, numbers, "right")
    reached = np.zeros(len(numbers), np.uint8)
    for edge in edges:
        reached += (numbers >= edge).view(np.uint8)
    return reached.astype(np.intp)


def _place_among(numbers: np.ndarray, knots: list[float]) -> np.ndarray:
    """Interpolates the knots' own positions, with the arithmetic of `np.interp`."""
    if len(numbers) < MANY_ROWS or (gaps := np.diff(knots)).min(initial=1) < 1 / LARGEST:
        return np.interp(numbers, knots, np.arange(len(knots)))
    lower = _edges_reached(numbers, knots[1:])
    slopes = np.append(1 / gaps, 0.0)
    return slopes.take(lower) * (numbers.clip(knots[0], knots[-1]) - np.take(knots, lower)) + lower


def _one_row(numbers: np.ndarray, scores: np.ndarray) -> Bag:
    missing = np.isnan(numbers)
    return Bag(np.where(missing, MISSING, FIRST_ID), weights=np.where(missing, 1, scores))


def _blend(numbers: np.ndarray, knots: list[list[float]]) -> list[Bag]:
    """Returns the rows of the two knots around each number, weighted by how near it is to each."""
    place = np.array(list(map(_place_among, numbers, knots)))
    place[np.isnan(numbers)] = MISSING - FIRST_ID
    lower = place.astype(np.int32).ravel()
    upper_weights = place.ravel() - lower
    lengths = (upper_weights > 0) + 1
    ends = lengths.cumsum()
    count = ends[-1] if len(ends) else 0
    ids, weights = np.empty(count, np.int32), np.empty(count)
    # The lower knot is written last, so it takes the only entry of a number that lies on it.
    lasts, firsts = ends - 1, ends - lengths
    ids[lasts], weights[lasts] = lower + (FIRST_ID + 1), upper_weights
    ids[firsts], weights[firsts] = lower + FIRST_ID, 1 - upper_weights
    lengths = lengths.reshape(place.shape)
    spans = itertools.pairwise([0, *itertools.accumulate(lengths.sum(1).tolist())])
    return [Bag(ids[a:b], own, weights[a:b]) for (a, b), own in zip(spans, lengths, strict=True)]
