"""Parses a batch's columns into the keys, times and values that lookups need."""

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
from xdeepfm.pipelines.features.spellings import two_spellings
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.records import Problems, Records

NO_KEY = 0
NO_TIME = -(2**62)
LATEST = 2**62  # later than any row's time
LARGEST_VALUE = 1e12
_YES_NO = {"(?i)^(yes|y|t)$": "1", "(?i)^(no|n|f)$": "0"}  # `true` and `false` are numbers already
PLAIN_IDS = IdRule()
Value = TypeVar("Value")


class ParsedColumns:
    """Parses each column once, as features do. Unreadable rows go to `records.problems`."""

    def __init__(self, records: Records, data: Data) -> None:
        self.records, self.data = records, data
        self._parsed: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.records)

    def times(self) -> np.ndarray:
        """Returns each row's time in microseconds, or `NO_TIME`."""

        def parse() -> np.ndarray:
            name = str(self.data.time)
            if name not in self.records.columns:
                return np.full(len(self), NO_TIME)
            seconds = Values.of(self.records, name, self.data).times(self.data.time_format)
            is_known = np.abs(seconds) < 1e12
            micros = np.round(np.where(is_known, seconds, 0) * SECOND).astype(np.int64)
            return np.where(is_known, micros, NO_TIME)

        return self._cached("times", parse)

    def require_times(self) -> None:
        self._context(str(self.data.time)).reject(self.times() == NO_TIME, "the time is missing")

    def ids(self, name: str, rule: IdRule = PLAIN_IDS) -> Text:
        return self._written_and_ids(name, rule)[1]

    def has_two_spellings(self, name: str, urls: np.ndarray) -> bool:
        """Returns whether one file has two spellings of a value, such as 1.1 and 1.10."""
        written, merged = self._written_and_ids(name, PLAIN_IDS)
        if merged is written:
            return False
        return bool(two_spellings(written, merged, np.unique(urls, return_inverse=True)[1]))

    def keys(self, names: Sequence[str], rule: IdRule = PLAIN_IDS) -> np.ndarray:
        """Returns a hash of each row's ids in these columns, or `NO_KEY` if any is missing."""

        def parse() -> np.ndarray:
            first, *others = (self.ids(name, rule) for name in names)
            keys = first.spread(hashing.combine(np.zeros(1, np.uint64), first.hashes), NO_KEY)
            for text in others:
                combined = hashing.combine(keys, text.spread(text.hashes, 0))
                keys = combined * ((keys != NO_KEY) & (text.index >= 0))
            return keys.view(np.int64)

        exact = tuple(name for name in names if name in rule.exact)
        return self._cached(("keys", tuple(names), exact, rule.legacy), parse)

    def outcomes(self, name: str) -> np.ndarray:
        """Returns the same as `numbers`, except that a label with a threshold becomes 1 or 0."""
        if name != self.data.label:
            return self.numbers(name)

        def parse() -> np.ndarray:
            return to_labels(self.records.columns[name], self._context(name))[0].astype(float)

        return self._cached("labels", parse)

    def numbers(self, name: str) -> np.ndarray:
        """Returns a column as numbers, with NaN for missing values."""
        if name == self.data.label and self.data.threshold is None:
            return self.outcomes(name)

        def parse() -> np.ndarray:
            column, context = self.records.columns[name], self._context(name)
            if pa.types.is_string(column.type):
                coded = column.dictionary_encode()
                values = pc.utf8_trim_whitespace(coded.dictionary)
                is_missing = pc.is_in(values, pa.array(self.data.missing, pa.string()))
                values = pc.if_else(is_missing, None, values)  # `N` may mean missing, and not "no"
                for words, number in _YES_NO.items():
                    values = pc.replace_substring_regex(values, words, number)
                column = values.take(coded.indices)
            numbers = Values(column, context).numbers()
            too_large = np.abs(numbers) > LARGEST_VALUE
            context.reject(too_large, f"an aggregate takes numbers up to {LARGEST_VALUE:g}")
            return np.where(too_large, np.nan, numbers)

        return self._cached(("numbers", name), parse)

    def parsed_numbers(self) -> dict[Hashable, np.ndarray]:
        """Returns the keys, labels and numbers that have been parsed so far."""
        return {
            name: parsed
            for name, parsed in self._parsed.items()
            if name != "times" and isinstance(parsed, np.ndarray)
        }

    def fork(self) -> "ParsedColumns":
        """Returns a copy with what has been parsed. Neither sees the other's later problems."""
        problems = Problems(self.records.problems)
        forked = ParsedColumns(dataclasses.replace(self.records, problems=problems), self.data)
        forked._parsed = dict(self._parsed)
        return forked

    def _written_and_ids(self, name: str, rule: IdRule) -> tuple[Text, Text]:
        def parse() -> tuple[Text, Text]:
            context = dataclasses.replace(self._context(name), legacy=rule.legacy)
            return Values(self.records.columns[name], context).written_and_ids(name in rule.exact)

        return self._cached(("ids", name, name in rule.exact, rule.legacy), parse)

    def _cached(self, name: Hashable, parse: Callable[[], Value]) -> Value:
        if name not in self._parsed:
            self._parsed[name] = parse()
        return self._parsed[name]

    def _context(self, name: str) -> ColumnContext:
        return ColumnContext(name, self.data, self.records.problems)


def copy_records(records: Records) -> Records:
    """Returns a copy to which columns can be added. It shares the original's `problems`."""
    return dataclasses.replace(records, columns=dict(records.columns))


def now() -> int:
    """Returns the current time in microseconds since 1970, the unit of all times in lookups."""
    return time.time_ns() // 1000


def format_time(microseconds: int) -> str:
    try:
        return f"{datetime(1970, 1, 1) + timedelta(microseconds=microseconds):%Y-%m-%d %H:%M:%S}"
    except OverflowError:
        return f"{microseconds // SECOND} seconds from 1970"
