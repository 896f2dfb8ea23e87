"""Scoring from Python."""

import difflib
import functools
import logging
import numbers
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.features.bags import EncodedRows
from xdeepfm.pipelines.features.cells import FEW
from xdeepfm.pipelines.features.numbers import LARGEST
from xdeepfm.pipelines.lookups.online import STALE, UNTIMED, OpenedLookups
from xdeepfm.pipelines.readers.objects import Columns, columns_of
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.runtime.extras import naming_missing_extras
from xdeepfm.pipelines.scoring import onnx as onnx_graph
from xdeepfm.pipelines.scoring.predictor import Allowed, OpenBundle, Predictor, read_as
from xdeepfm.pipelines.scoring.ties import with_ties_kept
from xdeepfm.pipelines.scoring.untimed import outcome_columns
from xdeepfm.pipelines.scoring.watch import Watch

log = logging.getLogger(__name__)


class Ranked(NamedTuple):
    candidate: int  # its place in the candidates that were given
    probability: float


class Blended(NamedTuple):
    candidate: int
    probability: float
    score: float  # the blend, by which they are ordered
    tasks: dict[str, float]  # each other task's prediction


class SizeLimits(NamedTuple):
    """A cross multiplies lists, and repeats the context, so a small request can grow very large."""

    values: int  # in all the rows, once they are encoded
    repeated_bytes: int  # of a context's column, times the candidates


