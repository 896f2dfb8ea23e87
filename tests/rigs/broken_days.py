"""Ways in which a real day's log breaks. Each comes with the words by which it must be refused."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

LOST = "some positives may be lost"


@dataclass(frozen=True)
class Columns:
    """Those of a log that the faults touch."""

    label: str
    key: str  # an id, which is emptied, respelt, and swapped with `other`
    other: str
    number: str
    needed: str  # a row cannot be read without it


def replaced(table: pa.Table, name: str, values: object) -> pa.Table:
    return table.set_column(table.schema.get_field_index(name), name, [values])


def faults(names: Columns) -> dict[str, tuple[Callable[[pa.Table], pa.Table], str]]:
    """By name: what it does to a table with one row for each label, and the refusal's words."""
    draw = np.random.default_rng(0)

    def shuffled(day: pa.Table) -> pa.Table:
        return replaced(day, names.label, draw.permutation(day[names.label].to_numpy()))

    def one_class(day: pa.Table) -> pa.Table:
        labels = day[names.label].to_numpy()
        return replaced(day, names.label, labels * (draw.random(len(day)) < 0.03))

    def lost_clicks(day: pa.Table) -> np.ndarray:
        return (day[names.label].to_numpy() == 1) & (draw.random(len(day)) < 0.25)

    def unclicked(day: pa.Table) -> pa.Table:
        return replaced(day, names.label, day[names.label].to_numpy() * ~lost_clicks(day))

    def partly_repeated(day: pa.Table) -> pa.Table:
        return pa.concat_tables([day, day.filter(draw.random(len(day)) < 0.1)])

    def empty(day: pa.Table) -> pa.Table:
        return replaced(day, names.key, pa.nulls(len(day), day[names.key].type))

    def swapped(day: pa.Table) -> pa.Table:
        swap = {names.key: names.other, names.other: names.key}
        return day.rename_columns(swap)

    def respelt(day: pa.Table) -> pa.Table:
        text = day[names.key].combine_chunks().cast(pa.string())
        return replaced(day, names.key, pc.binary_join_element_wise("id", text, "-"))

    def other_unit(day: pa.Table) -> pa.Table:
        return replaced(day, names.number, day[names.number].to_numpy() * 100)

    def leaking(day: pa.Table) -> pa.Table:
        """The positive rows get the largest numbers, so the column's values stay as they were."""
        places = np.argsort(np.argsort(day[names.label].to_numpy(), kind="stable"))
        return replaced(day, names.number, np.sort(day[names.number].to_numpy())[places])

    def emptied_by_a_click(day: pa.Table) -> pa.Table:
        is_emptied = (day[names.label].to_numpy() == 1) & (draw.random(len(day)) < 0.6)
        return replaced(
            day, names.key, pc.if_else(is_emptied, None, day[names.key].combine_chunks())
        )

    def unreadable(day: pa.Table) -> pa.Table:
        text = day[names.needed].combine_chunks().cast(pa.string())
        return replaced(day, names.needed, pc.if_else(draw.random(len(day)) < 0.5, text, "#?"))

    return {
        "shuffled labels": (shuffled, "labels may be broken"),
        "nearly all labels one class": (one_class, "nearly all its labels are of one class"),
        "a key column empty": (empty, f"{names.key} is empty"),
        "two columns swapped": (swapped, "seem to be swapped"),
        "ids in a new spelling": (respelt, f"values of {names.key} are unknown"),
        "a number in another unit": (other_unit, f"the numbers in {names.number} are"),
        "a number leaks the label": (leaking, f"{names.number} seems to leak the label"),
        "an empty cell leaks the label": (emptied_by_a_click, f"{names.key} seems to leak"),
        "half the rows lost": (lambda day: day[: len(day) // 2], "rows, where"),
        "half the rows unreadable": (unreadable, "rows cannot be read"),
        "every row twice": (lambda day: pa.concat_tables([day, day]), "there twice"),
        "a quarter of the clicks dropped": (lambda day: day.filter(~lost_clicks(day)), LOST),
        "a quarter of the clicks unlabelled": (unclicked, LOST),
        "a tenth of the rows repeated": (partly_repeated, "of its rows repeat another"),
    }
