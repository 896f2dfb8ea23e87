"""Retraining and scoring from a catalog table, through a query."""

import json
import shutil
from pathlib import Path

import pytest
from rigs.days import retrain
from support import config_of, read_csv, write_csv

import xdeepfm
from xdeepfm import Scorer
from xdeepfm.configs.errors import UserError
from xdeepfm.jobs import cli
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.readers import lines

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


def with_query(retrained, folder, sql, **data):
    """Returns a copy of the current model, as if that query had made its rows."""
    model = shutil.copytree(find_bundle(retrained.output).url, folder / "model")
    manifest = json.loads((model / "manifest.json").read_text())
    manifest["config"]["data"] |= {"sql": sql, **data}
    (model / "manifest.json").write_text(json.dumps(manifest))
    return model


def predicted(model, source, result, *flags):
    assert cli.main(["predict", *map(str, (model, source, result)), *flags]) == 0
    return [row for part in sorted(result.glob("scores-*")) or [result] for row in read_csv(part)]


def probabilities_of(retrained, slots):
    """Returns the Scorer's, with None for a row that is to have none."""
    by_slot = Scorer(retrained.output).score([{"slot": slot} for slot in range(5)])
    return [None if slot is None else pytest.approx(by_slot[slot], abs=1e-6) for slot in slots]


def probabilities_in(rows):
    return [float(row["probability"]) if row["probability"] else None for row in rows]


def test_predict_runs_the_query_and_each_raw_row_keeps_its_place(
    retrained, tmp_path, monkeypatch, capfd
):
    sql = """
        SELECT id, 12 div parts AS slot, watch_ms > 2500 AS label FROM log
        WHERE day = '{date}' AND NOT bot AND watch_ms IS NOT NULL AND parts > 0
    """
    model, parts = with_query(retrained, tmp_path, sql), [3, 4, 6, 12, 0] * 40
    parts[150] = "many"
    rows = [{"id": f"r{n}", "parts": own, "bot": n % 2 == 0} for n, own in enumerate(parts)]
    monkeypatch.setattr(lines, "FILE_SPLIT_BYTES", 1500)
    source = write_csv(tmp_path / "rows.csv", rows)
    expected = probabilities_of(retrained, [None if n in (0, "many") else 12 // n for n in parts])
    for result, flags in (("here.csv", []), ("there.csv", ["--spark"])):
        found = predicted(model, source, tmp_path / result, *flags)
        assert [row["id"] for row in found] == [row["id"] for row in rows]
        assert probabilities_in(found) == expected
        said = capfd.readouterr().err
        assert "line 152: column 'parts': 'many' is not" in said and "leaves out 40 rows" in said
    with pytest.raises(UserError, match=r"no column 'slot'.*data\.sql"):
        Scorer(model).score(rows[:1])


def test_an_exploded_list_is_scored_in_order_under_its_rows_number(retrained, tmp_path, capsys):
    sql = """SELECT slot, array_contains(seen, slot) AS label
             FROM log LATERAL VIEW explode(slate) AS slot"""
    slates = [{"slate": [4, 0, 2]}, {"slate": []}, {"slate": [1, 3]}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, slates)))
    model = with_query(retrained, tmp_path, sql, ids=[])
    found = predicted(model, tmp_path / "rows.jsonl", tmp_path / "scores.csv")
    assert [int(row["input_row"]) for row in found] == [1, 1, 1, 2, 3, 3]
    assert probabilities_in(found) == probabilities_of(retrained, [4, 0, 2, None, 1, 3])

    capsys.readouterr()
    assert cli.main(["explain", str(model), f"{tmp_path}/rows.jsonl", "--rows=4-5", "--json"]) == 0
    empty, last = map(json.loads, capsys.readouterr().out.splitlines())
    assert "data.sql" in empty["error"] and last["features"]["slot"]["value"] == "1"


def test_compare_runs_the_query_over_a_table_for_all_days_or_one(retrained, tmp_path):
    for flags, rows in (([], 3000), (["--date", DATES[0]], 1000)):
        words = ["compare", "default.views", retrained.output, "--json", f"{tmp_path}/c.json"]
        assert cli.main([*words, *flags]) == 0
        result = json.loads((tmp_path / "c.json").read_text())
        assert (result["rows"], result["metrics"][0]["auc"]) == (rows, 1)


def test_a_folder_that_was_trained_on_a_redefined_column_goes_on(retrained, tmp_path, caplog):
    sql = "SELECT id, 4 - slot AS slot, watch_ms > 2500 AS label FROM log"
    model = with_query(retrained, tmp_path, sql)
    data = {"format": "table", "train": "default.views", "sql": sql}
    config = config_of(output=str(tmp_path), data=data, features={"slot": {}})
    assert xdeepfm.preprocess(config).rows["read"] == 3000 and "It stays" in caplog.text
    source = write_csv(tmp_path / "rows.csv", [{"id": 0, "slot": 1}])
    assert cli.main(["predict", str(model), source, f"{tmp_path}/scores.csv"]) == 2
    for flag, slot in (("--sql", 3), ("--no-sql", 1)):
        found = predicted(model, source, tmp_path / "scores.csv", flag)
        assert probabilities_in(found) == probabilities_of(retrained, [slot])


def test_predict_scores_a_table_as_it_scores_a_file(spark, retrained, tmp_path):
    def scores(source, result, *flags):
        assert cli.main(["predict", retrained.output, source, str(tmp_path / result), *flags]) == 0
        parts = sorted((tmp_path / result).glob("scores-*")) or [tmp_path / result]
        return sorted((row["id"], row["probability"]) for part in parts for row in read_csv(part))

    file = write_csv(tmp_path / "rows.csv", [{"id": n, "slot": n % 5} for n in range(3000)])
    expected = [(id, pytest.approx(float(p), abs=1e-6)) for id, p in scores(file, "file.csv")]
    for words in (("default.views", "here.csv"), ("views", "there.csv", "--spark")):
        assert [(id, float(p)) for id, p in scores(*words)] == expected
