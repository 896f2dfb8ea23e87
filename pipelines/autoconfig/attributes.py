"""Finds the columns that describe a user or an item, and so are known before any outcome."""

import numpy as np

from xdeepfm.pipelines.autoconfig import names
from xdeepfm.pipelines.autoconfig.guess import Guess
from xdeepfm.pipelines.autoconfig.roles import Grouping
from xdeepfm.pipelines.features.cells import Text

LEAST_IDS, MOST_OWNERS = 20, 30


class Owners:
    """The id columns that come again from one request to the next."""

    def __init__(self, guesses: dict[str, Guess]) -> None:
        ids = {
            name: guess.ids
            for name, guess in guesses.items()
            if guess.ids and guess.features.get(name, {}).get("kind") == "categorical"
            if len(guess.ids.values) >= LEAST_IDS and _lasts(name, guess.ids)
        }
        likeliest = sorted(ids, key=lambda name: name not in names.IDS)[:MOST_OWNERS]
        self._pairs = {name: pairs_within(ids[name].index) for name in likeliest}

    def of(self, name: str, guess: Guess) -> str | None:
        """Returns the id for each of whose values this column is constant, if there is one."""
        for owner, pairs in self._pairs.items():
            if owner != name and guess.ids and is_constant_within(guess.ids.index, pairs):
                return owner
        return None


def pairs_within(groups: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each row that has a later one in its group, and that row. -1 is no group."""
    order = np.argsort(groups, kind="stable")
    is_pair = (np.diff(groups[order]) == 0) & (groups[order[1:]] >= 0)
    return order[:-1][is_pair], order[1:][is_pair]


def is_constant_within(codes: np.ndarray, pairs: tuple[np.ndarray, np.ndarray]) -> bool:
    """Whether the rows of a pair almost never differ, where many would by chance."""
    first, second = pairs
    by_chance = len(first) * (1 - np.square(np.bincount(codes + 1) / len(codes)).sum())
    return bool(by_chance >= 10 and (codes[first] != codes[second]).sum() <= 0.02 * by_chance)


def _lasts(name: str, ids: Text) -> bool:
    if names.request_rank(name) is not None or name in names.OUTCOME_MEASURES:
        return False
    if np.bincount(ids.index + 1).max() > len(ids.index) / 2:  # as a time that is mostly 0
        return False
    return name in names.LASTING or not Grouping.of(name, ids).is_in_runs()
