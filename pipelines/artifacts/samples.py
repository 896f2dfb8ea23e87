"""A sample of each column's values on one day, with which later days are compared.

It holds the values with the smallest hashes, so two days' samples are of the same values. The
values themselves are not stored.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.dataset_files import open_parquet

SIZE = 8192
_LARGEST = np.iinfo(np.uint64).max
_SCHEMA = pa.schema({"column": pa.string(), "hash": pa.uint64(), "count": pa.int64()})


@dataclass
class ValueSample:
    hashes: np.ndarray = field(
        default_factory=lambda: np.zeros(0, np.uint64)
    )  # distinct, and in order
    counts: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def limit(self) -> np.uint64:
        """It has every value of its day whose hash is at most this."""
        return self.hashes[-1] if len(self) == SIZE else np.uint64(_LARGEST)

    def add(self, hashes: np.ndarray, counts: np.ndarray) -> None:
        kept = (hashes <= self.limit) & (counts > 0)
        distinct, places = np.unique(np.append(self.hashes, hashes[kept]), return_inverse=True)
        totals = np.bincount(places, np.append(self.counts, counts[kept]), len(distinct))
        self.hashes, self.counts = distinct[:SIZE], totals[:SIZE].astype(np.int64)

    def share_in(self, other: "ValueSample") -> float:
        """Of these cells: the share whose value the other has."""
        own, _ = self._common_shares(other)
        return float(own.sum())

    def overlap(self, other: "ValueSample") -> float:
        """1 if both have their values in the same proportions, and 0 if they have none alike."""
        return float(np.minimum(*self._common_shares(other)).sum())

    def _common_shares(self, other: "ValueSample") -> tuple[np.ndarray, np.ndarray]:
        _, here, there = np.intersect1d(self.hashes, other.hashes, True, return_indices=True)
        limit = min(self.limit, other.limit)
        return self.counts[here] / self._cells(limit), other.counts[there] / other._cells(limit)

    def _cells(self, limit: np.uint64) -> int:
        return max(1, int(self.counts[self.hashes <= limit].sum()))


def write_samples(day_folder: str, samples: Mapping[str, ValueSample]) -> None:
    parts = [
        pa.record_batch([pa.repeat(name, len(each)), each.hashes, each.counts], _SCHEMA)
        for name, each in samples.items()
    ]
    with storage.create(storage.join(day_folder, "samples.parquet")) as file:
        pq.write_table(pa.Table.from_batches(parts, _SCHEMA), file, write_page_checksum=True)


def read_samples(day_folder: str) -> dict[str, ValueSample]:
    """By column. Only recent days have any."""
    url = storage.join(day_folder, "samples.parquet")
    if not storage.exists(url):
        return {}
    with open_parquet(url, "Delete it, and run the date again without that day's values.") as file:
        table = file.read()
    return {
        name: ValueSample(own["hash"].to_numpy(), own["count"].to_numpy())
        for name in table["column"].unique().to_pylist()
        for own in [table.filter(pc.equal(table["column"], name))]
    }
