"""Dates, and each date's rows."""

import dataclasses
import datetime
import logging
import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import layouts, staged
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.staged import StagedRows
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.readers.arrival import why_unfinished
from xdeepfm.pipelines.readers.files import File, MissingError, list_files, stamp
from xdeepfm.pipelines.sources.raw_rows import FileSet, is_staged, is_table

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

log = logging.getLogger(__name__)
GetSpark = Callable[[], "SparkSession"]
_DATE = re.compile(r"\{date(?::([^}]*))?\}")
_PLAIN_DATE = re.compile(r"[A-Za-z0-9]+([-/:._ ][A-Za-z0-9]+)*")
_UP_TO_DATE = re.compile(rf".*{_DATE.pattern}[^/]*")


def dated(data: Data, date: str) -> Data:
    """With `{date}` as 2026-03-31, and `{date:%Y/%m/%d}` spelt as it says."""
    in_query = _DATE.search(data.sql or "")
    if not data.train or not (in_query or all(map(_DATE.search, data.train))):
        raise UserError(
            "For retraining, data.train must hold {date}, as in logs/{date}/*.csv, or data.sql "
            "must, as in WHERE day = '{date}'."
        )
    day = datetime.date.fromisoformat(date)

    def spelt(match: re.Match[str]) -> str:
        return format(day, match[1] or "")

    queries = [data.sql, *(join.sql for join in data.joins.values())]
    for match in _DATE.finditer(" ".join(filter(None, queries))):
        if not _PLAIN_DATE.fullmatch(spelt(match)):
            raise UserError(
                f"data.sql: {match[0]} gives {spelt(match)!r}. A date there may have only letters "
                "and digits, with one of - / : . _ or a space between them."
            )
    train = [_DATE.sub(spelt, pattern) for pattern in data.train]
    joins = {
        name: dataclasses.replace(
            join,
            url=[_DATE.sub(spelt, url) for url in join.url or []],
            sql=join.sql and _DATE.sub(spelt, join.sql),
        )
        for name, join in data.joins.items()
    }
    query = data.sql and _DATE.sub(spelt, data.sql)
    return dataclasses.replace(data, train=train, sql=query, joins=joins)


def has_date(data: Data) -> bool:
    return any(map(_DATE.search, [*(data.train or []), data.sql or ""]))


def needs_lookups(config: Config) -> bool:
    """The current model may read some that the config has dropped."""
    registry = Registry(config.output)
    name = registry.current_name()
    bundle = Bundle.read(RunFolder(registry.folder(name)).model_url) if name else None
    return config.data.has_lookups or bool(bundle and bundle.settings().data.has_lookups)


def shifted(date: str, offset: int) -> str:
    return str(datetime.date.fromisoformat(date) + datetime.timedelta(offset))


def fetch(config: Config, date: str, get_spark: GetSpark | None) -> FileSet:
    """A day's rows as they are now, staged if they need to be.

    Raises MissingError if the day is not there yet, or is still being written.
    """
    data, marker = dated(config.data, date), config.retrain.checks.marker
    files = [] if is_table(data) else _finished_files(config.data, date, marker)
    if not is_staged(data):
        return FileSet(date, "train", files)
    from xdeepfm.pipelines.engine.spark import Engine
    from xdeepfm.pipelines.preprocess.inputs import hashed_rows

    assert get_spark and data.train
    registry, folder = Registry(config.output), staged.folder_for(config.output, date)
    current = registry.current_name()  # which will be scored on these rows too
    also = dict.fromkeys(filter(None, [data.time]), "data.time")
    if current:
        dataset = registry.dataset(current)
        also |= Encoder(dataset.features).columns() | dataset.data.lookup_columns()
    shared_file = storage.absolute(storage.join(config.output, layouts.REGISTRY.marker))
    try:
        with hashed_rows(config, get_spark, data, data.train, "train", also) as rows:
            written = rows.stage(Engine(get_spark(), config.storage, shared_file), folder)
    except MissingError as error:
        raise MissingError(f"The data for {date} is not there: {error}") from None
    return FileSet(date, "train", written.files(folder), staged=written)


def fetch_earlier(config: Config, date: str, get_spark: GetSpark | None) -> FileSet | None:
    """None if it is missing or cannot be read, which must not hold up the days after it."""
    try:
        return fetch(config, date, get_spark)
    except JobError:
        raise
    except UserError as error:
        leave_out(date, error)
        return None


def leave_out(date: str, error: UserError) -> None:
    log.warning("%s is left out. %s", date, error)


def fetched(output: str, data: Data, date: str, marker: str | None) -> FileSet:
    """The same with no Spark, for the stages that follow the check."""
    if not is_staged(data):
        return FileSet(date, "train", _finished_files(data, date, marker))
    folder = staged.folder_for(output, date)
    rows = StagedRows.read(folder)
    if rows is None:
        raise UserError(f"The rows for {date} are not in {folder}. Run `--stage check` again.")
    return FileSet(date, "train", rows.files(folder), staged=rows)


def source_stamp(data: Data, date: str) -> str | None:
    """Of a day's raw files and its query, which is quick to find. None for a table."""
    if is_table(data):
        return None
    own = dated(data, date)
    files = list_files(own.train or [], f"The data for {date}")
    return storage.fingerprint([stamp(files), own.sql])


def blamed(error: UserError, sets: Iterable[FileSet]) -> FileSet | None:
    """The day whose file an error names."""
    if isinstance(error, JobError):
        return None
    text = redact(str(error))
    return next((day for day in sets if any(redact(f.url) in text for f in day.files)), None)


def _finished_files(data: Data, date: str, marker: str | None) -> list[File]:
    """`data` still has `{date}` in it."""
    patterns = data.train or []
    files = list_files(dated(data, date).train or [], f"The data for {date}")
    cut = [match[0] for pattern in patterns if (match := _UP_TO_DATE.match(pattern))]
    day_paths = dated(dataclasses.replace(data, train=cut), date).train if cut else None
    if reason := why_unfinished(files, day_paths or [], marker):
        raise MissingError(f"The data for {date} is unfinished: {reason}.")
    return files
