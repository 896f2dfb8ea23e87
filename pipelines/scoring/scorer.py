"""`xdeepfm.Scorer`, which scores and ranks raw rows from Python."""

import dataclasses
import difflib
import functools
import logging
import os
import threading
from collections.abc import Mapping, Sequence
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
from xdeepfm.pipelines.artifacts.dataset import FieldInfo
from xdeepfm.pipelines.evaluation.quality.coverage import describe_gaps, gaps_at_scoring
from xdeepfm.pipelines.features.bags import IDS, Column, EncodedRows
from xdeepfm.pipelines.features.cells import FEW
from xdeepfm.pipelines.features.kinds.base import Counts, Kind
from xdeepfm.pipelines.lookups.online import STALE, UNTIMED, OpenedLookups
from xdeepfm.pipelines.readers.in_memory import Columns, columns_of
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.runtime.extras import naming_missing_extras
from xdeepfm.pipelines.scoring.explainer import Explainer, Explanation, explanation_cost
from xdeepfm.pipelines.scoring.inputs import settings_for_format
from xdeepfm.pipelines.scoring.onnx import OnnxPredictor, graph_inputs
from xdeepfm.pipelines.scoring.predictor import (
    AllowedClasses,
    BasePredictor,
    Predictions,
    Predictor,
    equalise_duplicates,
)

log = logging.getLogger(__name__)
MONITORED_ROWS = 200  # the fewest rows from which a feature is judged mostly unknown or missing
_MONITOR_LOCK = threading.RLock()
os.register_at_fork(
    before=_MONITOR_LOCK.acquire,
    after_in_parent=_MONITOR_LOCK.release,
    after_in_child=_MONITOR_LOCK.release,
)


class Ranked(NamedTuple):
    candidate: int  # an index into the candidates that were given
    probability: float


class Blended(NamedTuple):
    candidate: int
    probability: float
    score: float  # the weighted sum by which the candidates are ordered
    tasks: dict[str, float]  # each other task's prediction


class SizeLimits(NamedTuple):
    """Bounds on a request's encoded size: a cross multiplies lists, and repeats the context."""

    values: int  # in all the rows together
    repeated_bytes: int  # a context column's size times the number of candidates
    explained_values: int  # in all the rows that are scored to explain a request's


