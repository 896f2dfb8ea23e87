"""Leaves out what the ranker that wrote the log chose: positions, propensities and scores.

They predict clicks well, but a new ranker does not have them when it scores its candidates.
"""

import numpy as np

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.autoconfig import names
from xdeepfm.pipelines.autoconfig.attributes import Owners, is_constant_within, pairs_within
from xdeepfm.pipelines.autoconfig.guess import Guess, share
from xdeepfm.pipelines.evaluation.metrics import auc_of

NEARLY_ALL = 0.95
LEAST_PAIRS = 50  # of rows of one request
MOST_ACTIONS, MOST_ID_COLUMNS = 1000, 30
_PLACES = r"(?i)^([a-z]{0,8}[ _-]?\d+|top|middle|bottom|left|cent(er|re)|right|first|second|third)$"
_CHOSEN = "the old ranker chose it, so it is unknown when scoring"


def leave_out_ranker_choices(guesses: dict[str, Guess], labels: np.ndarray, data: Data) -> None:
    """Runs once the group and the time are known, since they tell the requests apart."""
    requests, owners = _requests(guesses, data, len(labels)), Owners(guesses)
    features = {name: guess for name, guess in guesses.items() if guess.features and guess.ids}
    positions = {}
    for name, guess in features.items():
        if evidence := _sign_of_position(name, guess, labels, requests, owners):
            guess.leave_out(f"{_CHOSEN}: {evidence}")
            positions[name] = guess

    places = next((each.numbers for each in positions.values() if each.numbers is not None), None)
    order = np.arange(len(labels)) if places is None else np.argsort(places, kind="stable")
    above, below = (order[rows] for rows in pairs_within(requests[order]))
    at_one_position = {name: pairs_within(g.ids.index) for name, g in positions.items() if g.ids}
    actions = {
        name: guess.ids.index + 1
        for name, guess in features.items()
        if guess.ids and 1 < len(guess.ids.values) <= MOST_ACTIONS
        if guess.features and not guess.is_numeric()
    }
    actions = dict(
        sorted(actions.items(), key=lambda item: item[0] not in names.IDS)[:MOST_ID_COLUMNS]
    )
    for name, guess in features.items():
        if not guess.features or guess.numbers is None or guess.ids is None:
            continue
        evidence = _sign_of_score(name, guess.numbers, labels, actions)
        for position, pairs in at_one_position.items():
            if is_constant_within(guess.ids.index, pairs):
                evidence = evidence or f"it follows from {position!r}"
        if (
            guess.is_numeric()
            and _falls(guess.numbers, above, below)
            and not owners.of(name, guess)
        ):
            evidence = evidence or "each request's rows are sorted by it"
        if evidence:
            guess.leave_out(f"{_CHOSEN}: {evidence}")


def _requests(guesses: dict[str, Guess], data: Data, rows: int) -> np.ndarray:
    """Returns a code for each row's request, or else for its time. -1 is for none."""
    if data.group and (ids := guesses[data.group].ids):
        return ids.index
    if data.time and (seconds := guesses[data.time].seconds) is not None:
        return np.where(np.isnan(seconds), -1, np.unique(seconds, return_inverse=True)[1])
    return np.full(rows, -1)


def _sign_of_position(
    name: str, guess: Guess, labels: np.ndarray, requests: np.ndarray, owners: Owners
) -> str | None:
    assert guess.ids is not None
    numbers = guess.numbers
    if numbers is not None and name not in names.IDS and _counts_rows(numbers, requests):
        return "it numbers the rows of each request"
    if name in names.POSITIONS and (numbers is not None or share(guess.ids, _PLACES) > NEARLY_ALL):
        is_items_own = "rank" in names.words_of(name) and owners.of(name, guess)  # a sales rank
        return None if is_items_own else "it is named like a position"
    if name in names.SLOTS:
        first, second = (guess.ids.index[rows] for rows in pairs_within(requests))
        if len(first) >= LEAST_PAIRS and not (first == second).any():
            return "each of a request's rows has another slot"
        if numbers is not None and _falls_with(labels, numbers):
            return "later slots get fewer clicks"
    return None


def _counts_rows(numbers: np.ndarray, requests: np.ndarray) -> bool:
    """Whether nearly every request's rows are 0, 1, 2 and so on, or 1, 2, 3, in any order."""
    start = np.nanmin(numbers)
    if start not in (0, 1) or requests.max() < 0:
        return False
    order = np.argsort(numbers, kind="stable")
    first, second = (order[rows] for rows in pairs_within(requests[order]))
    if len(first) < LEAST_PAIRS or (numbers[second] - numbers[first] == 1).mean() < NEARLY_ALL:
        return False
    return bool((numbers[np.setdiff1d(first, second)] == start).mean() > 0.5)


def _falls_with(labels: np.ndarray, numbers: np.ndarray) -> bool:
    error = ((1 / labels.sum() + 1 / (~labels).sum()) / 12) ** 0.5
    return bool(auc_of(np.nan_to_num(numbers), labels) < 0.5 - 3 * error)


def _falls(numbers: np.ndarray, above: np.ndarray, below: np.ndarray) -> bool:
    """Whether a row nearly always has a smaller number than the one above it."""
    return len(above) >= LEAST_PAIRS and bool((numbers[above] > numbers[below]).mean() > NEARLY_ALL)


def _sign_of_score(
    name: str, numbers: np.ndarray, labels: np.ndarray, actions: dict[str, np.ndarray]
) -> str | None:
    if name in names.RANKER_OUTPUTS:
        return "it is named like a propensity or a model's score"
    if not ((numbers > 0) & (numbers <= 1)).all():
        return None
    for action, codes in actions.items():
        if _is_propensity(numbers, codes):
            return f"it is the chance with which each {action!r} was shown"
    is_named = name in names.PREDICTION_WORDS and name not in names.PAST_WORDS
    return (
        "it is a prediction of the label" if is_named and _is_calibrated(numbers, labels) else None
    )


def _is_propensity(chances: np.ndarray, actions: np.ndarray) -> bool:
    """Weighted by the inverse of a true propensity, each action has as many rows as the log."""
    counts = np.bincount(actions)
    common = counts >= 20
    if common.sum() < 3:
        return False
    weighted = np.log(np.bincount(actions, 1 / chances)[common] / len(actions))
    error, unevenness = np.sqrt(np.square(weighted).mean()), np.log(counts[common]).std()
    return bool(error < min(0.4, unevenness / 2) and abs(np.median(weighted)) < 0.15)


def _is_calibrated(chances: np.ndarray, labels: np.ndarray) -> bool:
    """Whether each quarter of the rows by this number is about as often positive as it says."""
    quarters = np.array_split(np.argsort(chances, kind="stable"), 4)
    expected, found = (np.array([each[q].sum() for q in quarters]) for each in (chances, labels))
    is_close = np.abs(found - expected) < 0.1 * expected + 3 * np.sqrt(expected)
    return bool(is_close.all() and expected[-1] - expected[0] > 10 * np.sqrt(expected[-1]))
