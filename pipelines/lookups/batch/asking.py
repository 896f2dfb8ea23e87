"""Gives each row of a log its lookups' values, in three steps.

A partition sends each distinct key and moment of a run to the task that has that key's timeline, so
a key that fills half the log asks little more than another. The answers come back in the order in
which they were asked, and the partition writes its rows' columns.
"""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.artifacts import added, layouts
from xdeepfm.pipelines.artifacts.lookups import StoredLookups, listed_part, map_part
from xdeepfm.pipelines.engine import exchange
from xdeepfm.pipelines.engine.exchange import MESSAGES, Targets
from xdeepfm.pipelines.engine.spark import Batches, Engine, cached
from xdeepfm.pipelines.lookups import timelines
from xdeepfm.pipelines.lookups.aggregates import Aggregation, Rate
from xdeepfm.pipelines.lookups.base import Lookup
from xdeepfm.pipelines.lookups.cells import NO_KEY, NO_TIME, Cells, start_of
from xdeepfm.pipelines.sources.raw_rows import TRAIN, FileSet, RawRows
from xdeepfm.pipelines.sources.row_batches import RowBatch

TASK_PARTITIONS = 4  # whose questions one task answers, if the timeline's own parts are fewer


@dataclass
class Written:
    rows: int = 0
    size: int = 0
    matched: dict[str, int] = field(default_factory=dict)  # by join


