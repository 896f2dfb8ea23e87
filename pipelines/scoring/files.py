"""Scores files of raw rows, a run of rows at a time."""

import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import CATALOG_FORMAT, Config, Data
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import readers, storage
from xdeepfm.pipelines.artifacts.bundle import Bundle, find_bundle
from xdeepfm.pipelines.features.cells import ColumnContext, as_strings, single
from xdeepfm.pipelines.lookups.plan import LookupPlan
from xdeepfm.pipelines.readers.files import File, list_files
from xdeepfm.pipelines.readers.layout import find_layout
from xdeepfm.pipelines.readers.records import ColumnRequest, FileSplit, Records
from xdeepfm.pipelines.scoring.predictor import Allowed, Predictor, read_as, wanted_columns
from xdeepfm.pipelines.scoring.results import (
    Tally,
    refuse_inputs,
    refuse_other_file,
    result_format,
    result_schema,
    result_writer,
)
from xdeepfm.pipelines.scoring.untimed import outcome_columns, refuse_untimed
from xdeepfm.pipelines.sources.raw_rows import is_table

log = logging.getLogger(__name__)
RUN_BYTES = 2**23
_LABEL = "a label"
Write = Callable[[pa.Table], None]


def input_format(model_url: str, source: str) -> str | None:
    """That of a table. None leaves it to each file's name."""
    is_bare_name = re.fullmatch(r"\w+", source) and not storage.exists(source)
    if is_bare_name and find_bundle(model_url).settings().data.in_catalog:
        return CATALOG_FORMAT
    return readers.table_format(source)


def input_files(source: str, format: str | None) -> list[File]:
    return (
        readers.list_files([source], "INPUT", format) if format else list_files([source], "INPUT")
    )


def data_for_file(data: Data, url: str, format: str | None) -> Data:
    """A file's name decides its format where it can: a model may score any of them."""
    usual = "parquet" if is_table(data) else data.format
    return read_as(data, format or readers.format_of(url) or usual)


def raw_data_for_file(data: Data, url: str, format: str | None) -> Data:
    """Returns the same for a file that `data.sql` is to read, whose columns are the log's."""
    return replace(data_for_file(data, url, format), columns=data.columns)


def wanted_by(bundle: Bundle, config: Config) -> ColumnRequest:
    """Returns the columns that `predict` reads. A label only shows that a row is a past one."""
    wanted, ids = wanted_columns(bundle, config), dict.fromkeys(config.data.ids, "data.ids")
    outcomes = outcome_columns(config, LookupPlan(config.data, bundle.lookups.joined))
    required = dict.fromkeys(outcomes, _LABEL) | wanted.required | ids
    optional = wanted.optional.difference(ids) | {n for n in outcomes if required[n] == _LABEL}
    hint = " The model reads the columns that data.sql puts out." if config.data.sql else ""
    return ColumnRequest(required, wanted.label, optional, hint)


def _read(file_split: FileSplit, data: Data, wanted: ColumnRequest) -> Iterator[Records]:
    """A file with no header may be one cell short, and is then taken to have no label."""
    if data.columns and data.format == "csv" and wanted.label in wanted.optional:
        others = {name: key for name, key in wanted.required.items() if name != wanted.label}
        unlabelled = replace(wanted, required=others, optional=wanted.optional - {wanted.label})
        layout = find_layout(file_split.url, data, unlabelled)
        if layout and layout.header is None and wanted.label not in layout.names:
            wanted = unlabelled
    return readers.read(file_split, data, wanted, RUN_BYTES)


def first_run(url: str, data: Data, wanted: ColumnRequest) -> Iterator[Records]:
    return itertools.islice(_read(FileSplit(url), data, wanted), 1)


def score(model: Predictor, records: Records, data: Data, with_input_row: bool = False) -> pa.Table:
    """One row for each of the records. One that cannot be read has no probability."""
    ids = [
        as_strings(
            single(records.columns[name], ColumnContext(name, data, records.problems))[0], name
        )
        for name in data.ids
    ]
    predicted = model.predictions(model.encode(records, data))
    values, readable = np.zeros((len(predicted), len(records))), records.readable()
    values[:, readable] = list(predicted.values())
    columns = [pa.array(own, mask=~readable) for own in values]
    numbers = [pa.array(records.lines + 1)] if with_input_row else []
    return pa.table([*numbers, *ids, *columns], result_schema(model.config, with_input_row))


def score_runs(
    model: Predictor,
    runs: Iterable[Records],
    data: Data,
    source: str,
    write: Write,
    with_input_row: bool = False,
) -> Tally:
    tally = Tally()
    for records in runs:
        refuse_untimed(model.config, model.lookups.plan, records, source)
        write(score(model, records, data, with_input_row))
        own = Tally.of(source, records, model.take_counts())
        own.warnings = model.lookups.take_warnings()
        tally.extend(own)
    return tally


def score_file_split(
    model: Predictor, file_split: FileSplit, format: str | None, write: Write
) -> Tally:
    data = data_for_file(model.config.data, file_split.url, format)
    runs = _read(file_split, data, wanted_by(model.bundle, model.config))
    return score_runs(model, runs, data, file_split.url, write)


def predict(
    model_url: str,
    source: str,
    result: str,
    max_rejected: float | None = None,
    format: str | None = None,
    allow: Allowed = (),
) -> None:
    """Scores the files as they are. jobs/predict.py decides whether `data.sql` is to run first."""
    result_format(result)
    files = input_files(source, format)
    refuse_inputs(result, files)
    model, tally = Predictor(model_url, allow=allow), Tally()
    refuse_other_file(result, model.config)
    data = model.config.data
    warn_of_order(data, format)
    with result_writer(result, model.config) as write:
        for url, read, records in _runs(files, format, data, wanted_by(model.bundle, model.config)):
            tally.extend(score_runs(model, [records], read, url, write))
        tally.judge(data.max_rejected if max_rejected is None else max_rejected)
    if not tally.rows:
        log.warning("%s has no rows.", redact(source))
    log.info(f"Wrote {tally.rows:,} rows to {result}")
    tally.describe_features(model.bundle.fields)


def file_runs(
    source: str, format: str | None, data: Data, wanted: ColumnRequest
) -> Iterator[tuple[str, Data, Records]]:
    """Each run of rows, in order, with its file and how that is read."""
    return _runs(input_files(source, format), format, data, wanted)


def _runs(
    files: list[File], format: str | None, data: Data, wanted: ColumnRequest
) -> Iterator[tuple[str, Data, Records]]:
    for file in files:
        read = data_for_file(data, file.url, format)
        for file_split in (
            readers.file_splits(file, read) if is_table(read) else [FileSplit(file.url)]
        ):
            for records in _read(file_split, read, wanted):
                yield file.url, read, records


def warn_of_order(data: Data, format: str | None) -> None:
    if format and is_table(read_as(data, format)) and not data.ids:
        log.warning(
            "A table's rows have no order, and the run has no data.ids to copy to the result, so "
            "nothing will say which row a score belongs to."
        )
