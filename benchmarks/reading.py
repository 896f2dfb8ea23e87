"""Times the text readers against pyarrow's own, for the same columns, on one thread."""

import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.json
from harness import hardware, verdict
from rigs.criteo import criteo_shaped

from xdeepfm.configs.schema import Data
from xdeepfm.pipelines import readers
from xdeepfm.pipelines.readers.files import list_files
from xdeepfm.pipelines.readers.records import ColumnRequest

WIDE_ROWS, NARROW_ROWS, JSON_ROWS = 280_000, 3_300_000, 30_000  # each CSV file has two splits
BAD_ROWS, REPEATS = 20, 9
# The most that a ratio may be. pyarrow does less with JSON: it does not keep a number's digits.
CSV_TARGET, JSON_TARGET = 1.2, 1.31


def narrow(rows: int) -> pa.Table:
    draw = np.random.default_rng(0)
    return pa.table(
        {
            "label": draw.integers(0, 2, rows),
            "user": draw.integers(0, 10**7, rows),
            "item": draw.integers(0, 10**5, rows),
            "price": draw.integers(0, 10**4, rows) / 100,
        }
    )


def as_csv(table: pa.Table, quoting: str) -> bytes:
    rows = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style=quoting)
    pyarrow.csv.write_csv(table, rows, options)
    return ",".join(table.column_names).encode() + b"\n" + rows.getvalue().to_pybytes()


def with_bad_rows(content: bytes) -> bytes:
    """Cuts some rows short, which pyarrow can be told to skip."""
    lines = content.split(b"\n")
    for at in np.linspace(100, len(lines) - 100, BAD_ROWS, dtype=int):
        lines[at] = lines[at][:30]
    return b"\n".join(lines)


def as_json(table: pa.Table) -> bytes:
    return table.to_pandas().to_json(orient="records", lines=True).encode()


def read_ours(path: Path, names: list[str]) -> int:
    data = Data(format=str(readers.format_of(str(path))))
    wanted = ColumnRequest(dict.fromkeys(names, "the benchmark"), data.label)
    (file,) = list_files([str(path)], "the benchmark")
    return sum(
        len(records) - len(records.problems)
        for file_split in readers.file_splits(file, data)
        for records in readers.read(file_split, data, wanted)
    )


def read_arrow(path: Path, names: list[str]) -> int:
    if path.suffix == ".jsonl":  # pyarrow refuses to read a JSON number as text
        return len(pyarrow.json.read_json(path, pyarrow.json.ReadOptions(use_threads=False)))
    table = pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(use_threads=False),
        pyarrow.csv.ParseOptions(invalid_row_handler=lambda _: "skip"),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    return len(table)


def time_ratio(path: Path, names: list[str]) -> float:
    """Returns the median ratio of CPU times. The readers take turns, so load slows both."""
    ratios = []
    for _ in range(REPEATS):
        start = time.process_time()
        our_rows = read_ours(path, names)
        middle = time.process_time()
        arrow_rows = read_arrow(path, names)
        ratios.append((middle - start) / (time.process_time() - middle))
        if our_rows != arrow_rows:
            sys.exit(f"We read {our_rows:,} rows, and pyarrow read {arrow_rows:,}.")
    return statistics.median(ratios)


def main() -> None:
    pa.set_cpu_count(1)
    pa.set_io_thread_count(1)
    print(hardware(), flush=True)
    wide, thin = criteo_shaped(0, WIDE_ROWS), narrow(NARROW_ROWS)
    plain = as_csv(wide, "none")
    cases = [  # each with its target, if it has one
        ("Plain CSV, 40 columns", "csv", wide, plain, CSV_TARGET),
        ("Plain CSV, 4 columns", "csv", thin, as_csv(thin, "none"), CSV_TARGET),
        ("CSV with CRLF line ends", "csv", wide, plain.replace(b"\n", b"\r\n"), None),
        ("Quoted CSV", "csv", wide, as_csv(wide, "needed"), None),
        (f"CSV with {BAD_ROWS} bad rows", "csv", wide, with_bad_rows(plain), None),
        ("JSON Lines", "jsonl", wide, as_json(wide[:JSON_ROWS]), JSON_TARGET),
    ]
    verdicts = []
    with tempfile.TemporaryDirectory() as folder:
        for name, suffix, table, content, target in cases:
            path = Path(folder) / f"rows.{suffix}"
            path.write_bytes(content)
            ratio = time_ratio(path, table.column_names)
            if target:
                verdicts.append(
                    verdict(f"{name}, time, as a multiple of pyarrow's", ratio, most=target)
                )
            else:
                print(f"{name}, time over pyarrow's: {ratio:.3g}", flush=True)
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