class Round:
    def __init__(self, raw: RawRows, lookups: Sequence[Lookup], stored: StoredLookups) -> None:
        self.raw, self.lookups, self.url = raw, lookups, stored.url
        self.entries = [stored.entries[each.fingerprint] for each in lookups]
        least = exchange.power_of_two(len(raw.partitions) / (TASK_PARTITIONS + 1))
        self.targets = Targets([max(least, len(entry.parts)) for entry in self.entries])
        self.rates = [each for each in lookups if isinstance(each, Rate)]

    def run(self, engine: Engine, folder: str, number: int, priors: dict[str, float]) -> Written:
        """Writes the round's files, and adds any prior that `priors` lacks."""
        try:
            return self._run(engine, folder, number, priors)
        except Exception:  # a task that meets a damaged file reaches here as a stack trace
            for part in (part for entry in self.entries for part in entry.parts):
                listed_part(self.url, part).verify()
            raise

    def _run(self, engine: Engine, folder: str, number: int, priors: dict[str, float]) -> Written:
        partitions = len(self.raw.partitions)
        asked = engine.for_each(partitions, exchange.reporting_bad_input(self._ask), MESSAGES)
        with cached(asked):
            sums = np.sum(exchange.accounts(asked), 0)
            for rate, (total, rows) in zip(self.rates, sums, strict=True):
                priors.setdefault(rate.name, float(total / max(1, rows)))

            def write(partition: int, messages: Batches) -> Batches:
                found = Written()
                added.write(folder, number, partition, self._columns(messages, priors, found))
                yield exchange.account(partition, found)

            count = len(self.lookups)
            questions = asked.where(f"lookup < {count}")
            answers = engine.for_each_group(
                questions, ["target"], self.targets.total, self._answer, MESSAGES
            )
            # A partition's account stands for its rows here, in case it has none.
            both = answers.unionByName(asked.where(f"lookup is null or lookup = {count}"))
            order = ["partition", "span", "lookup", "start"]
            written = exchange.accounts(
                engine.for_each_group(both, order, partitions, write, MESSAGES)
            )

        total = Written(sum(each.rows for each in written), sum(each.size for each in written))
        for name in {name for each in written for name in each.matched}:
            total.matched[name] = sum(each.matched.get(name, 0) for each in written)
        return total

    def _ask(self, partition: int) -> Batches:
        raw, data, files = self.raw, self.raw.data, self.raw.set_of(partition)
        columns = {column: each.setting for each in self.lookups for column in each.reads()}
        needs_time = any(each.needs_time for each in self.lookups)
        if needs_time:
            columns[str(data.time)] = "data.time"
        pairs = zip(self.lookups, self.entries, strict=True)
        is_timed = any(lookup.depends_on_time(entry) for lookup, entry in pairs)
        # A retraining day's rows with no time get the snapshot that the day was checked with.
        day = start_of(files.name) if re.fullmatch(layouts.DATE, files.name) else NO_TIME
        if self.rates and files.given == "train":
            columns = raw.split_columns() | columns

        sums = np.zeros(
            (len(self.rates), 2)
        )  # of each rate's training rows: the total, and the rows
        for span, run in enumerate(
            raw.runs(partition, columns, [data.time] if is_timed and data.time else [])
        ):
            cells = Cells(run.records, data)
            if needs_time:
                cells.require_times()
            rows = {"time": cells.times() if is_timed and data.time else np.full(len(run), day)}
            for number, (lookup, entry) in enumerate(zip(self.lookups, self.entries, strict=True)):
                if isinstance(lookup, Aggregation):
                    lookup.counts(cells)  # a row that could be no event is rejected
                keys = cells.keys(lookup.keys, entry.ids)
                moments = lookup.moments(rows["time"], entry)
                lookup.reject_forgotten(keys, moments, entry, run.records.problems)
                questions, rows[f"place {number}"] = _distinct(keys, moments)
                rows[f"has key {number}"] = keys != NO_KEY
                parts = timelines.part_of(questions["key"].to_numpy(), self.targets.counts[number])
                targets = self.targets.firsts[number] + parts
                yield exchange.packed(
                    questions, targets, lookup=number, partition=partition, span=span
                )
            sums += self._training_sums(run, files, cells)
            batch = pa.record_batch({**rows, added.PROBLEM: _reasons(run)})
            yield exchange.packed(batch, lookup=len(self.lookups), partition=partition, span=span)
        yield exchange.account(partition, sums)

    def _training_sums(self, run: RowBatch, files: FileSet, cells: Cells) -> np.ndarray:
        sums = np.zeros((len(self.rates), 2))
        if self.rates:
            trained_on = (self.raw.destinations(run, files) == TRAIN) & run.records.readable()
            for own, rate in zip(sums, self.rates, strict=True):
                values = rate.numbers(cells)[trained_on & rate.counts(cells)]
                own[:] = values.sum(), len(values)
        return sums

    def _answer(self, target: int, messages: Batches) -> Batches:
        number, place = self.targets.place(target)
        lookup, parts = self.lookups[number], self.entries[number].parts
        timeline = map_part(self.url, parts[place * len(parts) // self.targets.counts[number]])
        for address, questions in exchange.unpacked(messages):
            answers = lookup.answer(
                timeline, questions["key"].to_numpy(), questions["moment"].to_numpy()
            )
            del address["target"]
            yield exchange.packed(answers, **address)

    def _columns(self, messages: Batches, priors: Mapping[str, float], found: Written) -> Batches:
        """A span's answers come first, lookup by lookup, and then its rows."""
        answers: dict[int, pa.RecordBatch] = {}
        by_lookup = itertools.groupby(
            exchange.unpacked(messages), lambda each: (each[0]["span"], each[0]["lookup"])
        )
        for (_, number), group in by_lookup:
            batches: Iterator[pa.RecordBatch] = (rows for _, rows in group)
            if number < len(self.lookups):
                answers[number] = pa.concat_batches(list(batches))
                continue
            for rows in batches:
                columns = {added.PROBLEM: rows[added.PROBLEM]}
                for at, lookup in enumerate(self.lookups):
                    own = answers[at].take(rows[f"place {at}"])
                    has_key = rows[f"has key {at}"].to_numpy(zero_copy_only=False)
                    columns |= lookup.columns(own, has_key, rows["time"].to_numpy(), priors)
                    if "matched" in own.schema.names:
                        matched = found.matched.get(lookup.setting, 0) + own["matched"].true_count
                        found.matched[lookup.setting] = matched
                batch = pa.record_batch(columns)
                found.rows, found.size = found.rows + len(batch), found.size + batch.nbytes
                yield batch


def _distinct(keys: np.ndarray, moments: np.ndarray) -> tuple[pa.RecordBatch, np.ndarray]:
    """The questions in the order of their keys, and each row's place among them."""
    order, starts = timelines.sort_pairs(keys, moments)
    places = np.empty(len(keys), np.int32)
    places[order] = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(keys)))
    return pa.record_batch({"key": keys[order[starts]], "moment": moments[order[starts]]}), places


def _reasons(run: RowBatch) -> pa.Array:
    problems = run.records.problems
    if not problems:
        return pa.nulls(len(run), pa.string())
    return pa.array([problems.get(row) for row in range(len(run))], pa.string())
