"""Gives each id one spelling, whichever tool wrote it.

A single blank makes pandas write 8 as `8.0`, and Spark then writes 12345678 as `1.2345678E7`. One
tool's `true` is another's `True`, and its null is another's `\\N`. The plain spelling is what
`cells.as_strings` gives for the typed value.
"""

import functools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from xdeepfm.pipelines.features.cells import (
    ColumnContext,
    Text,
    as_strings,
    content_of,
    may_match,
    recoded,
    to_mask,
)
from xdeepfm.pipelines.features.numbers import narrowed

# `NA` is not among these, since it is as often a code.
_WORDS = dict.fromkeys(["\\N", "NULL", "null", "None", "nan", "NaN", "NaT", "<NA>"], "")
_WORDS |= {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_TRAILING_ZEROS = r"-?(?:0|[1-9][0-9]*)\.[0-9]*0"
_EXPONENT = r"-?[0-9](?:\.[0-9]+[eE][-+]?|[eE][-+])[0-9]{1,2}"  # but not a hash like 1e45
_TIME = (
    r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9]{2}:[0-9]{2}:[0-9]{2}(?:\.[0-9]+)?(?:Z|[-+][0-9:]{2,5})?"
)
_UUID = r"[0-9A-F]{8}(?:-[0-9A-F]{4}){3}-[0-9A-F]{12}"
_WRAPPED = r"\[[^\[\]{},]+\]|\{[^\[\]{},]+\}|b'[^'\\]*'"  # a list of one, or Python's bytes
_RARE = "|".join([_TIME, _UUID, _WRAPPED, *map(re.escape, _WORDS)])
_ANY = f"^(?:{_TRAILING_ZEROS}|{_EXPONENT}|{_RARE})$"
# A widened float32 has seven digits or more, and so four on one side of its point.
_LONG_FRACTION = r"^-?(?:[1-9][0-9]{3,}\.[0-9]+|(?:0|[1-9][0-9]*)\.[0-9]{4,}(?:e-[0-9]+)?)$"
# It also finds space to trim, and a decimal comma.
_NOT_PLAIN = re.compile(rf"{_ANY}|{_LONG_FRACTION}| |.* $|-?[0-9]+,")
_LOOKS_ALIKE = r"[\p{M}\x{1161}-\x{11c2}\x{a0}\x1b]|\x00$"  # marks, and Hangul in parts
# Each spelling, and some bytes that it always has. A column that lacks one need not be searched.
_TELLTALES = [
    (_TRAILING_ZEROS, b".0"),
    *((_EXPONENT, each) for each in (b"e.", b"E.", b"e-", b"E-", b"e+", b"E+")),
    (_TIME, b"-:"),
    (_UUID, b"-"),
    *((_WRAPPED, each) for each in (b"[]", b"{}", b"b'")),
    *((re.escape(word), word.encode()) for word in _WORDS),
]
_TELLTALE_BYTES = sorted({byte for _, needed in _TELLTALES for byte in needed})

# Tried at scoring. They cannot be merged beforehand, since `f` and `0` mean other things too.
OTHER_TRUTHS = (
    {"t": "true", "f": "false", "1": "true", "0": "false", "true": "1", "false": "0"},
    {"true": "t", "false": "f"},
)


def plain(values: pa.Array, legacy: bool = False) -> pa.Array:
    """Returns each value's plain spelling. A spelling of null becomes empty."""
    content = content_of(values)
    if not content.isascii() or b"\0" in content or b"\x1b" in content:
        values = _as_it_looks(values)
        content = content_of(values)
    signs = bytes([byte for byte in _TELLTALE_BYTES if byte in content])
    if (pattern := _possible_spellings(signs)) and may_match(values, pattern):
        odd = pc.match_substring_regex(values, pattern)
        if odd.true_count:
            values = pc.replace_with_mask(values, odd, _respelt(values.filter(odd)))
    if not legacy and b"." in content and may_match(values, _LONG_FRACTION):
        values = _as_float32(values)
    return values


@functools.lru_cache(maxsize=4096)
def _possible_spellings(found: bytes) -> str | None:
    """Returns a pattern for the other spellings that text with only these bytes can have."""
    possible = dict.fromkeys(each for each, needed in _TELLTALES if set(needed) <= set(found))
    return f"^(?:{'|'.join(possible)})$" if possible else None


def missing_ids(context: ColumnContext, exact: bool) -> list[str]:
    """Returns the marks for a missing value, each also in its plain spelling."""
    marks = context.data.missing
    return marks if exact or context.legacy or not marks else _with_plain_spellings(*marks)


@functools.lru_cache(maxsize=4096)  # each request asks again
def _with_plain_spellings(*marks: str) -> list[str]:
    return list(dict.fromkeys([*marks, *plain(pa.array(marks, pa.string())).to_pylist()]))


def _as_float32(values: pa.Array) -> pa.Array:
    """Shortens each widened float32. It returns the same array if there is none."""
    chosen = to_mask(pc.match_substring_regex(values, _LONG_FRACTION))
    numbers = values.filter(chosen).cast(pa.float64()).to_numpy()
    short = narrowed(numbers)
    chosen[np.flatnonzero(chosen)] = changed = short != numbers
    if not changed.any():
        return values
    return pc.replace_with_mask(values, chosen, as_strings(pa.array(short[changed]), ""))


