"""How long training waits for a save of 2 GB, over a plain copy of that state in memory."""

import json
import os
import statistics
import sys
import time
from pathlib import Path

from harness import Verdict, measure, verdict

SAVES = 5
ROWS, DIM = 2_600_000, 64  # with AdaGrad's sums and the average, 2 GB


def one(output: str) -> dict[str, float]:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", GLOO_SOCKET_IFNAME="lo")
    import xdeepfm
    from xdeepfm.pipelines.artifacts.checkpoint import CheckpointSet, Progress
    from xdeepfm.pipelines.resume.datasets import open_dataset
    from xdeepfm.pipelines.storage.lock import Lock
    from xdeepfm.pipelines.training import stages, start
    from xdeepfm.pipelines.training.distributed.ranks import join_ranks
    from xdeepfm.pipelines.training.saver import CheckpointSaver

    words = ["data.generate=2000", f"output={output}", "model.name=dnn", f"model.dim={DIM}"]
    config = xdeepfm.load_config("demo", [*words, f"features.user.hash_buckets={ROWS}"])
    xdeepfm.preprocess(config)
    seconds: dict[str, list[float]] = {"copy": [], "stall": [], "whole": []}
    with join_ranks(config.train) as ranks, Lock(output) as lock:
        dataset, began = open_dataset(config), time.perf_counter()
        model, _ = stages.build_model(config, dataset, ranks, Progress())
        start.start_cold(model, dataset, config.seed)
        seconds["start"] = [time.perf_counter() - began]
        saver = CheckpointSaver(CheckpointSet(output), {}, config.train.checkpoint, ranks, lock)
        for step in range(1, SAVES + 1):
            began = time.perf_counter()
            copies = [part.tensor.clone() for _, part in model.parts()]
            seconds["copy"].append(time.perf_counter() - began)
            size = sum(copy.nbytes for copy in copies)
            del copies
            began = time.perf_counter()
            saver.save(model.parts(), Progress(step), also=lambda: None)
            seconds["stall"].append(time.perf_counter() - began)
            saver.wait_on_all_ranks()
            seconds["whole"].append(time.perf_counter() - began)
    return {"bytes": size} | {name: statistics.median(own) for name, own in seconds.items()}


def stall(folder: Path) -> list[Verdict]:
    found = measure(sys.executable, __file__, folder / "saving")
    print(
        f"  {found['bytes'] / 1e9:.2f} GB: made in {found['start']:.1f} s, copied in "
        f"{found['copy']:.2f} s; a save stalls {found['stall']:.2f} s, and is whole after "
        f"{found['whole']:.1f} s"
    )
    return [
        verdict("A save's stall, as a multiple of a copy", found["stall"] / found["copy"], most=3)
    ]


if __name__ == "__main__":
    print(json.dumps(one(sys.argv[2])))
