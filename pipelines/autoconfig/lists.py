"""Columns of lists: bags of ids, vectors of numbers, and the entries of libffm and libsvm."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.schema import MAX_VECTOR, Data, Feature
from xdeepfm.pipelines.autoconfig import names
from xdeepfm.pipelines.autoconfig.guess import MAX_UNREADABLE, Guess, left_out, new_source, share
from xdeepfm.pipelines.evaluation.diagnosis import HEAVY_WEIGHT
from xdeepfm.pipelines.features.cells import Lists, Text, single, to_lists, to_mask, to_text
from xdeepfm.pipelines.features.kinds.base import MAX_VALUES
from xdeepfm.pipelines.features.kinds.multi import to_entries
from xdeepfm.pipelines.features.numbers import to_numbers
from xdeepfm.pipelines.features.printed import printed_lists
from xdeepfm.pipelines.features.spellings import in_plain_spelling
from xdeepfm.pipelines.features.vectors import to_vectors
from xdeepfm.pipelines.readers import FORMATS
from xdeepfm.pipelines.readers.sparse import MAX_INDEX_COLUMNS, Sparse
from xdeepfm.pipelines.readers.structs import is_spark_vector
from xdeepfm.pipelines.storage import Json

# For each separator, the largest share of a column's items that may be distinct. It is low for
# those that prose has too. Hive writes the first.
_SEPARATORS = {"\x02": 1.1, "|": 0.7, ";": 0.3, ",": 0.3, "^": 0.3, " ": 0.1}
_PADDING = ("0", "-1", "pad", "PAD", "<pad>", "<PAD>")
_WHOLE = r"(0|[1-9]\d*)"
LONG_BAG = 1000  # what is kept of a bag near the limit


def guess_lists(name: str, column: pa.Array, data: Data) -> Guess:
    """Of a column whose type is a list."""
    if is_spark_vector(column.type):
        return _vector(name, column, data) or left_out(
            "its vectors differ in length, or are too long"
        )
    lists = to_lists(column)
    if not len(lists.items):
        return left_out("it is empty")
    if pa.types.is_nested(lists.items.type):
        return left_out("it is a list of lists or of structs: flatten it, as data.sql can")
    if not data.in_catalog and isinstance(format := FORMATS[data.format], Sparse):
        return _entries(name, column, format.list_kind(name), data)
    if lists.weights is None and (guess := _vector(name, column, data)):
        return guess
    settings: Json = {}
    if pa.types.is_union(column.type) and len((text := to_text(column.field(1), name)).values):
        settings = _separators(text) or {}
    return _bag(name, column, settings, data)


def guess_lists_in_text(name: str, column: pa.Array, text: Text, data: Data) -> Guess | None:
    """None if the text does not hold lists."""
    numbers = r"^[-+.\deE\s,;|\[\]{}()]+$"
    if share(text, numbers) > 0.9 and (guess := _vector(name, column, data)):
        return guess
    source = new_source(name, data)
    printed = printed_lists(text.values, source, Feature().separator)
    if printed and printed[1].mean() > 0.3:
        if len(source.problems) > MAX_UNREADABLE * len(text.values):
            return left_out(next(iter(source.problems.values())).partition(": ")[2])
        return _bag(name, column, {}, data)
    settings = {"separator": ","} if holds_comma_lists(name, text) else _separators(text)
    return None if settings is None else _bag(name, column, settings, data)


def holds_comma_lists(name: str, text: Text) -> bool:
    """Whether cells such as `20,43` are lists of ids, and not numbers with a comma in them."""
    if not share(text, ",") or share(text, rf"^{_WHOLE}(, ?{_WHOLE})*$") < 1 - MAX_UNREADABLE:
        return False  # some decimals and some thousands start with a 0, and no id does
    if name in names.LISTS:
        return True
    if name in names.QUANTITIES:
        return False
    cells = [cell.split(",") for cell in text.values.to_pylist()]
    if any(len(cell) > 2 and {len(item) for item in cell[1:]} != {3} for cell in cells):
        return True
    before = {cell[0] for cell in cells}
    after = {item.strip() for cell in cells for item in cell[1:]}
    if sum(len(item) > 1 for item in after) >= 50:  # five of so many decimals would start with 0
        return True
    # A list draws all its items from one stock, and does not repeat one.
    are_alike = len(before & after) >= 0.6 * len(after) and len(after) >= 0.3 * len(before)
    repeats = any(len(set(cell)) < len(cell) for cell in cells)
    return are_alike and len(after) > 2 and not repeats


def _separators(text: Text) -> Json | None:
    """A list's items recur far more than the lists do, or are cells by themselves too."""
    for separator, most_distinct in _SEPARATORS.items():
        if not (lists_share := share(text, re.escape(separator))):
            continue
        lists = text.values.filter(pc.match_substring(text.values, separator))
        listed = pc.utf8_trim_whitespace(pc.split_pattern(lists, separator).flatten())
        are_cells = to_mask(pc.is_in(listed, text.values)).mean() > 0.8
        are_cells &= separator != " " and len(lists) > 2
        if lists_share < 0.1 and not are_cells:
            continue
        settings = {"separator": separator}
        items = pc.utf8_trim_whitespace(pc.split_pattern(text.values, separator).flatten())
        for mark in ":\x03":
            if to_mask(pc.match_substring_regex(items, rf"^.+{mark}[-+]?[\d.]+$")).mean() > 0.9:
                settings["weight_separator"] = mark
                items = pc.replace_substring_regex(items, f"{mark}[^{mark}]*$", "")
        if are_cells or len(items.unique()) < most_distinct * len(items):
            return settings
    return None


