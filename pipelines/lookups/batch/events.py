"""The pass that reads a log's new rows as the aggregates' events."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from xdeepfm.configs.durations import SECOND
from xdeepfm.pipelines.artifacts.lookups import Watermark
from xdeepfm.pipelines.engine import exchange
from xdeepfm.pipelines.engine.spark import Batches, Engine, cached
from xdeepfm.pipelines.features.sketch import Sketch
from xdeepfm.pipelines.lookups.aggregates import Aggregation
from xdeepfm.pipelines.lookups.cells import Cells
from xdeepfm.pipelines.lookups.timelines import is_first
from xdeepfm.pipelines.lookups.watermarks import NewRows, latest
from xdeepfm.pipelines.sources.raw_rows import RawRows
from xdeepfm.pipelines.sources.rejects import EXAMPLES

SPAN_BYTES = 2**23  # of events, that a task holds so as to merge them before it passes them on
NEVER = 2**62
TIME_POINTS = 128


@dataclass
class Bounds:
    """Which of a log's rows are new to an aggregate."""

    watermarks: list[Watermark | None]  # by set of files
    before: int = NEVER  # later rows are left for another time


@dataclass
class Account:
    """Each list is by aggregate."""

    sizes: list[int]  # of the events that were sent
    watermarks: list[Watermark | None]  # of the new rows
    rows: Counter[str] = field(default_factory=Counter)  # by set
    forgotten: Counter[str] = field(default_factory=Counter)  # rows from before what is kept
    new: int = 0
    unreadable: int = 0
    future: int = 0
    examples: list[str] = field(default_factory=list)
    earliest: int = NEVER  # of the rows that are not forgotten
    newest: dict[str, int] = field(default_factory=dict)  # by file
    times: dict[str, Sketch] = field(default_factory=dict)  # by set

    def add(self, other: "Account") -> None:
        self.sizes = [sum(pair) for pair in zip(self.sizes, other.sizes, strict=True)]
        self.watermarks = list(map(latest, zip(self.watermarks, other.watermarks, strict=True)))
        self.rows.update(other.rows)
        self.forgotten.update(other.forgotten)
        for name, sketch in other.times.items():
            self.times.setdefault(name, Sketch()).add(sketch, TIME_POINTS)
        self.new, self.future = self.new + other.new, self.future + other.future
        self.unreadable += other.unreadable
        self.examples = [*self.examples, *other.examples][:EXAMPLES]
        self.earliest = min(self.earliest, other.earliest)
        for url, time in other.newest.items():
            self.newest[url] = max(time, self.newest.get(url, time))


@dataclass
class Scan:
    raw: RawRows
    aggregates: Sequence[Aggregation]
    bounds: list[Bounds]
    since: int  # what the lookups have kept
    future: int  # a time from which on rows are taken for mistakes

    @contextlib.contextmanager
    def run(self, engine: Engine) -> Iterator[tuple[DataFrame, Account]]:
        task = exchange.reporting_bad_input(self._partition)
        with cached(engine.for_each(len(self.raw.partitions), task, exchange.MESSAGES)) as sent:
            total = self._no_rows()
            for account in exchange.accounts(sent):
                total.add(account)
            yield sent, total

    def _no_rows(self) -> Account:
        return Account([0] * len(self.aggregates), [None] * len(self.aggregates))

    def _partition(self, partition: int) -> Batches:
        raw, data, found = self.raw, self.raw.data, self._no_rows()
        set_number = raw.partitions[partition].set_number
        name = raw.sets[set_number].name
        sieves = [NewRows(each.watermarks[set_number]) for each in self.bounds]
        held: list[list[pa.RecordBatch]] = [[] for _ in self.aggregates]

        def passed_on() -> Batches:
            for number, aggregate in enumerate(self.aggregates):
                if held[number]:
                    events = aggregate.merged(pa.concat_batches(held[number]))
                    held[number].clear()
                    found.sizes[number] += events.nbytes
                    yield exchange.packed(events, lookup=number)

        columns = {column: each.setting for each in self.aggregates for column in each.reads()}
        identifying = [*data.ids, *filter(None, [data.group])]  # they tell rows of one time apart
        for run in raw.runs(partition, columns | {str(data.time): "data.time"}, identifying):
            cells = Cells(run.records, data)
            cells.require_times()
            counts = [aggregate.counts(cells) for aggregate in self.aggregates]
            readable, times = run.records.readable(), cells.times()
            self._note(found, name, run.urls, cells)
            for column in identifying:
                cells.keys([column])
            usable, is_new = readable & (times < self.future), np.zeros(len(run), bool)
            for number, aggregate in enumerate(self.aggregates):
                own = sieves[number].among(cells, usable & (times < self.bounds[number].before))
                held[number].append(aggregate.events(cells, np.flatnonzero(own & counts[number])))
                is_new |= own
            found.new += int(is_new.sum())
            if max(sum(events.nbytes for events in own) for own in held) > SPAN_BYTES // 2:
                yield from passed_on()
        yield from passed_on()
        found.watermarks = [sieve.found for sieve in sieves]
        yield exchange.account(partition, found)

    def _note(self, found: Account, name: str, urls: np.ndarray, cells: Cells) -> None:
        own, problems = self._no_rows(), cells.records.problems
        times = cells.times()[cells.records.readable()]
        own.rows[name], own.forgotten[name] = len(cells), int((times < self.since).sum())
        own.unreadable, own.future = len(problems), int((times >= self.future).sum())
        own.examples = [f"{urls[row]}: {problems[row]}" for row in sorted(problems)[:EXAMPLES]]
        own.earliest = int(times[times >= self.since].min(initial=NEVER))
        sample = times[:: len(times) // TIME_POINTS + 1] / SECOND
        own.times[name] = Sketch.of(sample, len(sample))
        starts = np.flatnonzero(is_first(urls))
        own.newest = dict(
            zip(urls[starts], np.maximum.reduceat(cells.times(), starts).tolist(), strict=True)
        )
        found.add(own)
