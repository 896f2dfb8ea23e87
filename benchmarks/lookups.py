"""Measures six aggregates on a log with one very hot key.

It reports what they add to the time of preprocessing, and how a refresh's cost grows with the days
that are stored.
"""

import argparse
import functools
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from harness import hardware, measure, verdict
from preprocess import with_spark
from rigs.criteo import COUNTS, IDS, criteo_shaped, write_log

from xdeepfm.pipelines.artifacts.lookups import StoredLookups, folder_in
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.engine import choice, local
from xdeepfm.pipelines.lookups import segments
from xdeepfm.pipelines.retraining.refresh import refresh

DAYS = 30
PARTS = ("cost", "growth", "refresh")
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


def refresh_seconds(folder: Path, days: int, rows_an_hour: int) -> float:
    """Returns the mean CPU time of a day's hourly refreshes, after so many days have been stored.

    They run in this process, so no start-up is included. One row in 100 is up to an hour late.
    """
    choice.MAX_LOCAL_INPUT_BYTES = local.MAX_FRAME_BYTES = segments.MAX_LOCAL_BYTES = 2**40
    no_spark = choice.SparkOnDemand(lambda: sys.exit("Spark is not expected."), is_chosen=False)
    log, output = folder / f"hours-{days}", str(folder / f"refreshed-{days}")
    data = {"train": str(log), "format": "parquet", "label": "label", "time": "time"}
    data |= {"refresh": "10m", "backfill": f"{DAYS + 1}d", "aggregates": AGGREGATES}
    config = load_config({"output": output, "data": data, "features": {"C1": {}}})
    log.mkdir()

    spent, written, known = [], [], set()
    for hour in range((days + 1) * 24):
        rows = criteo_shaped(hour * rows_an_hour, rows_an_hour).select(["label", *SHAPES["narrow"]])
        places = np.arange(rows_an_hour)
        times = 1_699_999_200 + 3600 * (hour - (places % 100 == 0)) + places * 3600 // rows_an_hour
        pq.write_table(rows.append_column("time", [times]), log / f"{hour}.parquet")
        if hour >= days * 24 - 1:
            start = time.process_time()
            refresh(config, no_spark, None, rebuild=False, force=False, forget_snapshots=False)
            spent.append(time.process_time() - start)
            store = StoredLookups.read(folder_in(output))
            written.append(sum(part.size for part in store.parts() if part.name not in known))
            known = {part.name for part in store.parts()}
    print(
        f"{days} days, {days * 24 * rows_an_hour:,} rows, {store.size() / 1e6:.0f} MB stored: a "
        f"refresh takes {np.mean(spent[1:]):.2f} CPU seconds (at most {max(spent[1:]):.2f}) and "
        f"writes {np.mean(written[1:]) / 1e6:.1f} MB; a rebuild takes {spent[0]:.1f}",
        flush=True,
    )
    return float(np.mean(spent[1:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--shape", choices=SHAPES, default="narrow")
    parser.add_argument("--rows-an-hour", type=int, default=10_000)
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS)
    arguments, met = parser.parse_args(), []
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        run = functools.partial(seconds, Path(folder), arguments.shape)
        counted = functools.cache(lambda rows: run(rows, AGGREGATES))
        if "cost" in arguments.only:
            ratio = counted(arguments.rows) / run(arguments.rows, {})
            met.append(
                verdict("Time with six aggregates, divided by time with none", ratio, most=2)
            )
        if "growth" in arguments.only:
            ratio = counted(arguments.rows) / counted(arguments.rows // 10)
            met.append(verdict("Time for all rows, divided by time for a tenth", ratio, most=12))
        if "refresh" in arguments.only:
            few, many = (
                refresh_seconds(Path(folder), n, arguments.rows_an_hour) for n in (3, DAYS)
            )
            met.append(
                verdict(
                    "A refresh with 30 days stored, divided by one with 3", many / few, most=1.5
                )
            )
    sys.exit(not all(met))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(with_spark(*sys.argv[2:])))
    else:
        main()
