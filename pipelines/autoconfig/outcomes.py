"""Leaves out the columns that are known only after the outcome, by the data and by their names."""

import numpy as np
import pyarrow.compute as pc

from xdeepfm.pipelines.autoconfig import names
from xdeepfm.pipelines.autoconfig.attributes import Owners
from xdeepfm.pipelines.autoconfig.combinations import GIVES_AWAY, leave_out_combinations
from xdeepfm.pipelines.autoconfig.guess import Guess
from xdeepfm.pipelines.evaluation.metrics import auc_of
from xdeepfm.pipelines.evaluation.quality.label_signal import label_signal
from xdeepfm.pipelines.features.cells import Text

SUSPECT = 0.8  # the AUC of a column alone
BY_CHANCE = 1e-6  # the chance of a pattern, below which it counts as a rule
# Of the rows that would break a rule by chance: the share that may, and that may in a close call.
EXCEPTIONS, MANY_EXCEPTIONS = 0.02, 0.1
# A rare event follows an outcome if it has these odds of a positive label, and that outcome
# predicts it among the positive rows with this AUC.
RARE, EVENT_ODDS, EVENT_AUC = 0.25, 3.0, 0.65
_NO = ("0", "false", "no", "n", "f")
_ADD_IT = "Add it if it is known beforehand"


def leave_out_outcomes(guesses: dict[str, Guess], labels: np.ndarray) -> None:
    features = {name: guess for name, guess in guesses.items() if guess.features}
    ids = {name: guess.ids for name, guess in features.items() if guess.ids}
    is_measurable = min(labels.sum(), (~labels).sum()) >= 5
    aucs = {name: _auc_alone(g, labels) if is_measurable else 0.5 for name, g in features.items()}
    for name, guess in features.items():
        if aucs[name] >= GIVES_AWAY:
            guess.leave_out(f"it gives away the label (AUC {aucs[name]:.2f} alone)")
        elif is_measurable and (
            reason := _implication(guess, labels) or _lists_the_clicked(guess, ids, labels)
        ):
            guess.leave_out(reason)

    owners = Owners(guesses)
    for name, guess in features.items():
        if guess.features and (reason := _sign_of_outcome(name, guess, labels)):
            if owner := owners.of(name, guess):
                guess.notes.append(f"like an outcome, but it is the same for each {owner!r}")
            else:
                guess.leave_out(f"close call: {reason}. {_ADD_IT}")
    leave_out_combinations(guesses, labels, aucs, owners)
    _leave_out_later_events(features, labels, owners)
    for name, guess in features.items():
        if guess.features and aucs[name] >= SUSPECT:
            guess.notes.append(f"AUC {aucs[name]:.2f} alone: is it known before the outcome?")


def _auc_alone(guess: Guess, labels: np.ndarray) -> float:
    return max((label_signal(column, labels).auc for column in guess.coded()), default=0.5)


def _implication(guess: Guess, labels: np.ndarray) -> str | None:
    """A purchase implies a click, and so do the time of a click and a long enough play."""
    is_set = _is_set(guess)
    if is_set is None:
        return None
    if _are_all(labels[is_set], labels.mean()) and not is_set.all():
        return "another outcome: it is set only where the label is positive"
    if _is_flag(guess) and _are_all(~labels[~is_set], 1 - labels.mean()):
        return "another outcome: it is set wherever the label is positive"
    if guess.numbers is not None and guess.is_numeric():
        numbers = np.nan_to_num(guess.numbers, nan=-np.inf)
        middle = np.quantile(numbers[labels], 0.5, method="lower")
        if _are_all(labels[numbers >= middle], labels.mean()):
            return f"another outcome: from {middle:g} up, its rows are positive"
    return None