def plain_text(cells: Sequence[object], missing: Sequence[str]) -> Text | None:
    """Returns Python values as text, if all are whole numbers or need no cleaning."""
    words: list[str | None] = []
    for cell in cells:
        if type(cell) is int and abs(cell) < 2**63:
            cell = str(cell)
        elif cell is not None and not (type(cell) is str and _is_plain(cell)):
            return None
        words.append(cell if cell and cell not in missing else None)
    return Text.of(words)


def _is_plain(word: str) -> bool:
    if word.isascii() and (word.isalnum() or word.isidentifier()):  # as most ids are
        return word not in _WORDS
    looks_plain = word.isprintable() and unicodedata.is_normalized("NFC", word)
    return looks_plain and not _NOT_PLAIN.match(word)


def _as_it_looks(values: pa.Array) -> pa.Array:
    """Composes accents, replaces no-break spaces, and drops padding NULs and colour codes."""
    odd = pc.match_substring_regex(values, _LOOKS_ALIKE)
    if not odd.true_count:
        return values
    cleaned = pc.replace_substring_regex(values.filter(odd), r"\x00+$|\x1b\[[0-9;]*m", "")
    cleaned = pc.utf8_trim_whitespace(pc.replace_substring(cleaned, "\u00a0", " "))
    composed = [unicodedata.normalize("NFC", value) for value in cleaned.to_pylist()]
    return pc.replace_with_mask(values, odd, pa.array(composed, pa.string()))


def _respelt(values: pa.Array) -> pa.Array:
    spelt = pc.replace_substring_regex(values, r"\.?0+$", "")
    spelt = pc.if_else(pc.equal(spelt, "-0"), "0", spelt)
    if (chosen := pc.match_substring_regex(values, f"^(?:{_EXPONENT})$")).true_count:
        numbers = as_strings(values.filter(chosen).cast(pa.float64()), "")
        spelt = pc.replace_with_mask(spelt, chosen, numbers)
    if (chosen := pc.match_substring_regex(values, f"^(?:{_RARE})$")).true_count:
        words = pa.array(map(_plain_word, values.filter(chosen).to_pylist()), pa.string())
        spelt = pc.replace_with_mask(spelt, chosen, words)
    return spelt


def _plain_word(word: str) -> str:
    if word in _WORDS:
        return _WORDS[word]
    if word.startswith("b'"):
        return word[2:-1]
    if word[0] in "[{":
        inner = word[1:-1].strip()
        return inner.lower() if re.fullmatch(_UUID, inner) else inner
    if re.fullmatch(_UUID, word):
        return word.lower()
    try:
        moment = datetime.fromisoformat(word)
        if moment.tzinfo:
            moment = moment.astimezone(UTC).replace(tzinfo=None)
    except (ValueError, OverflowError):
        return word
    return moment.isoformat(" ").removesuffix(" 00:00:00")


def in_plain_spelling(
    text: Text, missing: list[str], decimal: str | None = None, legacy: bool = False
) -> Text:
    """Respells the values, and returns the same object if nothing changes.

    A value whose plain spelling is in `missing` becomes missing.
    """
    values = text.values
    if decimal == ",":
        values = pc.replace_substring_regex(values, r"^(-?(?:0|[1-9][0-9]*)),0+$", r"\1")
    values = plain(values, legacy)
    return text if values is text.values else recoded(text, values, missing)


def two_spellings(written: Text, merged: Text, files: np.ndarray) -> tuple[str, str] | None:
    """Finds two values in one file that have the same plain spelling, if there are any.

    `files` numbers each cell's file, and is negative for a cell that does not count.
    """
    counted = files >= 0
    size = len(written.values) + 1
    _, firsts = np.unique(files[counted] * size + written.index[counted] + 1, return_index=True)
    cells = np.flatnonzero(counted)[firsts]
    keys = files[cells] * size + merged.index[cells] + 1
    order = np.argsort(keys, kind="stable")
    twice = np.flatnonzero(np.diff(keys[order]) == 0)
    if not len(twice):
        return None
    first, second = (
        written.at(cell) if written.index[cell] >= 0 else ""
        for cell in cells[order][twice[0] :][:2]
    )
    return first, second


def has_alternatives(word: str) -> bool:
    return word in ("true", "false") or word.removeprefix("-").isdigit() or not _is_plain(word)


def alternatives(values: pa.Array) -> Iterator[tuple[np.ndarray, pa.Array]]:
    """Yields other spellings for values that an exact feature lacks, with their positions.

    Such a feature's vocabulary has its values as they were written.
    """
    places, spelt = np.arange(len(values)), plain(values)
    yield places, spelt
    whole = to_mask(pc.match_substring_regex(spelt, r"^-?[0-9]+$"))
    yield places[whole], pc.binary_join_element_wise(spelt.filter(whole), ".0", "")
    truths = to_mask(pc.is_in(spelt, pa.array(["true", "false"])))
    yield places[truths], pc.ascii_capitalize(spelt.filter(truths))
