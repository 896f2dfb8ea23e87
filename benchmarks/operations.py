"""A profiler's count of the operations in a step of `criteo_1tb`'s model.

One CPU rank takes a GPU's branches, with the CIN in PyTorch and no CUDA graphs.
"""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import torch
from harness import Verdict
from rigs import stand_in
from rigs.criteo import small_criteo

STEPS, LAUNCH = 4, "triton::launch"
ONE_RANK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def count(trace: Path) -> float:
    """An operation that another one calls is a part of it. The loader's thread is not traced."""
    events = [e for e in json.loads(trace.read_text())["traceEvents"] if "dur" in e]
    found, busy_until = 0, 0.0
    for event in sorted(events, key=lambda event: (event["ts"], -event["dur"])):
        is_operation = event["name"].startswith(("aten::", "fbgemm::", "c10d::", LAUNCH))
        if is_operation and event["ts"] >= busy_until:
            found, busy_until = found + 1, event["ts"] + event["dur"]
    return found / STEPS


def in_a_step(folder: Path) -> list[Verdict]:
    (own := folder / "operations").mkdir()
    words = [small_criteo(own, rows=1000, batch_size=64), f"train.profile_steps={STEPS}"]
    words += ["train.fused_cin=false", "train.cuda_graphs=false"]
    for command in (
        ["xdeepfm.jobs.cli", "preprocess"],
        ["torch.distributed.run", *ONE_RANK, __file__],
    ):
        subprocess.run(
            [sys.executable, "-m", *command, *words], check=True, stdout=subprocess.DEVNULL
        )
    print(f"Operations in a step: {count(own / 'run/profile/rank-0.json'):.0f}")
    return []


def _take_gpu_branches() -> None:
    stand_in.become_gpus()
    from triton.runtime.interpreter import GridExecutor

    GridExecutor.__call__ = torch.profiler.record_function(LAUNCH)(GridExecutor.__call__)


if __name__ == "__main__":
    _take_gpu_branches()
    runpy.run_module("xdeepfm.jobs.train", run_name="__main__")
