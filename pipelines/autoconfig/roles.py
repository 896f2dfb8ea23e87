"""Finds the log's event time, its request id, and the ids of its users and items."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data, Split
from xdeepfm.pipelines.autoconfig.profiles import (
    DAY,
    ENTITY_ID_NAMES,
    ID_NAMES,
    OUTCOME_MEASURE_NAMES,
    YEAR,
    ColumnProfile,
    NamePattern,
    Profiles,
    rejects_too_many,
    request_name_rank,
)
from xdeepfm.pipelines.features.cells import Text
from xdeepfm.pipelines.features.times import time_part

MIN_GROUPS, MAX_GROUP_ROWS = 20, 1000
SAME_TIME_SECONDS = 2
MIN_ENTITY_IDS = 20
MAX_ID_COLUMNS = 30  # the most id columns against which each other column is tested
_ATTRIBUTE_TIME_NAMES = NamePattern(
    "birth|sign up|regist|releas|publish|upload|launch|expir|join|last_"
)
_RANKING_ADVICE = "to train for that, try train.ranking_loss=1 train.monitor=gauc"

RowPairs = tuple[np.ndarray, np.ndarray]  # the first row of each pair, and the second


@dataclass
class _Grouping:
    """The groups into which an id column divides the sample's rows."""

    name: str
    ids: Text
    sizes: np.ndarray

    @classmethod
    def of(cls, name: str, ids: Text) -> "_Grouping":
        return cls(name, ids, np.bincount(ids.index + 1, minlength=len(ids.values) + 1)[1:])

    def could_be_requests(self) -> bool:
        repeated_share = float(self.sizes[self.sizes > 1].sum()) / len(self.ids.index)
        return (
            len(self.sizes) >= MIN_GROUPS
            and int(self.sizes.max()) <= MAX_GROUP_ROWS
            and repeated_share > 0.3
        )

    def is_contiguous(self) -> bool:
        return int(np.count_nonzero(np.diff(self.ids.index))) < 1.05 * len(self.sizes)

    def shares_time(self, seconds: np.ndarray) -> bool:
        """Returns whether nearly every row has the same time as the others in its group."""
        group_time = np.zeros(len(self.sizes) + 1)
        group_time[self.ids.index] = seconds
        differs = np.abs(group_time[self.ids.index] - seconds) > SAME_TIME_SECONDS
        return bool(differs.sum() < 0.02 * (len(seconds) - len(self.sizes)))

    def has_one_positive_each(self, labels: np.ndarray) -> bool:
        positives = np.bincount(self.ids.index + 1, labels, len(self.sizes) + 1)[1:]
        return bool((positives == 1).mean() > 0.9)


class EntityIds:
    """The id columns of users and items, whose attributes are known before any outcome."""

    def __init__(self, profiles: Profiles) -> None:
        ids = {
            name: profile.ids
            for name, profile in profiles.items()
            if profile.ids and profile.is_categorical(name) and _is_entity_id(name, profile.ids)
        }
        likeliest = sorted(ids, key=lambda name: name not in ID_NAMES)[:MAX_ID_COLUMNS]
        self._pairs = {name: pairs_within(ids[name].index) for name in likeliest}

    def described_by(self, name: str, profile: ColumnProfile) -> str | None:
        """Returns an id column for each of whose values this column is constant, if any."""
        for entity, pairs in self._pairs.items():
            if entity != name and profile.ids and is_constant_within(profile.ids.index, pairs):
                return entity
        return None


def _is_entity_id(name: str, ids: Text) -> bool:
    if len(ids.values) < MIN_ENTITY_IDS:
        return False
    if request_name_rank(name) is not None or name in OUTCOME_MEASURE_NAMES:
        return False
    if np.bincount(ids.index + 1).max() > len(ids.index) / 2:  # like a duration that is mostly 0
        return False
    return name in ENTITY_ID_NAMES or not _Grouping.of(name, ids).is_contiguous()


def pairs_within(groups: np.ndarray) -> RowPairs:
    """Pairs each row with the next row of its group. A group of -1 means none."""
    order = np.argsort(groups, kind="stable")
    is_pair = (np.diff(groups[order]) == 0) & (groups[order[1:]] >= 0)
    return order[:-1][is_pair], order[1:][is_pair]


