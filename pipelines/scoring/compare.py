"""Measures one or more models on labelled raw rows, a run of rows at a time."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.errors import UserError, nearest
from xdeepfm.configs.schema import Data, Train
from xdeepfm.configs.secrets import redact
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.evaluation import slices
from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.quality.coverage import describe_gaps, gaps_at_scoring
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.bags import FIRST_ID, MISSING
from xdeepfm.pipelines.features.cells import ColumnContext
from xdeepfm.pipelines.features.classes import ClassCounts
from xdeepfm.pipelines.features.labels import check_binary, to_labels, to_weights
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.records import ColumnRequest, Records
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.scoring.results import Tally
from xdeepfm.pipelines.scoring.together import CommonTasks, main_logits, score_together
from xdeepfm.pipelines.scoring.untimed import refuse_untimed
from xdeepfm.pipelines.sources.raw_rows import hash_column
from xdeepfm.pipelines.storage import Json

FORMAT_VERSION = 1
MAX_MODELS = 100
# Gives each run of rows, with its source's name and how it is read.
ReadRuns = Callable[[Data, ColumnRequest], Iterable[tuple[str, Data, Records]]]


def open_models(
    outputs: Sequence[str], versions: Sequence[str] | None, allow: Sequence[str] = ()
) -> list[tuple[str, Predictor]]:
    """Each with its name. An empty list of versions stands for all that are kept, oldest first."""
    places = [(redact(url), url) for url in outputs]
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
        places = [(name, registry.folder(name)) for name in versions or kept]
    if len(places) > MAX_MODELS:
        raise UserError(f"There are {len(places):,} models to compare; the limit is {MAX_MODELS}.")
    return [(name, Predictor(url, allow=allow)) for name, url in places]


def compare(
    named: Sequence[tuple[str, Predictor]],
    read_runs: ReadRuns,
    sliced_by: Sequence[str] | None = None,
    group: str | None = None,
    max_rejected: float | None = None,
    top_k: int = Train.top_k,
) -> Json:
    """The first model's settings say how the label, the weight and the group are read."""
    names, models = [name for name, _ in named], [model for _, model in named]
    first = models[0]
    _require_one_label(named)
    groups = [group, *(model.config.data.group for model in models)]
    data = replace(first.config.data, group=next(filter(None, groups), None))
    if sliced_by is None:
        sliced_by = slices.default_slices(first.encoder, first.bundle.fields)
    fields = [_slices_of(name, models) for name in dict.fromkeys(sliced_by)]

    by_key = {"the label": data.label, "data.weight": data.weight, "the group": data.group}
    required = {column: "--slices" for field in fields for column in field.columns}
    required |= {column: key for key, column in by_key.items() if column}
    for model in models:
        required |= model.wanted.required
    # Labelled rows are past ones, which the newest lookups would leak to. So they need their time.
    times = {str(m.config.data.time) for m in models if m.config.data.time in m.wanted.optional}
    optional = frozenset(name for m in models for name in m.wanted.optional) - times
    optional -= {name for m in models for name in m.wanted.required.keys() - m.wanted.optional}

    tasks = CommonTasks(models, data, top_k)
    task_labels = label_columns(tasks.labels.tasks)
    optional |= task_labels.keys() - required.keys()
    required = task_labels | required
    given: set[str] = set()

    comparison = Comparison(
        len(models), data.group is not None, [each.name for each in fields], top_k
    )
    tally, classes = Tally(), ClassCounts()
    for source, read_as, records in read_runs(data, ColumnRequest(required, data.label, optional)):
        given |= records.columns.keys()
        for column in task_labels.keys() - records.columns.keys():
            records.columns[column] = pa.nulls(len(records), pa.string())
        for model in models:
            refuse_untimed(model.config, model.lookups.plan, records, source)
        _add(comparison, tasks, models, fields, records, read_as)
        tally.extend(Tally.of(source, records))
        classes.add(ClassCounts.of(records, read_as, tasks.labels.tasks))
    if not comparison.rows and not tally.unread:
        raise UserError("INPUT has no rows.")
    allowed = data.max_rejected if max_rejected is None else max_rejected
    tally.judge(allowed, "are left out")
    if excess := classes.excess(allowed):
        raise UserError(f"In INPUT, {excess}. The metrics would be those of other rows.")
    if not comparison.rows:
        raise UserError("No row of INPUT can be read.")

    result = comparison.result([field.names() for field in fields]) | tasks.result()
    warnings = [
        f"{name}: {warning}"
        for name, model in named
        for warning in [
            *model.lookups.take_warnings().values(),
            *describe_gaps(gaps_at_scoring(model.bundle.fields, model.counts), "here"),
        ]
    ]
    for column in task_labels.keys() - given:
        warnings.append(f"INPUT has no column {column!r}, so {task_labels[column]} has no labels.")
    every = {name for model in models for name in model.config.tasks}
    if left_out := sorted(every - tasks.labels.tasks.keys()):
        warnings.append(f"The models do not all have the same {', '.join(left_out)} to compare.")
    if result["metrics"][0]["auc"] is None:
        warnings.insert(
            0, "The rows do not have both labels, or have no weight, so there is no AUC."
        )
    about = {"kind": "comparison", "format_version": FORMAT_VERSION, "models": names}
    counts = {"rows": comparison.rows, "rejected": tally.unread, "group": data.group}
    return about | counts | result | {"warnings": warnings}