def _sign_of_outcome(name: str, guess: Guess, labels: np.ndarray) -> str | None:
    """Returns evidence that a user's or an item's own column could show too."""
    if (is_set := _is_set(guess)) is None:
        return None
    if (
        (name in names.OUTCOME_WORDS and name not in names.PAST_WORDS)
        or (name in names.OUTCOME_MEASURES and guess.numbers is not None)
        or (name in names.OUTCOME_FLAGS and _is_flag(guess))
    ):
        return "named like an outcome"
    if is_set.mean() < 0.5 and _are_all(labels[is_set], labels.mean(), MANY_EXCEPTIONS):
        return "like an outcome, it is set almost only where the label is positive"
    if _is_flag(guess) and _are_all(~labels[is_set], 1 - labels.mean()):
        return "like a skip, it is set only where the label is negative"
    return None


def _leave_out_later_events(features: dict[str, Guess], labels: np.ndarray, owners: Owners) -> None:
    """A comment follows a long play even where the label does not show that it is an outcome."""
    events = {
        name: is_set
        for name, guess in features.items()
        if guess.features and (is_set := _is_set(guess)) is not None and 0 < is_set.mean() < RARE
    }
    outcomes = [name for name, guess in features.items() if not guess.features]
    for outcome in outcomes:  # which grows
        for name, is_set in events.items():
            guess = features[name]
            follows = guess.features and _follows(is_set, features[outcome], labels)
            if follows and not owners.of(name, guess):
                guess.leave_out(f"close call: it goes with the outcome {outcome!r}. {_ADD_IT}")
                outcomes.append(name)


def _follows(event: np.ndarray, outcome: Guess, labels: np.ndarray) -> bool:
    if (is_set := _is_set(outcome)) is None:
        return False
    if _are_all(is_set[event], is_set.mean()):
        return True
    (neither, only_label), (only_event, both) = (
        np.bincount(2 * event + labels, minlength=4).reshape(2, 2) + 1
    )
    if both * neither < EVENT_ODDS * only_event * only_label:
        return False
    sizes = is_set if outcome.numbers is None else np.nan_to_num(outcome.numbers)
    error = ((1 / both + 1 / only_label) / 12) ** 0.5
    return bool(auc_of(sizes[labels], event[labels]) > max(EVENT_AUC, 0.5 + 4 * error))


def _is_flag(guess: Guess) -> bool:
    """Whether it has two values, of which one may be the missing one."""
    if guess.ids is None:
        return False
    return len(guess.ids.values) == 2 or (len(guess.ids.values) == 1 and guess.ids.index.min() < 0)


def _is_set(guess: Guess) -> np.ndarray | None:
    """Returns the rows in which it is neither missing, nor 0 or false."""
    if guess.seconds is not None:
        return ~np.isnan(guess.seconds)
    if guess.items is not None:
        return None
    if guess.numbers is not None:
        return np.nan_to_num(guess.numbers) != 0
    if guess.ids is not None:
        return guess.ids.spread(~np.isin(pc.utf8_lower(guess.ids.values).to_pylist(), _NO), False)
    return None


def _are_all(hits: np.ndarray, usual: float, exceptions: float = EXCEPTIONS) -> bool:
    """Whether all but a few are true, and too many to be so by chance."""
    misses = len(hits) - hits.sum()
    return bool(misses <= exceptions * len(hits) * (1 - usual) and usual ** len(hits) < BY_CHANCE)


def _lists_the_clicked(guess: Guess, ids: dict[str, Text], labels: np.ndarray) -> str | None:
    """As the list of a slate's clicked items does, once the slate is exploded into rows."""
    if guess.items is None:
        return None
    items, rows = guess.items
    for name, own in ids.items():
        places = pc.index_in(own.values, items.values).fill_null(-2).to_numpy()
        holds = np.zeros(len(labels))
        holds[rows[own.spread(places, -2)[rows] == items.index]] = 1
        if holds.any() and auc_of(holds, labels) >= GIVES_AWAY:
            return (
                f"it gives away the label: it lists the row's {name!r} just where that is positive"
            )
    return None
