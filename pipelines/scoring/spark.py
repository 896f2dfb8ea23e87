"""Scores rows with Spark, through the code that `predict` runs on one machine."""

import contextlib
import functools
import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import CATALOG_FORMAT, Config, Data, Spark
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle, find_bundle
from xdeepfm.pipelines.engine.new_session import JobNeeds
from xdeepfm.pipelines.engine.session import spark_on_demand, spark_session
from xdeepfm.pipelines.engine.spark import Batches, Engine, one_row, task_errors
from xdeepfm.pipelines.features.cells import to_mask
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.preprocess.checks import check_visible
from xdeepfm.pipelines.readers.records import ColumnRequest, Records
from xdeepfm.pipelines.scoring import files as file_scoring
from xdeepfm.pipelines.scoring.files import Write
from xdeepfm.pipelines.scoring.predictor import Predictor, read_as, refuse_unnamed_class
from xdeepfm.pipelines.scoring.query_input import ChosenQuery, Input
from xdeepfm.pipelines.scoring.result_folder import ResultFolder
from xdeepfm.pipelines.scoring.results import (
    LEFT_OUT,
    Tally,
    refuse_inputs,
    refuse_other_file,
    result_format,
    result_writer,
)
from xdeepfm.pipelines.sources import frames, tables
from xdeepfm.pipelines.sources.partitions import InputPartitions
from xdeepfm.pipelines.sources.sql import query
from xdeepfm.pipelines.sources.sql.rewriting import ROW
from xdeepfm.pipelines.sources.staging import flat_names

log = logging.getLogger(__name__)
_SCORED = "number long, name string, tally binary"
# Writes the result's file of a number, with what a function scores, and gives a row of `_SCORED`.
ScorePart = Callable[[int, Callable[[Predictor, Write], Tally]], Batches]


def predict(
    model_url: str,
    source: str,
    result: str,
    max_rejected: float | None = None,
    format: str | None = None,
    allow: Sequence[str] = (),
    chosen: ChosenQuery | None = None,
) -> None:
    """The result is a folder, whose files hold the rows in input order when read by name."""
    suffix, folder = result_format(result), ResultFolder(storage.absolute(result))
    in_catalog, with_input_row = format == CATALOG_FORMAT, bool(chosen and chosen.adds_input_row)
    with contextlib.ExitStack() as stack:
        job = JobNeeds(catalog=in_catalog or bool(chosen and chosen.needs_catalog))
        get_spark = stack.enter_context(spark_on_demand(Spark(), needs=job))
        files = [] if in_catalog else file_scoring.input_files(source, format)
        refuse_inputs(result, files)
        folder.refuse_other_files()
        bundle = find_bundle(storage.absolute(model_url))
        refuse_unnamed_class(bundle, allow)
        config, place, fingerprint = bundle.settings(), bundle.url, _fingerprint(bundle)
        data = config.data
        allowed = data.max_rejected if max_rejected is None else max_rejected
        file_scoring.warn_of_order(data, format)
        stack.enter_context(folder.drafting())
        stack.enter_context(task_errors())

        def score_part(number: int, score: Callable[[Predictor, Write], Tally]) -> Batches:
            name = f"scores-{number:07}.{suffix}"
            with result_writer(storage.join(folder.drafts, name), config, with_input_row) as write:
                tally = score(_predictor(place, fingerprint, tuple(allow)), write)
            yield one_row(number=number, name=name, tally=pickle.dumps(tally))

        def score_rows(number: int, batches: Batches) -> Batches:
            return score_part(
                number, lambda model, write: _score(model, write, batches, source, with_input_row)
            )

        if in_catalog or chosen:
            wanted = file_scoring.wanted_by(bundle, config)
            rows = stack.enter_context(_rows(source, config, chosen, wanted, allowed))
            total, scored = _empty_tally(rows), rows.each_part(score_rows, _SCORED)
        else:
            partitions = InputPartitions()
            partitions.add_set(
                files, lambda file: file_scoring.data_for_file(data, file.url, format)
            )
            total = Tally()
            scored = _score_files(Engine(get_spark(), {}), partitions, format, score_part)
        done = sorted(scored.collect())
        names = [row.name for row in done]
        for row in done:
            total.extend(pickle.loads(row.tally))
        check_visible(folder.drafts, names)
        _judge(total, allowed, source, chosen)
    folder.publish(names)
    log.info(f"Wrote {total.rows:,} rows to {len(names):,} files in {result}")
    total.describe_features(bundle.fields)


def predict_here(
    model_url: str,
    source: str,
    result: str,
    max_rejected: float | None = None,
    format: str | None = CATALOG_FORMAT,
    allow: Sequence[str] = (),
    chosen: ChosenQuery | None = None,
) -> None:
    """Spark only reads a catalog table, or runs the query. This process scores, into one file."""
    result_format(result)
    if format != CATALOG_FORMAT:
        refuse_inputs(result, file_scoring.input_files(source, format))
    model = Predictor(model_url, allow=allow)
    config, with_input_row = model.config, bool(chosen and chosen.adds_input_row)
    refuse_other_file(result, config)
    allowed = config.data.max_rejected if max_rejected is None else max_rejected
    file_scoring.warn_of_order(config.data, format)
    with (
        _rows(
            source, config, chosen, file_scoring.wanted_by(model.bundle, config), allowed
        ) as rows,
        result_writer(result, config, with_input_row) as write,
    ):
        tally = _empty_tally(rows)
        tally.extend(_score(model, write, rows.streamed(), source, with_input_row))
        _judge(tally, allowed, source, chosen)
    log.info(f"Wrote {tally.rows:,} rows to {result}")
    tally.describe_features(model.bundle.fields)