def is_constant_within(codes: np.ndarray, pairs: RowPairs) -> bool:
    """Returns whether the rows of a pair almost never differ, where many would by chance."""
    first, second = pairs
    by_chance = len(first) * (1 - np.square(np.bincount(codes + 1) / len(codes)).sum())
    return bool(by_chance >= 10 and (codes[first] != codes[second]).sum() <= 0.02 * by_chance)


def assign_time_and_group(
    profiles: Profiles, labels: np.ndarray, data: Data, declared: Collection[str]
) -> dict[str, str]:
    """Sets `data.time` and `data.group`, and leaves out the features that those rule out.

    It changes `data.split` only if the default would leave a split unusable. Returns the comments
    for the keys that it sets. The keys in `declared` keep the user's values.
    """
    groupings = [
        grouping
        for name, profile in profiles.items()
        if profile.ids and (grouping := _Grouping.of(name, profile.ids)).could_be_requests()
        if profile.numbers is None or not np.nansum(profile.numbers % 1)
    ]
    comments = {}
    times = _event_time_columns(profiles, groupings, labels)
    if "data.time" in declared:
        times = [data.time] if data.time else []
    seconds = profiles[times[0]].seconds if times else None
    requests = _request_columns(groupings, seconds, labels)
    for name, _ in requests:
        profiles[name].leave_out("it names a request or a session, which never comes again")
    if data.group and data.group not in ENTITY_ID_NAMES:  # a user's id recurs, and stays a feature
        profiles[data.group].leave_out("it is data.group")
    elif requests and "data.group" not in declared:
        data.group, evidence = requests[0]
        comments["group"] = f"{evidence}, so GAUC ranks within each; {_RANKING_ADVICE}"
    if seconds is None:
        return comments

    _, group_ends = _group_time_ranges(profiles, data.group, seconds)
    if split := _split_by_time(group_ends, labels):
        comments["split"] = "the log has few distinct times, and each split needs whole ones"
    elif data.group and (split := _split_by_time(seconds, labels)):
        split.whole_groups = False
        comments["split"] = "the groups last too long to be held out whole"
    elif data.time:
        raise UserError(f"data.time: no split by {data.time!r} gives each part both classes.")
    else:
        return comments
    data.time, data.time_format, data.split = times[0], profiles[times[0]].time_format, split
    comments["time"] = "the newest rows validate and test"
    if times[1:]:
        comments["time"] += f"; close call: {times[1]!r} could be the time too"
    _keep_recurring_time_parts(profiles[times[0]], split)
    return comments


def share_in_straddling_groups(profiles: Profiles, data: Data) -> float:
    """Returns the share of rows in groups that start in one split and go whole to a later one."""
    seconds = profiles[data.time].seconds if data.time else None
    if seconds is None or not data.effective_split.whole_groups:
        return 0.0
    starts, ends = _group_time_ranges(profiles, data.group, seconds)
    cuts = np.nanquantile(ends, _split_boundaries(data.split), method="higher")
    straddles = np.searchsorted(cuts, starts, "right") != np.searchsorted(cuts, ends, "right")
    return float(straddles.mean())


def _split_boundaries(split: Split) -> list[float]:
    """Returns the shares of the rows that come before validation and before test."""
    return [1 - split.valid - split.test, 1 - split.test]


