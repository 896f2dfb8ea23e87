"""Decides whether `data.sql` must run over the input of `predict` or `compare`.

The input is either raw, with the columns that the query reads, or already has the query's outputs.
"""

import datetime
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import pyarrow.compute as pc

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.periods import period_name
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.features.cells import as_strings, is_list
from xdeepfm.pipelines.readers.delimited import Csv
from xdeepfm.pipelines.readers.jsonl import JsonLines
from xdeepfm.pipelines.readers.layout import find_layout
from xdeepfm.pipelines.readers.records import ColumnRequest, FileSplit, folder_columns, simplify
from xdeepfm.pipelines.scoring import inputs
from xdeepfm.pipelines.scoring.inputs import ModelInputs
from xdeepfm.pipelines.sources.sql.lineage import Lineage, Origin, with_outer_names
from xdeepfm.pipelines.sources.sql.rewriting import ScoringQuery, for_scoring
from xdeepfm.pipelines.sources.sql.syntax import DATE

log = logging.getLogger(__name__)
# Spark SQL can call Java methods and run scripts, and a bundle may have come from anyone.
_RUNS_CODE = re.compile(
    r"""\b(?:try_)?reflect\b|\bjava_method\b|\bidentifier\b|\busing\b[^'"(]*(?:['"]|--|/\*)""",
    re.IGNORECASE,
)
# Maps a pattern for a cast's type to a pattern for the values that such a cast would change.
_CHANGED_BY_CAST = {
    r"(TINY|SMALL|BIG)?INT|DECIMAL(\(\d+(, 0)?\))?": r"^\s*-?\d*\.\d*[1-9]\d*\s*$",
    r"DATE": r"\d[ T][0:]*[1-9][\d:]*:",
}


@dataclass(frozen=True)
class QueryOptions:
    run: bool | None = None  # True for --sql, and False for --no-sql
    date: datetime.date | None = None  # a datetime, for an hour

    @classmethod
    def parse(cls, run: bool | None, date: str | None) -> "QueryOptions":
        if date is None:
            return cls(run)
        try:
            name = period_name(date)
        except UserError as error:
            raise UserError(f"--date: {error}") from None
        start = datetime.datetime.fromisoformat(name)
        return cls(run, start if "T" in name else start.date())


@dataclass(frozen=True)
class InputSchema:
    """What is known about the input before its rows are read."""

    name: str
    columns: list[str]
    is_table: bool = False  # a table's rows have no order
    is_sparse: bool = False  # as in JSON, an absent column only means that its values are missing
    first_file: tuple[str, Data] | None = field(default=None, compare=False)  # URL and settings


@dataclass(frozen=True)
class ChosenQuery:
    """A model's query, rewritten to run over the input."""

    config: Config  # belongs to the model that the query comes from
    query: ScoringQuery
    input: InputSchema
    passthrough_ids: list[str]  # the columns of `data.ids` that the query copies from the input

    @property
    def null_columns(self) -> list[str]:
        """The columns that the query reads, and that no row of sparse input has."""
        absent = self.query.inputs - with_outer_names(self.input.columns)
        return sorted(absent) if self.input.is_sparse else []

    @property
    def needs_catalog(self) -> bool:
        return self.config.data.in_catalog and self.query.reads_catalog

    @property
    def adds_input_row(self) -> bool:
        """Whether the result needs row numbers to say which input row a score belongs to."""
        is_numbered = self.query.row_column is not None
        return is_numbered and self.query.multiplies_rows and not self.config.data.ids


def schema_of_files(
    source: str, format: str | None, configs: Sequence[Config]
) -> InputSchema | None:
    """Returns the schema of the first file that has any columns, or None if no file has."""
    data = next(config.data for config in configs if config.data.sql)
    for file in inputs.list_input_files(source, format):
        if not file.size:
            continue
        # A file that the query reads has the log's columns, so `data.columns` applies to it.
        settings = replace(inputs.settings_for_file(data, file.url, format), columns=data.columns)
        reader = readers.FORMATS[settings.format]
        if isinstance(reader, Csv):
            names = _csv_columns(file.url, settings, _possible_column_names(configs))
        else:
            names = reader.column_names(file.url, settings, False)
        if names:
            is_sparse = isinstance(reader, JsonLines)
            return InputSchema(source, names, reader.is_table, is_sparse, (file.url, settings))
    return None


