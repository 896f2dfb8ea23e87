"""Leaves out the columns that leak the label, or that are known only after the outcome.

A column can leak alone, or only together with one or two others. A play time and a video's length
leak by their ratio, a counter before and after by their difference, and the shown item and the
chosen one by being equal. Each set of columns is screened on a few rows of each class, and the few
sets that pass are measured on the whole sample.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from xdeepfm.pipelines.autoconfig.profiles import (
    ID_NAMES,
    OUTCOME_FLAG_NAMES,
    OUTCOME_MEASURE_NAMES,
    OUTCOME_TOTAL_NAMES,
    OUTCOME_WORDS,
    PAST_WORDS,
    ColumnProfile,
    Profiles,
)
from xdeepfm.pipelines.autoconfig.roles import EntityIds
from xdeepfm.pipelines.evaluation.metrics import auc_of
from xdeepfm.pipelines.evaluation.quality.label_signal import (
    CodedColumn,
    column_signal,
    held_out_effects,
    random_half,
)
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.features.cells import Text

LEAK_AUC, SUSPICIOUS_AUC = 0.98, 0.8
# A further task may be easy, as marital status is given age, and every task would lose the column.
TASK_LEAK_AUC = 0.995
MAX_P_VALUE = 1e-6  # a pattern counts as a rule if it is less likely than this to be chance
# A rule tolerates this share of the exceptions that chance would give, and more in a close call.
MAX_EXCEPTIONS, MAX_EXCEPTIONS_IN_CLOSE_CALL = 0.02, 0.1
# An event that is set in under this share of the rows follows an outcome if it has this odds ratio
# with the label, and the outcome predicts the event among the positive rows with this AUC.
RARE_EVENT_SHARE, MIN_EVENT_ODDS_RATIO, MIN_EVENT_AUC = 0.25, 3.0, 0.65

MIN_ERROR_REDUCTION = 5  # a leaking set misorders this many times fewer pairs than any subset
MIN_CLASS_ROWS, SCREENED_CLASS_ROWS = 30, 4000
SCREENING_AUC, SCREENING_ERROR_REDUCTION = 0.9, 4  # lower bars, since few rows reveal less
MAX_COLUMNS_BY_SET_SIZE = {2: 80, 3: 24}  # sets are drawn from this many of the strongest columns
MIN_GROUPS_FOR_TOTALS = 50

_FALSE_VALUES = ("0", "false", "no", "n", "f")
_ADVICE = "Add it if it is known beforehand"

ColumnSet = tuple[str, ...]


def leave_out_leaks(profiles: Profiles, labels: np.ndarray, tasks: dict[str, np.ndarray]) -> None:
    """Checks the columns against the main label, and then against each other task's label."""
    outcomes = {name: ColumnProfile(numbers=values) for name, values in tasks.items()}
    _leave_out_leaks_of(labels, profiles, outcomes, is_main=True)
    for task, values in tasks.items():
        has_label = ~np.isnan(values)
        known = values[has_label]
        median = np.median(known)  # a regression's label is split into two classes there
        classes = known > median if known.max() > median else known == median
        copies = {name: each.in_rows(has_label) for name, each in profiles.items() if each.features}
        _leave_out_leaks_of(classes, copies, {}, is_main=False)
        for name, copy in copies.items():
            notes = [
                f"for {task!r}, {note}" for note in copy.notes if note not in profiles[name].notes
            ]
            if copy.features:
                profiles[name].notes += notes[:1]
            else:
                profiles[name].leave_out(f"for {task!r}, {copy.notes[0]}")