class Scorer:
    """Scores raw rows with the bundle at a URL, or that of the run or current version there.

    Rows are a list of dicts, an Arrow table or a DataFrame. Input that cannot be read raises
    UserError. Threads may share a Scorer, and it may be forked or pickled.

    A user's own model runs only if `allow` has its class, or that class's name. With `onnx`, the
    path of the model's graph, onnxruntime scores in its place, and no class is needed.
    """

    _limits: SizeLimits | None = None  # the server has some

    def __init__(
        self, url: object, *, allow: Allowed | str | type = (), onnx: object = None
    ) -> None:
        self._model: OpenBundle
        allowed = [allow] if isinstance(allow, str | type) else list(allow)
        self._options = {"allow": allowed, "onnx": onnx and os.path.abspath(str(onnx))}
        if onnx is None:
            self._model = Predictor(str(url), allow=allowed)
        else:
            with naming_missing_extras():
                self._model = onnx_graph.OnnxPredictor(str(url), str(onnx))
        self._encoder = self._model.encoder
        self._data = read_as(self._model.config.data, "jsonl")
        self._plan = self._model.lookups.plan
        self._nested = [name for name in self._model.wanted.required if "." in name]
        self._url = storage.absolute(self._model.bundle.url)
        self._features = list(self._encoder.features)
        self._sources = {name: self._sources_of(name) for name in self._features}
        keys = (key for lookup in self._plan.lookups for key in lookup.keys)
        self._lookup_columns = {*keys, *self._plan.outputs}
        if self._plan.lookups:
            self._lookup_columns.add(str(self._data.time))
        self._watch = Watch(self._model)
        self._unwarned_labels = outcome_columns(self._model.config, self._plan)
        if sql := self._model.config.data.sql:
            from xdeepfm.pipelines.scoring.query_input import warn_of_redefined  # a slow import

            warn_of_redefined(sql, self.columns)

    def __reduce__(self) -> tuple[Any, ...]:
        """The other process maps the same files, so no table is copied."""
        return _reopened, (type(self), self._url, self._options, self._model.bundle.identity)

    @property
    def columns(self) -> list[str]:
        """Those that a row gives. What a join or an aggregate adds is not among them."""
        unneeded, time = set(self._plan.outputs), str(self._data.time)
        needs_time = any(lookup.needs_time for lookup in self._plan.lookups)
        if not (needs_time or time in self._encoder.columns()):
            unneeded.add(time)  # it only chooses among a side table's snapshots
        return [name for name in self._model.wanted.required if name not in unneeded]

    @property
    def tasks(self) -> list[str]:
        """The names of those besides the main one."""
        return list(self._model.config.tasks)

    def score(self, rows: Any) -> np.ndarray:
        """Each row's probability."""
        return self.predict(rows)[PROBABILITY]

    def predict(self, rows: Any) -> dict[str, np.ndarray]:
        """Each row's `probability`, and its prediction for each other task."""
        given = self._columns_of(rows, "rows")
        self._follow_lookups()
        if not given.count:
            return {name: np.zeros(0) for name in (PROBABILITY, *self.tasks)}
        encoded = self._encode(given)
        return with_ties_kept(self._model.predictions(encoded), encoded)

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
        own = self._columns_of(candidates, "candidates")
        if not own.count:
            return []
        shared = self._columns_of([context], "context")
        self._follow_lookups()
        varying = {name for name in self._model.wanted.required if own.find(name)}
        if twice := [name for name in varying if shared.find(name)]:
            raise UserError(f"{min(twice)!r} is in both the context and the candidates.")
        predicted = self._predict_in_context(own, shared, varying)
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

    def onnx_inputs(self, rows: Any) -> dict[str, np.ndarray]:
        """What the graph from `xdeepfm onnx` takes for these rows."""
        self._follow_lookups()
        encoded = self._encode(self._columns_of(rows, "rows"))
        return onnx_graph.inputs(self._model, encoded)

    def _checked_blend(self, blend: Mapping[str, float]) -> list[tuple[str, float]]:
        """The main task goes by `probability`, or by its label."""
        if not (isinstance(blend, Mapping) and blend):
            raise UserError("blend must be a dict of weights, as in {'probability': 1, 'like': 2}.")
        names = {self._data.label: PROBABILITY} | {n: n for n in (PROBABILITY, *self.tasks)}
        for name, weight in blend.items():
            if name not in names:
                raise UserError(f"blend: there is no task {name!r}. {nearest(str(name), names)}")
            if not (isinstance(weight, numbers.Real) and abs(weight) <= LARGEST):
                raise UserError(f"blend: the weight of {name!r} must be a number, not {weight!r}.")
        return [(names[name], float(weight)) for name, weight in blend.items()]

    def _columns_of(self, rows: Any, label: str) -> Columns:
        return columns_of(rows, label, self._nested, self._model.wanted.required)

    def _follow_lookups(self) -> None:
        self._model.lookups.follow()

    def _predict_in_context(
        self, candidates: Columns, context: Columns, varying: set[str]
    ) -> dict[str, np.ndarray]:
        """`varying` has the columns that the candidates give."""
        each = [name for name in self._features if not varying.isdisjoint(self._sources[name])]
        once = [name for name in self._features if varying.isdisjoint(self._sources[name])]
        lookups = self._model.lookups.opened
        rows = self._encode(candidates, each, context, lookups)
        if not once:
            return with_ties_kept(self._model.predictions(rows), rows)
        shared = self._encode(context, once, candidates, lookups)
        predicted = self._model.predictions_in_context(rows, shared, frozenset(once))
        return with_ties_kept(predicted, rows)

    def _encode(
        self,
        given: Columns,
        features: Sequence[str] | None = None,
        context: Columns | None = None,
        opened: OpenedLookups | None = None,
    ) -> EncodedRows:
        """A column that `given` lacks is repeated from the context, for a cross that needs it."""
        records = Records({}, np.arange(given.count), given.count)
        sources = [given, context] if context else [given]
        chosen = self._features if features is None else features
        objects = {}
        for name in {column: None for each in chosen for column in self._sources[each]}:
            found = given.find(name)
            if found and given.values and given.count <= FEW and name not in self._lookup_columns:
                objects[name] = given.values(found)
            elif found:
                records.columns[name] = given.convert(found, records.problems)
            elif context and (found := context.find(name)):
                single = context.convert(found, records.problems)
                if self._limits and single.nbytes * given.count > self._limits.repeated_bytes:
                    raise UserError(
                        f"The column {name!r} of {context.label} is repeated for {given.count:,} "
                        f"rows, which is over the limit of {self._limits.repeated_bytes:,} bytes."
                    )
                records.columns[name] = single.take(np.zeros(given.count, np.int64))
            elif "." in name and any(each.leaves_null(name) for each in sources):
                records.columns[name] = pa.nulls(given.count, pa.string())
            elif name not in self._plan.outputs and name in self._encoder.columns(features):
                raise self._absent(name, sources)
        if self._plan.lookups:
            lookups, read = self._model.lookups, self._encoder.columns(features)
            absent = functools.partial(self._absent, sources=sources)
            records = lookups.added(records, self._data, read, absent, opened)
            self._warn_of_lookups(sources)
        parsed = self._encoder.parse(records, self._data, features, objects)
        if records.problems:
            row = min(records.problems)
            raise UserError(
                f"{len(records.problems):,} of the {given.count:,} rows in {given.label!r} cannot "
                f"be read. In row {row}, {records.problems[row]}."
            )
        if self._limits:
            values = self._encoder.row_sizes(parsed, given.count, features).sum()
            if values > self._limits.values:
                raise UserError(
                    f"The {given.label} have {values:,} values, counting those of crosses, and "
                    f"the limit is {self._limits.values:,}. Send fewer, or shorter lists."
                )
        columns = self._encoder.encode_in_numpy(parsed, self._model.learned, features)
        rows = EncodedRows(columns, given.count)
        self._watch.add(rows, chosen)
        return rows

    def _warn_of_lookups(self, sources: Sequence[Columns]) -> None:
        warnings = self._model.lookups.take_warnings()
        if STALE in warnings:
            log.warning("%s", warnings[STALE])
        # A live request has no time either, but it has no label.
        labels = self._unwarned_labels if UNTIMED in warnings else []
        if any(each.find(name) for each in sources for name in labels):
            self._unwarned_labels = []
            log.warning("%s", warnings[UNTIMED])

    def _absent(self, name: str, sources: Sequence[Columns]) -> UserError:
        labels = " or ".join(source.label for source in sources)
        given = {other for source in sources for other in source.names}
        unread = sorted(given - self._model.wanted.required.keys())
        message = f"There is no column {name!r} in {labels}."
        if close := difflib.get_close_matches(name, unread, n=1):
            message += f" Did you mean {close[0][:60]!r} for it?"
        if self._model.config.data.sql:
            return UserError(
                f"{message} The model was trained on the result of data.sql, which cannot run "
                "here, so give the columns that it puts out."
            )
        return UserError(f"{message} Give a missing value as null, or in Python as None.")

    def _sources_of(self, feature: str) -> list[str]:
        """Its columns, and those by which any of them are looked up."""
        columns = list(self._encoder.columns([feature]))
        for lookup in self._plan.dependencies_of(columns):
            columns += [*lookup.keys, *([str(self._data.time)] if lookup.reads_time else [])]
        return columns


def _reopened(kind: type[Scorer], url: str, options: dict[str, Any], identity: object) -> Scorer:
    scorer = kind(url, **options)
    if scorer._model.bundle.identity != identity:
        raise UserError(
            f"The model at {url} has been replaced since this Scorer was pickled. Make a new one."
        )
    return scorer
