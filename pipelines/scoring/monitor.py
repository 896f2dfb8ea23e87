"""Watches the rows that a Scorer is given: their unknown and missing values, and their drift."""

import dataclasses
import logging
import os
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from xdeepfm.pipelines.artifacts.dataset import FieldInfo
from xdeepfm.pipelines.evaluation.drift import RecentValues, standard_scores
from xdeepfm.pipelines.evaluation.quality.coverage import MOSTLY, describe_gaps, gaps_at_scoring
from xdeepfm.pipelines.features.bags import (
    IDS,
    MISSING,
    UNKNOWN,
    VALUE,
    Column,
    EncodedRows,
    GatheredRows,
)
from xdeepfm.pipelines.features.kinds.base import Counts, Kind

log = logging.getLogger(__name__)
MONITORED_ROWS = 200  # the fewest rows from which a feature is judged mostly unknown or missing
MOST_PENDING_ROWS = 4096
LOCK = threading.RLock()
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)
_VALUES, _MISSING, _UNKNOWN, _ROWS = range(4)  # the fields of `Counts`


class FeatureMonitor:
    """Counts each feature's unknown and missing values, and warns if most of them are.

    Many calls' rows are counted together, which costs little more than counting one's. The first
    few hundred are counted at once, so that a mistake shows early.
    """

    def __init__(self, fields: Mapping[str, FieldInfo], kinds: Mapping[str, Kind]) -> None:
        self._fields, self._kinds, self._names = fields, kinds, list(kinds)
        self._places = {name: at for at, name in enumerate(kinds)}
        self._totals, self._at_last_check = np.zeros((2, len(kinds), 4), np.int64)
        self._pending: list[tuple[Sequence[str], EncodedRows]] = []
        self._pending_rows, self._due_rows = 0, MONITORED_ROWS
        self._has_warned = np.zeros(len(kinds), bool)
        self.recent: RecentValues | None = None  # if set, it is given the numeric features

    def add(self, features: Sequence[str], rows: EncodedRows) -> None:
        with LOCK:
            self._pending.append((features, rows))
            self._pending_rows += len(rows)
            if self._pending_rows >= self._due_rows or len(self._pending) >= MONITORED_ROWS:
                self._count_pending()
                self._due_rows = min(2 * self._due_rows, MOST_PENDING_ROWS)

    def totals(self) -> dict[str, Counts]:
        """Returns each feature's counts over all the rows so far."""
        with LOCK:
            self._count_pending()
            rows = zip(self._names, self._totals.tolist(), strict=True)
            return {name: Counts(*counts) for name, counts in rows}

    def _count_pending(self) -> None:
        gathered: dict[tuple[str, ...], list[GatheredRows]] = {}
        others: dict[str, list[EncodedRows]] = {}
        for features, rows in self._pending:
            if isinstance(rows, GatheredRows):
                gathered.setdefault(rows.fields.names, []).append(rows)
            else:
                for name in features:
                    others.setdefault(name, []).append(rows)
        self._pending, self._pending_rows = [], 0
        for alike in gathered.values():
            self._count_gathered(alike)
        for name, parts in others.items():
            rows = _concatenate(parts, [f"{IDS}:{name}", f"{VALUE}:{name}"])
            counts = self._kinds[name].count(name, rows)
            self._totals[self._places[name]] += dataclasses.astuple(counts)
            if self.recent and name in self.recent.reference:
                self.recent.add([name], standard_scores(rows, name)[None])
        self._warn_of_gaps()

    def _count_gathered(self, parts: Sequence[GatheredRows]) -> None:
        """Counts rows that have the same fields, each of which has an id in every row."""
        fields = parts[0].fields
        places = np.array([self._places[name] for name in fields.names])
        ids = np.concatenate([part.bags.ids for part in parts])
        sizes = np.array([part.sizes for part in parts])
        starts = sizes.cumsum() - sizes.ravel()
        counts = np.empty((len(places), 4), np.int64)
        counts[:, _VALUES], counts[:, _ROWS] = sizes.sum(0), sum(map(len, parts))
        for column, special in ((_MISSING, MISSING), (_UNKNOWN, UNKNOWN)):
            by_part = np.add.reduceat(ids == special, starts, dtype=np.int32)
            counts[:, column] = by_part.reshape(sizes.shape).sum(0)
        self._totals[places] += counts
        if self.recent and fields.numeric:
            self.recent.add(fields.numeric, np.concatenate([part.numbers for part in parts], 1))

    def _warn_of_gaps(self) -> None:
        """Warns once per feature. Each check restarts the counts, so a late change shows too."""
        counts = self._totals - self._at_last_check
        is_due = counts[:, _ROWS] >= MONITORED_ROWS
        self._at_last_check[is_due] = self._totals[is_due]
        shares = counts[:, [_UNKNOWN, _MISSING]] / np.maximum(1, counts[:, [_VALUES, _ROWS]])
        (suspects,) = (is_due & ~self._has_warned & (shares.max(1) > MOSTLY)).nonzero()
        by_name = {self._names[at]: Counts(*counts[at].tolist()) for at in suspects.tolist()}
        if gaps := gaps_at_scoring(self._fields, by_name):
            self._has_warned[[self._places[gap.feature] for gap in gaps]] = True
            for warning in describe_gaps(gaps, "at scoring"):
                log.warning("%s", warning)


def _concatenate(parts: Sequence[EncodedRows], keys: Sequence[str]) -> EncodedRows:
    """Returns the rows of all the parts, with at least those of these columns that they have."""
    if len(parts) == 1:
        return parts[0]
    joined = EncodedRows({}, sum(map(len, parts)))
    for key in filter(parts[0].columns.__contains__, keys):
        values, lengths = zip(*(part.columns[key] for part in parts), strict=True)
        has_lists = lengths[0] is not None
        joined.columns[key] = Column(
            np.concatenate(values), np.concatenate(lengths) if has_lists else None
        )
    return joined
