"""Decides which of an aggregate's segments an update writes again, and writes them.

A segment is rewritten if it gains or loses events, or is merged with a neighbour. Small neighbours
are always merged, so a small aggregate has one segment. Large ones are merged as they grow old. So
a request searches few segments, and the cost of a late row depends on how late it is.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from xdeepfm.configs.periods import HOUR
from xdeepfm.pipelines.artifacts.lookups import Segment
from xdeepfm.pipelines.engine.base import Engine, Frame
from xdeepfm.pipelines.engine.local import LocalEngine, TooLargeError
from xdeepfm.pipelines.lookups import migration, writer
from xdeepfm.pipelines.lookups.aggregates import INPUT, Aggregation
from xdeepfm.pipelines.lookups.columns import LATEST, NO_TIME
from xdeepfm.pipelines.lookups.ledger import Input

SMALL_BYTES = 2**22  # neighbours are merged if together they are no larger than this
SPAN_PER_AGE = 4  # a larger segment may span this many times its distance from the newest event
LEAST_SEGMENTS = 4  # and at most this share of the time that is kept
MAX_SIZE_RATIO = 4  # a segment is not rewritten to take in a neighbour that is so much smaller
MAX_LOCAL_BYTES = 2**29  # Spark rewrites more than this


def slot_length(aggregate: Aggregation) -> int:
    """Segments are made of whole slots, which are whole periods of `data.refresh`."""
    return -(-HOUR // aggregate.refresh) * aggregate.refresh


@dataclass(frozen=True)
class SegmentChange:
    """What an update does to one aggregate's events."""

    aggregate: Aggregation
    segments: list[Segment]  # those that are stored
    new_bytes: Mapping[int, int] = field(default_factory=dict)  # of new events, by the slot's start
    dropped: Sequence[Input] = ()  # the inputs whose events are taken out
    was_settled: int | None = None  # earlier events are neither added nor taken out
    settled: int | None = None  # earlier events are pruned


@dataclass
class _Span:
    """The slots of one segment after the update."""

    start: int
    end: int
    old: list[Segment]
    new_bytes: int = 0
    is_changed: bool = True

    def size(self) -> int:
        return self.new_bytes + sum(part.size for each in self.old for part in each.parts)

    def joined(self, later: "_Span") -> "_Span":
        return _Span(self.start, later.end, self.old + later.old, self.new_bytes + later.new_bytes)


def rewrite(
    engine: Engine, url: str, changes: Sequence[SegmentChange], events: Frame | None
) -> list[list[Segment]]:
    """Returns each aggregate's new segments. `events` are packed by their position in `changes`."""
    plans = [_merged(change, _unexpired(change, _spans(change))) for change in changes]
    specs: list[writer.TimelineSpec] = []
    routes = []
    for change, spans in zip(changes, plans, strict=True):
        changed = [span for span in spans if span.is_changed]
        cut = NO_TIME if change.was_settled is None else change.was_settled
        starts = np.array([NO_TIME, *(max(span.start, cut) for span in changed)])
        routes.append((len(specs), starts, np.array([NO_TIME, *(span.end for span in changed)])))
        specs += [_spec(change, span, is_oldest=span is spans[0]) for span in changed]
    if isinstance(engine, LocalEngine) and sum(spec.size() for spec in specs) > MAX_LOCAL_BYTES:
        raise TooLargeError

    route = functools.partial(_route, routes)
    written = iter(writer.write_timelines(engine, url, specs, events, route) if specs else [])
    results = [[next(written) if s.is_changed else s.old[0] for s in spans] for spans in plans]
    return [[each for each in segments if each.start < each.end] for segments in results]


def _spans(change: SegmentChange) -> list[_Span]:
    """Returns a span for each stored segment, and for each other slot that has new events."""
    slot, delay = slot_length(change.aggregate), change.aggregate.delay
    cut = NO_TIME if change.was_settled is None else change.was_settled
    spans = []
    for segment in change.segments:
        start = max(segment.start, min(cut, segment.end - 1)) // slot * slot
        span = _Span(start, -(-segment.end // slot) * slot, [segment])
        span.is_changed = any(
            each.earliest + delay < span.end and each.latest + delay >= max(start, cut)
            for each in change.dropped
        )
        spans.append(span)
    stored = list(spans)
    for start, size in change.new_bytes.items():
        if start + slot > cut:
            own = next((span for span in stored if span.start <= start < span.end), None)
            if own is None:
                spans.append(own := _Span(start, start + slot, []))
            own.new_bytes, own.is_changed = own.new_bytes + size, True
    return sorted(spans, key=lambda span: span.start)


def _unexpired(change: SegmentChange, spans: list[_Span]) -> list[_Span]:
    """Drops the spans before the settled time, or joins them if later histories build on them."""
    if change.settled is None:
        return spans
    is_first_pruning = change.was_settled is None
    count = sum((s.start if is_first_pruning else s.end - 1) < change.settled for s in spans)
    expired = spans[:count]
    if not change.aggregate.has_memory:
        expired = [span for span in expired if span.end > change.settled]
    for span in expired:
        span.is_changed |= is_first_pruning
    return [*([functools.reduce(_Span.joined, expired)] if expired else []), *spans[count:]]


def _merged(change: SegmentChange, spans: list[_Span]) -> list[_Span]:
    newest = spans[-1].end if spans else 0
    longest = LATEST if change.settled is None else (newest - change.settled) // LEAST_SEGMENTS

    def should_merge(older: _Span, newer: _Span) -> bool:
        if older.size() + newer.size() <= SMALL_BYTES:
            return True
        is_short = newer.end - older.start <= min(longest, SPAN_PER_AGE * (newest - newer.end))
        is_written_anyway = older.is_changed and not older.old
        return is_short and (is_written_anyway or older.size() <= MAX_SIZE_RATIO * newer.size())

    merged: list[_Span] = []
    for span in spans:
        while merged and should_merge(merged[-1], span):
            span = merged.pop().joined(span)
        merged.append(span)
    return merged


def _route(
    routes: Sequence[tuple[int, np.ndarray, np.ndarray]], number: int, times: np.ndarray
) -> np.ndarray:
    """A route has an aggregate's first timeline, and the bounds of its spans after an empty one."""
    first, starts, ends = routes[number]
    places = np.searchsorted(starts, times, "right") - 1
    return np.where(times < ends[places], first + places - 1, -1)


def _spec(change: SegmentChange, span: _Span, is_oldest: bool) -> writer.TimelineSpec:
    aggregate, dropped = change.aggregate, np.array([each.id for each in change.dropped], np.int64)
    cut = NO_TIME if change.was_settled is None else change.was_settled
    # Pruning needs all of a key's earlier events, and must keep what a later segment builds on.
    prune_at = min(change.settled, span.end) if is_oldest and change.settled is not None else None

    def decode(timeline: pa.RecordBatch) -> pa.RecordBatch:
        events = migration.stored_events(aggregate, timeline)
        if not len(dropped):
            return events
        is_dropped = np.isin(events[INPUT].to_numpy(), dropped)
        return events.filter(~is_dropped | (events["time"].to_numpy() < cut))

    def build(new: pa.RecordBatch, old: list[pa.RecordBatch]) -> pa.RecordBatch:
        events = aggregate.merge(pa.concat_batches([*old, new]) if old else new)
        return aggregate.timeline(events if prune_at is None else aggregate.prune(events, prune_at))

    old = [segment.parts for segment in span.old]
    return writer.TimelineSpec(aggregate.schema, span.new_bytes, build, old, decode)
