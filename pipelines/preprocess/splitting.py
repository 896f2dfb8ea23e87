"""Finds where valid and test start, and the groups that would otherwise be cut in two.

A row's position is its time, or a hash of `data.split.column`. A group's position is that of its
last row, so no training row of a split by time is newer than the first cut.
"""

import logging
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.dataset_files import MOVED_GROUPS
from xdeepfm.pipelines.engine import legacy_blobs as blobs
from xdeepfm.pipelines.engine.spark import Batches, Engine, in_sql, one_row, padded
from xdeepfm.pipelines.features.sketch import Sketch
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.preprocess import summary
from xdeepfm.pipelines.preprocess.summary import SUMMARY, Summary
from xdeepfm.pipelines.sources.raw_rows import RawRows

log = logging.getLogger(__name__)
# A span is a group's rows, with the positions of the first and the last.
_SPAN = pa.schema(
    {"group": pa.uint64(), "first": pa.float64(), "last": pa.float64(), "rows": pa.int64()}
)
# A row holds a part of a summary, or a blob of spans on its way to the task `target`.
_MESSAGE = pa.schema(
    [*SUMMARY, ("target", pa.int32()), ("rows", pa.int32()), ("blob", pa.binary())]
)
_BLOBS = ["target", "rows", "blob"]
_NEVER = 1e300  # the time at which an empty split starts
_SPANS_HELD = 2**20  # by a task, before it passes them on
MAX_MOVED_GROUPS = 5_000_000  # every later task gets the list
_FEW_MOVED = 0.1  # as a share of the rows


def find_cuts(engine: Engine, raw: RawRows, set_number: int) -> None:
    """Sets a file set's `cuts` and `moved_groups`, in a pass of its own if it needs any."""
    files, split = raw.sets[set_number], raw.split
    groups_may_be_cut = split.whole_groups and raw.data.split_column not in (None, raw.data.group)
    if files.given != "train" or not raw.data.cuts_splits:
        return
    if split.by == "hash" and not groups_may_be_cut:
        return
    partitions = raw.partitions.of_set[set_number]
    count = len(partitions)
    read = summary.reporting_bad_input(lambda place: _read(raw, partitions[place], place, count))
    messages = engine.for_each(
        count, lambda place: (padded(rows, _MESSAGE) for rows in read(place)), in_sql(_MESSAGE)
    )
    if not groups_may_be_cut:
        files.cuts = _time_cuts(raw, _positions(engine, messages, count))
        return

    with engine.cached(messages) as messages:
        positions = _positions(engine, messages, count)
        sent = engine.having(messages, "blob", _BLOBS)
        spans = engine.for_each_group(sent, ["target"], count, _join_spans, in_sql(_MESSAGE))
        with engine.cached(spans) as spans:
            positions.add(_positions(engine, spans, count))
            if split.by == "time":
                files.cuts = _time_cuts(raw, positions)
            spread = engine.having(spans, "blob", _BLOBS)
            files.moved_groups = _moved(
                engine, raw, spread, raw.cuts(files), positions.weights.sum()
            )


def _read(raw: RawRows, partition: int, place: int, targets: int) -> Batches:
    """Sends each group's span to that group's task, and summarises the rows that have none."""
    alone, held = Summary(), []
    for positions, groups in raw.positions(partition):
        lone = positions[groups == 0]
        alone.add(Summary(sketches={"position": Sketch.of(lone, len(lone))}))
        kept = (groups != 0) & ~np.isnan(positions)
        columns = [groups[kept], positions[kept], positions[kept], np.ones(kept.sum(), np.int64)]
        held.append(_merged(pa.table(columns, _SPAN)))
        if sum(map(len, held)) > _SPANS_HELD:
            yield from _sent(held, targets)
            held.clear()
    yield from _sent(held, targets)
    yield alone.to_rows(place)


def _sent(held: Iterable[pa.Table], targets: int) -> Batches:
    spans = _merged(pa.concat_tables([_SPAN.empty_table(), *held]))
    target = (spans["group"].to_numpy() % targets).astype(np.int32)
    for batch in spans.append_column("target", pa.array(target)).sort_by("target").to_batches():
        if len(batch):
            yield blobs.pack(batch, ["target"])


