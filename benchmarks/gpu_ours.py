"""This worker of gpu.py builds a Criteo-shaped dataset without Spark, and times training on it."""

import bisect
import collections
import contextlib
import functools
import itertools
import json
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch
from gpu_worker import describe_error, report, report_versions, run_steps, wait_for_turn
from rigs.criteo import COUNTS, IDS
from torch.profiler import ProfilerActivity

import xdeepfm
from xdeepfm.configs.schema import Config
from xdeepfm.pipelines.artifacts.checkpoint import Progress
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.engine import choice, local
from xdeepfm.pipelines.resume.datasets import open_dataset
from xdeepfm.pipelines.training import stages, start
from xdeepfm.pipelines.training.distributed.ranks import Ranks, join_ranks

HELD_BATCHES = 8
SHARD_REPEATS = 200  # so that the loader works as it does within a long epoch
EPOCHS = 1000  # more than any measurement reaches
KERNELS_SHOWN = 8
ONE_RANK = {
    "RANK": "0",
    "LOCAL_RANK": "0",
    "WORLD_SIZE": "1",
    "LOCAL_WORLD_SIZE": "1",
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "0",
    "GLOO_SOCKET_IFNAME": "lo",
}


def capped(sizes: list[int], total: int) -> list[int]:
    """Cuts the largest sizes down to one common size, so that all add up to about `total`."""
    cap = bisect.bisect_left(
        range(max(sizes)), total, key=lambda cap: sum(min(size, cap) for size in sizes)
    )
    return [max(2, min(size, cap)) for size in sizes]


def write_log(path: Path, rows: int, cardinalities: list[int]) -> int:
    """Writes rows whose ids fall off as 1 / rank, and returns the number of distinct ids."""
    draw = np.random.default_rng(0)
    columns = {"label": (draw.random(rows) < 0.26).astype(np.int8)}
    for at, name in enumerate(COUNTS):
        columns[name] = draw.lognormal(at % 5, 1.8, rows).astype(np.int64)
    for name, size in zip(IDS, cardinalities, strict=True):
        columns[name] = ((size + 1) ** draw.random(rows)).astype(np.int64)
    pyarrow.csv.write_csv(pa.table(columns), path, pyarrow.csv.WriteOptions(quoting_style="none"))
    return sum(len(pa.array(columns[name]).unique()) for name in IDS)


def build_dataset(
    folder: Path, preset: str, overrides: list[str], rows: int, table_rows: int
) -> Config:
    """Hashes the ids, so that a short log's lookups are spread over the whole of large tables."""
    log = folder / "log.csv"
    paths = [f"data.train={log}", "data.separator=,", f"output={folder / 'run'}"]
    features = xdeepfm.load_config("criteo_1tb", paths).features
    cardinalities = [features[name].max_size for name in IDS]
    tables = [
        f"features.{name}.{setting}"
        for name, buckets in zip(IDS, capped(cardinalities, table_rows), strict=True)
        for setting in ("max_size=null", f"hash_buckets={buckets}")
    ]
    splits = ["data.split.valid=0.02", "data.split.test=0"]
    config = xdeepfm.load_config(preset, [*paths, *tables, *splits, *overrides])
    distinct_ids = write_log(log, rows, cardinalities)
    choice.MAX_LOCAL_INPUT_BYTES = local.MAX_FRAME_BYTES = 2**40  # so that Spark never starts
    xdeepfm.preprocess(config)
    log.unlink()
    report("dataset", rows=rows, distinct_ids=distinct_ids)
    return config


def with_repeated_shards(dataset: StoredDataset) -> StoredDataset:
    split = dataset.splits["train"]
    split.shards *= SHARD_REPEATS
    split.rows *= SHARD_REPEATS
    split.positives *= SHARD_REPEATS
    split.weight *= SHARD_REPEATS
    return dataset


