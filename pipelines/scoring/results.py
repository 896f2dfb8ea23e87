"""The output of `predict`: the result file, Spark's result folder, and the summary of the rows."""

import contextlib
import csv
import ctypes
import io
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from xdeepfm.configs.errors import UserError
from xdeepfm.configs.schema import Config, Data
from xdeepfm.configs.tasks import PROBABILITY, output_names
from xdeepfm.pipelines import storage
from xdeepfm.pipelines.artifacts import owned
from xdeepfm.pipelines.artifacts.dataset import FieldInfo
from xdeepfm.pipelines.evaluation.quality.coverage import describe_gaps, gaps_at_scoring
from xdeepfm.pipelines.features.kinds.base import Counts
from xdeepfm.pipelines.readers.files import contains
from xdeepfm.pipelines.readers.records import Records
from xdeepfm.pipelines.storage import File, ownership

log = logging.getLogger(__name__)
MAX_EXAMPLES = 3
MAX_HEADER_BYTES = 2**20
INPUT_ROW = "input_row"  # the result column that numbers the input's rows from 1
FILTERED_OUT = "data.sql does not put it out"  # marks a row that has no score, but is not at fault
SUCCESS_MARKER = "_SUCCESS"
STAGING_FOLDER = "_next"  # Spark and Arrow skip names that start with an underscore
_COPY_THREADS = 16
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # from Linux's headers

WriteTable = Callable[[pa.Table], None]


def rejection_limit(data: Data, max_rejected: float | None) -> float:
    """Returns the share of rows that may be unreadable: `--max-rejected`, or else the model's."""
    return data.max_rejected if max_rejected is None else max_rejected


@dataclass
class ScoringSummary:
    """Counts the rows that were scored or rejected, and their unknown and missing values."""

    rows: int = 0
    rejected: int = 0
    filtered_out: int = 0  # by `data.sql`
    lines_by_file: Counter[str] = field(default_factory=Counter)
    examples: list[tuple[str, int, str]] = field(default_factory=list)  # file, line and reason
    position_unit: str = "line"  # what the examples' numbers count
    feature_counts: dict[str, Counts] = field(default_factory=dict)
    lookup_warnings: dict[str, str] = field(default_factory=dict)  # by cause

    @classmethod
    def of(cls, source: str, records: Records) -> "ScoringSummary":
        problems = records.problems
        rejected = sorted(row for row, reason in problems.items() if reason != FILTERED_OUT)
        return cls(
            rows=len(records),
            rejected=len(rejected),
            filtered_out=len(problems) - len(rejected),
            lines_by_file=Counter({source: records.line_count}),
            examples=[
                (source, 1 + int(records.lines[row]), problems[row])
                for row in rejected[:MAX_EXAMPLES]
            ],
        )

    def extend(self, later: "ScoringSummary") -> None:
        """Adds the summary of the rows that follow these in the input."""
        self.rows += later.rows
        self.rejected += later.rejected
        self.filtered_out += later.filtered_out
        self.examples += [
            (source, self.lines_by_file[source] + line, reason)
            for source, line, reason in later.examples
        ]
        del self.examples[MAX_EXAMPLES:]
        self.lines_by_file.update(later.lines_by_file)
        self.lookup_warnings |= later.lookup_warnings
        for name, counts in later.feature_counts.items():
            self.feature_counts.setdefault(name, Counts()).add(counts)

    def check_rejected(self, limit: float, consequence: str = "have no probability") -> None:
        """Raises UserError if the share of rejected rows is over the limit, and warns of fewer."""
        examples = "".join(
            f"\n  {source} {self.position_unit} {position}: {reason}"
            for source, position, reason in self.examples
        )
        if self.rejected > limit * self.rows:
            raise UserError(
                f"{self.rejected:,} of the {self.rows:,} rows cannot be read, and --max-rejected "
                f"allows a share of {limit:g}. For example:{examples}"
            )
        if self.rejected:
            log.warning(
                f"{self.rejected:,} rows cannot be read, and {consequence}. For example:{examples}"
            )

    def log_feature_coverage(self, fields: Mapping[str, FieldInfo]) -> None:
        """Logs the unknown values, and warns of features that are emptier than in training."""
        by_feature = self.feature_counts
        if unknown := +Counter({name: counts.unknown for name, counts in by_feature.items()}):
            largest = (f"{count:,} in {name}" for name, count in unknown.most_common(8))
            log.info("Unknown values: %s.", ", ".join(largest))
        gaps = gaps_at_scoring(fields, by_feature)
        for warning in [*self.lookup_warnings.values(), *describe_gaps(gaps, "in these rows")]:
            log.warning("%s", warning)
        empty = {name for name, counts in by_feature.items() if counts.missing >= counts.rows > 0}
        if empty := empty - {gap.feature for gap in gaps}:
            log.warning("No row has a value for %s.", ", ".join(map(repr, sorted(empty))))


