"""Finds the column that says when each row happened, and the one that names its request."""

from dataclasses import dataclass

import numpy as np

from xdeepfm.configs.schema import Data, Split
from xdeepfm.pipelines.autoconfig import names
from xdeepfm.pipelines.autoconfig.guess import Guess, are_too_many
from xdeepfm.pipelines.autoconfig.times import DAY, YEAR
from xdeepfm.pipelines.features.cells import Text
from xdeepfm.pipelines.features.times import time_part

_ATTRIBUTE_NAMES = names.Names("birth|sign up|regist|releas|publish|upload|launch|expir|join|last_")
LEAST_GROUPS, LARGEST_GROUP = 20, 1000
SAME_TIME = 2  # seconds


@dataclass
class Grouping:
    """How an id column gathers the sample's rows."""

    name: str
    text: Text
    sizes: np.ndarray

    @classmethod
    def of(cls, name: str, text: Text) -> "Grouping":
        return cls(name, text, np.bincount(text.index + 1, minlength=len(text.values) + 1)[1:])

    def could_be_requests(self) -> bool:
        repeated = float(self.sizes[self.sizes > 1].sum()) / len(self.text.index)
        return (
            len(self.sizes) >= LEAST_GROUPS
            and int(self.sizes.max()) <= LARGEST_GROUP
            and repeated > 0.3
        )

    def is_in_runs(self) -> bool:
        return int(np.count_nonzero(np.diff(self.text.index))) < 1.05 * len(self.sizes)

    def fixes(self, seconds: np.ndarray) -> bool:
        """Whether nearly all rows have the time of their group's others."""
        one = np.zeros(len(self.sizes) + 1)
        one[self.text.index] = seconds
        differing = np.abs(one[self.text.index] - seconds) > SAME_TIME
        return bool(differing.sum() < 0.02 * (len(seconds) - len(self.sizes)))

    def has_one_positive(self, labels: np.ndarray) -> bool:
        positives = np.bincount(self.text.index + 1, labels, len(self.sizes) + 1)[1:]
        return bool((positives == 1).mean() > 0.9)


def assign_roles(guesses: dict[str, Guess], labels: np.ndarray, data: Data) -> dict[str, str]:
    """Sets `data.time` and `data.group`, takes out the features that those rule out, and returns
    comments by key. It sets `data.split` only where the default would leave a split unusable."""
    groupings = [
        grouping
        for name, guess in guesses.items()
        if guess.ids and (grouping := Grouping.of(name, guess.ids)).could_be_requests()
        if guess.numbers is None or not np.nansum(guess.numbers % 1)
    ]
    comments = {}
    times = _event_times(guesses, groupings, labels)
    seconds = guesses[times[0]].seconds if times else None
    requests = _requests(groupings, seconds, labels)
    for grouping, _ in requests:
        guesses[grouping.name].leave_out("it names a request or a session, which never comes again")
    if requests:
        grouping, evidence = requests[0]
        data.group = grouping.name
        comments["group"] = f"{evidence}, so GAUC ranks within each"
    if seconds is None:
        return comments

    if split := _split_by(_group_times(guesses, data.group, seconds)[1], labels):
        comments["split"] = "the log has few distinct times, and each split needs whole ones"
    elif data.group and (split := _split_by(seconds, labels)):
        split.whole_groups = False
        comments["split"] = "the groups last too long to be held out whole"
    else:
        return comments
    data.time, data.time_format, data.split = times[0], guesses[times[0]].time_format, split
    comments["time"] = "the newest rows validate and test"
    if times[1:]:
        comments["time"] += f"; close call: {times[1]!r} could be the time too"
    _keep_recurring_parts(guesses[times[0]], split)
    return comments


def share_moved(guesses: dict[str, Guess], data: Data) -> float:
    """Returns the share of rows in groups that start in one split and go whole to a later one."""
    seconds = guesses[data.time].seconds if data.time else None
    if seconds is None or not data.effective_split.whole_groups:
        return 0.0
    first, last = _group_times(guesses, data.group, seconds)
    shares = [1 - data.split.valid - data.split.test, 1 - data.split.test]
    cuts = np.nanquantile(last, shares, method="higher")
    return float(
        (np.searchsorted(cuts, first, "right") != np.searchsorted(cuts, last, "right")).mean()
    )


