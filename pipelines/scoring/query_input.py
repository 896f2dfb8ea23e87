"""Decides whether `data.sql` is to run over the input of `predict` or `compare`.

The input is either raw, with the columns that the query reads, or has those that it puts out.
"""

import datetime
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import pyarrow.compute as pc

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.features.cells import as_strings, is_list
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.readers.delimited import Csv
from xdeepfm.pipelines.readers.folders import folder_columns
from xdeepfm.pipelines.readers.jsonl import JsonLines
from xdeepfm.pipelines.readers.layout import find_layout
from xdeepfm.pipelines.readers.records import ColumnRequest, simplify
from xdeepfm.pipelines.scoring import files
from xdeepfm.pipelines.scoring.predictor import wanted_columns
from xdeepfm.pipelines.scoring.untimed import outcome_columns
from xdeepfm.pipelines.sources.sql.lineage import Lineage, Origin, with_outer_names
from xdeepfm.pipelines.sources.sql.rewriting import ScoringQuery, for_scoring
from xdeepfm.pipelines.sources.sql.syntax import DATE

log = logging.getLogger(__name__)
# Spark SQL can call Java's methods and run a script, and a bundle may have come from anyone.
_RUNS_CODE = re.compile(
    r"""\b(?:try_)?reflect\b|\bjava_method\b|\bidentifier\b|\busing\b[^'"(]*(?:['"]|--|/\*)""",
    re.IGNORECASE,
)
# By a cast's type: the text of a value that the cast would change.
_CHANGED_BY_CAST = {
    r"(TINY|SMALL|BIG)?INT|DECIMAL(\(\d+(, 0)?\))?": r"^\s*-?\d*\.\d*[1-9]\d*\s*$",
    r"DATE": r"\d[ T][0:]*[1-9][\d:]*:",
}


@dataclass(frozen=True)
class QueryOptions:
    run: bool | None = None  # --sql or --no-sql
    date: datetime.date | None = None

    @classmethod
    def parse(cls, run: bool | None, date: str | None) -> "QueryOptions":
        try:
            return cls(run, None if date is None else datetime.date.fromisoformat(date))
        except ValueError:
            raise UserError(f"--date: {date!r} is not a date like 2026-03-31.") from None


@dataclass(frozen=True)
class Input:
    """What is known of the rows before they are read."""

    name: str
    columns: list[str]
    is_table: bool = False  # its rows have no order
    is_sparse: bool = False  # a column that is not there is one of missing values, as in JSON
    first_file: tuple[str, Data] | None = field(default=None, compare=False)


@dataclass(frozen=True)
class ChosenQuery:
    config: Config  # of the model whose query it is
    query: ScoringQuery
    input: Input
    own_ids: list[str]  # those of `data.ids` that the query takes from the input as they are

    @property
    def null_columns(self) -> list[str]:
        """Those that the query needs, and that no row of sparse input has."""
        absent = self.query.inputs - with_outer_names(self.input.columns)
        return sorted(absent) if self.input.is_sparse else []

    @property
    def needs_catalog(self) -> bool:
        return self.config.data.in_catalog and self.query.reads_catalog

    @property
    def adds_input_row(self) -> bool:
        """Whether only its number can tell which input row a score belongs to."""
        is_numbered = self.query.row_column is not None
        return is_numbered and self.query.multiplies_rows and not self.config.data.ids


def of_files(source: str, format: str | None, configs: Sequence[Config]) -> Input | None:
    """The first file with any columns stands for all. Returns None if there is none."""
    data = next(config.data for config in configs if config.data.sql)
    for file in (each for each in files.input_files(source, format) if each.size):
        read = files.raw_data_for_file(data, file.url, format)
        reader = readers.FORMATS[read.format]
        if isinstance(reader, Csv):
            names = _header(file.url, read, configs)
        else:
            names = reader.column_names(file.url, read, False)
        if names:
            is_sparse = isinstance(reader, JsonLines)
            return Input(source, names, reader.is_table, is_sparse, (file.url, read))
    return None