def leave_out_totals(
    profiles: Profiles, table_rows: np.ndarray, labels: Iterable[np.ndarray]
) -> None:
    """Leaves out a side table's statistics of the log's own labels, such as an item's click rate.

    `profiles` are the table's columns, and `table_rows` is the row that each log row is joined to.
    """
    numeric = {
        name: each for name, each in profiles.items() if each.features and each.numbers is not None
    }
    totals = [
        name
        for values in labels
        for name, each in numeric.items()
        if each.numbers is not None and _has_seen_labels(each.numbers, table_rows, values)
    ]
    for name, profile in numeric.items():
        if name in totals:
            profile.leave_out(
                "it was computed from these rows' labels; an aggregate would not leak"
            )
        elif name in OUTCOME_TOTAL_NAMES and totals:
            profile.leave_out(
                f"close call: it is a total of outcomes, like {totals[0]!r}. {_ADVICE}"
            )
        elif name in OUTCOME_TOTAL_NAMES:
            profile.notes.append("a total of outcomes: was it counted before the log's rows?")
        elif totals and profile.is_numeric():
            profile.notes.append(f"it shares a table with {totals[0]!r}: is it known beforehand?")


def _has_seen_labels(numbers: np.ndarray, groups: np.ndarray, labels: np.ndarray) -> bool:
    """Returns whether a number explains each group's mean label better than the true rate could.

    Even the true rate misses a group's mean by the sampling error. Only a rate or a count that was
    computed from the same labels misses it by far less.
    """
    usable = (groups >= 0) & np.isfinite(numbers) & ~np.isnan(labels)
    _, first, codes, sizes = np.unique(groups[usable], True, True, True)
    sums, squares = (np.bincount(codes, labels[usable] ** power) for power in (1, 2))
    kept = sizes > 1
    sizes, means, numbers = sizes[kept], (sums / sizes)[kept], numbers[usable][first][kept]
    variances = (squares[kept] - sizes * means**2) / (sizes - 1)
    # A few groups may hold nearly all the variance, and then count as a few.
    if variances.sum() ** 2 <= MIN_GROUPS_FOR_TOTALS * np.square(variances).sum():
        return False
    weights = np.sqrt(sizes)

    def error(*terms: np.ndarray) -> float:
        design = np.stack([np.ones(len(sizes)), 1 / sizes, *terms], 1) * weights[:, None]
        fitted = design @ np.linalg.lstsq(design, weights * means)[0]
        return float(np.square(fitted - weights * means).sum() / variances.sum())

    # Where each slate has one click, the means vary less than sampling would make them.
    return error(numbers, numbers / sizes) + 0.01 < 0.5 * min(1, error())


def _leave_out_leaks_of(
    labels: np.ndarray, profiles: Profiles, outcomes: Profiles, is_main: bool
) -> None:
    candidates = {name: profile for name, profile in profiles.items() if profile.features}
    aucs, leak_auc = dict.fromkeys(candidates, 0.5), LEAK_AUC if is_main else TASK_LEAK_AUC
    entities = EntityIds(profiles)
    if min(labels.sum(), (~labels).sum()) >= 5:
        ids = {name: profile.ids for name, profile in candidates.items() if profile.ids}
        for name, profile in candidates.items():
            aucs[name] = column_signal(profile.codings(), labels).auc
            if aucs[name] >= leak_auc:
                profile.leave_out(f"it gives away the label (AUC {aucs[name]:.2f} alone)")
                continue
            reason = _implies_label(profile, labels) or _lists_clicked_items(profile, ids, labels)
            # An attribute may be a further task's precondition, as signing in is for a like.
            if reason and (is_main or not entities.described_by(name, profile)):
                profile.leave_out(reason)

    entities = EntityIds(profiles)  # without any id that has just been left out
    for name, profile in candidates.items():
        if profile.features and (reason := _weak_outcome_evidence(name, profile, labels)):
            if entity := entities.described_by(name, profile):
                profile.notes.append(f"like an outcome, but it is the same for each {entity!r}")
            else:
                profile.leave_out(f"close call: {reason}. {_ADVICE}")
    _leave_out_leaking_sets(profiles, labels, aucs, entities, leak_auc)
    _leave_out_later_events(outcomes | candidates, labels, entities)
    for name, profile in candidates.items():
        if profile.features and aucs[name] >= SUSPICIOUS_AUC:
            profile.notes.append(f"AUC {aucs[name]:.2f} alone: is it known before the outcome?")


