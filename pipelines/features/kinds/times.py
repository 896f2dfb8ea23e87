"""A time feature takes a part of a time, such as its hour, as a category."""

from collections import Counter

import numpy as np
import pyarrow as pa

from xdeepfm.pipelines.features.cells import ColumnContext, whole_numbers
from xdeepfm.pipelines.features.kinds.base import (
    VOCABULARY_OPTIONS,
    InferredOptions,
    Kind,
    Observations,
    Parsed,
)
from xdeepfm.pipelines.features.times import column_unit, count_units, time_part
from xdeepfm.pipelines.features.values import Values

_VALUES = {
    "minute": range(60),
    "hour": range(24),
    "weekday": range(7),
    "weekend": range(2),
    "hour_of_week": range(7 * 24),
    "day": range(1, 32),
    "month": range(1, 13),
}


class Time(Kind):
    options = VOCABULARY_OPTIONS | {"column", "missing", "part", "format"}
    sliced_by_default = True
    json_types = ("string", "number")
    most_values = 7 * 24

    def fixed_values(self, name: str) -> list[str]:
        """Lists every value of the part.

        Under a split by time, some hours may be in no training row.
        """
        feature = self.features[name]
        return [] if feature.min_count else [str(each) for each in _VALUES.get(feature.part, [])]

    def parse(self, name: str, cells: pa.Array, context: ColumnContext) -> Parsed:
        feature, values = self.features[name], Values(cells, context)
        seconds = values.times(feature.format, guess_unit=True)
        return Parsed(whole_numbers(time_part(seconds, feature.part)), raw=values)

    def observe(self, name: str, cells: Parsed, files: np.ndarray) -> Observations:
        """Counts units in every row, since some rows are rejected until the unit is known."""
        layout = self.features[name].format
        if cells.raw is None or layout not in (None, "unix") or self.is_legacy(name):
            return Counter()
        return count_units(cells.raw.cells, cells.raw.context, layout)

    def infer_options(self, name: str, found: Observations) -> InferredOptions | None:
        if (unit := column_unit(found, self.features[name].format)) is None:
            return None
        note = f"features.{name}: its numbers are read in the format {unit}."
        return InferredOptions({"format": unit}, changes_rows=True, note=note)
