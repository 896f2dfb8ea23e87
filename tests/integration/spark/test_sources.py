"""Tables, DataFrames and `data.sql`. These need no torch, and run on each version of Spark."""

import contextlib
import datetime
import json
import uuid
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from deltalake import DeltaTable, write_deltalake
from pyspark.sql import functions as F
from support import config_of, read_split, read_vocabulary, write_csv

import xdeepfm
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Data
from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts.dataset import SPLITS, StoredDataset
from xdeepfm.pipelines.engine.spark import sql_options
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.resume.datasets import open_dataset
from xdeepfm.pipelines.retraining import days
from xdeepfm.pipelines.sources import staging

pytestmark = pytest.mark.usefixtures("spark")
ROWS = [{"label": n % 2, "n": n + 1, "user": f"u{n % 7}", "day": f"d{n % 3}"} for n in range(600)]


def frame_of(spark, rows=ROWS):
    """Made in the JVM, which is far quicker than from Python's rows."""
    values = ", ".join(repr(tuple(row.values())) for row in rows)
    return spark.sql(f"SELECT * FROM VALUES {values} AS t({', '.join(rows[0])})")


@contextlib.contextmanager
def table_of(frame, folder, format="parquet"):
    name = f"default.t{uuid.uuid4().hex}"
    frame.write.partitionBy("day").saveAsTable(name, format, path=str(folder))
    yield name
    frame.sparkSession.sql(f"DROP TABLE {name}")


def config_for(folder, features=None, **data):
    data = {"weight": "n", **data}  # by which a row is known after encoding
    return config_of(output=str(folder), data=data, features=features or {"user": {}})


def numbers(config):
    found = (read_split(config.dataset_url, split)["weight"].to_pylist() for split in SPLITS)
    return [[int(n) for n in split] for split in found]


@pytest.fixture(scope="module")
def from_a_frame(spark, tmp_path_factory):
    config = config_for(tmp_path_factory.mktemp("frame"))
    xdeepfm.preprocess(config, train=frame_of(spark))
    return config


def test_a_dataframe_gives_each_row_once_and_later_stages_use_its_dataset(spark, from_a_frame):
    train, valid, test = numbers(from_a_frame)
    assert sorted(train + valid + test) == list(range(1, 601)) and 440 < len(train) < 520
    assert not (Path(from_a_frame.dataset_url) / "staged").exists()
    assert xdeepfm.preprocess(from_a_frame).rows["read"] == 600
    assert open_dataset(config_for(from_a_frame.output, train="other.csv")).rows["read"] == 600

    xdeepfm.preprocess(from_a_frame, train=frame_of(spark, ROWS[::-1]).repartition(3))
    with pytest.raises(UserError, match="the input rows have changed"):
        xdeepfm.preprocess(from_a_frame, train=frame_of(spark, [*ROWS[1:], ROWS[1]]))
    with pytest.raises(UserError, match="must be a Spark DataFrame, not this list"):
        xdeepfm.preprocess(from_a_frame, train=ROWS)


def test_a_table_gives_the_same_dataset_and_a_row_keeps_its_split_as_it_grows(
    spark, from_a_frame, tmp_path, monkeypatch
):
    monkeypatch.setattr(staging, "FILE_BYTES", 6000)
    with table_of(frame_of(spark).repartition(2), tmp_path / "table", "orc") as name:
        config = config_for(tmp_path / "run", format="table", train=name)
        xdeepfm.preprocess(config)
        assert numbers(config) == numbers(from_a_frame)
        assert read_vocabulary(config.dataset_url) == read_vocabulary(from_a_frame.dataset_url)

        # Behind the session's back, as another job would.
        more = frame_of(spark, [row | {"n": row["n"] + 600} for row in ROWS[:90]])
        more.drop("day").write.mode("append").orc(str(tmp_path / "table/day=d0"))
        with pytest.raises(UserError, match="the input rows have changed"):
            xdeepfm.preprocess(config)
        config.overwrite = True
        assert xdeepfm.preprocess(config).rows["read"] == 690
    assert [[n for n in split if n <= 600] for split in numbers(config)] == numbers(from_a_frame)


def test_delta_gives_its_live_rows_and_a_new_snapshot_is_a_change(from_a_frame, tmp_path):
    table = tmp_path / "table"
    write_deltalake(table, pa.Table.from_pylist(ROWS * 2), partition_by=["day"])
    write_deltalake(table, pa.Table.from_pylist(ROWS), partition_by=["day"], mode="overwrite")
    config = config_for(tmp_path / "run", format="delta", train=str(table))
    xdeepfm.preprocess(config)
    assert numbers(config) == numbers(from_a_frame)
    DeltaTable(table).delete("n = 5")
    with pytest.raises(UserError, match="the input rows have changed"):
        xdeepfm.preprocess(config)


