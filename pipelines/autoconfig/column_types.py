"""Chooses each column's feature kind: categorical, numeric or time here, and lists in list_types.

The hard case is a column of integers, which may be category codes or a quantity. A quantity's
neighbouring values have similar label rates and similar counts. Codes' do not, but each code has a
label rate of its own. Treating codes as a quantity loses nearly all their signal, so a column that
shows signs of both becomes two features.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.autoconfig.list_types import (
    holds_comma_lists,
    profile_lists,
    profile_lists_in_text,
)
from xdeepfm.pipelines.autoconfig.profiles import (
    DAY,
    HOUR,
    ID_NAMES,
    MAX_UNREADABLE,
    QUANTITY_NAMES,
    YEAR,
    ColumnProfile,
    FeatureOptions,
    NamePattern,
    first_problem,
    new_context,
    share_matching,
)
from xdeepfm.pipelines.features.cells import Text, is_list, to_text
from xdeepfm.pipelines.features.numbers import to_numbers
from xdeepfm.pipelines.features.spellings import in_plain_spelling
from xdeepfm.pipelines.features.times import time_part, to_times
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.arrow_types import is_spark_vector, without_extension

FEW_VALUES = 8  # a column with at most this many integers is categorical, whatever they mean
SIGNIFICANT_Z = 3.0
MAX_TREND_BINS = 16
DOMINANT_SHARE = 0.2  # a value in this share of the rows, such as 0, is left out of the tests
# An apparent quantity is also used as codes only if its individual values explain this share of
# the label's variance, and this fraction of what their order explains.
MIN_CODE_VARIANCE, MIN_CODE_VARIANCE_OF_TREND = 0.004, 0.25
_MISSING_SENTINELS = (-1, -99, -999, -9999, -99999)
_SECOND_FEATURE_SUFFIX = {"numeric": "number", "categorical": "code"}

_TIME_NAMES = NamePattern("time|date|hour|(^|_)(ts|at|dt|day)$")
_CLOCK_FORMATS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p")
_DATE_FORMATS = [
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d/%m/%y", "%m/%d/%y", "%d-%b-%y", "%d.%m.%y"),
]
_TIME_FORMATS = [date + clock for date in _DATE_FORMATS for clock in _CLOCK_FORMATS]
_DIGIT_FORMATS = {"%y%m%d%H": r"^\d{8}$", "%Y%m%d%H": r"^\d{10}$", "excel": r"^[34]\d{4}(\.\d+)?$"}

HistogramShape = Literal["long tail", "smooth", "flat", "rough", "ranks"]


def detect_decimal_mark(columns: dict[str, pa.Array], data: Data) -> str | None:
    """Returns a mark only if some numbers have commas, and that mark makes more of them parse."""
    total_failures = dict.fromkeys([None, ".", ","], 0)
    for name, column in columns.items():
        text = to_text(column, name)
        if (
            len(text.values)
            and share_matching(text, r"^[^a-zA-Z|\[{]*\d[^a-zA-Z|]*$") > 0.9
            and share_matching(text, r"\d[,.]\d") > 0
            and not holds_comma_lists(name, text)
        ):
            failures = {}
            for mark in total_failures:
                context = new_context(name, replace(data, decimal=mark))
                to_numbers(column, context)
                failures[mark] = len(context.problems)
            if min(failures.values()) < 0.1 * len(column):  # otherwise the cells are lists
                total_failures = {mark: total_failures[mark] + failures[mark] for mark in failures}
    if total_failures["."] == total_failures[","] < total_failures[None]:
        raise UserError(
            "The file has numbers such as 1,234, whose comma could mark decimals or thousands. "
            "Add --decimal , or --decimal ."
        )
    return min(total_failures, key=total_failures.__getitem__)


def profile_column(
    name: str, column: pa.Array, labels: np.ndarray, data: Data, sampled_share: float
) -> ColumnProfile:
    """Proposes a column's features. `sampled_share` is the sample's share of all the rows."""
    column = without_extension(column)
    try:
        if is_list(column) or is_spark_vector(column.type):
            return profile_lists(name, column, data)
        return _profile_scalars(name, column, labels, data, sampled_share)
    except (UserError, pa.ArrowException):
        return ColumnProfile.left_out(f"its type, {column.type}, cannot be read")


def _profile_scalars(
    name: str, column: pa.Array, labels: np.ndarray, data: Data, sampled_share: float
) -> ColumnProfile:
    as_written = to_text(column, name)
    text = in_plain_spelling(as_written, [], data.decimal)
    present, distinct = int((text.index >= 0).sum()), len(text.values)
    if not present:
        return ColumnProfile.left_out("it is empty")
    if distinct == 1 and present == len(column):
        return ColumnProfile.left_out("it is constant")
    if profile := profile_times(name, column, text, data):
        return profile

    context = new_context(name, data)
    numbers = to_numbers(column, context)
    known, problems = numbers[~np.isnan(numbers)], context.problems
    # In a small sample of a large log, even a user's id seldom occurs twice.
    is_unique = present >= 20 and present - distinct < 0.05 * present * min(1, 5 * sampled_share)
    is_numeric = len(known) > 0 and len(problems) <= MAX_UNREADABLE * present
    is_boolean = share_matching(text, "^(true|false)$") == 1
    if not is_numeric or is_boolean or holds_comma_lists(name, as_written):
        if profile := profile_lists_in_text(name, column, as_written, data):
            return profile
        if is_unique:
            return _row_id(text)
        profile = ColumnProfile({name: {"kind": "categorical"}}, ids=text)
        if problems and len(known) > 0.8 * present and name not in ID_NAMES:
            profile.notes.append(f"numbers, but for {next(iter(problems.values()))!r}")
        return profile

    choice = _KindChoice(("numeric",))
    if (known == np.floor(known)).all():
        is_id = (
            name in ID_NAMES or share_matching(text, r"^0\d+$") > 0 or np.abs(known).max() > 1e14
        )
        if is_id:
            as_ids = new_context(name, data)
            Values(column, as_ids).ids()
            if len(as_ids.problems) > MAX_UNREADABLE * present:  # nor could it be `data.group`
                return ColumnProfile.left_out(first_problem(as_ids))
        is_counter = (np.diff(known) > 0).all() or np.ptp(known) < len(known)
        if is_unique and (is_id or is_counter):
            return _row_id(text)
        if is_id or (distinct <= FEW_VALUES and present > 200):
            choice = _KindChoice(("categorical",))
        else:
            choice = _choose_integer_kinds(name, numbers, labels)

    kind, *other_kinds = choice.kinds
    notes = [choice.note] if choice.note else []
    profile = ColumnProfile({name: {"kind": kind}}, notes, ids=text, numbers=numbers)
    for other in other_kinds:
        profile.features[f"{name}_{_SECOND_FEATURE_SUFFIX[other]}"] = {
            "kind": other,
            "column": name,
        }
    if kind == "numeric" and (sentinel := _missing_sentinel(known)):
        profile.features[name]["missing"] = [sentinel]
        profile.notes.append(f"{sentinel} seems to stand for missing")
    elif choice.kinds == ("categorical",) and len(known) < present - len(problems):
        # Words such as NA parse as missing numbers, but would be categories of their own.
        words = np.unique(text.index[np.isnan(numbers) & (text.index >= 0)])
        words = np.setdiff1d(words, text.index[list(problems)])
        profile.features[name]["missing"] = text.values.take(words).to_pylist()
    return profile


def _missing_sentinel(numbers: np.ndarray) -> int | None:
    """Returns a value such as -999, if it is common and is the column's only negative value."""
    negative = np.unique(numbers[numbers < 0])
    is_common = (numbers < 0).mean() >= 0.01 and len(np.unique(numbers)) > FEW_VALUES
    if is_common and len(negative) == 1 and negative[0] in _MISSING_SENTINELS:
        return int(negative[0])
    return None


