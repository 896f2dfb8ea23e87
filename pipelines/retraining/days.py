"""Finds each day's rows: fills in `{date}`, checks that the day has arrived, and runs its query."""

import dataclasses
import datetime
import logging
import re
from collections.abc import Iterable

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import dataset_files, owned
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.dataset_files import StagedRows
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.versions import Day, Registry
from xdeepfm.pipelines.engine.choice import GetSpark, spark_engine
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.readers.arrival import why_unfinished
from xdeepfm.pipelines.readers.files import MissingError, list_files, stamp
from xdeepfm.pipelines.sources.raw_rows import FileSet, is_staged, is_table
from xdeepfm.pipelines.storage import File

log = logging.getLogger(__name__)
_PLACEHOLDER = re.compile(r"\{date(?::([^}]*))?\}")
_SAFE_IN_SQL = re.compile(r"[A-Za-z0-9]+([-/:._ ][A-Za-z0-9]+)*")
_DAY_PATH = re.compile(rf".*{_PLACEHOLDER.pattern}[^/]*")  # a pattern up to the day's own folder


def add_days(date: str, days: int) -> str:
    return str(datetime.date.fromisoformat(date) + datetime.timedelta(days))


def has_date(data: Data) -> bool:
    return any(map(_PLACEHOLDER.search, [*(data.train or []), data.sql or ""]))


def with_date(data: Data, date: str) -> Data:
    """Returns `data` with each `{date}` or `{date:FORMAT}` filled in, in its paths and queries."""
    is_in_query = _PLACEHOLDER.search(data.sql or "")
    if not data.train or not (is_in_query or all(map(_PLACEHOLDER.search, data.train))):
        raise UserError(
            "For retraining, data.train must hold {date}, as in logs/{date}/*.csv, or data.sql "
            "must, as in WHERE day = '{date}'."
        )
    day = datetime.date.fromisoformat(date)

    def formatted(placeholder: re.Match[str]) -> str:
        return format(day, placeholder[1] or "")

    def filled(text: str) -> str:
        return _PLACEHOLDER.sub(formatted, text)

    queries = [data.sql, *(join.sql for join in data.joins.values())]
    for placeholder in _PLACEHOLDER.finditer(" ".join(filter(None, queries))):
        if not _SAFE_IN_SQL.fullmatch(formatted(placeholder)):
            raise UserError(
                f"data.sql: {placeholder[0]} gives {formatted(placeholder)!r}. A date there may "
                "have only letters and digits, with one of - / : . _ or a space between them."
            )
    joins = {
        name: dataclasses.replace(
            join, url=[filled(url) for url in join.url or []], sql=join.sql and filled(join.sql)
        )
        for name, join in data.joins.items()
    }
    train = [filled(pattern) for pattern in data.train]
    return dataclasses.replace(data, train=train, sql=data.sql and filled(data.sql), joins=joins)


def needs_lookups(data: Data, registry: Registry) -> bool:
    """Returns whether the config has lookups, or the current model has some that it has dropped."""
    name = registry.current_name()
    bundle = Bundle.read(RunFolder(registry.folder(name)).model_url) if name else None
    return data.has_lookups or bool(bundle and bundle.settings().data.has_lookups)


def fetch(config: Config, date: str, get_spark: GetSpark | None) -> FileSet:
    """Returns a day's rows as they are now. Rows from a query or a table are staged as files.

    Raises MissingError if the day has not arrived, or is still being written.
    """
    data, marker = with_date(config.data, date), config.retrain.checks.marker
    files = [] if is_table(data) else _finished_files(config.data, date, marker)
    if not is_staged(data):
        return FileSet(date, "train", files)
    from xdeepfm.pipelines.preprocess.inputs import hashed_rows

    assert get_spark and data.train
    registry, folder = Registry(config.output), dataset_files.staged_folder(config.output, date)
    extra_columns = dict.fromkeys(filter(None, [data.time]), "data.time")
    if current := registry.current_name():  # it will be scored on these rows too
        dataset = registry.dataset(current)
        extra_columns |= Encoder(dataset.features).columns() | dataset.data.lookup_columns()
    shared_file = storage.absolute(storage.join(config.output, owned.REGISTRY.marker))
    try:
        with hashed_rows(config, get_spark, data, data.train, "train", extra_columns) as rows:
            written = rows.stage(spark_engine(config, get_spark, shared_file), folder)
    except MissingError as error:
        raise MissingError(f"The data for {date} is not there: {error}") from None
    return FileSet(date, "train", written.files(folder), staged=written)


def fetch_or_skip(config: Config, date: str, get_spark: GetSpark | None) -> FileSet | None:
    """Returns None for a missing or unreadable day, so that it does not block later ones."""
    try:
        return fetch(config, date, get_spark)
    except JobError:
        raise
    except UserError as error:
        warn_left_out(date, error)
        return None


def warn_left_out(date: str, error: UserError) -> None:
    log.warning("%s is left out. %s", date, error)


def already_fetched(output: str, data: Data, date: str, marker: str | None) -> FileSet:
    """Returns the rows of a day that the check stage has fetched. This needs no Spark."""
    if not is_staged(data):
        return FileSet(date, "train", _finished_files(data, date, marker))
    folder = dataset_files.staged_folder(output, date)
    rows = StagedRows.read(folder)
    if rows is None:
        raise UserError(f"The rows for {date} are not in {folder}. Run `--stage check` again.")
    return FileSet(date, "train", rows.files(folder), staged=rows)


def source_fingerprint(data: Data, date: str) -> str | None:
    """Fingerprints a day's raw files and its query without reading them. A table gives None."""
    if is_table(data):
        return None
    data = with_date(data, date)
    files = list_files(data.train or [], f"The data for {date}")
    return storage.fingerprint([stamp(files), data.sql])


def has_new_files(data: Data, day: Day) -> bool:
    """Returns whether a day's raw files or query are known to have changed since it was checked."""
    try:
        return day.source is not None and source_fingerprint(data, day.date) != day.source
    except MissingError:
        return False


def day_named_in(error: UserError, days: Iterable[FileSet]) -> FileSet | None:
    """Returns the day that has a file which the error names, unless it is the job that failed."""
    if isinstance(error, JobError):
        return None
    message = redact(str(error))
    return next((day for day in days if any(redact(f.url) in message for f in day.files)), None)


def _finished_files(template: Data, date: str, marker: str | None) -> list[File]:
    """Lists a day's files, or raises MissingError. `template` still has `{date}` in its paths."""
    files = list_files(with_date(template, date).train or [], f"The data for {date}")
    paths = [match[0] for pattern in template.train or [] if (match := _DAY_PATH.match(pattern))]
    day_paths = with_date(dataclasses.replace(template, train=paths), date).train if paths else None
    if reason := why_unfinished(files, day_paths or [], marker):
        raise MissingError(f"The data for {date} is unfinished: {reason}.")
    return files
