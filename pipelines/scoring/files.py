"""`xdeepfm predict` on one machine: scores raw rows in batches, and writes one result file."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa

from xdeepfm.configs.schema import Data
from xdeepfm.configs.secrets import redact
from xdeepfm.configs.tasks import with_score
from xdeepfm.pipelines.features.cells import ColumnContext, as_strings, single
from xdeepfm.pipelines.readers.records import FileSplit, Records
from xdeepfm.pipelines.scoring import inputs, results
from xdeepfm.pipelines.scoring.inputs import InputBatch
from xdeepfm.pipelines.scoring.predictor import AllowedClasses, Predictor
from xdeepfm.pipelines.scoring.results import ScoringSummary, WriteTable
from xdeepfm.pipelines.storage import File

log = logging.getLogger(__name__)


def predict(
    model_url: str,
    source: str,
    result: str,
    max_rejected: float | None = None,
    format: str | None = None,
    allow: AllowedClasses = (),
) -> None:
    """Scores the files as they are. The caller decides whether `data.sql` must run first."""
    results.result_format(result)
    files = inputs.list_input_files(source, format)
    model = open_model_for_result(model_url, result, files, format, allow)
    data = model.config.data
    batches = inputs.read_files(files, format, data, model.inputs.columns_for_predict)
    with results.result_writer(result, results.result_schema(model.config)) as write:
        summary = score_batches(model, batches, write)
        summary.check_rejected(results.rejection_limit(data, max_rejected))
    if not summary.rows:
        log.warning("%s has no rows.", redact(source))
    log.info(f"Wrote {summary.rows:,} rows to {result}")
    summary.log_feature_coverage(model.bundle.fields)


def open_model_for_result(
    model_url: str,
    result: str,
    input_files: Sequence[File],
    format: str | None,
    allow: AllowedClasses,
) -> Predictor:
    """Opens the model, and checks that its scores may be written to the file `result`."""
    results.refuse_overwriting_input(result, input_files)
    model = Predictor(model_url, allow=allow)
    results.refuse_overwriting_other_file(result, model.config)
    inputs.warn_if_unordered(model.config.data, format)
    return model


def score_file_split(
    model: Predictor, split: FileSplit, format: str | None, write: WriteTable
) -> ScoringSummary:
    data = inputs.settings_for_file(model.config.data, split.url, format)
    batches = inputs.read_split(split, data, model.inputs.columns_for_predict)
    return score_batches(model, batches, write)


def score_batches(
    model: Predictor,
    batches: Iterable[InputBatch],
    write: WriteTable,
    with_input_row: bool = False,
) -> ScoringSummary:
    summary = ScoringSummary()
    for source, data, records in batches:
        model.inputs.reject_label_leaks(records, source)
        write(_result_table(model, records, data, with_input_row))
        batch_summary = ScoringSummary.of(source, records)
        batch_summary.feature_counts = model.take_counts()
        batch_summary.lookup_warnings = model.lookups.take_warnings()
        summary.extend(batch_summary)
    return summary


def _result_table(model: Predictor, records: Records, data: Data, with_input_row: bool) -> pa.Table:
    """Returns one result row for each record. An unreadable record gets null predictions."""
    columns = [pa.array(records.lines + 1)] if with_input_row else []
    for name in data.ids:
        ids, _ = single(records.columns[name], ColumnContext(name, data, records.problems))
        columns.append(as_strings(ids, name))
    predictions = with_score(model.predictions(model.encode(records, data)), model.config)
    values, readable = np.zeros((len(predictions), len(records))), records.readable()
    values[:, readable] = list(predictions.values())
    columns += [pa.array(task_values, mask=~readable) for task_values in values]
    return pa.table(columns, results.result_schema(model.config, with_input_row))
