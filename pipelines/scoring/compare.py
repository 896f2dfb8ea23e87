"""Measures several models on the same labelled raw rows, for `compare` and for retraining's gate.

A Spark machine imports this module, so torch is imported only when a model is opened.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.schema import Data, Train
from xdeepfm.configs.secrets import redact
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines.artifacts.results import ComparisonReport
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.evaluation import slices
from xdeepfm.pipelines.evaluation.model_comparison import ComparedModel, ModelComparison
from xdeepfm.pipelines.evaluation.quality.coverage import describe_gaps, gaps_at_scoring
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import FIRST_ID, MISSING
from xdeepfm.pipelines.features.cells import ColumnContext
from xdeepfm.pipelines.features.classes import ClassCounts
from xdeepfm.pipelines.features.labels import check_binary, to_labels, to_weights
from xdeepfm.pipelines.features.positions import TaskScores
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.lookups.columns import ParsedColumns
from xdeepfm.pipelines.readers.records import ColumnRequest, Records
from xdeepfm.pipelines.scoring.inputs import InputBatch
from xdeepfm.pipelines.scoring.results import ScoringSummary, rejection_limit
from xdeepfm.pipelines.scoring.served import ServedScores
from xdeepfm.pipelines.sources.raw_rows import hash_column

if TYPE_CHECKING:
    from xdeepfm.pipelines.scoring.predictor import Predictor

FORMAT_VERSION = 1
MAX_MODELS = 100

NamedModel = tuple[str, "Predictor"]
InputReader = Callable[[Data, ColumnRequest], Iterable[InputBatch]]


def open_models(
    outputs: Sequence[str], versions: Sequence[str] | None, allow: Sequence[str] = ()
) -> list[NamedModel]:
    """Opens the outputs, or the named versions of one. No names mean all versions, oldest first."""
    from xdeepfm.pipelines.scoring.predictor import Predictor

    named_urls = [(redact(url), url) for url in outputs]
    if versions is not None:
        if len(outputs) > 1:
            raise UserError("--versions takes one OUTPUT_DIR.")
        registry = Registry(outputs[0])
        kept = list(registry.versions())
        if not kept:
            raise UserError(f"{outputs[0]} has no versions. `xdeepfm retrain` makes them.")
        for name in versions:
            if name not in kept:
                raise UserError(f"{outputs[0]} has no version {name!r}. {nearest(name, kept)}")
        named_urls = [(name, registry.folder(name)) for name in versions or kept]
    if len(named_urls) > MAX_MODELS:
        raise UserError(
            f"There are {len(named_urls):,} models to compare; the limit is {MAX_MODELS}."
        )
    return [(name, Predictor(url, allow=allow)) for name, url in named_urls]


def compare(
    named: Sequence[NamedModel],
    read_input: InputReader,
    sliced_by: Sequence[str] | None = None,
    group: str | None = None,
    max_rejected: float | None = None,
    top_k: int = Train.top_k,
) -> ComparisonReport:
    """Measures the models in one pass. The first one's settings say how to read the labels."""
    _require_same_label(named)
    models = [model for _, model in named]
    first = models[0]
    groups = [group, *(model.config.data.group for model in models)]
    data = replace(first.config.data, group=next(filter(None, groups), None))
    if sliced_by is None:
        sliced_by = slices.default_slices(first.encoder, first.bundle.fields)
    slicers = [_slicer_for(name, models) for name in dict.fromkeys(sliced_by)]
    slice_names = [slicer.name for slicer in slicers]
    comparison = ModelComparison(list(map(as_compared, models)), data, top_k, slice_names)
    tasks = comparison.labels.tasks
    task_labels = label_columns(tasks)
    served = ServedScores(models)
    optional = dict.fromkeys(served.columns(), "a request log") | task_labels
    columns = _columns_to_read(models, slicers, optional, data)

    summary, classes = ScoringSummary(), ClassCounts()
    present: set[str] = set()
    for source, settings, records in read_input(data, columns):
        present |= records.columns.keys()
        for column in task_labels.keys() - records.columns.keys():
            records.columns[column] = pa.nulls(len(records), pa.string())
        for model in models:
            model.inputs.reject_label_leaks(records, source)
        scores = _add_batch(comparison, models, slicers, records, settings)
        served.add(records, settings, [each.ranking for each in scores])
        summary.extend(ScoringSummary.of(source, records))
        classes.add(ClassCounts.of(records, settings, tasks))
    _check_rows(comparison.rows, summary, classes, rejection_limit(data, max_rejected))

    result = comparison.result([slicer.slice_names() for slicer in slicers])
    warnings = []
    if result["metrics"][0]["auc"] is None:
        warnings.append("The rows do not have both labels, or have no weight, so there is no AUC.")
    warnings += [f"{name}: {text}" for name, model in named for text in _input_warnings(model)]
    for column in task_labels.keys() - present:
        warnings.append(f"INPUT has no column {column!r}, so {task_labels[column]} has no labels.")
    for column in sorted(position_columns(models) - present):
        warnings.append(
            f"INPUT has no column {column!r}, so every row gets the mean effect of data.position."
        )
    all_tasks = {name for model in models for name in model.tasks}
    if uncompared := sorted(all_tasks - tasks.keys()):
        warnings.append(f"The models do not all have the same {', '.join(uncompared)} to compare.")
    return {
        "kind": "comparison",
        "format_version": FORMAT_VERSION,
        "models": [name for name, _ in named],
        "rows": comparison.rows,
        "rejected": summary.rejected,
        "group": data.group,
        **result,
        "served": served.checks(),
        "warnings": warnings + served.warnings(),
    }


