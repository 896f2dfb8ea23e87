"""Which of a query's outputs have an input's name and other values."""

import pytest

from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.sources.sql.lineage import Lineage

INPUTS = ["id", "user", "item", "price", "cost", "watchMs", "clicked", "items", "geo.zip", "day"]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT user, price / 100 AS price FROM log",
        "select user, PRICE/100 `Price` from LOG;  -- cents",
        "SELECT cost AS price, price AS cost FROM log",
        "SELECT CASE WHEN price > 900 THEN 900 ELSE price END AS price FROM log",
        "SELECT coalesce(price, 0) AS price FROM log",
        "SELECT CAST(price / 100 AS DOUBLE) AS price FROM log",
        "SELECT * EXCEPT (price), ln(price) AS price FROM log",
        "SELECT * FROM (SELECT user, price * 2 AS price FROM log)",
        "SELECT t.p AS price FROM (SELECT price * 2 AS p FROM log) t",
        "SELECT price * 2 AS p, p AS price FROM log",
        "WITH a AS (SELECT -price AS price FROM log), b AS (SELECT a.* FROM a) SELECT * FROM b",
        "WITH log AS (SELECT price + 1 AS price FROM log) SELECT price FROM log",
        "WITH t(price, cost) AS (SELECT cost, price FROM log) SELECT price FROM t",
        "SELECT user, p.price FROM log JOIN shop.prices p ON log.item = p.item",
        "SELECT log.user, p.* FROM log JOIN shop.prices p USING (item)",
        "SELECT a.user, b.price FROM log a JOIN log b ON a.id = b.id + 1",
        "SELECT user, lag(price) OVER (PARTITION BY user ORDER BY id) AS price FROM log",
        "SELECT user, max(price) AS price FROM log GROUP BY user",
        "SELECT (SELECT avg(price) FROM log) AS price FROM log",
        "SELECT explode(price) AS price FROM log",
        "SELECT posexplode(items) AS (slot, price) FROM log",
        "SELECT user, shown.price FROM log LATERAL VIEW explode(items) AS shown",
        "SELECT user, shown.* FROM log LATERAL VIEW explode(items) AS shown",
        "SELECT t.price FROM log LATERAL VIEW inline(items) t",
        "SELECT user, price FROM log UNION ALL SELECT user, cost FROM log",
        "SELECT user, datediff('{date}', day) AS price FROM log WHERE day = {date:%Y%m%d}",
        "FROM log |> SET price = price / 100",
    ],
)
def test_a_name_with_other_values(sql):
    assert list(Lineage(sql, INPUTS).redefined(["price"])) == ["price"]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM log",
        "SELECT *, price / 100 AS euros FROM log WHERE price > 0",
        "SELECT l.item, (l.PRICE) AS price FROM log AS l",
        "SELECT item, CAST(price AS DOUBLE) AS price FROM log",
        "SELECT string(item) AS item, try_cast(price AS FLOAT)::double FROM log",
        "SELECT i AS item, p AS price FROM (SELECT item AS i, price AS p, price / 2 AS h FROM log)",
        "WITH a AS (SELECT price / 2 AS price FROM log) SELECT * FROM log",
        "SELECT item, price, shelf FROM log LEFT JOIN shop.items USING (item)",
        "SELECT i.item, l.price FROM shop.items i JOIN log l ON l.item = i.item",
        "SELECT l.*, i.* FROM log l JOIN shop.items i ON l.item = i.sku",
        "WITH n AS (SELECT item FROM log GROUP BY 1) SELECT * FROM n JOIN log USING (item)",
        "SELECT item, price, max(clicked) AS any_click FROM log GROUP BY item, price",
        "SELECT item, price, shown FROM log LATERAL VIEW explode(items) AS shown",
        "SELECT item, price FROM log UNION ALL SELECT item, price FROM log WHERE clicked",
        "SELECT * FROM log UNION ALL SELECT * FROM shop.last_year",
        "SELECT item, price, transform(items, price -> price * 2) AS doubled FROM log",
    ],
)
def test_a_name_with_the_rows_own_value(sql):
    lineage = Lineage(sql, INPUTS)
    assert lineage.origin("item").is_input("item") and lineage.origin("price").is_input("price")


def test_names_are_compared_as_scoring_finds_them():
    sql = "SELECT watchMs / 1000 AS watch_ms, named_struct('zip', left(geo.zip, 2)) AS geo FROM log"
    assert Lineage(sql, INPUTS).redefined(["watch_ms", "geo.zip"]).keys() == {"watch_ms", "geo.zip"}
    sql = "SELECT watchMs AS watch_ms, geo, geo.zip FROM log"
    assert not Lineage(sql, INPUTS).redefined(["watch_ms", "geo.zip", "zip"])


def test_the_text_and_the_casts_are_kept_for_messages_and_checks():
    lineage = Lineage(
        "SELECT int(item) item, p FROM (SELECT double(item) item, cost/2  p FROM log)"
    )
    assert lineage.origin("item").casts == ("DOUBLE", "INT")
    assert (lineage.origin("p").text, lineage.origin("p").inputs) == ("cost/2 p", {"cost"})
    assert lineage.origin("user") is None


def test_without_the_inputs_a_column_that_is_read_counts_as_one():
    lineage = Lineage("SELECT price / 100 AS price, cents / 100 AS cost, cost * 2 AS x FROM log")
    assert list(lineage.redefined(["price", "cost", "x"])) == ["price"]


def test_the_preset_redefines_nothing():
    config = load_config("ebnerd")
    inputs = [*config.data.ids[:1], "impression_time", "user_id", "device_type", "is_subscriber"]
    inputs += ["article_id", "article_ids_inview", "article_ids_clicked"]
    read = [*config.features, *config.data.lookup_columns(), "clicked"]
    assert not Lineage(config.data.sql, inputs).redefined(read)