def _merged(spans: pa.Table) -> pa.Table:
    """Returns one span for each group."""
    sums = [("first", "min"), ("last", "max"), ("rows", "sum")]
    merged = spans.group_by("group", use_threads=False).aggregate(sums)
    return merged.select(["group", "first_min", "last_max", "rows_sum"]).rename_columns(_SPAN.names)


def _join_spans(target: int, messages: Batches) -> Batches:
    """Summarises the groups' positions, and keeps the spans that a cut could fall within."""
    spans = _merged(blobs.unpack_all(messages, _SPAN))
    ends, place = np.unique(spans["last"].to_numpy(), return_inverse=True)
    sketch = Sketch(ends, np.bincount(place, spans["rows"].to_numpy()))
    yield padded(Summary(sketches={"position": sketch}).to_rows(target), _MESSAGE)
    for batch in spans.filter(pc.field("first") < pc.field("last")).to_batches():
        if len(batch):
            yield padded(blobs.pack(batch), _MESSAGE)


def _positions(engine: Engine, messages: DataFrame, count: int) -> Sketch:
    return summary.total(engine, messages, count).sketches.get("position", Sketch())


def _time_cuts(raw: RawRows, times: Sketch) -> list[float]:
    shares = np.array(raw.shares())
    return np.where(shares < 1, times.quantiles(shares), _NEVER).tolist()


def _moved(
    engine: Engine, raw: RawRows, spans: DataFrame, cuts: list[float], all_rows: float
) -> pa.Table:
    """Returns the groups that have rows on both sides of a cut, each with its last row's split."""

    def crossing(messages: Batches) -> tuple[pa.Table, np.ndarray]:
        found = blobs.unpack_all(messages, _SPAN)
        first, last = (np.searchsorted(cuts, found[end], "right") for end in ("first", "last"))
        return found.filter(first != last), last[first != last].astype(np.int8)

    def count(messages: Batches) -> Batches:
        found, _ = crossing(messages)
        yield one_row(groups=len(found), rows=int(found["rows"].to_numpy().sum()))

    def listed(messages: Batches) -> Batches:
        found, splits = crossing(messages)
        yield one_row(groups=found["group"].to_numpy().tobytes(), splits=splits.tobytes())

    counts = engine.collect(engine.map(spans, count, "groups long, rows long"))
    groups, rows = (sum(row[at] for row in counts) for at in range(2))
    if not groups:
        return MOVED_GROUPS.empty_table()
    _check_moved(raw, groups, rows / all_rows)
    parts = engine.collect(engine.map(spans, listed, "groups binary, splits binary"))
    columns = [
        np.frombuffer(b"".join(part[at] for part in parts), dtype)
        for at, dtype in enumerate((np.uint64, np.int8))
    ]
    return pa.table(columns, MOVED_GROUPS).sort_by("group")


def _check_moved(raw: RawRows, groups: int, share: float) -> None:
    """Refuses groups that cannot stay whole without undoing what the split is for."""
    data, by_time = raw.data, raw.split.by == "time"
    found = (
        f"{groups:,} groups of {data.group!r}, with {share:.1%} of the rows, lie on both sides of "
        f"a cut by {data.split_column!r}"
    )
    remedy = "Set data.split.whole_groups=false to cut them"
    remedy += "." if by_time else ", or data.split.column=null to split by the group."
    if groups > MAX_MOVED_GROUPS:
        raise UserError(f"{found}. At most {MAX_MOVED_GROUPS:,} can be kept whole. {remedy}")
    if share > _FEW_MOVED and not by_time:
        raise UserError(f"{found}, so no split can keep both whole. {remedy}")
    if share > _FEW_MOVED and (leaking := LookupPlan(data, {}).of_labels(raw.encoder.tasks)):
        raise UserError(
            f"{found}. If they were held out whole, training rows would see their labels in "
            f"{', '.join(leaking)}. {remedy}"
        )
    log.info(f"{found}. Each goes whole to the later split. {remedy}")
