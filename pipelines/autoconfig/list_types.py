"""Chooses the features for columns of lists: bags of ids, vectors, and libffm or libsvm entries."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.schema import MAX_VECTOR, Data, Feature
from xdeepfm.pipelines.autoconfig.profiles import (
    LIST_NAMES,
    MAX_UNREADABLE,
    QUANTITY_NAMES,
    ColumnProfile,
    FeatureOptions,
    first_problem,
    new_context,
    share_matching,
    to_feature,
)
from xdeepfm.pipelines.evaluation.diagnosis import HEAVY_WEIGHT
from xdeepfm.pipelines.features.cells import Lists, Text, single, to_lists, to_mask, to_text
from xdeepfm.pipelines.features.kinds.base import MAX_VALUES
from xdeepfm.pipelines.features.kinds.multi import to_entries
from xdeepfm.pipelines.features.numbers import to_numbers
from xdeepfm.pipelines.features.printed import printed_lists
from xdeepfm.pipelines.features.spellings import in_plain_spelling
from xdeepfm.pipelines.features.vectors import to_vectors
from xdeepfm.pipelines.readers import FORMATS
from xdeepfm.pipelines.readers.arrow_types import is_spark_vector
from xdeepfm.pipelines.readers.sparse import MAX_INDEX_COLUMNS, Sparse

# Maps each separator to the largest share of a column's items that may be distinct. The share is
# low for separators that also occur in prose. Hive writes \x02.
_SEPARATORS = {"\x02": 1.1, "|": 0.7, ";": 0.3, ",": 0.3, "^": 0.3, " ": 0.1}
_PADDING_VALUES = ("0", "-1", "pad", "PAD", "<pad>", "<PAD>")
_INTEGER = r"(0|[1-9]\d*)"
LONG_BAG_MAX_LENGTH = 1000  # proposed for bags that come near the limit on their length


def profile_lists(name: str, column: pa.Array, data: Data) -> ColumnProfile:
    """Profiles a column whose Arrow type is a list or a Spark ML vector."""
    if is_spark_vector(column.type):
        reason = "its vectors differ in length, or are too long"
        return _profile_vectors(name, column, data) or ColumnProfile.left_out(reason)
    lists = to_lists(column)
    if not len(lists.items):
        return ColumnProfile.left_out("it is empty")
    if pa.types.is_nested(lists.items.type):
        reason = "it is a list of lists or of structs: flatten it, as data.sql can"
        return ColumnProfile.left_out(reason)
    if not data.in_catalog and isinstance(format := FORMATS[data.format], Sparse):
        return _profile_sparse_entries(name, column, format.list_kind(name), data)
    if lists.weights is None and (profile := _profile_vectors(name, column, data)):
        return profile
    options = None
    if pa.types.is_union(column.type) and len((text := to_text(column.field(1), name)).values):
        options = _detect_separators(text)  # for the rows that give their list as text
    return _profile_bags(name, column, data, options)


def profile_lists_in_text(
    name: str, column: pa.Array, text: Text, data: Data
) -> ColumnProfile | None:
    """Returns None if the text does not hold lists."""
    looks_numeric = share_matching(text, r"^[-+.\deE\s,;|\[\]{}()]+$") > 0.9
    if looks_numeric and (profile := _profile_vectors(name, column, data)):
        return profile
    context = new_context(name, data)
    printed = printed_lists(text.values, context, Feature().separator)
    if printed and printed[1].mean() > 0.3:
        if len(context.problems) > MAX_UNREADABLE * len(text.values):
            return ColumnProfile.left_out(first_problem(context))
        return _profile_bags(name, column, data)
    if holds_comma_lists(name, text):
        return _profile_bags(name, column, data, FeatureOptions(kind="multi", separator=","))
    options = _detect_separators(text)
    return _profile_bags(name, column, data, options) if options else None


def holds_comma_lists(name: str, text: Text) -> bool:
    """Returns whether cells such as `20,43` are lists of ids, and not numbers with a comma."""
    if not share_matching(text, ","):
        return False
    if share_matching(text, rf"^{_INTEGER}(, ?{_INTEGER})*$") < 1 - MAX_UNREADABLE:
        return False  # some decimals and some groups of thousands start with 0, and no id does
    if name in LIST_NAMES:
        return True
    if name in QUANTITY_NAMES:
        return False
    cells = [cell.split(",") for cell in text.values.to_pylist()]
    if any(len(cell) > 2 and {len(item) for item in cell[1:]} != {3} for cell in cells):
        return True
    before = {cell[0] for cell in cells}
    after = {item.strip() for cell in cells for item in cell[1:]}
    if sum(len(item) > 1 for item in after) >= 50:  # five of so many decimals would start with 0
        return True
    # A list draws all its items from one set, and does not repeat an item.
    overlap = len(before & after) >= 0.6 * len(after) and len(after) >= 0.3 * len(before)
    has_repeats = any(len(set(cell)) < len(cell) for cell in cells)
    return overlap and len(after) > 2 and not has_repeats


def _detect_separators(text: Text) -> FeatureOptions | None:
    """Returns a bag's options if the cells are separated lists, and otherwise None.

    A list's items recur far more often than the lists do, or also occur as cells by themselves.
    """
    for separator, max_distinct in _SEPARATORS.items():
        if not (share_with_separator := share_matching(text, re.escape(separator))):
            continue
        lists = text.values.filter(pc.match_substring(text.values, separator))
        listed = pc.utf8_trim_whitespace(pc.split_pattern(lists, separator).flatten())
        occur_alone = to_mask(pc.is_in(listed, text.values)).mean() > 0.8
        occur_alone &= separator != " " and len(lists) > 2
        if share_with_separator < 0.1 and not occur_alone:
            continue
        options = FeatureOptions(kind="multi", separator=separator)
        items = pc.utf8_trim_whitespace(pc.split_pattern(text.values, separator).flatten())
        for mark in ":\x03":
            if to_mask(pc.match_substring_regex(items, rf"^.+{mark}[-+]?[\d.]+$")).mean() > 0.9:
                options["weight_separator"] = mark
                items = pc.replace_substring_regex(items, f"{mark}[^{mark}]*$", "")
        if occur_alone or len(items.unique()) < max_distinct * len(items):
            return options
    return None


def _profile_vectors(name: str, column: pa.Array, data: Data) -> ColumnProfile | None:
    """Returns None if the lists could be ids, which are integers of at least -1."""
    context = new_context(name, data)
    vectors = to_vectors(column, context, Feature().separator)
    lengths = vectors.lengths[vectors.lengths > 0]
    if not len(lengths) or len(context.problems) > MAX_UNREADABLE * len(column):
        return None
    values = vectors.values
    has_fractions = (values != np.floor(values)).mean() > 0.01 if len(values) else False
    is_bits = lengths.min() > 2 and set(np.unique(values)) == {0, 1}
    if not (has_fractions or is_bits or (values < -1).any() or is_spark_vector(column.type)):
        return None
    length = int(np.median(lengths))
    if (lengths != length).sum() <= MAX_UNREADABLE * len(column) and length <= MAX_VECTOR:
        return ColumnProfile({name: {"kind": "vector"}}, [f"{length:,} numbers"])
    if has_fractions and len(np.unique(values)) > 100:
        reason = f"lists of {lengths.min():,} to {lengths.max():,} numbers: no one vector"
        return ColumnProfile.left_out(reason)
    return None


def _profile_bags(
    name: str, column: pa.Array, data: Data, options: FeatureOptions | None = None
) -> ColumnProfile:
    options = options or FeatureOptions(kind="multi")
    lists = to_entries(column, new_context(name, data), to_feature(options))
    items, notes = in_plain_spelling(to_text(lists.items, name), []), []
    if padding := _detect_padding(items, lists):
        options["missing"] = [padding]
        notes.append(f"{padding} looks like padding")
    if lists.lengths.max() > MAX_VALUES / 2:
        options["max_length"], options["keep"] = LONG_BAG_MAX_LENGTH, "last"
        notes.append(f"it has up to {lists.lengths.max():,} values")
    if lists.weights is not None:
        weights = np.abs(to_numbers(lists.weights, new_context(name, data)))
        if np.nansum(weights) > HEAVY_WEIGHT * len(weights):
            reason = f"its values have weights of about {np.nanmean(weights):,.0f}: scale them"
            return ColumnProfile.left_out(reason)
    elif np.mean(lists.lengths) > 20:
        options["pooling"] = "mean"
    return ColumnProfile({name: options}, notes, items=(items, lists.rows()))


def _detect_padding(items: Text, lists: Lists) -> str | None:
    """Returns the value that fills the lists up to one length, at one end, if there is one."""
    lengths = lists.lengths[lists.lengths > 0]
    if not len(lengths) or lengths.max() < 2 or (lengths == lengths.max()).mean() < 0.9:
        return None
    within_row = np.diff(lists.rows()) == 0
    for value in _PADDING_VALUES:
        is_value = items.spread(to_mask(pc.equal(items.values, value)), False)
        steps = np.diff(is_value.astype(np.int8))[within_row]
        is_at_one_end = min((steps > 0).sum(), (steps < 0).sum()) < 0.02 * is_value.sum()
        if is_value.mean() > 0.02 and is_at_one_end:
            return value
    return None


def _profile_sparse_entries(name: str, column: pa.Array, kind: str, data: Data) -> ColumnProfile:
    """Profiles `index:value` entries: categories if each value is 1, and often numbers if not."""
    lists, context = to_lists(column), new_context(name, data)
    assert lists.weights is not None
    weights = np.nan_to_num(to_numbers(lists.weights, replace(context, rows=lists.rows())))
    indexes = lists.items.unique().to_pylist()
    is_single, is_weighted = lists.lengths.max() == 1, (weights != 1).any()
    if kind == "numeric" or (is_single and is_weighted and len(indexes) == 1):
        return ColumnProfile({name: {"kind": "numeric"}}, numbers=to_numbers(column, context))
    if is_single and not is_weighted:
        return ColumnProfile({name: {"kind": kind}}, ids=to_text(single(column, context)[0], name))
    if np.abs(weights).mean() > HEAVY_WEIGHT / 5 and len(indexes) <= MAX_INDEX_COLUMNS:
        features = {f"index_{index}": FeatureOptions(kind="numeric") for index in indexes}
        return ColumnProfile(features, [f"field {name} holds numbers"])
    return _profile_bags(name, column, data)
