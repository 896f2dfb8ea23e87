"""Every aggregate against a plain loop, through the code that Spark and the Scorer share."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rigs import plain_lookups

from xdeepfm.configs.durations import SECOND
from xdeepfm.configs.schema import Aggregate, Data, Join
from xdeepfm.pipelines.artifacts.lookups import Entry, Part, Segment
from xdeepfm.pipelines.lookups.aggregates import AGGREGATES
from xdeepfm.pipelines.lookups.columns import LATEST, NO_KEY, NO_TIME, ParsedColumns
from xdeepfm.pipelines.lookups.joins import KEY_TEXT, SideTable, stored_name
from xdeepfm.pipelines.lookups.timelines import Timeline, sort_order
from xdeepfm.pipelines.readers.records import Records

START, REFRESH, PRIOR = 1_700_000_040, 60, 0.25
COLUMNS = ("time", "user", "item", "label", "watch")
tied_times = st.integers(0, 12).map(lambda n: n * 30)
spread_times = st.integers(0, 3000).map(lambda n: n / 2)
rows_of_a_log = st.fixed_dictionaries({
    "time": (tied_times | spread_times).map(lambda seconds: START + seconds),
    "user": st.sampled_from(["a", "b", None]),
    "item": st.sampled_from([1, 2, 10, None]),
    "label": st.integers(0, 1),
    "watch": st.sampled_from([None, 0, 0.1, -2.5, 1e6]),
})  # fmt: skip
logs = st.lists(rows_of_a_log, min_size=1, max_size=50)
windows, horizons = st.sampled_from([60, 90, 300]), st.sampled_from([60, 150, 9000])
OPTIONS = {
    "count": {"window": windows},
    "sum": {"window": windows, "of": st.sampled_from(["watch", "label"])},
    "mean": {"window": windows, "of": st.just("watch")},
    "rate": {"window": windows, "of": st.just("label"), "smoothing": st.sampled_from([1, 20])},
    "age": {"horizon": horizons},
    "last": {"horizon": horizons, "of": st.just("item"), "length": st.integers(1, 4)},
}


def options_of(kind):
    by = st.sampled_from([["user"], ["item"], ["user", "item"]])
    optional = {"where": st.sampled_from(["label", "watch"]), "delay": st.sampled_from([45, 60])}
    if kind == "last":
        optional["window"] = windows
    return st.fixed_dictionaries(
        {"kind": st.just(kind), "by": by, **OPTIONS[kind]}, optional=optional
    )


DATA = Data(time="time", time_format="unix", refresh=f"{REFRESH}s")


def lookup_of(options):
    return AGGREGATES[options["kind"]]("x", Aggregate(**plain_lookups.as_config(options)), DATA)


def parsed_rows(rows, names=COLUMNS):
    columns = {name: pa.array([row[name] for row in rows]) for name in names}
    return ParsedColumns(Records(columns, np.arange(len(rows)), len(rows)), DATA)


def events_of(lookup, rows):
    parsed, inputs = parsed_rows(rows), np.arange(len(rows)) % 3
    return lookup.merge(lookup.events(parsed, np.flatnonzero(lookup.is_event(parsed)), inputs))


def values(lookup, timeline, rows, parsed=None):
    parsed = parsed or parsed_rows(rows)
    keys, times = parsed.keys(lookup.keys), parsed.times()
    parts = [Part("", 0, None)]
    entry = Entry("", parts, 2**61, segments=[Segment(NO_TIME, LATEST, parts)])
    cutoff_times = lookup.cutoff_times(times, entry)
    results = lookup.search(entry, lambda _: Timeline(timeline), keys, cutoff_times)
    return lookup.output_values(results, keys != NO_KEY, times, {"x": PRIOR})["x"].to_pylist()


def in_one_pass(lookup, log, rows):
    return values(lookup, lookup.timeline(events_of(lookup, log)), rows)


@pytest.mark.parametrize("kind", OPTIONS)
@given(data=st.data(), log=logs, cut=st.integers(0, 1500))
@settings(max_examples=40)
def test_an_aggregate_is_its_plain_loop_in_one_pass_or_from_a_pruned_state(kind, data, log, cut):
    options = data.draw(options_of(kind))
    lookup = lookup_of(options)
    found = in_one_pass(lookup, log, log)
    for row, value in zip(log, found, strict=True):
        expected = plain_lookups.aggregate(row, log, options, REFRESH, PRIOR)
        assert value == (expected if kind == "last" else pytest.approx(expected, abs=1e-8))

    early = [row for row in log if row["time"] < START + cut]
    late = [row for row in log if row["time"] >= START + cut]
    if early and late:
        since = lookup.period_start((START + cut) * SECOND)
        kept = lookup.prune(events_of(lookup, early), lookup.settled_time(since))
        both = pa.concat_batches([lookup.events_of(lookup.timeline(kept)), events_of(lookup, late)])
        timeline = lookup.timeline(lookup.merge(both))
        assert values(lookup, timeline, late) == in_one_pass(lookup, log, late)


@given(data=st.data(), log=logs, others=logs, kind=st.sampled_from(list(OPTIONS)))
def test_no_row_of_its_own_period_or_later_changes_a_rows_value(data, log, others, kind):
    lookup, row = lookup_of(data.draw(options_of(kind))), data.draw(st.sampled_from(log))
    boundary = row["time"] // REFRESH * REFRESH
    changed = [each for each in log if each["time"] < boundary]
    changed += [each | {"time": each["time"] - START + boundary} for each in others]
    assert in_one_pass(lookup, changed, [row]) == in_one_pass(lookup, log, [row])


@given(log=logs, versions=logs)
def test_an_as_of_join_is_its_plain_loop(log, versions):
    unique = {(row["item"], row["time"]): row for row in versions if row["item"] is not None}
    table = [row | {"x": number} for number, row in enumerate(unique.values())]
    table.append({"item": 99, "time": START, "x": -1})
    lookup = SideTable("side", Join(key=["item"], as_of="time"), ["x"])
    side = parsed_rows([row | {"item": f"{row['item']}.0"} for row in table], ["item", "time"])
    stored = {"key": side.keys(["item"]), "time": side.times(), KEY_TEXT: [""] * len(table)}
    timeline = lookup.timeline(
        pa.record_batch({**stored, stored_name("x"): [r["x"] for r in table]})
    )
    expected = [plain_lookups.as_of(row, table, "item", "time") for row in log]
    assert values(lookup, timeline, log) == [match and match["x"] for match in expected]


def test_a_huge_value_of_one_key_does_not_blur_anothers_sum():
    lookup = lookup_of({"kind": "sum", "by": ["user"], "of": "watch", "window": 60})
    row = {"time": START, "item": 1, "label": 0}
    log = [row | {"user": f"u{n}", "watch": 1e12} for n in range(2000)]
    log += [row | {"user": "small", "watch": 0.1}] * 3
    assert in_one_pass(lookup, log, [row | {"user": "small", "time": START + 60, "watch": 0}]) == [
        0.3
    ]


@pytest.mark.parametrize("count", [0, 1, 2, 1024])
def test_rows_are_sorted_stably_even_if_their_keys_differ_only_in_low_bits(count):
    draw = np.random.default_rng(count)
    keys = draw.choice([-(2**63), 0, 2**63 - 9], count) + draw.integers(0, 8, count)
    times, inputs = draw.integers(-3, 3, count), np.zeros(count, np.int64)
    assert sort_order(keys, times, inputs).tolist() == np.lexsort([inputs, times, keys]).tolist()
