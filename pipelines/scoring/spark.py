"""Scores rows with Spark, through the code that `predict` runs on one machine."""

import contextlib
import functools
import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from pyspark import TaskContext
from pyspark.sql import DataFrame

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import CATALOG_FORMAT, Data, Spark
from xdeepfm.pipelines.artifacts import layouts
from xdeepfm.pipelines.artifacts.bundle import Bundle, find_bundle
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.features.portions import Portions
from xdeepfm.pipelines.io import ownership, storage
from xdeepfm.pipelines.io.readers.records import Records, Wanted
from xdeepfm.pipelines.preprocess import query, sources, tables
from xdeepfm.pipelines.preprocess.checks import check_visible
from xdeepfm.pipelines.preprocess.new_session import JobNeeds
from xdeepfm.pipelines.preprocess.properties import sql_options
from xdeepfm.pipelines.preprocess.session import BATCH_ROWS, spark_on_demand, spark_session
from xdeepfm.pipelines.preprocess.tasks import Batches, Tasks, one_row
from xdeepfm.pipelines.scoring import files as file_scoring
from xdeepfm.pipelines.scoring.files import Write
from xdeepfm.pipelines.scoring.predictor import Predictor, read_as, refuse_unnamed_class
from xdeepfm.pipelines.scoring.results import (
    Tally,
    refuse_inputs,
    refuse_other_file,
    result_format,
    result_writer,
)

log = logging.getLogger(__name__)
FINISHED = "_SUCCESS"
NEXT = "_next"  # Spark and Arrow pass over a name that starts so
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
) -> None:
    """The result is a folder, whose files hold the rows in input order when read by name."""
    suffix, folder = result_format(result), storage.absolute(result)
    in_catalog = format == CATALOG_FORMAT
    with contextlib.ExitStack() as stack:
        get_spark = stack.enter_context(
            spark_on_demand(Spark(), needs=JobNeeds(catalog=in_catalog))
        )
        files = [] if in_catalog else file_scoring.input_files(source, format)
        refuse_inputs(result, files)
        _refuse_other_files(folder)
        bundle = find_bundle(storage.absolute(model_url))
        refuse_unnamed_class(bundle, allow)
        config, place, fingerprint = bundle.settings(), bundle.url, _fingerprint(bundle)
        data = config.data
        file_scoring.warn_of_order(data, format)

        # An earlier result stays whole until this one is.
        replacing = storage.exists(storage.join(folder, FINISHED))
        drafts = storage.join(folder, NEXT) if replacing else folder

        def score_part(number: int, score: Callable[[Predictor, Write], Tally]) -> Batches:
            name = f"scores-{number:07}.{suffix}"
            with result_writer(storage.join(drafts, name), config) as write:
                tally = score(_predictor(place, fingerprint, tuple(allow)), write)
            yield one_row(number=number, name=name, tally=pickle.dumps(tally))

        tasks = Tasks(get_spark(), {})
        if in_catalog:
            wanted = file_scoring.wanted_by(bundle, config)
            frame = stack.enter_context(_table(tasks, source, wanted))
            scored = _score_table(tasks, frame, source, score_part)
        else:
            portions = Portions()
            portions.add_set(files, lambda file: file_scoring.data_for_file(data, file.url, format))
            scored = _score_files(tasks, portions, format, score_part)
        ownership.remove(drafts, layouts.SPARK_RESULT)  # what a failed attempt left
        done = sorted(scored.collect())

    names, total = [row.name for row in done], Tally()
    for row in done:
        total.extend(pickle.loads(row.tally))
    try:
        check_visible(drafts, names)
        total.judge(data.max_rejected if max_rejected is None else max_rejected)
    except UserError:
        ownership.remove(drafts, layouts.SPARK_RESULT)
        raise
    if replacing:
        _replace(folder, drafts, names)
    storage.write_text(storage.join(folder, FINISHED), "")
    log.info(f"Wrote {total.rows:,} rows to {len(names):,} files in {result}")
    total.describe_features(bundle.fields)


