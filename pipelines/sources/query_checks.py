"""Refuses a query that redefines an input column, or whose rejected rows would skew the label."""

import datetime
import logging
import re
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal, InvalidOperation

import numpy as np
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.tasks import label_columns
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import rejects_url
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.engine.base import Batches, Outputs, Result
from xdeepfm.pipelines.engine.spark import SparkEngine, SparkFrame, dataframe_of
from xdeepfm.pipelines.features.classes import FEWEST_REJECTED, ClassCounts
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.readers.files import RejectedRowsError
from xdeepfm.pipelines.readers.records import ColumnRequest, simplify
from xdeepfm.pipelines.readers.typed_rows import UNREADABLE
from xdeepfm.pipelines.sources import tables
from xdeepfm.pipelines.sources.raw_rows import needed_columns
from xdeepfm.pipelines.sources.sql.lineage import Lineage, Origin
from xdeepfm.pipelines.sources.sql.rewriting import ROW, for_scoring
from xdeepfm.pipelines.sources.sql.syntax import quoted
from xdeepfm.pipelines.sources.tables import QUERY_RESULT, FrameSource
from xdeepfm.pipelines.sources.typed_files import PARTITION, to_records

log = logging.getLogger(__name__)
CAST_ROWS = 100_000  # a cast is tested on this many rows
_VALUE_SEPARATORS = re.compile(r"[\[\]{}]|, | -> ")  # in Spark's text for nested values


def check_names(
    config: Config,
    log_rows: DataFrame,
    inputs: list[str],
    read: Iterable[str],
    ids: Collection[str],
) -> None:
    """Refuses an output that the config reads, if an input has its name and other values.

    Scoring could not tell a raw row from one that has been through the query. An output folder that
    was already trained on such a column gets only a warning, since its callers compute the column.
    """
    lineage, names = Lineage(str(config.data.sql), inputs), list(read)
    changed = {name: origin.text for name, origin in lineage.redefined(names).items()}
    origins = {name: origin for name in names if (origin := lineage.origin(name))}
    cast = {name: each for name, each in origins.items() if each.casts and each.is_input(name)}
    changed |= _changed_by_casts(log_rows, inputs, cast, set(map(simplify, ids)))
    for name, how in changed.items():
        found = f"data.sql gives {name!r}, which also names a column of its input, other values"
        found += f" ({how})." if how else "."
        if not _was_trained_with(config, name, origins[name], inputs):
            raise UserError(
                f"{found} Scoring could not tell which of the two a row holds. Give the result "
                f"another name, such as {simplify(name).replace('.', '_')}_2, in the query and in "
                "the config."
            )
        log.warning(
            f"{found} It stays, since {config.output} was made with it. A Scorer and the server "
            "must be given the query's values, and `predict` and `compare` need --sql or --no-sql."
        )


def check_rejected_classes(
    engine: SparkEngine, source: FrameSource, config: Config, data: Data, folder: str
) -> None:
    """Applies `data.max_rejected`, class by class, to the rows rejected before the query.

    Only the query knows a row's label, so it runs on those rows too, with null for each bad cell.
    """
    if source.files is None or source.rejected < FEWEST_REJECTED:
        return
    tasks = config.tasks  # so that the whole config is not sent to the executors
    labels = {data.label: "data.label", **label_columns(tasks)}
    wanted = ColumnRequest(labels, data.label, frozenset(labels))
    sql = for_scoring(Lineage(str(data.sql), source.frame.columns), labels, all_rows=True).sql
    rejected = dataframe_of(source.files.numbered_rows()).where(UNREADABLE)
    rejected, total = rejected.drop(UNREADABLE, ROW, PARTITION), ClassCounts()
    for rows, reason in ((source.frame, None), (rejected, source.examples[0][2])):

        def count(batches: Batches, reason: str | None = reason) -> Outputs:
            counts = ClassCounts()
            for batch in batches:
                records = to_records(batch, wanted, QUERY_RESULT)
                if reason:
                    records.problems.add(np.arange(len(records)), reason)
                counts.add(ClassCounts.of(records, data, tasks))
            yield Result(counts)

        with (
            tables.run_query(engine.spark, sql, rows, config.spark.conf) as result,
            tables.explaining_errors("data.sql"),
        ):
            selected = SparkFrame(tables.select_wanted(result, wanted, QUERY_RESULT))
            for counts in engine.collect(engine.map(selected, count)):
                total.add(counts)
    if excess := total.excess(data.max_rejected):
        raise RejectedRowsError(
            f"In {source.name}, {excess}. Without them the model would be wrong about how common "
            f"that class is.\nAll of them are in {rejects_url(folder)}"
        )


