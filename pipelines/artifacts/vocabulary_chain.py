"""Ages a vocabulary's entries, and merges the links of a vocabulary's chain (see chains.py).

An entry's count and eviction at any later time follow from what was stored and when. So a version
stores only the entries that differ from that, and needs no record of those that have been removed.

Both happen as a day of data begins, so 24 hourly runs leave the counts that one daily run leaves.
"""

import dataclasses
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.artifacts.dataset import HOURS_PER_DAY, Ageing, to_hours

# The columns that ageing and merging need. A guaranteed value has an id whatever its count, and
# counts as seen for as long as it is guaranteed.
STATE_COLUMNS = ["table", "key", "count", "id", "idle", "guaranteed"]


@dataclass(frozen=True)
class LinkInfo:
    """An earlier version's link, as one file of changes needs it."""

    days: float  # the age of the dataset that wrote it
    bits: int  # it has 2**bits ranges of keys
    paths: list[str]  # its files that overlap this file's range, relative to this file's folder


@dataclass(frozen=True)
class Header:
    """What a version's vocabulary file says about itself, so that it can be read by its URL."""

    days: float  # the age of its dataset
    bits: int
    key_range: int
    tables: list[str]
    ageing: Ageing  # the half-life and the time to eviction, which all the changes in a chain share
    earlier: list[LinkInfo] = field(default_factory=list)  # empty for a whole copy

    def to_text(self) -> str:
        """Returns a checksum and JSON. Parquet's own checksums do not cover its footer."""
        content = json.dumps(dataclasses.asdict(self), separators=(",", ":"))
        return f"{zlib.crc32(content.encode()):08x} {content}"

    @classmethod
    def from_text(cls, text: bytes) -> "Header | None":
        """Returns None if the text is damaged."""
        checksum, _, content = text.partition(b" ")
        if checksum != b"%08x" % zlib.crc32(content):
            return None
        stored = json.loads(content)
        earlier = [LinkInfo(**link) for link in stored["earlier"]]
        return cls(**stored | {"ageing": Ageing(**stored["ageing"]), "earlier": earlier})


def key_ranges(keys: np.ndarray, bits: int) -> np.ndarray:
    """Returns the number of each key's range, of 2**bits equal ones in the order of the keys."""
    return (keys >> (64 - bits)) + 2 ** (bits - 1) if bits else np.zeros(len(keys), np.int64)


def overlapping_ranges(key_range: int, bits: int, other_bits: int) -> range:
    """Returns the ranges among 2**other_bits that share keys with one range among 2**bits."""
    first = (key_range << other_bits) >> bits
    return range(first, first + 2 ** max(0, other_bits - bits))


def idle_hours(entries: pa.Table) -> np.ndarray:
    return np.rint(entries["idle"].to_numpy() * HOURS_PER_DAY).astype(np.int64)


def aged(
    entries: pa.Table, written_hours: np.ndarray | int, parent_days: float, ageing: Ageing
) -> pa.Table:
    """Returns the entries as a child of a dataset of `parent_days` has them if it sees none.

    `written_hours` is the age of the dataset that stored each entry.
    """
    hours = to_hours(ageing.age_after(parent_days))
    counts, has_id = entries["count"].to_numpy(), entries["id"].is_valid().to_numpy()
    if half_life := ageing.half_life_days:
        # Each count halves once in a half-life, on a day that its key picks, not all on one day.
        phases = entries["key"].to_numpy() % half_life
        before, after = (
            (-(-age // HOURS_PER_DAY) + phases) // half_life for age in (written_hours, hours)
        )
        halved = counts >> np.minimum(after - before, 63)
        counts = np.maximum(halved, has_id & (counts > 0))  # 0 would mean that it was never trained
    last_seen = np.where(
        entries["guaranteed"].to_numpy(), hours, written_hours - idle_hours(entries)
    )
    is_kept = has_id | (counts > 0)
    if ageing.evict_days:
        is_kept &= last_seen > (int(parent_days) - ageing.evict_days) * HOURS_PER_DAY
    for name, column in (("count", counts), ("idle", (hours - last_seen) / HOURS_PER_DAY)):
        entries = entries.set_column(entries.column_names.index(name), name, pa.array(column))
    return entries if is_kept.all() else entries.filter(is_kept)


def merged(links: Sequence[pa.Table], header: Header) -> pa.Table:
    """Returns what a whole copy would hold, given each link's entries, oldest link first."""
    entries = pa.concat_tables(links)
    ages = [*(to_hours(link.days) for link in header.earlier), to_hours(header.days)]
    written_hours = np.repeat(ages, [len(link) for link in links])
    keys = entries["key"].to_numpy()
    tables = pc.index_in(entries["table"], pa.array(header.tables, pa.string())).to_numpy()
    order = np.argsort(keys, kind="stable")  # which is fast, since each link is sorted
    has_same_key = np.diff(keys[order]) == 0
    if np.diff(tables[order])[has_same_key].any():  # two tables share a key
        order = np.lexsort((tables, keys))
        has_same_key &= np.diff(tables[order]) == 0
    newest = np.delete(order, np.flatnonzero(has_same_key))
    return aged(entries.take(newest), written_hours[newest], header.earlier[-1].days, header.ageing)
