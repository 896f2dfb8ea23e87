"""Rewrites a training query so that it can run on rows that are to be scored.

Such rows may lack the label and come from any day, and each score must be matched to its row.
"""

import datetime
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from sqlglot import exp

from xdeepfm.pipelines.readers.records import simplify
from xdeepfm.pipelines.sources.sql import syntax
from xdeepfm.pipelines.sources.sql.lineage import (
    GENERATORS,
    LOG,
    Lineage,
    columns_in,
    is_grouped,
    is_log,
    names_of,
    query_of,
    reads_log,
    sources_of,
)

NUMBERED_LOG = "xdeepfm_numbered_log"  # a table like `log`, with the column `ROW` too
ROW = "xdeepfm_row"  # each row's number in the input, from 0
_ACROSS_ROWS = (exp.Window, exp.AggFunc, exp.Group, exp.SetOperation, exp.Pivot)


@dataclass(frozen=True)
class ScoringQuery:
    sql: str
    inputs: frozenset[str] = frozenset()  # the columns of `log` that it needs
    row_column: str | None = None  # the output that carries `ROW`, if one could be added
    multiplies_rows: bool = True  # whether an input row may become several
    shuffles_lists: bool = False  # whether the rows of an exploded list may lose their order
    reads_catalog: bool = True  # whether it names a table besides `log`


def for_scoring(
    lineage: Lineage,
    outputs: Collection[str],
    date: datetime.date | None = None,
    *,
    all_rows: bool = False,
    numbered: bool = False,
) -> ScoringQuery:
    """Returns the query without the parts that these outputs do not need.

    `all_rows` drops the conditions that only choose the training rows. `numbered` carries each
    input row's number through to the result, where that is possible. Without a date, `{date}` may
    remain.
    """
    tree, wanted = lineage.tree, {part for name in outputs for part in _name_and_struct(name)}
    if tree is None:
        return ScoringQuery(_with_date(lineage.sql, date))
    path = lineage.row_path()
    filters = list(_filters(lineage, [select for select, _ in path or ()]))
    dated = [each for each in filters if syntax.DATE.search(lineage.sql, *syntax.span_of(each))]
    dropped = [each for each in filters if (not date if _among(each, dated) else all_rows)]
    unused = _unused_items(tree, wanted, dropped)
    nodes = list(_remaining(tree, [*dropped, *unused]))

    crosses_rows = path is None or _crosses_rows(nodes, path)
    if crosses_rows:  # letting in more rows could change the values of the others
        dropped = []
    else:
        guarded = _computed_from(lineage, nodes)
        dropped = [
            each for each in dropped if _among(each, dated) or not _read(lineage, each) & guarded
        ]
    is_distinct = any(select.args.get("distinct") for select in tree.find_all(exp.Select))
    needs_whole_rows = _reads_whole_rows(tree) or (is_distinct and (crosses_rows or not all_rows))
    unused = [] if needs_whole_rows else _unused_items(tree, wanted, dropped)

    edits = {syntax.span_of(each): " true " for each in dropped}
    edits |= {syntax.span_of(item): f" NULL AS xdeepfm_{at} " for at, item in enumerate(unused)}
    row_column = None
    if numbered and path and not needs_whole_rows:
        row_column = _carry_row(path, edits)
    columns = (each for each in _remaining(tree, [*dropped, *unused]) if _is_column(each))
    origins = [*map(lineage.origin, outputs), *map(lineage.of_column, columns)]
    explodes = tree.find(*GENERATORS) is not None
    joins = any(len(_tables_of(select)) > 1 for select, _ in path or ())
    return ScoringQuery(
        _with_date(syntax.edited(lineage.sql, edits), date),
        frozenset().union(*(each.inputs for each in origins if each)),
        row_column,
        multiplies_rows=path is None or explodes or joins,
        shuffles_lists=explodes and (crosses_rows or joins or is_distinct or _sorts(path or [])),
        reads_catalog=any(not (is_log(t) or query_of(t)) for t in tree.find_all(exp.Table)),
    )


def _with_date(sql: str, date: datetime.date | None) -> str:
    if date is None:
        return sql
    return syntax.DATE.sub(lambda match: format(date, match[1] or "%Y-%m-%d"), sql)


def _name_and_struct(name: str) -> set[str]:
    return {simplify(name), simplify(name).partition(".")[0]}


def _among(node: exp.Expr, nodes: Sequence[exp.Expr]) -> bool:
    """Tests by identity, since SQLGlot considers any two nodes with the same text equal."""
    return any(node is each for each in nodes)


def _is_column(node: exp.Expr) -> TypeGuard[exp.Column]:
    return isinstance(node, exp.Column) and not node.is_star


def _tables_of(select: exp.Select) -> list[exp.Expr]:
    return [each for each in sources_of(select) if not isinstance(each.this, GENERATORS)]


def _sorts(path: list[tuple[exp.Select, exp.Expr]]) -> bool:
    clauses = ("order", "sort", "distribute", "cluster")
    return any(select.args.get(clause) for select, _ in path for clause in clauses)


