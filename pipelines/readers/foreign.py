"""Refuses a file that is not in its configured format, with a message that says what it is."""

import re
from collections.abc import Sequence

from xdeepfm.configs.errors import UserError

SIGNATURE_BYTES = 512
_SAVE_AS = "Save its rows as CSV, JSON Lines or Parquet."
_UNPACK = "Unpack it, and name the files to read."
_RENAME = "End its name in {}, so that it is decompressed."
_SIGNATURES = {
    rb"PAR1": ("Parquet", "Set data.format=parquet."),
    rb"ORC[\0-\x08\n\x11]": ("ORC", "Set data.format=orc."),
    rb".{257}ustar[\0 ]": ("a tar archive", _UNPACK),
    rb"PK\x03\x04.{26}(\[Content_Types|_rels|xl/|docProps|mimetype)": (
        "an Excel workbook",
        _SAVE_AS,
    ),
    rb"\xd0\xcf\x11\xe0": ("an Excel workbook", _SAVE_AS),
    rb"PK\x03\x04": ("a zip archive", _UNPACK),
    rb"7z\xbc\xaf|Rar!\x1a": ("an archive", _UNPACK),
    rb"\x1f\x8b": ("compressed with gzip", _RENAME.format(".gz")),
    rb"BZh\d1AY": ("compressed with bzip2", _RENAME.format(".bz2")),
    rb"\xfd7zXZ": ("compressed with xz", _RENAME.format(".xz")),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard", _RENAME.format(".zst")),
    rb"Obj\x01": ("Avro", _SAVE_AS),
    rb"ARROW1\0": ("Arrow or Feather", _SAVE_AS),
    rb"\x93NUMPY": ("a NumPy array", _SAVE_AS),
    rb"\x80[\x02-\x05]": ("a Python pickle", _SAVE_AS),
    rb"SQLite format 3\0": ("an SQLite database", _SAVE_AS),
}
# A label, perhaps an importance and a tag, and then `|namespace feature` or `| feature`.
_VOWPAL_WABBIT = re.compile(r"[-+.\d]+( [-+.\d]+)? ('?\w*\|[A-Za-z]\S* \S.*|\| [^|]+)")
_JSON_DOCUMENTS = {
    r"\s*\[\s*(\{|\]\s*$)": "one JSON array",
    r'\s*\{[ \t]*\n\s*"': "JSON that is indented over lines",
    r'\{"[^"]*":\{"0":[^,]*,"1":.*$': "one JSON object of columns",
}


def refuse_binary(url: str, start: bytes) -> None:
    for pattern, (what, advice) in _SIGNATURES.items():
        if re.match(pattern, start, re.DOTALL):
            raise UserError(f"{url} is {what}, and not text. {advice}")


def refuse_json_document(url: str, first_lines: Sequence[str]) -> None:
    start = "\n".join(line[:80] for line in first_lines[:20])
    for pattern, what in _JSON_DOCUMENTS.items():
        if re.match(pattern, start):
            raise UserError(
                f"{url} is {what}, and xdeepfm reads JSON Lines: one object on each line. pandas "
                'writes that with to_json(orient="records", lines=True).'
            )


def refuse_other_text(url: str, first_lines: Sequence[str]) -> None:
    """Refuses JSON documents and Vowpal Wabbit's format, which could pass for delimited text."""
    lines = [line for line in first_lines[:20] if line.strip()]
    refuse_json_document(url, lines)
    if lines and all(_VOWPAL_WABBIT.fullmatch(line.strip()) for line in lines):
        raise UserError(
            f"{url} is in Vowpal Wabbit's format, which xdeepfm does not read. Write it as JSON "
            "Lines, with a key for each namespace, or as libffm."
        )
