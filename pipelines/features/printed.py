"""Parses lists and dicts as Python, NumPy, JSON, Spark and PostgreSQL print them in a cell."""

import ast
import contextlib
import json
import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.features.cells import (
    ColumnContext,
    Lists,
    content_of,
    excerpt,
    may_match,
    merge_lists,
    to_lists,
    to_mask,
)

Entry = tuple[str | None, str | None]  # a value, and its weight if it has one

_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_ONLY_NUMBERS = rf"^\s*[\[{{]\s*(?:{_NUMBER}(?:[\s,]+{_NUMBER})*)?\s*[\]}}]\s*$"
_CALL = r"(?:array|tensor|WrappedArray|ArraySeq|List|set|frozenset)\("
_MAY_BE_PRINTED = rf"(?s)^\s*(?:\[.*\]|\{{.*\}}|\(.*\)|{_CALL}.*\))\s*$"
# Not the apostrophe within a bare word.
_QUOTED = re.compile(r"""(?<![^\s,:(\[])b?('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(?![^\s,:)\]])""")
_HELD = "\0[0-9]+\0"  # stands for a quoted string while the text is cut up
_TYPED = re.compile(r"\b(?:np\.\w+|Decimal|UUID)\(([^()]*)\)")  # as in np.int64(7)
_LITERAL = re.compile(rf"{_HELD}|{_NUMBER}|True|False|None|nan|-?inf|\.\.\.")
_PAIR = re.compile(rf"({_HELD}|{_NUMBER})\s*:\s*(\S+)|(.+?) -> (\S+)")
_TUPLE_PAIR = re.compile(rf"\(({_HELD}|{_NUMBER}),\s*({_NUMBER})\)")
_NULLS = {"None", "null", "NULL", "nan", "NaN", "<NA>"}
_TRUTHS = {"True": "true", "False": "false"}


def may_be_printed(cell: str) -> bool:
    return bool(re.match(_MAY_BE_PRINTED, cell))


def printed_lists(
    cells: pa.Array, context: ColumnContext, separator: str
) -> tuple[Lists, np.ndarray] | None:
    """Returns the entries of the cells that are printed lists, and a mask of those cells.

    Other cells get no entries. The result is None if no cell is a printed list.
    """
    content = content_of(cells)
    if not (any(bracket in content for bracket in b"[{(") and may_match(cells, _MAY_BE_PRINTED)):
        return None
    candidates = to_mask(pc.match_substring_regex(cells, _MAY_BE_PRINTED))
    if not candidates.any():
        return None
    simple = to_mask(pc.match_substring_regex(cells, _ONLY_NUMBERS))
    inner = pc.replace_substring(
        pc.ascii_trim(pc.if_else(simple, cells, None), "[]{} \t\n"), ",", " "
    )
    numbers = to_lists(pc.ascii_split_whitespace(pc.if_else(pc.equal(inner, ""), None, inner)))
    numbers.items = pc.utf8_rtrim(numbers.items, ".")  # NumPy's 7.

    entries: list[Entry] = []
    lengths, is_printed = np.zeros(len(cells), np.int64), simple.copy()
    rest = candidates & ~simple
    for row, text in zip(
        np.flatnonzero(rest).tolist(), cells.filter(rest).to_pylist(), strict=True
    ):
        try:
            found = parse_printed(text.strip(), separator)
        except ValueError as error:
            context.problems.add([row], f"column {context.name!r}: {excerpt(text)!r} {error}")
            found = []
        if found is not None:
            entries += found
            lengths[row], is_printed[row] = len(found), True
    others = Lists(pa.array([value for value, _ in entries], pa.string()), lengths)
    if any(weight is not None for _, weight in entries):
        others.weights = pa.array([weight or "1" for _, weight in entries], pa.string())
    return merge_lists(numbers, others), is_printed


def parse_printed(text: str, separator: str) -> list[Entry] | None:
    """Parses one printed list, or returns None for text that only looks like one, such as `(none)`.

    It raises ValueError, with the reason, for a list that cannot be read.
    """
    if (call := re.match(_CALL, text)) and text.endswith(")"):
        text = text[call.end() : -1]
        if text.startswith("[") and "]" in text:
            text = text[: text.rindex("]") + 1]  # without NumPy's dtype
        elif not text.startswith("{"):
            text = f"[{text},]"
    if "\0" in text or text[0] + text[-1] not in ("[]", "{}", "()"):
        return None
    strings: list[str] = []

    def hold(quoted: re.Match[str]) -> str:
        strings.append(quoted[1])
        return f"\0{len(strings) - 1}\0"

    def value(word: str) -> str | None:
        if re.fullmatch(_HELD, word):
            return _unquoted(strings[int(word[1:-1])])
        if word == "...":
            raise ValueError("was cut short when it was printed. Save it as a list, or as Parquet")
        if "\0" in word:  # quotes within a bare word are part of it
            return re.sub(_HELD, lambda held: strings[int(held[0][1:-1])], word)
        return None if word in _NULLS else _TRUTHS.get(word, word)

    inner = _TYPED.sub(r"\1", _QUOTED.sub(hold, text[1:-1])).strip()
    if inner and not _TUPLE_PAIR.sub("", inner).strip(", \n"):
        return [(value(key), weight) for key, weight in _TUPLE_PAIR.findall(inner)]
    if bracket := re.search(r"[\[\]{}]", inner):
        if bracket.start() == 0 and bracket[0] in "[{":
            raise ValueError("is nested too deeply")
        return None
    words = _words(inner, separator)
    if words is None or (text[0] == "(" and not _is_tuple(inner, words)):
        return None
    pairs = [pair for word in words if (pair := _PAIR.fullmatch(word))]
    if text[0] == "{" and len(pairs) == len(words):
        return [(value(pair[1] or pair[3]), value(pair[2] or pair[4]) or "nan") for pair in pairs]
    return [(value(word), None) for word in words]


def _words(inner: str, separator: str) -> list[str] | None:
    """Splits a list's content.

    One bare word or phrase gives None, since an id may have brackets too.
    """
    if "," in inner:
        words = inner.split(",")
    elif all(map(_LITERAL.fullmatch, inner.split())):  # NumPy prints no commas, and quotes text
        words = inner.split()
    elif separator.strip() and separator in inner:
        words = inner.split(separator)
    elif _PAIR.fullmatch(inner) or inner in _NULLS:
        words = [inner]
    else:
        return None
    return [word.strip() for word in words if word.strip()]


def _is_tuple(inner: str, words: list[str]) -> bool:
    return not inner or ("," in inner and all(map(_LITERAL.fullmatch, words)))


def _unquoted(quoted: str) -> str:
    if "\\" not in quoted:
        return quoted[1:-1]
    text = quoted[1:-1]
    with contextlib.suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
        try:
            text = json.loads(quoted)
        except ValueError:
            text = ast.literal_eval(quoted)
    return text.encode(errors="replace").decode()  # an escape can hold half a character
