"""Healthy days pass the checks, and broken ones are refused by name. No model is needed."""

import datetime
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rigs.broken_days import LOST, Columns, faults, replaced
from rigs.days import add_days
from support import config_of, contents

from xdeepfm.configs.errors import RefusedError
from xdeepfm.pipelines.artifacts import versions
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.preprocess.demo_log import click_log
from xdeepfm.pipelines.readers.files import list_files
from xdeepfm.pipelines.retraining import measurement, planning
from xdeepfm.pipelines.sources import partitions
from xdeepfm.pipelines.sources.raw_rows import FileSet

FAULTS = faults(Columns("clicked", "item", "user", "price", "price"))
MONDAY = "2026-03-02"


class Log:
    """Most of a day's items are new, and a weekend has 60% of a weekday's rows."""

    def __init__(self, folder, **settings):
        self.folder = folder
        features = {name: {} for name in ("user", "item", "site", "slot", "device")}
        self.config = config_of(
            output=f"{folder}/out",
            data={"train": f"{folder}/{{date}}/*.parquet", "format": "parquet", "label": "clicked"},
            features=features | {"price": {"kind": "numeric"}, "tags": {"kind": "multi"}},
            **settings,
        )

    def rows(self, day):
        is_weekend = datetime.date.fromisoformat(add_days(MONDAY, day)).weekday() >= 5
        rows = click_log(3600 if is_weekend else 6000, part=day)
        is_first = np.array(rows["slot"].to_pylist()) < "slot_2"
        rows = replaced(
            rows,
            "clicked",
            rows["clicked"].to_numpy() * (is_first | (np.arange(len(rows)) % 4 == 0)),
        )
        items = np.array([int(item[5:]) for item in rows["item"].to_pylist()])
        return replaced(rows, "item", np.where(items % 3, items + 1000 * day, items))

    def check(self, day, *parts, **options):
        """The refusal, or nothing."""
        date = add_days(MONDAY, day)
        (self.folder / date).mkdir(exist_ok=True)
        for number, rows in enumerate(parts or [self.rows(day)]):
            pq.write_table(rows, self.folder / date / f"{number}.parquet")
        try:
            planning.check(self.config, date, **options)
        except RefusedError as error:
            return str(error)
        return ""


@pytest.fixture(scope="module")
def fortnight(tmp_path_factory):
    log = Log(tmp_path_factory.mktemp("days"))
    assert [log.check(day) for day in range(14)] == [""] * 14
    return log


@pytest.mark.parametrize("day", [1, 12, 14])
@pytest.mark.parametrize("name", [name for name in FAULTS if FAULTS[name][1] != LOST])
def test_a_broken_day_is_refused_by_name(fortnight, name, day):
    broken, cause = FAULTS[name]
    assert cause in fortnight.check(day, broken(fortnight.rows(day)))
    assert not fortnight.check(day)


class Slates:
    """A small log of slates that each have one click, checked without a plan."""

    def __init__(self, folder, period="1d", group="slate"):
        self.folder = folder
        self.config = config_of(
            output=f"{folder}/out",
            data={"train": "{date}", "format": "parquet", "label": "clicked", "group": group},
            features={"user": {}, "item": {}, "price": {"kind": "numeric"}},
            retrain={"period": period},
        )
        self.registry = Registry(self.config.output)

    def rows(self, seed, slates=1000):
        draw = np.random.default_rng(seed)
        items = draw.integers(50, size=(slates, 8))
        liking = draw.gumbel(size=items.shape) + items % 3
        columns = {
            "slate": np.repeat(10**6 * seed + np.arange(slates), 8),
            "user": np.repeat(draw.integers(2000, size=slates), 8),
            "item": items.ravel(),
            "price": draw.lognormal(3, 1, 8 * slates),
            "clicked": (liking == liking.max(1, keepdims=True)).ravel(),
        }
        return pa.table(columns)

    def files(self, number, rows):
        period = self.config.retrain.periods.shift(MONDAY, number)
        pq.write_table(rows, path := f"{self.folder}/{period}.parquet")
        return FileSet(period, "train", list_files([path], period))

    def check(self, number, rows, version=None):
        day = measurement.check_day(self.config, self.files(number, rows), self.registry, version)
        self.registry.write_day(day)
        return "; ".join(day.faults)

    def check_late(self, number, rows, **options):
        files = self.files(number, rows)
        day = measurement.check_late_files(self.config, files, self.registry, **options)
        return "; ".join(day.faults)


