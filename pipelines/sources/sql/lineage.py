"""Traces each output column of a query back to the columns of `log`.

Within the query, names are compared after `simplify`. An output and an input have the same name if
scoring would take one for the other, as it takes `watchMs` for `watch_ms`.

SQLGlot's own `lineage` needs every table's schema to expand `*`, and those of catalog tables are
not known without Spark.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from sqlglot import exp

from xdeepfm.pipelines.readers.records import joined_words, simplify
from xdeepfm.pipelines.sources.sql import syntax

LOG = "log"
GENERATORS = (exp.Explode, exp.Inline, exp.Stack)  # functions that make several rows of one


@dataclass(frozen=True)
class Origin:
    """Where a column's values come from."""

    column: str | None = None  # the input column, if the values are copied from the same row
    casts: tuple[str, ...] = ()  # the types that the input column is cast to, innermost first
    text: str = ""  # the part of the query that defines the values, if there is one
    inputs: frozenset[str] = frozenset()  # every column of `log` that the values depend on
    is_local: bool = True  # whether the values depend on a single input row
    is_certain: bool = True  # false if the name may come from a table whose columns are unknown

    def is_input(self, name: str) -> bool:
        return self.column is not None and joined_words(self.column) == joined_words(name)


class Lineage:
    def __init__(self, sql: str, inputs: Iterable[str] | None = None) -> None:
        """`inputs` lists the columns of `log`. If it is None, `log` has any column that is read."""
        self.sql, self.tree = sql, syntax.parse(sql)
        self._inputs = None if inputs is None else with_outer_names(inputs)
        self._outputs: dict[tuple[int, str], Origin | None] = {}
        self._columns: dict[int, Origin] = {}
        self._row_sources: dict[int, exp.Expr | None] = {}

    def origin(self, name: str) -> Origin | None:
        """Returns the origin of an output column or `struct.member`, or None if there is none."""
        name = simplify(name)
        if self.tree is None:
            return self._guess_from_text(name)
        outer, _, member = name.partition(".")
        struct = self._output(self.tree, outer) if member else None
        if struct and struct.is_certain and not struct.is_input(outer):
            return _member(struct, [member])
        return self._output(self.tree, name) or (struct and _member(struct, [member]))

    def redefined(self, names: Iterable[str]) -> dict[str, Origin]:
        """Returns the outputs among `names` that have an input's name but other values."""
        origins = {name: self.origin(name) for name in names}
        inputs = self.inputs_read() if self._inputs is None else self._inputs
        taken = set(map(joined_words, inputs))
        return {
            name: origin
            for name, origin in origins.items()
            if origin and not origin.is_input(name) and joined_words(name) in taken
        }

    def inputs_read(self) -> frozenset[str]:
        """Returns the columns of `log` that the query names."""
        if self.tree is None:  # a word that occurs twice may be both read and defined
            words = [simplify(word) for word in re.findall(r"\w+", self.sql)]
            return frozenset(word for word in words if words.count(word) > 1)
        return self._computed(self.tree).inputs

    def of_column(self, column: exp.Column) -> Origin:
        """Returns the origin of a column reference in the query, resolved as Spark resolves it."""
        if id(column) not in self._columns:
            self._columns[id(column)] = self._find_column(column)
        return self._columns[id(column)]

    def row_path(self) -> list[tuple[exp.Select, exp.Expr]] | None:
        """Returns each SELECT that an input row passes through and its source, outermost first.

        It returns None if a row of the result may stand for several input rows, or for none.
        """
        path, query = [], self.tree and _unwrapped(self.tree)
        while isinstance(query, exp.Select) and not is_grouped(query):
            source = self._row_source(query)
            if source is None or source.args.get("pivots") or _column_names(source):
                break
            path.append((query, source))
            if is_log(source):
                return path
            query = _unwrapped(query_of(source) or source)
        return None

    def _find_column(self, column: exp.Column) -> Origin:
        first, *rest = [simplify(part.name) for part in column.parts]
        selects = list(_enclosing(column))
        for select in selects:
            for source in sources_of(select) if rest else ():
                if simplify(source.alias_or_name) == first and not _is_within(column, source):
                    found = self._in_source(select, source, rest[0]) or _input_column(rest[0])
                    return _member(found, rest[1:])
        for select in selects:
            sources = [each for each in sources_of(select) if not _is_within(column, each)]
            given = [self._in_source(select, source, first) for source in sources]
            # A name may also be the alias of an earlier item of the same SELECT.
            earlier = _items_before(select, column)
            alias = self._in_items(select, [each for each in earlier if each.alias], first)
            if self._inputs is None:  # assume that `log` lacks a name that the query defines
                for candidate in (*given, alias):
                    if (
                        candidate
                        and candidate.is_certain
                        and candidate.text
                        and first not in candidate.inputs
                    ):
                        return _member(candidate, rest)
            if best := _most_certain([*given, alias]):
                return _member(best, rest)
        return _member(_input_column(first), rest)

    def _output(self, query: exp.Expr, name: str) -> Origin | None:
        query = _unwrapped(query)
        if (id(query), name) not in self._outputs:
            self._outputs[id(query), name] = self._find_output(query, name)
        return self._outputs[id(query), name]

    def _find_output(self, query: exp.Expr, name: str) -> Origin | None:
        if isinstance(query, exp.Select):
            return self._in_items(query, query.expressions, name)
        if not isinstance(query, exp.SetOperation):
            return Origin(is_local=False, is_certain=False)
        found = self._output(query.left, name)
        if found is None or not isinstance(query, exp.Union) or not reads_log(query.right):
            return found
        names = _item_names(query.left)
        other = (
            self._output_at(query.right, names.index(name))
            if name in names and _item_names(query.right)
            else self._output(query.right, name)
        )
        if not reads_log(query.left):
            return other
        return _union_of(found, other or Origin(text="UNION"))

    def _output_at(self, query: exp.Expr, position: int) -> Origin | None:
        query = _unwrapped(query)
        if isinstance(query, exp.Select) and position < len(_item_names(query)):
            return self._of_item(query.expressions[position])
        names = _item_names(query)
        return self._output(query, names[position]) if position < len(names) else None

    def _in_items(self, select: exp.Select, items: list[exp.Expr], name: str) -> Origin | None:
        found: list[Origin | None] = []
        for item in items:
            if item.is_star:
                found.append(self._in_star(select, item, name))
            elif name in names_of(item):
                found.append(self._of_item(item))
            elif isinstance(item, GENERATORS):
                found.append(replace(self._of_item(item), is_certain=False))
        certain = [each for each in found if each and each.is_certain]
        return _union_of(*certain) if certain else _most_certain(found)

    def _in_star(self, select: exp.Select, item: exp.Expr, name: str) -> Origin | None:
        star, sources = item.find(exp.Star), sources_of(select)
        if star and name in (simplify(each.name) for each in star.args.get("except_") or ()):
            return None
        if isinstance(item, exp.Column):
            qualifier = [simplify(part.name) for part in item.parts[:-1]]
            sources = [each for each in sources if [simplify(each.alias_or_name)] == qualifier]
        if not sources:  # the members of a struct
            return Origin(text=self._text(item), is_certain=False)
        found = _most_certain([self._in_source(select, source, name) for source in sources])
        return found and (found if found.column else replace(found, text=found.text or "*"))

    def _in_source(self, select: exp.Select, source: exp.Expr, name: str) -> Origin | None:
        """Returns the origin of a name in one source of a SELECT.

        A joined table's column does not count as the input row's own, unless it is an inner join's
        key.
        """
        found, row_source = self._provided_by(source, name), self._row_source(select)
        if found is None or source is row_source or isinstance(source.this, GENERATORS):
            return found
        joined = replace(found, column=None, casts=(), is_local=False)
        is_key = row_source is not None and (
            _is_inner_join_key(source, name) or _is_inner_join_key(row_source, name)
        )
        return (self._provided_by(row_source, name) if row_source and is_key else None) or joined

    def _provided_by(self, source: exp.Expr, name: str) -> Origin | None:
        query, names = query_of(source), _column_names(source)
        for pivot in source.args.get("pivots") or ():
            if any(simplify(each.name) == name for each in pivot.find_all(exp.Identifier)):
                return Origin(text="UNPIVOT" if pivot.unpivot else "PIVOT", is_local=False)
        if names and name not in names:
            return None
        if query is not None:
            if names:
                return self._output_at(query, names.index(name)) or Origin(is_local=False)
            return self._output(query, name)
        if is_log(source) and not names:
            return _input_column(name) if self._inputs is None or name in self._inputs else None
        if isinstance(source.this, exp.Func):
            candidate = replace(self._computed(source.this), text=source.this.sql("spark"))
            return replace(candidate, is_certain=bool(names))
        return Origin(is_local=False, is_certain=bool(names))

    def _row_source(self, select: exp.Select) -> exp.Expr | None:
        """Returns the first source that keeps the rows of `log`, or else one that reads it."""
        if id(select) not in self._row_sources:
            reading = [source for source in sources_of(select) if reads_log(source)]
            ungrouped = (
                source
                for source in reading
                if not any(map(is_grouped, (query_of(source) or source).find_all(exp.Select)))
            )
            self._row_sources[id(select)] = next(ungrouped, next(iter(reading), None))
        return self._row_sources[id(select)]

    def _of_item(self, item: exp.Expr) -> Origin:
        value, casts = item.unalias().unnest(), list[str]()
        while isinstance(value, exp.Cast):
            casts.insert(0, value.to.sql("spark"))
            value = value.this.unnest()
        if not isinstance(value, exp.Column):
            return replace(self._computed(item), text=self._text(item))
        found = self.of_column(value)
        is_passed_through = not casts and simplify(value.name) in names_of(item) and found.text
        text = found.text if is_passed_through else self._text(item)
        return replace(found, casts=(*found.casts, *casts), text=text, is_certain=True)

    def _computed(self, node: exp.Expr) -> Origin:
        origins = [self.of_column(column) for column in columns_in(node)]
        reads_other_rows = node.find(exp.Window, exp.AggFunc, exp.Query) is not None
        return Origin(
            inputs=frozenset().union(*(each.inputs for each in origins)),
            is_local=not reads_other_rows and all(each.is_local for each in origins),
        )

    def _text(self, item: exp.Expr) -> str:
        return " ".join(self.sql[slice(*syntax.span_of(item))].split())

    def _guess_from_text(self, name: str) -> Origin:
        """Guesses an origin from the text of a query that only Spark can parse."""
        word = "`?" + "[ _-]+".join(map(re.escape, name.split("_"))) + r"\b`?"
        defined = re.search(rf"\bAS\s+{word}|\bSET\s+{word}\s*=", self.sql, re.IGNORECASE)
        return Origin(text=defined[0], is_local=False) if defined else _input_column(name)


