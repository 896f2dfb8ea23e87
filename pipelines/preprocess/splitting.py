"""Finds where the valid and test splits start, and the groups that a cut would divide.

A row's position is its time, or a hash of `data.split.column`. A group's position is that of its
last row, so no training row of a split by time is newer than the first cut.
"""

import contextlib
import logging
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.durations import SECOND
from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.dataset_files import MOVED_GROUPS
from xdeepfm.pipelines.engine import blobs
from xdeepfm.pipelines.engine.base import Batches, Engine, Frame, Outputs, Result
from xdeepfm.pipelines.features.sketch import Sketch
from xdeepfm.pipelines.lookups.columns import now
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.preprocess.counting import SUMMARY_SCHEMA, Summary, SummaryTree
from xdeepfm.pipelines.sources import time_bounds
from xdeepfm.pipelines.sources.raw_rows import REJECTED, RawRows

log = logging.getLogger(__name__)
# A group's extent is the positions of its first and last rows, and the number of its rows.
_EXTENT = pa.schema(
    {"group": pa.uint64(), "first": pa.float64(), "last": pa.float64(), "rows": pa.int64()}
)
# A row of a step holds a part of a summary, or a blob of extents for the task `target`.
_BLOB_SCHEMA = blobs.frame_schema("target")
_STEP_SCHEMA = pa.schema([*SUMMARY_SCHEMA, *_BLOB_SCHEMA])
_NEVER = 1e300  # the time at which an empty split starts
_BUFFERED_EXTENTS = 2**20  # a task holds this many before it passes them on
MAX_MOVED_GROUPS = 5_000_000  # every later task is sent the list
_HARMLESS_MOVED_SHARE = 0.1  # of the rows


def find_cuts(engine: Engine, raw: RawRows, set_number: int) -> None:
    """Sets a file set's `cuts`, unless it has some, its `moved_groups` and its `possible_times`.

    If it needs any of them, this reads all its rows.
    """
    files, split = raw.sets[set_number], raw.split
    is_by_other_column = raw.data.split_column not in (None, raw.data.group)
    may_divide_groups = bool(split.whole_groups) and is_by_other_column
    if files.given != "train" or not raw.data.cuts_splits:
        return
    if len({*zip(files.destinations, files.counted, strict=True)}) == 1:
        return  # all rows go the same way
    if (split.by == "hash" or files.cuts) and not may_divide_groups:
        return
    if split.by == "time" and files.possible_times is None and not files.cuts:
        files.possible_times = time_bounds.possible_times(now())
        if _find_cuts(engine, raw, set_number, may_divide_groups, is_trial=True):
            return
        files.possible_times = None
    _find_cuts(engine, raw, set_number, may_divide_groups)


def _find_cuts(
    engine: Engine, raw: RawRows, set_number: int, may_divide_groups: bool, is_trial: bool = False
) -> bool:
    """A trial sets nothing, and returns False, if the times turn out not to be real dates."""
    files, split = raw.sets[set_number], raw.split
    partitions = raw.partitions.of_set[set_number]
    tasks, tree = len(partitions), SummaryTree(len(partitions))

    def read(task: int) -> Outputs:
        ungrouped = Summary()
        yield from _read_extents(raw, partitions[task], tasks, ungrouped)
        yield tree.send(ungrouped, task)

    def merge(task: int, batches: Batches) -> Outputs:
        """Summarises the groups' positions, and keeps the extents that a cut could fall within."""
        extents = _merged(blobs.unpack_all(batches, _EXTENT))
        ends, inverse = np.unique(extents["last"].to_numpy(), return_inverse=True)
        sketch = Sketch(ends, np.bincount(inverse, extents["rows"].to_numpy()))
        yield tree.send(Summary(sketches={"position": sketch}), task)
        divisible = extents.filter(pc.field("first") < pc.field("last"))
        yield from map(blobs.pack, filter(len, divisible.to_batches()))

    with contextlib.ExitStack() as stack:
        partial = stack.enter_context(engine.cached(engine.generate(tasks, read, _STEP_SCHEMA)))
        summary = tree.total(engine, partial)
        positions = summary.sketches.get("position", Sketch())
        if may_divide_groups:
            sent = partial.having("blob", _BLOB_SCHEMA.names)
            step = engine.shuffle(sent, ["target"], tasks, merge, _STEP_SCHEMA)
            merged = stack.enter_context(engine.cached(step))
            positions.add(tree.total(engine, merged).sketches.get("position", Sketch()))
        if is_trial and not _are_real_dates(positions, int(summary.rows[REJECTED])):
            return False
        if split.by == "time":
            files.cuts = files.cuts or _time_cuts(raw, positions)
        if may_divide_groups:
            extents, rows = merged.having("blob", ["rows", "blob"]), positions.weights.sum()
            files.moved_groups = _moved_groups(engine, raw, extents, raw.cuts(files), rows)
    return True