def _group_times(
    guesses: dict[str, Guess], group: str | None, seconds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns, for each row, the first and the last time of its group."""
    if group is None or (ids := guesses[group].ids) is None:
        return seconds, seconds
    first, last = np.full((2, len(ids.values) + 1), np.nan)
    np.fmin.at(first, ids.index, seconds)
    np.fmax.at(last, ids.index, seconds)
    is_alone = ids.index < 0
    return np.where(is_alone, seconds, first[ids.index]), np.where(
        is_alone, seconds, last[ids.index]
    )


def _event_times(
    guesses: dict[str, Guess], groupings: list[Grouping], labels: np.ndarray
) -> list[str]:
    """The likeliest first. A film's release or a user's birth is no such time."""
    lasting = [each for each in groupings if each.name in names.LASTING]
    scattered = [
        each
        for each in groupings
        if not each.is_in_runs() and names.request_rank(each.name) is None
    ]
    found = {}
    for name, guess in guesses.items():
        seconds = guess.seconds
        if seconds is None or are_too_many(np.isnan(seconds), labels):
            continue
        known = seconds[~np.isnan(seconds)]
        owners = lasting if (known % DAY).any() else lasting + scattered
        is_attribute = name in _ATTRIBUTE_NAMES or any(o.fixes(seconds) for o in owners)
        if not is_attribute and np.ptp(known) < 25 * YEAR:
            found[name] = len(np.unique(known)), np.median(known)
    return sorted(found, key=found.__getitem__, reverse=True)


def _split_by(seconds: np.ndarray, labels: np.ndarray) -> Split | None:
    """Rows of one time stay together, so a few long times get a whole one for each split."""
    known = ~np.isnan(seconds)
    _, place, counts = np.unique(seconds[known], return_inverse=True, return_counts=True)
    if len(counts) < 3:
        return None
    split, shares = Split(), counts / counts.sum()
    ends = np.cumsum(shares)
    if shares[ends > 0.8].max() > 0.03:
        test = min(max(2, int(np.searchsorted(ends, 0.9, "right"))), len(counts) - 1)
        valid = max(1, min(int(np.searchsorted(ends, 0.8, "right")), test - 1))
        middles = ends - shares / 2  # a cut anywhere within a time falls at its start
        split.test = float(f"{1 - middles[test]:.2g}")
        split.valid = float(f"{middles[test] - middles[valid]:.2g}")
    cuts = np.searchsorted(ends, [1 - split.valid - split.test, 1 - split.test], "right")
    parts = np.searchsorted(cuts, place, "right")
    has_both = all(len(np.unique(labels[known][parts == part])) == 2 for part in range(3))
    return split if has_both else None


def _keep_recurring_parts(guess: Guess, split: Split) -> None:
    """A weekday that training never saw would only be unknown."""
    assert guess.seconds is not None
    seconds = np.sort(guess.seconds[~np.isnan(guess.seconds)])
    early, late = np.split(seconds, [int((1 - split.valid - split.test) * len(seconds))])
    early = early[early < late[0]]
    guess.features = {
        name: feature
        for name, feature in guess.features.items()
        if feature["part"] != "year"
        and np.isin(time_part(late, feature["part"]), time_part(early, feature["part"])).mean()
        > 0.9
    }
    if not guess.features:
        guess.notes = ["it is the time to split by, and spans too little for its parts to recur"]


def _requests(
    groupings: list[Grouping], seconds: np.ndarray | None, labels: np.ndarray
) -> list[tuple[Grouping, str]]:
    """The likeliest first, each with the evidence. A log that is sorted by user has that id in
    runs too, so runs alone are not enough."""
    has_clock = seconds is not None and bool(np.nansum(seconds % DAY))
    found = []
    for each in groupings:
        rank = names.request_rank(each.name)
        shares_time = seconds is not None and each.fixes(seconds)
        if rank is not None:
            found.append((rank, each, "it names each request"))
        elif each.name in names.LASTING:
            continue
        elif shares_time and has_clock and (each.is_in_runs() or each.sizes.mean() < 30):
            found.append((2, each, "close call: its rows share a time, as a request's do"))
        elif each.is_in_runs() and each.has_one_positive(labels):
            found.append((2, each, "close call: its rows come together, with one positive"))
    found.sort(key=lambda entry: (entry[0], -len(entry[1].sizes)))
    return [(each, evidence) for _, each, evidence in found]