@pytest.mark.parametrize(("group", "days", "slates"), [("slate", 1, 500), (None, 5, 5000)])
def test_a_quarter_of_the_clicks_lost(tmp_path, group, days, slates):
    log = Slates(tmp_path, group=group)
    assert not any(log.check(day, log.rows(day, slates)) for day in range(days))
    for broken, cause in FAULTS.values():
        assert cause != LOST or LOST in log.check(7, broken(log.rows(7, slates)))
    shuffle, cause = FAULTS["shuffled labels"]
    assert cause in log.check(7, shuffle(log.rows(7, slates)))
    assert not log.check(7, log.rows(7, slates))


@pytest.mark.parametrize("values", [6, 10, 16])
def test_days_with_few_distinct_rows_are_not_taken_for_shuffled(tmp_path, values):
    def rows(day):
        draw = np.random.default_rng(day)
        users, items = draw.integers(values, size=(2, 6000)) + 3 * day
        clicked = draw.random(6000) < 0.1 + 0.2 * (items % 2)
        return pa.table(
            {"user": users % 20, "item": items % 20, "price": 0 * users, "clicked": clicked}
        )

    log = Slates(tmp_path, group=None)
    assert not any("shuffled" in log.check(day, rows(day)) for day in range(6))
    assert all(log.registry.day(date).health["skill"] > 0.1 for date in log.registry.dates())


def test_hours_are_compared_with_the_same_hour_of_earlier_days(tmp_path):
    def rows(number):
        return log.rows(number, [3, 400, 900, 60][number % 4])

    log = Slates(tmp_path, "6h")
    assert [log.check(number, rows(number)) for number in range(10)] == [""] * 10
    assert "480 rows, where 7,200 are usual" in log.check(10, rows(11))
    assert "100% of its rows are also in 2026-03-03T12" in log.check(10, rows(6))
    assert not log.check(10, rows(10)) + log.check(11, rows(11)) + log.check(12, rows(12)[:0])
    assert measurement.is_too_small(log.config, log.registry.day("2026-03-04T00"))
    assert not measurement.is_too_small(log.config, log.registry.day("2026-03-04T12"))


def test_late_files_are_checked_but_not_for_their_size(tmp_path):
    log = Slates(tmp_path)
    assert not log.check(0, log.rows(0)) + log.check(1, log.rows(1))
    before = contents(log.config.output)
    assert not any(log.check_late(0, log.rows(5, slates)) for slates in (1, 20, 300))
    for name in ("a key column empty", "two columns swapped", "a number in another unit"):
        broken, cause = FAULTS[name]
        assert cause in log.check_late(0, broken(log.rows(5, 300)))
    assert "also in 2026-03-02" in log.check_late(0, log.rows(0)[:800])
    assert not log.check_late(0, log.rows(0)[:800], is_repeat=True)
    assert contents(log.config.output) == before


def test_a_period_is_not_measured_by_a_version_that_may_have_trained_on_it(tmp_path):
    log = Slates(tmp_path)
    assert not log.check(0, log.rows(0))
    day = log.registry.day(MONDAY)
    day.health["auc"] = 0.663
    log.registry.write_day(day)
    assert not log.check(0, log.rows(0, 1200), SimpleNamespace(plan=SimpleNamespace(date=MONDAY)))
    health = log.registry.day(MONDAY).health
    assert (health["rows"], health["auc"]) == (9600, 0.663)


def with_hint(log, day, told, rows=None):
    """`device` gives the label in this share of the rows, and is a coin toss in the others."""
    table, draw = log.rows(day)[:rows], np.random.default_rng(day)
    is_told, toss = draw.random(len(table)) < told, draw.integers(2, size=len(table))
    return replaced(table, "device", np.where(is_told, table["clicked"].to_numpy(), toss))