def _group_time_ranges(
    profiles: Profiles, group: str | None, seconds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each row, the first and the last time in its group."""
    if group is None or (ids := profiles[group].ids) is None:
        return seconds, seconds
    first, last = np.full((2, len(ids.values) + 1), np.nan)
    np.fmin.at(first, ids.index, seconds)
    np.fmax.at(last, ids.index, seconds)
    alone = ids.index < 0
    return np.where(alone, seconds, first[ids.index]), np.where(alone, seconds, last[ids.index])


def _event_time_columns(
    profiles: Profiles, groupings: list[_Grouping], labels: np.ndarray
) -> list[str]:
    """Returns the columns that could say when each row happened, the likeliest first.

    A time that is an attribute, such as a film's release or a user's birth, is not among them.
    """
    entities = [each for each in groupings if each.name in ENTITY_ID_NAMES]
    scattered = [
        each
        for each in groupings
        if not each.is_contiguous() and request_name_rank(each.name) is None
    ]
    likelihoods = {}
    for name, profile in profiles.items():
        seconds = profile.seconds
        if seconds is None or rejects_too_many(np.isnan(seconds), labels):
            continue
        known = seconds[~np.isnan(seconds)]
        owners = entities if (known % DAY).any() else entities + scattered
        is_attribute = name in _ATTRIBUTE_TIME_NAMES or any(
            owner.shares_time(seconds) for owner in owners
        )
        if not is_attribute and np.ptp(known) < 25 * YEAR:
            likelihoods[name] = len(np.unique(known)), np.median(known)
    return sorted(likelihoods, key=likelihoods.__getitem__, reverse=True)


def _split_by_time(seconds: np.ndarray, labels: np.ndarray) -> Split | None:
    """Returns shares with which each split gets both classes, or None if it finds none.

    Rows with the same time stay together. So if there are few distinct times, the shares are moved
    until validation and test each get a whole one.
    """
    known = ~np.isnan(seconds)
    _, ranks, counts = np.unique(seconds[known], return_inverse=True, return_counts=True)
    if len(counts) < 3:
        return None
    split, shares = Split(), counts / counts.sum()
    ends = np.cumsum(shares)
    if shares[ends > 0.8].max() > 0.03:
        test = min(max(2, int(np.searchsorted(ends, 0.9, "right"))), len(counts) - 1)
        valid = max(1, min(int(np.searchsorted(ends, 0.8, "right")), test - 1))
        middles = ends - shares / 2  # a cut anywhere within a time falls at that time's start
        split.test = float(f"{1 - middles[test]:.2g}")
        split.valid = float(f"{middles[test] - middles[valid]:.2g}")
    cuts = np.searchsorted(ends, _split_boundaries(split), "right")
    parts = np.searchsorted(cuts, ranks, "right")
    have_both_classes = all(len(np.unique(labels[known][parts == part])) == 2 for part in range(3))
    return split if have_both_classes else None


def _keep_recurring_time_parts(profile: ColumnProfile, split: Split) -> None:
    """Drops a part of the event time, such as the weekday, if training misses its later values."""
    assert profile.seconds is not None
    seconds = np.sort(profile.seconds[~np.isnan(profile.seconds)])
    early, late = np.split(seconds, [int(_split_boundaries(split)[0] * len(seconds))])
    early = early[early < late[0]]

    def recurs(part: str) -> bool:
        return (
            part != "year" and np.isin(time_part(late, part), time_part(early, part)).mean() > 0.9
        )

    profile.features = {
        name: feature for name, feature in profile.features.items() if recurs(feature["part"])
    }
    if not profile.features:
        profile.notes = ["it is the time to split by, and spans too little for its parts to recur"]


def _request_columns(
    groupings: list[_Grouping], seconds: np.ndarray | None, labels: np.ndarray
) -> list[tuple[str, str]]:
    """Returns each column that identifies requests, with the evidence, the likeliest first.

    Contiguous rows alone are not enough, since a log that is sorted by user has those too.
    """
    has_time_of_day = seconds is not None and bool(np.nansum(seconds % DAY))
    found = []
    for each in groupings:
        rank = request_name_rank(each.name)
        shares_time = seconds is not None and each.shares_time(seconds)
        if rank is not None:
            found.append((rank, each, "it names each request"))
        elif each.name in ENTITY_ID_NAMES:
            continue
        elif shares_time and has_time_of_day and (each.is_contiguous() or each.sizes.mean() < 30):
            found.append((2, each, "close call: its rows share a time, as a request's do"))
        elif each.is_contiguous() and each.has_one_positive_each(labels):
            found.append((2, each, "close call: its rows come together, with one positive"))
    found.sort(key=lambda entry: (entry[0], -len(entry[1].sizes)))
    return [(each.name, evidence) for _, each, evidence in found]
