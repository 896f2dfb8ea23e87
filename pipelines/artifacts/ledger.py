"""The record of which rows a version and its ancestors have learned, period by period.

A *delivery* is the rows of a period that were learned together: first whatever had arrived when the
period was run, and then each batch of late rows. A ledger names a delivery by its fingerprint, so
its size does not depend on the number of files. The delivery's *listing* lies beside the period's
record, and holds a key for each file, or for each row of a table or a query.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.dataset_files import open_parquet
from xdeepfm.pipelines.artifacts.manifests import ManifestFormat
from xdeepfm.pipelines.storage import Json

LISTING_FORMAT = ManifestFormat("listing", 1)
# The parts of a delivery that a plan can train on. A period's own run holds out its validation and
# test rows, and trains on the rest, which are its body.
ALL, BODY, HELD_OUT = "all", "body", "held"
_REMEDY = "Delete its folder. Late rows of that period are then not learned."


@dataclass
class Input:
    """Some rows of one period that a plan trains on."""

    period: str
    part: str  # ALL, BODY or HELD_OUT
    fingerprint: str  # of the files or the staged rows, and the name of their listing
    rows: int = 0  # in that part; an estimate if the part is a split, or if the check read a sample
    counted: list[str] = field(default_factory=list)  # the parts that the vocabularies have counted
    delivery: int = 0  # how many deliveries of the period were learned before this one
    hours: int = 24  # the period's length
    repeated_rows: int = 0  # how many of `rows` an ancestor has already trained on

    @property
    def is_new(self) -> bool:
        """Whether no ancestor has learned any part of this delivery."""
        return not self.counted

    @property
    def is_late(self) -> bool:
        return self.delivery > 0

    @property
    def selection_name(self) -> str:
        """The name under which the rows are staged, if they are only some of their period's."""
        return f"{self.period}-{self.fingerprint}"


@dataclass
class Learned:
    """What has been learned of one period."""

    deliveries: list[str]  # their fingerprints, oldest first; empty if they are not known
    rows: int = 0  # in all of them, including any that are still held out
    is_held: bool = False  # the first delivery's held-out rows are still to be learned
    held_rows: int = 0
    seen: str = ""  # the period's fingerprint when it last had nothing more to learn
    replaced: list[str] = field(default_factory=list)  # the deliveries from before a rewrite
    hours: int = 24

    @property
    def learned_rows(self) -> int:
        return self.rows - self.held_rows * self.is_held


@dataclass
class Ledger:
    """What has been learned of the recent periods, since the latest cold start."""

    entries: dict[str, Learned] = field(default_factory=dict)  # by period
    start: str = ""  # the cold start's window began with this period
    forgotten: str = ""  # the periods up to this one have no entry, even if they were learned

    @classmethod
    def from_stored(cls, content: Json) -> "Ledger":
        entries = {period: Learned(**entry) for period, entry in content["entries"].items()}
        return cls(**{**content, "entries": entries})


@dataclass(frozen=True)
class Listing:
    """The keys of a delivery's files, or of its staged rows.

    Staged rows lie in 2 ** `bits` files by the first bits of their hashes, and so do their keys.
    """

    url: str
    count: int  # of keys
    parts: list[int]
    bits: int = 0
    of_rows: bool = False  # or else of files

    @classmethod
    def read(cls, url: str) -> "Listing | None":
        content = LISTING_FORMAT.read(url, _REMEDY)
        return cls(url, **content) if content else None

    def publish(self) -> None:
        content = dataclasses.asdict(self)
        del content["url"]
        LISTING_FORMAT.write(self.url, content)

    def write_part(self, number: int, columns: dict[str, np.ndarray]) -> None:
        with storage.create(self._part_url(number)) as file:
            pq.write_table(pa.table(columns), file, use_dictionary=False, write_page_checksum=True)

    def keys(self, column: str, number: int = 0, bits: int = 0) -> Iterator[np.ndarray]:
        """Yields the keys that can be in the part with this number, out of 2 ** `bits` parts."""
        common = min(bits, self.bits)
        for own in self.parts:
            if own >> (self.bits - common) == number >> (bits - common):
                with open_parquet(self._part_url(own), _REMEDY) as file:
                    yield file.read([column])[column].to_numpy()

    def _part_url(self, number: int) -> str:
        return storage.join(self.url, f"part-{number:05}.parquet")


def is_listed(
    keys: np.ndarray, listings: Sequence[Listing], column: str, number: int = 0, bits: int = 0
) -> np.ndarray:
    """Returns whether each key is in any of the listings."""
    found = np.zeros(len(keys), bool)
    for listing in listings:
        for listed in listing.keys(column, number, bits):
            found |= np.isin(keys, listed)
    return found