def _require_one_label(named: Sequence[tuple[str, Predictor]]) -> None:
    (first_name, first), *others = named
    for name, model in others:
        for key in ("label", "positive", "threshold"):
            own, expected = getattr(model.config.data, key), getattr(first.config.data, key)
            if own != expected:
                raise UserError(
                    f"The models predict different things: data.{key} is {expected!r} for "
                    f"{first_name}, and {own!r} for {name}."
                )


def _add(
    comparison: Comparison,
    tasks: CommonTasks,
    models: Sequence[Predictor],
    fields: Sequence["_FeatureSlices | _ColumnSlices"],
    records: Records,
    data: Data,
) -> None:
    def source(column: str) -> ColumnContext:
        return ColumnContext(column, data, records.problems)

    labels, negatives = to_labels(records.columns[data.label], source(data.label))
    check_binary(negatives, data)
    weights, groups = np.ones(len(records)), np.zeros(len(records), np.int64)
    if data.weight:
        weights = to_weights(records.columns[data.weight], source(data.weight))
    if data.group:
        groups = hash_column(data.group, records, data).view(np.int64)
    members = [field.members(records, data) for field in fields]
    task_columns, _ = tasks.labels.read(records, data, labels)
    scores = score_together(models, records, data)
    kept = records.readable()
    members = [member[:, kept] for member in members]
    comparison.add(main_logits(scores, kept), labels[kept], weights[kept], groups[kept], members)
    tasks.add(scores, kept, {"label": labels, "weight": weights, "group": groups, **task_columns})


def _slices_of(name: str, models: Sequence[Predictor]) -> "_FeatureSlices | _ColumnSlices":
    for model in models:
        if name in model.encoder.kinds and model.encoder.kinds[name].can_slice(name):
            return _FeatureSlices(name, model)
    return _ColumnSlices(name)


class _FeatureSlices:
    """As in a run's report. A bundle has no text for its values, so that is taken from the rows."""

    def __init__(self, name: str, model: Predictor) -> None:
        self.name, self.model = name, model
        self.columns = list(model.encoder.columns([name]))
        self.slicer = slices.Slicer(name, model.encoder, model.bundle.fields[name])
        self.values: dict[int, str] = {}

    def members(self, records: Records, data: Data) -> np.ndarray:
        encoder, learned, name = self.model.encoder, self.model.learned, self.name
        data = self.model.own_settings(data)
        parsed = encoder.parse(self.model.with_lookups(records, data, [name]), data, [name])
        if text := parsed[name].text:
            ids = learned.lookup(hashing.keys_in(encoder.kinds[name].table(name), text.values))
            common = (ids >= FIRST_ID) & (ids < slices.OTHERS)
            values = text.values.filter(common).to_pylist()
            self.values |= dict(zip(ids[common].tolist(), values, strict=True))
        return self.slicer.members(pa.record_batch(encoder.encode(parsed, learned, [name])))

    def names(self) -> dict[int, str]:
        if self.slicer.bounds is not None:
            return self.slicer.range_names() | slices.LAST_NAMES
        numbers = range(FIRST_ID, slices.OTHERS)
        return {at: self.values.get(at, f"(value {at})") for at in numbers} | slices.LAST_NAMES


class _ColumnSlices:
    """For a column that is no such feature: the commonest values of the first rows."""

    def __init__(self, name: str) -> None:
        self.name, self.columns = name, [name]
        self.values: list[str] = []

    def members(self, records: Records, data: Data) -> np.ndarray:
        text = Values.of(records, self.name, data).ids()
        counts = np.bincount(text.index + 1, minlength=len(text.values) + 1)[1:]
        commonest = text.values.take(np.argsort(-counts, kind="stable")[: slices.MOST_VALUES])
        self.values = list(dict.fromkeys(self.values + commonest.to_pylist()))[: slices.MOST_VALUES]
        places = pc.index_in(text.values, pa.array(self.values, pa.string()))
        numbers = FIRST_ID + places.fill_null(slices.MOST_VALUES).to_numpy()
        return np.arange(slices.OTHERS + 1)[:, None] == text.spread(numbers, MISSING)

    def names(self) -> dict[int, str]:
        return dict(enumerate(self.values, FIRST_ID)) | slices.LAST_NAMES
