"""A multi feature has a bag of weighted values in each row. A sequence is such a bag, in order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.configs.checks import require, require_defaults, require_features
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import MAX_SEQUENCE, Feature
from xdeepfm.pipelines.features.bags import IDS, VALUE, WEIGHTS, Column
from xdeepfm.pipelines.features.cells import (
    ColumnContext,
    Lists,
    Text,
    as_strings,
    merge_lists,
    text_and_lists,
    to_lists,
    to_mask,
)
from xdeepfm.pipelines.features.kinds.base import (
    MAX_VALUES,
    Ids,
    InferredOptions,
    Learned,
    ModelInputs,
    Observations,
    Parsed,
)
from xdeepfm.pipelines.features.kinds.categorical import Categorical
from xdeepfm.pipelines.features.printed import may_be_printed, printed_lists
from xdeepfm.pipelines.features.values import Values

MAX_WEIGHT = 1e9
_LIST_OPTIONS = {"separator", "weight_separator", "pooling", "max_length", "keep"}
_SEPARATORS = (",", ";", "|", "\t", "^", "\x02")  # Hive writes the last
_ROWS, _SPLIT_ROWS = "rows", "split rows"  # among the findings, beside each separator's count
_RARE, _COMMON = 0.01, 0.1  # shares of the rows
DEFAULT_LENGTH = 50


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
        """Returns the options by which the feature's cells are read."""
        return self.features[name]

    def parse(self, name: str, cells: pa.Array, context: ColumnContext) -> Parsed:
        text, _ = text_and_lists(cells)
        if text is not None and pa.types.is_floating(text.type):
            Values(text, context).ids()  # once it is text, nothing shows that a float32 lost digits
        lists = to_entries(cells, context, self.as_bag(name))
        rows = lists.rows()
        ids = self.parse_ids(name, Values(lists.items, replace(context, rows=rows)), rows)
        parsed = self._bags(name, lists, ids, context)
        parsed.has_several = None if text is None else lists.lengths > 1
        return parsed

    def parse_plain(self, name: str, cells: list[Any], context: ColumnContext) -> Parsed | None:
        feature, items, lengths = self.as_bag(name), [], []
        for cell in cells:
            if type(cell) is str and feature.weight_separator is None and not may_be_printed(cell):
                cell = cell.split(feature.separator)
            if cell is not None and type(cell) is not list:
                return None
            items += cell or []
            lengths.append(len(cell or []))
        text = self.plain_ids(name, items, context)
        if text is None:
            return None
        return self._bags(name, Lists(items, np.array(lengths)), Parsed(text), context)

    def observe(self, name: str, cells: Parsed, files: np.ndarray) -> Observations:
        """Also counts other separators in the values, if the configured one splits few rows."""
        found, trained_on = super().observe(name, cells, files), files >= 0
        if cells.has_several is None or self.is_legacy(name):
            return found
        assert cells.text is not None and cells.lengths is not None
        found[_ROWS] = int((trained_on & (cells.lengths > 0)).sum())
        found[_SPLIT_ROWS] = int((trained_on & cells.has_several).sum())
        if found[_SPLIT_ROWS] <= _RARE * found[_ROWS]:
            index = cells.text.index[trained_on.repeat(cells.lengths)]
            found += _count_separators(cells.text.values, index)
        return found

    def infer_options(self, name: str, found: Observations) -> InferredOptions | None:
        """Infers the separator.

        A bag that never has two values is most likely split at the wrong one.
        """
        feature, other = self.features[name], _likeliest_separator(found)
        if other and other not in (feature.separator, feature.weight_separator):
            if feature.separator == Feature().separator:
                note = f"features.{name}: its values are split at {other!r}."
                return InferredOptions({"separator": other}, changes_rows=True, note=note)
            if found[other] >= _COMMON * found[_ROWS]:
                raise UserError(
                    f"features.{name}.separator is {feature.separator!r}, which splits "
                    f"{found[_SPLIT_ROWS]:,} of {found[_ROWS]:,} training rows, while "
                    f"{found[other]:,} have {other!r}. Set that as the separator or, if a cell is "
                    "one value, use `kind: categorical`."
                )
        spellings = Counter({key: count for key, count in found.items() if isinstance(key, tuple)})
        return super().infer_options(name, spellings) if spellings else None

    def _bags(self, name: str, lists: Lists, ids: Parsed, context: ColumnContext) -> Parsed:
        """Drops the missing entries and those past `max_length`, and weighs the rest."""
        feature, rows, text = self.as_bag(name), lists.rows(), ids.text
        assert text is not None
        usable = text.index >= 0
        weights = np.ones(len(rows))
        if lists.weights is not None:
            entries = replace(context, rows=rows, data=replace(context.data, missing=[]))
            weights = Values(lists.weights, entries).numbers()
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
        context.reject(lengths > MAX_VALUES, reason)

        weights = weights[kept]
        if feature.pooling == "mean":
            # A sum with weights of 1/n stays right when a bag spans row shards.
            weights = weights / lengths[rows[kept]]
        return Parsed(Text(text.given, text.index[kept]), lengths, weights, respelt=ids.respelt)


