"""Infers a config step by step, tries it on the sample, and writes it as commented YAML."""

import math
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.checks import require
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import MAX_FIELDS, Data
from xdeepfm.configs.tasks import check_tasks, label_columns
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.autoconfig.column_types import (
    detect_decimal_mark,
    profile_column,
    time_features,
)
from xdeepfm.pipelines.autoconfig.config_text import config_text
from xdeepfm.pipelines.autoconfig.joins import JoinedTable, join_tables, profile_added_columns
from xdeepfm.pipelines.autoconfig.leaks import leave_out_leaks, leave_out_totals
from xdeepfm.pipelines.autoconfig.options import Declared
from xdeepfm.pipelines.autoconfig.profiles import (
    MAX_UNREADABLE,
    Profiles,
    first_problem,
    new_context,
    rejects_too_many,
    to_feature,
)
from xdeepfm.pipelines.autoconfig.ranker_choices import leave_out_ranker_choices
from xdeepfm.pipelines.autoconfig.roles import assign_time_and_group
from xdeepfm.pipelines.autoconfig.sampling import (
    RowSample,
    choose_positive_class,
    draw_sample,
    find_label,
    read_labels,
)
from xdeepfm.pipelines.autoconfig.settings import choose_sizes, propose_aggregates
from xdeepfm.pipelines.autoconfig.tasks import infer_tasks
from xdeepfm.pipelines.features.cells import is_list, to_lists
from xdeepfm.pipelines.features.classes import FEWEST_REJECTED
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.lookups.plan import check_lookups, check_reading
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.sources.raw_rows import TEST, TRAIN, VALID, FileSet, RawRows, is_staged

FEW_ROWS = 2000  # so few rows may leave a split empty, or the training rows with one class
MAX_SPLIT_SEEDS = 20


def infer_config(
    pattern: str,
    data: Data,
    no_header: bool = False,
    format: str | None = None,
    declared: Declared | None = None,
) -> str:
    """Returns the text of a config. `data` holds the user's flags, and is filled in on the way."""
    declared = declared or Declared()
    sample = draw_sample(pattern, data, no_header, format)
    _check_feature_count(len(sample.columns), pattern)
    has_decimal_option = not data.in_catalog and "decimal" in readers.FORMATS[data.format].options
    if has_decimal_option and not data.decimal:
        data.decimal = None if data.sql else detect_decimal_mark(sample.columns, data)
    comments = {"positive": choose_positive_class(sample.columns[data.label], data)}
    labels, is_labelled = read_labels(sample.columns[data.label], data)
    sample.columns = {name: cells.filter(is_labelled) for name, cells in sample.columns.items()}
    tasks = infer_tasks(declared, sample.columns, labels, data)
    task_labels = {name: task.values for name, task in tasks.items()}
    comments |= {f"tasks.{name}": "; ".join(task.notes) for name, task in tasks.items()}

    outcomes = {data.label, *label_columns(declared.tasks)}
    profiles = {
        name: profile_column(name, column, labels, data, sample.sampled_share)
        for name, column in sample.columns.items()
        if name not in outcomes
    }
    _read_declared_roles(profiles, sample, labels, data)
    leave_out_leaks(profiles, labels, task_labels)
    comments |= assign_time_and_group(profiles, labels, data, declared.keys)

    # A join may need the log's time. The added columns may leak alone, or with the log's own.
    tables = join_tables(sample, outcomes, data)
    for table in tables:
        added = profile_added_columns(table, sample, labels, profiles)
        leave_out_totals(added, table.rows, [labels.astype(float), *task_labels.values()])
        comments[f"joins.{table.name}"] = "; ".join(table.notes)
    if tables:
        leave_out_leaks(profiles, labels, task_labels)
    comments |= leave_out_ranker_choices(profiles, labels, data, declared.keys)
    sizes = choose_sizes(profiles, sample.total_rows, sample.sampled_share)
    is_unreadable = _try_features(profiles, sample.columns, labels, data, tables)
    for task in tasks.values():
        is_unreadable |= task.is_unreadable

    left_out = [
        f"{name!r}: {'; '.join(profile.notes)}"
        for name, profile in profiles.items()
        if not profile.features
    ]
    left_out += sample.notes + _drop_unused_joins(tables, profiles, data)
    feature_count = sum(len(profile.features) for profile in profiles.values())
    if not feature_count:
        raise UserError(f"No column of {pattern} can be a feature. {'; '.join(left_out[:8])}")
    _check_feature_count(feature_count, pattern)
    _choose_split_seed(profiles, sample.total_rows, data)
    comments |= propose_aggregates(profiles, sample.names, sample.total_rows, data)
    comments |= _allow_rejects(sample.rejected_share, is_labelled, is_unreadable, labels, data)
    row_ids = [name for name, each in profiles.items() if each.is_row_id and name != "probability"]
    data.ids = row_ids[:1]
    comments |= {
        "train": "valid and test are split off it",
        "label": f"{labels.mean():.1%} of the sample is positive",
        "ids": "`predict` copies these to its result",
    }
    check_reading(data, "data")  # what the user has declared may contradict the rest
    check_tasks(declared.tasks, data)
    check_lookups(data, Encoder({}, declared.tasks))
    title = f"# Inferred from {len(labels):,} rows. Train with: xdeepfm run THIS_FILE"
    return f"{title}\n{config_text(data, declared.tasks, comments, profiles, left_out, sizes)}"