def query_for_predict(
    bundle: Bundle, schema: InputSchema, options: QueryOptions
) -> ChosenQuery | None:
    """Returns the query to run before scoring, or None if the input already has its outputs."""
    model = ModelInputs.of(bundle)
    data = model.data
    required, optional = _required_and_optional(model)
    lineage = Lineage(str(data.sql), schema.columns)
    optional = _computable(lineage, optional, schema)
    # A label matters only as a sign that a row with no time lies in the past.
    for name in _computable(lineage, model.aggregated_labels, schema):
        if data.time not in (*required, *optional) or _is_copied(lineage, name):
            optional.append(name)
    outputs = [*required, *data.ids, *optional]
    query = for_scoring(lineage, outputs, options.date, all_rows=True, numbered=not schema.is_table)
    if not _should_run(lineage, outputs, query, schema, options):
        return None
    if not (schema.is_table or data.ids) and (query.row_column is None or query.shuffles_lists):
        raise UserError(
            "data.sql combines or reorders rows, and the model has no data.ids, so nothing would "
            "say which row a score belongs to. Run `xdeepfm export` with data.ids=[COLUMN, ...]."
        )
    passthrough_ids = [name for name in data.ids if _is_copied(lineage, name)]
    return ChosenQuery(bundle.settings(), query, schema, passthrough_ids)


def query_for_compare(
    bundles: Sequence[tuple[str, Bundle]],
    schema: InputSchema,
    options: QueryOptions,
    extra_columns: Iterable[str],
) -> ChosenQuery | None:
    """Returns the first model's query that gives every model its own features, if one must run."""
    names = [name for name, _ in bundles]
    models = [ModelInputs.of(bundle) for _, bundle in bundles]
    lineages = [Lineage(model.data.sql or "SELECT * FROM log", schema.columns) for model in models]
    columns = [list(itertools.chain(*_required_and_optional(model))) for model in models]

    def conflicts(lineage: Lineage) -> list[str]:
        """Lists the columns that this query defines differently from a model's own query."""
        return [
            f"{column!r} of {name}"
            for name, own_lineage, own_columns in zip(names, lineages, columns, strict=True)
            for column in own_columns
            if _definition(own_lineage, column) not in (None, _definition(lineage, column))
        ]

    with_query = [index for index, model in enumerate(models) if model.data.sql]
    chosen = min(with_query, key=lambda index: len(conflicts(lineages[index])))
    lineage, first = lineages[chosen], models[0].data
    group = next(filter(None, (model.data.group for model in models)), None)
    task_labels = [name for model in models for name in label_columns(model.tasks)]
    outputs = [*filter(None, [first.label, first.weight, group]), *itertools.chain(*columns)]
    positions = filter(None, (model.data.position for model in models))
    outputs += _computable(lineage, [*extra_columns, *task_labels, *positions], schema)
    query = for_scoring(lineage, outputs, options.date)
    if not _should_run(lineage, outputs, query, schema, options):
        return None
    if differing := conflicts(lineage):
        problem = f"The data.sql of {names[chosen]} does not give {differing[0]} as trained on."
        if not options.run:
            raise UserError(
                f"{problem} Measure each model alone, or add --sql if the two are alike."
            )
        log.warning("%s", problem)
    return ChosenQuery(bundles[chosen][1].settings(), query, schema, [])


def warn_of_redefined(sql: str, columns: Iterable[str]) -> None:
    """Warns of columns that the query redefines, which a Scorer's caller must compute.

    Only an earlier release could train such a model.
    """
    for name, origin in Lineage(sql).redefined(columns).items():
        log.warning(
            f"The model was trained on the {name!r} that data.sql computes ({origin.text}), and "
            f"the query cannot run here. Give it that value: the log's own {name!r} gets a wrong "
            "score."
        )


def _should_run(
    lineage: Lineage,
    outputs: list[str],
    query: ScoringQuery,
    schema: InputSchema,
    options: QueryOptions,
) -> bool:
    should_run = options.run or _is_raw(lineage, outputs, query, schema)
    if should_run and DATE.search(query.sql):
        raise UserError(
            "The model's columns depend on the {date} in data.sql. Give the day or the hour of "
            "these rows with --date."
        )
    return should_run


def _is_raw(lineage: Lineage, outputs: list[str], query: ScoringQuery, schema: InputSchema) -> bool:
    """Returns whether the input is raw. Raises UserError if it is neither kind, or may be both."""
    present = with_outer_names(schema.columns)
    origins = {name: origin for name in outputs if (origin := lineage.origin(name))}
    computed = {name: origin for name, origin in origins.items() if not origin.is_input(name)}
    absent_outputs = [name for name in computed if simplify(name) not in present]
    absent_inputs = sorted(query.inputs - present)
    if schema.is_sparse and absent_outputs:  # a key that no row has may only be a missing value
        needed = frozenset().union(*(computed[name].inputs for name in absent_outputs))
        raw_columns = present - set(map(simplify, computed))
        if len(absent_outputs) < len(computed) and not needed & raw_columns:
            return False
        if needed & present:
            absent_inputs = []

    if absent_outputs and absent_inputs:
        if needed_anyway := [name for name in absent_inputs if name in map(simplify, outputs)]:
            raise UserError(
                f"{schema.name} has no column {needed_anyway[0]!r}, which data.sql reads."
            )
        raise UserError(
            f"{schema.name} has no column {absent_outputs[0]!r}, which data.sql computes, and no "
            f"column {absent_inputs[0]!r}, which that query reads. Give the rows one of the two."
        )
    if absent_outputs or (not absent_inputs and _has_uncast_values(origins, schema)):
        if lineage.tree is None or _RUNS_CODE.search(lineage.sql):
            raise UserError(
                f"{schema.name} lacks what data.sql computes. That query may run code, so it runs "
                "only if you ask for it. If you trust it, add --sql."
            )
        return True
    if computed and not absent_inputs:
        _check_ambiguous_input(lineage, computed, schema)
    return False


