"""Real runs learn late rows once. `batch` names a row's period, so the vocabulary counts them."""

from pathlib import Path

import numpy as np
import pyarrow.csv
import pytest
import yaml
from rigs.days import retrain
from support import config_of, read_vocabulary

import xdeepfm
from xdeepfm.configs.periods import start_of
from xdeepfm.jobs import cli
from xdeepfm.pipelines import api
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.preprocess.demo_log import click_log
from xdeepfm.pipelines.retraining import outcomes
from xdeepfm.pipelines.training import stages

HOURS = [f"2026-03-02T{hour:02}" for hour in range(8)]
SETTINGS = {
    "features": {"slot": {}, "batch": {}},
    "model": {"name": "lr"},
    "train": {"epochs": 1, "batch_size": 300, "device": "cpu"},
    "dataset": {"min_count": 1},
}
RETRAIN = {"half_life_days": None, "gate": {"auc": 1, "logloss": 9, "calibration": 9}}


def counts_of(registry, table):
    vocabulary = read_vocabulary(registry.dataset_url(registry.current_name()))
    return {value: count for (name, value), (count, _) in vocabulary.items() if name == table}


def test_an_hourly_log_with_late_files_quiet_hours_and_broken_clocks(
    tmp_path, one_rank, monkeypatch, capfd
):
    written = []

    def write(hour, rows, broken_times=()):

        table = click_log(rows, part=len(written)).select(["clicked", "slot"])
        times = start_of(HOURS[hour]) // 10**6 + np.arange(rows) * 3600 // rows
        times[: len(broken_times)] = broken_times
        table = table.append_column("at", [times])
        table = table.append_column("batch", [[f"hour {hour}"] * rows])
        folder = tmp_path / "log" / HOURS[hour].replace("T", "/")
        folder.mkdir(parents=True, exist_ok=True)
        pyarrow.csv.write_csv(table, folder / f"{len(written)}.csv")
        written.append(rows - len(broken_times))

    def run(hour, *flags):
        status = cli.main(["retrain", str(tmp_path / "ads.yaml"), "--date", HOURS[hour], *flags])
        said = capfd.readouterr()
        assert status == 0, said.err
        return said.out + said.err

    monkeypatch.setattr(
        api, "launch", lambda task: stages.train(task.config, one_rank, parent=task.parent)
    )
    data = {"train": f"{tmp_path}/log/{{date:%Y-%m-%d/%H}}", "label": "clicked", "time": "at"}
    data["time_format"] = "unix"
    settings = {"output": f"{tmp_path}/out", "data": data, "retrain": RETRAIN | {"period": "1h"}}
    (tmp_path / "ads.yaml").write_text(yaml.safe_dump(SETTINGS | settings))
    registry = Registry(f"{tmp_path}/out")

    write(0, 2000, broken_times=[0, 4_071_000_000, start_of(HOURS[0]) // 10**6 - 30 * 86400])
    assert "3 rejected" in run(0)
    health = registry.day(HOURS[0]).health
    write(0, 700)
    write(2, 12)
    write(3, 2000)
    assert run(3, "--next").strip() == "check"
    said = run(3, "--catch-up")
    assert f"{HOURS[1]} is deferred" in said and "(700 late rows)" in said
    assert run(2, "--next").strip() == "done"
    write(1, 900)
    write(3, 500)
    write(4, 2000)
    assert xdeepfm.retrain(tmp_path / "ads.yaml", HOURS[4]).promoted

    counts = counts_of(registry, "batch")
    assert [counts[f"hour {hour}"] for hour in range(4)] == [2697, 900, 12, 2500]
    held = registry.dataset(registry.current_name()).splits
    assert counts["hour 4"] == 2000 - held["valid"].rows - held["test"].rows
    rows = outcomes.period_rows(registry.day(HOURS[3]), registry.current())
    assert (rows.arrived, rows.late, rows.learned) == (2500, 500, 2500)
    assert registry.day(HOURS[0]).health == health
    assert Path(registry.output, "logs", f"{HOURS[3]}-retrain.log").exists()


@pytest.fixture
def table(spark, tmp_path):
    """Appends rows to a day's partition. A row has many copies, since it has no id."""

    def append(day, rows):
        columns = ["id % 5 AS slot", "id % 7 < id % 5 AS label", f"'2026-03-0{day}' AS day"]
        frame = spark.range(rows, numPartitions=1).selectExpr(*columns, f"'day {day}' AS batch")
        writer = frame.write.mode("append").partitionBy("day")
        writer.saveAsTable("default.late_views", path=str(tmp_path / "table"))

    yield append
    spark.sql("DROP TABLE default.late_views")


def test_only_the_rows_that_a_partition_gains_are_learned(table, tmp_path, one_rank, monkeypatch):
    monkeypatch.setattr("xdeepfm.pipelines.sources.staging.FILE_BYTES", 40_000)
    sql = "SELECT * FROM log WHERE day = '{date}'"
    data = {"format": "table", "train": "default.late_views", "sql": sql, "backfill": "1d"}
    config = config_of(output=str(tmp_path / "out"), data=data, retrain=RETRAIN, **SETTINGS)
    registry = Registry(config.output)
    table(1, 1000)
    retrain(config, "2026-03-01", one_rank)
    table(1, 800)
    table(2, 1100)
    retrain(config, "2026-03-02", one_rank, force=True)
    assert [each.rows for each in registry.current().plan.inputs if each.is_late] == [800]
    assert counts_of(registry, "batch")["day 1"] == 1800