def _read_declared_roles(
    profiles: Profiles, sample: RowSample, labels: np.ndarray, data: Data
) -> None:
    """Finds the columns that the user has named as the time, the group and the position."""
    for role in ("time", "group", "position"):
        if name := getattr(data, role):
            subject = f"data.{role}: besides its labels, the log"
            setattr(data, role, find_label(name, list(profiles), subject))
    roles = list(filter(None, [data.time, data.group]))
    require(data.position not in roles, "data.position cannot be the time or the group too.")
    if data.time:
        context = new_context(data.time, data)
        seconds = Values(sample.columns[data.time], context).times(data.time_format)
        if rejects_too_many(np.isnan(seconds), labels):
            reason = first_problem(context) if context.problems else "it is empty"
            raise UserError(
                f"data.time: {np.isnan(seconds).mean():.1%} of the rows have no readable time in "
                f"{data.time!r}. In the first, {reason}."
            )
        profiles[data.time] = time_features(data.time, seconds, data.time_format)


def _drop_unused_joins(tables: list[JoinedTable], profiles: Profiles, data: Data) -> list[str]:
    """Drops the joins that add neither a feature nor a key, and returns notes on the tables."""
    notes = []
    for table in reversed(tables):
        notes += [f"In {table.name}, {note}" for note in table.sample.notes]
        keys = data.lookup_columns()
        if not any(profiles[name].features or name in keys for name in table.added):
            del data.joins[table.name]
            notes.append(f"The table {table.name}: none of its columns can be a feature")
    return notes


def _check_feature_count(count: int, pattern: str) -> None:
    if count > MAX_FIELDS:
        raise UserError(
            f"{pattern} has columns for {count:,} features, and a config holds at most "
            f"{MAX_FIELDS:,}."
        )


def _try_features(
    profiles: Profiles,
    columns: dict[str, pa.Array],
    labels: np.ndarray,
    data: Data,
    tables: list[JoinedTable],
) -> np.ndarray:
    """Parses the sample as preprocessing will, and leaves out the features that it would refuse.

    Returns a mask of the rows that the remaining features reject.
    """
    count, seconds = len(labels), profiles[data.time].seconds if data.time else None
    rejected = np.zeros(count, bool) if seconds is None else np.isnan(seconds)
    for name, profile in profiles.items():
        encoder = Encoder({key: to_feature(options) for key, options in profile.features.items()})
        if index_columns := encoder.columns().keys() - columns.keys():  # a libffm field's numbers
            if _other_fields_use(index_columns, name, columns):
                profile.leave_out("it holds numbers under indexes that other fields use too")
            continue
        table = next((each for each in tables if each.name == profile.join), None)
        # A join parses the columns that are read only as numbers, with its table's own options.
        options = table.source if table and profile.kinds() == {"numeric"} else data
        records = Records(columns, np.arange(count), count)
        try:
            encoder.check(data.label)
            if table:
                _require_readable(name, table, encoder, options)
            parsed = encoder.parse(records, options)
        except UserError as error:
            profile.leave_out(str(error).rstrip("."))
            continue
        if rejects_too_many(unreadable := ~records.readable(), labels):
            reason = next(iter(records.problems.values())).removeprefix(f"column {name!r}: ")
            profile.leave_out(
                f"it cannot be read in {unreadable[labels].mean():.1%} of the positive rows and "
                f"{unreadable[~labels].mean():.1%} of the negative ones: {reason!r}"
            )
        elif not all(cells.present() for cells in parsed.values()):
            profile.leave_out("it is empty")
        else:
            rejected |= unreadable
    return rejected


