"""Scoring from Python."""

import logging
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines.evaluation.coverage import describe_gaps, gaps_at_scoring
from xdeepfm.pipelines.features.kinds.base import Counts
from xdeepfm.pipelines.io.extras import naming_missing_extras
from xdeepfm.pipelines.io.readers.objects import Columns, columns_of
from xdeepfm.pipelines.io.readers.records import Array, Records
from xdeepfm.pipelines.scoring import onnx as onnx_graph
from xdeepfm.pipelines.scoring.lookups import STALE
from xdeepfm.pipelines.scoring.predictor import Allowed, OpenBundle, Predictor, read_as

log = logging.getLogger(__name__)
WATCHED_ROWS = 200  # the fewest from which a feature is judged to be mostly unknown or missing


class Ranked(NamedTuple):
    candidate: int  # its place in the candidates that were given
    probability: float


class Blended(NamedTuple):
    candidate: int
    probability: float
    score: float  # the blend, by which they are ordered
    tasks: dict[str, float]  # each other task's prediction


class Scorer:
    """Scores raw rows with the bundle at a URL, or that of the run or current version there.

    Rows are a list of dicts, an Arrow table or a DataFrame. Input that cannot be read raises
    UserError. Threads may share a Scorer.

    A user's own model runs only if `allow` has its class, or that class's name. With `onnx`, the
    path of the model's graph, onnxruntime scores in its place, and no class is needed.
    """

    def __init__(
        self, url: object, *, allow: Allowed | str | type = (), onnx: object = None
    ) -> None:
        self._model: OpenBundle
        if onnx is None:
            allowed = [allow] if isinstance(allow, str | type) else allow
            self._model = Predictor(str(url), allow=allowed)
        else:
            with naming_missing_extras():
                self._model = onnx_graph.OnnxPredictor(str(url), str(onnx))
        self._encoder = self._model.encoder
        self._data = read_as(self._model.config.data, "jsonl")
        self._plan = self._model.lookups.plan
        self._nested = [name for name in self._model.wanted.required if "." in name]
        self._warned_of: set[str] = set()

    @property
    def columns(self) -> list[str]:
        """Those that a row gives. What a join or an aggregate adds is not among them."""
        return [name for name in self._model.wanted.required if name not in self._plan.outputs]

    @property
    def tasks(self) -> list[str]:
        """The names of those besides the main one."""
        return list(self._model.config.tasks)

    def score(self, rows: Any) -> Array:
        """Each row's probability."""
        return self.predict(rows)[PROBABILITY]

    def predict(self, rows: Any) -> dict[str, Array]:
        """Each row's `probability`, and its prediction for each other task."""
        given = columns_of(rows, "rows", self._nested)
        self._model.lookups.follow()
        if not given.count:
            return {name: np.zeros(0) for name in (PROBABILITY, *self.tasks)}
        return self._model.predictions(self._encode(given))

    def rank(
        self,
        context: Mapping[str, Any],
        candidates: Any,
        top_k: int | None = None,
        blend: Mapping[str, float] | None = None,
    ) -> list[Ranked] | list[Blended]:
        """The likeliest candidates first. `context` holds the columns that they all share.

        `blend` has weights for some of `predict`'s results, and their weighted sum then decides.
        """
        weights = None if blend is None else self._checked_blend(blend)
        if top_k is not None and top_k < 0:
            raise UserError(f"top_k cannot be {top_k}.")
        if not isinstance(context, Mapping):
            raise UserError(f"context must be a dict, not this {type(context).__name__}.")
        own = columns_of(candidates, "candidates", self._nested)
        if not own.count:
            return []
        shared = columns_of([context], "context", self._nested)
        self._model.lookups.follow()
        varying = {name for name in self._model.wanted.required if own.find(name)}
        if twice := [name for name in varying if shared.find(name)]:
            raise UserError(f"{min(twice)!r} is in both the context and the candidates.")
        features = self._model.config.features
        each = [name for name in features if varying.intersection(self._sources([name]))]
        once = [name for name in features if name not in each]
        encoded = self._encode(own, each, shared)
        first = np.zeros(own.count, np.int64)
        repeated = self._encode(shared, once, own).take(first) if once else pa.record_batch({})
        rows = pa.record_batch(
            [*encoded.columns, *repeated.columns], [*encoded.schema.names, *repeated.schema.names]
        )
        predicted = self._model.predictions(rows)
        probabilities = predicted[PROBABILITY]
        if weights is None:
            best = np.argsort(-probabilities, kind="stable")[:top_k]
            return list(map(Ranked, best.tolist(), probabilities[best].tolist()))
        scores = np.sum([weight * predicted[name] for name, weight in weights], 0)
        return [
            Blended(
                at,
                float(probabilities[at]),
                float(scores[at]),
                {name: float(predicted[name][at]) for name in self.tasks},
            )
            for at in np.argsort(-scores, kind="stable")[:top_k].tolist()
        ]

    def onnx_inputs(self, rows: Any) -> dict[str, Array]:
        """What the graph from `xdeepfm onnx` takes for these rows."""
        self._model.lookups.follow()
        encoded = self._encode(columns_of(rows, "rows", self._nested))
        return onnx_graph.inputs(self._model, encoded)

    def _checked_blend(self, blend: Mapping[str, float]) -> list[tuple[str, float]]:
        """The main task goes by `probability`, or by its label."""
        if not (isinstance(blend, Mapping) and blend):
            raise UserError("blend must be a dict of weights, as in {'probability': 1, 'like': 2}.")
        names = {self._data.label: PROBABILITY} | {n: n for n in (PROBABILITY, *self.tasks)}
        for name, weight in blend.items():
            if name not in names:
                raise UserError(f"blend: there is no task {name!r}. {nearest(str(name), names)}")
            if not (isinstance(weight, numbers.Real) and math.isfinite(weight)):
                raise UserError(f"blend: the weight of {name!r} must be a number, not {weight!r}.")
        return [(names[name], float(weight)) for name, weight in blend.items()]

    def _encode(
        self, given: Columns, features: Sequence[str] | None = None, context: Columns | None = None
    ) -> pa.RecordBatch:
        """A column that `given` lacks is repeated from the context, for a cross that needs it."""
        records = Records({}, np.arange(given.count), given.count)
        sources = [given, context] if context else [given]
        read = self._encoder.columns(features)
        for name in self._sources(features):
            if found := given.find(name):
                records.columns[name] = given.convert(found, records.problems)
            elif context and (found := context.find(name)):
                single = context.convert(found, records.problems)
                records.columns[name] = single.take(np.zeros(given.count, np.int64))
            elif name in read and name not in self._plan.outputs:
                raise _absent(name, sources)
        if self._plan.lookups:
            lookups = self._model.lookups
            records = lookups.added(records, self._data, read, lambda name: _absent(name, sources))
            if stale := lookups.take_warnings().get(STALE):
                log.warning("%s", stale)
        parsed = self._encoder.parse(records, self._data, features)
        if records.problems:
            row = min(records.problems)
            raise UserError(
                f"{len(records.problems):,} of the {given.count:,} rows of {given.label} cannot be "
                f"read. In row {row}, {records.problems[row]}."
            )
        rows = pa.record_batch(self._encoder.encode(parsed, self._model.learned, features))
        self._watch(rows, list(self._encoder.features) if features is None else features)
        return rows

    def _sources(self, features: Sequence[str] | None) -> list[str]:
        """The features' columns, and those by which any of them are looked up."""
        columns = list(self._encoder.columns(features))
        for lookup in self._plan.behind(columns):
            columns += [*lookup.keys, *([str(self._data.time)] if lookup.needs_time else [])]
        return list(dict.fromkeys(columns))

    def _watch(self, rows: pa.RecordBatch, features: Sequence[str]) -> None:
        """Warns once of each feature. Counting starts anew, so that a late change shows too."""
        model = self._model
        model.count(rows, features)
        ready = {
            name: model.counts[name] for name in features if model.counts[name].rows >= WATCHED_ROWS
        }
        model.counts |= {name: Counts() for name in ready}
        gaps = gaps_at_scoring(model.bundle.fields, ready)
        gaps = [gap for gap in gaps if gap.feature not in self._warned_of]
        self._warned_of.update(gap.feature for gap in gaps)
        for warning in describe_gaps(gaps, "at scoring"):
            log.warning("%s", warning)


def _absent(name: str, sources: Iterable[Columns]) -> UserError:
    labels, names = zip(*((source.label, source.names) for source in sources), strict=True)
    advice = nearest(name, [other for present in names for other in present])
    return UserError(
        f"There is no column {name!r} in {' or '.join(labels)}; give None for a missing value. "
        f"{advice}"
    )