def with_outer_names(names: Iterable[str]) -> frozenset[str]:
    """Returns the simplified names, with `user` beside `user.age`."""
    whole = set(map(simplify, names))
    return frozenset(whole | {name.partition(".")[0] for name in whole})


def columns_in(node: exp.Expr) -> list[exp.Column]:
    return [column for column in node.find_all(exp.Column) if not column.is_star]


def names_of(item: exp.Expr) -> list[str]:
    """Returns the output names of a SELECT item. Spark names a cast after its column."""
    if isinstance(item, exp.Aliases):
        return [simplify(each.name) for each in item.aliases]
    value = item.unnest()
    while isinstance(value, exp.Cast):
        value = value.this.unnest()
    named = isinstance(value, exp.Alias | exp.Column | exp.Dot) and not value.is_star
    return [simplify(value.alias_or_name)] if named else []


def sources_of(select: exp.Select) -> list[exp.Expr]:
    """Returns the tables, subqueries and generators that a SELECT reads."""
    clauses = [select.args.get("from_"), *select.args.get("joins", ())]
    return [*(clause.this for clause in clauses if clause), *select.args.get("laterals", ())]


def query_of(source: exp.Expr) -> exp.Expr | None:
    """Returns the query behind a subquery or a CTE's name, or None for any other source."""
    if isinstance(source.this, exp.Query | exp.Table):
        return source.this
    cte = _cte_named(source)
    return cte.this if cte else None