class Scorer:
    """Scores raw rows with the bundle at a URL, or that of the run or current version there.

    Rows are a list of dicts, an Arrow table or a DataFrame. Input that cannot be read raises
    UserError. Threads may share a Scorer, and it may be forked or pickled.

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
        self._encoder, self._plan = self._model.encoder, self._model.lookups.plan
        self._data = settings_for_format(self._model.config.data, "jsonl")
        self._input_columns = self._model.inputs.columns.required
        self._nested_columns = [name for name in self._input_columns if "." in name]
        self._features = list(self._encoder.features)
        self._feature_inputs = {name: self._inputs_of(name) for name in self._features}
        keys = (key for lookup in self._plan.lookups for key in lookup.keys)
        self._lookup_columns = {*keys, *self._plan.outputs}
        if self._plan.lookups:
            self._lookup_columns.add(str(self._data.time))
        self._monitor = CoverageMonitor(self._model.bundle.fields, self._encoder.kinds)
        self._labels_to_warn_of = self._model.inputs.aggregated_labels
        if sql := self._data.sql:
            from xdeepfm.pipelines.scoring.query_input import warn_of_redefined  # a slow import

            warn_of_redefined(sql, self.columns)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the URL. The other process maps the same files, so no table is copied."""
        return _reopened, (type(self), self._url, self._options, self._model.bundle.identity)

    @property
    def columns(self) -> list[str]:
        """The columns that a row must have, which exclude those that joins and aggregates add."""
        unneeded, time = set(self._plan.outputs), str(self._data.time)
        needs_time = any(lookup.needs_time for lookup in self._plan.lookups)
        if not (needs_time or time in self._encoder.columns()):
            unneeded.add(time)  # the time only chooses among a side table's snapshots
        return [name for name in self._input_columns if name not in unneeded]

    @property
    def tasks(self) -> list[str]:
        """The names of the tasks besides the main one."""
        return list(self._model.tasks)

    def score(self, rows: Any) -> np.ndarray:
        """Returns each row's probability."""
        return self.predict(rows)[PROBABILITY]

    def predict(self, rows: Any) -> Predictions:
        """Returns each row's `probability`, other tasks' predictions and any blend's `score`."""
        columns = self._to_columns(rows, "rows")
        self._refresh_lookups()
        if not columns.count:
            return {name: np.zeros(0) for name in output_names(self._model.config)}
        encoded = self._encode(columns)
        predictions = equalise_duplicates(self._model.predictions(encoded), encoded)
        return with_score(predictions, self._model.config)

    def explain(self, rows: Any) -> list[Explanation]:
        """Returns each row's looked-up values, and each feature's share of each prediction."""
        columns = self._to_columns(rows, "rows")
        self._refresh_lookups()
        if not columns.count:
            return []
        cost = explanation_cost(self._model)
        most_values = self._limits.explained_values // cost if self._limits else None
        self._encode(columns, most_values=most_values)  # raises the errors that scoring would
        records, _ = self._gather_columns(columns, None, None, in_arrow=True)
        return [self._explainer.explain(records, self._data, row) for row in range(columns.count)]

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
        if blend is None:
            blend = self._model.config.blend
        elif isinstance(blend, Mapping) and blend:
            check_weights(blend, self.tasks, self._data.label)
        else:
            raise UserError('blend must give tasks their weights, as in {"probability": 1}.')
        if top_k is not None and top_k < 0:
            raise UserError(f"top_k cannot be {top_k}.")
        if not isinstance(context, Mapping):
            raise UserError(f"context must be a dict, not this {type(context).__name__}.")
        candidate_columns = self._to_columns(candidates, "candidates")
        if not candidate_columns.count:
            return []
        context_columns = self._to_columns([context], "context")
        self._refresh_lookups()
        predictions = self._predict_in_context(candidate_columns, context_columns)
        probabilities = predictions[PROBABILITY]
        if not blend:
            best = np.argsort(-probabilities, kind="stable")[:top_k]
            return list(map(Ranked, best.tolist(), probabilities[best].tolist()))
        scores = blended_score(predictions, blend, self._data.label)
        return [
            Blended(
                index,
                float(probabilities[index]),
                float(scores[index]),
                {name: float(predictions[name][index]) for name in self.tasks},
            )
            for index in np.argsort(-scores, kind="stable")[:top_k].tolist()
        ]

    def onnx_inputs(self, rows: Any) -> dict[str, np.ndarray]:
        """Returns the inputs that the graph from `xdeepfm onnx` takes for these rows."""
        self._refresh_lookups()
        return graph_inputs(self._model, self._encode(self._to_columns(rows, "rows")))

    @functools.cached_property
    def _explainer(self) -> Explainer:
        return Explainer(self._model)

    def _to_columns(self, rows: Any, argument: str) -> Columns:
        return columns_of(rows, argument, self._nested_columns, self._input_columns)

    def _refresh_lookups(self) -> None:
        self._model.lookups.reload_if_changed()

    def _predict_in_context(self, candidates: Columns, context: Columns) -> Predictions:
        """Encodes the features that depend only on the context once, and the others per row."""
        varying = {name for name in self._input_columns if candidates.find(name)}
        if in_both := [name for name in varying if context.find(name)]:
            raise UserError(f"{min(in_both)!r} is in both the context and the candidates.")
        inputs = self._feature_inputs
        per_row = [name for name in self._features if not varying.isdisjoint(inputs[name])]
        shared = [name for name in self._features if varying.isdisjoint(inputs[name])]
        lookups = self._model.lookups.opened  # both halves must see the same lookups
        rows = self._encode(candidates, per_row, context, lookups)
        if not shared:
            return equalise_duplicates(self._model.predictions(rows), rows)
        context_row = self._encode(context, shared, candidates, lookups)
        predictions = self._model.predictions_in_context(rows, context_row, frozenset(shared))
        return equalise_duplicates(predictions, rows)

    def _encode(
        self,
        given: Columns,
        features: Sequence[str] | None = None,
        context: Columns | None = None,
        lookups: OpenedLookups | None = None,
        most_values: int | None = None,
    ) -> EncodedRows:
        """Encodes the named features, or all. Raises UserError if any row cannot be read."""
        sources = [given, context] if context else [given]
        records, python_values = self._gather_columns(given, features, context)
        if self._plan.lookups:
            absent = functools.partial(self._absent_column_error, sources=sources)
            needed = self._encoder.columns(features)
            records = self._model.lookups.enrich(records, self._data, needed, absent, lookups)
            self._warn_of_lookups(sources)
        parsed = self._encoder.parse(records, self._data, features, python_values)
        if records.problems:
            row = min(records.problems)
            raise UserError(
                f"{len(records.problems):,} of the {given.count:,} rows in {given.label!r} cannot "
                f"be read. In row {row}, {records.problems[row]}."
            )
        if self._limits:
            values = self._encoder.row_sizes(parsed, given.count, features).sum()
            limit = self._limits.values if most_values is None else most_values
            if values > limit:
                raise UserError(
                    f"The {given.label} have {values:,} values, counting those of crosses, and "
                    f"the limit is {limit:,}. Send fewer, or shorter lists."
                )
        columns = self._encoder.encode_in_numpy(parsed, self._model.learned, features)
        rows = EncodedRows(columns, given.count)
        self._monitor.add(rows, self._features if features is None else features)
        return rows

    def _gather_columns(
        self,
        given: Columns,
        features: Sequence[str] | None,
        context: Columns | None,
        in_arrow: bool = False,
    ) -> tuple[Records, dict[str, list[Any]]]:
        """Returns the columns that the features read, in Arrow or as lists of Python values.

        A few rows are parsed faster from Python values. A column that only the context has is
        repeated for each row, as a cross or a lookup needs.
        """
        records = Records({}, np.arange(given.count), given.count)
        sources = [given, context] if context else [given]
        chosen = self._features if features is None else features
        python_values, is_few = {}, given.count <= FEW and not in_arrow
        for name in {column: None for each in chosen for column in self._feature_inputs[each]}:
            found = given.find(name)
            if found and given.values and is_few and name not in self._lookup_columns:
                python_values[name] = given.values(found)
            elif found:
                records.columns[name] = given.convert(found, records.problems)
            elif context and (found := context.find(name)):
                cell = context.convert(found, records.problems)
                if self._limits and cell.nbytes * given.count > self._limits.repeated_bytes:
                    raise UserError(
                        f"The column {name!r} of {context.label} is repeated for {given.count:,} "
                        f"rows, which is over the limit of {self._limits.repeated_bytes:,} bytes."
                    )
                records.columns[name] = cell.take(np.zeros(given.count, np.int64))
            elif "." in name and any(source.leaves_null(name) for source in sources):
                records.columns[name] = pa.nulls(given.count, pa.string())
            elif name not in self._plan.outputs and name in self._encoder.columns(features):
                raise self._absent_column_error(name, sources)
        return records, python_values

    def _warn_of_lookups(self, sources: Sequence[Columns]) -> None:
        warnings = self._model.lookups.take_warnings()
        if STALE in warnings:
            log.warning("%s", warnings[STALE])
        # A live request has no time either, so only rows with a label get this warning, once.
        labels = self._labels_to_warn_of if UNTIMED in warnings else []
        if any(source.find(name) for source in sources for name in labels):
            self._labels_to_warn_of = []
            log.warning("%s", warnings[UNTIMED])

    def _absent_column_error(self, name: str, sources: Sequence[Columns]) -> UserError:
        arguments = " or ".join(source.label for source in sources)
        given = {other for source in sources for other in source.names}
        unused = sorted(given - self._input_columns.keys())
        message = f"There is no column {name!r} in {arguments}."
        if close := difflib.get_close_matches(name, unused, n=1):
            message += f" Did you mean {close[0][:60]!r} for it?"
        if self._data.sql:
            return UserError(
                f"{message} The model was trained on the result of data.sql, which cannot run "
                "here, so give the columns that it puts out."
            )
        return UserError(f"{message} Give a missing value as {self._null}.")

    def _inputs_of(self, feature: str) -> list[str]:
        """Returns a feature's columns, and the keys and the time by which they are looked up."""
        columns = list(self._encoder.columns([feature]))
        for lookup in self._plan.dependencies_of(columns):
            columns += [*lookup.keys, *([str(self._data.time)] if lookup.reads_time else [])]
        return columns


