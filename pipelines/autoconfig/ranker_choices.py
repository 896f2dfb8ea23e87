"""Finds what the ranker that wrote the log chose: positions, propensities and scores.

They predict clicks well, but a new ranker does not have them when it scores its candidates, so
none is a feature. The position becomes `data.position`.
"""

import enum
from collections.abc import Collection

import numpy as np

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.autoconfig.profiles import (
    ID_NAMES,
    PAST_WORDS,
    POSITION_NAMES,
    PREDICTION_WORDS,
    RANKER_OUTPUT_NAMES,
    SLOT_NAMES,
    ColumnProfile,
    Profiles,
    share_matching,
)
from xdeepfm.pipelines.autoconfig.roles import (
    MAX_ID_COLUMNS,
    EntityIds,
    RowPairs,
    is_constant_within,
    pairs_within,
)
from xdeepfm.pipelines.evaluation.metrics import auc_of

MAX_ACTIONS = 1000  # the most distinct items for which a propensity can be recognised
MIN_PAIRS = 50  # the fewest pairs of rows within requests from which anything is concluded
NEARLY_ALL = 0.95
_NUMBERED_PLACE = r"(?i)^[a-z]{0,8}[ _-]?\d+$"
_PLACE_WORDS = r"(?i)^(top|middle|bottom|left|cent(er|re)|right|first|second|third)$"
_CHOSEN_BY_RANKER = "the old ranker chose it, so it is unknown when scoring"


class _PositionSign(enum.Enum):
    """The kinds of evidence that a column is the position in a slate, the strongest first."""

    NUMBERS_ROWS = "it numbers the rows of each request"
    DIFFERS = "each of a request's rows has another one"
    FEWER_CLICKS = "close call: it is named like a position, and later ones get fewer clicks"
    PLACES = "close call: it is named like a position, and holds places on a page"
    NAME_ONLY = (
        "close call: only its name suggests a position in a slate. Run init with "
        "data.position={name} if it is one, or with data.position=null to make it a feature"
    )


def leave_out_ranker_choices(
    profiles: Profiles, labels: np.ndarray, data: Data, declared: Collection[str]
) -> dict[str, str]:
    """Leaves out positions, propensities and scores, sets `data.position`, and returns its comment.

    `assign_time_and_group` must have run.
    """
    requests, entities = _request_codes(profiles, data, len(labels)), EntityIds(profiles)
    scalars = {name: each for name, each in profiles.items() if each.features and each.ids}
    found = {
        name: sign
        for name, profile in scalars.items()
        if not profile.join and not ("data.position" in declared and not data.position)
        if (sign := _position_sign(name, profile, labels, requests, entities))
    }
    comments = {}
    for name in sorted(found, key=lambda name: list(_PositionSign).index(found[name])):
        if found[name] is _PositionSign.NAME_ONLY:
            profiles[name].leave_out(found[name].value.format(name=name))
            continue
        profiles[name].leave_out(f"{_CHOSEN_BY_RANKER}: {found[name].value}")
        if not data.position:
            data.position = name
            comments["position"] = f"{found[name].value}; scoring does not need it"
    if data.position:
        profiles[data.position].leave_out(f"{_CHOSEN_BY_RANKER}: it is data.position")
    for profile in profiles.values():
        if profile.join and data.position in (data.joins[profile.join].key or []):
            profile.leave_out(f"{_CHOSEN_BY_RANKER}: it follows from {data.position!r}")
    positions = {name: profiles[name] for name in filter(None, [data.position, *found])}

    numbered = (each.numbers for each in positions.values() if each.numbers is not None)
    neighbours = _pairs_in_order(requests, next(numbered, np.arange(len(labels))))
    at_same_position = {
        name: pairs_within(each.ids.index) for name, each in positions.items() if each.ids
    }
    actions = _action_columns(scalars)
    for name, profile in scalars.items():
        if not profile.features or profile.numbers is None or profile.ids is None:
            continue
        evidence = _score_evidence(name, profile.numbers, labels, actions)
        for position, pairs in at_same_position.items():
            if is_constant_within(profile.ids.index, pairs):
                evidence = evidence or f"it follows from {position!r}"
        if (
            profile.is_numeric()
            and _decreases_within(profile.numbers, neighbours)
            and not entities.described_by(name, profile)
        ):
            evidence = evidence or "each request's rows are sorted by it"
        if evidence:
            profile.leave_out(f"{_CHOSEN_BY_RANKER}: {evidence}")
    return comments


def _pairs_in_order(groups: np.ndarray, keys: np.ndarray) -> RowPairs:
    """Pairs each row with the next row of its group, in the order of the keys."""
    order = np.argsort(keys, kind="stable")
    first, second = pairs_within(groups[order])
    return order[first], order[second]


def _request_codes(profiles: Profiles, data: Data, rows: int) -> np.ndarray:
    """Returns a code for each row's request, or else for its time. A row with neither gets -1."""
    if data.group and (ids := profiles[data.group].ids):
        return ids.index
    if data.time and (seconds := profiles[data.time].seconds) is not None:
        return np.where(np.isnan(seconds), -1, np.unique(seconds, return_inverse=True)[1])
    return np.full(rows, -1)


