"""A config's joins and aggregates: their validation, and the order in which they run."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from xdeepfm.configs.checks import check_source, require, require_choice, require_defaults
from xdeepfm.configs.durations import duration
from xdeepfm.configs.schema import MAX_LOOKUPS, Aggregate, Data, Join, Task
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines.artifacts.lookups import Entry
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.aggregates import AGGREGATES, DEFAULT_REFRESH
from xdeepfm.pipelines.lookups.joins import SideTable
from xdeepfm.pipelines.lookups.timelines import Lookup
from xdeepfm.pipelines.readers import FORMATS, format_names

_OPTIONS_OF_EVERY_AGGREGATE = {"kind", "by", "where", "delay"}


class LookupPlan:
    """A config's lookups in the order in which they run: the joins, and then the aggregates."""

    def __init__(
        self,
        data: Data,
        joined: Mapping[str, Sequence[str]],
        entries: Mapping[str, Entry] | None = None,
    ) -> None:
        """`joined` has the columns that each join adds, by the join's name.

        A lookup that is among the stored `entries` reads its ids as it did when it was stored.
        """
        joins = [
            SideTable(name, join, joined.get(name, ()), data.time is not None)
            for name, join in data.joins.items()
        ]
        aggregates = [
            AGGREGATES[aggregate.kind](name, aggregate, data)
            for name, aggregate in data.aggregates.items()
        ]
        rules = {fingerprint: entry.ids for fingerprint, entry in (entries or {}).items()}
        self.joins = [each.with_ids(rules.get(each.fingerprint, each.ids)) for each in joins]
        self.aggregates = [
            each.with_ids(rules.get(each.fingerprint, each.ids)) for each in aggregates
        ]
        self.lookups: list[Lookup] = [*self.joins, *self.aggregates]
        self.outputs = frozenset(name for each in self.lookups for name in each.outputs)

    def fingerprints(self) -> set[str]:
        return {each.fingerprint for each in self.lookups}

    def dependencies_of(self, columns: Iterable[str]) -> list[Lookup]:
        """Returns, in order, the lookups that add these columns, or the keys of such a lookup."""
        wanted, found = set(columns), []
        for lookup in reversed(self.lookups):
            if wanted.intersection(lookup.outputs):
                wanted.update(lookup.keys)
                found.append(lookup)
        return found[::-1]

    def label_aggregates(self, tasks: Mapping[str, Task]) -> list[str]:
        """Returns the names of the aggregates that read the label, or a task's label."""
        labels = label_columns(tasks).keys()
        return [
            each.name
            for each in self.aggregates
            if each.reads_label or labels & set(each.input_columns())
        ]

    def passes(self, lookups: Iterable[Lookup]) -> list[list[Lookup]]:
        """Groups lookups into passes over the log, each of which needs only the earlier ones.

        All aggregates share one pass.
        """
        chosen = set(lookups)
        passes: list[list[Lookup]] = []
        ready_in: dict[str, int] = {}  # by column, the first pass that can read it
        groups: list[Sequence[Lookup]] = [*([join] for join in self.joins), self.aggregates]
        for group in groups:
            if members := [each for each in group if each in chosen]:
                inputs = [name for each in members for name in each.input_columns()]
                number = max(ready_in.get(name, 0) for name in inputs)
                if number == len(passes):
                    passes.append(members)
                else:
                    passes[number] += members
                ready_in |= {name: number + 1 for each in members for name in each.outputs}
        return passes


def role_columns(data: Data) -> dict[str, str]:
    """Returns the columns that a lookup may not add, each with the config key that names it."""
    by_key = {
        "label": data.label,
        "weight": data.weight,
        "group": data.group,
        "position": data.position,
        "split.column": data.split.column,
        "time": data.time,
    }
    roles = {column: f"data.{key}" for key, column in by_key.items() if column}
    return dict.fromkeys(data.ids, "data.ids") | roles


def check_reading(data: Data, key: str) -> None:
    """Refuses an unknown format of a log or a side table, and options that the format lacks."""
    require_choice(data.format, f"{key}.format", format_names())
    format_options = {option for each in FORMATS.values() for option in each.options}
    unused = format_options if data.in_catalog else format_options - FORMATS[data.format].options
    require_defaults(data, unused, key, f"does not apply to {data.format}")