def test_copies_of_a_row_are_spread_over_the_splits(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "BATCH_BYTES", 300)  # so that copies span batches
    config = config_for(tmp_path, weight=None)
    rows = spark.range(2000).selectExpr("id % 2 AS label", "'same' AS user")
    xdeepfm.preprocess(config, train=rows)
    for split, size in zip(SPLITS, (1600, 200, 200), strict=True):
        info = StoredDataset.read(config.dataset_url).splits[split]
        assert abs(info.rows - size) < 60 and abs(info.positives / info.rows - 0.5) < 0.12


def test_the_hash_that_decides_a_rows_split_never_changes(from_a_frame):
    """On any Spark. Stored datasets depend on it."""
    found = [hashing.hash_name(str(split)) % 10**6 for split in numbers(from_a_frame)]
    assert found == [26740, 775822, 869470]


def test_a_query_filters_derives_and_explodes_and_rows_are_accounted_for(tmp_path, caplog):
    slates = [
        {
            "user": f"u{n % 5}",
            "bot": n % 10 == 0,
            "items": [
                {"n": 3 * n + at + 1, "watch_ms": [900, 3000.5, 20000][at]} for at in range(3)
            ],
        }
        for n in range(200)
    ]
    lines = [*map(json.dumps, slates[:7]), "{broken", *map(json.dumps, slates[7:])]
    (tmp_path / "log.jsonl").write_text("\n".join(lines))
    sql = """
        WITH people AS (SELECT * FROM log WHERE NOT bot)  -- a comment
        SELECT user, item.n, item.watch_ms > 3000 AS label
        FROM people LATERAL VIEW explode(items) AS item;
    """
    config = config_for(
        tmp_path / "run", format="jsonl", train=str(tmp_path / "log.jsonl"), sql=sql
    )
    result = xdeepfm.preprocess(config)
    assert result.rows == {
        "read": 540,
        "written": 540,
        "rejected": 0,
        "sampled_out": 0,
        "before_sql": 200,
        "rejected_before_sql": 1,
    }
    rows = pa.concat_tables(read_split(config.dataset_url, split) for split in SPLITS).to_pylist()
    assert {int(row["weight"]): row["label"] for row in rows} == {
        3 * n + at + 1: int(at > 0) for n in range(200) if n % 10 for at in range(3)
    }
    (file,) = Path(config.dataset_url, StoredDataset.read(config.dataset_url).rejects).iterdir()
    assert json.loads(file.read_text())["line"] == 8 and "log.jsonl line 8" in caplog.text


def test_clicks_that_are_rejected_before_the_query_count_against_their_class(tmp_path):
    rows = [
        {"user": n % 7, "ms": 9000 * (n < 10), "price": "9.5 EUR" if n < 8 else n}
        for n in range(1000)
    ]
    sql = "SELECT int(user) AS user, price / 100 AS n, ms > 3000 AS label FROM log WHERE price > 0"
    config = config_for(tmp_path, train=write_csv(tmp_path / "log.csv", rows), sql=sql)
    with pytest.raises(UserError, match=r"8 of the 10 rows whose 'label' is positive.*'9.5 EUR'"):
        xdeepfm.preprocess(config)