def _action_columns(profiles: Profiles) -> dict[str, np.ndarray]:
    """Returns the codes of the columns that could identify the item which the ranker showed."""
    codes = {
        name: profile.ids.index + 1
        for name, profile in profiles.items()
        if profile.ids and 1 < len(profile.ids.values) <= MAX_ACTIONS
        if profile.features and not profile.is_numeric()
    }
    likeliest = sorted(codes, key=lambda name: name not in ID_NAMES)[:MAX_ID_COLUMNS]
    return {name: codes[name] for name in likeliest}


def _position_sign(
    name: str, profile: ColumnProfile, labels: np.ndarray, requests: np.ndarray, entities: EntityIds
) -> _PositionSign | None:
    """A name is not enough, since a `position` may be a job title, and a `rank` one in sales."""
    ids, numbers = profile.ids, profile.numbers
    assert ids is not None
    if numbers is not None and name not in ID_NAMES and _enumerates_rows(numbers, requests):
        return _PositionSign.NUMBERS_ROWS
    if name not in POSITION_NAMES and name not in SLOT_NAMES:
        return None
    pairs = pairs_within(requests)
    if entities.described_by(name, profile) or is_constant_within(ids.index, pairs):
        return None
    is_place = share_matching(ids, _PLACE_WORDS) > NEARLY_ALL
    is_numbered = numbers is not None or share_matching(ids, _NUMBERED_PLACE) > NEARLY_ALL
    if name in POSITION_NAMES and not (is_place or is_numbered):
        return None
    first, second = (ids.index[rows] for rows in pairs)
    by_chance = len(first) * np.square(np.bincount(ids.index + 1) / len(ids.index)).sum()
    if by_chance >= 10 and (first == second).sum() <= 0.1 * by_chance:
        return _PositionSign.DIFFERS
    if numbers is not None and _label_rate_falls_with(numbers, labels):
        return _PositionSign.FEWER_CLICKS
    if name not in POSITION_NAMES:
        return None
    return _PositionSign.PLACES if is_place else _PositionSign.NAME_ONLY


def _enumerates_rows(numbers: np.ndarray, requests: np.ndarray) -> bool:
    """Returns whether nearly every request's rows are 0, 1, 2... or 1, 2, 3..., in any order."""
    start = np.nanmin(numbers)
    if start not in (0, 1) or requests.max() < 0:
        return False
    first, second = _pairs_in_order(requests, numbers)
    if len(first) < MIN_PAIRS or (numbers[second] - numbers[first] == 1).mean() < NEARLY_ALL:
        return False
    return bool((numbers[np.setdiff1d(first, second)] == start).mean() > 0.5)


def _label_rate_falls_with(numbers: np.ndarray, labels: np.ndarray) -> bool:
    standard_error = ((1 / labels.sum() + 1 / (~labels).sum()) / 12) ** 0.5
    return bool(auc_of(np.nan_to_num(numbers), labels) < 0.5 - 3 * standard_error)


def _decreases_within(numbers: np.ndarray, pairs: RowPairs) -> bool:
    """Returns whether the second row of a pair nearly always has the smaller number."""
    first, second = pairs
    return len(first) >= MIN_PAIRS and bool((numbers[first] > numbers[second]).mean() > NEARLY_ALL)


def _score_evidence(
    name: str, numbers: np.ndarray, labels: np.ndarray, actions: dict[str, np.ndarray]
) -> str | None:
    if name in RANKER_OUTPUT_NAMES:
        return "it is named like a propensity or a model's score"
    if not ((numbers > 0) & (numbers <= 1)).all():
        return None
    for action, codes in actions.items():
        if _is_propensity(numbers, codes):
            return f"it is the chance with which each {action!r} was shown"
    if name in PREDICTION_WORDS and name not in PAST_WORDS and _is_calibrated(numbers, labels):
        return "it is a prediction of the label"
    return None


def _is_propensity(probabilities: np.ndarray, actions: np.ndarray) -> bool:
    """Returns whether inverse weighting gives each action as many rows as the whole log has."""
    counts = np.bincount(actions)
    common = counts >= 20
    if common.sum() < 3:
        return False
    log_ratios = np.log(np.bincount(actions, 1 / probabilities)[common] / len(actions))
    error, unevenness = np.sqrt(np.square(log_ratios).mean()), np.log(counts[common]).std()
    return bool(error < min(0.4, unevenness / 2) and abs(np.median(log_ratios)) < 0.15)


def _is_calibrated(probabilities: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether each quartile of the rows is about as often positive as predicted."""
    quartiles = np.array_split(np.argsort(probabilities, kind="stable"), 4)
    expected = np.array([probabilities[rows].sum() for rows in quartiles])
    observed = np.array([labels[rows].sum() for rows in quartiles])
    is_close = np.abs(observed - expected) < 0.1 * expected + 3 * np.sqrt(expected)
    return bool(is_close.all() and expected[-1] - expected[0] > 10 * np.sqrt(expected[-1]))
