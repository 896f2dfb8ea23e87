"""A part of a time, such as its hour, as a category."""

import pyarrow as pa

from xdeepfm.pipelines.features.cells import Source, whole_numbers
from xdeepfm.pipelines.features.kinds.base import VOCABULARY_OPTIONS, Kind, Parsed
from xdeepfm.pipelines.features.times import time_part, to_times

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
        """In a split by time, the day's last hours are in no training row. They are not new ids."""
        feature = self.features[name]
        return [] if feature.min_count else [str(each) for each in _VALUES.get(feature.part, [])]

    def parse(self, name: str, cells: pa.Array, source: Source) -> Parsed:
        feature = self.features[name]
        seconds = to_times(cells, source, feature.format)
        return Parsed(whole_numbers(time_part(seconds, feature.part)))
