"""Finds each period's rows: fills in `{date}`, checks that they are there, and runs the query."""

import contextlib
import dataclasses
import datetime
import logging
import posixpath
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from xdeepfm.configs.durations import duration
from xdeepfm.configs.errors import JobError, UserError
from xdeepfm.configs.periods import HOUR, Periods, start_of
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.secrets import redact
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.artifacts.run import RunFolder
from xdeepfm.pipelines.artifacts.staged import StagedRows, staged_folder
from xdeepfm.pipelines.artifacts.versions import Day, Registry
from xdeepfm.pipelines.engine.choice import GetSpark, spark_engine
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.readers.arrival import why_unfinished
from xdeepfm.pipelines.readers.files import MissingError, list_files, stamp
from xdeepfm.pipelines.sources import time_bounds
from xdeepfm.pipelines.sources.raw_rows import FileSet, has_times_within, is_staged, is_table
from xdeepfm.pipelines.storage import File

if TYPE_CHECKING:
    from xdeepfm.pipelines.engine.spark import SparkEngine

log = logging.getLogger(__name__)
_PLACEHOLDER = re.compile(r"\{date(?::([^}]*))?\}")
_SAFE_IN_SQL = re.compile(r"[A-Za-z0-9]+([-/:._ ][A-Za-z0-9]+)*")
_PERIOD_PATH = re.compile(rf".*{_PLACEHOLDER.pattern}[^/]*")  # up to the period's own folder


def hours_of(config: Config) -> int:
    return config.retrain.periods.length // HOUR


def has_date(data: Data) -> bool:
    return any(map(_PLACEHOLDER.search, [*(data.train or []), data.sql or ""]))


def has_date_in_query(data: Data) -> bool:
    return _PLACEHOLDER.search(data.sql or "") is not None


def _filled(text: str, period: str) -> str:
    start = datetime.datetime.fromisoformat(period)
    return _PLACEHOLDER.sub(lambda found: format(start, found[1] or "%Y-%m-%d"), text)


def _hours_in(period: str, hours: int) -> list[str]:
    return [Periods(HOUR).shift(period, hour) for hour in range(hours)]


def with_date(data: Data, date: str) -> Data:
    """Returns `data` with a period's start in place of each `{date}` or `{date:FORMAT}`."""
    if not data.train or not (has_date_in_query(data) or all(map(_PLACEHOLDER.search, data.train))):
        raise UserError(
            "For retraining, data.train must hold {date}, as in logs/{date}/*.csv, or data.sql "
            "must, as in WHERE day = '{date}'."
        )
    queries = [data.sql, *(join.sql for join in data.joins.values())]
    for placeholder in _PLACEHOLDER.finditer(" ".join(filter(None, queries))):
        if not _SAFE_IN_SQL.fullmatch(text := _filled(placeholder[0], date)):
            raise UserError(
                f"data.sql: {placeholder[0]} gives {text!r}. A date there may have only letters "
                "and digits, with one of - / : . _ or a space between them."
            )
    joins = {
        name: dataclasses.replace(
            join,
            url=[_filled(url, date) for url in join.url or []],
            sql=join.sql and _filled(join.sql, date),
        )
        for name, join in data.joins.items()
    }
    train, sql = [_filled(each, date) for each in data.train], data.sql and _filled(data.sql, date)
    return dataclasses.replace(data, train=train, sql=sql, joins=joins)


def tells_apart(data: Data, hours: int) -> bool:
    """Returns whether the paths, or the query, differ between all of a day's periods."""
    periods = _hours_in("2026-03-31", 24)[::hours]

    def differs(text: str) -> bool:
        return len({_filled(text, period) for period in periods}) == len(periods)

    return differs(data.sql or "") or all(map(differs, data.train or []))


def period_data(data: Data, period: str, hours: int) -> Data:
    """Returns `with_date`, but with a path for each of the period's hours that has one of its own.

    Raises MissingError if a pattern names several hours, and none of them has any files.
    """
    dated = with_date(data, period)
    paths = [path for pattern in data.train or [] for path in _paths(pattern, period, hours)]
    if len(paths) > len(data.train or []) and not data.in_catalog:
        paths = [path for each in data.train or [] for path in _listed(each, period, hours)]
    return dataclasses.replace(dated, train=paths)


def period_files(data: Data, period: str, hours: int) -> list[File]:
    """Lists a period's files, whether or not more are to come, or raises MissingError."""
    listings = [_listed(pattern, period, hours).values() for pattern in data.train or []]
    return list({file.url: file for own in listings for files in own for file in files}.values())


def _paths(pattern: str, period: str, hours: int) -> list[str]:
    return list(dict.fromkeys(_filled(pattern, hour) for hour in _hours_in(period, hours)))


def _listed(pattern: str, period: str, hours: int) -> dict[str, list[File]]:
    """Returns the files of each of a pattern's paths. An hour with no rows need have no folder."""
    found, errors = {}, []
    for path in _paths(pattern, period, hours):
        try:
            found[path] = list_files([path], f"The data for {period}")
        except MissingError as error:
            if "is unfinished" in str(error):
                raise
            errors.append(error)
    if not found:
        raise errors[0]
    return found


def needs_lookups(data: Data, registry: Registry) -> bool:
    """Returns whether the config has lookups, or the current model has some that it has dropped."""
    name = registry.current_name()
    bundle = Bundle.read(RunFolder(registry.folder(name)).model_url) if name else None
    return data.has_lookups or bool(bundle and bundle.settings().data.has_lookups)


