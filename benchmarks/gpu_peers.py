"""This worker of gpu.py times a peer's xDeepFM. It runs in the peers' environment.

The peer gets rows that are already on the device, the fused Adam, and no L2, dropout, weight
averaging or gradient clipping.
"""

import gc
import itertools
import json
import os
import sys
from collections.abc import Callable

import numpy as np
import peers
import torch
from gpu_worker import describe_error, report, report_versions, run_steps, wait_for_turn
from harness import FIELDS, SHAPES, TABLE_ROWS
from torch import nn

HELD_BATCHES = 4


def training_step(
    model: nn.Module, library: str, mode: str, batch: int, device: str
) -> Callable[[], None]:
    """Returns a function that trains on one batch. The mode `compiled` also uses bfloat16."""
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    forward = torch.compile(model, dynamic=False) if mode == "compiled" else model
    draw = np.random.default_rng(0)
    ids = peers.skewed_ids(draw, (HELD_BATCHES, batch, FIELDS)) % (TABLE_ROWS // FIELDS)
    inputs = torch.from_numpy(ids).to(device, torch.float32 if library == "deepctr" else None)
    labels = torch.from_numpy(draw.random((HELD_BATCHES, batch, 1)) < 0.26).float().to(device)
    batches = itertools.cycle(zip(inputs, labels, strict=True))

    def step() -> None:
        rows, targets = next(batches)
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=mode != "float32"):
            scores = forward(rows)
        nn.functional.binary_cross_entropy(scores.float(), targets).backward()
        optimizer.step()

    return step


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def main(
    library: str, shape: str, modes: list[str], batches: list[int], device: str, seconds: float
) -> None:
    report_versions("fuxictr", "deepctr-torch")
    torch.set_flush_denormal(True)
    if device == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
    model = peers.network(library, *SHAPES[shape], device=device).train()
    steps = {
        (mode, batch): training_step(model, library, mode, batch, device)
        for mode in modes
        for batch in batches
    }
    for (mode, _), step in steps.items():
        if mode == "compiled":  # the first steps compile, which must not use up the worker's turn
            run_steps(step, 0, device)
    release_memory()
    wait_for_turn()

    for mode, batch in list(steps):
        step = steps.pop((mode, batch))
        try:
            run_steps(step, 0, device)
            count, elapsed = run_steps(step, seconds, device)
            report("peer", mode=mode, batch=batch, speed=count * batch / elapsed)
        except Exception as error:
            report("peer", mode=mode, batch=batch, problem=describe_error(error))
        torch.cuda.empty_cache()


if __name__ == "__main__":
    try:
        main(**json.loads(sys.argv[1]))
    except Exception as error:
        report("problem", problem=describe_error(error))
        raise
    os._exit(0)  # an orderly exit of PyTorch would take seconds from the next turn
