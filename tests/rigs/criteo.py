"""Generates logs with the columns and the id cardinalities of Criteo's."""

import json
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

COUNTS, IDS = [f"I{n}" for n in range(1, 14)], [f"C{n}" for n in range(1, 27)]
# The number of distinct values in each id column of Criteo's Kaggle set.
CARDINALITIES = [
    1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194,
    27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572,
]  # fmt: skip
RUN = 250_000  # rows that are generated at once


def _hexadecimal(numbers: np.ndarray, missing: np.ndarray | None = None) -> pa.Array:
    scrambled = (numbers.astype(np.uint64) * np.uint64(2654435761)).astype(">u4")
    return pa.array(np.frombuffer(scrambled.tobytes().hex().encode(), "S8"), mask=missing).cast(
        pa.string()
    )


def criteo_shaped(start: int, rows: int) -> pa.Table:
    """Ids fall off as 1 / rank, and one value fills half of C1."""
    draw = np.random.default_rng(start)
    columns = {"label": pa.array((draw.random(rows) < 0.26).astype(np.int8))}
    for at, name in enumerate(COUNTS):
        columns[name] = pa.array(
            draw.lognormal(at % 5, 1.8, rows).astype(int), mask=draw.random(rows) < at % 4 / 8
        )
    for at, (name, size) in enumerate(zip(IDS, CARDINALITIES, strict=True)):
        ranks = ((size + 1) ** draw.random(rows)).astype(int) * (at > 0 or draw.random(rows) < 0.5)
        columns[name] = _hexadecimal(
            ranks + at * 2**24, draw.random(rows) < (0.4 if at % 6 == 5 else 0)
        )
    return pa.table(columns)


def all_distinct(start: int, rows: int) -> pa.Table:
    numbers = np.arange(start, start + rows)
    return pa.table({"label": numbers % 3 // 2, "C1": _hexadecimal(numbers)})


def write_log(path: Path, rows: int, make: Callable[[int, int], pa.Table]) -> Path:
    with path.open("wb") as file:
        for start in range(0, rows, RUN):
            options = pyarrow.csv.WriteOptions(include_header=not start, quoting_style="none")
            pyarrow.csv.write_csv(make(start, min(RUN, rows - start)), file, options)
    return path


def small_criteo(folder: Path, rows: int, batch_size: int) -> Path:
    """Its tables have 3 to 1,002 rows."""
    tree = {
        "base": "criteo_1tb",
        "output": str(folder / "run"),
        "data": {
            "train": str(write_log(folder / "log.csv", rows, criteo_shaped)),
            "separator": ",",
        },
        "features": {
            name: {"max_size": [1000, 1, 40, 9, 300][at % 5]} for at, name in enumerate(IDS)
        },
        "dataset": {"url": str(folder / "dataset")},
        "train": {"batch_size": batch_size},
    }
    (folder / "small.yaml").write_text(json.dumps(tree))
    return folder / "small.yaml"
