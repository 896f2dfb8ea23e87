"""Whether whole numbers name things or measure them, judged by the values and by the label.

A quantity's neighbouring values have like label rates and like counts. A code's do not, but each
value has a rate of its own. Taking a code for a quantity loses nearly all that it could teach, so a
column that shows signs of both is used as both.
"""

from dataclasses import dataclass

import numpy as np

from xdeepfm.pipelines.autoconfig import names

SIGNIFICANT = 3.0  # standard errors
BINS = 16
DOMINANT = 0.2  # a value with this share of the rows, such as 0, is a case apart
FEW_VALUES = 8  # so few numbers are categories, whatever they mean
# What looks like a quantity is also a code only if its single values explain this share of the
# label's variance, and this share of what their order does.
LEAST_EXPLAINED, WORTH_BOTH = 0.004, 0.25


@dataclass(frozen=True)
class Reading:
    kinds: tuple[str, ...]  # the likelier first
    note: str = ""  # for a close call


@dataclass(frozen=True)
class Effect:
    explained: float = 0.0  # of the label's variance
    z: float = 0.0

    def __bool__(self) -> bool:
        return bool(self.z > SIGNIFICANT)


def read_whole_numbers(name: str, numbers: np.ndarray, labels: np.ndarray) -> Reading:
    present = ~np.isnan(numbers)
    values, place, counts = np.unique(numbers[present], return_inverse=True, return_counts=True)
    usual = counts[place] < DOMINANT * len(place)
    trend, own = _effects(place[usual], labels[present][usual].astype(float))
    is_named = name in names.QUANTITIES
    shape = _shape(values, counts)
    may_be_quantity = is_named or shape in ("long tail", "smooth")
    looks_like_quantity = is_named or (may_be_quantity and _thins_out(numbers[present][usual]))
    is_short_scale = shape == "flat" and len(values) <= 100  # as ages or percentages are
    is_slight = own.explained < max(LEAST_EXPLAINED, WORTH_BOTH * trend.explained)
    if is_slight and (may_be_quantity or is_short_scale):
        own = Effect()

    if own:
        if not (trend or looks_like_quantity):
            return Reading(("categorical",))
        is_stronger = trend.explained > own.explained and (shape == "smooth" or is_short_scale)
        is_likelier = is_named or shape == "long tail" or is_stronger
        kinds = ("numeric", "categorical") if is_likelier else ("categorical", "numeric")
        sign = "the label follows their order" if trend else "they look like a quantity"
        return Reading(kinds, f"close call: {sign}, but each has a rate of its own, so it is both")
    if shape in ("rough", "ranks") and not is_named and (trend or shape == "ranks"):
        note = "close call: their order means something, but they look like codes, so it is both"
        return Reading(("numeric", "categorical") if trend else ("categorical", "numeric"), note)
    if trend or is_named:
        return Reading(("numeric",))
    if looks_like_quantity:
        return Reading(("numeric",), "close call: spread like a quantity; `categorical` if codes")
    return Reading(("categorical",), "close call: spread like codes; `numeric` if a quantity")


def _effects(place: np.ndarray, labels: np.ndarray) -> tuple[Effect, Effect]:
    """What a value's neighbours say of its label, and then what its own other rows add."""
    if len(labels) < 50 or not labels.var():
        return Effect(), Effect()
    place = np.unique(place, return_inverse=True)[1]
    plain = labels - labels.mean()
    residuals = labels - _from_neighbours(place, labels)
    gains = plain**2 - residuals**2
    trend = Effect(gains.mean() / labels.var(), gains.sum() / ((gains**2).sum() ** 0.5 + 1e-12))
    if trend.explained < 0:
        residuals = plain

    # The products of the residuals of each two rows that share a value.
    rows, squares = np.bincount(place), np.bincount(place, residuals**2)
    products = ((np.bincount(place, residuals) ** 2 - squares) / rows).sum()
    variance = 2 * ((squares**2 - np.bincount(place, residuals**4)) / rows**2).sum()
    return trend, Effect(
        products / len(labels) / labels.var(), products / (variance + 1e-12) ** 0.5
    )


def _from_neighbours(place: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's label rate, interpolated from the rows of every other value."""
    counts = np.bincount(place)
    position = ((np.cumsum(counts) - counts / 2) / len(place))[place]
    bins = (position * int(np.clip(len(place) // 200, 4, BINS))).astype(int)
    rates = np.full(len(place), labels.mean())
    for held_out in (place % 2 == 0, place % 2 == 1):
        rows = np.bincount(bins[~held_out])
        if filled := np.flatnonzero(rows).tolist():
            centres = np.bincount(bins[~held_out], position[~held_out])[filled] / rows[filled]
            positives = np.bincount(bins[~held_out], labels[~held_out])[filled]
            smoothed = (positives + 20 * labels.mean()) / (rows[filled] + 20)
            rates[held_out] = np.interp(position[held_out], centres, smoothed)
    return rates


def _shape(values: np.ndarray, counts: np.ndarray) -> str:
    """Of the histogram. A quantity's has a "long tail" or is "smooth". That of codes is "rough", or
    falls with no gap as "ranks" do. A "flat" one could be either."""
    if len(values) < 3 or counts.mean() < 1.5:
        return "smooth"
    if np.median(values) - values[0] < 0.3 * np.ptp(values) and len(values) > 2 * FEW_VALUES:
        return "long tail"
    sums = counts[1:] + counts[:-1]
    steps = (np.diff(counts) ** 2 / sums)[sums >= 10]  # by chance alone, chi-squared
    if len(steps) and (np.median(steps) > 3 or np.quantile(steps, 0.95, method="lower") > 15):
        return "ranks" if _likeness(counts) > 0.7 else "rough"
    if _likeness(counts) < max(0.4, 2 / len(counts) ** 0.5):
        return "flat"
    has_no_gap = len(values) > max(50, 0.95 * np.ptp(values))
    return "ranks" if has_no_gap and counts[0] > 5 * np.median(counts) else "smooth"


def _thins_out(numbers: np.ndarray) -> bool:
    """Whether the numbers lie as a measurement's do: around one peak, and ever sparser above it.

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


def _likeness(counts: np.ndarray) -> float:
    """The correlation of neighbouring values' counts."""
    logs = np.log(counts) - np.log(counts).mean()
    return float((logs[1:] * logs[:-1]).sum() / ((logs**2).sum() + 1e-12))
