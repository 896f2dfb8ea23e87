"""Which values of `data.position` get an effect, and which effect each cell then takes."""

import numpy as np
import pyarrow as pa
import pytest

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.features.positions import (
    MAX_COUNTED,
    MAX_POSITIONS,
    PositionCounts,
    position_indices,
    read_positions,
)
from xdeepfm.pipelines.readers.records import Records

DATA = Data(position="slot")


def read(cells):
    return read_positions(Records({"slot": pa.array(cells)}, np.arange(len(cells)), 0), DATA)


def counted(cells, labels=None, parts=3):
    keys, names = read(cells)
    labels = np.arange(len(cells)) % 2 == 0 if labels is None else np.array(labels, bool)
    total = PositionCounts()
    for rows in np.array_split(np.arange(len(cells)), parts):
        total.add(PositionCounts.of(keys[rows], labels[rows], names))
    return total


def names_taken(positions, cells):
    names = [*(each["name"] for each in positions), "mean"]
    return [names[at] for at in position_indices(positions, read(cells)[0])]


@pytest.mark.parametrize("first", [0, 1])
def test_the_lowest_number_is_the_top_however_it_is_spelt(first):
    positions = counted([10, first, 2] * 50).positions(DATA)
    assert [(each["name"], each["rows"], each["positives"]) for each in positions] == [
        (str(first), 50, 25),
        ("2", 50, 25),
        ("10", 50, 25),
    ]
    for cells in ([2, 10], [2.0, 10.0], ["2.0", " 10"]):
        assert names_taken(positions, cells) == ["2", "10"]
    unseen = ["0", "9", "5000", "-1", "top", None]
    assert names_taken(positions, unseen) == [str(first), "2", "10", "mean", "mean", "mean"]


def test_the_best_common_slot_is_the_top_and_rare_ones_take_the_mean():
    rates = {
        "side": (1000, 0.1),
        "hero": (400, 0.4),
        "promo": (60, 0.9),
        "x": (3, 1),
        None: (90, 0),
    }
    cells = [name for name, (rows, _) in rates.items() for _ in range(rows)]
    labels = [at < rows * rate for rows, rate in rates.values() for at in range(rows)]
    positions = counted(cells, labels).positions(DATA)
    assert [each["name"] for each in positions] == ["hero", "side", "promo", "(missing)"]
    found = names_taken(positions, ["side", "", "x", "new", "3"])
    assert found == ["side", "(missing)", "mean", "mean", "mean"]


def test_rare_numbers_share_an_effect_with_their_neighbours():
    cells = [0] * 2 + [1] * 500 + [1001] * 500 + [1002] * 500 + [*range(2000, 2045)]
    names = [each["name"] for each in counted(cells).positions(DATA)]
    assert names == ["0 to 1", "1001", "1002", "2000 to 2019", "2020 to 2044"]


def test_very_many_positions_give_a_bounded_number_of_effects():
    cells = np.random.default_rng(0).lognormal(7, 2.5, 60_000).astype(int)
    counts = counted(cells)
    positions = counts.positions(DATA)
    assert len(counts.keys) == MAX_COUNTED and 100 < len(positions) <= MAX_POSITIONS
    indices = position_indices(positions, np.sort(cells).astype(float))
    assert (np.diff(indices) >= 0).all() and set(indices) == set(range(len(positions)))


@pytest.mark.parametrize("cells", [[None] * 200, [f"request {at}" for at in range(200)]])
def test_a_column_that_holds_no_position_is_refused(cells):
    with pytest.raises(UserError, match="no value of 'slot' is in enough training rows"):
        counted(pa.array(cells, pa.string())).positions(DATA)


@pytest.mark.parametrize("no_click", [None, 0])
def test_a_position_that_only_clicks_have_is_refused(no_click):
    cells = [no_click if at % 5 else 1 + at % 3 for at in range(600)]
    with pytest.raises(UserError, match="gives the label away"):
        counted(cells, np.arange(600) % 5 == 0).positions(DATA)


@pytest.mark.parametrize(
    ("words", "key"),
    [
        (["data.position=slot"], "features.slot"),
        (["data.position=at", "features.depth={kind: numeric, column: at}"], "features.depth"),
        (["data.position=clicked"], "data.label"),
        (["data.position=at", "tasks.depth={kind: regression, label: at}"], "tasks.depth"),
        (["data.position=at", "data.aggregates.shown.by=[item, at]"], "data.aggregates.shown.by"),
        (["data.position=at", "data.joins.slots={url: a.csv, key: at}"], "data.joins.slots.key"),
    ],
)
def test_nothing_else_may_read_the_position(words, key):
    with pytest.raises(UserError, match=f"so {key} cannot read it"):
        load_config("demo", words)