def _check_ambiguous_input(
    lineage: Lineage, computed: dict[str, Origin], schema: InputSchema
) -> None:
    """Refuses or warns of input that has both the query's inputs and its outputs."""
    without_schema = Lineage(lineage.sql)
    redefined = without_schema.redefined(computed)
    present_outputs = [
        name for name in schema.columns if lineage.origin(name) and not _is_copied(lineage, name)
    ]
    # If the raw log has a column for each of these names too, nothing shows that the query has run.
    if redefined and len(without_schema.redefined(present_outputs)) == len(present_outputs):
        name, origin = next(iter(redefined.items()))
        raise UserError(
            f"data.sql computes {name!r} from a column of that name ({origin.text}), so "
            f"{schema.name} may hold either. Add --sql if its rows are raw, or --no-sql if they "
            "have the query's values."
        )
    read = frozenset().union(*(origin.inputs for origin in computed.values()))
    if consumed := sorted(name for name in read if lineage.origin(name) is None):
        log.warning(
            f"{schema.name} has both {consumed[0]!r}, which data.sql reads, and "
            f"{next(iter(computed))!r}, which it computes. The query is not run: --sql runs it."
        )


def _has_uncast_values(origins: dict[str, Origin], schema: InputSchema) -> bool:
    """Returns whether the first rows have a value that no cast in the query could have made."""
    patterns = {
        name: pattern
        for name, origin in origins.items()
        for types, pattern in _CHANGED_BY_CAST.items()
        if origin.is_input(name) and any(re.fullmatch(types, cast) for cast in origin.casts)
    }
    if not (patterns and schema.first_file):
        return False
    url, data = schema.first_file
    columns = ColumnRequest(dict.fromkeys(patterns, "data.sql"), data.label)
    return any(
        pc.match_substring_regex(as_strings(column, name), patterns[name]).true_count
        for batch in itertools.islice(inputs.read_split(FileSplit(url), data, columns), 1)
        for name, column in batch.records.columns.items()
        if not is_list(column)
    )


def _required_and_optional(model: ModelInputs) -> tuple[list[str], list[str]]:
    """Returns the columns that a row must have, and the time column if that is optional."""
    columns = model.columns
    required = [name for name in columns.required if name not in columns.optional]
    return required, sorted(columns.optional - model.plan.outputs)


def _computable(lineage: Lineage, names: Collection[str], schema: InputSchema) -> list[str]:
    """Returns the named outputs that the input has, or that the query can compute from it."""
    present = with_outer_names(schema.columns)
    origins = {name: lineage.origin(name) for name in names}
    return [name for name, origin in origins.items() if origin and origin.inputs <= present]


def _is_copied(lineage: Lineage, name: str) -> bool:
    origin = lineage.origin(name)
    return bool(origin and origin.is_input(name))


def _definition(lineage: Lineage, name: str) -> object:
    """Returns a value that is equal for two queries that define this output in the same way."""
    origin = lineage.origin(name)
    return origin and (origin.column or "".join(origin.text.lower().split()))


def _possible_column_names(configs: Sequence[Config]) -> set[str]:
    """Returns the words of the queries and the features' columns, by which a header is known."""
    names: set[str] = set()
    for config in configs:
        names.update(re.findall(r"[^\W\d]\w*", config.data.sql or ""))
        names.update(feature.column or name for name, feature in config.features.items())
    return names - {"true", "false"}


def _csv_columns(url: str, data: Data, possible_names: set[str]) -> list[str]:
    """Returns the names in a CSV file's header, or `data.columns` if it has no header."""
    hints = ColumnRequest(dict.fromkeys(possible_names, "data.sql"), data.label)
    layout = find_layout(url, replace(data, columns=None), hints)
    if layout and data.columns:
        known = {simplify(name) for name in [*possible_names, *data.columns]}
        if 2 * len(known.intersection(map(simplify, layout.names))) <= len(layout.names):
            names = dict.fromkeys((name for name in data.columns if name != data.label), "data.sql")
            layout = find_layout(url, data, ColumnRequest(names, data.label))
    return [*layout.names, *folder_columns(url, layout.names)] if layout else []
