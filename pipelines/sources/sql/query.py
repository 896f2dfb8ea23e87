"""Runs `data.sql`, so that it means the same on any Spark."""

import contextlib
import re
import uuid
from collections.abc import Iterator, Mapping

from pyspark import errors
from pyspark.sql import DataFrame, SparkSession

from xdeepfm.configs.errors import UserError
from xdeepfm.pipelines.engine.properties import sql_options
from xdeepfm.pipelines.sources.sql.options import OPTIONS
from xdeepfm.pipelines.sources.sql.rewriting import NUMBERED_LOG, ROW
from xdeepfm.pipelines.sources.sql.syntax import quoted

# Errors that the query or its rows cause, as opposed to those of a cluster.
_OWN_ERRORS = (
    errors.AnalysisException,
    errors.ArithmeticException,
    errors.ArrayIndexOutOfBoundsException,
    errors.DateTimeException,
    errors.IllegalArgumentException,
    errors.SparkRuntimeException,
)
# Spark 3.5 gives one that a task met as the text of its stack trace.
_IN_A_TASK = re.compile(
    r"Spark(?:Arithmetic|ArrayIndexOutOfBounds|DateTime|IllegalArgument|NumberFormat|Runtime)"
    r"Exception: (.*)"
)
# The place is counted in our own wrapping of the query, and the setting is ours to make.
_NOISE = re.compile(r"\s*(SQLSTATE: \w+|\(?line \d+,? pos \d+\)?|If necessary set \"spark).*")


@contextlib.contextmanager
def applied(
    spark: SparkSession,
    query: str,
    log: DataFrame,
    configured: Mapping[str, str],
    key: str = "data.sql",
) -> Iterator[DataFrame]:
    """The query's rows. As a subquery it can only read, and a view called `log` is left alone.

    If the rows have the column `ROW`, the query sees that only in the table `NUMBERED_LOG`.
    """
    view = f"xdeepfm_log_{uuid.uuid4().hex}"
    tables = f"log AS (SELECT * FROM {view})"
    if ROW in log.columns:
        own = ", ".join(quoted(name) for name in log.columns if name != ROW)
        tables = f"log AS (SELECT {own} FROM {view}), {NUMBERED_LOG} AS (SELECT * FROM {view})"
    # Dropping a view of the very same plan would take a caller's DataFrame out of the cache.
    log.where("true").createTempView(view)
    try:
        with sql_options(spark, OPTIONS, configured):
            with naming_cause(key):
                body = query.strip().removesuffix(";")
                rows = spark.sql(f"WITH {tables} SELECT * FROM ({body}\n)")
                rows.schema  # noqa: B018 (Spark Connect looks at a query only when it is asked)
            yield rows
    finally:
        spark.catalog.dropTempView(view)


@contextlib.contextmanager
def naming_cause(key: str) -> Iterator[None]:
    """Turns Spark's refusal of a query, of a table or of a value into one line."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        if in_a_task := _IN_A_TASK.search(str(error)):
            cause = in_a_task[1]
        elif isinstance(error, _OWN_ERRORS):
            cause = str(error).strip().partition("\n")[0]
        else:
            raise
        raise UserError(f"{key}: {_NOISE.sub('', cause).rstrip(';')}") from None


def identifiers(query: str) -> set[str]:
    """Every word that may be a column's name."""
    return {quoted or word for quoted, word in re.findall(r"`([^`]+)`|([^\W\d]\w*)", query)}
