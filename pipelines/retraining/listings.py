"""Stores which files or staged rows a delivery has, and picks those out of a period's rows.

A file is recognised by its URL. A row of a table or a query is recognised by its content, and a
second copy of it is another row.
"""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.dataset_files import open_parquet
from xdeepfm.pipelines.artifacts.ledger import Input, Listing, is_listed
from xdeepfm.pipelines.artifacts.staged import (
    ROW_HASH,
    remove_staged,
    staged_folder,
    write_staged_part,
)
from xdeepfm.pipelines.artifacts.versions import Day, Registry
from xdeepfm.pipelines.engine.choice import GetSpark
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.retraining import days
from xdeepfm.pipelines.sources.raw_rows import FileSet, is_staged
from xdeepfm.pipelines.storage import File

# How closely a file must match a listed one: in its URL, also in its size, or in everything.
NAME, SIZE, CONTENT = "name", "size", "content"
_RESTAGE = "Run `--stage check` again."
T = TypeVar("T")


class Listings:
    """The listings of a retraining folder. Spark is used only for rows that fill several files."""

    def __init__(self, config: Config, get_spark: GetSpark | None = None) -> None:
        self._config, self._get_spark, self._registry = config, get_spark, Registry(config.output)
        self._bits: dict[str, int] = {}  # by fingerprint, for selections of staged rows

    def of(self, files: FileSet, fingerprints: Iterable[str]) -> list[Listing]:
        """Returns those of a period's listings that exist and can be compared with these rows."""
        return _read_listings(self._registry, files, fingerprints)

    def store(self, files: FileSet) -> str:
        """Stores a listing of these rows, unless there is one, and returns their fingerprint."""
        url = storage.join(self._registry.listings_folder(files.name), files.fingerprint())
        if Listing.read(url) is not None:
            return files.fingerprint()
        if files.staged:
            parts = list(map(_part_number, files.files))
            listing = Listing(url, files.staged.rows, parts, self._bits_of(files), of_rows=True)
            self._each_file(
                files, lambda file: listing.write_part(_part_number(file), {CONTENT: _hashes(file)})
            )
        else:
            listing = Listing(url, len(files.files), [0])
            listing.write_part(0, {key: _keys(files.files, key) for key in (NAME, SIZE, CONTENT)})
        listing.publish()
        return files.fingerprint()

    def count(self, files: FileSet, listings: Sequence[Listing], match: str = CONTENT) -> int:
        """Returns how many of the files, or of the staged rows, are in any of the listings."""
        if not listings:
            return 0
        if not files.staged:
            return int(is_listed(_keys(files.files, match), listings, match).sum())
        return sum(count for count, _ in self._tallies(files, listings, inside=True))

    def contains(self, files: FileSet, fingerprint: str) -> bool:
        """Returns whether all that had this fingerprint is still among the rows, unchanged."""
        if files.fingerprint() == fingerprint:
            return True
        listed = self.of(files, [fingerprint])
        return bool(listed) and self.count(files, listed) == listed[0].count

    def select(
        self, files: FileSet, listings: Sequence[Listing], inside: bool, match: str = CONTENT
    ) -> FileSet | None:
        """Returns what is in any of the listings, or else what is in none, if there is anything."""
        if not listings:
            return None if inside else files
        if files.staged:
            return self._select_rows(files, listings, inside)
        chosen = _select_files(files, listings, inside, match)
        return chosen if chosen.files else None

    def _select_rows(
        self, files: FileSet, listings: Sequence[Listing], inside: bool
    ) -> FileSet | None:
        """Stages the chosen rows in a folder of their own, in parts with the same numbers."""
        whole, bits = files.staged, self._bits_of(files)
        assert whole is not None
        counts, sums = zip(*self._tallies(files, listings, inside), strict=True)
        rows = sum(counts)
        if rows in (0, whole.rows):
            return files if rows else None
        fingerprint = storage.fingerprint([whole.source, rows, sum(sums) % 2**64])
        folder = staged_folder(self._config.output, f"{files.name}-{fingerprint}")

        def write(file: File) -> tuple[str, int]:
            chosen = _chosen_rows(_hashes(file), file, listings, bits, inside)
            return write_staged_part(folder, _part_number(file), iter(_filtered(file, chosen)))

        remove_staged(folder)
        holders = dataclasses.replace(files, files=list(itertools.compress(files.files, counts)))
        staged = dataclasses.replace(
            whole,
            fingerprint=fingerprint,
            rows=rows,
            size=whole.size * rows // whole.rows,
            before_sql=None,
            rejected_before_sql=0,
            file_sizes=dict(self._each_file(holders, write)),
        )
        staged.publish(folder)
        self._bits[fingerprint] = bits
        return dataclasses.replace(files, files=staged.files(folder), staged=staged)

    def _tallies(
        self, files: FileSet, listings: Sequence[Listing], inside: bool
    ) -> list[tuple[int, int]]:
        """Returns the number of chosen rows in each staged file, and the sum of their hashes."""
        bits = self._bits_of(files)

        def tally(file: File) -> tuple[int, int]:
            hashes = _hashes(file)
            chosen = hashes[_chosen_rows(hashes, file, listings, bits, inside)]
            return len(chosen), int(chosen.sum())

        return self._each_file(files, tally)

    def _bits_of(self, files: FileSet) -> int:
        from xdeepfm.pipelines.sources.staging import part_bits  # imports pyspark

        return self._bits.get(files.fingerprint(), part_bits(files.size()))

    def _each_file(self, files: FileSet, task: Callable[[File], T]) -> list[T]:
        parts = files.files
        if len(parts) == 1:
            return [task(parts[0])]
        engine = days.staging_engine(self._config, self._get_spark)
        return engine.call(len(parts), lambda number: task(parts[number]))


