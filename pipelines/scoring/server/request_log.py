"""The process that writes a sample of the requests as Parquet, with a row for each row scored.

A file can be read as a log is. So a column has one type whatever the clients sent: numbers for a
column that the model reads only as numbers, lists for lists, and text for the rest.
"""

import contextlib
import json
import logging
import socket
import time
import uuid
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xdeepfm.configs.durations import SECOND
from xdeepfm.configs.errors import UserError
from xdeepfm.configs.tasks import PROBABILITY, SCORE
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import served_columns as served
from xdeepfm.pipelines.features.cells import as_strings, is_list
from xdeepfm.pipelines.lookups.columns import NO_TIME, ParsedColumns
from xdeepfm.pipelines.readers.in_memory import columns_of, from_values
from xdeepfm.pipelines.readers.records import Problems, Records, joined_words
from xdeepfm.pipelines.scoring.server.limits import parse_body
from xdeepfm.pipelines.scoring.server.samples import Sample, SampleQueue
from xdeepfm.pipelines.scoring.server.served_model import ModelDescription
from xdeepfm.pipelines.scoring.server.statistics import Recorder
from xdeepfm.pipelines.scoring.server.supervisor import STARTED, tell

log = logging.getLogger(__name__)
# A file is written when it reaches any of these. A request that exceeds one alone is dropped.
FILE_SECONDS, FILE_CELLS, FILE_BYTES = 60, 4_000_000, 2**26
_TIME = pa.timestamp("us", "UTC")
Cells = dict[str, list[Any]]  # by column


def write(
    url: str, queue: SampleQueue, recorder: Recorder, channel: socket.socket, is_restart: bool
) -> None:
    if not is_restart:
        probe = storage.join(url, f".xdeepfm-{uuid.uuid4().hex}")
        storage.write_text(probe, "")
        storage.remove_file(probe)
    recorder.start()
    tell(channel, STARTED)
    writer = RequestLog(url, recorder)
    for batch in queue.batches(channel, drains=True):
        for sample in batch:
            writer.add(sample)
        writer.flush(older_than=FILE_SECONDS)
    writer.flush()


class _File:
    """The rows that wait for one file. They have one version, and lie within one hour."""

    def __init__(self, model: ModelDescription) -> None:
        self.model, self.opened = model, time.monotonic()
        self.cells: Cells = {}
        self.requests = self.rows = self.bytes = 0
        # A column that the model does not read keeps its first spelling.
        self._spellings = {joined_words(name): name for name in filter(None, [model.data.time])}

    def has_room(self, cells: Cells, rows: int, size: int) -> bool:
        columns = len(self.cells.keys() | cells.keys())
        return columns * (self.rows + rows) <= FILE_CELLS and self.bytes + size <= FILE_BYTES

    def add(self, cells: Cells, rows: int, size: int) -> None:
        cells = {self._spelling(name): column for name, column in cells.items()}
        for name in cells:
            if name not in self.cells:
                self.cells[name] = [None] * self.rows
        for name, column in self.cells.items():
            column += cells.get(name) or [None] * rows
        self.requests += 1
        self.rows += rows
        self.bytes += size

    def _spelling(self, name: str) -> str:
        if name in self.model.columns or name.startswith(served.PREFIX):
            return name
        return self._spellings.setdefault(joined_words(name), name)


