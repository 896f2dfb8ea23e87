"""The aggregates of a dated log, through `refresh` and the check stage's draft."""

import shutil

import pytest
from rigs import shop_run
from rigs.counted import AGGREGATES, DAY, HOUR, START, CountedLog, rows_between

from xdeepfm.configs.durations import SECOND
from xdeepfm.configs.errors import RefusedError
from xdeepfm.pipelines.artifacts.lookups import PeriodCounts, counted_rows
from xdeepfm.pipelines.artifacts.versions import Day, Registry
from xdeepfm.pipelines.engine.choice import SparkOnDemand
from xdeepfm.pipelines.retraining import days
from xdeepfm.pipelines.retraining.lookups import drafted

without_spark = shop_run.without_spark
pytestmark = pytest.mark.usefixtures("without_spark")
NO_SPARK = SparkOnDemand(lambda: pytest.fail("The job asked for Spark."), is_chosen=False)
DATES = ["2026-03-01", "2026-03-02", "2026-03-03"]
DAYS = [rows_between(START + n * DAY, START + (n + 1) * DAY, 150) for n in range(3)]


@pytest.fixture
def log(tmp_path, monkeypatch):
    aggregates = AGGREGATES | {
        "week": {**AGGREGATES["watched"], "of": "clicked", "window": 7 * DAY}
    }
    log = CountedLog(tmp_path, monkeypatch, "logs/{date}/*.csv", "2d", aggregates)
    log.clock = START + 300 * DAY
    for date, rows in zip(DATES, DAYS, strict=True):
        log.write(f"logs/{date}/0.csv", rows)
    return log


def check(log, date, *overrides, faults=(), refused_earlier=None):
    """Does with the lookups what the check stage does."""
    config = log.config(*overrides)
    registry = Registry(config.output)
    files = days.fetch(config, date, None)
    with drafted(config, date, [files], NO_SPARK, force=False) as draft:
        if refused_earlier:
            fingerprint = days.fetch(config, refused_earlier, None).fingerprint()
            registry.write_day(Day(refused_earlier, fingerprint, {}, ["too many clicks"]))
        registry.write_day(Day(date, files.fingerprint(), {}, list(faults)))
        if faults:
            raise RefusedError("refused")
        draft.publish()


def test_the_first_date_and_a_new_aggregate_are_filled_from_the_history(log):
    week = log.aggregates.pop("week")
    check(log, DATES[1])
    assert log.time() == START + 2 * DAY
    log.assert_counts(DAYS[0] + DAYS[1])
    log.aggregates["week"] = week
    check(log, DATES[2])
    log.assert_counts(DAYS[0] + DAYS[1] + DAYS[2])


def test_late_and_corrected_files_are_counted_by_the_next_check_and_shown(log):
    check(log, DATES[1])
    late = rows_between(START + DAY, START + 2 * DAY, 20)
    log.write(f"logs/{DATES[1]}/1.csv", [*late, late[0] | {"time": START + 9 * DAY}])
    log.write(f"logs/{DATES[0]}/0.csv", corrected := [row | {"clicked": 1} for row in DAYS[0]])
    check(log, DATES[2])
    log.assert_counts(corrected + DAYS[1] + late + DAYS[2])
    periods, time = counted_rows(log.config().output)
    assert periods[DATES[1]] == PeriodCounts(arrived=171, late=20, counted=170, impossible=1)
    assert (periods[DATES[0]].late, time) == (0, (START + 3 * DAY) * SECOND)

    assert log.refresh().rows == 0
    log.assert_equals_rebuild()  # though the clock is 300 days later


def test_a_row_past_its_periods_end_does_not_move_the_served_time(log):
    stray = DAYS[0][0] | {"time": START + DAY + 10 * HOUR}
    log.write(f"logs/{DATES[0]}/1.csv", [stray])
    check(log, DATES[0])
    assert {entry.until for entry in log.stored().entries.values()} == {(START + DAY) * SECOND}
    log.assert_counts(DAYS[0])


@pytest.mark.parametrize("remedy", ["forced", "replaced"])
def test_a_refused_periods_labels_are_withdrawn_until_it_is_mended(log, remedy):
    everything, accepted = DAYS[0] + DAYS[1] + DAYS[2], DAYS[0] + DAYS[2]
    check(log, DATES[0])
    log.refresh()
    log.assert_counts(everything)
    with pytest.raises(RefusedError):
        check(log, DATES[1], faults=["no clicks"])
    log.assert_counts(everything, accepted)
    assert counted_rows(log.config().output)[0][DATES[1]].withheld == 150

    check(log, DATES[2])
    for rebuild in (False, True):
        log.refresh(rebuild=rebuild)
        log.assert_counts(everything, accepted)

    if remedy == "forced":
        check(log, DATES[1])
    else:
        shutil.copy(log.folder / f"logs/{DATES[1]}/0.csv", log.folder / "mended.csv")
        (log.folder / "mended.csv").replace(log.folder / f"logs/{DATES[1]}/0.csv")
        log.refresh()
    log.assert_counts(everything)


def test_an_earlier_period_that_the_same_run_refuses_is_out_of_its_draft(log):
    check(log, DATES[2], refused_earlier=DATES[1])
    for draft in (False, True):
        log.assert_counts(DAYS[0] + DAYS[1] + DAYS[2], DAYS[0] + DAYS[2], draft=draft)


def test_an_earlier_period_that_cannot_be_read_keeps_what_was_counted(log, caplog):
    check(log, DATES[1])
    log.write(f"logs/{DATES[0]}/0.csv", [{"other": 1}])
    check(log, DATES[2])
    log.refresh()
    assert caplog.text.count(f"{DATES[0]} is left out") == 2
    log.assert_counts(DAYS[0] + DAYS[1] + DAYS[2])


def test_an_hourly_log_is_counted_to_the_end_of_the_hour(log):
    log.train, log.backfill, log.aggregates = "hours/{date:%Y-%m-%d/%H}", "1h", AGGREGATES
    hours = [rows_between(START + n * HOUR, START + (n + 1) * HOUR, 30) for n in range(8)]
    for number in (0, 1, 2, 4, 5, 6, 7):
        log.write(f"hours/{DATES[0]}/{number:02}/0.csv", hours[number])
    check(log, f"{DATES[0]}T05", "retrain.period=1h")
    assert log.time() == START + 6 * HOUR
    log.write(f"hours/{DATES[0]}/03/0.csv", hours[3])
    assert log.refresh("retrain.period=1h").rows == 90
    log.assert_counts([row for rows in hours for row in rows])


def test_a_log_that_resumes_after_months_is_found(log):
    check(log, DATES[2])
    rows = rows_between(log.clock - 5 * HOUR, log.clock, 40)
    log.write("logs/2026-12-25/0.csv", rows)
    assert log.refresh().rows == 40
    log.assert_counts(rows)
