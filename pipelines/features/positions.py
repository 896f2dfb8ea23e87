"""Reads `data.position`, and chooses which of its values get an effect of their own.

A shard stores a *key* for each row. A number of 0 or more is its own key, a missing position has
the key -1, and any other value has a negative hash of its text.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.artifacts.positions import PositionInfo
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.cells import excerpt
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.records import Records

POSITION = "position"  # a shard's column
MISSING_KEY = -1.0
MAX_COUNTED = 10_000  # the distinct values that are counted while a log is read
MAX_POSITIONS = 1_000  # that have an effect
LEAST_POSITIVES = 10  # that a position's rows would have at the log's rate, for it to get an effect
_NUMBER = re.compile(r"[0-9]{1,15}(\.[0-9]*)?")


class TaskScores(NamedTuple):
    """Holds the (B, T) scores of model/tasks.py. Without `data.position` the two are equal."""

    ranking: np.ndarray  # at the top position, as scoring gives them
    logged: np.ndarray  # at the position where each row was shown


def read_positions(records: Records, data: Data) -> tuple[np.ndarray, dict[float, str]]:
    """Returns each row's key, and the text of each key that is not a number."""
    text = Values.of(records, str(data.position), data).ids()
    keys = -2.0 - (hashing.hash_text(text.values) >> np.uint64(12))
    names = {}
    for at, value in enumerate(text.values.to_pylist()):
        if not _NUMBER.fullmatch(value):
            names[float(keys[at])] = excerpt(value)
        else:  # a fraction is rounded, so that a log has few enough of them to count
            keys[at] = float(f"{float(value):.3g}" if "." in value else value)
    return text.spread(keys, MISSING_KEY), names


@dataclass
class PositionCounts:
    """Counts the training rows and their positives at the commonest positions."""

    keys: np.ndarray = field(default_factory=lambda: np.zeros(0))
    counts: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), np.int64))
    names: dict[float, str] = field(default_factory=dict)

    @classmethod
    def of(cls, keys: np.ndarray, labels: np.ndarray, names: dict[float, str]) -> "PositionCounts":
        """Holds one entry for each row, until it is added to other counts."""
        return cls(keys, np.stack([np.ones(len(keys), np.int64), labels], 1), names)

    def add(self, other: "PositionCounts") -> None:
        if not len(other.keys):
            return
        keys, places = np.unique(np.concatenate([self.keys, other.keys]), return_inverse=True)
        counts = np.zeros((len(keys), 2), np.int64)
        np.add.at(counts, places, np.concatenate([self.counts, other.counts]))
        kept = np.sort(np.argsort(-counts[:, 0], kind="stable")[:MAX_COUNTED])
        self.keys, self.counts, names = keys[kept], counts[kept], self.names | other.names
        self.names = {key: names[key] for key in self.keys.tolist() if key in names}

    def positions(self, data: Data) -> list[PositionInfo]:
        """Returns the positions that get an effect: the numbers in order, and then the text.

        The first is the top position. If no number is common, that is the common text with the
        highest rate.
        """
        if not data.position:
            return []
        rows, positives = self.counts.sum(0).tolist()
        least = max(
            rows / MAX_POSITIONS, min(LEAST_POSITIVES * rows / max(1, positives), rows / 50)
        )
        counted = [
            PositionInfo(name=self.names.get(key, f"{key:.15g}"), key=key, rows=own, positives=hits)
            for key, (own, hits) in zip(self.keys.tolist(), self.counts.tolist(), strict=True)
        ]
        numbers = _ranges([each for each in counted if each["key"] >= 0], least)
        texts = [each for each in counted if each["key"] < MISSING_KEY and each["rows"] >= least]
        if not (numbers or texts):
            raise UserError(
                f"data.position: no value of {data.position!r} is in enough training rows to have "
                "an effect. Name a column of numbers or of slots' names, such as a rank in a list."
            )
        common = max((each["rows"] for each in texts), default=0) / 10
        texts.sort(key=lambda each: (each["rows"] < common, -each["positives"] / each["rows"]))
        missing = [each for each in counted if each["key"] == MISSING_KEY and each["rows"] >= least]
        for each in missing:
            each["name"] = "(missing)"
        _refuse_leak(positions := [*numbers, *texts, *missing], data)
        return positions


def _refuse_leak(positions: Sequence[PositionInfo], data: Data) -> None:
    """Refuses positions that give the label away, and would leave the features nothing to learn."""
    counts = np.array([[each["positives"], each["rows"] - each["positives"]] for each in positions])
    if counts.min(1).sum() < 0.01 * counts.sum(0).min():
        raise UserError(
            f"data.position: {data.position!r} gives the label away, since the rows at each of its "
            "values have nearly all the same label. Was it logged only for clicks? Log it for "
            "every row that was shown."
        )


def _ranges(numbers: Sequence[PositionInfo], least: float) -> list[PositionInfo]:
    """Merges neighbouring numbers until each range has at least this many rows."""
    ranges: list[PositionInfo] = []
    left = sum(each["rows"] for each in numbers)
    for each in numbers if left >= least else ():
        if not ranges or min(ranges[-1]["rows"], left) >= least:
            ranges.append(each)
        else:
            last = ranges[-1]
            last["name"] = f"{last['key']:.15g} to {each['name']}"
            last["rows"] += each["rows"]
            last["positives"] += each["positives"]
        left -= each["rows"]
    return ranges


def position_indices(positions: Sequence[PositionInfo], keys: np.ndarray) -> np.ndarray:
    """Returns each key's index among the positions, or their count if it has no effect of its own.

    A number that training did not see takes the effect of the nearest below it, or of the first.
    """
    known = np.array([each["key"] for each in positions])
    order = known.argsort()
    first_number = np.searchsorted(known[order], 0)
    below = np.searchsorted(known[order], keys, "right") - 1
    found = order[
        np.where(keys >= 0, np.maximum(below, first_number), below).clip(0, len(known) - 1)
    ]
    is_known = np.where(keys >= 0, known[found] >= 0, known[found] == keys)
    return np.where(is_known, found, len(known))
