"""What is inferred about one column."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow.compute as pc

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.evaluation.quality.label_signal import CodedColumn
from xdeepfm.pipelines.features.cells import ColumnContext, Text, to_mask
from xdeepfm.pipelines.features.classes import FEWEST_REJECTED
from xdeepfm.pipelines.readers.records import Problems
from xdeepfm.pipelines.storage import Json

MAX_UNREADABLE = 0.005  # the share of a column's cells that may fail to be read as its kind
MAX_OF_A_CLASS = 0.05  # the same among the positive rows, and among the negative ones


@dataclass
class Guess:
    features: dict[str, Json] = field(default_factory=dict)  # none, if the column is left out
    notes: list[str] = field(default_factory=list)
    is_row_id: bool = False
    # The sample's cells, as whichever of these they can be:
    ids: Text | None = None
    numbers: np.ndarray | None = None
    seconds: np.ndarray | None = None
    time_format: str | None = None
    items: tuple[Text, np.ndarray] | None = None  # of lists, and the row of each

    def leave_out(self, reason: str) -> None:
        self.features, self.notes = {}, [reason]

    def is_numeric(self) -> bool:
        return any(feature["kind"] == "numeric" for feature in self.features.values())

    def coded(self) -> list[CodedColumn]:
        """Returns its single values, in each way in which its features read them."""
        kinds, columns = {feature["kind"] for feature in self.features.values()}, []
        if self.ids is not None and kinds != {"numeric"}:
            columns.append(CodedColumn(self.ids.index + 1))
        if self.numbers is not None and "numeric" in kinds:
            columns.append(CodedColumn.of_numbers(self.numbers))
        return columns


def left_out(reason: str) -> Guess:
    return Guess(notes=[reason])


def are_too_many(rejected: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a column would cost too many rows, in all or of one class."""
    if rejected.mean() > MAX_UNREADABLE:
        return True
    classes = rejected[labels], rejected[~labels]
    return any(own.sum() >= max(FEWEST_REJECTED, MAX_OF_A_CLASS * len(own)) for own in classes)


def new_source(name: str, data: Data) -> ColumnContext:
    return ColumnContext(name, data, Problems())


def share(text: Text, pattern: str) -> float:
    """The share that match, of the cells that are not missing."""
    matching = to_mask(pc.match_substring_regex(text.values, pattern))
    return float(matching[text.index[text.index >= 0]].mean())
