"""A profiler's count of operations in a step of `criteo_1tb`'s model, over the first release's.

Both take their GPU branches on one CPU rank, with the CIN in PyTorch and no CUDA graphs.
"""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import torch
from harness import Verdict, first_release, verdict
from step import small_criteo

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


def beside_first_release(folder: Path) -> list[Verdict]:
    counts = {}
    for version, env in (("first", first_release(folder)), ("now", {})):
        (own := folder / f"operations-{version}").mkdir()
        words = [small_criteo(own, rows=1000, batch_size=64), f"train.profile_steps={STEPS}"]
        words += ["train.fused_cin=false", *(["train.cuda_graphs=false"] if not env else [])]
        training = ["torch.distributed.run", *ONE_RANK, __file__, version]
        for command in (["xdeepfm.jobs.cli", "preprocess"], training):
            run = [sys.executable, "-m", *command, *words]
            subprocess.run(run, env=os.environ | env, check=True, stdout=subprocess.DEVNULL)
        counts[version] = count(own / "run/profile/rank-0.json")
    print(f"  {counts['first']:.0f} operations in the first release, and {counts['now']:.0f} now")
    return [verdict("Operations in a step", counts["now"] / counts["first"], most=0.5)]


def _is_cpu_but_to_xdeepfm(tensor: torch.Tensor) -> bool:
    asker = sys._getframe(1).f_globals["__name__"]
    return tensor.device.type == "cpu" and not asker.startswith("xdeepfm")


def _take_gpu_branches(version: str) -> None:
    if version == "first":
        from xdeepfm.model.cin import module

        torch.Tensor.is_cpu = property(_is_cpu_but_to_xdeepfm)
        module.TILE_VALUES["cpu"] = module.TILE_VALUES["cuda"]
        return
    import stand_in

    stand_in.become_gpus()
    from triton.runtime.interpreter import GridExecutor

    GridExecutor.__call__ = torch.profiler.record_function(LAUNCH)(GridExecutor.__call__)


if __name__ == "__main__":
    _take_gpu_branches(sys.argv.pop(1))
    runpy.run_module("xdeepfm.jobs.train", run_name="__main__")
