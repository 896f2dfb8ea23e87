"""Retrains on a year of small days, and checks that disk use, table sizes and run time level off.

Each day has new items and ids that never recur, and weekends are smaller. The checks, the gate and
ageing have their default settings. Every day is healthy, so each refusal is a false alarm.

It all runs in this process, on the local engine. The report and the status page take longer to draw
than such a day takes to learn, so they are drawn only with --pages. Only then is the model
scored again on its training rows, for the report.
"""

import argparse
import contextlib
import datetime
import logging
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.csv
from harness import verdict
from matplotlib.figure import Figure
from replay import in_one_process, without_reports
from rigs.days import retrain

from xdeepfm.pipelines.artifacts.versions import PROMOTED, REFUSED, Day, Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.retraining import status
from xdeepfm.pipelines.training import evaluate
from xdeepfm.pipelines.training.distributed.ranks import Ranks

ROWS, WEEKEND_ROWS, NEW_ITEMS = 3000, 2000, 10
MEASURES = ("MB on disk", "Rows in the tables", "Values counted", "CPU seconds a day")


def day_log(day: int, date: str) -> pa.Table:
    """Returns a day's rows. An item is shown for ten days, and a visitor about twice on one day."""
    size = WEEKEND_ROWS if datetime.date.fromisoformat(date).weekday() >= 5 else ROWS
    draw = np.random.default_rng(day)
    items, slots = (
        NEW_ITEMS * day + draw.integers(10 * NEW_ITEMS, size=size),
        draw.integers(8, size=size),
    )
    logits = 3 * hashing.uniform(hashing.mix(items)) - 0.3 * slots - 1.5
    clicked = draw.random(size) < 1 / (1 + np.exp(-logits))
    visitors = day * ROWS + draw.integers(size // 2, size=size)
    return pa.table({"clicked": clicked, "item": items, "slot": slots, "visitor": visitors})


def outcome_of(day: Day) -> str:
    if day.faults:
        return "refused by the checks"
    if day.outcome == REFUSED:
        is_cumulative = day.gate and day.gate.get("is_cumulative")
        return "refused by the gate" + (", for losses that added up" if is_cumulative else "")
    return str(day.outcome)


def year(folder: Path, ranks: Ranks, count: int) -> tuple[np.ndarray, list[str]]:
    """Returns a (days, MEASURES) array, and each day's outcome."""
    config = load_config(
        {
            "output": f"{folder}/out",
            "data": {"train": f"{folder}/{{date}}.csv", "label": "clicked"},
            "features": {name: {} for name in ("item", "slot", "visitor")},
            "model": {"cin": {"layers": [4]}, "dnn": {"layers": [16]}},
            "train": {"epochs": 3, "batch_size": 200, "device": "cpu"},
            "retrain": {"warm_steps": 1},  # one epoch, as on a large day
        }
    )
    registry, measures, outcomes = Registry(config.output), [], []
    for day in range(count):
        date = str(np.datetime64("2026-01-05") + day)
        pyarrow.csv.write_csv(day_log(day, date), folder / f"{date}.csv")
        start = time.process_time()
        retrain(config, date, ranks)
        seconds = time.process_time() - start
        outcomes.append(outcome_of(registry.day(date)))
        if (current := registry.current_name()) is None:  # a first version has to beat chance
            continue
        fields = registry.dataset(current).fields
        disk = sum(path.stat().st_size for path in (folder / "out").rglob("*") if path.is_file())
        rows = sum(info.table_rows for info in fields.values())
        counted = sum(info.cardinality for info in fields.values())
        measures.append([disk / 1e6, rows, counted, seconds])
        print(date, outcomes[-1], np.round(measures[-1], 1).tolist(), flush=True)
    return np.array(measures), outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--plot", type=Path, default=Path("docs/year.png"))
    parser.add_argument("--pages", action="store_true", help="draw the report and the status page")
    arguments = parser.parse_args()
    logging.getLogger("torchrec").setLevel(logging.ERROR)
    with in_one_process() as (folder, ranks), contextlib.ExitStack() as skipped:
        if not arguments.pages:
            skipped.enter_context(without_reports())
            skipped.enter_context(mock.patch.object(status, "publish"))
            skipped.enter_context(mock.patch.object(evaluate, "TRAINING_SAMPLE_ROWS", 1))
        measures, outcomes = year(folder, ranks, arguments.days)
    print(dict(Counter(outcomes)))
    share_refused = 1 - outcomes.count(PROMOTED) / len(outcomes)
    results = [verdict("share of days not promoted", share_refused, most=0.02)]

    figure = Figure(figsize=(10, 2.6), layout="constrained")
    for axes, name, values in zip(figure.subplots(1, 4), MEASURES, measures.T, strict=True):
        axes.plot(np.arange(1, len(values) + 1), values, lw=1)
        axes.set(title=name, xlabel="day", ylim=(0, None))
        axes.grid(alpha=0.3)
        _, _, third, last = map(np.median, np.array_split(values, 4))
        print(f"{name}: {third:,.1f} in the third quarter, and {last:,.1f} in the last")
        results.append(verdict(f"{name}, last quarter / third quarter", last / third, most=1.1))
    figure.savefig(arguments.plot, dpi=100)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