def _row_id(text: Text) -> ColumnProfile:
    is_free_text = share_matching(text, r"\s") > 0  # which is unique too, but identifies no row
    note = "nearly every row has its own value, like a row id"
    return ColumnProfile(notes=[note], is_row_id=not is_free_text)


def profile_times(name: str, column: pa.Array, text: Text, data: Data) -> ColumnProfile | None:
    """Returns None if the column does not hold times."""
    looks_numeric = (
        share_matching(text, r"^[\d.]+$") > 0.9 and share_matching(text, r"\..*\.") < 0.9
    )
    is_typed = pa.types.is_timestamp(column.type) or pa.types.is_date(column.type)
    if not is_typed and share_matching(text, r"\d") < 0.9:
        return None

    def parse(format: str | None) -> np.ndarray | None:
        if not is_typed and _try_times(text.values[:20], name, data, format, 0.2) is None:
            return None  # a few values rule out most formats quickly
        return _try_times(column, name, data, format, MAX_UNREADABLE)

    if looks_numeric and name not in _TIME_NAMES:
        seconds = None if name in ID_NAMES or len(text.values) < 20 else parse(None)
        if seconds is None or not _are_plausible_event_times(seconds):
            return None
        profile = time_features(name, seconds, None)
        profile.notes.append("close call: these numbers are taken for times")
        return profile

    if (seconds := parse(None)) is not None:
        return time_features(name, seconds, None)
    formats = _TIME_FORMATS
    if looks_numeric:
        formats = [
            each for each, digits in _DIGIT_FORMATS.items() if share_matching(text, digits) == 1
        ]
    fitting = {format: seconds for format in formats if (seconds := parse(format)) is not None}
    if not fitting:
        return None
    if len(fitting) > 1:
        choices = " or ".join(map(repr, fitting))
        return ColumnProfile.left_out(
            f"a time whose format could be {choices}: add it as {{kind: time, format: ...}}, and "
            "as data.time with data.time_format if it says when each row happened"
        )
    format, seconds = fitting.popitem()
    return time_features(name, seconds, format)


