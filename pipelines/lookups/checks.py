"""Refuses joins and aggregates whose options are incomplete, or contradict each other."""

import dataclasses

from xdeepfm.configs import checks
from xdeepfm.configs.checks import require, require_choice, require_defaults
from xdeepfm.configs.durations import duration
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import MAX_LOOKUPS, Aggregate, Data, Join
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.joins import reading_of
from xdeepfm.pipelines.lookups.plan import AGGREGATES, role_columns
from xdeepfm.pipelines.readers import FORMATS, format_names


def check_reading(data: Data, key: str) -> None:
    """Of the log, or of a side table."""
    require_choice(data.format, f"{key}.format", format_names())
    format_options = {option for each in FORMATS.values() for option in each.options}
    unused = format_options if data.in_catalog else format_options - FORMATS[data.format].options
    require_defaults(data, unused, key, f"does not apply to {data.format}")


def check_lookups(data: Data, encoder: Encoder) -> None:
    count = len(data.joins) + len(data.aggregates)
    require(
        count <= MAX_LOOKUPS,
        f"There are {count:,} joins and aggregates; the limit is {MAX_LOOKUPS}.",
    )
    require(duration(data.refresh or "1h", "data.refresh") > 0, "data.refresh cannot be 0.")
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
        _check_aggregate(aggregate, key, data)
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
    """Serving does not know them, so no lookup may go by one, or count one before it is known."""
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
        as_many = len(join.table_key) == len(join.key or [])
        require(as_many, f"{key}.table_key must name as many columns as its key.")
    if join.as_of:
        require(data.time is not None, f"{key}.as_of needs data.time.")
    else:
        require_defaults(join, ["time_format"], key, "needs as_of")
    reading = reading_of(join, data, join.format or "csv")
    check_reading(reading, key)
    try:
        checks.check_data(reading)
    except UserError as error:
        raise UserError(str(error).replace("data.", f"{key}.", 1)) from None


def _check_aggregate(aggregate: Aggregate, key: str, data: Data) -> None:
    kind = AGGREGATES[aggregate.kind]
    require(data.time is not None, f"{key} needs data.time, the column of each row's time.")
    require(bool(aggregate.by), f"{key}.by is not set.")
    require(data.label not in (aggregate.by or []), f"{key}.by cannot be the label.")
    keys = {field.name for field in dataclasses.fields(Aggregate)} - {
        "kind",
        "by",
        "where",
        "delay",
    }
    require_defaults(aggregate, keys - kind.options, key, f"does not apply to `{aggregate.kind}`")
    for option in kind.required:
        require(getattr(aggregate, option) is not None, f"{key}.{option} is not set.")
    duration(aggregate.delay or "0", f"{key}.delay")
    if aggregate.window is not None:
        require(duration(aggregate.window, f"{key}.window") > 0, f"{key}.window cannot be 0.")
    if "horizon" in kind.options:
        long_enough = duration(aggregate.horizon, f"{key}.horizon") >= duration(
            data.refresh or "1h"
        )
        require(long_enough, f"{key}.horizon cannot be shorter than data.refresh.")