def for_predict(bundle: Bundle, given: Input, options: QueryOptions) -> ChosenQuery | None:
    config = bundle.settings()
    data, plan = config.data, LookupPlan(config.data, bundle.lookups.joined)
    required, optional = _columns_of(bundle, config)
    lineage = Lineage(str(data.sql), given.columns)
    optional = _computable(lineage, optional, given)
    # A label matters only as a sign that a row with no time is a past one.
    for name in _computable(lineage, outcome_columns(config, plan), given):
        origin = lineage.origin(name)
        if data.time not in (*required, *optional) or (origin and origin.is_input(name)):
            optional.append(name)
    outputs = [*required, *data.ids, *optional]
    query = for_scoring(lineage, outputs, options.date, all_rows=True, numbered=not given.is_table)
    if not _is_to_run(lineage, outputs, query, given, options):
        return None
    if not (given.is_table or data.ids) and (query.row_column is None or query.shuffles_lists):
        raise UserError(
            "data.sql combines or reorders rows, and the model has no data.ids, so nothing would "
            "say which row a score belongs to. Run `xdeepfm export` with data.ids=[COLUMN, ...]."
        )
    own_ids = [name for name in data.ids if (o := lineage.origin(name)) and o.is_input(name)]
    return ChosenQuery(config, query, given, own_ids)


def for_compare(
    bundles: Sequence[tuple[str, Bundle]], given: Input, options: QueryOptions, also: Iterable[str]
) -> ChosenQuery | None:
    """Takes the first query that gives every model its own features. `also` names more columns."""
    configs = [bundle.settings() for _, bundle in bundles]
    lineages = [Lineage(each.data.sql or "SELECT * FROM log", given.columns) for each in configs]
    read = [_columns_of(b, config) for (_, b), config in zip(bundles, configs, strict=True)]
    columns = [[*required, *optional] for required, optional in read]

    def misfits(lineage: Lineage) -> list[str]:
        return [
            f"{column!r} of {name}"
            for (name, _), own, names in zip(bundles, lineages, columns, strict=True)
            for column in names
            if _meaning(own, column) not in (None, _meaning(lineage, column))
        ]

    with_query = [at for at, config in enumerate(configs) if config.data.sql]
    chosen = min(with_query, key=lambda at: len(misfits(lineages[at])))
    lineage, first = lineages[chosen], configs[0].data
    roles = [first.label, first.weight, next(filter(None, (c.data.group for c in configs)), None)]
    labels = [name for config in configs for name in label_columns(config.tasks)]
    outputs = [*filter(None, roles), *itertools.chain(*columns)]
    outputs += _computable(lineage, [*also, *labels], given)
    query = for_scoring(lineage, outputs, options.date)
    if not _is_to_run(lineage, outputs, query, given, options):
        return None
    if differing := misfits(lineage):
        found = f"The data.sql of {bundles[chosen][0]} does not give {differing[0]} as trained on."
        if not options.run:
            raise UserError(f"{found} Measure each model alone, or add --sql if the two are alike.")
        log.warning("%s", found)
    return ChosenQuery(configs[chosen], query, given, [])


def warn_of_redefined(sql: str, columns: Iterable[str]) -> None:
    """Only an earlier release trained such a model, whose callers must compute these columns."""
    for name, origin in Lineage(sql).redefined(columns).items():
        log.warning(
            f"The model was trained on the {name!r} that data.sql computes ({origin.text}), and "
            f"the query cannot run here. Give it that value: the log's own {name!r} gets a wrong "
            "score."
        )


def _is_to_run(
    lineage: Lineage, outputs: list[str], query: ScoringQuery, given: Input, options: QueryOptions
) -> bool:
    is_chosen = options.run or _is_raw(lineage, outputs, query, given)
    if is_chosen and DATE.search(query.sql):
        raise UserError(
            "The model's columns depend on the {date} in data.sql. Give the day of these rows "
            "with --date."
        )
    return is_chosen