# Pickles refer to this function by its name.
def _reopened(kind: type[Scorer], url: str, options: dict[str, Any], identity: object) -> Scorer:
    scorer = kind(url, **options)
    if scorer._model.bundle.identity != identity:
        raise UserError(
            f"The model at {url} has been replaced since this Scorer was pickled. Make a new one."
        )
    return scorer


class CoverageMonitor:
    """Counts each feature's unknown and missing values, and warns if most of them are.

    Rows are counted a few hundred at a time, which costs little more than counting one.
    """

    def __init__(self, fields: Mapping[str, FieldInfo], kinds: Mapping[str, Kind]) -> None:
        self._fields, self._kinds = fields, kinds
        self._totals = {name: Counts() for name in kinds}
        self._since_last_check = {name: Counts() for name in kinds}
        self._pending: list[tuple[EncodedRows, Sequence[str]]] = []
        self._pending_rows = 0
        self._warned_of: set[str] = set()

    def add(self, rows: EncodedRows, features: Sequence[str]) -> None:
        with _MONITOR_LOCK:
            self._pending.append((rows, features))
            self._pending_rows += len(rows)
            if self._pending_rows >= MONITORED_ROWS:
                self._count_pending()

    def totals(self) -> dict[str, Counts]:
        """Returns each feature's counts over all the rows so far."""
        with _MONITOR_LOCK:
            self._count_pending()
            return {name: dataclasses.replace(counts) for name, counts in self._totals.items()}

    def _count_pending(self) -> None:
        by_feature: dict[str, list[EncodedRows]] = {}
        for rows, features in self._pending:
            for name in features:
                by_feature.setdefault(name, []).append(rows)
        self._pending, self._pending_rows = [], 0
        for name, parts in by_feature.items():
            counts = self._kinds[name].count(name, _concatenate_column(parts, f"{IDS}:{name}"))
            self._totals[name].add(counts)
            self._since_last_check[name].add(counts)
        self._warn_of_gaps()

    def _warn_of_gaps(self) -> None:
        """Warns once per feature. Each check restarts the counts, so a late change shows too."""
        ready = {
            name: counts
            for name, counts in self._since_last_check.items()
            if counts.rows >= MONITORED_ROWS
        }
        self._since_last_check |= {name: Counts() for name in ready}
        gaps = gaps_at_scoring(self._fields, ready)
        gaps = [gap for gap in gaps if gap.feature not in self._warned_of]
        self._warned_of.update(gap.feature for gap in gaps)
        for warning in describe_gaps(gaps, "at scoring"):
            log.warning("%s", warning)


def _concatenate_column(parts: Sequence[EncodedRows], key: str) -> EncodedRows:
    """Returns the rows of all the parts with at least the column `key`, if they have it."""
    if len(parts) == 1:
        return parts[0]
    joined = EncodedRows({}, sum(map(len, parts)))
    if key in parts[0].columns:
        values, lengths = zip(*(part.columns[key] for part in parts), strict=True)
        has_lists = lengths[0] is not None
        joined.columns[key] = Column(
            np.concatenate(values), np.concatenate(lengths) if has_lists else None
        )
    return joined