def _are_plausible_event_times(seconds: np.ndarray) -> bool:
    """Checks the times' range, and rules out ids that count up from a round number."""
    first, last = np.nanmin(seconds), np.nanmax(seconds)
    starts_round = first % 1e8 < 1e4 and last - first < 30 * DAY and first < 1.2e9
    return bool(first > 20 * YEAR and HOUR <= last - first <= 10 * YEAR and not starts_round)


def _try_times(
    cells: pa.Array, name: str, data: Data, format: str | None, max_unreadable: float
) -> np.ndarray | None:
    """Returns the cells as seconds since the epoch, or None if the format does not fit them."""
    context = new_context(name, data)
    seconds = to_times(cells, context, format)
    if len(context.problems) > max_unreadable * len(cells) or np.isnan(seconds).all():
        return None
    return seconds


def time_features(name: str, seconds: np.ndarray, format: str | None) -> ColumnProfile:
    """Proposes a feature for each part of the time that varies over a long enough span."""
    known = seconds[~np.isnan(seconds)]
    options = FeatureOptions(kind="time", column=name)
    if format:
        options["format"] = format
    min_spans = {"hour": 0, "weekday": 0, "month": 2 * YEAR, "year": 5 * YEAR}
    features: dict[str, FeatureOptions] = {
        f"{name}_{part}": {**options, "part": part}
        for part, min_span in min_spans.items()
        if np.ptp(known) > min_span and np.ptp(time_part(known, part)) > 0
    }
    notes = [] if features else ["its hour and weekday are constant"]
    return ColumnProfile(features, notes, seconds=seconds, time_format=format)


@dataclass(frozen=True)
class _KindChoice:
    kinds: tuple[str, ...]  # the likelier first
    note: str = ""  # explains a close call


@dataclass(frozen=True)
class _Effect:
    explained: float = 0.0  # the share of the label's variance
    z_score: float = 0.0

    @property
    def is_significant(self) -> bool:
        return bool(self.z_score > SIGNIFICANT_Z)


def _choose_integer_kinds(name: str, numbers: np.ndarray, labels: np.ndarray) -> _KindChoice:
    """Decides whether integers are a quantity, category codes, or both."""
    present = ~np.isnan(numbers)
    numbers, labels = numbers[present], labels[present]
    values, ranks, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    ordinary = counts[ranks] < DOMINANT_SHARE * len(ranks)
    trend, per_value = _label_effects(ranks[ordinary], labels[ordinary].astype(float))
    has_quantity_name, shape = name in QUANTITY_NAMES, _histogram_shape(values, counts)
    may_be_quantity = has_quantity_name or shape in ("long tail", "smooth")
    looks_like_quantity = has_quantity_name or (may_be_quantity and _thins_out(numbers[ordinary]))
    is_short_scale = shape == "flat" and len(values) <= 100  # as ages or percentages are
    is_slight = per_value.explained < max(
        MIN_CODE_VARIANCE, MIN_CODE_VARIANCE_OF_TREND * trend.explained
    )
    has_trend = trend.is_significant
    numeric_first, categorical_first = ("numeric", "categorical"), ("categorical", "numeric")

    if per_value.is_significant and not (is_slight and (may_be_quantity or is_short_scale)):
        if not (has_trend or looks_like_quantity):
            return _KindChoice(("categorical",))
        trend_wins = trend.explained > per_value.explained and (shape == "smooth" or is_short_scale)
        prefers_numeric = has_quantity_name or shape == "long tail" or trend_wins
        evidence = "the label follows their order" if has_trend else "they look like a quantity"
        note = f"close call: {evidence}, but each has a rate of its own, so it is both"
        return _KindChoice(numeric_first if prefers_numeric else categorical_first, note)
    if not has_quantity_name and (shape == "ranks" or (shape == "rough" and has_trend)):
        note = "close call: their order means something, but they look like codes, so it is both"
        return _KindChoice(numeric_first if has_trend else categorical_first, note)
    if has_trend or has_quantity_name:
        return _KindChoice(("numeric",))
    if looks_like_quantity:
        note = "close call: spread like a quantity; `categorical` if codes"
        return _KindChoice(("numeric",), note)
    return _KindChoice(("categorical",), "close call: spread like codes; `numeric` if a quantity")