def union_length(intervals: Iterable[tuple[float, float]]) -> float:
    """Returns the length that the intervals cover. A stretch where they overlap counts once."""
    covered, reached = 0.0, -float("inf")
    for begin, end in sorted(intervals):
        covered += max(0.0, end - max(begin, reached))
        reached = max(reached, end)
    return covered


def report_profile(step: Callable[[], object], seconds: float, device: str, trace: Path) -> None:
    """Reports the device's busy share and its costliest kernels, or a CPU's operators."""
    # On a GPU the host's operators are not recorded, since that would slow the host down.
    activity = ProfilerActivity.CUDA if device == "cuda" else ProfilerActivity.CPU
    category = "kernel" if device == "cuda" else "cpu_op"
    with torch.profiler.profile(activities=[activity]) as profile:
        steps, elapsed = run_steps(step, seconds, device)
    profile.export_chrome_trace(str(trace))
    events = json.loads(trace.read_text())["traceEvents"]
    kernels = [event for event in events if event.get("cat") == category]
    if not kernels:
        raise RuntimeError(f"The profiler recorded no {category} events.")
    milliseconds: collections.Counter[str] = collections.Counter()
    for kernel in kernels:
        milliseconds[kernel["name"]] += kernel["dur"] / 1e3 / steps
    busy = union_length((kernel["ts"], kernel["ts"] + kernel["dur"]) for kernel in kernels) / 1e6
    report(
        "profile",
        busy=busy / elapsed,
        step_ms=elapsed * 1e3 / steps,
        launches=len(kernels) / steps,
        costliest=milliseconds.most_common(KERNELS_SHOWN),
    )


def measure(config: Config, ranks: Ranks, seconds: float, folder: Path) -> None:
    device, dataset = ranks.device.type, with_repeated_shards(open_dataset(config))
    model, batches = stages.build_model(config, dataset, ranks, Progress())
    start.start_cold(model, dataset, config.seed)
    rows, last_step = batches.training_rows(), EPOCHS * batches.steps("train")
    weight_bytes = torch.finfo(getattr(torch, config.train.table_dtype)).bits // 8
    report(
        "model",
        batch=rows,
        table_bytes=model.count_weights()[1] * weight_bytes,
        precision=model.precision,
        fused=model.fused,
        graphed=model.graphed,
    )

    with contextlib.closing(batches.training(0, last_step)) as loader:
        held = itertools.cycle(list(itertools.islice(loader, HELD_BATCHES)))
    step = functools.partial(model.train_step, held, 1.0)
    run_steps(step, 0, device)  # the first steps compile kernels
    run_steps(step, seconds / 8, device)
    steps, elapsed = run_steps(step, seconds / 4, device)
    report("memory", speed=steps * rows / elapsed)

    # A loader that had stood idle until now would have a head start, so this one is new.
    with contextlib.closing(batches.training(0, last_step)) as loader:
        step = functools.partial(model.train_step, loader, 1.0)
        step()
        run_steps(step, seconds / 4, device)
        batches.take_wait()
        steps, elapsed = run_steps(step, seconds, device)
        report("parquet", speed=steps * rows / elapsed, waiting=batches.take_wait() / elapsed)
        report_profile(step, seconds / 8, device, folder / "trace.json")
        if not (loss := step()).isfinite():
            raise RuntimeError(f"The loss is {loss.item()}, so these figures mean nothing.")


def main(
    folder: str, preset: str, overrides: list[str], rows: int, table_rows: int, seconds: float
) -> None:
    report_versions("torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu", "triton", "pyarrow")
    config = build_dataset(Path(folder), preset, overrides, rows, table_rows)
    os.environ.update(ONE_RANK)
    with join_ranks(config.train) as ranks:
        # The model is built within the turn, because it chooses its kernels by timing them.
        wait_for_turn()
        measure(config, ranks, seconds, Path(folder))
        os._exit(0)  # an orderly exit of PyTorch would take seconds from the next turn


if __name__ == "__main__":
    try:
        main(**json.loads(sys.argv[1]))
    except Exception as error:
        report("problem", problem=describe_error(error))
        raise
