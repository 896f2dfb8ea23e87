"""Applies `data.max_rejected` to each class of each label.

Clicks are rare, so most of them can be rejected while nearly all rows are kept. The model would
then predict a fraction of the true rate.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from xdeepfm.configs.schema import Data, Task
from xdeepfm.pipelines.features.cells import ColumnContext
from xdeepfm.pipelines.features.labels import reading_of, to_optional_labels
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.records import Problems, Records

FEWEST_REJECTED = 3  # of a class, for it to be judged
FEWEST_UNREADABLE = 20  # labels, for them to be taken for another spelling of a class
CHANCE = 1e-3  # at most, that rows which fail at random would put a class over the limit
POSITIVE, NEGATIVE, UNREADABLE = "positive", "negative", "unreadable"
Class = tuple[str, str]  # a label's column, and what its rows are there


@dataclass
class ClassCounts:
    """Counts the rows that were read and rejected, in all and by class."""

    rows: int = 0
    rejected_rows: int = 0
    read: Counter[Class] = field(default_factory=Counter)
    rejected: Counter[Class] = field(default_factory=Counter)
    reasons: dict[Class, str] = field(default_factory=dict)  # of each class's first rejected row

    @classmethod
    def of(cls, records: Records, data: Data, tasks: Mapping[str, Task]) -> "ClassCounts":
        """Counts records whose `problems` are all known. A label that they lack is left out."""
        counts, is_rejected = cls(len(records), len(records.problems)), ~records.readable()
        for key, members in _classes(records, data, tasks):
            counts.read[key] = int(members.sum())
            if len(rejected := np.flatnonzero(members & is_rejected)):
                counts.rejected[key] = len(rejected)
                counts.reasons[key] = records.problems[int(rejected[0])]
        return counts

    def add(self, later: "ClassCounts") -> None:
        self.rows += later.rows
        self.rejected_rows += later.rejected_rows
        self.read.update(later.read)
        self.rejected.update(later.rejected)
        self.reasons = later.reasons | self.reasons

    def excess(self, allowed: float) -> str | None:
        """Describes a class that has lost more than the `allowed` share, if there is one."""
        for key, rejected in self.rejected.items():
            (label, kind), read = key, self.read[key]
            if kind == UNREADABLE:
                rarer = min(self.read[label, each] for each in (POSITIVE, NEGATIVE))
                is_over = rejected >= max(FEWEST_UNREADABLE, rarer)
                is_over &= rejected > allowed * (rejected + rarer)
                found = (
                    f"{rejected:,} rows have a label {label!r} that cannot be read, while its "
                    f"rarer class has only {rarer:,}"
                )
            else:
                is_over = rejected > allowed * read and self._is_beyond_chance(rejected, read)
                found = (
                    f"{rejected:,} of the {read:,} rows whose {label!r} is {kind} cannot be read"
                )
            if is_over:
                return (
                    f"{found}, and data.max_rejected allows a share of {allowed:g} of each class "
                    f"(for example, {self.reasons[key]})"
                )
        return None

    def _is_beyond_chance(self, rejected: int, read: int) -> bool:
        """Tests a class against rejection at random, by Chernoff's bound on a binomial tail."""
        share, usual = rejected / read, self.rejected_rows / self.rows
        if rejected < FEWEST_REJECTED or share <= usual:
            return False
        divergence = share * math.log(share / usual)
        if share < 1:
            divergence += (1 - share) * math.log((1 - share) / (1 - usual))
        return math.exp(-read * divergence) < CHANCE


def _classes(
    records: Records, data: Data, tasks: Mapping[str, Task]
) -> Iterator[tuple[Class, np.ndarray]]:
    """Yields each class with a mask of its rows. A row with no label is in none."""
    readings = {data.label: (data, True)}
    for name, task in tasks.items():
        reading = reading_of(name, task, data)
        is_shared = reading.label in readings  # as two thresholds of one column are
        readings[f"tasks.{name}" if is_shared else reading.label] = reading, task.is_binary
    for label, (reading, is_binary) in readings.items():
        if reading.label not in records.columns:
            continue
        cells, context = records.columns[reading.label], ColumnContext(label, reading, Problems())
        if is_binary:
            values, _ = to_optional_labels(cells, context, "data")
        else:
            values = Values(cells, context).numbers()
        unreadable = np.zeros(len(records), bool)
        unreadable[list(context.problems)] = True
        zero, other = (values == 0) & ~unreadable, (np.abs(values) > 0) & ~unreadable
        if is_binary:
            classes = {POSITIVE: other, NEGATIVE: zero, UNREADABLE: unreadable}
        else:
            classes = {"not 0": other | unreadable, "0": zero}
        yield from (((label, kind), members) for kind, members in classes.items())