def _is_raw(lineage: Lineage, outputs: list[str], query: ScoringQuery, given: Input) -> bool:
    """Raises UserError if the rows are neither raw nor the query's, or if they could be either."""
    present, unbound = with_outer_names(given.columns), Lineage(lineage.sql)
    origins = {name: origin for name in outputs if (origin := lineage.origin(name))}
    computed = {name: origin for name, origin in origins.items() if not origin.is_input(name)}
    lacking = [name for name in computed if simplify(name) not in present]
    absent = sorted(query.inputs - present)
    if given.is_sparse and lacking:  # where no row has a key, its values may only be missing
        inputs = frozenset().union(*(computed[name].inputs for name in lacking))
        if len(lacking) < len(computed) and not inputs & (present - set(map(simplify, computed))):
            return False
        absent = [] if inputs & present else absent

    if lacking and absent:
        if either_way := [name for name in absent if name in map(simplify, outputs)]:
            raise UserError(f"{given.name} has no column {either_way[0]!r}, which data.sql reads.")
        raise UserError(
            f"{given.name} has no column {lacking[0]!r}, which data.sql computes, and no column "
            f"{absent[0]!r}, which that query reads. Give the rows the one or the other."
        )
    if lacking or (not absent and _has_uncast_values(origins, given)):
        if lineage.tree is None or _RUNS_CODE.search(lineage.sql):
            raise UserError(
                f"{given.name} lacks what data.sql computes. That query may run code, so it does "
                "not run by the model's own say. If you trust it, add --sql."
            )
        return True
    if absent or not computed:
        return False
    redefined = unbound.redefined(computed)
    made = [name for name in given.columns if (o := lineage.origin(name)) and not o.is_input(name)]
    if redefined and len(unbound.redefined(made)) == len(made):  # so no name is the query's alone
        name, origin = next(iter(redefined.items()))
        raise UserError(
            f"data.sql computes {name!r} from a column of that name ({origin.text}), so "
            f"{given.name} may hold either. Add --sql if its rows are raw, or --no-sql if they "
            "have the query's values."
        )
    inputs = frozenset().union(*(origin.inputs for origin in computed.values()))
    if consumed := sorted(name for name in inputs if lineage.origin(name) is None):
        log.warning(
            f"{given.name} has both {consumed[0]!r}, which data.sql reads, and "
            f"{next(iter(computed))!r}, which it computes. The query is not run: --sql runs it."
        )
    return False


def _has_uncast_values(origins: dict[str, Origin], given: Input) -> bool:
    """Returns whether the first rows have a value that no cast in the query could have made."""
    patterns = {
        name: pattern
        for name, origin in origins.items()
        for types, pattern in _CHANGED_BY_CAST.items()
        if origin.is_input(name) and any(re.fullmatch(types, each) for each in origin.casts)
    }
    if not (patterns and given.first_file):
        return False
    url, data = given.first_file
    wanted = ColumnRequest(dict.fromkeys(patterns, "data.sql"), data.label)
    return any(
        pc.match_substring_regex(as_strings(column, name), patterns[name]).true_count
        for records in files.first_run(url, data, wanted)
        for name, column in records.columns.items()
        if not is_list(column)
    )


def _columns_of(bundle: Bundle, config: Config) -> tuple[list[str], list[str]]:
    """Returns the columns that a row must give the model, and the time if a row may."""
    wanted = wanted_columns(bundle, config)
    looked_up = LookupPlan(config.data, bundle.lookups.joined).outputs
    required = [name for name in wanted.required if name not in wanted.optional]
    return required, sorted(wanted.optional - looked_up)


def _computable(lineage: Lineage, names: Collection[str], given: Input) -> list[str]:
    """Returns the outputs that the rows have, or that the query can make of them."""
    present = with_outer_names(given.columns)
    origins = {name: lineage.origin(name) for name in names}
    return [name for name, origin in origins.items() if origin and origin.inputs <= present]


def _meaning(lineage: Lineage, name: str) -> object:
    origin = lineage.origin(name)
    return origin and (origin.column or "".join(origin.text.lower().split()))


def _header(url: str, data: Data, configs: Sequence[Config]) -> list[str]:
    """Returns a CSV file's columns: those of its header, or else `data.columns`."""
    words = {word for each in configs for word in re.findall(r"[^\W\d]\w*", each.data.sql or "")}
    words |= {each.column or name for config in configs for name, each in config.features.items()}
    hints = ColumnRequest(dict.fromkeys(words - {"true", "false"}, "data.sql"), data.label)
    layout = find_layout(url, replace(data, columns=None), hints)
    if layout and data.columns:
        known = {simplify(name) for name in [*hints.required, *data.columns]}
        if 2 * len(known.intersection(map(simplify, layout.names))) <= len(layout.names):
            names = dict.fromkeys((name for name in data.columns if name != data.label), "data.sql")
            layout = find_layout(url, data, ColumnRequest(names, data.label))
    return [*layout.names, *folder_columns(url, layout.names)] if layout else []
