"""`xdeepfm.Scorer`, which scores and ranks raw rows from Python."""

import functools
import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.tasks import (
    PROBABILITY,
    blended_score,
    check_weights,
    output_names,
    with_score,
)
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.runtime.extras import naming_missing_extras
from xdeepfm.pipelines.scoring.explainer import Explainer, Explanation, explanation_cost
from xdeepfm.pipelines.scoring.monitor import FeatureMonitor
from xdeepfm.pipelines.scoring.onnx import OnnxPredictor, graph_inputs
from xdeepfm.pipelines.scoring.predictor import (
    AllowedClasses,
    BasePredictor,
    Predictions,
    Predictor,
    equalise_duplicates,
)
from xdeepfm.pipelines.scoring.request_encoder import RequestEncoder, SizeLimits


class Ranked(NamedTuple):
    candidate: int  # an index into the candidates that were given
    probability: float


class Blended(NamedTuple):
    candidate: int
    probability: float
    score: float  # the weighted sum by which the candidates are ordered
    tasks: dict[str, float]  # each other task's prediction


class Scored(NamedTuple):
    """All that is known of a call's rows. The server logs it, and gives it to a shadow."""

    predictions: Predictions
    looked_up: dict[str, pa.Array]  # a column of the context has one cell
    best: np.ndarray | None = None  # of a ranking: the candidates that are returned, in order
    scores: np.ndarray | None = None  # of a ranking by a blend