def test_a_query_means_the_same_in_any_session_and_leaves_it_as_it_was(spark, tmp_path):
    """Noon in UTC is 21:00 in Tokyo."""
    noon = int(datetime.datetime(2026, 3, 1, 12, tzinfo=datetime.UTC).timestamp())
    frame = frame_of(spark).withColumn("shown", F.timestamp_seconds(F.lit(noon))).cache()
    spark.range(1).createOrReplaceTempView("log")
    features = {"hour": {}, "shown": {}, "user": {}}
    sql = (
        "SELECT *, hour(shown) AS hour, map('a', 1) AS extra FROM log WHERE user RLIKE 'u[0-9]{1}'"
    )
    config = config_for(tmp_path, features, sql=sql)
    own = {"spark.sql.session.timeZone": "Asia/Tokyo", "spark.sql.ansi.enabled": "false"}
    with sql_options(spark, own, {}):
        before = spark.sql("SET").collect()
        xdeepfm.preprocess(config, train=frame)
        assert spark.sql("SET").collect() == before
        config.data.sql, config.overwrite = "SELECT *, int(user) AS hour FROM log", True
        with pytest.raises(
            UserError, match=r"^data.sql: \[CAST_INVALID_INPUT\] The value 'u\d'.*$"
        ):
            xdeepfm.preprocess(config, train=frame)
    values = {key for key in read_vocabulary(config.dataset_url) if key[0] != "user"}
    assert values == {("hour", "12"), ("shown", "2026-03-01 12:00:00")}
    assert [row.tableName for row in spark.sql("SHOW TABLES").collect()] == ["log"]
    assert spark.table("log").count() == 1 and frame.storageLevel.useMemory
    spark.catalog.dropTempView("log")
    frame.unpersist()


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT usr FROM log", r"data.sql: \[UNRESOLVED_COLUMN.*`usr`.*`user`"),
        ("SELEC * FROM log", r"data.sql: \["),
        ("DROP TABLE log", r"data.sql: \["),
        ("SELECT * FROM log; DROP TABLE log", r"data.sql: \[PARSE_SYNTAX_ERROR"),
        ("SELECT n, user FROM log", "The result of data.sql has no column 'label'"),
        ("SELECT *, 1 AS label FROM log", "The result of data.sql has 2 columns named 'label'"),
        ("SELECT * FROM log WHERE n < 0", "data.sql leaves no rows of the DataFrame"),
        ("SELECT * FROM log WHERE day = '{date}'", "data.sql holds {date}"),
        ("SELECT label, n, upper(user) AS user FROM log", r"'user'.*other values \(upper.*user_2"),
        ("SELECT 1 - label AS label, n, user FROM log", r"'label'.*other values \(1 - label"),
        ("SELECT label, boolean(n) AS n, user FROM log", r"\(boolean\(n\) AS n makes true of 2"),
        ("SELECT * FROM clicks", "must read from `log`"),
    ],
)
def test_a_bad_query_gives_one_line(spark, tmp_path, sql, message):
    with pytest.raises(UserError, match=message) as raised:
        xdeepfm.preprocess(config_for(tmp_path, sql=sql), train=frame_of(spark, ROWS[:9]))
    assert raised.value.status == 2 and "\n" not in str(raised.value)
    assert not (tmp_path / "dataset").exists()


def test_a_date_cannot_carry_sql():
    data = Data(train=["logs_{date:%Y%m%d}"], sql="SELECT * FROM log WHERE day = '{date}'")
    filled = days.with_date(data, "2026-03-01")
    assert (filled.train, filled.sql[-12:]) == (["logs_20260301"], "'2026-03-01'")
    for spelling in ("%Y' OR 1=1", "%Y--", "%Y/*"):
        with pytest.raises(UserError, match="may have only letters"):
            days.with_date(
                Data(train=["logs"], sql=f"SELECT '{{date:{spelling}}}' FROM log"), "2026-03-01"
            )
    with pytest.raises(UserError, match="is not a date"):
        xdeepfm.retrain("demo", "2026-03-01' OR 1=1")


def test_a_tables_rejected_rows_are_named_by_their_ids(spark, tmp_path):
    rows = [row | {"label": 7 if row["n"] == 9 else row["label"]} for row in ROWS]
    config = config_for(tmp_path, ids=["day"], max_rejected=0)
    with pytest.raises(UserError, match=r"1 of the 600(.|\n)*the DataFrame: column 'label': '7'"):
        xdeepfm.preprocess(config, train=frame_of(spark, rows))
    (file,) = tmp_path.glob("dataset/*/rejects/*")
    reject = json.loads(file.read_text())
    assert reject["line"] is None and "'day': 'd2'" in reject["row"]


def test_a_table_that_is_not_there(tmp_path):
    with pytest.raises(UserError, match=r"data.train: default.nothing does not exist in Spark's"):
        xdeepfm.preprocess(config_for(tmp_path, format="table", train="default.nothing"))


def test_init_takes_a_table_delta_and_a_query(spark, tmp_path, capsys):
    def features_and_data(*words):
        assert cli.main(["init", *map(str, words)]) == 0
        tree = yaml.safe_load(capsys.readouterr().out)
        return tree["features"], tree["data"]

    features, _ = features_and_data(write_csv(tmp_path / "a.csv", ROWS), "--label", "label")
    assert Counter(feature["kind"] for feature in features.values())["categorical"] == 2
    write_deltalake(tmp_path / "delta", pa.Table.from_pylist(ROWS), partition_by=["day"])
    found, data = features_and_data(tmp_path / "delta", "--label", "label")
    assert (found.keys(), data["format"]) == (features.keys(), "delta")
    with table_of(frame_of(spark), tmp_path / "table") as name:
        found, data = features_and_data(name, "--label", "label")
    assert (found.keys(), data["format"], data["train"]) == (features.keys(), "table", name)

    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    sql = "SELECT user, n > 400 AS late\nFROM log"
    found, data = features_and_data(tmp_path / "a.parquet", "--label", "late", "--sql", sql)
    assert (list(found), data["sql"]) == (["user"], sql)
