"""Whole training through `xdeepfm train`, from Parquet shards of generated ids."""

import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import peers
import pyarrow as pa
import pyarrow.parquet as pq
from harness import BATCH, FIELDS, SHAPES, TABLE_ROWS, Verdict, measure, verdict
from memory import peaks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROWS = 50 * BATCH
PEER_BATCHES = {"paper": (32, 64, 128, 256, 512), "narrow": (256, 512, 1024, 2048, 4096, 8192)}


def raw_rows(count: int, seed: int = 0) -> pa.Table:
    draw = np.random.default_rng(seed)
    ids = {name: peers.skewed_ids(draw, count).astype(np.int32) for name in peers.NAMES}
    return pa.table({"label": draw.random(count) < 0.26, **ids})


@dataclass
class Run:
    output: Path
    rows_per_second: float  # the median over stretches of ten steps
    waiting: float
    peak_bytes: int


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.write_rows("valid", 2 * BATCH)
        self.write_rows(ROWS, ROWS)

    def write_rows(self, name: object, count: int) -> None:
        pq.write_table(raw_rows(count, seed=count), self.folder / f"{name}.parquet", 2**17)

    def config(self, table_rows: int = TABLE_ROWS, rows: int = ROWS) -> Path:
        """Returns the config of a dataset that has been built."""
        path = self.folder / f"{table_rows}-{rows}.yaml"
        data = {"format": "parquet", "split": {"test": 0}}
        data |= {"train": f"{self.folder}/{rows}.parquet", "valid": f"{self.folder}/valid.parquet"}
        tree = {
            "output": str(path.with_suffix("")),
            "data": data,
            "dataset": {"url": str(path.with_suffix(".dataset"))},
            "features": {name: {"hash_buckets": table_rows // FIELDS} for name in peers.NAMES},
            "train": {"epochs": 1, "batch_size": BATCH},
        }
        if not path.exists():
            path.write_text(json.dumps(tree))
            self.command("preprocess", path)
        return path

    def command(self, *words: object) -> None:
        command = [sys.executable, "-m", "xdeepfm.jobs.cli", *map(str, words)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def train(self, name: str, config: Path, *words: str) -> Run:
        output = self.folder / name
        peak = max(peaks(["train", str(config), f"output={output}", *words], pause=0.5))
        seconds = json.loads((output / "training.json").read_text())["seconds"]
        points = EventAccumulator(str(output / "tensorboard")).Reload()
        speed = statistics.median(point.value for point in points.Scalars("train/rows_per_second"))
        run = Run(output, speed, seconds["waiting_for_data"] / seconds["training"], peak)
        print(
            f"  {name}: {speed:,.0f} rows/s, {run.waiting:.0%} waiting, {peak / 1e6:,.0f} MB",
            flush=True,
        )
        return run


def shaped(shape: str) -> list[str]:
    maps, units = SHAPES[shape]
    return [f"model.cin.layers={maps}", f"model.dnn.layers={units}", "model.dnn.dropout=0"]


def best_peer(python: str, task: str, shape: str, batches: tuple[int, ...]) -> dict[str, float]:
    """Each peer's rows a second at its best batch size."""
    speeds = {}
    for library in peers.LIBRARIES:
        found = measure(python, peers.__file__, library, task, shape, *batches)["seconds"]
        batch = min(found, key=found.get)
        speeds[library] = 1 / found[batch]
        print(f"  {shape}, {library}, to {task}: {speeds[library]:,.0f} rows/s at batch {batch}")
    return speeds


def beside_peers(space: Workspace, python: str) -> list[Verdict]:
    found = []
    for shape, least in (("narrow", 5), ("paper", 32)):
        run = space.train(shape, space.config(), *shaped(shape))
        peer = max(best_peer(python, "train", shape, PEER_BATCHES[shape]).values())
        ratio = run.rows_per_second / peer
        found.append(verdict(f"Training, {shape} CIN", ratio, least=least, speed=True))
    return found


def two_ranks(space: Workspace, pairs: int) -> list[Verdict]:
    """Also times two separate runs at once, which is the most that the machine's cores give."""
    if len(os.sched_getaffinity(0)) < 2:
        return []
    config, ratios, ceilings = space.config(), [], []

    def speed(name: str, ranks: int = 1) -> float:
        return space.train(name, config, *shaped("paper"), f"train.nproc={ranks}").rows_per_second

    for turn in range(pairs):
        one = speed(f"1 rank, turn {turn}")
        ratios.append(speed(f"2 ranks, turn {turn}", 2) / one)
        with ThreadPoolExecutor(2) as pool:
            ceilings.append(sum(pool.map(speed, [f"run {n}, turn {turn}" for n in "ab"])) / one)
    print(f"  two ranks: {min(ratios):.2f} to {max(ratios):.2f}")
    print(f"  two separate runs: {statistics.median(ceilings):.2f}")
    return [verdict("Two ranks, as a multiple of one", statistics.median(ratios), least=1.75)]


def scaling(space: Workspace) -> list[Verdict]:
    growth = {}
    for optimizer in ("adagrad", "ftrl"):
        words = [*shaped("narrow"), f"train.wide.optimizer={optimizer}"]
        small, large = (
            space.train(f"{optimizer}, {rows:,} table rows", space.config(rows), *words)
            for rows in (200_000, 20_000_000)
        )
        growth[optimizer] = small.rows_per_second / large.rows_per_second
    print(f"A step with 100 times the table rows, FTRL: {growth['ftrl']:.3g}")
    space.write_rows(10 * ROWS, 10 * ROWS)
    few, many = (
        space.train(f"lr, {rows:,} rows", space.config(rows=rows), "model.name=lr")
        for rows in (ROWS, 10 * ROWS)
    )
    return [
        verdict("A step with 100 times the table rows", growth["adagrad"], most=1.3),
        verdict("Share of LR's time spent waiting for data", many.waiting, most=0.25),
        verdict("Memory for ten times the rows", many.peak_bytes / few.peak_bytes, most=1.1),
    ]
