"""Generates a Criteo-shaped log of any length, in which known effects decide the clicks.

Each file has its own seed, so the log does not depend on the number of processes.
"""

import functools
import mmap
import multiprocessing
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.csv
from rigs.criteo import COUNTS, IDS

# The tables of the `criteo_1tb` preset, with the five largest cut to 20 million values.
SIZES = dict(zip(IDS, [
    20_000_000, 39043, 17289, 7420, 20263, 3, 7120, 1543, 63, 20_000_000, 2953546, 403346, 10,
    2208, 11938, 155, 4, 976, 14, 20_000_000, 20_000_000, 20_000_000, 585935, 12972, 108, 36,
], strict=True))  # fmt: skip
OFTEN_MISSING = ("C12", "C18", "C24")
FILE_ROWS, BATCH_ROWS = 250_000, 25_000

# The planted effects on a click's log odds. In an interaction each value stands for 1 or -1.
BIAS = -1.5
ID_EFFECTS = {"C1": 0.25, "C2": 0.4, "C8": 0.4, "C13": 0.4, "C16": 0.4}  # standard deviations
COUNT_EFFECTS = {"I1": 0.4, "I5": -0.4}  # for each standard deviation of the count's logarithm
INTERACTIONS = {("C9", "C25"): 0.7, ("C9", "C25", "C19"): 0.7}
# Even a short log has all values of these columns in its training rows.
CHECKSUM_COLUMNS = ("C9", "C16", "C19", "C25", "C26")
_STARTS = dict(zip(IDS, np.cumsum([0, *SIZES.values()]).tolist(), strict=False))


class LogTotals(TypedDict):
    rows: int
    checksum: int
    distinct_ids: int
    files: int
    text_bytes: int
    stored_bytes: int


@dataclass
class Rows:
    table: pa.Table
    ranks: dict[str, np.ndarray]  # of the ids, from 0 for a column's most frequent
    log_odds: np.ndarray
    additive: np.ndarray  # the log odds without the interactions