class RequestLog:
    def __init__(self, url: str, recorder: Recorder) -> None:
        self._url, self._recorder = url, recorder
        self._files: dict[tuple[str, str], _File] = {}  # by version and folder
        self._is_failing = False

    def add(self, sample: Sample) -> None:
        request = parse_body(sample.body)
        rows = len(sample.scored.predictions[PROBABILITY])
        repeated = len(json.dumps(request.get("context"))) + sum(
            column.nbytes for column in sample.scored.looked_up.values() if len(column) < rows
        )
        size = sample.size() + rows * repeated
        cells = None
        with contextlib.suppress(UserError):  # a row spells a column that is not read in two ways
            cells = _cells_of(sample, request, rows) if size <= FILE_BYTES else None
        if cells is None or not _File(sample.model).has_room(cells, rows, size):
            self._recorder.count("log_requests", "dropped")
            return
        hour = datetime.fromtimestamp(sample.time // SECOND, UTC)
        key = sample.model.version, f"{hour:%Y-%m-%d/%H}"
        if key in self._files and not self._files[key].has_room(cells, rows, size):
            self._write(key)
        if key not in self._files and len(self._files) > 1:  # two are open while workers switch
            self._write(next(iter(self._files)))
        self._files.setdefault(key, _File(sample.model)).add(cells, rows, size)

    def flush(self, older_than: float = 0) -> None:
        for key, file in list(self._files.items()):
            if time.monotonic() - file.opened >= older_than:
                self._write(key)

    def _write(self, key: tuple[str, str]) -> None:
        file, (_, folder) = self._files.pop(key), key
        name = f"requests-{file.cells[served.TIME][0]}-{uuid.uuid4().hex[:8]}.parquet"
        try:
            with storage.create(storage.join(self._url, folder, name)) as output:
                pq.write_table(_table_of(file.cells, file.model), output, compression="zstd")
        except (UserError, OSError) as error:
            if not self._is_failing:
                log.warning("Requests are not being logged. %s", error)
            self._is_failing = True
            self._recorder.count("log_requests", "failed", by=file.requests)
        else:
            self._is_failing = False
            self._recorder.count("log_requests", "written", by=file.requests)
            self._recorder.count("log_rows", by=file.rows)


def _cells_of(sample: Sample, request: dict[str, Any], rows: int) -> Cells | None:
    """Returns a request's rows by column, or None if they have too many cells."""
    scored, wanted = sample.scored, sample.model.columns
    ranks: list[int | None] = [None] * rows
    for rank, candidate in enumerate([] if scored.best is None else scored.best.tolist(), 1):
        ranks[candidate] = rank
    cells: Cells = {
        served.REQUEST: [sample.request_id] * rows,
        served.ROW: list(range(rows)),
        served.RANK: ranks,
        served.TIME: [sample.time] * rows,
        served.VERSION: [sample.model.version] * rows,
    }
    predictions = scored.predictions | ({} if scored.scores is None else {SCORE: scored.scores})
    cells |= {served.column_for(name): values.tolist() for name, values in predictions.items()}
    for name, column in scored.looked_up.items():
        cells[name] = column.to_pylist() * (rows // len(column))

    nested = [name for name in wanted if "." in name]
    own = request["rows" if scored.best is None else "candidates"]
    sources = [columns_of(each, "", nested, wanted) for each in (own, [request.get("context", {})])]
    if sum(len(source.names) for source in sources) * rows > FILE_CELLS:
        return None
    taken = set(map(joined_words, [*cells, *wanted]))  # the model's columns keep its spelling
    for source in sources:
        assert source.values is not None
        unread = {joined_words(name): name for name in source.names if _can_be_stored(name)}
        names = [*filter(source.find, wanted), *(unread[key] for key in unread if key not in taken)]
        for name in names:
            if name not in cells:
                cells[name] = source.values(name) * (rows // source.count)
    for name in nested:  # which every row has left null
        cells.setdefault(name, [None] * rows)
    return cells


def _can_be_stored(name: str) -> bool:
    return (
        name.isprintable() and 0 < len(name) <= 200 and not name.lower().startswith(served.PREFIX)
    )


def _table_of(cells: Cells, model: ModelDescription) -> pa.Table:
    types = {served.ROW: pa.int32(), served.RANK: pa.int32(), served.TIME: _TIME}
    columns = {
        name: pa.array(values, types.get(name))
        if name.startswith(served.PREFIX) and name not in model.columns
        else _column_of(name, values, model)
        for name, values in cells.items()
    }
    if model.fills_time:  # the lookups were made as of the request, unless a row gave its time
        times = columns[served.TIME]
        records = Records(columns, np.arange(len(times)), 0)
        with contextlib.suppress(UserError):
            given = ParsedColumns(records, model.data).times()
            times = pc.coalesce(pa.array(given, _TIME, mask=given == NO_TIME), times)
        columns[str(model.data.time)] = times
    return pa.table(columns)


def _column_of(name: str, cells: list[Any], model: ModelDescription) -> pa.Array:
    problems = Problems()
    column = from_values(name, cells, problems)
    is_object = pa.types.is_map(column.type) and name not in model.columns
    if problems or is_object or pa.types.is_union(column.type):  # a feature reads such text too
        printed = [json.dumps(c, default=str) if isinstance(c, list | dict) else c for c in cells]
        column = from_values(name, printed, Problems())
    if is_list(column):
        return column
    is_numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    if name in model.numbers and (is_numeric or column.null_count == len(column)):
        return column.cast(pa.float64(), safe=False)
    return as_strings(column, name)