def check_lookups(data: Data, encoder: Encoder) -> None:
    """Refuses joins and aggregates whose options are incomplete, or contradict each other."""
    count = len(data.joins) + len(data.aggregates)
    require(
        count <= MAX_LOOKUPS,
        f"There are {count:,} joins and aggregates; the limit is {MAX_LOOKUPS}.",
    )
    refresh = duration(data.refresh or DEFAULT_REFRESH, "data.refresh")
    require(refresh > 0, "data.refresh cannot be 0.")
    duration(data.label_delay, "data.label_delay")
    duration(data.backfill, "data.backfill")
    if data.time is None:
        require_defaults(data, ["time_format"], "data", "needs data.time")
    for name, join in data.joins.items():
        _check_join(join, f"data.joins.{name}", data)
    labels = label_columns(encoder.tasks)
    taken = data.lookup_columns() | role_columns(data) | labels
    for name, aggregate in data.aggregates.items():
        key = f"data.aggregates.{name}"
        require(name not in taken, f"{taken.get(name)} reads {name!r}, which {key} makes.")
        _check_aggregate(aggregate, key, data, refresh)
    _check_task_labels(data, labels)
    for name, kind in encoder.kinds.items():
        if source := data.aggregates.get(kind.raw_column(name) or ""):
            gives_lists = source.kind == "last"
            is_single = gives_lists and source.length == 1
            require(
                kind.is_multi_valued(name) == gives_lists or is_single,
                f"features.{name} reads a `{source.kind}`, so give it "
                f"`kind: {'multi` or `kind: sequence' if gives_lists else 'numeric'}`.",
            )


def _check_task_labels(data: Data, labels: dict[str, str]) -> None:
    """Refuses a task's label as a key, or as an event with no delay, since serving lacks it."""
    keys = {f"data.joins.{name}.key": join.key for name, join in data.joins.items()}
    keys |= {f"data.aggregates.{name}.by": each.by for name, each in data.aggregates.items()}
    for key, columns in keys.items():
        for column in columns or []:
            require(column not in labels, f"{key} cannot be the label of {labels.get(column)}.")
    for name, each in data.aggregates.items():
        read = {each.of, each.where}
        if read & labels.keys() and data.label not in read and duration(data.label_delay):
            require(
                each.delay is not None,
                f"data.aggregates.{name} reads a task's label, and data.label_delay is only for "
                "data.label. Give it a `delay`.",
            )


def _check_join(join: Join, key: str, data: Data) -> None:
    require(bool(join.url), f"{key}.url is not set.")
    require(bool(join.key), f"{key}.key is not set.")
    require(data.label not in (join.key or []), f"{key}.key cannot be the label.")
    if join.table_key is not None:
        is_same_length = len(join.table_key) == len(join.key or [])
        require(is_same_length, f"{key}.table_key must name as many columns as its key.")
    if join.as_of:
        require(data.time is not None, f"{key}.as_of needs data.time.")
    else:
        require_defaults(join, ["time_format"], key, "needs as_of")
    check_reading(data.for_side_table(join, join.format or "csv"), key)
    check_source(join, key)


def _check_aggregate(aggregate: Aggregate, key: str, data: Data, refresh: int) -> None:
    kind = AGGREGATES[aggregate.kind]
    require(data.time is not None, f"{key} needs data.time, the column of each row's time.")
    require(bool(aggregate.by), f"{key}.by is not set.")
    require(data.label not in (aggregate.by or []), f"{key}.by cannot be the label.")
    all_options = {field.name for field in dataclasses.fields(Aggregate)}
    unused = all_options - _OPTIONS_OF_EVERY_AGGREGATE - kind.options
    require_defaults(aggregate, unused, key, f"does not apply to `{aggregate.kind}`")
    for option in kind.required:
        require(getattr(aggregate, option) is not None, f"{key}.{option} is not set.")
    duration(aggregate.delay or "0", f"{key}.delay")
    if aggregate.window is not None:
        require(duration(aggregate.window, f"{key}.window") > 0, f"{key}.window cannot be 0.")
    if "horizon" in kind.options:
        horizon = duration(aggregate.horizon, f"{key}.horizon")
        require(horizon >= refresh, f"{key}.horizon cannot be shorter than data.refresh.")