def as_compared(model: "Predictor") -> ComparedModel:
    columns = frozenset(model.inputs.columns.required)
    return ComparedModel(model.config, model.bundle.task_infos, columns)


def position_columns(models: Sequence["Predictor"]) -> set[str]:
    return {column for model in models if (column := model.config.data.position)}


def score_together(models: Sequence["Predictor"], records: Records, data: Data) -> list[TaskScores]:
    """Returns each model's scores, (rows, its tasks). Each model encodes the rows in its own way.

    A row that any model cannot read is added to `records.problems`. So is a row with no time, if
    the lookups need one: the newest lookups would include the row's own label.
    """
    scores = []
    for model in models:
        lookups = model.lookups.plan.dependencies_of(model.inputs.columns.required)
        if any(lookup.needs_time for lookup in lookups):
            ParsedColumns(records, model.with_model_settings(data)).require_times()
        encoded = model.encode(records, data)
        both = np.zeros((2, len(records), 1 + len(model.tasks)))
        both[:, records.readable()] = model.scores_as_logged(encoded, records, data)
        scores.append(TaskScores(*both))
    return scores


def _require_same_label(named: Sequence[NamedModel]) -> None:
    (first_name, first), *others = named
    for name, model in others:
        for key in ("label", "positive", "threshold"):
            found, expected = getattr(model.config.data, key), getattr(first.config.data, key)
            if found != expected:
                raise UserError(
                    f"The models predict different things: data.{key} is {expected!r} for "
                    f"{first_name}, and {found!r} for {name}."
                )


def _columns_to_read(
    models: Sequence["Predictor"],
    slicers: Sequence["_Slicer"],
    if_present: dict[str, str],
    data: Data,
) -> ColumnRequest:
    roles = {"the label": data.label, "data.weight": data.weight, "the group": data.group}
    required = {column: "--slices" for slicer in slicers for column in slicer.columns}
    required |= {column: role for role, column in roles.items() if column}
    optional: set[str] = set()
    never_optional: set[str] = set()
    for model in models:
        columns, time = model.inputs.columns, model.config.data.time
        required |= columns.required
        optional |= columns.optional
        never_optional |= columns.required.keys() - columns.optional
        # Labelled rows lie in the past, so the newest lookups would leak: the rows need their time.
        if time in columns.optional:
            never_optional.add(str(time))
    wanted = if_present | dict.fromkeys(position_columns(models), "data.position")
    optional = (optional - never_optional) | (wanted.keys() - required.keys())
    return ColumnRequest(wanted | required, data.label, frozenset(optional))


