"""A day is fetched only once it has finished arriving."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import config_of

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.retraining import cycle, days

MONDAY = "2026-03-02"
DAY = "day=2026-03-02"
HOURS = [f"{DAY}/hour={hour}" for hour in ("00", "23")]


@pytest.mark.parametrize(
    ("hours", "others", "problem"),
    [
        (HOURS, [f"{DAY}/_SUCCESS"], None),
        (HOURS[:1], [f"{DAY}/_SUCCESS"], None),
        (HOURS, [f"{hour}/_SUCCESS" for hour in HOURS], None),
        (HOURS, ["_SUCCESS"], None),
        (HOURS, [f"{DAY}/_SUCCESS", f"{DAY}/_temporary/0"], "_temporary is there"),
        (HOURS[:1], [f"{DAY}/_SUCCESS", f"{DAY}/_temporary/0"], "_temporary is there"),
        (HOURS, [f"{DAY}/_SUCCESS", f"{DAY}/hour=05/_temporary/0"], "_temporary is there"),
        (HOURS, [f"{DAY}/_SUCCESS", "_temporary/0"], "_temporary is there"),
        (HOURS, [f"{HOURS[0]}/_SUCCESS"], "hour=23 has no _SUCCESS"),
        (HOURS[:1], [f"{HOURS[0]}/_SUCCESS"], "neither hour 23"),
        (HOURS, ["_SUCCESS", "stale"], "has no _SUCCESS"),
    ],
)
@pytest.mark.parametrize("ending", ["", "/*/*.parquet"])
def test_a_day_in_hour_folders(tmp_path, hours, others, problem, ending):
    for name in [*(f"{hour}/a.parquet" for hour in hours), *others]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.table({"label": [1], "a": [1]}), tmp_path / name)
    if "stale" in others:
        os.utime(tmp_path / "_SUCCESS", (0, 0))
    config = config_of(
        data={"train": f"{tmp_path}/day={{date}}{ending}", "format": "parquet"},
        features={"a": {}},
        retrain={"checks": {"marker": "_SUCCESS"}},
    )
    if problem:
        with pytest.raises(MissingError, match=problem):
            days.fetch(config, MONDAY, None)
    else:
        assert len(days.fetch(config, MONDAY, None).files) == len(hours)


def hourly_log(folder, names, path="{date:%Y-%m-%d/%H}", **retrain):
    for name in names:
        (folder / MONDAY / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / MONDAY / name).touch()
    data = {"train": f"{folder}/{path}"}
    return config_of(output=f"{folder}/out", data=data, features={"a": {}}, retrain=retrain)


@pytest.mark.parametrize(
    ("period", "date", "hours"),
    [("1d", MONDAY, [0, 7, 11, 23]), ("6h", f"{MONDAY}T06", [7, 11]), ("1h", f"{MONDAY}T07", [7])],
)
def test_a_period_reads_each_of_its_hours_that_has_files(tmp_path, period, date, hours):
    config = hourly_log(tmp_path, [f"{hour:02}/a.csv" for hour in (0, 7, 11, 23)], period=period)
    files = days.fetch(config, date, None).files
    assert [int(file.url.split("/")[-2]) for file in files] == hours


@pytest.mark.parametrize(("period", "date"), [("1d", MONDAY), ("12h", f"{MONDAY}T12")])
def test_the_markers_of_some_hours_do_not_finish_a_longer_period(tmp_path, period, date):
    settings = {"period": period, "checks": {"marker": "_SUCCESS"}}
    config = hourly_log(tmp_path, ["12/a.csv", "12/_SUCCESS"], **settings)
    with pytest.raises(MissingError, match="is unfinished"):
        days.fetch(config, date, None)
    hourly_log(tmp_path, ["23/a.csv", "23/_SUCCESS"])
    assert len(days.fetch(config, date, None).files) == 2


@pytest.mark.parametrize("path", ["{date}/*.csv", "{date:%F/%I}"])
def test_an_hourly_config_must_tell_its_hours_apart(tmp_path, path):
    config = hourly_log(tmp_path, [], path, period="1h")
    with pytest.raises(UserError, match="tell the hours apart"):
        cycle.require_retrainable(config, f"{MONDAY}T07")
    config.data.sql = "SELECT * FROM log WHERE day = '{date}' AND hour = {date:%H}"
    cycle.require_retrainable(config, f"{MONDAY}T07")
    assert days.with_date(config.data, f"{MONDAY}T07").sql.endswith(f"'{MONDAY}' AND hour = 07")
