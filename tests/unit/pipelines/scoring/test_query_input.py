"""Whether `predict` and `compare` run a model's query, by the columns of their input."""

import json

import pytest
from support import write_csv

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.scoring import query_input
from xdeepfm.pipelines.scoring.query_input import QueryOptions
from xdeepfm.pipelines.sources.sql import rewriting

EUROS = "SELECT id, item, cents / 100 AS price, ms > 9 AS label FROM log WHERE day = '{date}'"
REDEFINED = "SELECT id, item, price / 100 AS price, ms > 9 AS label FROM log"


def bundle_of(sql, **data):
    features = {"item": {}, "price": {"kind": "numeric"}}
    config = {"data": {"sql": sql, "ids": ["id"], **data}, "features": features}
    return Bundle("model", {}, config, {}, None)


def file_of(folder, columns, suffix="csv", value="1"):
    row, path = dict.fromkeys(columns.split(), value), folder / f"rows.{suffix}"
    if suffix == "csv":
        return write_csv(path, [row])
    path.write_text(json.dumps(row))
    return str(path)


def for_predict(path, sql, run=None, **data):
    bundle = bundle_of(sql, **data)
    given = query_input.schema_of_files(path, None, [bundle.settings()])
    return query_input.query_for_predict(bundle, given, QueryOptions(run))


def for_compare(path, *queries):
    bundles = [(f"model {at}", bundle_of(sql)) for at, sql in enumerate(queries)]
    given = query_input.schema_of_files(path, None, [bundle.settings() for _, bundle in bundles])
    return query_input.query_for_compare(bundles, given, QueryOptions(), [])


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_it_runs_if_the_rows_have_its_inputs_and_lack_its_outputs(tmp_path, suffix):
    assert for_predict(file_of(tmp_path, "id item cents", suffix), EUROS).passthrough_ids == ["id"]
    assert not for_predict(file_of(tmp_path, "id item price", suffix), EUROS)
    with pytest.raises(UserError, match=r"no column 'price', which data.sql computes.*'cents'"):
        for_predict(file_of(tmp_path, "id item", suffix), EUROS)


def test_empty_files_say_nothing_of_the_columns(tmp_path):
    (tmp_path / "a.jsonl").touch()
    (tmp_path / "b.jsonl").write_text("\n")
    assert query_input.schema_of_files(str(tmp_path), None, [bundle_of(EUROS).settings()]) is None
    file_of(tmp_path, "id item cents", "jsonl")
    assert for_predict(str(tmp_path), EUROS)


def test_a_query_that_only_makes_the_label_runs_for_compare_alone(tmp_path):
    path, sql = file_of(tmp_path, "id item price ms"), "SELECT *, ms > 9 AS label FROM log"
    assert not for_predict(path, sql) and for_compare(path, sql).query.sql == sql


def test_a_key_that_no_json_row_has_is_a_missing_value(tmp_path):
    sql = "SELECT id, item, cents / 100 - coalesce(rebate, 0) AS price FROM log"
    chosen = for_predict(file_of(tmp_path, "id item cents", "jsonl"), sql)
    assert chosen.null_columns == ["rebate"]


def test_files_with_no_header_are_raw_with_or_without_their_label(tmp_path):
    options = {"columns": ["id", "label", "item", "cents"]}
    sql = "SELECT *, cents / 100 AS price FROM log"
    for text, runs in {"1,0,a,5": True, "1,a,5": True, "id,item,price\n1,a,5": False}.items():
        (tmp_path / "rows.csv").write_text(text)
        assert bool(for_predict(str(tmp_path / "rows.csv"), sql, **options)) == runs


def test_an_earlier_releases_model_with_a_redefined_column_is_never_guessed_at(tmp_path, caplog):
    path = file_of(tmp_path, "id item price ms")
    with pytest.raises(UserError, match=r"price / 100 AS price.*--sql.*--no-sql"):
        for_predict(path, REDEFINED)
    assert for_predict(path, REDEFINED, run=True) and for_compare(path, REDEFINED)
    assert not for_predict(file_of(tmp_path, "id item price label"), REDEFINED)

    query_input.warn_of_redefined(EUROS, ["item", "price"])
    assert not caplog.text
    query_input.warn_of_redefined(REDEFINED, ["item", "price"])
    assert "the log's own 'price' gets a wrong score" in caplog.text


def test_rows_with_both_forms_of_a_column_are_remarked_on(tmp_path, caplog):
    assert not for_predict(file_of(tmp_path, "id item cents price"), EUROS)
    assert "has both 'cents'" in caplog.text


def test_a_value_that_the_cast_cannot_have_made_shows_that_the_rows_are_raw(tmp_path):
    sql = "SELECT id, item, CAST(price AS INT) AS price FROM log"
    assert for_predict(file_of(tmp_path, "id item price", value="9.5"), sql)
    assert not for_predict(file_of(tmp_path, "id item price", value="9.0"), sql)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT item, datediff('{date}', cents) AS price FROM log", "with --date"),
        ("SELECT item, sum(cents) AS price FROM log GROUP BY item", "no data.ids"),
        ("SELECT item, reflect('java.lang.Math', 'abs', cents) price FROM log", "may run code"),
        ("SELECT *, 1 AS price FROM (SELECT TRANSFORM(item) USING 'cat' AS item FROM log)", "code"),
    ],
)
def test_what_it_does_not_do_by_itself(tmp_path, sql, message):
    with pytest.raises(UserError, match=message):
        for_predict(file_of(tmp_path, "item cents"), sql, ids=[])


def test_compare_takes_a_query_that_suits_every_model(tmp_path):
    path = file_of(tmp_path, "id item cents ms day")
    assert for_compare(path, None, EUROS).config.data.sql == EUROS
    with pytest.raises(UserError, match="does not give 'price' of model 1"):
        for_compare(path, EUROS, EUROS.replace("100", "1000"))


@pytest.mark.parametrize(("date", "hour"), [("2026-03-31", "00"), ("2026-03-31T14", "14")])
def test_the_date_may_be_an_hour_and_a_bare_placeholder_is_its_day(date, hour):
    start = QueryOptions.parse(None, date).date
    assert rewriting._with_date("'{date}', {date:%H}", start) == f"'2026-03-31', {hour}"