def is_log(source: exp.Expr) -> bool:
    is_named = isinstance(source, exp.Table) and not source.db and source.name.lower() == LOG
    return is_named and _cte_named(source) is None


def reads_log(node: exp.Expr) -> bool:
    return any(
        is_log(table) or ((cte := _cte_named(table)) is not None and reads_log(cte.this))
        for table in node.find_all(exp.Table)
    )


def is_grouped(select: exp.Select) -> bool:
    calls = (call for item in select.expressions for call in item.find_all(exp.AggFunc))
    own_calls = (call for call in calls if call.find_ancestor(exp.Window, exp.Select) is select)
    return bool(select.args.get("group")) or any(own_calls)


def _input_column(name: str) -> Origin:
    """Returns the origin of a column of `log`, which is any name that nothing else defines."""
    return Origin(name, inputs=frozenset({name}))


def _member(struct: Origin, members: list[str]) -> Origin:
    if not (members and struct.column):
        return struct
    return replace(struct, column=".".join([struct.column, *members]), casts=())


def _most_certain(origins: list[Origin | None]) -> Origin | None:
    """Picks the most certain origin. Sources share a name only if they are joined on it."""
    found = [each for each in origins if each]
    return min(found, key=lambda each: (not each.is_certain, not each.column), default=None)


