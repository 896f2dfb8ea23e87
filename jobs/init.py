"""Prints a config inferred from a file."""

import argparse
import codecs
import contextlib
import re

from xdeepfm.configs.checks import check_data, require_choice
from xdeepfm.configs.schema import Data
from xdeepfm.jobs.console import temporary_log
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.autoconfig.inference import infer_config


def run(arguments: argparse.Namespace) -> None:
    data = Data(
        label=arguments.label,
        sql=arguments.sql,
        positive=[arguments.positive] if arguments.positive else None,
        threshold=arguments.threshold,
        encoding=arguments.encoding,
        decimal=arguments.decimal,
        separator=_unescaped(arguments.separator),
    )
    check_data(data)
    if arguments.format:
        require_choice(arguments.format, "--format", readers.format_names())
    format = arguments.format or readers.table_format(arguments.file)
    with temporary_log("init") if format or data.sql else contextlib.nullcontext():
        text = infer_config(arguments.file, data, arguments.no_header, format)
    print(text)


def _unescaped(separator: str | None) -> str | None:
    """A control character is hard to type, so `\\t`, `\\x01` and Hive's `\\001` stand for one."""
    if separator and re.fullmatch(
        r"\\(t|x[0-9a-fA-F]{2}|[0-3][0-7]{2}|u[0-9a-fA-F]{4})", separator
    ):
        return codecs.decode(separator, "unicode_escape")
    return separator
