"""Finds the columns that a query treats as numbers, as times, or as true and false."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from enum import Enum
from typing import NamedTuple

from sqlglot import exp

from xdeepfm.pipelines.readers.records import simplify
from xdeepfm.pipelines.sources.sql import syntax
from xdeepfm.pipelines.sources.sql.lineage import columns_in

Use = Enum("Use", ["NUMBER", "ORDER", "TIME", "TEXT"])

# These go by SQLGlot's name for an operator or a function, or by Spark's where it has none.
_NEEDS_NUMBERS = re.compile(
    r"add|sub|mul|div|intdiv|p?mod|neg|bitwise\w+|abs|sign|ln|log\w*|exp(m1)?|sqrt|cbrt|pow"
    r"|b?round|rint|floor|ceil|a?(sin|cos|tan)h?|hypot|radians|degrees|width_?bucket|isnan|nanvl"
    r"|sum|avg|mean|median|std\w*|var\w+|corr|covar\w+|\w*(percentile|quantile)\w*|unixto\w+"
    r"|timestamp_\w+|and|or|not|where|logical(and|or)|countif"
)
_NEEDS_TIMES = re.compile(
    r"hour|minute|second|day(of\w+)?|week(day|ofyear)?|month|quarter|year|extract|date_?diff"
    r"|tsords\w+|timestrtotime"
)
_COMPARES = re.compile(r"[gl]te?|between")
_ORDERS = re.compile(r"ordered|min|max|greatest|least|arg(min|max)|array(min|max|sort)|sortarray")
_PASSES_ON = re.compile(
    r"paren|(try)?cast|coalesce|nullif|if|case|window|filter|ignorenulls|distinct|lag|lead|anyvalue|array"
    r"|(first|last|nth)(value)?|array(unique)?agg|_?(pos)?explode(outer)?|bracket"
)
_TOLERATES_TEXT = re.compile(r"try_\w+|safe\w+")


class TypedColumn(NamedTuple):
    is_time: bool
    is_id: bool  # whether its values also end in a column that is read as ids


def typed_columns(sql: str, ids: Collection[str]) -> dict[str, TypedColumn]:
    """Returns them by simplified name. `ids` has the outputs that the config reads as ids.

    A column that the query also treats as text, as in `try_cast` or `<> 'none'`, is not among them.
    """
    tree = syntax.parse(sql)
    used: dict[Use, set[str]] = {use: set() for use in Use}
    sources: dict[str, set[str]] = defaultdict(set)  # by alias: the names whose values it takes
    for column in [*columns_in(tree), *tree.find_all(exp.Dot)] if tree else ():
        name = simplify(column.name)
        node: exp.Expr = column
        while (parent := node.parent) is not None:
            if use := _use(node, parent):
                used[use].add(name)
            for alias in _aliases(parent):
                sources[alias].add(name)
            if not _passes_on(node, parent):
                break
            node = parent

    def with_sources(names: Iterable[str]) -> set[str]:
        found = set(names)
        while more := {source for name in found for source in sources[name]} - found:
            found |= more
        return found

    as_ids = with_sources(simplify(name).rpartition(".")[2] for name in ids)
    numbers = with_sources(used[Use.NUMBER]) | (with_sources(used[Use.ORDER]) - as_ids)
    times = with_sources(used[Use.TIME])
    typed = (numbers | times) - with_sources(used[Use.TEXT])
    return {name: TypedColumn(name in times, name in as_ids) for name in typed}


def _name(node: exp.Expr) -> str:
    return node.name.lower() if isinstance(node, exp.Anonymous) else node.key


def _use(node: exp.Expr, parent: exp.Expr) -> Use | None:
    if isinstance(parent, exp.Cast):
        is_text = parent.args.get("safe") or parent.to.is_type(*exp.DataType.TEXT_TYPES)
        is_time = parent.to.is_type(*exp.DataType.TEMPORAL_TYPES)
        return Use.TEXT if is_text else Use.TIME if is_time else Use.NUMBER
    name = _name(parent)
    if _NEEDS_NUMBERS.fullmatch(name):
        return Use.NUMBER
    if not isinstance(parent, exp.Func | exp.Predicate | exp.Binary | exp.Ordered):
        return None
    others = list(parent.iter_expressions())
    if isinstance(parent, exp.Case) and node is parent.this:
        others = [each.this for each in parent.args["ifs"]]
    elif isinstance(parent, exp.If) and node is parent.this:
        return None if isinstance(parent.parent, exp.Case) and parent.parent.this else Use.NUMBER
    texts = [each.name for each in others if each.is_string]
    dates = [text for text in texts if re.match(r"\d{4}-\d\d-\d\d", text)]
    if _TOLERATES_TEXT.fullmatch(name) or any(
        text not in dates and not re.fullmatch(r"-?[\d.]+", text) for text in texts
    ):
        return Use.TEXT
    if _NEEDS_TIMES.fullmatch(name) or (dates and _COMPARES.fullmatch(name)):
        return Use.TIME
    has_number = any(each.is_number or isinstance(each, exp.Boolean) for each in others)
    is_test = isinstance(parent, exp.Predicate | exp.Case | exp.Coalesce | exp.Nullif)
    if _COMPARES.fullmatch(name) or (is_test and has_number):
        return Use.NUMBER
    return Use.ORDER if _ORDERS.fullmatch(name) else None


def _passes_on(node: exp.Expr, parent: exp.Expr) -> bool:
    """Returns whether the parent's value may be the node's own."""
    if isinstance(parent, exp.If | exp.Case):
        return node is not parent.this
    is_value = node is parent.this or isinstance(parent, exp.Coalesce | exp.Array | exp.Distinct)
    return is_value and bool(_PASSES_ON.fullmatch(_name(parent)))


def _aliases(node: exp.Expr) -> list[str]:
    if isinstance(node, exp.Alias):
        return [simplify(node.alias)]
    if isinstance(node, exp.Aliases):
        return [simplify(node.aliases[-1].name)]
    # The last of a generator's columns has the values, after any positions or keys.
    return list(map(simplify, node.alias_column_names[-1:]))
