"""Finds the text columns that a query treats as numbers, booleans or times, and keeps them so.

One cell such as `9.5 EUR` would turn a whole column into text. So numbers are parsed as a numeric
feature parses them, and a row with a cell that cannot be parsed is rejected before the query runs.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

from sqlglot import exp

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines.features.cells import excerpt
from xdeepfm.pipelines.features.numbers import parse_number
from xdeepfm.pipelines.readers import FORMATS, text_types
from xdeepfm.pipelines.readers.base import TextFormat
from xdeepfm.pipelines.readers.records import simplify
from xdeepfm.pipelines.readers.schemas import ColumnHints, ColumnPath
from xdeepfm.pipelines.readers.typed_rows import TypedReader
from xdeepfm.pipelines.sources.sql import syntax
from xdeepfm.pipelines.sources.sql.lineage import columns_in
from xdeepfm.pipelines.storage import File

SAMPLED_FILES, SPLITS_PER_FILE, BYTES_PER_FILE = 8, 4, 2**19
NUMBER, BOOLEAN, TIME, OTHER = "a number", "true or false", "a time", "other"  # what a cell holds
_PLAIN_NUMBER = {mark: re.compile(text_types.number_pattern(mark), re.IGNORECASE) for mark in ".,"}
# The start of a time that Spark reads with no format, and that sorts correctly as text.
_ISO_TIME = re.compile(r"\d{4}-(0?[1-9]|1[0-2])(-(0?[1-9]|[12]\d|3[01])(?!\d)|$)|\d\d?:\d\d")
_LONG_INTEGER = re.compile(r"(?<![.,0-9])[0-9]{19,}")

Use = Enum("Use", ["NUMBER", "ORDER", "TIME", "TEXT"])

# These patterns match SQLGlot's name for an operator or function, or else Spark's name.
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


@dataclass(frozen=True)
class Cleaner:
    """Normalises a cell so that its column keeps its type, or raises ValueError with a reason."""

    data: Data
    kind: str = NUMBER
    in_lists: bool = False
    is_id: bool = False  # an id keeps its digits as they are written

    def __call__(self, cell: Any) -> Any:
        if type(cell) is list and self.in_lists:
            return [self._clean_scalar(item) for item in cell]
        return self._clean_scalar(cell)

    def _clean_scalar(self, cell: Any) -> Any:
        if type(cell) is list or type(cell) is dict:
            raise ValueError(
                f"{'a list' if type(cell) is list else 'an object'} is not {self.kind}"
            )
        text, mark = "" if cell is None else str(cell).strip(), self.data.decimal or "."
        if not text or text in self.data.missing:
            return cell
        if self.kind == TIME:
            return _clean_time(text)
        if self.kind == NUMBER and _PLAIN_NUMBER[mark].match(text) and not _is_beyond_int64(text):
            return text.removesuffix(f"{mark}0") if self.is_id else cell
        try:
            number = parse_number(text, self.data.decimal)
        except ValueError as error:
            reason = error if self.kind == NUMBER else f"is not {BOOLEAN}"
            raise ValueError(f"{excerpt(text)!r} {reason}") from None
        if math.isnan(number):
            return None
        if self.is_id and self.kind == NUMBER:
            return cell
        if self.kind == NUMBER:
            return repr(number).removesuffix(".0").replace(".", mark)
        if number not in (0, 1):
            raise ValueError(f"{excerpt(text)!r} is not {BOOLEAN}")
        return "true" if number else "false"


def with_cleaners(hints: ColumnHints, files: Sequence[File], data: Data) -> ColumnHints:
    """Adds a cleaner for each column whose type the query needs.

    The most common kind of cell in a sample of the files decides the cleaner's kind.
    """
    format = FORMATS[data.format]
    typed = typed_columns(data.sql, hints.text) if data.sql else {}
    if not (typed and isinstance(format, TextFormat)):
        return hints
    kinds: dict[ColumnPath, Counter[tuple[str, bool]]] = defaultdict(Counter)
    long_integers: Counter[ColumnPath] = Counter()
    for file in files[:: -(-len(files) // SAMPLED_FILES)]:
        for file_split in format.sample_file_splits(file, data, SPLITS_PER_FILE, BYTES_PER_FILE):
            for path, cell in TypedReader(file_split, data, hints).first_cells(typed.keys()):
                in_lists = type(cell) is list
                if kind := _kind_of(next(iter(cell), None) if in_lists else cell, data):
                    kinds[path][kind, in_lists] += 1
                    long_integers[path] += bool(_LONG_INTEGER.search(str(cell)))
    cleaners = {}
    for path, counts in kinds.items():
        kind, in_lists = max(counts, key=lambda key: (counts[key], key[0] != OTHER))
        column = typed[path[-1]]
        if kind == OTHER and column.is_time:
            cleaners[path] = Cleaner(data, TIME, in_lists)
        elif kind != OTHER:
            has_long_ids = long_integers[path] > counts.total() / 10  # a float would round them
            cleaners[path] = Cleaner(data, kind, in_lists, column.is_id or has_long_ids)
    return replace(hints, cleaners=cleaners)


def _clean_time(text: str) -> str | None:
    if _ISO_TIME.match(text):
        return text
    if text.lower() in text_types.NOT_AVAILABLE:
        return None
    raise ValueError(
        f"{excerpt(text)!r} is not a time like 2026-03-31 12:00:00. In a query, to_timestamp reads "
        "any other format"
    )


def _kind_of(cell: Any, data: Data) -> str | None:
    """Returns `NUMBER`, `BOOLEAN` or `OTHER`, or None for a missing value."""
    text = "" if cell is None else str(cell).strip()
    if not text or text in data.missing:
        return None
    if text.lower() in ("true", "false"):
        return BOOLEAN
    try:
        # A number with an ambiguous comma counts as a number. The cleaner will reject it.
        return None if math.isnan(parse_number(text.replace(",", ""), data.decimal)) else NUMBER
    except ValueError:
        return OTHER


def _is_beyond_int64(text: str) -> bool:
    digits = text.removeprefix("-")
    return len(digits) > 18 and digits.isdigit() and (len(digits) > 19 or int(digits) >= 2**63)


class TypedColumn(NamedTuple):
    is_time: bool
    is_id: bool  # whether its values also reach an output that is read as ids


def typed_columns(sql: str, ids: Collection[str]) -> dict[str, TypedColumn]:
    """Returns the columns whose type the query needs, by simplified name.

    `ids` names the outputs that the config reads as ids. A column that the query also treats as
    text, as in `try_cast` or `<> 'none'`, is left out.
    """
    tree = syntax.parse(sql)
    used: dict[Use, set[str]] = {use: set() for use in Use}
    sources: dict[str, set[str]] = defaultdict(set)  # the names whose values each alias takes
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
    """Returns the type of value that the parent expression expects of the node, if any."""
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
    """Returns whether the parent may return the node's value unchanged."""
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