def _mix(numbers: np.ndarray) -> np.ndarray:
    mixed = (numbers.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(32)
    return mixed * np.uint64(0xBF58476D1CE4E5B9)


def checksum(labels: np.ndarray, values: Iterable[np.ndarray]) -> int:
    """Adds up a hash of each row, so that a lost row and a doubled one do not cancel."""
    hashes = _mix(labels)
    for column in values:
        hashes = _mix(hashes ^ column.astype(np.uint64))
    return int((hashes >> np.uint64(32)).sum())


def _values(name: str, ranks: np.ndarray) -> np.ndarray:
    """Returns the numbers that the log spells in hexadecimal. No two ids have the same."""
    return (ranks.astype(np.uint32) + np.uint32(_STARTS[name] + 1)) * np.uint32(2654435761)


def _spelled(values: np.ndarray, is_present: np.ndarray | None) -> pa.Array:
    text = values.astype(">u4").tobytes().hex().encode()
    offsets = np.arange(0, len(text) + 1, 8, dtype=np.int32)
    validity = None if is_present is None else pa.array(is_present).buffers()[1]
    buffers = [validity, pa.py_buffer(offsets), pa.py_buffer(text)]
    return pa.Array.from_buffers(pa.string(), len(values), buffers)


@functools.cache
def _signs(name: str) -> np.ndarray:
    """Gives half of the rows each sign, so that an interaction has a mean of 0 in any column."""
    signs, balance = np.ones(SIZES[name]), 0.0
    for rank in range(SIZES[name]):
        signs[rank] = -1 if balance > 0 else 1
        balance += signs[rank] * np.log1p(1 / (rank + 1))
    return signs


def draw_rows(draw: np.random.Generator, count: int) -> Rows:
    """Draws log-normal counts, and ids that fall off as 1 / rank."""
    columns, ranks, additive = {}, {}, np.full(count, BIAS)
    for at, name in enumerate(COUNTS):
        normal = draw.standard_normal(count, np.float32)
        numbers = np.exp(at % 5 + 1 + 1.5 * normal).astype(np.int32)
        is_missing = draw.random(count, np.float32) < at % 4 / 8 if at % 4 else None
        columns[name] = pa.array(numbers, mask=is_missing)
        if name in COUNT_EFFECTS:
            additive += COUNT_EFFECTS[name] * (np.log1p(numbers) - at % 5 - 1) / 1.5
    for name, size in SIZES.items():
        own = np.exp(draw.random(count) * np.log(size + 1)).astype(np.int32).clip(1, size) - 1
        is_present = draw.random(count, np.float32) < 0.6 if name in OFTEN_MISSING else None
        values = _values(name, own)
        columns[name] = _spelled(values, is_present)
        ranks[name] = own if is_present is None else own[is_present]
        if name in ID_EFFECTS:
            additive += ID_EFFECTS[name] * 12**0.5 * (_mix(values) / 2**64 - 0.5)
    log_odds = additive.copy()
    for names, strength in INTERACTIONS.items():
        log_odds += strength * np.prod([_signs(name)[ranks[name]] for name in names], axis=0)
    labels = (draw.random(count) * (1 + np.exp(-log_odds)) < 1).astype(np.int8)
    return Rows(pa.table({"label": labels, **columns}), ranks, log_odds, additive)


def best_additive(rows: Rows) -> np.ndarray:
    """Returns the log odds of the best model with no interactions, fitted to these very rows.

    It is a logistic regression on the true additive effects, and on the interactions' signs.
    """
    names = sorted({name for names in INTERACTIONS for name in names})
    signs = [_signs(name)[rows.ranks[name]] for name in names]
    inputs = np.column_stack([np.ones(len(rows.additive)), rows.additive, *signs])
    labels, weights = rows.table["label"].to_numpy(), np.zeros(inputs.shape[1])
    for _ in range(8):  # Newton's method
        predicted = 1 / (1 + np.exp(-inputs @ weights))
        curvature = inputs.T * (predicted * (1 - predicted)) @ inputs
        weights += np.linalg.solve(curvature, inputs.T @ (labels - predicted))
    return inputs @ weights


def as_text(table: pa.Table) -> pa.Buffer:
    text = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    pyarrow.csv.write_csv(table, text, options)
    return text.getvalue()


@functools.cache
def _seen_ids() -> np.ndarray:
    """Returns a flag for each possible id, in memory that forked processes share."""
    return np.frombuffer(mmap.mmap(-1, sum(SIZES.values())), bool)


def _write_file(path: Path, seed: tuple[int, int], count: int) -> tuple[int, int]:
    """Returns the rows' checksum, and the size of their text."""
    draw, total, size = np.random.default_rng(seed), 0, 0
    with pa.CompressedOutputStream(str(path), "zstd") as file:
        for start in range(0, count, BATCH_ROWS):
            rows = draw_rows(draw, min(BATCH_ROWS, count - start))
            size += file.write(as_text(rows.table))
            values = (_values(name, rows.ranks[name]) for name in CHECKSUM_COLUMNS)
            total += checksum(rows.table["label"].to_numpy(), values)
            for name, ranks in rows.ranks.items():
                _seen_ids()[_STARTS[name] :][ranks] = True
    return total, size


def generate(folder: Path, rows: int, seed: int = 0) -> LogTotals:
    """Writes the log on all cores, as tab-separated text that is compressed with zstd."""
    folder.mkdir(parents=True, exist_ok=True)
    files = [
        (folder / f"part-{number:05}.tsv.zst", (seed, number), min(FILE_ROWS, rows - start))
        for number, start in enumerate(range(0, rows, FILE_ROWS))
    ]
    _seen_ids.cache_clear()
    seen, processes = _seen_ids(), min(len(files), len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("fork").Pool(processes) as pool:
        checksums, sizes = zip(*pool.starmap(_write_file, files, chunksize=1), strict=True)
    return {
        "rows": rows,
        "checksum": sum(checksums),
        "distinct_ids": int(np.count_nonzero(seen)),
        "files": len(files),
        "text_bytes": sum(sizes),
        "stored_bytes": sum(path.stat().st_size for path, _, _ in files),
    }