def _implies_label(profile: ColumnProfile, labels: np.ndarray) -> str | None:
    """Recognises an outcome that implies a click, such as a purchase or a long enough play."""
    is_set = _rows_where_set(profile)
    if is_set is None:
        return None
    if _nearly_all(labels[is_set], labels.mean()) and not is_set.all():
        return "another outcome: it is set only where the label is positive"
    if _is_flag(profile) and _nearly_all(~labels[~is_set], 1 - labels.mean()):
        return "another outcome: it is set wherever the label is positive"
    if profile.numbers is not None and profile.is_numeric():
        numbers = np.nan_to_num(profile.numbers, nan=-np.inf)
        median = np.quantile(numbers[labels], 0.5, method="lower")
        if _nearly_all(labels[numbers >= median], labels.mean()):
            return f"another outcome: from {median:g} up, its rows are positive"
    return None


def _lists_clicked_items(
    profile: ColumnProfile, id_columns: dict[str, Text], labels: np.ndarray
) -> str | None:
    """Recognises the list of a slate's clicked items, after the slate was exploded into rows."""
    if profile.items is None:
        return None
    items, rows = profile.items
    for name, ids in id_columns.items():
        as_items = pc.index_in(ids.values, items.values).fill_null(-2).to_numpy()
        is_listed = np.zeros(len(labels))
        is_listed[rows[ids.spread(as_items, -2)[rows] == items.index]] = 1
        if is_listed.any() and auc_of(is_listed, labels) >= LEAK_AUC:
            return (
                f"it gives away the label: it lists the row's {name!r} just where that is positive"
            )
    return None


def _weak_outcome_evidence(name: str, profile: ColumnProfile, labels: np.ndarray) -> str | None:
    """Returns evidence of an outcome that an attribute of a user or an item could show too."""
    if (is_set := _rows_where_set(profile)) is None:
        return None
    if (
        (name in OUTCOME_WORDS and name not in PAST_WORDS)
        or (name in OUTCOME_MEASURE_NAMES and profile.numbers is not None)
        or (name in OUTCOME_FLAG_NAMES and _is_flag(profile))
    ):
        return "named like an outcome"
    label_rate = labels.mean()
    if is_set.mean() < 0.5 and _nearly_all(
        labels[is_set], label_rate, MAX_EXCEPTIONS_IN_CLOSE_CALL
    ):
        return "like an outcome, it is set almost only where the label is positive"
    if _is_flag(profile) and _nearly_all(~labels[is_set], 1 - label_rate):
        return "like a skip, it is set only where the label is negative"
    return None


def _leave_out_later_events(profiles: Profiles, labels: np.ndarray, entities: EntityIds) -> None:
    """Leaves out rare events that follow a known outcome, as a comment follows a long play."""
    events = {
        name: is_set
        for name, profile in profiles.items()
        if profile.features and (is_set := _rows_where_set(profile)) is not None
        if 0 < is_set.mean() < RARE_EVENT_SHARE
    }
    outcomes = [name for name, profile in profiles.items() if not profile.features]
    for outcome in outcomes:  # the list grows, since an event may follow another event
        for name, is_set in events.items():
            profile = profiles[name]
            follows = profile.features and _follows(is_set, profiles[outcome], labels)
            if follows and not entities.described_by(name, profile):
                profile.leave_out(f"close call: it goes with the outcome {outcome!r}. {_ADVICE}")
                outcomes.append(name)


def _follows(event: np.ndarray, outcome: ColumnProfile, labels: np.ndarray) -> bool:
    if (is_set := _rows_where_set(outcome)) is None:
        return False
    if _nearly_all(is_set[event], is_set.mean()):
        return True
    (neither, only_label), (only_event, both) = (
        np.bincount(2 * event + labels, minlength=4).reshape(2, 2) + 1
    )
    if both * neither < MIN_EVENT_ODDS_RATIO * only_event * only_label:
        return False
    magnitudes = is_set if outcome.numbers is None else np.nan_to_num(outcome.numbers)
    standard_error = ((1 / both + 1 / only_label) / 12) ** 0.5
    auc = auc_of(magnitudes[labels], event[labels])
    return bool(auc > max(MIN_EVENT_AUC, 0.5 + 4 * standard_error))


