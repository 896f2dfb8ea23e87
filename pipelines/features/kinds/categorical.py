"""A categorical feature has one id in each row."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from xdeepfm.configs.checks import require, require_defaults, require_features
from xdeepfm.pipelines.features.cells import ColumnContext, Text
from xdeepfm.pipelines.features.kinds.base import (
    VOCABULARY_OPTIONS,
    InferredOptions,
    Kind,
    Observations,
    Parsed,
)
from xdeepfm.pipelines.features.spellings import missing_ids, plain_text, two_spellings
from xdeepfm.pipelines.features.values import Values

TABLE_OPTIONS = VOCABULARY_OPTIONS | {"hash_buckets", "vectors", "exact"}


class Categorical(Kind):
    options = TABLE_OPTIONS | {"column", "share", "missing"}
    sliced_by_default = True

    def check(self, name: str) -> None:
        super().check(name)
        feature, key = self.features[name], f"features.{name}"
        if owner := feature.share:
            require_features([owner], f"{key}.share", self.features)
            require(
                "vectors" in self.kinds[owner].options and not self.features[owner].share,
                f"{key}.share must name a categorical or multi feature with a table of its own.",
            )
            reason = f"belongs on {owner!r}, which owns the table"
            require_defaults(feature, TABLE_OPTIONS, key, reason)

    def parse(self, name: str, cells: pa.Array, context: ColumnContext) -> Parsed:
        return self.parse_ids(name, Values(cells, context), np.arange(len(cells)))

    def parse_plain(self, name: str, cells: list[Any], context: ColumnContext) -> Parsed | None:
        text = self.plain_ids(name, cells, context)
        return None if text is None else Parsed(text)

    def plain_ids(self, name: str, cells: list[Any], context: ColumnContext) -> Text | None:
        return plain_text(cells, context.data.missing and missing_ids(context, self.is_exact(name)))

    def parse_ids(self, name: str, values: Values, rows: np.ndarray) -> Parsed:
        """Parses values as ids. `rows` has each value's row."""
        written, text = values.written_and_ids(self.is_exact(name))
        return Parsed(text, respelt=None if text is written else (written, text, rows))

    def observe(self, name: str, cells: Parsed, files: np.ndarray) -> Observations:
        if cells.respelt is None or self.features[self.table(name)].exact is not None:
            return Counter()
        written, merged, rows = cells.respelt
        pair = two_spellings(written, merged, files[rows])
        return Counter([pair] if pair else [])

    def infer_options(self, name: str, found: Observations) -> InferredOptions | None:
        """Makes the feature exact.

        A tool spells a value in one way, so two spellings in a file are two values.
        """
        first, second = min(found)
        warning = (
            f"A training file has both {first!r} and {second!r} in {name}, so its values are read "
            f"exactly as they are written. If those two are one value, set "
            f"features.{self.table(name)}.exact=false."
        )
        return InferredOptions(
            {"exact": True}, changes_rows=True, warning=warning, owner=self.table(name)
        )