def _vector(name: str, column: pa.Array, data: Data) -> Guess | None:
    """Ids are whole, and only their padding is below 0. None for what may be those."""
    source = new_source(name, data)
    vectors = to_vectors(column, source, Feature().separator)
    lengths = vectors.lengths[vectors.lengths > 0]
    if not len(lengths) or len(source.problems) > MAX_UNREADABLE * len(column):
        return None
    values = vectors.values
    has_fractions = (values != np.floor(values)).mean() > 0.01 if len(values) else False
    is_bits = lengths.min() > 2 and set(np.unique(values)) == {0, 1}
    if not (has_fractions or is_bits or (values < -1).any() or is_spark_vector(column.type)):
        return None
    length = int(np.median(lengths))
    if (lengths != length).sum() <= MAX_UNREADABLE * len(column) and length <= MAX_VECTOR:
        return Guess({name: {"kind": "vector"}}, [f"{length:,} numbers"])
    if has_fractions and len(np.unique(values)) > 100:
        return left_out(f"lists of {lengths.min():,} to {lengths.max():,} numbers: no one vector")
    return None


def _bag(name: str, column: pa.Array, settings: Json, data: Data) -> Guess:
    lists = to_entries(column, new_source(name, data), Feature("multi", **settings))
    items = in_plain_spelling(to_text(lists.items, name), [])
    feature, notes = {"kind": "multi", **settings}, []
    if padding := _padding(items, lists):
        feature["missing"] = [padding]
        notes.append(f"{padding} looks like padding")
    if lists.lengths.max() > MAX_VALUES / 2:
        feature |= {"max_length": LONG_BAG, "keep": "last"}
        notes.append(f"it has up to {lists.lengths.max():,} values")
    if lists.weights is not None:
        weights = np.abs(to_numbers(lists.weights, new_source(name, data)))
        if np.nansum(weights) > HEAVY_WEIGHT * len(weights):
            return left_out(
                f"its values have weights of about {np.nanmean(weights):,.0f}: scale them"
            )
    elif np.mean(lists.lengths) > 20:
        feature["pooling"] = "mean"
    return Guess({name: feature}, notes, items=(items, lists.rows()))


def _padding(items: Text, lists: Lists) -> str | None:
    """A value that fills lists up to one length, from one end."""
    lengths = lists.lengths[lists.lengths > 0]
    if not len(lengths) or lengths.max() < 2 or (lengths == lengths.max()).mean() < 0.9:
        return None
    within_row = np.diff(lists.rows()) == 0
    for word in _PADDING:
        is_word = items.spread(to_mask(pc.equal(items.values, word)), False)
        steps = np.diff(is_word.astype(np.int8))[within_row]
        if (
            is_word.mean() > 0.02
            and min((steps > 0).sum(), (steps < 0).sum()) < 0.02 * is_word.sum()
        ):
            return word
    return None


def _entries(name: str, column: pa.Array, kind: str, data: Data) -> Guess:
    """An index with a value stands for a category if that is 1, and often for a number if not."""
    lists, source = to_lists(column), new_source(name, data)
    assert lists.weights is not None
    weights = np.nan_to_num(to_numbers(lists.weights, replace(source, rows=lists.rows())))
    indexes = lists.items.unique().to_pylist()
    is_single, is_weighted = lists.lengths.max() == 1, (weights != 1).any()
    if kind == "numeric" or (is_single and is_weighted and len(indexes) == 1):
        return Guess({name: {"kind": "numeric"}}, numbers=to_numbers(column, source))
    if is_single and not is_weighted:
        return Guess({name: {"kind": kind}}, ids=to_text(single(column, source)[0], name))
    if np.abs(weights).mean() > HEAVY_WEIGHT / 5 and len(indexes) <= MAX_INDEX_COLUMNS:
        features = {f"index_{index}": {"kind": "numeric"} for index in indexes}
        return Guess(features, [f"field {name} holds numbers"])
    return _bag(name, column, {}, data)