def test_a_leak_is_refused_until_it_is_accepted(tmp_path):
    log = Log(tmp_path)
    assert not log.check(0, with_hint(log, 0, 0))
    for day in (1, 2):
        refusal = log.check(day, with_hint(log, day, 0.6))
        assert "device seems to leak the label: alone it scores AUC 0." in refusal
    assert not log.check(2, with_hint(log, 2, 0.6), accept=True)
    assert not log.check(3, with_hint(log, 3, 0.6))


@pytest.mark.parametrize(("told", "rows"), [(0.95, None), (0.9, 150), (0, 150)])
def test_a_column_that_stays_as_strong_is_no_leak(tmp_path, told, rows):
    log = Log(tmp_path)
    assert not any("leak" in log.check(day, with_hint(log, day, told, rows)) for day in range(4))


def test_a_value_that_gives_away_some_positives_is_a_leak(tmp_path):
    log = Log(tmp_path)
    rows = log.rows(1)
    is_marked = (rows["clicked"].to_numpy() == 1) & (np.arange(len(rows)) % 7 < 2)
    tags = np.array(rows["tags"].to_pylist(), object) + np.where(is_marked, "|opened", "")
    assert not log.check(0)
    assert "tags seems to leak the label: alone it" in log.check(1, replaced(rows, "tags", tags))


def test_an_id_that_predicts_better_on_a_larger_day_is_no_leak(tmp_path):
    def rows(day, count):
        users = np.random.default_rng(day).integers(4000, size=count)
        table = replaced(click_log(count, part=day), "user", users)
        return replaced(table, "clicked", users % 3 == 0)

    log = Log(tmp_path)
    assert not log.check(0, rows(0, 1500)) + log.check(1, rows(1, 15_000))


def test_a_history_that_starts_to_hold_the_clicked_item(tmp_path):
    def rows(day, is_late):
        table, draw = log.rows(day), np.random.default_rng(day)
        items = draw.integers(3000, size=len(table))
        last = np.where(is_late & table["clicked"].to_numpy(), items, draw.permutation(items))
        return replaced(replaced(table, "item", items), "tags", [[each] for each in last])

    log = Log(tmp_path)
    log.config.features["tags"].share = "item"
    assert not log.check(0, rows(0, False)) and "tags seems to leak" in log.check(1, rows(1, True))


@pytest.mark.parametrize("kind", ["binary", "regression"])
def test_a_leak_of_a_tasks_label(tmp_path, kind):
    def rows(day, leaks):
        table, draw = log.rows(day), np.random.default_rng(day)
        seconds = draw.lognormal(3, 0.8, len(table))
        table = table.append_column("later", [seconds > 30 if kind == "binary" else seconds])
        return replaced(table, "price", seconds if leaks else draw.permutation(seconds))

    log = Log(tmp_path, tasks={"later": {"kind": kind, "given": "clicked"}})
    assert not log.check(0, rows(0, False)) + log.check(1, rows(1, False))
    assert "price seems to leak the label of tasks.later" in log.check(2, rows(2, True))


@pytest.mark.parametrize(("told_before", "is_refused"), [(0, True), (1, False)])
def test_a_leak_after_days_that_have_no_signals(tmp_path, told_before, is_refused):
    log = Log(tmp_path)
    assert not log.check(0, with_hint(log, 0, told_before))
    registry = Registry(log.config.output)
    day = registry.day(MONDAY)
    del day.health["signals"]
    registry.write_day(day)
    assert ("device seems to leak" in log.check(1, with_hint(log, 1, 1))) == is_refused


@pytest.mark.parametrize("label", ["clicked", "bought"])
def test_the_limit_on_rejected_rows_holds_for_each_class(tmp_path, label):
    log = Log(tmp_path, tasks={"bought": {}})
    rows = log.rows(0)
    rows = rows.append_column("bought", [np.arange(len(rows)) % 60 == 0])
    positives = np.flatnonzero(rows[label].to_numpy())
    prices = np.where(np.isin(np.arange(len(rows)), positives[:40]), "9.5 EUR", "9.5")
    refusal = log.check(0, replaced(rows, "price", prices))
    assert (
        f"40 of the {len(positives):,} rows whose {label!r} is positive cannot be read" in refusal
    )


