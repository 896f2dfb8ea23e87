"""Rows that are kept by group until all have come, and means over groups."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from xdeepfm.pipelines.evaluation.metrics import Z95

HELD_BYTES = 2**24


class GroupSpill:
    """Records with a field `group`. Many go to a local disk, with each group whole in one file."""

    def __init__(self, dtype: np.dtype[np.void], files: int) -> None:
        self.dtype, self.files = dtype, files
        self._held: list[np.ndarray] = []
        self._held_bytes = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def add(self, rows: np.ndarray) -> None:
        self._held.append(rows)
        self._held_bytes += rows.nbytes
        if self._held_bytes > HELD_BYTES:
            self._write()

    def parts(self) -> Iterator[np.ndarray]:
        """All the rows, once, in parts that share no group."""
        if self._folder is None:
            if len(rows := self._take()):
                yield rows
            return
        self._write()
        with self._folder as folder:
            for name in sorted(os.listdir(folder)):
                yield np.fromfile(os.path.join(folder, name), self.dtype)

    def _take(self) -> np.ndarray:
        rows = np.concatenate([np.zeros(0, self.dtype), *self._held])
        self._held, self._held_bytes = [], 0
        return rows

    def _write(self) -> None:
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="xdeepfm-groups-")
        rows = self._take()
        files = (rows["group"] >> 32) % self.files  # the low bits choose a group's rank
        for number in np.unique(files):
            with open(os.path.join(self._folder.name, str(number)), "ab") as file:
                file.write(rows[files == number].tobytes())


def margin(squares: float, draws: float) -> float | None:
    """Half of a 95% interval, from the sum of each independent draw's squared part in an error.

    With few draws the variance is itself uncertain, so this takes Student's t, by its series.
    """
    if draws < 2:
        return None
    z, freedom = Z95, draws - 1
    t = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    return float(t * (max(0.0, squares) * draws / freedom) ** 0.5)


@dataclass
class GroupMean:
    """A weighted mean of one value for each group. Its sums can be added across machines."""

    sums: np.ndarray = field(default_factory=lambda: np.zeros(7))

    def add(self, values: np.ndarray, weights: np.ndarray) -> None:
        """A group whose value is NaN is left out, and counted."""
        used = ~np.isnan(values)
        x, w = values[used], weights[used]
        moments = [w, w * x, w**2, w**2 * x, w**2 * x**2]
        self.sums += [used.sum(), (~used).sum(), *(each.sum() for each in moments)]

    @property
    def groups(self) -> int:
        return int(self.sums[0])

    @property
    def left_out(self) -> int:
        return int(self.sums[1])

    def mean(self) -> float | None:
        return float(self.sums[3] / self.sums[2]) if self.sums[2] else None

    def interval(self) -> list[float] | None:
        if (mean := self.mean()) is None:
            return None
        _, _, weight, _, ww, wwx, wwxx = self.sums
        half = margin((wwxx - 2 * mean * wwx + mean**2 * ww) / weight**2, self.groups)
        return None if half is None else [mean - half, mean + half]