def _label_effects(ranks: np.ndarray, labels: np.ndarray) -> tuple[_Effect, _Effect]:
    """Returns how well neighbouring values predict the label, and what the value itself adds."""
    if len(labels) < 50 or not labels.var():
        return _Effect(), _Effect()
    ranks = np.unique(ranks, return_inverse=True)[1]
    centred = labels - labels.mean()
    residuals = labels - _rates_from_neighbours(ranks, labels)
    gains = centred**2 - residuals**2
    trend = _Effect(gains.mean() / labels.var(), gains.sum() / ((gains**2).sum() ** 0.5 + 1e-12))
    if trend.explained < 0:
        residuals = centred

    # This sums the products of the residuals of each two rows that share a value.
    rows, squares = np.bincount(ranks), np.bincount(ranks, residuals**2)
    products = ((np.bincount(ranks, residuals) ** 2 - squares) / rows).sum()
    variance = 2 * ((squares**2 - np.bincount(ranks, residuals**4)) / rows**2).sum()
    per_value = _Effect(products / len(labels) / labels.var(), products / (variance + 1e-12) ** 0.5)
    return trend, per_value


def _rates_from_neighbours(ranks: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Interpolates label rates at the even-ranked values from the odd-ranked, and the reverse."""
    counts = np.bincount(ranks)
    quantiles = ((np.cumsum(counts) - counts / 2) / len(ranks))[ranks]
    bins = (quantiles * int(np.clip(len(ranks) // 200, 4, MAX_TREND_BINS))).astype(int)
    rates = np.full(len(ranks), labels.mean())
    for held_out in (ranks % 2 == 0, ranks % 2 == 1):
        rows = np.bincount(bins[~held_out])
        if filled := np.flatnonzero(rows).tolist():
            centres = np.bincount(bins[~held_out], quantiles[~held_out])[filled] / rows[filled]
            positives = np.bincount(bins[~held_out], labels[~held_out])[filled]
            smoothed = (positives + 20 * labels.mean()) / (rows[filled] + 20)
            rates[held_out] = np.interp(quantiles[held_out], centres, smoothed)
    return rates


def _histogram_shape(values: np.ndarray, counts: np.ndarray) -> HistogramShape:
    """Classifies a histogram.

    A quantity's has a "long tail" or is "smooth". That of codes is "rough", or falls without gaps
    as frequency "ranks" do. A "flat" one could be either.
    """
    if len(values) < 3 or counts.mean() < 1.5:
        return "smooth"
    if np.median(values) - values[0] < 0.3 * np.ptp(values) and len(values) > 2 * FEW_VALUES:
        return "long tail"
    sums = counts[1:] + counts[:-1]
    steps = (np.diff(counts) ** 2 / sums)[sums >= 10]  # chi-squared, if they are only chance
    correlation = _neighbour_correlation(counts)
    if len(steps) and (np.median(steps) > 3 or np.quantile(steps, 0.95, method="lower") > 15):
        return "ranks" if correlation > 0.7 else "rough"
    if correlation < max(0.4, 2 / len(counts) ** 0.5):
        return "flat"
    has_no_gap = len(values) > max(50, 0.95 * np.ptp(values))
    return "ranks" if has_no_gap and counts[0] > 5 * np.median(counts) else "smooth"


def _thins_out(numbers: np.ndarray) -> bool:
    """Returns whether the numbers gather around one peak and thin out above it, as a quantity's do.

    This needs far fewer rows than a histogram does. Ids are spread evenly or in blocks, repeat
    more than their neighbours explain, or are numbered from the commonest down.
    """
    values, counts = np.unique(numbers, return_counts=True)
    if len(numbers) < 50 or len(values) <= FEW_VALUES:
        return False
    *inner, top = np.diff(np.quantile(numbers, np.arange(0.08, 1, 0.1)))
    has_tail = top >= max(2 * np.median(inner), *inner[1:])

    steps = np.diff(values)
    equal_pairs = (counts * (counts - 1) / 2).sum()
    expected = (counts[1:] * counts[:-1])[steps == steps.min()].sum() / 2
    is_smooth = equal_pairs <= 1.3 * expected + 3 * expected**0.5 + 0.02 * len(numbers)

    head = counts[:3].sum()
    is_ranked = head >= max(6, 0.01 * len(numbers), 0.6 * np.sort(counts)[-3:].sum())
    return bool(has_tail and is_smooth and not is_ranked)


def _neighbour_correlation(counts: np.ndarray) -> float:
    """Returns the correlation between the log counts of neighbouring values."""
    logs = np.log(counts) - np.log(counts).mean()
    return float((logs[1:] * logs[:-1]).sum() / ((logs**2).sum() + 1e-12))