def _count_separators(values: pa.Array, index: np.ndarray) -> Observations:
    """Counts the cells, given by their index in `values`, that hold each separator."""
    counts = np.bincount(index, minlength=len(values))
    holding = {mark: to_mask(pc.match_substring(values, mark)) for mark in (*_SEPARATORS, " ")}
    if not _are_lists_of_words(values.filter(holding[" "])):
        del holding[" "]
    return Counter({mark: int(counts[chosen].sum()) for mark, chosen in holding.items()})


def _are_lists_of_words(values: pa.Array) -> bool:
    """Tells lists from names such as `New York`: a list's words are ids, are many, or recur."""
    words = pc.utf8_split_whitespace(values).flatten()
    are_ids = pc.match_substring_regex(words, "[0-9]").true_count == len(words)
    return bool(are_ids or len(words) >= 3 * len(values) or len(words.unique()) <= len(values))


def _likeliest_separator(found: Observations) -> str | None:
    mark = max(_SEPARATORS, key=found.__getitem__)
    if found[" "] >= _COMMON * found[_ROWS] and found[mark] < _COMMON * found[" "]:
        mark = " "
    return mark if found[_SPLIT_ROWS] < _RARE * found[mark] else None


def to_entries(cells: pa.Array, context: ColumnContext, feature: Feature) -> Lists:
    """Returns each cell's entries. A cell is a list, a printed list, or text with separators."""
    text, given = text_and_lists(cells)
    lists = Lists.none(len(cells)) if given is None else to_lists(given)
    if text is None:
        return lists
    text = as_strings(text, context.name)
    if found := printed_lists(text, context, feature.separator):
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


class History(Multi):
    """Holds a history's values in their order, oldest first, in the table of a target feature.

    It is stored as a bag of mean weights, which is what first-order weights and trees take, with
    its length as a dense value. model/layers/attention.py pools its embeddings.
    """

    options = frozenset({"column", "share", "target", "missing", "separator", "max_length"})

    def check(self, name: str) -> None:
        feature, key = self.features[name], f"features.{name}"
        require(
            feature.target is not None,
            f"{key}.target is not set. Name the feature that its values are compared with, such "
            "as the item.",
        )
        target = str(feature.target)
        require_features([target], f"{key}.target", self.features)
        require(
            "share" in self.kinds[target].options and self.kinds[target] is not self,
            f"{key}.target must name a categorical or multi feature.",
        )
        require(
            feature.share in (None, target, self.table(name)),
            f"{key}.share must be {self.table(name)!r}: a sequence uses its target's table.",
        )
        require(
            self.longest_bag(name) <= MAX_SEQUENCE,
            f"{key}.max_length must be at most {MAX_SEQUENCE:,}.",
        )
        require(feature.separator != "", f"{key} has an empty separator.")

    def table(self, name: str) -> str:
        target = str(self.features[name].target)
        return self.features[target].share or target

    def stored_columns(self, name: str) -> list[str]:
        return [IDS, WEIGHTS, VALUE]

    def model_inputs(self, name: str) -> ModelInputs:
        return ModelInputs(sequence=self.longest_bag(name), target=self.features[name].target)

    def longest_bag(self, name: str) -> int:
        return self.features[name].max_length or DEFAULT_LENGTH

    def as_bag(self, name: str) -> Feature:
        length = self.longest_bag(name)
        return replace(self.features[name], max_length=length, keep="last", pooling="mean")

    def encode(
        self, names: Sequence[str], parsed: Mapping[str, Parsed], learned: Learned, ids: Ids
    ) -> dict[str, Column]:
        columns = super().encode(names, parsed, learned, ids)
        for name in names:
            columns[f"{VALUE}:{name}"] = Column(np.asarray(parsed[name].lengths, np.float32))
        return columns
