"""Parses a query, and notes where in its text each expression stands.

SQLGlot only reads here. The SQL that it would write is not always the same query to Spark, so a
query is changed by editing the user's own text.
"""

import functools
import re
from collections.abc import Callable

from sqlglot import TokenType, exp
from sqlglot.dialects.spark import Spark
from sqlglot.errors import SqlglotError
from sqlglot.parsers.spark import SparkParser

DATE = re.compile(r"\{date(?::([^}]*))?\}")
Span = tuple[int, int]


class _Parser(SparkParser):
    """SQLGlot records the places of names alone, so two of its steps are extended.

    They are not public, which is why its version is pinned.
    """

    def _parse_expression(self) -> exp.Expr | None:  # an item of a SELECT
        return self._placed(super()._parse_expression)

    def _parse_equality(self, parse_is: bool = True) -> exp.Expr | None:  # a condition
        return self._placed(functools.partial(super()._parse_equality, parse_is=parse_is))

    def _placed(self, parse: Callable[[], exp.Expr | None]) -> exp.Expr | None:
        first, node = self._curr, parse()
        if node is not None:
            node.meta["span"] = first.start, self._prev.end + 1
        return node


def parse(sql: str) -> exp.Query | None:
    """Returns None for what is not one query in the usual syntax. Spark may still accept it."""
    text = DATE.sub(lambda date: "0" * len(date[0]), sql)  # every place stays where it was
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
    """Returns the place of an item of a SELECT, of a condition, or of a name."""
    if isinstance(node, exp.Identifier):
        return node.meta["start"], node.meta["end"] + 1
    if isinstance(node, exp.Connector) and "span" not in node.meta:
        return span_of(node.left)[0], span_of(node.right)[1]
    return node.meta["span"]


def conditions_of(node: exp.Expr) -> list[exp.Expr]:
    """Splits a condition into those that must all hold."""
    inner = node.unnest()
    if isinstance(inner, exp.And):
        return [*conditions_of(inner.left), *conditions_of(inner.right)]
    return [node]


def edited(sql: str, edits: dict[Span, str]) -> str:
    """Replaces each span by its text. An edit within another one is passed over."""
    parts, done = [], 0
    for start, stop in sorted(edits, key=lambda span: (span[0], -span[1])):
        if start >= done:
            parts += [sql[done:start], edits[start, stop]]
            done = stop
    return "".join([*parts, sql[done:]])


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"