def _are_real_dates(times: Sketch, rejected: int) -> bool:
    """Returns whether the rejected times stand apart from the others, which are past dates.

    A log may count its times from an origin of its own, and a generated one may run past today.
    """
    first, last = times.quantiles(np.array([0.01, 0.99])) * SECOND
    is_past = first >= time_bounds.REAL_DATES and last <= now()
    return not rejected or (is_past and rejected < times.weights.sum())


def _read_extents(raw: RawRows, partition: int, targets: int, ungrouped: Summary) -> Batches:
    """Sends each group's extent to that group's task. Rows with no group go into `ungrouped`."""
    buffer = []
    for positions, groups in raw.positions(partition):
        lone = positions[groups == 0]
        ungrouped.rows[REJECTED] += np.isnan(positions).sum()
        ungrouped.add(Summary(sketches={"position": Sketch.of(lone, len(lone))}))
        kept = (groups != 0) & ~np.isnan(positions)
        columns = [groups[kept], positions[kept], positions[kept], np.ones(kept.sum(), np.int64)]
        buffer.append(_merged(pa.table(columns, _EXTENT)))
        if sum(map(len, buffer)) > _BUFFERED_EXTENTS:
            yield from _packed_by_target(buffer, targets)
            buffer.clear()
    yield from _packed_by_target(buffer, targets)


def _packed_by_target(buffer: Iterable[pa.Table], targets: int) -> Batches:
    extents = _merged(pa.concat_tables([_EXTENT.empty_table(), *buffer]))
    order = np.argsort(extents["group"].to_numpy() % targets, kind="stable")
    for batch in filter(len, extents.take(order).to_batches()):
        yield blobs.pack(batch, target=batch["group"].to_numpy() % targets)


def _merged(extents: pa.Table) -> pa.Table:
    """Returns one extent for each group."""
    aggregations = [("first", "min"), ("last", "max"), ("rows", "sum")]
    merged = extents.group_by("group", use_threads=False).aggregate(aggregations)
    columns = ["group", "first_min", "last_max", "rows_sum"]
    return merged.select(columns).rename_columns(_EXTENT.names)


def _time_cuts(raw: RawRows, times: Sketch) -> list[float]:
    shares = np.array(raw.shares())
    return np.where(shares < 1, times.quantiles(shares), _NEVER).tolist()


def _moved_groups(
    engine: Engine, raw: RawRows, extents: Frame, cuts: list[float], all_rows: float
) -> pa.Table:
    """Returns the groups that have rows on both sides of a cut, each with its last row's split."""

    def divided(batches: Batches) -> pa.Table:
        found = blobs.unpack_all(batches, _EXTENT)
        first, last = (np.searchsorted(cuts, found[end], "right") for end in ("first", "last"))
        return found.append_column("split", pa.array(last, pa.int8())).filter(first != last)

    def count(batches: Batches) -> Outputs:
        found = divided(batches)
        yield Result((len(found), int(found["rows"].to_numpy().sum())))

    def list_groups(batches: Batches) -> Outputs:
        found = divided(batches)
        yield Result(pa.table([found["group"], found["split"]], MOVED_GROUPS))

    # They are counted first, since there may be too many for the driver.
    counts = engine.collect(engine.map(extents, count))
    groups, rows = sum(groups for groups, _ in counts), sum(rows for _, rows in counts)
    if not groups:
        return MOVED_GROUPS.empty_table()
    _check_moved(raw, groups, rows / all_rows)
    parts = engine.collect(engine.map(extents, list_groups))
    return pa.concat_tables(parts).combine_chunks().sort_by("group")


def _check_moved(raw: RawRows, groups: int, share: float) -> None:
    """Refuses groups that cannot stay whole without defeating the purpose of the split."""
    data, by_time = raw.data, raw.split.by == "time"
    found = (
        f"{groups:,} groups of {data.group!r}, with {share:.1%} of the rows, lie on both sides of "
        f"a cut by {data.split_column!r}"
    )
    remedy = "Set data.split.whole_groups=false to cut them"
    remedy += "." if by_time else ", or data.split.column=null to split by the group."
    if groups > MAX_MOVED_GROUPS:
        raise UserError(f"{found}. At most {MAX_MOVED_GROUPS:,} can be kept whole. {remedy}")
    if share > _HARMLESS_MOVED_SHARE:
        if not by_time:
            raise UserError(f"{found}, so no split can keep both whole. {remedy}")
        if leaking := LookupPlan(data, {}).label_aggregates(raw.encoder.tasks):
            raise UserError(
                f"{found}. If they were held out whole, training rows would see their labels in "
                f"{', '.join(leaking)}. {remedy}"
            )
    log.info(f"{found}. Each goes whole to the later split. {remedy}")
