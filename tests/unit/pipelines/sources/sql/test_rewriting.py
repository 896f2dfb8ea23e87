"""A training query, fitted to rows that are to be scored. SQLite runs the result."""

import contextlib
import datetime
import random
import sqlite3

import pytest

from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.sources.sql.lineage import Lineage
from xdeepfm.pipelines.sources.sql.rewriting import NUMBERED_LOG, ROW, for_scoring

COLUMNS = ["user", "cents", "bot", "day"]
ROWS = [("a", 100, 0, "d1"), ("b", 0, 1, "d1"), ("a", 300, 1, "d2"), ("a", 100, 0, "d1")]


def scored(sql, output="price", rows=ROWS, **options):
    """Returns the output by input row, and the query."""
    query = for_scoring(Lineage(sql, COLUMNS), [output], all_rows=True, numbered=True, **options)
    assert query.inputs <= set(COLUMNS)
    with contextlib.closing(sqlite3.connect(":memory:")) as db:
        db.execute(f"CREATE TABLE {NUMBERED_LOG} ({', '.join(COLUMNS)}, {ROW})")
        numbered = [(*row, at) for at, row in enumerate(rows)]
        db.executemany(f"INSERT INTO {NUMBERED_LOG} VALUES (?, ?, ?, ?, ?)", numbered)
        db.execute(f"CREATE VIEW log AS SELECT {', '.join(COLUMNS)} FROM {NUMBERED_LOG}")
        return dict(db.execute(f"SELECT {query.row_column}, {output} FROM ({query.sql}\n)")), query


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT user, cents / 100 AS price, watch_ms > 3000 AS label FROM log",
        "SELECT *, cents / 100 price FROM log l WHERE NOT l.bot AND (clicked OR day < 'd0') -- x",
        "SELECT cents / 100 AS price FROM log WHERE day = '{date}' AND (bot AND ms IS NOT NULL)",
        "SELECT cents / 100 AS price FROM log WHERE user LIKE 'z%' OR day NOT BETWEEN 'a' AND 'z'",
        "SELECT DISTINCT cents / 100 AS price, clicked FROM log ORDER BY price DESC",
        "WITH a AS (SELECT *, ms > 9 AS y FROM log) SELECT cents / 100 AS price FROM a WHERE y",
        "SELECT * FROM (SELECT * FROM (SELECT cents / 100 AS price, y FROM log) t) WHERE 1 = 0",
        "SELECT cents / 100 AS price, sum(clicked) OVER () AS unused FROM log WHERE bot = 0",
    ],
)
def test_every_row_is_scored_whatever_chose_the_training_rows_and_their_labels(sql):
    found, query = scored(sql)
    assert found == {0: 1, 1: 0, 2: 3, 3: 1} and not query.multiplies_rows


def test_a_condition_that_a_feature_depends_on_stays():
    guarded = (
        "SELECT 600 / c AS price FROM (SELECT cents AS c FROM log WHERE cents > 0 AND NOT bot)"
    )
    assert scored(guarded)[0] == {0: 6, 2: 2, 3: 6}
    counted = "SELECT count(*) OVER (PARTITION BY user) AS n FROM log WHERE NOT bot"
    assert scored(counted, "n")[0] == {0: 2, 3: 2}
    joined = "SELECT p.price FROM log, (SELECT 'b' AS user, 7 AS price) p WHERE log.user = p.user"
    found, query = scored(joined)
    assert found == {1: 7} and query.multiplies_rows


def test_the_date_is_needed_only_if_a_feature_depends_on_it():
    sql = "SELECT count(*) OVER (PARTITION BY user) AS n FROM log WHERE day = '{date:d%-d}'"
    assert "{date" in for_scoring(Lineage(sql), ["n"], all_rows=True).sql
    assert scored(sql, "n", date=datetime.date(2026, 3, 2))[0] == {2: 1}


def test_measuring_keeps_the_conditions_but_for_the_date():
    sql = "SELECT cents / 100 AS price, ms > 9 AS label FROM log WHERE NOT bot AND day = '{date}'"
    query = for_scoring(Lineage(sql), ["price", "label"])
    assert query.sql.split() == sql.replace("day = '{date}'", "true").split()
    assert query.inputs == {"cents", "ms", "bot"}


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT user, sum(cents) AS price FROM log GROUP BY user",
        "SELECT cents AS price FROM log UNION SELECT 2 * cents FROM log",
        "SELECT hash(*) AS price FROM log",
        "SELECT count(*) OVER () AS price FROM (SELECT DISTINCT user, day FROM log)",
    ],
)
def test_a_query_that_a_rows_number_would_change_is_left_as_it_is(sql):
    query = for_scoring(Lineage(sql), ["price"], all_rows=True, numbered=True)
    assert (query.sql, query.row_column) == (sql, None)


def test_a_sample_of_the_log_gets_no_alias():
    sql = "SELECT cents AS price FROM log TABLESAMPLE (5 PERCENT)"
    query = for_scoring(Lineage(sql), ["price"], all_rows=True, numbered=True)
    assert query.sql.endswith(f"FROM {NUMBERED_LOG} TABLESAMPLE (5 PERCENT)")


def test_slates_need_no_clicks_to_be_scored():
    lineage = Lineage(load_config("ebnerd").data.sql)
    query = for_scoring(lineage, ["article", "slate_size"], all_rows=True, numbered=True)
    assert query.inputs == {"article_ids_inview"} and query.row_column
    assert query.multiplies_rows and not query.shuffles_lists and not query.reads_catalog


@pytest.mark.parametrize("seed", range(20))
def test_each_row_gets_its_own_value_through_any_nesting(seed):
    draw = random.Random(seed)
    rows = [(draw.choice("ab"), draw.randrange(99), draw.randrange(2), "d1") for _ in range(9)]
    source, name, added = "log", "cents", 0
    for depth in range(draw.randint(1, 5)):
        step, alias = draw.randrange(9), draw.choice(["", " t", " AS `my rows`"])
        others = draw.choice(["*", "bot, clicked"]) if depth else "bot, clicked"
        where = draw.choice(["", "WHERE bot = 1", "WHERE clicked AND (NOT bot) /* a, b */"])
        inner = f"SELECT {others}, {name} + {step} AS v{depth} FROM {source}{alias} {where}"
        sql = draw.choice([inner, f"WITH w{depth} AS ({inner}) SELECT * FROM w{depth}"])
        source, name, added = f"({sql})", f"v{depth}", added + step
    assert scored(sql, name, rows)[0] == {at: row[1] + added for at, row in enumerate(rows)}
