"""The SQL dialect of `data.sql`: how it is parsed and edited, and the settings that it runs with.

SQLGlot is used only to parse. The SQL that it generates does not always mean the same to Spark, so
a query is changed by editing the user's own text.
"""

import functools
import re
from collections.abc import Callable, Mapping

from sqlglot import TokenType, exp
from sqlglot.dialects.spark import Spark
from sqlglot.errors import SqlglotError
from sqlglot.parsers.spark import SparkParser

DATE = re.compile(r"\{date(?::([^}]*))?\}")
Span = tuple[int, int]  # the start and end of a part of the query's text
# A query runs with these settings, so that it means the same on any Spark.
# Spark 3.5 and 4 differ in the first three. The others often differ from cluster to cluster.
OPTIONS = {
    "spark.sql.ansi.enabled": "true",
    "spark.sql.legacy.ctePrecedencePolicy": "CORRECTED",
    "spark.sql.legacy.timeParserPolicy": "CORRECTED",
    "spark.sql.ansi.doubleQuotedIdentifiers": "false",
    "spark.sql.caseSensitive": "false",
    "spark.sql.parser.escapedStringLiterals": "false",
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.timestampType": "TIMESTAMP_LTZ",
    "spark.sql.variable.substitute": "false",
}


class _Parser(SparkParser):
    """Records the spans of SELECT items and conditions. SQLGlot records only those of names.

    The overridden methods are private, which is why SQLGlot's version is pinned.
    """

    def _parse_expression(self) -> exp.Expr | None:  # an item of a SELECT
        return self._with_span(super()._parse_expression)

    def _parse_equality(self, parse_is: bool = True) -> exp.Expr | None:  # a condition
        return self._with_span(functools.partial(super()._parse_equality, parse_is=parse_is))

    def _with_span(self, parse: Callable[[], exp.Expr | None]) -> exp.Expr | None:
        first, node = self._curr, parse()
        if node is not None:
            node.meta["span"] = first.start, self._prev.end + 1
        return node


def parse(sql: str) -> exp.Query | None:
    """Returns None unless the text is one query that SQLGlot can parse. Spark may accept more."""
    text = DATE.sub(lambda date: "0" * len(date[0]), sql)  # keeps every offset unchanged
    try:
        tokens = Spark().tokenize(text)
        if any(token.token_type == TokenType.PIPE_GT for token in tokens):
            return None
        trees = _Parser(dialect="spark").parse(tokens, text)
    except (SqlglotError, RecursionError):
        return None
    statements = [tree for tree in trees if tree and not isinstance(tree, exp.Semicolon)]
    return statements[0] if len(statements) == 1 and isinstance(statements[0], exp.Query) else None


def span_of(node: exp.Expr) -> Span:
    """Returns the span of a SELECT item, a condition or a name."""
    if isinstance(node, exp.Identifier):
        return node.meta["start"], node.meta["end"] + 1
    if isinstance(node, exp.Connector) and "span" not in node.meta:
        return span_of(node.left)[0], span_of(node.right)[1]
    return node.meta["span"]


def conditions_of(node: exp.Expr) -> list[exp.Expr]:
    """Splits a condition at each AND."""
    inner = node.unnest()
    if isinstance(inner, exp.And):
        return [*conditions_of(inner.left), *conditions_of(inner.right)]
    return [node]


def edited(sql: str, edits: dict[Span, str]) -> str:
    """Replaces each span by its new text. An edit that lies within another one is skipped."""
    parts, done = [], 0
    for start, stop in sorted(edits, key=lambda span: (span[0], -span[1])):
        if start >= done:
            parts += [sql[done:start], edits[start, stop]]
            done = stop
    return "".join([*parts, sql[done:]])


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def identifiers(sql: str) -> set[str]:
    """Returns every word of a query that may be a column's name."""
    return {name or word for name, word in re.findall(r"`([^`]+)`|([^\W\d]\w*)", sql)}


def overridden_options(conf: Mapping[str, str]) -> dict[str, str]:
    """Returns the settings of `OPTIONS` that `spark.conf` overrides."""
    return {key: value for key, value in conf.items() if key in OPTIONS}
