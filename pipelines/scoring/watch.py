"""Counts the unknown and missing values that a Scorer is given, and warns if most of them are."""

import logging
import os
import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from xdeepfm.pipelines.evaluation.quality.coverage import describe_gaps, gaps_at_scoring
from xdeepfm.pipelines.features.bags import IDS, Column, EncodedRows
from xdeepfm.pipelines.features.kinds.base import Counts
from xdeepfm.pipelines.scoring.predictor import OpenBundle

log = logging.getLogger(__name__)
WATCHED_ROWS = 200  # the fewest from which a feature is judged to be mostly unknown or missing
_COUNTING = threading.RLock()
os.register_at_fork(
    before=_COUNTING.acquire, after_in_parent=_COUNTING.release, after_in_child=_COUNTING.release
)


class Watch:
    """Rows are counted a few hundred at a time, which costs little more than counting one."""

    def __init__(self, model: OpenBundle) -> None:
        self._fields, self._kinds = model.bundle.fields, model.encoder.kinds
        self._totals = {name: Counts() for name in self._kinds}
        self._unjudged = {name: Counts() for name in self._kinds}
        self._pending: list[tuple[EncodedRows, Sequence[str]]] = []
        self._pending_rows = 0
        self._warned_of: set[str] = set()

    def add(self, rows: EncodedRows, features: Sequence[str]) -> None:
        with _COUNTING:
            self._pending.append((rows, features))
            self._pending_rows += len(rows)
            if self._pending_rows >= WATCHED_ROWS:
                self._count()

    def totals(self) -> dict[str, Counts]:
        """By feature, of all the rows so far."""
        with _COUNTING:
            self._count()
            return {name: replace(counts) for name, counts in self._totals.items()}

    def _count(self) -> None:
        parts: dict[str, list[EncodedRows]] = {}
        for rows, features in self._pending:
            for name in features:
                parts.setdefault(name, []).append(rows)
        self._pending, self._pending_rows = [], 0
        for name, own in parts.items():
            counts = self._kinds[name].count(name, _joined(own, f"{IDS}:{name}"))
            self._totals[name].add(counts)
            self._unjudged[name].add(counts)
        self._judge()

    def _judge(self) -> None:
        """Warns once of each feature. Counting starts anew, so that a late change shows too."""
        ready = {name: own for name, own in self._unjudged.items() if own.rows >= WATCHED_ROWS}
        self._unjudged |= {name: Counts() for name in ready}
        gaps = gaps_at_scoring(self._fields, ready)
        gaps = [gap for gap in gaps if gap.feature not in self._warned_of]
        self._warned_of.update(gap.feature for gap in gaps)
        for warning in describe_gaps(gaps, "at scoring"):
            log.warning("%s", warning)


def _joined(parts: Sequence[EncodedRows], key: str) -> EncodedRows:
    """With only that column, if they have it."""
    if len(parts) == 1:
        return parts[0]
    joined = EncodedRows({}, sum(map(len, parts)))
    if key in parts[0].columns:
        values, lengths = zip(*(part.columns[key] for part in parts), strict=True)
        has_lists = lengths[0] is not None
        joined.columns[key] = Column(
            np.concatenate(values), np.concatenate(lengths) if has_lists else None
        )
    return joined