class SparkRuns:
    """Does the work of `files.file_runs` for a catalog table, or for the result of a query."""

    def __init__(
        self, source: str, config: Config, chosen: ChosenQuery | None, max_rejected: float | None
    ) -> None:
        self.source, self.config, self.chosen = source, config, chosen
        self.allowed = config.data.max_rejected if max_rejected is None else max_rejected
        self.rejected = 0  # the rows that could not be read for the query

    def __call__(self, data: Data, wanted: ColumnRequest) -> Iterator[tuple[str, Data, Records]]:
        name = "The result of data.sql" if self.chosen else self.source
        with _rows(
            self.source, self.config, self.chosen, wanted, self.allowed, "are left out"
        ) as rows:
            self.rejected = rows.source.rejected
            for batch in rows.streamed():
                yield name, read_as(data, CATALOG_FORMAT), tables.to_records(batch, wanted, name)


@contextlib.contextmanager
def catalog_input(name: str) -> Iterator[Input]:
    """Gives a table's columns, and keeps the session for the reading of its rows."""
    with spark_session(Spark(), needs=JobNeeds(catalog=True)) as spark:
        frame = frames.of_tables(Engine(spark, {}), [name], "INPUT").frame
        yield Input(name, flat_names(frame.schema.fields), is_table=True)


@contextlib.contextmanager
def _rows(
    source: str,
    config: Config,
    chosen: ChosenQuery | None,
    wanted: ColumnRequest,
    allowed: float,
    outcome: str = "have no probability",
) -> Iterator[tables.Rows]:
    """Gives the wanted columns of a catalog table, or of a query over any source."""
    config, first_file = (chosen.config, chosen.input.first_file) if chosen else (config, None)
    data = first_file[1] if first_file else replace(config.data, format=CATALOG_FORMAT)
    data = replace(data, train=[source], sql=chosen.query.sql if chosen else None)
    labelled = wanted.label in wanted.required.keys() - wanted.optional
    needs = replace(frames.needs_of(data, Encoder(config.features)), labelled=labelled)
    with contextlib.ExitStack() as stack:
        needs_catalog = bool(chosen and chosen.needs_catalog)
        rows = stack.enter_context(tables.opened(data, needs, needs_catalog, "INPUT"))
        stack.enter_context(query.naming_cause("data.sql" if chosen else "INPUT"))
        if chosen is None:
            yield replace(rows, frame=tables.wanted_columns(rows.frame, wanted, source))
            return
        log.info("Running data.sql over %s", rows.source.name)
        if unread := rows.source.rejected:
            read = rows.source.count_rows() + unread
            Tally(read, unread, examples=rows.source.examples).judge(allowed, outcome)
        added = chosen.null_columns, chosen.own_ids
        with tables.queried(rows, chosen.query, wanted, config.spark.conf, *added) as result:
            yield result


def _empty_tally(rows: tables.Rows) -> Tally:
    """A row that could not be read for the query keeps its place, and has been reported."""
    return Tally(left_out=-rows.source.rejected if rows.is_numbered else 0, unit="row")


def _judge(tally: Tally, allowed: float, source: str, chosen: ChosenQuery | None) -> None:
    if chosen and (not tally.rows or tally.left_out == tally.rows):
        raise UserError(f"data.sql leaves no rows of {source}")
    tally.judge(allowed)
    if tally.left_out:
        log.warning(f"data.sql leaves out {tally.left_out:,} rows, which have no probability.")


def _score(
    model: Predictor, write: Write, batches: Batches, name: str, with_input_row: bool
) -> Tally:
    data = read_as(model.config.data, CATALOG_FORMAT)
    wanted = file_scoring.wanted_by(model.bundle, model.config)
    runs = (_records(batch, wanted, name) for batch in batches)
    return file_scoring.score_runs(model, runs, data, name, write, with_input_row)


def _records(batch: pa.RecordBatch, wanted: ColumnRequest, name: str) -> Records:
    records = tables.to_records(batch, wanted, name)
    if tables.PLACE in batch.schema.names:  # each row has the number of its input row
        records.lines, records.line_count = batch[ROW].to_numpy(), 0
        records.problems.add(np.flatnonzero(to_mask(batch[tables.PLACE].is_null())), LEFT_OUT)
    return records


def _score_files(
    engine: Engine, partitions: InputPartitions, format: str | None, score_part: ScorePart
) -> DataFrame:
    def task(number: int) -> Batches:
        def score(model: Predictor, write: Write) -> Tally:
            tally = Tally()
            for file_split in partitions[number].file_splits:
                tally.extend(file_scoring.score_file_split(model, file_split, format, write))
            return tally

        return score_part(number, score)

    return engine.for_each(len(partitions), task, _SCORED)


@functools.lru_cache(1)
def _predictor(url: str, fingerprint: str, allow: tuple[str, ...]) -> Predictor:
    """Spark reuses its Python workers, so each opens the bundle once."""
    predictor = Predictor(url, allow=allow)
    if _fingerprint(predictor.bundle) != fingerprint:
        raise UserError(f"The model at {url} was replaced while it was scoring.")
    return predictor


def _fingerprint(bundle: Bundle) -> str:
    return storage.fingerprint(bundle.source)
