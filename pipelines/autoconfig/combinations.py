"""Leaves out two or three columns that give the label away only together.

A play time and a video's length do so by their ratio, a counter before and after by their
difference, and the shown item and the chosen one by being equal. Each set of columns is screened
on a few rows of each class, and the few that pass are measured on the whole sample.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from xdeepfm.pipelines.autoconfig import names
from xdeepfm.pipelines.autoconfig.attributes import Owners
from xdeepfm.pipelines.autoconfig.guess import Guess
from xdeepfm.pipelines.evaluation.metrics import auc_of
from xdeepfm.pipelines.evaluation.quality.label_signal import (
    CodedColumn,
    held_out_effects,
    random_half,
)
from xdeepfm.pipelines.features import hashing

GIVES_AWAY = 0.98  # an AUC
GAIN = 5  # a set ranks this many times fewer pairs of rows wrongly than any part of it
LEAST_ROWS, SCREENED_ROWS = 30, 4000  # of each class
SCREENED_AUC, SCREENED_GAIN = 0.9, 4  # lower, since few rows teach less
MOST_COLUMNS = {2: 80, 3: 24}  # by the size of a set: the strongest columns that it is drawn from


@dataclass(frozen=True)
class _Column:
    codes: np.ndarray
    hashes: np.ndarray | None  # of ids, with 0 for a missing one
    numbers: np.ndarray | None
    logs: np.ndarray | None

    @classmethod
    def of(cls, guess: Guess) -> "_Column":
        numbers = guess.numbers if guess.seconds is None else guess.seconds
        ids, logs = guess.ids, None
        hashes = None if ids is None else ids.spread(hashing.hash_text(ids.values), 0)
        if numbers is not None and (ids is None or guess.is_numeric()):
            codes = CodedColumn.of_numbers(numbers).codes
        else:
            assert ids is not None
            codes = ids.index.astype(np.int64) + 1
        if numbers is not None:
            numbers = np.nan_to_num(numbers).clip(-1e30, 1e30)
            logs = np.log(numbers + 1e-9) if numbers.min() >= 0 else None
        return cls(codes, hashes, numbers, logs)

    def take(self, rows: np.ndarray) -> "_Column":
        others = (
            None if each is None else each[rows] for each in (self.hashes, self.numbers, self.logs)
        )
        return _Column(self.codes[rows], *others)


def leave_out_combinations(
    guesses: dict[str, Guess], labels: np.ndarray, aucs: dict[str, float], owners: Owners
) -> None:
    """`aucs` are those of the columns alone. A user's or an item's own columns stay."""
    if min(labels.sum(), (~labels).sum()) < LEAST_ROWS:
        return
    usable = [
        name for name, g in guesses.items() if g.features and (g.ids or g.seconds is not None)
    ]
    strongest = sorted(usable, key=lambda name: -aucs[name])[: max(MOST_COLUMNS.values())]
    columns = {name: _Column.of(guesses[name]) for name in strongest}
    for found, auc in _giveaways(columns, labels, aucs):
        if not all(guesses[name].features for name in found):
            continue
        known = [name for name in found if _is_known_beforehand(name, found, guesses, owners)]
        for name in found:
            others = " and ".join(repr(other) for other in found if other != name)
            reason = f"together with {others} it gives away the label (AUC {auc:.2f})"
            if name not in known:
                guesses[name].leave_out(reason)
                guesses[name].seconds = None  # nor is it the time at which a row happened
            elif len(known) == len(found):
                guesses[name].notes.append(f"{reason}: is it known before the outcome?")


def _giveaways(
    columns: dict[str, _Column], labels: np.ndarray, aucs: dict[str, float]
) -> Iterator[tuple[Sequence[str], float]]:
    """Yields each set with its AUC, the pairs first."""
    random = np.random.default_rng(0)
    positive, negative = (
        random.permutation(np.flatnonzero(each))[:SCREENED_ROWS] for each in (labels, ~labels)
    )
    rows = np.append(positive, negative)
    few, few_labels = {name: column.take(rows) for name, column in columns.items()}, labels[rows]
    few_half, half = random_half(len(rows)), random_half(len(labels))
    # Comparing one positive row with each negative one estimates the AUC with no sorting.
    rivals = np.arange(len(negative)) % len(positive)

    @functools.cache
    def rough_auc(chosen: tuple[str, ...]) -> float:
        if len(chosen) == 1:
            return aucs[chosen[0]]
        best = 0.0
        for scores, has_direction in _scores([few[name] for name in chosen], few_labels, few_half):
            lead = np.sign(scores[rivals] - scores[len(positive) :]).mean()
            best = max(best, lead if has_direction else abs(lead))
        return (1 + best) / 2

    @functools.cache
    def auc_together(chosen: tuple[str, ...]) -> float:
        if len(chosen) == 1:
            return aucs[chosen[0]]
        best = 0.5
        for scores, has_direction in _scores([columns[name] for name in chosen], labels, half):
            auc = auc_of(scores, labels)
            best = max(best, auc, 0 if has_direction else 1 - auc)
        return best

    taken: set[str] = set()
    for size, most in MOST_COLUMNS.items():
        for chosen in itertools.combinations(list(columns)[:most], size):
            if (
                len(taken.intersection(chosen)) < 2
                and _beats_its_parts(chosen, rough_auc, SCREENED_AUC, SCREENED_GAIN)
                and _beats_its_parts(chosen, auc_together, GIVES_AWAY, GAIN)
            ):
                taken.update(chosen)
                yield chosen, auc_together(chosen)


def _beats_its_parts(
    chosen: tuple[str, ...], auc: Callable[[tuple[str, ...]], float], least: float, gain: float
) -> bool:
    parts = itertools.combinations(chosen, len(chosen) - 1)
    return auc(chosen) >= least and all(gain * (1 - auc(chosen)) < 1 - auc(p) for p in parts)


def _scores(
    columns: list[_Column], labels: np.ndarray, half: np.ndarray
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yields each way to score rows by all these columns, and whether higher must mean positive."""
    sizes = [int(column.codes.max()) + 1 for column in columns]
    if np.prod(sizes, dtype=float) <= 4 * len(labels):
        crossed = np.ravel_multi_index([column.codes for column in columns], sizes)
        yield held_out_effects(CodedColumn(crossed), labels, half), True
    first, *others = columns
    if len(others) == 1 and first.hashes is not None and others[0].hashes is not None:
        yield (first.hashes == others[0].hashes).astype(float), False
    for scale in ("numbers", "logs"):
        terms = [getattr(column, scale) for column in columns]
        if all(term is not None for term in terms):
            for signs in itertools.product((1, -1), repeat=len(others)):
                yield terms[0] + sum(s * t for s, t in zip(signs, terms[1:], strict=True)), False


def _is_known_beforehand(
    name: str, found: Sequence[str], guesses: dict[str, Guess], owners: Owners
) -> bool:
    """Whether it is an id, describes one, or is the earliest of several times."""
    times = {n: np.nanmean(s) for n in found if (s := guesses[n].seconds) is not None}
    if name in times and len(times) > 1:
        return times[name] == min(times.values())
    is_id = name in names.IDS and name not in names.OUTCOME_WORDS
    return is_id or owners.of(name, guesses[name]) is not None