def _require_readable(name: str, table: JoinedTable, encoder: Encoder, options: Data) -> None:
    """Tries a column on its table's rows, since a join refuses even those that no log row uses."""
    cells = table.sample.columns[table.added[name]]
    records = Records({name: cells}, np.arange(len(cells)), len(cells))
    encoder.parse(records, options)
    if (share := len(records.problems) / len(cells)) > MAX_UNREADABLE:
        reason = next(iter(records.problems.values())).removeprefix(f"column {name!r}: ")
        raise UserError(f"it cannot be read in {share:.1%} of its table's rows: {reason!r}")


def _other_fields_use(index_columns: set[str], field: str, columns: dict[str, pa.Array]) -> bool:
    """Returns whether another field has one of the indexes, which `index_7` would read as well."""
    indexes = pa.array([name.removeprefix("index_") for name in index_columns])
    others = (cells for name, cells in columns.items() if name != field and is_list(cells))
    return any(pc.is_in(to_lists(cells).items, indexes).true_count for cells in others)


def _choose_split_seed(profiles: Profiles, total_rows: float, data: Data) -> None:
    """For a small log, finds a seed that gives every split rows, and training both classes."""
    if total_rows > FEW_ROWS or data.effective_split.by == "time" or is_staged(data):
        return
    features = {
        name: to_feature(options)
        for profile in profiles.values()
        if not profile.join
        for name, options in profile.features.items()
    }
    files = FileSet("train", "train", readers.list_files(data.train or [], "FILE", data.format))
    for seed in range(MAX_SPLIT_SEEDS):
        data.split.seed = seed
        raw = RawRows(replace(data, joins={}), Encoder(features), [files])
        batches = [batch for number in range(len(raw.partitions)) for batch in raw.read(number)]
        splits = np.concatenate([batch.split for batch in batches])
        labels = np.concatenate([batch.columns["label"] for batch in batches])
        if {VALID, TEST} <= set(splits.tolist()) and len(set(labels[splits == TRAIN])) == 2:
            return
    raise UserError(f"{len(splits):,} rows are too few to train, validate and test on.")


def _allow_rejects(
    malformed_share: float,
    is_labelled: np.ndarray,
    is_unreadable: np.ndarray,
    labels: np.ndarray,
    data: Data,
) -> dict[str, str]:
    """Raises `data.max_rejected` if the sample comes near it, and returns a comment for that key.

    `is_labelled` covers the rows that were not malformed, and `is_unreadable` the labelled ones.
    """
    overall = malformed_share + 1 - is_labelled.mean() * (1 - is_unreadable.mean())
    classes = is_unreadable[labels], is_unreadable[~labels]
    in_worst_class = max((c.mean() for c in classes if c.sum() >= FEWEST_REJECTED), default=0.0)
    share = max(overall, in_worst_class)
    if share <= 0.7 * data.max_rejected:
        return {}
    data.max_rejected = max(data.max_rejected, min(1.0, math.ceil(130 * share + 0.5) / 100))
    cause = "have no label" if is_labelled.mean() < 1 - overall / 2 else "cannot be read"
    comment = f"{overall:.1%} of the sample's rows {cause}, and are left out"
    if in_worst_class > overall:
        comment += f"; they are {in_worst_class:.1%} of one class"
    return {"max_rejected": comment}
