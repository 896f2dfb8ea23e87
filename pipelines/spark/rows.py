"""What each pass does first with a piece of a file: read it, label it and assign its splits."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines import reading, storage
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.cells import Source, single, to_text
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.kinds import Parsed
from xdeepfm.pipelines.features.labels import to_labels, to_weights
from xdeepfm.pipelines.features.manifest import SPLITS
from xdeepfm.pipelines.features.times import to_times
from xdeepfm.pipelines.reading.records import Array, Piece, Records, Wanted

TRAIN, VALID, TEST, REJECTED, SAMPLED_OUT = range(5)
_SPLIT, _SAMPLE, _SHUFFLE = range(3)  # independent uses of a row's hash


@dataclass
class Rows:
    records: Records
    parsed: dict[str, Parsed]
    fate: Array  # TRAIN, VALID, TEST, REJECTED or SAMPLED_OUT
    columns: dict[str, Array]  # label, shuffle, and weight and group if configured
    negatives: Counter[str]


@dataclass
class Job:
    """What every task is given. Pieces are known by their place in `pieces`."""

    config: Config
    pieces: list[tuple[str, Piece]]  # with the split that the file was given for
    folder: str
    cuts: list[float] = field(default_factory=list)  # the times at which valid and test start
    tasks: int = 1  # that share the pieces

    @property
    def encoder(self) -> Encoder:
        return Encoder(self.config.data, self.config.features)

    def shares(self) -> list[float]:
        """The shares of `data.train` at which valid and test start."""
        data = self.config.data
        valid, test = 0 if data.valid else data.split.valid, 0 if data.test else data.split.test
        return [1 - valid - test, 1 - test]

    def wanted(self, split: str) -> Wanted:
        data = self.config.data
        extra = {"label": data.label, "weight": data.weight, "group": data.group}
        extra["split.column"] = data.split.column if split == "train" else None
        named = {column: f"data.{key}" for key, column in extra.items() if column}
        return Wanted(named | self.encoder.columns(), data.label)

    def records(self, number: int, size: int = 0) -> Iterator[Records]:
        storage.configure(self.config.storage)
        split, piece = self.pieces[number]
        return reading.read(piece, self.config.data, self.wanted(split), size)

    def peek(self, number: int) -> Iterator[Rows]:
        """A piece's first rows, without reading all of it."""
        split, piece = self.pieces[number]
        return replace(self, pieces=[(split, Piece(piece.url))]).rows(0, 2**14)

    def source(self, column: str, records: Records) -> Source:
        return Source(column, self.config.data, records.problems)

    def times(self, records: Records) -> Array:
        split = self.config.data.split
        source = self.source(str(split.column), records)
        times = to_times(records.columns[source.name], source, split.format)
        source.reject(np.isnan(times), "the time to split by is missing")
        return times

    def rows(self, number: int, size: int = 0) -> Iterator[Rows]:
        """Rows are hashed by position, so the splits stay the same when the features change."""
        given, piece = self.pieces[number]
        place = hashing.combine(np.array([self.config.data.split.seed]), number)
        done = 0
        for records in self.records(number, size):
            hashes = hashing.combine(np.arange(done, done + len(records)), place)
            done += len(records)
            try:
                yield self._interpret(records, hashes, given)
            except UserError as error:
                raise UserError(f"{piece.url}: {error}") from None

    def _interpret(self, records: Records, hashes: Array, given: str) -> Rows:
        data = self.config.data
        labels, negatives = to_labels(records.columns[data.label], self.source(data.label, records))
        columns = {"label": labels.astype(np.int8), "shuffle": hashing.combine(hashes, _SHUFFLE)}
        if data.weight:
            columns["weight"] = to_weights(
                records.columns[data.weight], self.source(data.weight, records)
            )
        if data.group:
            columns["group"] = self._hash_column(data.group, records).view(np.int64)
        parsed = self.encoder.parse(records)
        fate = (
            self._split(records, hashes)
            if given == "train"
            else np.full(len(records), SPLITS.index(given))
        )
        if data.keep_negatives < 1:
            dropped = hashing.uniform(hashing.combine(hashes, _SAMPLE)) >= data.keep_negatives
            fate[(fate == TRAIN) & ~labels & dropped] = SAMPLED_OUT
        fate[~records.readable()] = REJECTED
        return Rows(records, parsed, fate, columns, negatives)

    def _split(self, records: Records, hashes: Array) -> Array:
        split = self.config.data.split
        if split.by == "time":
            return np.searchsorted(self.cuts, self.times(records), "right")
        if split.column:
            keys = self._hash_column(split.column, records)
            hashes = np.where(keys == 0, hashes, hashing.combine(keys, split.seed))
        return np.searchsorted(
            self.shares(), hashing.uniform(hashing.combine(hashes, _SPLIT)), "right"
        )

    def _hash_column(self, name: str, records: Records) -> Array:
        """0 where the cell is missing."""
        cells, _ = single(records.columns[name], self.source(name, records))
        text = to_text(cells, name, self.config.data.missing)
        return text.spread(hashing.hash_text(text.values), 0)
