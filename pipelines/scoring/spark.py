"""Scoring with Spark: `predict --spark`, and input that needs the catalog or `data.sql`.

Each task runs the code that `predict` runs on one machine.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import CATALOG_FORMAT, Config, Data, Spark
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts.bundle import Bundle, find_bundle
from xdeepfm.pipelines.engine.base import Batches, Engine, Outputs, Result, check_visible
from xdeepfm.pipelines.engine.session import JobNeeds, spark_on_demand, spark_session
from xdeepfm.pipelines.engine.spark import SparkEngine, task_errors
from xdeepfm.pipelines.features.cells import to_mask
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.readers.records import ColumnRequest
from xdeepfm.pipelines.scoring import files, inputs, results
from xdeepfm.pipelines.scoring.inputs import InputBatch, ModelInputs
from xdeepfm.pipelines.scoring.predictor import Predictor, require_allowed_class
from xdeepfm.pipelines.scoring.query_input import ChosenQuery, InputSchema
from xdeepfm.pipelines.scoring.results import ResultFolder, ScoringSummary, WriteTable
from xdeepfm.pipelines.sources import tables
from xdeepfm.pipelines.sources.partitions import InputPartitions
from xdeepfm.pipelines.sources.sql.rewriting import ROW
from xdeepfm.pipelines.sources.typed_files import column_hints, to_records

log = logging.getLogger(__name__)
ScoredPart = tuple[str, ScoringSummary]  # the name of a file in the result, and its summary


def predict(
    model_url: str,
    source: str,
    result: str,
    max_rejected: float | None = None,
    format: str | None = None,
    allow: Sequence[str] = (),
    chosen: ChosenQuery | None = None,
) -> None:
    """Scores on the executors. The result folder's files, in name order, keep the input's order."""
    extension, folder = results.result_format(result), ResultFolder(storage.absolute(result))
    in_catalog, with_input_row = format == CATALOG_FORMAT, bool(chosen and chosen.adds_input_row)
    with contextlib.ExitStack() as stack:
        needs = JobNeeds(catalog=in_catalog or bool(chosen and chosen.needs_catalog))
        get_spark = stack.enter_context(spark_on_demand(Spark(), needs=needs))
        input_files = [] if in_catalog else inputs.list_input_files(source, format)
        results.refuse_overwriting_input(result, input_files)
        folder.refuse_other_files()
        bundle = find_bundle(storage.absolute(model_url))
        require_allowed_class(bundle, allow)
        config = bundle.settings()
        data, limit = config.data, results.rejection_limit(config.data, max_rejected)
        inputs.warn_if_unordered(data, format)
        stack.enter_context(folder.writing())
        stack.enter_context(task_errors())
        schema = results.result_schema(config, with_input_row)
        scorer = _PartScorer(
            bundle.url, _fingerprint(bundle), tuple(allow), folder.write_url, extension, schema
        )
        if in_catalog or chosen:
            columns = ModelInputs.of(bundle).columns_for_predict
            rows = stack.enter_context(_open_rows(source, config, chosen, columns, limit))
            summary = _initial_summary(rows)
            parts = _score_rows(scorer, rows, source, with_input_row)
        else:
            partitions = InputPartitions()
            partitions.add_set(
                input_files, lambda file: inputs.settings_for_file(data, file.url, format)
            )
            summary = ScoringSummary()
            parts = _score_files(scorer, SparkEngine(get_spark()), partitions, format)
        names = [name for name, _ in parts]
        for _, part_summary in parts:
            summary.extend(part_summary)
        check_visible(folder.write_url, names)
        _check_summary(summary, limit, source, chosen)
    folder.publish(names)
    log.info(f"Wrote {summary.rows:,} rows to {len(names):,} files in {result}")
    summary.log_feature_coverage(bundle.fields)


def predict_on_driver(
    model_url: str,
    source: str,
    result: str,
    max_rejected: float | None = None,
    format: str | None = CATALOG_FORMAT,
    allow: Sequence[str] = (),
    chosen: ChosenQuery | None = None,
) -> None:
    """Scores in this process, into one file. Spark only reads the table or runs the query."""
    results.result_format(result)
    input_files = [] if format == CATALOG_FORMAT else inputs.list_input_files(source, format)
    model = files.open_model_for_result(model_url, result, input_files, format, allow)
    data, with_input_row = model.config.data, bool(chosen and chosen.adds_input_row)
    limit = results.rejection_limit(data, max_rejected)
    schema = results.result_schema(model.config, with_input_row)
    with (
        _open_rows(source, model.config, chosen, model.inputs.columns_for_predict, limit) as rows,
        results.result_writer(result, schema) as write,
    ):
        summary = _initial_summary(rows)
        summary.extend(_score_arrow(model, write, rows.streamed(), source, with_input_row))
        _check_summary(summary, limit, source, chosen)
    log.info(f"Wrote {summary.rows:,} rows to {result}")
    summary.log_feature_coverage(model.bundle.fields)


def read_on_driver(
    model: Predictor, source: str, chosen: ChosenQuery | None, max_rejected: float | None
) -> Iterator[InputBatch]:
    """Yields the rows that `predict_on_driver` would score, for `explain`."""
    limit = results.rejection_limit(model.config.data, max_rejected)
    with _open_rows(source, model.config, chosen, model.inputs.columns_for_predict, limit) as rows:
        yield from _as_input(model, rows.streamed(), source)


class SparkInputReader:
    """Reads a catalog table or a query's result for `compare`, as `read_input` reads files."""

    def __init__(
        self, source: str, config: Config, chosen: ChosenQuery | None, max_rejected: float | None
    ) -> None:
        self._source, self._config, self._chosen = source, config, chosen
        self._limit = results.rejection_limit(config.data, max_rejected)
        self.rejected = 0  # the rows that could not be read as the query's input

    def __call__(self, data: Data, columns: ColumnRequest) -> Iterator[InputBatch]:
        name = "The result of data.sql" if self._chosen else self._source
        data = inputs.settings_for_format(data, CATALOG_FORMAT)
        with _open_rows(
            self._source, self._config, self._chosen, columns, self._limit, "are left out"
        ) as rows:
            self.rejected = rows.source.rejected
            for batch in rows.streamed():
                yield InputBatch(name, data, to_records(batch, columns, name))


