"""Prints the places where a training step makes the host wait for the GPU.

    torchrun --standalone --nproc-per-node=gpu -m rigs.step CONFIG [key=value ...]

With no GPU, the ranks stand in for GPUs.
"""

import contextlib
import itertools
import json
import os
import re
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from rigs import stand_in

WARM_STEPS, WATCHED_STEPS = 3, 2
NOT_THE_CAUSE = re.compile(r"/torch/|/rigs/|warnings.py")
# TorchRec reads how many ids a rank is sent, and how many each feature got. That waits for the ids'
# own stream alone, while the GPU has a step's work to do.
IDS_STREAM = {"start_sparse_data_dist", "wait_sparse_data_dist", "dist_init"}


@contextlib.contextmanager
def noting_cuda_waits(note: Callable[[str], None]) -> Iterator[None]:
    torch.cuda.set_sync_debug_mode("warn")
    with warnings.catch_warnings(action="always"):
        warnings.showwarning = lambda message, *_: "synchroniz" in str(message) and note("a wait")
        yield
    torch.cuda.set_sync_debug_mode("default")


def main() -> None:
    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        stand_in.become_gpus()
    from xdeepfm.pipelines.artifacts.checkpoint import Progress
    from xdeepfm.pipelines.config import load_config
    from xdeepfm.pipelines.resume.datasets import open_dataset
    from xdeepfm.pipelines.training import stages, start
    from xdeepfm.pipelines.training.distributed.ranks import join_ranks

    config, waits = load_config(sys.argv[1], sys.argv[2:]), set()

    def note(what: str) -> None:
        frames = [f for f in traceback.extract_stack() if not NOT_THE_CAUSE.search(f.filename)]
        if not IDS_STREAM & {frame.name for frame in frames}:
            places = (f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames[-4:])
            waits.add(f"{what} at {' > '.join(places)}")

    with join_ranks(config.train) as ranks:
        dataset = open_dataset(config)
        model, batches = stages.build_model(config, dataset, ranks, Progress())
        start.start_cold(model, dataset, config.seed)
        stream = itertools.cycle(list(batches.training(0, batches.steps("train"))))

        def steps(count: int) -> None:
            for _ in range(count):
                model.train_step(stream, rate=1)

        steps(WARM_STEPS)
        with (noting_cuda_waits if has_gpu else stand_in.noting_waits)(note):
            steps(WATCHED_STEPS)
        found = {"waits": sorted(set().union(*ranks.gather(waits))), "graphs": model.graphed}
        found["lazy_updates"] = sorted(
            {type(each.lazy_updates).__name__ for each in model.optimizer.tables}
        )
        if ranks.is_leader:
            print(json.dumps(found), flush=True)
        ranks.wait_for_slowest()
        os._exit(0)


if __name__ == "__main__":
    main()