def staging_engine(config: Config, get_spark: GetSpark | None) -> "SparkEngine":
    assert get_spark is not None
    shared_file = storage.absolute(storage.join(config.output, owned.REGISTRY.marker))
    return spark_engine(config, get_spark, shared_file)


def fetch(
    config: Config,
    date: str,
    get_spark: GetSpark | None,
    hours: int | None = None,
    known: str | None = None,
) -> FileSet:
    """Returns a period's rows as they are now. Rows from a query or a table are staged as files.

    Rows that still have the fingerprint `known` are not staged. Raises MissingError if the period
    has not arrived, or is still being written.
    """
    template, hours = config.data, hours or hours_of(config)
    with_date(template, date)
    if not is_table(template):
        files = period_files(template, date, hours)
        if stamp(files) == known:
            return FileSet(date, "train", files)
        _require_finished(template, date, hours, files, config.retrain.checks.marker)
        if not is_staged(template):
            return with_possible_times(template, FileSet(date, "train", files), hours)
    from xdeepfm.pipelines.preprocess.inputs import hashed_rows

    registry, folder = Registry(config.output), staged_folder(config.output, date)
    extra_columns = dict.fromkeys(filter(None, [template.time]), "data.time")
    if current := registry.current_name():  # it will be scored on these rows too
        dataset = registry.dataset(current)
        extra_columns |= Encoder(dataset.features).columns() | dataset.data.lookup_columns()
    try:
        data = period_data(template, date, hours)
        assert get_spark and data.train
        with hashed_rows(config, get_spark, data, data.train, "train", extra_columns) as rows:
            written = rows.described
            if written.fingerprint != known:
                written = rows.stage(staging_engine(config, get_spark), folder)
    except MissingError as error:
        raise MissingError(f"The data for {date} is not there: {error}") from None
    staged = FileSet(date, "train", written.files(folder), staged=written)
    return with_possible_times(template, staged, hours)


def with_possible_times(data: Data, files: FileSet, hours: int) -> FileSet:
    """Returns a period's files with the times that their rows can have, under a split by time.

    Times that have nothing to do with the period, such as seconds since a log began, get no bounds.
    """
    start = start_of(files.name)
    end = start + hours * HOUR
    possible = time_bounds.possible_times(end, start, end, duration(data.backfill))
    if data.effective_split.by != "time" or not has_times_within(data, files, possible):
        return files
    return dataclasses.replace(files, possible_times=possible)


def warn_left_out(date: str, error: UserError) -> None:
    log.warning("%s is left out. %s", date, error)


def staged_files(output: str, data: Data, period: str, hours: int, name: str) -> FileSet | None:
    """Returns the rows that are staged under a name, if there are any. This needs no Spark."""
    folder = staged_folder(output, name)
    rows = StagedRows.read(folder)
    if rows is None:
        return None
    files = FileSet(period, "train", rows.files(folder), staged=rows)
    return with_possible_times(data, files, hours)


def source_fingerprint(data: Data, date: str, hours: int) -> str | None:
    """Fingerprints a period's raw files and query without reading them. A table gives None."""
    if is_table(data):
        return None
    return storage.fingerprint([stamp(period_files(data, date, hours)), with_date(data, date).sql])


def has_new_files(data: Data, day: Day) -> bool:
    """Returns whether a period's raw files or query are known to have changed since its check."""
    with contextlib.suppress(MissingError):
        return day.source not in (None, source_fingerprint(data, day.date, day.hours))
    return False


def is_known_empty(config: Config, period: str) -> bool:
    """Returns whether the log has gone past a period that has no files, or has marked it whole."""
    data, marker, hours = config.data, config.retrain.checks.marker, hours_of(config)
    if is_table(data) or has_files(data, period, hours):
        return False
    folders = _folders(data, period, hours)
    if marker and any(storage.exists(storage.join(folder, marker)) for folder in folders[-1:]):
        return True
    return has_files(data, config.retrain.periods.shift(period, 1), hours)


def has_files(data: Data, period: str, hours: int) -> bool:
    try:
        return bool(period_files(data, period, hours))
    except MissingError:
        return False


def day_named_in(error: UserError, days: Iterable[FileSet]) -> FileSet | None:
    """Returns the set that has a file which the error names, unless it is the job that failed."""
    if isinstance(error, JobError):
        return None
    message = redact(str(error))
    return next((day for day in days if any(redact(f.url) in message for f in day.files)), None)


def _folders(data: Data, period: str, hours: int) -> list[str]:
    """Returns the period's paths, each cut after the last name that has the date."""
    cut = [match[0] for pattern in data.train or [] if (match := _PERIOD_PATH.match(pattern))]
    return [path for pattern in cut for path in _paths(pattern, period, hours)]


def _require_finished(
    data: Data, period: str, hours: int, files: list[File], marker: str | None
) -> None:
    folders, following = _folders(data, period, hours), Periods(HOUR).shift(period, hours)
    spans_hours = len(folders) > len(_folders(data, period, 1))
    parents = {posixpath.dirname(folder) for folder in folders}
    if spans_hours and hours == 24:
        next_parents = {posixpath.dirname(folder) for folder in _folders(data, following, hours)}
        if not parents & next_parents:  # the hours lie in a folder of the day's own
            folders, spans_hours = sorted(parents), False
    reason = why_unfinished(files, folders, marker)
    if marker and spans_hours and not reason:
        last = Periods(HOUR).shift(following, -1)
        is_marked = any(storage.exists(storage.join(f, marker)) for f in _folders(data, last, 1))
        if not (is_marked or has_files(data, last, 1) or has_files(data, following, hours)):
            reason = f"its last hour, {last}, has not arrived"
    if reason:
        raise MissingError(f"The data for {period} is unfinished: {reason}.")