@contextlib.contextmanager
def catalog_schema(name: str) -> Iterator[InputSchema]:
    """Yields a catalog table's schema, and keeps the session open for reading its rows."""
    with spark_session(Spark(), needs=JobNeeds(catalog=True)) as spark:
        frame = tables.open_catalog_tables(spark, [name], "INPUT").frame
        yield InputSchema(name, tables.flat_names(frame.schema.fields), is_table=True)


@dataclass(frozen=True)
class _PartScorer:
    """Is sent to each task, where it opens the model and writes one file of the result."""

    model_url: str
    fingerprint: str
    allow: tuple[str, ...]
    folder: str
    extension: str
    schema: pa.Schema

    def write_part(
        self, number: int, score: Callable[[Predictor, WriteTable], ScoringSummary]
    ) -> ScoredPart:
        name = f"scores-{number:07}.{self.extension}"
        with results.result_writer(storage.join(self.folder, name), self.schema) as write:
            summary = score(_cached_predictor(self.model_url, self.fingerprint, self.allow), write)
        return name, summary


def _score_files(
    scorer: _PartScorer, engine: Engine, partitions: InputPartitions, format: str | None
) -> list[ScoredPart]:
    def task(number: int) -> ScoredPart:
        def score(model: Predictor, write: WriteTable) -> ScoringSummary:
            summary = ScoringSummary()
            for split in partitions[number].file_splits:
                summary.extend(files.score_file_split(model, split, format, write))
            return summary

        return scorer.write_part(number, score)

    return engine.call(len(partitions), task)


def _score_rows(
    scorer: _PartScorer, rows: tables.SparkRows, source: str, with_input_row: bool
) -> list[ScoredPart]:
    def task(number: int, batches: Batches) -> Outputs:
        def score(model: Predictor, write: WriteTable) -> ScoringSummary:
            return _score_arrow(model, write, batches, source, with_input_row)

        yield Result(scorer.write_part(number, score))

    return sorted(rows.collect(task), key=lambda part: part[0])


