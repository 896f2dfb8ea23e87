"""Seven days of retraining: warm starts, beside training from scratch and never retraining.

`generated` has new ids, drift and a day of shuffled labels, and is judged on an eighth day.
`movielens FOLDER` cuts its CSV files into seven slices by time, and is judged on each slice's end.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import torch
from harness import verdict
from matplotlib.figure import Figure

from xdeepfm.configs.errors import RefusedError
from xdeepfm.configs.schema import Config, Spark, Train
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.generate import click_log
from xdeepfm.pipelines.preprocess.session import spark_session
from xdeepfm.pipelines.retraining import cycle, days
from xdeepfm.pipelines.retraining.attempt import Attempt
from xdeepfm.pipelines.retraining.days import shifted
from xdeepfm.pipelines.retraining.scores import score_rows
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.distributed.ranks import Ranks, join_ranks

DATES = [shifted("2026-03-01", day) for day in range(8)]
WINDOWS = (1, 3)  # the default, and one that trains on a day more than once
GENERATED = ["data.generate=null", "data.valid=null", "data.test=null"]
UNCHECKED = [
    "retrain.checks={least_size: 0, label_change: 99, unknown_rise: 1, least_skill: 0, "
    "missing_rise: 1, repeat_rise: 1, unit_change: null}"
]
UNGATED = ["retrain.gate={auc: 1, logloss: 9, calibration: 9}"]


@contextlib.contextmanager
def in_one_process(spark: Spark | None = None) -> Iterator[tuple[Path, Ranks]]:
    """A temporary folder, with Spark running and this process as the one rank."""
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    os.environ.update(place, MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as name,
        spark_session(spark or Spark()),
        join_ranks(Train(device="cpu")) as ranks,
    ):
        yield Path(name), ranks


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
    parts = (
        pq.read_table(f"{version}/dataset/{path}")
        for path in StoredDataset.read(f"{version}/dataset").vocabulary
    )
    return {
        (row["table"], row["value"]): row["id"]
        for part in parts
        for row in part.to_pylist()
        if row["id"]
    }


def aucs(
    config: Config, date: str, urls: Sequence[str], cuts: list[float] | None = None
) -> list[float]:
    files = days.fetch(config, date, None)
    files.cuts = cuts or []
    models, rows = [Predictor(url) for url in urls], config.retrain.gate.rows
    scored = score_rows(
        config.data, Encoder(config.features), files, models, rows, only_test=bool(cuts)
    )
    return [metrics["auc"] for metrics in scored.result()["metrics"]]


def generated(folder: Path, ranks: Ranks) -> bool:
    for day in range(8):
        write_day(folder, day, 40_000, shuffled=day == 3)
    common = [*GENERATED, f"data.train={folder}/{{date}}.csv", "train.epochs=20"]
    sound, latest = True, []
    for window in WINDOWS:
        output = f"{folder}/window-{window}"
        config = load_config("demo", [*common, f"output={output}", f"retrain.window={window}"])
        for date in DATES[:7]:
            if date == DATES[6]:  # the copy knows which day was refused
                shutil.copytree(output, f"{output}-scratch")
            retrain(config, date, ranks)
        registry = Registry(output)
        first, *_, last = map(registry.folder, registry.versions())
        promoted = [name[:10] for name in registry.versions()]
        kept = ids_of(first).items() < ids_of(last).items()
        print(f"window {window}: promoted {promoted}; day 1's ids kept their rows: {kept}")
        sound &= kept and promoted == DATES[:3] + DATES[4:7]
        latest.append(last)
    config = load_config(
        "demo", [*common, f"output={output}-scratch", "retrain.window=7", *UNGATED]
    )
    retrain(config, DATES[6], ranks, rebuild=True)
    scratch, never, *warm = aucs(config, DATES[7], [config.output, first, *latest])
    print(f"AUC on day 8: from scratch {scratch:.4f}, never retrained {never:.4f}")
    close = [
        verdict(f"from scratch less warm ({auc:.4f}), window {window}", scratch - auc, most=0.003)
        for window, auc in zip(WINDOWS, warm, strict=True)
    ]
    return sound and all(close) and min(warm) > never


def movielens(folder: Path, ranks: Ranks, source: Path, plot: Path) -> bool:
    as_text = pyarrow.csv.ConvertOptions(column_types={"zip": pa.string()})
    rows = pa.concat_tables(
        pyarrow.csv.read_csv(path, convert_options=as_text) for path in sorted(source.glob("*.csv"))
    ).sort_by("timestamp")
    for day, part in enumerate(np.array_split(np.arange(len(rows)), 7)):
        pyarrow.csv.write_csv(rows.take(part), folder / f"{DATES[day]}.csv")
    common = [
        f"data.train={folder}/{{date}}.csv",
        "data.split={by: time, column: timestamp}",
        *UNCHECKED,
        *UNGATED,
    ]
    auc, seconds = np.zeros((3, 7, 3)), np.zeros((3, 7, 3))  # seed, day, strategy
    for seed in range(3):
        warm = load_config("movielens", [*common, f"seed={seed}", f"output={folder}/warm{seed}"])
        scratch = load_config(
            "movielens",
            [*common, f"seed={seed}", f"output={folder}/scratch{seed}", "retrain.window=7"],
        )
        registry = Registry(warm.output)
        for day, date in enumerate(DATES[:7]):
            seconds[seed, day] = retrain(warm, date, ranks)
            if day:
                seconds[seed, day, 1:] = retrain(scratch, date, ranks, rebuild=True), 0
            versions = [registry.folder(name) for name in registry.versions()]
            first = versions[0]
            cuts = StoredDataset.read(f"{versions[-1]}/dataset").cuts[date]
            auc[seed, day] = aucs(
                warm, date, [warm.output, scratch.output if day else first, first], cuts
            )
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, values, title in zip(
        figure.subplots(1, 2),
        (auc, seconds),
        ("AUC on the slice's last tenth", "Training, CPU seconds"),
        strict=True,
    ):
        for at, name in enumerate(["warm start", "from scratch", "never retrained"]):
            axes.errorbar(
                range(1, 8),
                values[:, :, at].mean(0),
                values[:, :, at].std(0, ddof=1),
                marker="o",
                label=name,
            )
            print(f"{title}, {name}: mean of slices 2 to 7 is {values[:, 1:, at].mean():.4f}")
        axes.set(xlabel="slice", title=title)
        axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(plot, dpi=110)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["generated", "movielens"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--plot", type=Path, default=Path("docs/replay.png"))
    arguments = parser.parse_args()
    with in_one_process() as (folder, ranks):
        if arguments.data == "generated":
            passed = generated(folder, ranks, arguments.overrides)
        else:
            passed = movielens(folder, ranks, arguments.overrides, arguments.folder)
    sys.exit(not passed)


if __name__ == "__main__":
    main()
