"""What a version adds when 1% of the table rows are touched. Usage: publishing.py [ROWS [WIDTH]]

Two periods are retrained. The first has each id once, which fills the tables. The second repeats
0.8% of those ids, and also learns the first one's held-out rows, whose ids are new.
"""

import gc
import logging
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from harness import Verdict, hardware, verdict

import xdeepfm
from xdeepfm.pipelines.artifacts import chains
from xdeepfm.pipelines.artifacts.bundle import find_bundle
from xdeepfm.pipelines.artifacts.copying import copy_model
from xdeepfm.pipelines.artifacts.versions import Registry

FEATURES = [f"id{number}" for number in range(20)]
DATES = ["2026-03-01", "2026-03-02"]
HELD_OUT, REPEATED = 0.002, 0.008  # as shares of the table rows
SECOND_PERIOD = 0.14  # as a share of the first one's rows. With fewer, older rows are replayed too
MEASURED_FROM = 5_000_000  # with fewer rows, some parts are too small to be chained by default
PARTS = {"model": "Bundle", "checkpoints": "Checkpoint", "vocabulary": "Vocabulary"}


def log_rows(count: int, ids: Callable[[], np.ndarray], draw: np.random.Generator) -> pa.Table:
    columns = {name: ids() for name in FEATURES}
    return pa.table({"label": (draw.random(count) < 0.3).astype(np.int8), **columns})


def retrain(folder: Path, table_rows: int, width: int) -> pa.Table:
    """Runs both periods, and returns the second one's rows."""
    draw, count = np.random.default_rng(0), round(table_rows / len(FEATURES) / (1 - HELD_OUT))
    later, hot = int(SECOND_PERIOD * count), int(REPEATED * count)
    periods = [
        log_rows(count, lambda: draw.permutation(count), draw),
        log_rows(later, lambda: draw.integers(0, hot, later), draw),
    ]
    config = {
        "output": str(folder / "out"),
        "data": {"train": f"{folder}/{{date}}.parquet", "format": "parquet", "label": "label"},
        "features": {name: {"kind": "categorical"} for name in FEATURES},
        "dataset": {"min_count": 1, "max_size": table_rows},
        "model": {"name": "deepfm", "dim": width, "dnn": {"layers": [64]}},
        "train": {"device": "cpu", "nproc": 1, "epochs": 1, "batch_size": 8192},
        "retrain": {"gate": {"auc": 1, "logloss": 9, "calibration": 9}},
    }
    config["data"]["split"] = {"valid": HELD_OUT / 4, "test": 3 * HELD_OUT / 4}
    if table_rows < MEASURED_FROM:  # a trial, in which all else shrinks with the tables
        chains.SMALLEST_BYTES = 0
        config["retrain"]["replay_rows"] = later * 9 // 10
    for date, rows in zip(DATES, periods, strict=True):
        pq.write_table(rows, folder / f"{date}.parquet", row_group_size=2**16)
        start = time.perf_counter(), sum(os.times()[:4])
        xdeepfm.retrain(config, date, force=True)
        clock, cpu = time.perf_counter() - start[0], sum(os.times()[:4]) - start[1]
        print(f"{date}: {len(rows):,} rows in {clock:.0f} s, and {cpu:.0f} CPU s.", flush=True)
    return periods[1]


def bytes_by_part(version: str) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for path in filter(Path.is_file, Path(version).rglob("*")):
        names = (PARTS[name] for name in path.relative_to(version).parts if name in PARTS)
        size = path.stat().st_size
        sizes.update({next(names, "Other files"): size, "All": size})
    return sizes


def bytes_read() -> int:
    return int(re.findall(r"rchar: (\d+)", Path("/proc/self/io").read_text())[0])


def opening_cost(url: str) -> tuple[float, float]:
    """Returns the median bytes read and seconds taken to open a Scorer that is not open yet."""
    costs = []
    for _ in range(3):
        gc.collect()
        start = bytes_read(), time.perf_counter()
        xdeepfm.Scorer(url)
        costs.append((bytes_read() - start[0], time.perf_counter() - start[1]))
    gc.collect()
    return statistics.median(c[0] for c in costs), statistics.median(c[1] for c in costs)


def latency_ratio(chained: Callable, whole: Callable, requests: list) -> float:
    """Returns the ratio of median CPU times. The two take turns, and alternate at going first."""
    times: dict[Callable, list[float]] = {chained: [], whole: []}
    for number, request in enumerate(requests):
        for call in (chained, whole)[:: 1 if number % 2 else -1]:
            start = time.process_time()
            call(request)
            times[call].append(time.process_time() - start)
    return statistics.median(times[chained]) / statistics.median(times[whole])


def main(table_rows: int = 20_000_000, width: int = 4) -> list[Verdict]:
    print(hardware())
    with tempfile.TemporaryDirectory() as name:
        rows = retrain(Path(name), table_rows, width).drop_columns("label")
        registry, copy = Registry(f"{name}/out"), f"{name}/copy"
        first, second = map(registry.folder, registry.versions())
        bundle = find_bundle(second)
        count = sum(bundle.table_rows["deep"].values())
        changed = len(bundle.open().overlay["tables/deep"]) if bundle.inherited else count
        print(f"{changed:,} of {count:,} table rows changed ({changed / count:.2%}).")
        whole, added = bytes_by_part(first), bytes_by_part(second)
        for part in [*PARTS.values(), "Other files", "All"]:
            print(
                f"{part}: {added[part] / 1e6:,.2f} MB after {whole[part] / 1e6:,.2f} MB "
                f"({added[part] / whole[part]:.2%})"
            )

        copy_model(second, copy)
        full = opening_cost(copy)
        running = xdeepfm.Scorer(first)
        switch = opening_cost(second)
        for title, (read, seconds) in (("A full load", full), ("A switch", switch)):
            print(f"{title} reads {read / 1e6:,.2f} MB, and takes {seconds:.3f} s.")
        running, exported = xdeepfm.Scorer(second), xdeepfm.Scorer(copy)
        assert running.score(rows[:5000]).tolist() == exported.score(rows[:5000]).tolist()
        singles = [[row] for row in rows[:1000].to_pylist()]
        batches = [rows.slice(start % (len(rows) - 500), 500) for start in range(0, 10**5, 500)]
        one, many = (latency_ratio(running.score, exported.score, r) for r in (singles, batches))
        return [
            verdict(
                "A version's bytes, over a whole one's", added["All"] / whole["All"], most=0.05
            ),
            verdict(
                "Bytes read to switch, as a multiple of a full load's",
                switch[0] / full[0],
                most=0.05,
            ),
            verdict("Time to switch, as a multiple of a full load's", switch[1] / full[1], most=1),
            verdict("Time to score one row, as a multiple of a whole bundle's", one, most=1.05),
            verdict("Time to score 500 rows, as a multiple of a whole bundle's", many, most=1.05),
        ]


if __name__ == "__main__":
    logging.basicConfig()
    logging.getLogger("xdeepfm").setLevel(logging.ERROR)  # such a log earns many warnings
    sys.exit(not all(main(*map(int, sys.argv[1:]))))