def result_format(url: str) -> str:
    """Returns "csv" or "parquet", and raises UserError for any other extension."""
    name = url.lower().rstrip("/")
    if not name.endswith((".csv", ".parquet")):
        raise UserError(f"The result, {url}, must end in .csv or .parquet.")
    return name.rsplit(".", 1)[1]


def refuse_overwriting_input(result: str, input_files: Sequence[File]) -> None:
    if any(contains(result, file) for file in input_files):
        raise UserError(f"{result} is also the input. Choose another name for the result.")


def refuse_overwriting_other_file(url: str, config: Config) -> None:
    """Raises UserError if the URL holds anything but an empty file or an earlier result."""
    if storage.exists(url) and not _is_replaceable(url, config):
        raise UserError(
            f"{url} is there already, and is not an earlier result. Move it, or choose another "
            "name."
        )


def _is_replaceable(url: str, config: Config) -> bool:
    """Recognises a result by its last columns: this model's predictions, or a probability.

    A `score` may follow them only if this model writes one. Otherwise it may be the user's own.
    """
    if not storage.is_file(url):
        return False
    if storage.size(url) == 0:
        return True
    with storage.open_file(url) as file:
        if result_format(url) == "csv":
            header = file.readline(MAX_HEADER_BYTES).decode(errors="replace")
            names = header.rstrip("\r\n").split(",")
        else:
            try:
                names = pq.read_schema(file).names
            except pa.ArrowInvalid:
                return False
    endings = [[PROBABILITY], [PROBABILITY, *config.tasks], output_names(config)]
    return any(names[-len(ending) :] == ending for ending in endings)


def result_schema(config: Config, with_input_row: bool = False) -> pa.Schema:
    fields = [(INPUT_ROW, pa.int64())] if with_input_row else []
    fields += [(name, pa.string()) for name in config.data.ids]
    fields += [(name, pa.float64()) for name in output_names(config)]
    return pa.schema(fields)