class Scorer:
    """Scores raw rows with the bundle at a URL, or that of the run or current version there.

    Rows are a list of dicts, a dict of columns, an Arrow table or a DataFrame. Input that cannot be
    read raises UserError. Threads may share a Scorer, and it may be forked or pickled.

    A custom model runs only if `allow` has its class or that class's name. If `onnx` is the path
    of the model's graph, onnxruntime does the scoring, and no class is needed.
    """

    _limits: SizeLimits | None = None  # only the server sets limits
    _null = "None"  # how the caller spells a missing value

    def __init__(
        self, url: object, *, allow: AllowedClasses | str | type = (), onnx: object = None
    ) -> None:
        self._model: BasePredictor
        allowed = [allow] if isinstance(allow, str | type) else list(allow)
        self._options = {"allow": allowed, "onnx": onnx and os.path.abspath(str(onnx))}
        if onnx is None:
            self._model = Predictor(str(url), allow=allowed)
        else:
            with naming_missing_extras():
                self._model = OnnxPredictor(str(url), str(onnx))
        self._url = storage.absolute(self._model.bundle.url)
        self._requests = RequestEncoder(self._model, self._limits, self._null)
        self._monitor = FeatureMonitor(self._model.bundle.fields, self._model.encoder.kinds)
        if sql := self._model.config.data.sql:
            from xdeepfm.pipelines.scoring.query_input import warn_of_redefined  # a slow import

            warn_of_redefined(sql, self.columns)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the URL. The other process maps the same files, so no table is copied."""
        return _reopened, (type(self), self._url, self._options, self._model.bundle.identity)

    @property
    def columns(self) -> list[str]:
        """The columns that a row must have, which exclude those that joins and aggregates add."""
        model, plan = self._model, self._model.lookups.plan
        unneeded, time = set(plan.outputs), str(model.config.data.time)
        needs_time = any(lookup.needs_time for lookup in plan.lookups)
        if not (needs_time or time in model.encoder.columns()):
            unneeded.add(time)  # the time only chooses among a side table's snapshots
        return [name for name in model.inputs.columns.required if name not in unneeded]

    @property
    def tasks(self) -> list[str]:
        """The names of the tasks besides the main one."""
        return list(self._model.tasks)

    def score(self, rows: Any) -> np.ndarray:
        """Returns each row's probability."""
        return self.predict(rows)[PROBABILITY]

    def predict(self, rows: Any) -> Predictions:
        """Returns each row's `probability`, other tasks' predictions and any blend's `score`."""
        return self._predict(rows).predictions

    def explain(self, rows: Any) -> list[Explanation]:
        """Returns each row's looked-up values, and each feature's share of each prediction."""
        columns = self._requests.columns_of(rows, "rows")
        self._refresh_lookups()
        if not columns.count:
            return []
        cost = explanation_cost(self._model)
        most_values = self._limits.explained_values // cost if self._limits else None
        self._requests.encode(columns, most_values)  # raises the errors that scoring would
        records, data = self._requests.records(columns), self._requests.data
        return [self._explainer.explain(records, data, row) for row in range(columns.count)]

    def rank(
        self,
        context: Mapping[str, Any],
        candidates: Any,
        top_k: int | None = None,
        blend: Mapping[str, float] | None = None,
    ) -> list[Ranked] | list[Blended]:
        """Returns the candidates, the best first. `context` holds the columns they share.

        `blend` has weights for some of the tasks' predictions, whose weighted sum then sets the
        order. It defaults to the model's own. With neither, the probability sets the order.
        """
        return entries_of(self._rank(context, candidates, top_k, blend))

    def onnx_inputs(self, rows: Any) -> dict[str, np.ndarray]:
        """Returns the inputs that the graph from `xdeepfm onnx` takes for these rows."""
        self._refresh_lookups()
        features, encoded, _ = self._requests.encode(self._requests.columns_of(rows, "rows"))
        self._monitor.add(features, encoded)
        return graph_inputs(self._model, encoded)

    @functools.cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._model)

    def _refresh_lookups(self) -> None:
        self._model.lookups.reload_if_changed()

    def _predict(self, rows: Any) -> Scored:
        columns, config = self._requests.columns_of(rows, "rows"), self._model.config
        self._refresh_lookups()
        if not columns.count:
            return Scored({name: np.zeros(0) for name in output_names(config)}, {})
        features, encoded, looked_up = self._requests.encode(columns)
        self._monitor.add(features, encoded)
        predictions = equalise_duplicates(self._model.predictions(encoded), encoded)
        return Scored(with_score(predictions, config), looked_up)

    def _rank(self, context: Any, candidates: Any, top_k: int | None, blend: Any) -> Scored:
        model, label = self._model, self._model.config.data.label
        if blend is None:
            blend = model.config.blend
        elif isinstance(blend, Mapping) and blend:
            check_weights(blend, self.tasks, label)
        else:
            raise UserError('blend must give tasks their weights, as in {"probability": 1}.')
        if top_k is not None and top_k < 0:
            raise UserError(f"top_k cannot be {top_k}.")
        if not isinstance(context, Mapping):
            raise UserError(f"context must be a dict, not this {type(context).__name__}.")
        columns = self._requests.columns_of(candidates, "candidates")
        if not columns.count:
            return Scored({PROBABILITY: np.zeros(0)}, {}, np.zeros(0, np.int64))
        context_columns = self._requests.columns_of([context], "context")
        self._refresh_lookups()
        own, shared = self._requests.encode_in_context(columns, context_columns)
        self._monitor.add(shared.features, shared.rows)
        self._monitor.add(own.features, own.rows)
        predictions = (
            model.predictions_in_context(own.rows, shared.rows, frozenset(shared.features))
            if shared.features
            else model.predictions(own.rows)
        )
        predictions = equalise_duplicates(predictions, own.rows)
        scores = blended_score(predictions, blend, label) if blend else None
        best = np.argsort(-(predictions[PROBABILITY] if scores is None else scores), kind="stable")
        return Scored(predictions, shared.looked_up | own.looked_up, best[:top_k], scores)


def entries_of(ranking: Scored) -> list[Ranked] | list[Blended]:
    assert ranking.best is not None
    by_task = {name: values[ranking.best].tolist() for name, values in ranking.predictions.items()}
    best, probabilities = ranking.best.tolist(), by_task.pop(PROBABILITY)
    if ranking.scores is None:
        return list(map(Ranked, best, probabilities))
    tasks = [{name: values[at] for name, values in by_task.items()} for at in range(len(best))]
    return list(map(Blended, best, probabilities, ranking.scores[ranking.best].tolist(), tasks))


# Pickles refer to this function by its name.
def _reopened(kind: type[Scorer], url: str, options: dict[str, Any], identity: object) -> Scorer:
    scorer = kind(url, **options)
    if scorer._model.bundle.identity != identity:
        raise UserError(
            f"The model at {url} has been replaced since this Scorer was pickled. Make a new one."
        )
    return scorer
