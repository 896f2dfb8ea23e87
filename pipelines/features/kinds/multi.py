"""A bag of values a row, each with a weight."""

from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.checks import require, require_defaults
from xdeepfm.configs.schema import Feature
from xdeepfm.pipelines.features.bags import IDS, WEIGHTS
from xdeepfm.pipelines.features.cells import (
    Lists,
    Source,
    Text,
    as_strings,
    merge_lists,
    text_and_lists,
    to_lists,
)
from xdeepfm.pipelines.features.kinds.base import MAX_VALUES, Parsed
from xdeepfm.pipelines.features.kinds.categorical import Categorical
from xdeepfm.pipelines.features.numbers import to_numbers
from xdeepfm.pipelines.features.printed import may_be_printed, printed_lists
from xdeepfm.pipelines.features.spellings import plain_text

MAX_WEIGHT = 1e9
_LIST_OPTIONS = {"separator", "weight_separator", "pooling", "max_length", "keep"}


class Multi(Categorical):
    options = Categorical.options | _LIST_OPTIONS
    sliced_by_default = False
    json_types = ("array", "object", "string", "number")
    tree_input = "member"

    def check(self, name: str) -> None:
        feature, key = self.features[name], f"features.{name}"
        separators = feature.separator, feature.weight_separator
        require("" not in separators, f"{key} has an empty separator.")
        if feature.max_length is None:
            require_defaults(feature, ["keep"], key, "needs max_length")
        super().check(name)

    def stored_columns(self, name: str) -> list[str]:
        return [IDS, WEIGHTS]

    def is_multi_valued(self, name: str) -> bool:
        return True

    def as_bag(self, name: str) -> Feature:
        """The options by which its cells are read."""
        return self.features[name]

    def parse(self, name: str, cells: pa.Array, source: Source) -> Parsed:
        lists = to_entries(cells, source, self.as_bag(name))
        return self._bags(
            name, lists, self.parse_ids(name, lists.items, source, lists.rows()), source
        )

    def parse_plain(self, name: str, cells: list[Any], source: Source) -> Parsed | None:
        feature, items, lengths = self.as_bag(name), [], []
        for cell in cells:
            if type(cell) is str and feature.weight_separator is None and not may_be_printed(cell):
                cell = cell.split(feature.separator)
            if cell is not None and type(cell) is not list:
                return None
            items += cell or []
            lengths.append(len(cell or []))
        text = plain_text(items, source.data.missing)
        if text is None:
            return None
        return self._bags(name, Lists(items, np.array(lengths)), Parsed(text), source)

    def _bags(self, name: str, lists: Lists, ids: Parsed, source: Source) -> Parsed:
        """Drops the missing entries and those past `max_length`, and weighs the rest."""
        feature, rows, text = self.as_bag(name), lists.rows(), ids.text
        assert text is not None
        usable = text.index >= 0
        weights = np.ones(len(rows))
        if lists.weights is not None:
            entries = replace(source, rows=rows, data=replace(source.data, missing=[]))
            weights = to_numbers(lists.weights, entries)
            entries.reject(np.abs(weights) > MAX_WEIGHT, f"a weight beyond {MAX_WEIGHT:g}")
            usable &= np.abs(weights) <= MAX_WEIGHT  # and drops entries whose weight is missing

        kept = usable.nonzero()[0]
        lengths = np.bincount(rows[kept], minlength=len(lists.lengths))
        if feature.max_length is not None:
            place = np.arange(len(kept)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
            if feature.keep == "last":
                place = lengths[rows[kept]] - 1 - place
            kept = kept[place < feature.max_length]
            lengths = np.minimum(lengths, feature.max_length)
        reason = f"over {MAX_VALUES:,} values, which is the limit. Set max_length"
        source.reject(lengths > MAX_VALUES, reason)

        weights = weights[kept]
        if feature.pooling == "mean":
            # A sum with weights of 1/n stays right when a bag spans row shards.
            weights = weights / lengths[rows[kept]]
        return Parsed(Text(text.given, text.index[kept]), lengths, weights, respelt=ids.respelt)


def to_entries(cells: pa.Array, source: Source, feature: Feature) -> Lists:
    """Each cell is a list, a printed list, or text with separators."""
    text, given = text_and_lists(cells)
    lists = Lists.none(len(cells)) if given is None else to_lists(given)
    if text is None:
        return lists
    text = as_strings(text, source.name)
    if found := printed_lists(text, source, feature.separator):
        printed, is_printed = found
        lists, text = merge_lists(lists, printed), pc.if_else(is_printed, None, text)
    return merge_lists(
        lists, _with_weights(to_lists(pc.split_pattern(text, feature.separator)), feature)
    )


def _with_weights(lists: Lists, feature: Feature) -> Lists:
    if feature.weight_separator is None:
        return lists
    pairs = pc.split_pattern(lists.items, feature.weight_separator, max_splits=1, reverse=True)
    offsets = pairs.offsets.to_numpy()
    given = pairs.values.take(pa.array(offsets[1:] - 1, mask=np.diff(offsets) < 2))
    return Lists(pairs.values.take(offsets[:-1]), lists.lengths, given.fill_null("1"))