def _score_arrow(
    model: Predictor, write: WriteTable, batches: Batches, source: str, with_input_row: bool
) -> ScoringSummary:
    return files.score_batches(model, _as_input(model, batches, source), write, with_input_row)


def _as_input(model: Predictor, batches: Batches, source: str) -> Iterator[InputBatch]:
    """Converts the Arrow batches of a catalog table or of a query's result."""
    data = inputs.settings_for_format(model.config.data, CATALOG_FORMAT)
    for batch in batches:
        records = to_records(batch, model.inputs.columns_for_predict, source)
        if tables.OUTPUT_ORDER in batch.schema.names:  # each row has its input row's number
            records.lines, records.line_count = batch[ROW].to_numpy(), 0
            is_filtered_out = to_mask(batch[tables.OUTPUT_ORDER].is_null())
            records.problems.add(np.flatnonzero(is_filtered_out), results.FILTERED_OUT)
        yield InputBatch(source, data, records)


@contextlib.contextmanager
def _open_rows(
    source: str,
    config: Config,
    chosen: ChosenQuery | None,
    columns: ColumnRequest,
    rejection_limit: float,
    consequence: str = "have no probability",
) -> Iterator[tables.SparkRows]:
    """Yields the requested columns of a catalog table, or of a query's result over any source.

    `config` is the model's. A chosen query brings the config of the model that it comes from.
    """
    config, first_file = (chosen.config, chosen.input.first_file) if chosen else (config, None)
    data = first_file[1] if first_file else replace(config.data, format=CATALOG_FORMAT)
    data = replace(data, train=[source], sql=chosen.query.sql if chosen else None)
    labelled = columns.label in columns.required.keys() - columns.optional
    hints = replace(column_hints(data, Encoder(config.features)), labelled=labelled)
    with contextlib.ExitStack() as stack:
        needs_catalog = bool(chosen and chosen.needs_catalog)
        rows = stack.enter_context(tables.open_rows(data, hints, needs_catalog, "INPUT"))
        stack.enter_context(tables.explaining_errors("data.sql" if chosen else "INPUT"))
        if chosen is None:
            yield replace(rows, frame=tables.select_wanted(rows.frame, columns, source))
            return
        log.info("Running data.sql over %s", rows.source.name)
        if rejected := rows.source.rejected:
            total = rows.source.count_rows() + rejected
            summary = ScoringSummary(total, rejected, examples=rows.source.examples)
            summary.check_rejected(rejection_limit, consequence)
        nulls, ids = chosen.null_columns, chosen.passthrough_ids
        with tables.run_scoring_query(
            rows, chosen.query, columns, config.spark.conf, nulls, ids
        ) as result:
            yield result


def _initial_summary(rows: tables.SparkRows) -> ScoringSummary:
    """Discounts the query's unreadable input rows, which were reported and will look filtered."""
    already_reported = rows.source.rejected if rows.is_numbered else 0
    return ScoringSummary(filtered_out=-already_reported, position_unit="row")


def _check_summary(
    summary: ScoringSummary, rejection_limit: float, source: str, chosen: ChosenQuery | None
) -> None:
    if chosen and (not summary.rows or summary.filtered_out == summary.rows):
        raise UserError(f"data.sql leaves no rows of {source}")
    summary.check_rejected(rejection_limit)
    if summary.filtered_out:
        log.warning(
            f"data.sql leaves out {summary.filtered_out:,} rows, which have no probability."
        )


@functools.lru_cache(1)
def _cached_predictor(url: str, fingerprint: str, allow: tuple[str, ...]) -> Predictor:
    """Opens the bundle once in each Python worker, since Spark reuses its workers."""
    predictor = Predictor(url, allow=allow)
    if _fingerprint(predictor.bundle) != fingerprint:
        raise UserError(f"The model at {url} was replaced while it was scoring.")
    return predictor


def _fingerprint(bundle: Bundle) -> str:
    return storage.fingerprint([bundle.source, bundle.config.get("blend")])