def _is_flag(profile: ColumnProfile) -> bool:
    """Returns whether the column has two values, of which one may be the missing value."""
    if (ids := profile.ids) is None:
        return False
    return len(ids.values) == 2 or (len(ids.values) == 1 and ids.index.min() < 0)


def _rows_where_set(profile: ColumnProfile) -> np.ndarray | None:
    """Returns a mask of the rows in which a scalar column is neither missing, 0 nor false."""
    if profile.seconds is not None:
        return ~np.isnan(profile.seconds)
    if profile.items is not None:
        return None
    if profile.numbers is not None:
        return np.nan_to_num(profile.numbers) != 0
    if (ids := profile.ids) is not None:
        return ids.spread(~np.isin(pc.utf8_lower(ids.values).to_pylist(), _FALSE_VALUES), False)
    return None


def _nearly_all(hits: np.ndarray, base_rate: float, exceptions: float = MAX_EXCEPTIONS) -> bool:
    """Returns whether all but a few are true, and they are too many for that to be chance."""
    misses = len(hits) - hits.sum()
    is_significant = base_rate ** len(hits) < MAX_P_VALUE
    return bool(misses <= exceptions * len(hits) * (1 - base_rate) and is_significant)


@dataclass(frozen=True)
class _Operand:
    """A column in each form in which it can be combined with others."""

    codes: np.ndarray
    hashes: np.ndarray | None  # a missing id has 0
    numbers: np.ndarray | None
    logs: np.ndarray | None

    @classmethod
    def of(cls, profile: ColumnProfile) -> "_Operand":
        numbers = profile.numbers if profile.seconds is None else profile.seconds
        ids, logs = profile.ids, None
        hashes = None if ids is None else ids.spread(hashing.hash_text(ids.values), 0)
        if numbers is not None and (ids is None or profile.is_numeric()):
            codes = CodedColumn.of_numbers(numbers).codes
        else:
            assert ids is not None
            codes = ids.index.astype(np.int64) + 1
        if numbers is not None:
            numbers = np.nan_to_num(numbers).clip(-1e30, 1e30)
            logs = np.log(numbers + 1e-9) if numbers.min() >= 0 else None
        return cls(codes, hashes, numbers, logs)

    def take(self, rows: np.ndarray) -> "_Operand":
        forms = self.hashes, self.numbers, self.logs
        return _Operand(self.codes[rows], *(None if form is None else form[rows] for form in forms))


def _leave_out_leaking_sets(
    profiles: Profiles,
    labels: np.ndarray,
    single_aucs: dict[str, float],
    entities: EntityIds,
    leak_auc: float,
) -> None:
    """Leaves out the columns of each leaking pair or triple, but for those known beforehand."""
    if min(labels.sum(), (~labels).sum()) < MIN_CLASS_ROWS:
        return
    usable = [
        name
        for name, profile in profiles.items()
        if profile.features and (profile.ids or profile.seconds is not None)
    ]
    usable.sort(key=lambda name: -single_aucs[name])
    strongest = usable[: max(MAX_COLUMNS_BY_SET_SIZE.values())]
    operands = {name: _Operand.of(profiles[name]) for name in strongest}
    for names, auc in _leaking_sets(operands, labels, single_aucs):
        if not all(profiles[name].features for name in names):
            continue
        known = [name for name in names if _is_known_beforehand(name, names, profiles, entities)]
        if auc < leak_auc:
            known = list(names)
        for name in names:
            others = " and ".join(repr(other) for other in names if other != name)
            reason = f"together with {others} it gives away the label (AUC {auc:.2f})"
            if name not in known:
                profiles[name].leave_out(reason)
                profiles[name].seconds = None  # so that it cannot become `data.time` either
            elif len(known) == len(names):
                profiles[name].notes.append(f"{reason}: is it known before the outcome?")


