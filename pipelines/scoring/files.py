"""Scores files of raw rows, a run of rows at a time."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import CATALOG_FORMAT, Config, Data
from xdeepfm.pipelines.artifacts.bundle import Bundle, find_bundle
from xdeepfm.pipelines.features.cells import Source, as_strings, single
from xdeepfm.pipelines.features.splits import is_table
from xdeepfm.pipelines.io import readers, storage
from xdeepfm.pipelines.io.readers.files import File, list_files
from xdeepfm.pipelines.io.readers.records import Piece, Records, Wanted
from xdeepfm.pipelines.scoring.predictor import Allowed, Predictor, read_as, wanted_columns
from xdeepfm.pipelines.scoring.results import (
    Tally,
    refuse_inputs,
    refuse_other_file,
    result_format,
    result_schema,
    result_writer,
)

log = logging.getLogger(__name__)
RUN_BYTES = 2**23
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


def wanted_by(bundle: Bundle, config: Config) -> Wanted:
    wanted, ids = wanted_columns(bundle, config), dict.fromkeys(config.data.ids, "data.ids")
    hint = " data.sql does not run here, so give the columns that it puts out."
    optional = wanted.optional.difference(ids)
    return Wanted(wanted.required | ids, wanted.label, optional, hint if config.data.sql else "")


def score(model: Predictor, records: Records, data: Data) -> pa.Table:
    """One row for each of the records. One that cannot be read has no probability."""
    ids = [
        as_strings(single(records.columns[name], Source(name, data, records.problems))[0], name)
        for name in data.ids
    ]
    predicted = model.predictions(model.encode(records, data))
    values, readable = np.zeros((len(predicted), len(records))), records.readable()
    values[:, readable] = list(predicted.values())
    columns = [pa.array(own, mask=~readable) for own in values]
    return pa.table([*ids, *columns], result_schema(model.config))


def score_runs(
    model: Predictor, runs: Iterable[Records], data: Data, source: str, write: Write
) -> Tally:
    tally = Tally()
    for records in runs:
        write(score(model, records, data))
        own = Tally.of(source, records, model.take_counts())
        own.warnings = model.lookups.take_warnings()
        tally.extend(own)
    return tally


def score_piece(model: Predictor, piece: Piece, format: str | None, write: Write) -> Tally:
    data = data_for_file(model.config.data, piece.url, format)
    runs = readers.read(piece, data, wanted_by(model.bundle, model.config), RUN_BYTES)
    return score_runs(model, runs, data, piece.url, write)


def predict(
    model_url: str,
    source: str,
    result: str,
    max_rejected: float | None = None,
    format: str | None = None,
    allow: Allowed = (),
) -> None:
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
    log.info(f"Wrote {tally.rows:,} rows to {result}")
    tally.describe_features(model.bundle.fields)


def file_runs(
    source: str, format: str | None, data: Data, wanted: Wanted
) -> Iterator[tuple[str, Data, Records]]:
    """Each run of rows, in order, with its file and how that is read."""
    return _runs(input_files(source, format), format, data, wanted)


def _runs(
    files: list[File], format: str | None, data: Data, wanted: Wanted
) -> Iterator[tuple[str, Data, Records]]:
    for file in files:
        read = data_for_file(data, file.url, format)
        for piece in readers.pieces(file, read) if is_table(read) else [Piece(file.url)]:
            for records in readers.read(piece, read, wanted, RUN_BYTES):
                yield file.url, read, records


def warn_of_order(data: Data, format: str | None) -> None:
    if format and is_table(read_as(data, format)) and not data.ids:
        log.warning(
            "A table's rows have no order, and the run has no data.ids to copy to the result, so "
            "nothing will say which row a score belongs to."
        )
