"""Reads cells that hold a list of numbers: Arrow's lists, Spark ML's vectors, or text."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.features.cells import (
    ColumnContext,
    Lists,
    as_strings,
    merge_lists,
    text_and_lists,
    to_lists,
    to_mask,
)
from xdeepfm.pipelines.features.numbers import to_numbers
from xdeepfm.pipelines.features.printed import printed_lists
from xdeepfm.pipelines.readers.arrow_types import is_spark_vector

_SPARK_SPARSE = (
    r"^\s*\((?P<size>\d{1,9}),\s*\[(?P<places>[\d,\s]*)\],\s*(?P<values>\[[^\]]*\])\)\s*$"
)


@dataclass
class Vectors:
    """Holds only the entries that are given, so that a sparse or a missing vector takes no room."""

    lengths: np.ndarray  # by row, and 0 for a missing vector
    rows: np.ndarray
    places: np.ndarray
    values: np.ndarray

    def of_rows(self, kept: np.ndarray) -> "Vectors":
        """Returns the vectors of the kept rows. The other rows become missing."""
        if kept.all():
            return self
        entries = kept[self.rows]
        lengths = np.where(kept, self.lengths, 0)
        return Vectors(lengths, self.rows[entries], self.places[entries], self.values[entries])


def to_vectors(cells: pa.Array, context: ColumnContext, separator: str) -> Vectors:
    """Reads the vectors.

    One with no number in it is missing, and one that lacks some is rejected.
    """
    sizes, places = np.zeros(len(cells), np.int64), None  # of sparse vectors
    if is_spark_vector(cells.type):
        _, size, indices, values = cells.flatten()
        sizes, places, lists = size.fill_null(0).to_numpy(), to_lists(indices), to_lists(values)
    else:
        text, given = text_and_lists(cells)
        lists = to_lists(given) if given is not None else Lists.none(len(cells))
        if text is not None:
            text, sizes, places = _without_sparse_form(as_strings(text, context.name))
            lists = merge_lists(lists, _split(text, context, separator))
    if lists.weights is not None:
        context.reject(
            lists.lengths > 0, "values with weights, where a list of numbers is expected"
        )

    rows = lists.rows()
    vectors = Vectors(
        lengths=np.where(sizes > 0, sizes, lists.lengths),
        rows=rows,
        places=np.arange(len(rows)) - (np.cumsum(lists.lengths) - lists.lengths)[rows],
        values=_numbers(lists.items, replace(context, rows=rows)),
    )
    unfit = np.zeros(len(cells), bool)
    if places is not None:
        unfit = places.lengths != np.where(sizes > 0, lists.lengths, 0)
        indices = places.items.cast(pa.float64()).to_numpy(zero_copy_only=False)
        indices = np.nan_to_num(indices[~unfit[places.rows()]], nan=-1).clip(-1, 2**31)
        vectors.places[(sizes > 0)[rows] & ~unfit[rows]] = indices
        unfit[rows[(vectors.places < 0) | (vectors.places >= vectors.lengths[rows])]] = True
        context.reject(unfit, "a sparse vector whose indices do not fit its values or its size")
    lacking = np.bincount(rows[~np.isfinite(vectors.values)], minlength=len(cells))
    partly = (lacking > 0) & (lacking < vectors.lengths)
    context.reject(partly, "a vector in which some numbers are missing or infinite")
    return vectors.of_rows((lacking == 0) & ~unfit)


def _without_sparse_form(text: pa.Array) -> tuple[pa.Array, np.ndarray, Lists | None]:
    """Splits Spark's sparse form, `(8,[0,3],[1.0,2.0])`, into values, sizes and indices."""
    if not pc.starts_with(text, "(").true_count:
        return text, np.zeros(len(text), np.int64), None
    size, places, values = pc.extract_regex(text, _SPARK_SPARSE).flatten()
    places = pc.ascii_trim_whitespace(pc.replace_substring(places, ",", " "))
    indices = to_lists(pc.ascii_split_whitespace(pc.if_else(pc.equal(places, ""), None, places)))
    return pc.coalesce(values, text), size.cast(pa.int64()).fill_null(0).to_numpy(), indices


def _split(text: pa.Array, context: ColumnContext, separator: str) -> Lists:
    text = pc.utf8_trim_whitespace(text)
    absent = to_mask(pc.is_in(text, pa.array(["", *context.data.missing], pa.string())))
    found = printed_lists(pc.if_else(absent, None, text), context, separator)
    printed, is_printed = found or (Lists.none(len(text)), absent)
    text = pc.if_else(absent | is_printed, None, text)
    for mark in {separator, "|", ";"} - {","}:
        text = pc.replace_substring(text, mark, " ")
    # In `0,5 0,25` the commas are decimal marks.
    has_other_separator = pc.match_substring_regex(text, r"\d\s+[-+.\d]")
    text = pc.if_else(has_other_separator, text, pc.replace_substring(text, ",", " "))
    words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(text))
    return merge_lists(printed, to_lists(words))


def _numbers(items: pa.Array, context: ColumnContext) -> np.ndarray:
    """Reads float32 values, so that a number is the same as a float, a double or text."""
    if pa.types.is_nested(items.type):
        context.reject(np.ones(len(items), bool), "a vector that is nested too deeply")
        return np.full(len(items), np.nan, np.float32)
    try:
        numbers = items.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    except pa.ArrowException:
        numbers = to_numbers(items, replace(context, data=replace(context.data, missing=[])))
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32)
