"""Retraining and scoring from a catalog table, through a query."""

from pathlib import Path

import pytest
from rigs.days import retrain
from support import config_of, read_csv, write_csv

from xdeepfm.configs.errors import UserError
from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts.versions import Registry

DATES = ["2026-03-01", "2026-03-02", "2026-03-03", "2026-03-04"]


@pytest.fixture(scope="module")
def retrained(spark, one_rank, tmp_path_factory):
    """Three days of 1,000 rows, in which the slot decides how long a video is watched."""
    folder = tmp_path_factory.mktemp("tables")
    rows = spark.range(3000, numPartitions=2).selectExpr(
        "id", "id % 5 AS slot", "id % 5 * 1000 AS watch_ms", "date'2026-03-01' + int(id % 3) AS day"
    )
    rows.write.partitionBy("day").saveAsTable("default.views", path=str(folder / "table"))
    sql = "SELECT *, watch_ms > 2500 AS label FROM log WHERE day = '{date}'"
    config = config_of(
        output=str(folder / "out"),
        data={"format": "table", "train": "default.views", "sql": sql, "ids": ["id"]},
        features={"slot": {}},
        model={"name": "lr"},
        train={"epochs": 2, "batch_size": 50, "device": "cpu", "wide": {"lr": 1}},
        retrain={"gate": {"logloss": 9}},
    )
    for date in DATES[:3]:
        retrain(config, date, one_rank)
    yield config
    spark.sql("DROP TABLE default.views")


def test_each_day_is_staged_trained_on_and_removed_in_its_turn(retrained, one_rank):
    registry = Registry(retrained.output)
    current = registry.current()
    assert current.plan.warm and current.plan.days == {DATES[1]: "held", DATES[2]: "body"}
    dataset = registry.dataset(current.plan.name)
    assert current.gate["candidate"]["auc"] == 1 and 1150 < dataset.rows["read"] < 1250
    assert current.gate["candidate"]["rows"] == dataset.splits["test"].rows
    staged = Path(retrained.output, "staged")
    assert sorted(path.name for path in staged.iterdir()) == DATES[1:3]
    with pytest.raises(UserError, match=f"The data for {DATES[3]} is not there: data.sql leaves"):
        retrain(retrained, DATES[3], one_rank)


def test_predict_says_that_it_does_not_run_the_query(retrained, tmp_path, capsys):
    file = write_csv(tmp_path / "rows.csv", [{"id": 1, "watch_ms": 2}])
    assert cli.main(["predict", retrained.output, file, str(tmp_path / "scores.csv")]) == 2
    assert "data.sql does not run here" in capsys.readouterr().err


def test_predict_scores_a_table_as_it_scores_a_file(spark, retrained, tmp_path):
    def scores(source, result, *flags):
        assert cli.main(["predict", retrained.output, source, str(tmp_path / result), *flags]) == 0
        parts = sorted((tmp_path / result).glob("scores-*")) or [tmp_path / result]
        return sorted((row["id"], row["probability"]) for part in parts for row in read_csv(part))

    file = write_csv(tmp_path / "rows.csv", [{"id": n, "slot": n % 5} for n in range(3000)])
    expected = [(id, pytest.approx(float(p), abs=1e-6)) for id, p in scores(file, "file.csv")]
    for words in (("default.views", "here.csv"), ("views", "there.csv", "--spark")):
        assert [(id, float(p)) for id, p in scores(*words)] == expected