def predict_here(
    model_url: str, table: str, result: str, max_rejected: float | None, allow: Sequence[str] = ()
) -> None:
    """Spark only reads a catalog table. This process scores its rows, into one file."""
    result_format(result)
    model = Predictor(model_url, allow=allow)
    refuse_other_file(result, model.config)
    data = model.config.data
    file_scoring.warn_of_order(data, CATALOG_FORMAT)
    with (
        spark_session(Spark(), needs=JobNeeds(catalog=True)) as spark,
        result_writer(result, model.config) as write,
    ):
        tasks = Tasks(spark, {})
        with _table(tasks, table, file_scoring.wanted_by(model.bundle, model.config)) as frame:
            tally = _score_batches(model, write, tables.streamed(tasks, frame), table)
        tally.judge(data.max_rejected if max_rejected is None else max_rejected)
    log.info(f"Wrote {tally.rows:,} rows to {result}")
    tally.describe_features(model.bundle.fields)


def spark_runs(
    source: str, format: str | None, through_sql: bool, encoder: Encoder, data: Data, wanted: Wanted
) -> Iterator[tuple[str, Data, Records]]:
    """As `files.file_runs`, for a catalog table or for what `data.sql` makes of a source."""
    if format is None:
        first = file_scoring.input_files(source, None)[0]
        format = file_scoring.data_for_file(data, first.url, None).format
    given = replace(data, format=format, train=[source], sql=data.sql if through_sql else None)
    with tables.opened(given, encoder) as (tasks, frame):
        frame = tables.wanted_columns(frame, wanted, source)
        with query.naming_cause("data.sql" if through_sql else "INPUT"):
            for batch in tables.streamed(tasks, frame):
                yield (
                    source,
                    read_as(data, CATALOG_FORMAT),
                    tables.to_records(batch, wanted, source),
                )


@contextlib.contextmanager
def _table(tasks: Tasks, name: str, wanted: Wanted) -> Iterator[DataFrame]:
    with sql_options(tasks.spark, {BATCH_ROWS: str(tables.BATCH_ROWS)}, {}):
        yield tables.wanted_columns(sources.of_tables(tasks, [name], "INPUT").frame, wanted, name)


def _score_table(tasks: Tasks, frame: DataFrame, name: str, score_part: ScorePart) -> DataFrame:
    def task(batches: Batches) -> Batches:
        context = TaskContext.get()
        assert context is not None
        return score_part(
            context.partitionId(), lambda model, write: _score_batches(model, write, batches, name)
        )

    return tasks.map(frame, task, _SCORED)


def _score_batches(model: Predictor, write: Write, batches: Batches, name: str) -> Tally:
    data, wanted = (
        read_as(model.config.data, CATALOG_FORMAT),
        file_scoring.wanted_by(model.bundle, model.config),
    )
    runs = (tables.to_records(batch, wanted, name) for batch in batches)
    return file_scoring.score_runs(model, runs, data, name, write)


def _score_files(
    tasks: Tasks, portions: Portions, format: str | None, score_part: ScorePart
) -> DataFrame:
    def task(number: int) -> Batches:
        def score(model: Predictor, write: Write) -> Tally:
            tally = Tally()
            for piece in portions[number].pieces:
                tally.extend(file_scoring.score_piece(model, piece, format, write))
            return tally

        return score_part(number, score)

    return tasks.for_each(len(portions), task, _SCORED)


def _replace(folder: str, drafts: str, names: list[str]) -> None:
    def move(name: str) -> None:
        storage.move(storage.join(drafts, name), storage.join(folder, name))

    storage.remove_file(storage.join(folder, FINISHED))
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(move, names))
    storage.write_text(storage.join(drafts, FINISHED), "")  # so that its folder goes too
    ownership.remove(folder, layouts.SPARK_RESULT, keep=set(names).__contains__)


@functools.lru_cache(1)
def _predictor(url: str, fingerprint: str, allow: tuple[str, ...]) -> Predictor:
    """Spark reuses its Python workers, so each opens the bundle once."""
    predictor = Predictor(url, allow=allow)
    if _fingerprint(predictor.bundle) != fingerprint:
        raise UserError(f"The model at {url} was replaced while it was scoring.")
    return predictor


def _fingerprint(bundle: Bundle) -> str:
    return storage.fingerprint(bundle.source)


def _refuse_other_files(folder: str) -> None:
    """Whoever reads the result would take them for scores."""
    layout = layouts.SPARK_RESULT
    others = [
        name
        for name in storage.names(folder)
        if layout.signature(name) is None and layout.folder(name) is None
    ]
    if others or storage.is_file(folder):
        raise UserError(f"{folder} holds something other than a Spark result. Choose another name.")
