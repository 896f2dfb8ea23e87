"""Reads labels and sample weights, for the main task and for the others."""

import contextlib
from collections import Counter

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.features.cells import ColumnContext, Text, single, to_text
from xdeepfm.pipelines.features.numbers import narrowed_number
from xdeepfm.pipelines.features.values import Values
from xdeepfm.pipelines.readers.text_types import NOT_AVAILABLE

_POSITIVE = ("1", "true", "yes", "t", "y")
_NEGATIVE = ("0", "-1", "false", "no", "f", "n")
_MOST_LISTED = 8


def canonical(label: str) -> str:
    """Returns one spelling of a label, in which `Yes` is `yes`, and `+1` and `1.0` are `1`."""
    label = label.strip().casefold()
    with contextlib.suppress(ValueError):
        return repr(float(label.replace("\u2212", "-").replace(",", ".")) + 0.0).removesuffix(".0")
    return label


def to_labels(column: pa.Array, source: ColumnContext) -> tuple[np.ndarray, Counter[str]]:
    """Returns whether each row is positive, and how often each value was taken as negative."""
    labels, negatives = to_optional_labels(column, source, "data")
    reason = "the label is missing"
    if marks := [mark for mark in source.data.missing if canonical(mark) == "-1"]:
        reason += f". If {marks[0]!r} in data.missing is a class here, list it in data.negative"
    source.reject(np.isnan(labels), reason)
    return labels == 1, negatives


def to_optional_labels(
    column: pa.Array, source: ColumnContext, key: str
) -> tuple[np.ndarray, Counter[str]]:
    """Reads labels as `to_labels` does, with NaN for a missing one.

    `key` is the section named in errors.

    A value that the config lists as a class is that class. Any other value in `data.missing` is
    missing, except 0 and 1 as the usual classes: a log that marks missing cells with 0 still has
    labels.
    """
    data = source.data
    if data.threshold is not None:
        numbers, threshold = Values(column, source).numbers(), narrowed_number(data.threshold + 0.0)
        return np.where(np.isnan(numbers), np.nan, numbers >= threshold), Counter()
    text = to_text(single(column, source)[0], source.name)
    values = np.array([canonical(value) for value in text.values.to_pylist()], object)

    def among(spellings: list[str] | tuple[str, ...]) -> np.ndarray:
        known = set(map(canonical, spellings))
        return np.array([value in known for value in values], bool)

    classes = [*(data.positive or ["1"]), *(data.negative or ([] if data.positive else ["0"]))]
    missing = among([*NOT_AVAILABLE, *data.missing]) & ~among(classes)
    positive = among(data.positive or _POSITIVE) & ~missing
    if data.negative:
        negative = among(data.negative)
        positive &= ~negative
    else:
        negative = (~positive if data.positive else among(_NEGATIVE)) & ~missing
    known = positive | negative
    advice = f"is not a binary label. Set {key}.positive and {key}.negative, or {key}.threshold"
    source.reject(text.spread(~known & ~missing, False), lambda row: f"{text.at(row)!r} {advice}")
    return text.spread(np.where(known, positive, np.nan), np.nan), _count(text, values, negative)


def _count(text: Text, values: np.ndarray, chosen: np.ndarray) -> Counter[str]:
    counts = np.bincount(text.index + 1, minlength=len(values) + 1)[1:]
    found: Counter[str] = Counter()
    for value, count in zip(values[chosen], counts[chosen], strict=True):
        found[value[:40]] += int(count)
    return Counter(dict(found.most_common(_MOST_LISTED)))


def check_binary(negatives: Counter[str], data: Data, key: str = "data") -> None:
    """Refuses a label with several other classes, unless the config says that all are negative."""
    zero_may_be_missing = "0" in negatives and "0" in map(canonical, data.missing)
    spellings_of_no = set(negatives) if data.positive or zero_may_be_missing else {"0", "-1"}
    if data.negative or len(spellings_of_no & set(negatives)) < 2:
        return
    listed = ", ".join(
        f"{value!r} ({count:,} rows)" for value, count in negatives.most_common(_MOST_LISTED)
    )
    raise UserError(
        f"The label {data.label!r} is not binary: besides the positive value it holds {listed}. "
        f"List the values in {key}.positive and {key}.negative, or set {key}.threshold."
    )


def to_weights(column: pa.Array, source: ColumnContext) -> np.ndarray:
    weights = Values(column, source).numbers()
    usable = (weights >= 0) & (weights <= 1e12)
    source.reject(~usable, "a weight must be a number from 0 to 1e12")
    return np.where(usable, weights, 0).astype(np.float32)
