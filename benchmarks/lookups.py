"""Measures what six aggregates add to the time of preprocessing, on a log with one very hot key."""

import argparse
import functools
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import yaml
from harness import hardware, measure, verdict
from preprocess import with_spark
from rigs.criteo import COUNTS, IDS, criteo_shaped, write_log

DAYS = 30
# Half the rows have one value of C1. C3 has up to 10 million values, and C10 has 93,000.
AGGREGATES = {
    "hot_count": {"kind": "count", "by": "C1", "window": "1h"},
    "hot_rate": {"kind": "rate", "by": "C1", "window": "24h"},
    "item_rate": {"kind": "rate", "by": "C10", "window": "1h"},
    "item_age": {"kind": "age", "by": "C10"},
    "item_mean": {"kind": "mean", "by": "C10", "of": "I1", "window": "24h"},
    "user_count": {"kind": "count", "by": "C3", "window": "7d"},
}
SHAPES = {"criteo": [*COUNTS, *IDS], "narrow": ["I1", "I2", "C1", "C2", "C3", "C10"]}


def timed_rows(columns: list[str], total: int, start: int, rows: int) -> pa.Table:
    seconds = 1_700_000_000 + np.arange(start, start + rows) * DAYS * 86_400 // total
    return criteo_shaped(start, rows).select(["label", *columns]).append_column("time", [seconds])


def seconds(folder: Path, shape: str, rows: int, aggregates: dict[str, dict[str, str]]) -> float:
    """Returns preprocessing's time after Spark's start, including the aggregates' encoding."""
    log, name = folder / f"{shape}-{rows}.csv", f"{shape}-{rows}-{len(aggregates)}"
    if not log.exists():
        write_log(log, rows, functools.partial(timed_rows, SHAPES[shape], rows))
    features = {
        column: {"kind": "categorical" if column in IDS else "numeric"}
        for column in [*SHAPES[shape], *aggregates]
    }
    data = {"time": "time", "split": {"by": "time"}}
    if aggregates:
        data |= {"refresh": "10m", "aggregates": aggregates}
    config = folder / f"{name}.yaml"
    config.write_text(
        yaml.safe_dump({"data": data, "features": features, "dataset": {"min_count": 10}})
    )
    found = measure(sys.executable, __file__, config, log, folder / name)
    print(
        f"{shape}, {rows:,} rows, {len(aggregates)} aggregates: {found['seconds']:.1f} s; a worker "
        f"held up to {found['worker_bytes'] / 1e6:.0f} MB",
        flush=True,
    )
    return found["seconds"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--shape", choices=SHAPES, default="criteo")
    arguments = parser.parse_args()
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(seconds, Path(folder), arguments.shape)
        plain, counted = run(arguments.rows, {}), run(arguments.rows, AGGREGATES)
        tenth = run(arguments.rows // 10, AGGREGATES)
    met = [
        verdict("Time with six aggregates, divided by time with none", counted / plain, most=2),
        verdict("Time for all rows, divided by time for a tenth", counted / tenth, most=12),
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(with_spark(*sys.argv[2:])))
    else:
        main()