def _was_trained_with(config: Config, name: str, origin: Origin, inputs: list[str]) -> bool:
    """Returns whether the stored model or dataset reads the column with this same definition."""
    registry, stored = Registry(config.output), []
    current = registry.current_name()
    run = RunFolder(registry.folder(current) if current else config.output)
    if bundle := Bundle.read(run.model_url):
        settings = bundle.settings()
        stored.append((settings.data, Encoder(settings.features, settings.tasks)))
    if dataset := StoredDataset.read(config.dataset_url):
        stored.append((dataset.data, Encoder(dataset.features, dataset.tasks)))
    for data, encoder in stored:
        read = {*needed_columns(data, encoder, "train"), *data.lookup_columns(), *config.data.ids}
        earlier = Lineage(data.sql, inputs).origin(name) if data.sql else None
        if name in read and earlier and earlier.text == origin.text:
            return True
    return False


def _changed_by_casts(
    rows: DataFrame, inputs: list[str], origins: Mapping[str, Origin], ids: set[str]
) -> dict[str, str]:
    """Returns an example for each cast that changes a value, as a cast to INT changes 9.5."""
    spellings = {simplify(name): name for name in [*inputs, *rows.columns]}
    origins = {name: each for name, each in origins.items() if each.column in spellings}
    pairs = {}
    for name, origin in origins.items():
        column = spellings[str(origin.column)]
        parts = [column] if column in rows.columns else column.split(".")
        value = before = ".".join(map(quoted, parts))
        for kind in origin.casts:
            value = f"try_cast({value} AS {kind})"
        pairs[name] = F.expr(f"array(string({before}), string({value}))")
    if not pairs:
        return {}
    sample = rows.select(*(pair.alias(f"c{at}") for at, pair in enumerate(pairs.values())))
    differing = (
        F.collect_set(F.when(sample[column][0] != sample[column][1], sample[column]))
        for column in sample.columns
    )
    (found,) = sample.limit(CAST_ROWS).agg(*differing).collect()
    changed = {}
    for name, differences in zip(pairs, found, strict=True):
        is_id = simplify(name) in ids
        if pair := min(
            (each for each in differences if not same_value(each[0], each[1], is_id)), default=None
        ):
            changed[name] = f"{origins[name].text} makes {pair[1][:60]} of {pair[0][:60]}"
    return changed


def same_value(before: str, after: str, is_id: bool) -> bool:
    """Returns whether a feature reads the same value before and after a cast. Both are text."""
    cells = _VALUE_SEPARATORS.split(before), _VALUE_SEPARATORS.split(after)
    return all(_same_cell(one, other, is_id) for one, other in zip(*cells, strict=False))


def _same_cell(before: str, after: str, is_id: bool) -> bool:
    one, other = _as_number(before), _as_number(after)
    if one is None or other is None:  # words, such as `yes` for true
        return True
    if is_id:
        return one == other and not re.match(r"\s*[+-]?0\d", before)
    if _is_time(before) or _is_time(after):
        return abs(one - other) < 1
    return abs(one - other) <= abs(one) / 10**6  # a FLOAT has seven digits


def _is_time(text: str) -> bool:
    return bool(re.match(r"\s*\d{4}-\d\d-\d\d", text))


def _as_number(text: str) -> Decimal | None:
    """Parses a number, a boolean or a time, which counts as its Unix seconds."""
    try:
        if _is_time(text):
            moment = datetime.datetime.fromisoformat(text.strip())
            return Decimal(moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp())
        number = Decimal({"true": "1", "false": "0"}.get(text.lower(), text))
    except (InvalidOperation, ValueError):
        return None
    return number if number.is_finite() else None