def _filters(lineage: Lineage, selects: list[exp.Select]) -> Iterator[exp.Expr]:
    """Yields the WHERE conditions that look at a single input row, and not at another table."""
    for select in selects:
        where = select.args.get("where")
        for condition in syntax.conditions_of(where.this) if where else ():
            own = (column for column in columns_in(condition) if column.parent_select is select)
            if all(lineage.of_column(column).is_local for column in own):
                yield condition


def _remaining(tree: exp.Expr, removed: Sequence[exp.Expr]) -> Iterator[exp.Expr]:
    gone = set(map(id, removed))
    return (node for node in tree.walk(prune=lambda each: id(each) in gone) if id(node) not in gone)


def _unused_items(tree: exp.Expr, wanted: set[str], dropped: list[exp.Expr]) -> list[exp.Expr]:
    """Returns the SELECT items that are not wanted, and that nothing else in the query reads."""
    unused = [
        item
        for select in tree.find_all(exp.Select)
        if _is_read_by_name(select)
        for item in select.expressions
        if len(names_of(item)) == 1 and not item.find(*GENERATORS)
    ]
    while True:
        read = wanted | {
            simplify(node.name)
            for node in _remaining(tree, [*dropped, *unused])
            if isinstance(node, exp.Identifier) and isinstance(node.parent, exp.Column | exp.Join)
        }
        fewer = [item for item in unused if names_of(item)[0] not in read]
        if len(fewer) == len(unused):
            return unused
        unused = fewer


def _is_read_by_name(select: exp.Select) -> bool:
    """Returns False if an item may be used by position, as in GROUP BY 1, or as a scalar value."""
    group, order = select.args.get("group"), select.args.get("order")
    keys = [
        *(group.expressions if group else ()),
        *(each.this for each in (order.expressions if order else ())),
    ]
    if any(isinstance(key, exp.Literal) or key.name.lower() == "all" for key in keys):
        return False
    if group.args.get("all") if group else is_grouped(select):
        return False
    outer = select.parent
    while isinstance(outer, exp.Subquery):
        outer = outer.parent
    return outer is None or isinstance(outer, exp.From | exp.CTE) or _is_joined(select, outer)


def _is_joined(select: exp.Select, outer: exp.Expr) -> bool:
    return isinstance(outer, exp.Join) and outer.this.unnest() is select


def _reads_whole_rows(tree: exp.Expr) -> bool:
    """Returns whether the query uses columns that it does not name, as `hash(*)` and UNION do."""
    stars = (star.parent if _is_qualified(star) else star for star in tree.find_all(exp.Star))
    renamed = (alias.parent for alias in tree.find_all(exp.TableAlias) if alias.columns)
    return (
        tree.find(exp.SetOperation, exp.Pivot) is not None
        or any(join.method == "NATURAL" for join in tree.find_all(exp.Join))
        or any(star and not isinstance(star.parent, exp.Select | exp.Count) for star in stars)
        or any(source and (isinstance(source, exp.CTE) or reads_log(source)) for source in renamed)
    )


def _is_qualified(star: exp.Star) -> bool:
    return isinstance(star.parent, exp.Column | exp.Dot)


def _crosses_rows(nodes: list[exp.Expr], path: list[tuple[exp.Select, exp.Expr]]) -> bool:
    own = [source for _, source in path]
    tables = (node for node in nodes if isinstance(node, exp.Table) and not _among(node, own))
    return any(isinstance(node, _ACROSS_ROWS) for node in nodes) or any(
        is_log(table) or reads_log(query_of(table) or table) for table in tables
    )


def _computed_from(lineage: Lineage, nodes: list[exp.Expr]) -> set[str]:
    """Returns the columns that items are computed from. A condition on one may avert an error."""
    items = (node for node in nodes if isinstance(node.parent, exp.Select))
    values = (item.unalias() for item in items if item.arg_key == "expressions")
    computed = (each for each in values if not isinstance(each, (exp.Column, *GENERATORS)))
    return {name for value in computed for name in _read(lineage, value)}


def _read(lineage: Lineage, node: exp.Expr) -> set[str]:
    return {lineage.of_column(each).column or simplify(each.name) for each in columns_in(node)}


def _carry_row(path: list[tuple[exp.Select, exp.Expr]], edits: dict[syntax.Span, str]) -> str:
    """Adds edits that pass the row number through each SELECT, and returns its final name.

    Each SELECT gives it a new name, because a `*` would repeat the previous one.
    """
    table = path[-1][1]
    # Spark takes no alias before TABLESAMPLE.
    alias = "" if table.alias or table.args.get("sample") else f" AS {LOG}"
    edits[syntax.span_of(table.this)] = NUMBERED_LOG + alias
    name = ROW
    for select, source in reversed(path):
        _, end = syntax.span_of(select.expressions[-1])
        known_as = source.alias or ("" if source is table else source.name)
        qualifier = f"{syntax.quoted(known_as)}." if known_as else ""
        edits[end, end] = f", {qualifier}{name} AS {name}_ "
        name += "_"
    return name
