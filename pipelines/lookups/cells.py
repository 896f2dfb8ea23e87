"""A run's cells as keys, times and values, parsed as features are, and each only once."""

import dataclasses
import time
from collections.abc import Callable, Hashable, Sequence
from datetime import datetime, timedelta
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.durations import SECOND
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.artifacts.lookups import IdRule
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.cells import ColumnContext, Text
from xdeepfm.pipelines.features.labels import to_labels
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.records import Records

NO_KEY = 0
NO_TIME = -(2**62)
LATEST = 2**62  # a time after all others
LARGEST_VALUE = 1e12
_WORDS = {"(?i)^(yes|y|t)$": "1", "(?i)^(no|n|f)$": "0"}  # `true` and `false` are numbers already
PLAIN_IDS = IdRule()
Value = TypeVar("Value")


class Cells:
    """Adds the rows that cannot be read to `records.problems`."""

    def __init__(self, records: Records, data: Data) -> None:
        self.records, self.data = records, data
        self._parsed: dict[Hashable, Any] = {}
        self._legacy_keys: dict[Hashable, bool] = {}  # how each key was first read

    def __len__(self) -> int:
        return len(self.records)

    def times(self) -> np.ndarray:
        """In microseconds, or `NO_TIME`."""

        def parse() -> np.ndarray:
            name = str(self.data.time)
            if name not in self.records.columns:
                return np.full(len(self), NO_TIME)
            seconds = Values.of(self.records, name, self.data).times(self.data.time_format)
            is_known = np.abs(seconds) < 1e12
            micros = np.round(np.where(is_known, seconds, 0) * SECOND).astype(np.int64)
            return np.where(is_known, micros, NO_TIME)

        return self._once("times", parse)

    def require_times(self) -> None:
        self._source(str(self.data.time)).reject(self.times() == NO_TIME, "the time is missing")

    def ids(self, name: str, rule: IdRule = PLAIN_IDS) -> Text:
        def parse() -> Text:
            source = dataclasses.replace(self._source(name), legacy=rule.legacy)
            return Values(self.records.columns[name], source).ids(name in rule.exact)

        return self._once(("ids", name, name in rule.exact, rule.legacy), parse)

    def keys(self, names: Sequence[str], rule: IdRule = PLAIN_IDS) -> np.ndarray:
        """A hash of the columns' ids, or `NO_KEY` if any of them is missing."""

        def parse() -> np.ndarray:
            keys, whole = np.zeros(len(self), np.uint64), np.ones(len(self), bool)
            for text in (self.ids(name, rule) for name in names):
                keys = hashing.combine(keys, text.spread(hashing.hash_text(text.values), 0))
                whole &= text.index >= 0
            return np.where(whole, keys.view(np.int64), NO_KEY)

        # Stored watermarks hold `digests`, which go by these names' order and number.
        exact = (("exact", name) for name in names if name in rule.exact)
        known_as: tuple[Hashable, ...] = ("keys", *names, *exact)
        if self._legacy_keys.setdefault(known_as, rule.legacy) != rule.legacy:
            known_as = (*known_as, rule.legacy)
        return self._once(known_as, parse)

    def outcomes(self, name: str) -> np.ndarray:
        """As `numbers`, but the label is 1 or 0 even if it has a threshold."""
        if name != self.data.label:
            return self.numbers(name)

        def parse() -> np.ndarray:
            return to_labels(self.records.columns[name], self._source(name))[0].astype(float)

        return self._once("labels", parse)

    def numbers(self, name: str) -> np.ndarray:
        """NaN is missing."""
        if name == self.data.label and self.data.threshold is None:
            return self.outcomes(name)

        def parse() -> np.ndarray:
            column, source = self.records.columns[name], self._source(name)
            if pa.types.is_string(column.type):
                coded = column.dictionary_encode()
                values = pc.utf8_trim_whitespace(coded.dictionary)
                is_missing = pc.is_in(values, pa.array(self.data.missing, pa.string()))
                values = pc.if_else(is_missing, None, values)  # `N` may be a mark, and not a no
                for words, number in _WORDS.items():
                    values = pc.replace_substring_regex(values, words, number)
                column = values.take(coded.indices)
            numbers = Values(column, source).numbers()
            too_large = np.abs(numbers) > LARGEST_VALUE
            source.reject(too_large, f"an aggregate takes numbers up to {LARGEST_VALUE:g}")
            return np.where(too_large, np.nan, numbers)

        return self._once(("numbers", name), parse)

    def digests(self, rows: np.ndarray) -> list[str]:
        """A hash of each of these rows' cells that have been parsed, but for the time."""
        hashes = np.zeros(len(rows), np.uint64)
        for name in sorted(self._parsed.keys() - {"times"}, key=str):
            parsed = self._parsed[name]
            if not isinstance(parsed, Text):
                hashes = hashing.combine(hashes, parsed[rows].view(np.uint64))
        return [f"{each:016x}" for each in hashes.tolist()]

    def _once(self, name: Hashable, parse: Callable[[], Value]) -> Value:
        if name not in self._parsed:
            self._parsed[name] = parse()
        return self._parsed[name]

    def _source(self, name: str) -> ColumnContext:
        return ColumnContext(name, self.data, self.records.problems)


def with_own_columns(records: Records) -> Records:
    """A copy to add columns to. Its problems are still the original's."""
    return dataclasses.replace(records, columns=dict(records.columns))


def now() -> int:
    return time.time_ns() // 1000


def start_of(date: str) -> int:
    """Returns the time at which a date such as 2026-03-31 begins in UTC."""
    return (datetime.fromisoformat(date) - datetime(1970, 1, 1)) // timedelta(microseconds=1)


def shown(moment: int) -> str:
    try:
        return f"{datetime(1970, 1, 1) + timedelta(microseconds=moment):%Y-%m-%d %H:%M:%S}"
    except OverflowError:
        return f"{moment // SECOND} seconds from 1970"