def size_of(files: FileSet) -> int:
    """Returns the number of keys that a listing of these rows has."""
    return files.staged.rows if files.staged else len(files.files)


def planned_files(registry: Registry, data: Data, planned: Input) -> FileSet:
    """Returns the rows that the check stage chose, whatever has arrived since, without Spark."""
    period, hours, fingerprint = planned.period, planned.hours, planned.fingerprint
    if is_staged(data):
        for name in (period, planned.selection_name):
            staged = days.staged_files(registry.output, data, period, hours, name)
            if staged and staged.fingerprint() == fingerprint:
                return staged
        folder = staged_folder(registry.output, period)
        raise UserError(f"The rows for {period} are not in {folder}. {_RESTAGE}")
    files = FileSet(period, "train", days.period_files(data, period, hours))
    files = days.with_possible_times(data, files, hours)
    if files.fingerprint() != fingerprint:
        files = _select_files(files, _read_listings(registry, files, [fingerprint]), True, NAME)
    if files.fingerprint() != fingerprint:
        raise UserError(
            f"The files for {period} have changed since they were checked. Run the date again "
            "from the start."
        )
    return files


def without_refused(registry: Registry, day: Day, files: FileSet) -> FileSet:
    """Drops the late files that the checks have refused. Staged rows are returned as they are."""
    refused = [late.fingerprint for late in day.late if late.faults]
    if files.staged or not refused:
        return files
    return _select_files(files, _read_listings(registry, files, refused), False, CONTENT)


def _read_listings(
    registry: Registry, files: FileSet, fingerprints: Iterable[str]
) -> list[Listing]:
    folder = registry.listings_folder(files.name)
    found = (Listing.read(storage.join(folder, each)) for each in fingerprints if each)
    return [listing for listing in found if listing and listing.of_rows == bool(files.staged)]


def _keys(files: Sequence[File], match: str) -> np.ndarray:
    parts = (NAME, SIZE, CONTENT).index(match) + 1
    described = ((redact(file.url), str(file.size), file.fingerprint)[:parts] for file in files)
    return hashing.hash_text(["\n".join(each) for each in described])


def _select_files(files: FileSet, listings: Sequence[Listing], inside: bool, match: str) -> FileSet:
    chosen = is_listed(_keys(files.files, match), listings, match) == inside
    return dataclasses.replace(files, files=list(itertools.compress(files.files, chosen)))


def _part_number(file: File) -> int:
    return int(re.findall(r"\d+", file.url)[-1])


def _hashes(file: File) -> np.ndarray:
    with open_parquet(file.url, _RESTAGE) as opened:
        return opened.read([ROW_HASH])[ROW_HASH].to_numpy()


def _chosen_rows(
    hashes: np.ndarray, file: File, listings: Sequence[Listing], bits: int, inside: bool
) -> np.ndarray:
    return is_listed(hashes, listings, CONTENT, _part_number(file), bits) == inside


def _filtered(file: File, chosen: np.ndarray) -> Iterable[pa.RecordBatch]:
    with open_parquet(file.url, _RESTAGE, pre_buffer=False) as opened:
        for batch in opened.iter_batches(2**13, use_threads=False):
            own, chosen = chosen[: len(batch)], chosen[len(batch) :]
            if own.any():
                yield batch.filter(own)
