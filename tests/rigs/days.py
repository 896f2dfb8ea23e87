"""Writes days of the demo's log, and retrains on them with this process as the one rank."""

import datetime
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from xdeepfm.configs.errors import RefusedError
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.dataset_files import vocabulary_parts
from xdeepfm.pipelines.preprocess.demo_log import click_log
from xdeepfm.pipelines.retraining import cycle
from xdeepfm.pipelines.retraining.attempt import Attempt
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.distributed.ranks import Ranks


def add_days(date, days):
    return str(datetime.date.fromisoformat(date) + datetime.timedelta(days))


DATES = [add_days("2026-03-01", day) for day in range(8)]
GENERATED = ["data.generate=null", "data.valid=null", "data.test=null"]
UNGATED = ["retrain.gate={auc: 1, logloss: 9, calibration: 9}"]


def write_day(folder: Path, day: int, rows: int, shuffled: bool = False) -> None:
    table = click_log(rows, part=day, day=day)
    if shuffled:
        table = table.set_column(
            0, "clicked", pa.array(np.random.default_rng(0).permutation(table["clicked"]))
        )
    pyarrow.csv.write_csv(table, folder / f"{DATES[day]}.csv")


def retrain(config: Config, date: str, ranks: Ranks, **options: bool) -> float:
    """The product's cycle, with this process as the one rank. Returns training's CPU seconds."""
    spent = []

    def train(attempt: Attempt) -> None:
        start = time.process_time()
        stages.train(attempt.config, ranks, parent=attempt.parent())
        spent.append(time.process_time() - start)

    try:
        cycle.retrain(config, date, train, **options)
    except RefusedError as error:
        print(error, flush=True)
    return sum(spent)


def ids_of(version: str) -> dict[tuple[str, str], int]:
    parts = vocabulary_parts(StoredDataset.read(f"{version}/dataset"), ["table", "value", "id"])
    return {
        (row["table"], row["value"]): row["id"]
        for part in parts
        for row in part.to_pylist()
        if row["id"]
    }