def _add_batch(
    comparison: ModelComparison,
    models: Sequence["Predictor"],
    slicers: Sequence["_Slicer"],
    records: Records,
    data: Data,
) -> list[TaskScores]:
    def context(column: str) -> ColumnContext:
        return ColumnContext(column, data, records.problems)

    labels, negatives = to_labels(records.columns[data.label], context(data.label))
    check_binary(negatives, data)
    weights, groups = np.ones(len(records)), np.zeros(len(records), np.int64)
    if data.weight:
        weights = to_weights(records.columns[data.weight], context(data.weight))
    if data.group:
        groups = hash_column(data.group, records, data).view(np.int64)
    masks = [slicer.masks(records, data) for slicer in slicers]
    task_columns, _ = comparison.labels.read(records, data, labels)
    scores = score_together(models, records, data)
    columns = {"label": labels, "weight": weights, "group": groups, **task_columns}
    comparison.add(scores, records.readable(), columns, masks)
    return scores


def _check_rows(measured: int, summary: ScoringSummary, classes: ClassCounts, limit: float) -> None:
    """Refuses input with no readable rows, or with too many rejected, in all or in one class."""
    if not measured and not summary.rejected:
        raise UserError("INPUT has no rows.")
    summary.check_rejected(limit, "are left out")
    if excess := classes.excess(limit):
        raise UserError(f"In INPUT, {excess}. The metrics would be those of other rows.")
    if not measured:
        raise UserError("No row of INPUT can be read.")


def _input_warnings(model: "Predictor") -> list[str]:
    gaps = gaps_at_scoring(model.bundle.fields, model.counts)
    return [*model.lookups.take_warnings().values(), *describe_gaps(gaps, "here")]


class _FeatureSlicer:
    """Slices rows by a feature, as a run's report does.

    A bundle stores only hashes of the feature's values, so their text is taken from the rows.
    """

    def __init__(self, name: str, model: "Predictor") -> None:
        self.name, self.columns = name, list(model.encoder.columns([name]))
        self._model = model
        self._slicer = slices.Slicer(name, model.encoder, model.bundle.fields[name])
        self._text_by_id: dict[int, str] = {}

    def masks(self, records: Records, data: Data) -> np.ndarray:
        """Returns which rows are in each slice, as (slices, rows)."""
        model, name = self._model, self.name
        encoder, learned = model.encoder, model.learned
        data = model.with_model_settings(data)
        parsed = encoder.parse(model.with_lookups(records, data, [name]), data, [name])
        if text := parsed[name].text:
            ids = learned.lookup(hashing.keys_in(encoder.kinds[name].table(name), text.values))
            has_own_slice = (ids >= FIRST_ID) & (ids < slices.OTHER_VALUES)
            values = text.values.filter(has_own_slice).to_pylist()
            self._text_by_id |= dict(zip(ids[has_own_slice].tolist(), values, strict=True))
        return self._slicer.members(pa.record_batch(encoder.encode(parsed, learned, [name])))

    def slice_names(self) -> dict[int, str]:
        if self._slicer.bounds is not None:
            return self._slicer.range_names() | slices.SPECIAL_SLICE_NAMES
        ids = range(FIRST_ID, slices.OTHER_VALUES)
        return {
            id: self._text_by_id.get(id, f"(value {id})") for id in ids
        } | slices.SPECIAL_SLICE_NAMES


class _ColumnSlicer:
    """Slices rows by a column that is not a feature, using the first rows' commonest values."""

    def __init__(self, name: str) -> None:
        self.name, self.columns = name, [name]
        self._values: list[str] = []

    def masks(self, records: Records, data: Data) -> np.ndarray:
        """Returns which rows are in each slice, as (slices, rows)."""
        text, limit = Values.of(records, self.name, data).ids(), slices.MAX_VALUES
        counts = np.bincount(text.index + 1, minlength=len(text.values) + 1)[1:]
        commonest = text.values.take(np.argsort(-counts, kind="stable")[:limit])
        self._values = list(dict.fromkeys(self._values + commonest.to_pylist()))[:limit]
        positions = pc.index_in(text.values, pa.array(self._values, pa.string()))
        ids = FIRST_ID + positions.fill_null(limit).to_numpy()
        return np.arange(slices.OTHER_VALUES + 1)[:, None] == text.spread(ids, MISSING)

    def slice_names(self) -> dict[int, str]:
        return dict(enumerate(self._values, FIRST_ID)) | slices.SPECIAL_SLICE_NAMES


_Slicer = _FeatureSlicer | _ColumnSlicer


def _slicer_for(name: str, models: Sequence["Predictor"]) -> _Slicer:
    for model in models:
        if name in model.encoder.kinds and model.encoder.kinds[name].can_slice(name):
            return _FeatureSlicer(name, model)
    return _ColumnSlicer(name)
