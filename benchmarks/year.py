"""A year of small days with steady turnover: the disk, the tables and a day's time must level off.

Each day has new items and ids that never come again, and weekends are smaller. Checks, the gate
and ageing have their defaults.
"""

import argparse
import datetime
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
from harness import cpu_seconds, verdict
from matplotlib.figure import Figure
from replay import in_one_process, retrain

from xdeepfm.configs.schema import Spark
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.generate import click_log
from xdeepfm.pipelines.retraining.days import shifted
from xdeepfm.pipelines.training.distributed.ranks import Ranks

ROWS, WEEKEND_ROWS = 3000, 2000
MEASURES = ("MB on disk", "Rows of the items' table", "Values counted", "CPU seconds a day")


def year(folder: Path, ranks: Ranks, count: int) -> tuple[np.ndarray, list[str]]:
    """(days, MEASURES), and each day's outcome."""
    config = load_config(
        {
            "output": f"{folder}/out",
            "data": {"train": f"{folder}/{{date}}.csv", "label": "clicked"},
            "features": {name: {} for name in ("item", "site", "slot", "request")}
            | {"price": {"kind": "numeric"}},
            "model": {"cin": {"layers": [4]}, "dnn": {"layers": [16]}},
            "train": {"epochs": 3, "batch_size": 300, "device": "cpu"},
        }
    )
    registry, measures, outcomes = Registry(config.output), [], []
    for day in range(count):
        date = shifted("2026-01-05", day)
        size = WEEKEND_ROWS if datetime.date.fromisoformat(date).weekday() >= 5 else ROWS
        rows = click_log(size, part=day, day=day).append_column(
            "request", [day * ROWS + np.arange(size)]
        )
        pyarrow.csv.write_csv(rows, folder / f"{date}.csv")
        start = cpu_seconds()
        retrain(config, date, ranks)
        seconds = cpu_seconds() - start
        if (current := registry.current_name()) is None:  # a first version has to beat chance
            continue
        fields = registry.dataset(current).fields
        disk = sum(path.stat().st_size for path in (folder / "out").rglob("*") if path.is_file())
        counted = sum(info.cardinality for info in fields.values())
        measures.append([disk / 1e6, fields["item"].table_rows, counted, seconds])
        outcomes.append(
            "refused by check" if registry.day(date).faults else registry.day(date).outcome
        )
        print(date, outcomes[-1], np.round(measures[-1], 1).tolist(), flush=True)
    return np.array(measures), outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, default=365)
    parser.add_argument("--plot", type=Path, default=Path("docs/year.png"))
    arguments = parser.parse_args()
    with in_one_process(Spark("local[1]")) as (folder, ranks):
        measures, outcomes = year(folder, ranks, arguments.days)
    print({outcome: outcomes.count(outcome) for outcome in set(outcomes)})

    figure, results = Figure(figsize=(10, 2.6), layout="constrained"), []
    for axes, name, values in zip(figure.subplots(1, 4), MEASURES, measures.T, strict=True):
        axes.plot(np.arange(1, len(values) + 1), values, lw=1)
        axes.set(title=name, xlabel="day", ylim=(0, None))
        axes.grid(alpha=0.3)
        _, _, third, last = map(np.median, np.array_split(values, 4))
        print(f"{name}: {third:,.1f} in the third quarter, and {last:,.1f} in the last")
        results.append(verdict(f"{name}, the last over the third", last / third, most=1.1))
    figure.savefig(arguments.plot, dpi=100)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
