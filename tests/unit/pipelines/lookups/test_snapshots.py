"""A side table's snapshots against a plain list of whole tables, and the checks of a new one."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from xdeepfm.configs.schema import Data, Feature, Join
from xdeepfm.configs.schema.retrain import Checks
from xdeepfm.pipelines.artifacts.lookups import Entry, IdRule, Snapshot
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.lookups.columns import NO_TIME, ParsedColumns
from xdeepfm.pipelines.lookups.joins import SideTable, stored_name
from xdeepfm.pipelines.lookups.snapshots import SnapshotUpdate, present_keys
from xdeepfm.pipelines.lookups.table_checks import TableChange, TableState
from xdeepfm.pipelines.lookups.timelines import Timeline
from xdeepfm.pipelines.readers.records import Records

TYPES = {"price": pa.float64(), "tags": pa.list_(pa.string())}
KEYS = np.arange(1, 6)
values = st.fixed_dictionaries({
    "price": st.sampled_from([None, 1.0, 2.0]),
    "tags": st.sampled_from([None, ["a"], ["b"], ["a", "b"]]),
})  # fmt: skip
tables = st.dictionaries(st.sampled_from(KEYS.tolist()), values, min_size=1)


def batch_of(table, types=TYPES):
    keys = sorted(table)
    columns = {stored_name(n): pa.array([table[k][n] for k in keys], t) for n, t in types.items()}
    return pa.record_batch({"key": keys, "time": [0] * len(keys), **columns})


def found_at(timeline, snapshots, time, names=TYPES):
    lookup = SideTable("side", Join(key=["item"]), list(names))
    cutoff_times = lookup.cutoff_times(
        np.full(len(KEYS), time), Entry("", [], 0, snapshots=snapshots)
    )
    results = lookup.search_parts(1, lambda _: Timeline(timeline), KEYS, cutoff_times).to_pylist()
    assert all(row["matched"] or not any(row.values()) for row in results)
    return {
        key: {name: row[stored_name(name)] for name in names}
        for key, row in zip(KEYS.tolist(), results, strict=True)
        if row["matched"]
    }


@given(
    readings=st.lists(st.tuples(st.integers(1, 6), tables), min_size=1, max_size=6),
    is_dated=st.booleans(),
    keep=st.sampled_from([None, 0, 15]),
)
def test_a_row_gets_the_table_as_it_was_seen_at_its_time(readings, is_dated, keep):
    by_time, snapshots, timeline = {}, [], None
    for number, (step, table) in enumerate(readings):
        seen = 10 * step
        since = None if keep is None else seen - keep
        update = SnapshotUpdate.of(snapshots, Snapshot(seen, str(number)), is_dated, since)
        snapshots, rows = update.snapshots, batch_of(table)
        timeline = update.apply(rows, [timeline], []) if len(snapshots) > 1 else rows

        by_time = {time: own for time, own in by_time.items() if is_dated or time < seen}
        by_time[seen] = table
        if since is not None:
            oldest = max((time for time in by_time if time <= since), default=0)
            by_time = {time: own for time, own in by_time.items() if time >= oldest}
        for time in (-5, *(each + step for each in by_time for step in (-1, 0))):
            in_force = max((each for each in by_time if each <= time), default=min(by_time))
            assert found_at(timeline, snapshots, time) == by_time[in_force]
        assert found_at(timeline, snapshots, NO_TIME) == by_time[max(by_time)]
        assert present_keys(timeline).tolist() == sorted(by_time[max(by_time)])


def test_only_changed_rows_are_stored_and_columns_may_come_go_and_change_type():
    types = {"size": pa.int64(), "gone": pa.string()}
    old = batch_of({1: {"size": 7, "gone": "x"}, 2: {"size": 8, "gone": "y"}}, types)
    update = SnapshotUpdate.of([Snapshot(0, "a")], Snapshot(10, "b"), is_dated=False)
    assert update.apply(old, [old], []) == old

    types = {"size": pa.string(), "gone": pa.null(), "new": pa.int64()}
    new = batch_of({1: {"size": "XL", "gone": None, "new": 5}}, types)
    timeline = update.apply(new, [old], [])
    assert found_at(timeline, update.snapshots, 9, types) == {
        1: {"size": "7", "gone": "x", "new": 5},
        2: {"size": "8", "gone": "y", "new": None},
    }
    assert found_at(timeline, update.snapshots, 10, types) == {
        1: {"size": "XL", "gone": None, "new": 5}
    }


def keys_of(ids, rule=IdRule()):  # noqa: B008
    records = Records({"item": pa.array(ids)}, np.arange(len(ids)), 0)
    return ParsedColumns(records, Data()).keys(["item"], rule)


def test_a_key_is_exact_only_where_its_feature_is():
    ids = ["1.1", "1.10", "7", "7.0"]
    assert len(set(keys_of(ids))) == 2 and len(set(keys_of(ids, IdRule(["item"])))) == 4


def test_a_mark_for_missing_is_not_read_as_a_no():
    records = Records({"liked": pa.array(["Y", "N", "no"])}, np.arange(3), 0)
    np.testing.assert_equal(
        ParsedColumns(records, Data(missing=["N"])).numbers("liked"), [1, np.nan, 0]
    )


def state_of(items, shelf=lambda n: f"s{n % 4}", price=lambda n: 5.0 + n % 40, rows=range(300)):
    columns = {"value:shelf": list(map(shelf, items)), "value:price": list(map(price, items))}
    batch = pa.record_batch({"key": keys_of(list(items)), "time": [0] * len(items), **columns})
    table = SideTable("items", Join(key=["item"]), ["shelf", "price"])
    state = TableState(table, [batch.sort_by("key")])
    state.join(Records({"item": pa.array(rows)}, np.arange(len(rows)), 0), Data(), IdRule())
    return state


def faults_of(before, after, has_new_rows=False):
    change = TableChange(before, after, 1.0, has_new_rows, Checks())
    encoder = Encoder({"shelf": Feature(), "price": Feature(kind="numeric")})
    columns = (change.column_faults(name, Data(), encoder) for name in ("shelf", "price"))
    return "; ".join([*change.key_faults(), *(fault for own in columns for fault in own)])


@pytest.mark.parametrize(
    ("items", "columns", "fault"),
    [
        (range(3), {}, "has 3 keys, where it had 300"),
        (range(1000, 1300), {}, "0% of a sample of the log's rows have a match"),
        (range(300), {"shelf": lambda n: "s0" if n < 30 else ""}, "is empty in 90%"),
        (range(300), {"shelf": lambda n: f"shelf-{n % 4}"}, "new value in 100%"),
        (range(300), {"price": lambda n: 500.0 + n % 40 * 100}, "100 times their former size"),
        (range(30, 400), {"shelf": lambda n: f"s{n % 3}", "price": lambda n: 9.0 + n % 41}, ""),
    ],
)
def test_a_broken_table_has_a_fault_and_an_ordinary_change_has_none(items, columns, fault):
    found = faults_of(state_of(range(300)), state_of(items, **columns))
    assert fault in found and bool(found) == bool(fault)


def test_a_table_may_turn_over_if_new_rows_find_their_keys():
    before, after = (
        state_of(items, rows=range(900, 950)) for items in (range(300), range(900, 950))
    )
    assert faults_of(before, after, has_new_rows=True) == ""
    assert "has 50 keys" in faults_of(before, after)
