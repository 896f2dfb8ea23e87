"""Replays seven days, to compare warm starts with training from scratch and with never retraining.

`generated` has new ids, drift and a day of shuffled labels, and is judged on an eighth day.
`movielens FOLDER` cuts its CSV files into seven slices by time. Each model is judged on its slice's
last tenth, and on that of the next slice.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch
from harness import verdict
from rigs.days import DATES, GENERATED, UNGATED, ids_of, retrain, write_day

from xdeepfm.configs.schema import Config, Spark, Train
from xdeepfm.pipelines.artifacts.versions import Registry
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.engine.session import spark_session
from xdeepfm.pipelines.evaluation.report import page
from xdeepfm.pipelines.features.encoder import Encoder
from xdeepfm.pipelines.retraining import days
from xdeepfm.pipelines.retraining.measurement import compare_on_day
from xdeepfm.pipelines.scoring.predictor import Predictor
from xdeepfm.pipelines.training.distributed.ranks import Ranks, join_ranks

WAYS = ("warm", "from scratch", "never retrained")
UNCHECKED = [
    "retrain.checks={least_size: 0, label_change: 99, unknown_rise: 1, least_skill: 0, "
    "missing_rise: 1, repeat_rise: 1, unit_change: null, leak_rise: 1}"
]


@contextlib.contextmanager
def in_one_process(spark: Spark | None = None) -> Iterator[tuple[Path, Ranks]]:
    """Yields a temporary folder and the ranks. This is the only rank. `spark` starts Spark."""
    place = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
    os.environ.update(place, MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as name,
        spark_session(spark) if spark else contextlib.nullcontext(),
        join_ranks(Train(device="cpu")) as ranks,
    ):
        yield Path(name), ranks


def without_reports() -> contextlib.AbstractContextManager[object]:
    """Skips each candidate's report, which takes longer to draw than a small period to learn."""
    return mock.patch.object(page, "write_report")


def aucs(
    config: Config, date: str, urls: Sequence[str], cuts: list[float] | None = None
) -> list[float]:
    files = days.fetch(config, date, None)
    files.cuts = cuts or []
    models, rows = [Predictor(url) for url in urls], config.retrain.gate.rows
    scored = compare_on_day(
        config.data, Encoder(config.features), files, models, rows, only_test=bool(cuts)
    )
    return [metrics["auc"] for metrics in scored.result()["metrics"]]


def generated(folder: Path, ranks: Ranks, overrides: Sequence[str], seeds: int) -> bool:
    for day in range(8):
        write_day(folder, day, 40_000, shuffled=day == 3)
    common = [*GENERATED, f"data.train={folder}/{{date}}.csv", "train.epochs=20", *overrides]
    sound, found = True, []
    for seed in range(seeds):
        output = f"{folder}/{seed}"
        config = load_config(
            "demo", [*common, f"seed={seed}", f"output={output}", "retrain.window=3"]
        )
        for date in DATES[:7]:
            if date == DATES[6]:  # the copy knows which day was refused
                shutil.copytree(output, f"{output}-scratch")
            retrain(config, date, ranks)
        registry = Registry(output)
        first, *_, last = map(registry.folder, registry.versions())
        refused = [date for date in DATES[:7] if registry.day(date).faults]
        kept = ids_of(first).items() < ids_of(last).items()
        sound &= kept and refused == [DATES[3]]
        words = [f"seed={seed}", f"output={output}-scratch", "retrain.window=7", *UNGATED]
        config = load_config("demo", [*common, *words])
        retrain(config, DATES[6], ranks, rebuild=True)
        found.append(aucs(config, DATES[7], [last, config.output, first]))
        print(f"seed {seed}: check refused {refused}; day 1's ids kept their rows: {kept}")
        print(f"AUC on day 8 ({', '.join(WAYS)}): {np.round(found[-1], 4)}", flush=True)
    warm, scratch, _ = np.mean(found, 0)
    return bool(verdict("AUC from scratch minus warm", scratch - warm, most=0.003)) and sound


def movielens(
    folder: Path, ranks: Ranks, overrides: Sequence[str], seeds: int, source: Path
) -> bool:
    as_text = pyarrow.csv.ConvertOptions(column_types={"zip": pa.string()})
    rows = pa.concat_tables(
        pyarrow.csv.read_csv(path, convert_options=as_text) for path in sorted(source.glob("*.csv"))
    ).sort_by("timestamp")
    cuts = []
    for day, part in enumerate(np.array_split(np.arange(len(rows)), 7)):
        pyarrow.csv.write_csv(rows.take(part), folder / f"{DATES[day]}.csv")
        cuts.append(np.quantile(rows["timestamp"].take(part), [0.8, 0.9]).tolist())
    common = [f"data.train={folder}/{{date}}.csv", "data.split={by: time, column: timestamp}"]
    common += [*UNCHECKED, *UNGATED, *overrides]
    own, following, seconds = [], [], []  # each by seed and slice, and then by way
    for seed in range(seeds):
        warm = load_config("movielens", [*common, f"seed={seed}", f"output={folder}/warm{seed}"])
        words = [f"seed={seed}", f"output={folder}/scratch{seed}", "retrain.window=7"]
        scratch, registry = load_config("movielens", [*common, *words]), Registry(warm.output)
        retrain(warm, DATES[0], ranks)
        models = [warm.output, scratch.output, registry.folder(str(registry.current_name()))]
        for day, date in list(enumerate(DATES[:7]))[1:]:
            seconds.append(
                [retrain(warm, date, ranks), retrain(scratch, date, ranks, rebuild=True)]
            )
            held_out = registry.dataset(str(registry.current_name())).cuts[date]
            own.append(aucs(warm, date, models, held_out))
            if day < 6:
                following.append(aucs(warm, DATES[day + 1], models, cuts[day + 1]))
    cost = np.mean(seconds, 0)
    print(f"Training's CPU seconds a slice, warm and from scratch: {cost.round(1)}")
    results = [verdict("warm, as a multiple of from-scratch cost", cost[0] / cost[1], most=0.25)]
    for name, found in (("its own slice", own), ("the next slice", following)):
        warm_aucs, scratch_aucs, _ = np.array(found).T
        by_slice = (scratch_aucs - warm_aucs).reshape(seeds, -1).mean(0)
        print(f"AUC at the end of {name} ({', '.join(WAYS)}): {np.mean(found, 0).round(4)}")
        print(f"AUC from scratch minus warm, by slice: {by_slice.round(4)}")
        results.append(verdict(f"AUC from scratch minus warm, {name}", by_slice.mean(), most=0.002))
    return all(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", choices=["generated", "movielens"])
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--overrides", nargs="*", default=[])
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    with in_one_process() as (folder, ranks), without_reports():
        if arguments.data == "generated":
            passed = generated(folder, ranks, arguments.overrides, arguments.seeds)
        else:
            passed = movielens(
                folder, ranks, arguments.overrides, arguments.seeds, arguments.folder
            )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
