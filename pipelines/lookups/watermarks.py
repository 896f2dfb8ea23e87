"""Tells the rows that an aggregate has counted from those that it has not."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from xdeepfm.pipelines.artifacts.lookups import Watermark
from xdeepfm.pipelines.lookups.cells import Cells

MOST_TIES = 1000  # distinct rows. With more, the watermark's own time is taken to be complete


class NewRows:
    """Is shown a log's rows run by run. `found` is the watermark of those that were new."""

    def __init__(self, watermark: Watermark | None) -> None:
        self.watermark = watermark
        self.found: Watermark | None = None
        self._unmet = Counter(watermark.ties if watermark else None)

    def among(self, cells: Cells, chosen: np.ndarray) -> np.ndarray:
        times, old = cells.times(), self.watermark
        is_new = chosen.copy() if old is None else chosen & (times > old.time)
        if old and old.ties is not None:
            tied = np.flatnonzero(chosen & (times == old.time))
            for row, digest in zip(tied, cells.digests(tied), strict=True):
                self._unmet[digest] -= 1
                is_new[row] = self._unmet[digest] < 0
        if is_new.any():
            newest = int(times[is_new].max())
            ties = Counter(cells.digests(np.flatnonzero(is_new & (times == newest))))
            self.found = latest([self.found, Watermark(newest, ties)])
        return is_new


def latest(watermarks: Iterable[Watermark | None]) -> Watermark | None:
    """Of sets of rows that have none in common."""
    given = [each for each in watermarks if each]
    if not given:
        return None
    time, ties = max(each.time for each in given), Counter[str]()
    for each in given:
        if each.time == time:
            ties.update(each.ties)
            if each.ties is None or len(ties) > MOST_TIES:
                return Watermark(time, None)
    return Watermark(time, dict(sorted(ties.items())))