def _leaking_sets(
    operands: dict[str, _Operand], labels: np.ndarray, single_aucs: dict[str, float]
) -> Iterator[tuple[ColumnSet, float]]:
    """Yields each leaking set of columns with its AUC, the pairs first."""
    random = np.random.default_rng(0)
    positive, negative = (
        random.permutation(np.flatnonzero(in_class))[:SCREENED_CLASS_ROWS]
        for in_class in (labels, ~labels)
    )
    rows = np.append(positive, negative)
    screened = {name: operand.take(rows) for name, operand in operands.items()}
    screened_labels, screened_half = labels[rows], random_half(len(rows))
    half = random_half(len(labels))
    # Comparing each negative row with one positive row estimates the AUC with no sorting.
    opponents = np.arange(len(negative)) % len(positive)

    @functools.cache
    def estimated_auc(names: ColumnSet) -> float:
        if len(names) == 1:
            return single_aucs[names[0]]
        best, chosen = 0.0, [screened[name] for name in names]
        for scores, is_directed in _combined_scores(chosen, screened_labels, screened_half):
            lead = np.sign(scores[opponents] - scores[len(positive) :]).mean()
            best = max(best, lead if is_directed else abs(lead))
        return (1 + best) / 2

    @functools.cache
    def exact_auc(names: ColumnSet) -> float:
        if len(names) == 1:
            return single_aucs[names[0]]
        best, chosen = 0.5, [operands[name] for name in names]
        for scores, is_directed in _combined_scores(chosen, labels, half):
            auc = auc_of(scores, labels)
            best = max(best, auc, 0 if is_directed else 1 - auc)
        return best

    reported: set[str] = set()
    for size, max_columns in MAX_COLUMNS_BY_SET_SIZE.items():
        for names in itertools.combinations(list(operands)[:max_columns], size):
            if (
                len(reported.intersection(names)) < 2
                and _beats_subsets(names, estimated_auc, SCREENING_AUC, SCREENING_ERROR_REDUCTION)
                and _beats_subsets(names, exact_auc, LEAK_AUC, MIN_ERROR_REDUCTION)
            ):
                reported.update(names)
                yield names, exact_auc(names)


def _beats_subsets(
    names: ColumnSet, auc: Callable[[ColumnSet], float], min_auc: float, error_reduction: float
) -> bool:
    subsets = itertools.combinations(names, len(names) - 1)
    return auc(names) >= min_auc and all(
        error_reduction * (1 - auc(names)) < 1 - auc(subset) for subset in subsets
    )


def _combined_scores(
    operands: list[_Operand], labels: np.ndarray, half: np.ndarray
) -> Iterator[tuple[np.ndarray, bool]]:
    """Yields each way to score rows by all the columns, and whether higher must mean positive.

    The ways are the label rates of their cross, their equality, and each signed sum of their values
    or of their logarithms.
    """
    sizes = [int(operand.codes.max()) + 1 for operand in operands]
    if np.prod(sizes, dtype=float) <= 4 * len(labels):
        crossed = np.ravel_multi_index([operand.codes for operand in operands], sizes)
        yield held_out_effects(CodedColumn(crossed), labels, half), True
    first, *others = operands
    if len(others) == 1 and first.hashes is not None and others[0].hashes is not None:
        yield (first.hashes == others[0].hashes).astype(float), False
    for form in ("numbers", "logs"):
        terms = [getattr(operand, form) for operand in operands]
        if all(term is not None for term in terms):
            for signs in itertools.product((1, -1), repeat=len(others)):
                signed = (sign * term for sign, term in zip(signs, terms[1:], strict=True))
                yield terms[0] + sum(signed), False


def _is_known_beforehand(
    name: str, leaking_set: Sequence[str], profiles: Profiles, entities: EntityIds
) -> bool:
    """Returns whether a column is an id, an attribute of one, or the set's earliest time."""
    mean_times = {
        other: np.nanmean(seconds)
        for other in leaking_set
        if (seconds := profiles[other].seconds) is not None
    }
    if name in mean_times and len(mean_times) > 1:
        return mean_times[name] == min(mean_times.values())
    is_id = name in ID_NAMES and name not in OUTCOME_WORDS
    return is_id or entities.described_by(name, profiles[name]) is not None
