"""Reads a column's cells as ids, numbers or times.

Features, labels, weights, groups, keys and side tables all read through `Values`. So a value means
the same in each of them, whichever type or format carries it.
"""

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.features import spellings
from xdeepfm.pipelines.features.cells import ColumnContext, Text, single, to_text
from xdeepfm.pipelines.features.numbers import rounded_floats, rounded_text, to_numbers
from xdeepfm.pipelines.features.times import to_times
from xdeepfm.pipelines.readers.records import Records

_LOST_DIGITS = (
    "is an id that was rounded to a float, and has lost digits. Keep ids as text or as integers, "
    "which in pandas need the dtype Int64 if one is missing"
)


class Values:
    """Reads a column that has one value a row. A cell that cannot be read rejects its row."""

    def __init__(self, cells: pa.Array, context: ColumnContext) -> None:
        self.cells, self.context = cells, context

    @classmethod
    def of(cls, records: Records, name: str, data: Data) -> "Values":
        return cls(records.columns[name], ColumnContext(name, data, records.problems))

    def ids(self, exact: bool = False) -> Text:
        """Returns each id in its plain spelling or, if `exact`, as it is written."""
        return self.written_and_ids(exact)[1]

    def written_and_ids(self, exact: bool = False) -> tuple[Text, Text]:
        """Returns the cells as they are written, and `ids`. They are one object if they agree."""
        context, cells = self.context, self._one_id_each()
        missing = spellings.missing_ids(context, exact)
        written = ids = to_text(cells, context.name, missing)
        if not exact:
            ids = spellings.in_plain_spelling(
                written, missing, context.data.decimal, context.legacy
            )
        self._reject_rounded(cells, written, ids, has_odd_spellings=exact or ids is not written)
        return written, ids

    def numbers(self) -> np.ndarray:
        """Returns float64 values, with NaN for a missing one."""
        return to_numbers(self.cells, self.context)

    def times(self, layout: str | None, guess_unit: bool = False) -> np.ndarray:
        """Returns seconds since 1970, with NaN for a missing time. See `to_times`."""
        return to_times(self.cells, self.context, layout, guess_unit)

    def _one_id_each(self) -> pa.Array:
        cells = self.cells
        if self.context.rows is None:  # or else they are the entries of lists already
            cells, weights = single(cells, self.context)
            if weights is not None:
                weighted = np.nan_to_num(to_numbers(weights, self.context), nan=1) != 1
                reason = "a value with a weight. Use `kind: multi`, or `kind: numeric`"
                self.context.reject(weighted, reason)
        return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells

    def _reject_rounded(
        self, cells: pa.Array, written: Text, ids: Text, has_odd_spellings: bool
    ) -> None:
        if self.context.legacy:
            return
        if pa.types.is_floating(cells.type):
            rounded = rounded_floats(cells)
        elif has_odd_spellings:
            rounded = rounded_text(written)
        else:
            return
        self.context.reject(
            rounded & (ids.index >= 0), lambda cell: f"{written.at(cell)!r} {_LOST_DIGITS}"
        )
