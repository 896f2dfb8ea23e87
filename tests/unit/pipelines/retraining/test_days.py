"""A day is fetched only once it has finished arriving."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import config_of

from xdeepfm.pipelines.readers.files import MissingError
from xdeepfm.pipelines.retraining import days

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