def test_two_columns_of_the_same_few_values_are_known_to_be_swapped(tmp_path):
    def rows(day, first, second):
        draw = np.random.default_rng(day)
        table = replaced(log.rows(day), first, draw.choice(3, 6000, p=[0.7, 0.2, 0.1]))
        return replaced(table, second, draw.choice(3, 6000, p=[0.2, 0.2, 0.6]))

    log = Log(tmp_path)
    assert not log.check(0, rows(0, "slot", "device")) + log.check(1, rows(1, "slot", "device"))
    assert "slot and device seem to be swapped" in log.check(2, rows(2, "device", "slot"))


def test_a_copy_of_the_day_before_would_be_judged_on_rows_that_were_trained_on(fortnight):
    assert "100% of its rows are also in 2026-03-13" in fortnight.check(12, fortnight.rows(11))
    assert not fortnight.check(12)


def test_repeats_in_files_that_were_not_read_show_in_the_size(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "PARTITION_BYTES", 1)
    log = Log(tmp_path, retrain={"gate": {"rows": 2000}})
    parts = [[log.rows(day).slice(start, 3000) for start in (0, 3000)] for day in range(2)]
    assert not log.check(0, *parts[0])
    assert "12,000 rows, where 6,000 are usual" in log.check(1, *parts[1], *parts[1])


def test_refusals_do_not_lead_to_the_next(tmp_path):
    log, (shuffled, _) = Log(tmp_path), FAULTS["shuffled labels"]
    assert not log.check(0) + log.check(1) + log.check(2)
    assert all(log.check(day, shuffled(log.rows(day))) for day in range(3, 10))
    assert not log.check(10)


def test_a_lasting_change_is_refused_until_it_is_accepted(tmp_path):
    def changed(day):
        rows = FAULTS["a number in another unit"][0](log.rows(day))
        return FAULTS["ids in a new spelling"][0](rows)[:2000]

    log = Log(tmp_path, retrain={"window": 3})
    assert not log.check(0) + log.check(1)
    assert "--accept" in log.check(2, changed(2)) and log.check(3, changed(3))
    assert not log.check(3, changed(3), accept=True) + log.check(4, changed(4))
    assert list(Registry(log.config.output).day("2026-03-06").plan.days) == [
        "2026-03-05",
        "2026-03-06",
    ]
    assert "times smaller than usual" in log.check(7)


def test_a_forced_day_does_not_spoil_the_next(tmp_path):
    log = Log(tmp_path)
    assert not log.check(0) + log.check(1)
    assert not log.check(2, FAULTS["ids in a new spelling"][0](log.rows(2)), force=True)
    assert not log.check(3)


def test_a_refused_day_passes_once_the_check_is_relaxed(tmp_path):
    log = Log(tmp_path)
    assert not log.check(0) and log.check(1, log.rows(1)[:2000])
    log.config.retrain.checks.least_size = 0.2
    assert planning.check(log.config, "2026-03-03").plan


@given(st.lists(st.lists(st.integers(0, 40)), min_size=1, max_size=4), st.lists(st.integers(0, 40)))
def test_a_sample_is_the_same_however_its_values_come(runs, earlier):
    def sample_of(*parts):
        sample = versions.ValueSketch()
        for part in parts:
            sample.add(hashing.mix(np.array(part, np.int64)), np.ones(len(part), np.int64))
        return sample

    values = [value for run in runs for value in run]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(versions, "SKETCH_SIZE", 8)
        whole, in_parts = sample_of(values), sample_of(*runs)
    assert (list(whole.hashes), list(whole.counts)) == (
        list(in_parts.hashes),
        list(in_parts.counts),
    )
    known = sum(value in earlier for value in values) / max(1, len(values))
    assert sample_of(*runs).share_in(sample_of(earlier)) == pytest.approx(known)