@contextlib.contextmanager
def result_writer(url: str, schema: pa.Schema) -> Iterator[WriteTable]:
    """Yields a function that appends rows. The file appears only if the block succeeds."""
    with storage.create(url) as file:
        if result_format(url) == "parquet":
            with pq.ParquetWriter(file, schema) as writer:
                yield writer.write_table
            return

        # Arrow's CSV writer either quotes every string or refuses those that need quotes.
        def write(table: pa.Table) -> None:
            text = io.StringIO()
            columns = (_escape_formulas(column).to_pylist() for column in table.columns)
            csv.writer(text, lineterminator="\n").writerows(zip(*columns, strict=True))
            file.write(text.getvalue().encode())

        write(pa.table([[name] for name in schema.names], schema.names))
        yield write


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Puts an apostrophe before each id that a spreadsheet would run as a formula."""
    if not pa.types.is_string(column.type):
        return column
    is_formula = pc.and_not(
        pc.match_substring_regex(column, r"^[=+\-@\t\r]"),
        pc.match_substring_regex(column, r"^[+-][0-9.]+$"),
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)


class ResultFolder:
    """The folder of files that `predict --spark` writes.

    At whatever moment a job is killed, a folder that has `_SUCCESS` holds exactly one complete
    result. An earlier result is removed only once the new one is complete.
    """

    def __init__(self, url: str) -> None:
        self.url, self._staging = url, storage.join(url, STAGING_FOLDER)
        self.write_url = url  # the folder to which the job's tasks write

    def refuse_other_files(self) -> None:
        """Raises UserError if the folder has files that its readers would mistake for scores."""
        layout = owned.SPARK_RESULT
        others = [
            name
            for name in storage.names(self.url)
            if layout.signature(name) is None and layout.folder(name) is None
        ]
        if others or storage.is_file(self.url):
            raise UserError(
                f"{self.url} holds something other than a Spark result. Choose another name."
            )

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Prepares `write_url` for a job's files, and removes them if the input is refused."""
        existed = storage.exists(self.url)
        if not _is_complete(self.url) and (names := self._complete_staged_files()):
            self._copy_staged_files(names)  # finishes a replacement that was interrupted
        self.write_url = self._staging if _is_complete(self.url) else self.url
        for leftovers in filter(None, [self._staging, self._swap_path()]):
            _remove_result(leftovers)
        ownership.remove(self.write_url, owned.SPARK_RESULT)
        try:
            yield
        except UserError:
            ownership.remove(self.write_url, owned.SPARK_RESULT)
            storage.remove_empty_folder(self._staging if existed else self.url)
            raise

    def publish(self, names: Sequence[str]) -> None:
        """Makes the named files in `write_url` the folder's result."""
        if self.write_url == self.url:
            storage.write_text(storage.join(self.url, SUCCESS_MARKER), "")
            return
        self.refuse_other_files()
        present = set(storage.names(self.url))
        if len(names) == 1 and present == {SUCCESS_MARKER, STAGING_FOLDER, *names}:
            self._copy_staged_file(names[0])  # every store replaces a single file atomically
        else:
            storage.write_text(storage.join(self._staging, SUCCESS_MARKER), "\n".join(names))
            if not self._swap_with_staging():
                self._copy_staged_files(names)
        _remove_result(self._staging)

    def _complete_staged_files(self) -> list[str]:
        if not _is_complete(self._staging):
            return []
        listed = storage.read_bytes(storage.join(self._staging, SUCCESS_MARKER)).decode().split()
        return listed if set(listed) <= set(storage.names(self._staging)) else []

    def _swap_with_staging(self) -> bool:
        """Swaps the two folders atomically. Returns False if the file system cannot."""
        swap_path = self._swap_path()
        if swap_path is None:
            return False
        folder = os.path.realpath(self.url)
        try:
            shutil.copymode(folder, self._staging)
            os.rename(self._staging, swap_path)
        except OSError:  # the folder is a mount point, or its parent is not writable
            return False
        if not _exchange_paths(swap_path, folder):
            os.rename(swap_path, self._staging)
            return False
        _remove_result(swap_path)
        return True

    def _copy_staged_files(self, names: Sequence[str]) -> None:
        """Leaves the staged files in place, so that a later job can repeat an interrupted copy."""
        storage.remove_file(storage.join(self.url, SUCCESS_MARKER))
        with ThreadPoolExecutor(_COPY_THREADS) as pool:
            list(pool.map(self._copy_staged_file, names))
        kept = set(names)
        ownership.remove(
            self.url,
            owned.SPARK_RESULT,
            lambda path: path in kept or path.startswith(STAGING_FOLDER),
        )
        storage.write_text(storage.join(self.url, SUCCESS_MARKER), "")

    def _copy_staged_file(self, name: str) -> None:
        with (
            storage.open_file(storage.join(self._staging, name)) as staged,
            storage.create(storage.join(self.url, name)) as file,
        ):
            shutil.copyfileobj(staged, file)

    def _swap_path(self) -> str | None:
        """Returns the hidden path beside a local folder from which it is swapped."""
        if storage.local_path(self.url) is None:
            return None
        parent, name = os.path.split(os.path.realpath(self.url))
        return os.path.join(parent, f".xdeepfm-next-{name}")


def _is_complete(url: str) -> bool:
    return storage.exists(storage.join(url, SUCCESS_MARKER))


def _remove_result(url: str) -> None:
    """Removes the marker first, so that a partly removed result never looks complete."""
    if _is_complete(url):
        storage.remove_file(storage.join(url, SUCCESS_MARKER))
    ownership.remove(url, owned.SPARK_RESULT)
    storage.remove_empty_folder(url)


def _exchange_paths(first: str, second: str) -> bool:
    """Calls Linux's `renameat2`, which Python does not wrap. Returns False elsewhere and on NFS."""
    with contextlib.suppress(AttributeError):
        paths = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second)
        return bool(ctypes.CDLL(None).renameat2(*paths, _RENAME_EXCHANGE) == 0)
    return False