def _union_of(*origins: Origin) -> Origin:
    """Returns the origin of a column that has the values of any of several."""
    columns = {each.column for each in origins}
    return replace(
        max(origins, key=lambda each: (each.column is None, len(each.casts), len(each.text))),
        column=columns.pop() if len(columns) == 1 else None,
        inputs=frozenset().union(*(each.inputs for each in origins)),
        is_local=all(each.is_local for each in origins),
    )


def _unwrapped(query: exp.Expr) -> exp.Expr:
    while isinstance(query, exp.Subquery):
        query = query.this
    return query


def _item_names(query: exp.Expr) -> list[str]:
    """Returns the output names in order, or an empty list if their positions are unknown."""
    query = _unwrapped(query)
    if isinstance(query, exp.SetOperation):
        return _item_names(query.left)
    items = query.expressions
    if any(item.is_star or isinstance(item, (exp.Aliases, *GENERATORS)) for item in items):
        return []
    return ["".join(names_of(item)) for item in items]


def _column_names(source: exp.Expr) -> list[str]:
    """Returns the names in `AS t(a, b)`, or in `WITH t(a, b)`."""
    cte = _cte_named(source)
    return list(map(simplify, source.alias_column_names or (cte.alias_column_names if cte else [])))


def _cte_named(table: exp.Expr) -> exp.CTE | None:
    """Returns the CTE that a table name refers to. A CTE sees only the CTEs before it."""
    if not isinstance(table, exp.Table) or table.db:
        return None
    inner: exp.Expr = table
    while outer := inner.parent:
        if isinstance(outer, exp.With):
            visible = outer.expressions[: inner.index]
        else:
            clause = outer.args.get("with_")
            visible = clause.expressions if clause and clause is not inner else []
        for cte in visible:
            if cte.alias.lower() == table.name.lower():
                return cte
        inner = outer
    return None


def _enclosing(node: exp.Expr) -> Iterator[exp.Select]:
    """Yields the SELECTs whose sources a name can see, innermost first."""
    while (outer := node.parent) and not isinstance(outer, exp.CTE | exp.From):
        if isinstance(outer, exp.Join) and isinstance(node, exp.Subquery) and node is outer.this:
            return
        if isinstance(outer, exp.Select):
            yield outer
        node = outer


def _is_within(node: exp.Expr, source: exp.Expr) -> bool:
    """Returns whether a name is in the arguments of this generator or of an earlier one."""
    if not isinstance(source.this, exp.Func | exp.Query):
        return False
    select = source.parent_select
    sources = sources_of(select) if select else []
    earlier = sources[: next(at for at, each in enumerate(sources) if each is source) + 1]
    return any(each is node for one in earlier for each in one.find_all(exp.Column))


def _items_before(select: exp.Select, node: exp.Expr) -> list[exp.Expr]:
    """Returns the SELECT items whose aliases a name can see. FROM and WHERE see none."""
    while node.parent is not select:
        assert node.parent is not None
        node = node.parent
    if node.arg_key == "expressions":
        return select.expressions[: node.index]
    return select.expressions if node.arg_key in ("group", "having", "order", "qualify") else []


def _is_inner_join_key(source: exp.Expr, name: str) -> bool:
    """Returns whether an inner join keeps only the rows in which both sides agree on a column."""
    join = source.parent
    if not isinstance(join, exp.Join) or join.side:
        return False
    conditions = syntax.conditions_of(join.args["on"]) if join.args.get("on") else []
    return any(simplify(each.name) == name for each in join.args.get("using") or ()) or any(
        isinstance(each, exp.EQ)
        and all(isinstance(side, exp.Column) for side in (each.left, each.right))
        and simplify(each.left.name) == simplify(each.right.name) == name
        for each in (condition.unnest() for condition in conditions)
    )
