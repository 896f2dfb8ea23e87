"""Measures training on one GPU, beside FuxiCTR and DeepCTR-Torch, within a time budget.

Every measurement has a worker process. The workers first prepare side by side: they import, build
datasets and compile. Then they take turns, so that each is timed on an otherwise idle machine.
docs/benchmarks.md describes the method.
"""

import argparse
import contextlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from gpu_worker import REPORT_PREFIX
from harness import SAME_FOR_ALL, SHAPES, TABLE_ROWS, hardware
from rigs.processes import kill_tree

PEERS = {"fuxictr": "FuxiCTR", "deepctr": "DeepCTR-Torch"}
LARGE_TABLE_ROWS = 15 * 10**9 // (128 * 4)  # 15 GB of float32 weights at width 128
PREPARATION_SHARE = 0.4  # of the budget
# The time that is left is shared among the remaining turns in these proportions.
COMPILED_WEIGHT, EAGER_WEIGHT, OUR_WEIGHT = 1, 3, 10
OVERRUN = 1.5  # a turn may take this many times its share, since most turns need less
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Case:
    title: str
    preset: str
    overrides: list[str]
    batch: int
    table_rows: int


def _towers(shape: str) -> list[str]:
    maps, units = SHAPES[shape]
    return [f"model.cin.layers={maps}", f"model.dnn.layers={units}"]


# As in NVIDIA's DLRM, the 13 counts have no embeddings and reach only the bottom MLP.
DLRM = [
    "model.name=dlrm",
    "model.bottom=[512, 256]",
    "model.dnn.layers=[1024, 1024, 512, 256]",
    *(f"features.I{number}.encoding=log" for number in range(1, 14)),
]
CASES = {
    "paper": Case("xDeepFM at the paper's size", "criteo", _towers("paper"), 8192, TABLE_ROWS),
    "narrow": Case("The narrow xDeepFM", "criteo", _towers("narrow"), 65536, TABLE_ROWS),
    "criteo_1tb": Case("criteo_1tb's model", "criteo_1tb", [], 65536, LARGE_TABLE_ROWS),
    "dlrm": Case("DLRM at NVIDIA's size", "criteo_1tb", DLRM, 65536, LARGE_TABLE_ROWS),
}


@dataclass(frozen=True)
class Size:
    device: str
    log_rows: int
    divisor: int  # of each case's batch and table rows
    our_seconds: float  # for which training from Parquet is timed
    peer_seconds: float  # for which a peer is timed in each mode and at each batch size
    eager_batches: dict[str, list[int]]  # of the peers, by case
    compiled_batches: dict[str, list[int]]


SIZES = {
    "full": Size(
        device="cuda",
        log_rows=1_000_000,
        divisor=1,
        our_seconds=4.0,
        peer_seconds=0.4,
        eager_batches={"paper": [1024, 4096, 16384], "narrow": [8192, 32768, 131072]},
        compiled_batches={"paper": [4096, 16384], "narrow": [32768, 131072]},
    ),
    "tiny": Size(
        device="cpu",
        log_rows=2000,
        divisor=512,
        our_seconds=0.2,
        peer_seconds=0.0,
        eager_batches={"paper": [4], "narrow": [16, 32]},
        compiled_batches={"narrow": [32]},
    ),
}


@dataclass
class Worker:
    """A process that prepares at once, and measures when it is given its turn."""

    case: str
    weight: int
    task: dict[str, Any]  # the arguments of its script's `main`
    folder: Path
    process: subprocess.Popen[bytes] = field(init=False)
    cut: str | None = None  # the reason, if it was stopped

    def start(self, python: str, script: str, env: dict[str, str]) -> None:
        self.folder.mkdir()
        command = [python, Path(__file__).with_name(script), json.dumps(self.task)]
        with (self.folder / "out").open("w") as out, (self.folder / "errors").open("w") as errors:
            self.process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=out, stderr=errors, env=env
            )

    def reports(self, event: str) -> list[dict[str, Any]]:
        whole_lines = (self.folder / "out").read_text(errors="replace").split("\n")[:-1]
        own = (line for line in whole_lines if line.startswith(REPORT_PREFIX))
        found = (json.loads(line.removeprefix(REPORT_PREFIX)) for line in own)
        return [report for report in found if report["event"] == event]

    def is_preparing(self) -> bool:
        return self.process.poll() is None and not self.reports("ready")

    def take_turn(self, seconds: float) -> None:
        if self.process.poll() is not None:
            return
        try:
            self.process.communicate(b"\n", timeout=seconds)
        except subprocess.TimeoutExpired:
            self.stop(f"was cut after {seconds:.0f} s of its turn")

    def stop(self, reason: str) -> None:
        if self.process.poll() is None:
            self.cut = reason
            kill_tree(self.process.pid)
            self.process.wait()

    def problem(self) -> str | None:
        """Returns the reason why the worker did not finish, or None if it finished."""
        if reported := self.reports("problem"):
            return reported[0]["problem"]
        if self.cut or not self.process.returncode:
            return self.cut
        errors = (self.folder / "errors").read_text(errors="replace").strip().splitlines()
        return f"failed with status {self.process.returncode}: {' '.join(errors[-2:])[-300:]}"


def our_worker(name: str, size: Size, overrides: list[str], folder: Path) -> Worker:
    case = CASES[name]
    settings = [f"train.batch_size={case.batch // size.divisor}", f"train.device={size.device}"]
    task = {
        "folder": str(folder / name),
        "preset": case.preset,
        "overrides": [*case.overrides, *settings, *overrides],
        "rows": size.log_rows,
        "table_rows": case.table_rows // size.divisor,
        "seconds": size.our_seconds,
    }
    return Worker(name, OUR_WEIGHT, task, folder / name)


def peer_workers(name: str, size: Size, folder: Path) -> list[Worker]:
    """Each compiled batch size has a worker, so that the compilations run side by side."""
    plans = [(COMPILED_WEIGHT, ["compiled"], [n]) for n in size.compiled_batches.get(name, [])]
    if name in size.eager_batches:
        plans.insert(0, (EAGER_WEIGHT, ["float32", "bfloat16"], size.eager_batches[name]))
    workers = []
    for library in PEERS:
        for number, (weight, modes, batches) in enumerate(plans):
            task = {"library": library, "shape": name, "modes": modes, "batches": batches}
            task |= {"device": size.device, "seconds": size.peer_seconds}
            workers.append(Worker(name, weight, task, folder / f"{name}-{library}-{number}"))
    return workers


def environment(size: Size) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0))
    settings = {
        # `xdeepfm train` gives a single rank all the cores.
        "OMP_NUM_THREADS": str(cores if size.device == "cuda" else 1),
        "TORCHINDUCTOR_COMPILE_THREADS": str(max(1, cores // 8)),  # eight workers compile at once
    }
    return SAME_FOR_ALL | settings | dict(os.environ)


def run(workers: list[Worker], started: float, budget: float) -> None:
    """Waits for the workers to prepare, gives each its turn, and cuts those that overrun."""
    limit = PREPARATION_SHARE * budget
    while time.monotonic() - started < limit and any(each.is_preparing() for each in workers):
        time.sleep(POLL_SECONDS)
    for worker in workers:
        if worker.is_preparing():
            worker.stop(f"was cut after {limit:.0f} s of preparing")
    print(f"Preparing took {time.monotonic() - started:.0f} s.", flush=True)

    waiting = [worker for worker in workers if worker.process.poll() is None]
    for at, worker in enumerate(waiting):
        share = worker.weight / sum(each.weight for each in waiting[at:])
        left = max(0.0, started + budget - time.monotonic())
        worker.take_turn(left * min(1.0, OVERRUN * share))


def print_versions(label: str, workers: list[Worker]) -> None:
    if reports := [report for worker in workers for report in worker.reports("versions")]:
        versions = (f"{name} {version}" for name, version in reports[0]["versions"].items())
        print(f"{label}: {', '.join(versions)}")


def print_ours(worker: Worker, device: str) -> None:
    for found in worker.reports("dataset"):
        print(f"  Log: {found['rows']:,} rows with {found['distinct_ids']:,} distinct ids")
    for found in worker.reports("model"):
        print(
            f"  Batch {found['batch']:,}, {found['table_bytes'] / 1e9:.3g} GB of tables, "
            f"{found['precision']}, fused CIN {'on' if found['fused'] else 'off'}, "
            f"CUDA graphs {'on' if found['graphed'] else 'off'}"
        )
    for found in worker.reports("memory"):
        print(f"  From memory: {found['speed']:,.0f} rows/s")
    for found in worker.reports("parquet"):
        print(f"  From Parquet: {found['speed']:,.0f} rows/s")
        print(f"  Waiting for data: {found['waiting']:.1%}")
    for found in worker.reports("profile"):
        unit, work = ("GPU", "kernels") if device == "cuda" else ("CPU", "operators")
        print(f"  {unit} busy: {found['busy']:.1%} of a profiled step of {found['step_ms']:.2f} ms")
        print(f"  Costliest of {found['launches']:,.0f} {work} a step:")
        for name, milliseconds in found["costliest"]:
            print(f"    {milliseconds:8.3f} ms  {name[:110]}")
    if problem := worker.problem():
        print(f"  xdeepfm {problem}")


def print_peers(workers: list[Worker], ours: Worker, device: str) -> None:
    """Prints every peer's trial, whether or not it finished, and our ratio to the fastest."""
    labels = {
        "float32": "TF32" if device == "cuda" else "float32",
        "bfloat16": "bfloat16",
        "compiled": "compiled bfloat16",
    }
    speeds, unfinished = {}, 0
    for worker in workers:
        reports = {(found["mode"], found["batch"]): found for found in worker.reports("peer")}
        for mode in worker.task["modes"]:
            for batch in worker.task["batches"]:
                trial = f"{PEERS[worker.task['library']]}, {labels[mode]}, batch {batch:,}"
                found = reports.get((mode, batch)) or {"problem": worker.problem()}
                if "speed" in found:
                    speeds[trial] = found["speed"]
                    print(f"  {trial}: {found['speed']:,.0f} rows/s")
                else:
                    unfinished += 1
                    print(f"  {trial}: {found['problem']}")
    if not speeds or not (parquet := ours.reports("parquet")):
        print("  There is no ratio to the faster peer, because one side has no figure.")
        return
    best = max(speeds, key=speeds.__getitem__)
    caveat = f"; {unfinished} of the peers' trials gave no figure" if unfinished else ""
    ratio = parquet[0]["speed"] / speeds[best]
    print(f"  From Parquet, over the faster peer at its best: {ratio:.2f} times ({best}){caveat}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="full", help="tiny runs on a CPU")
    parser.add_argument("--peers", metavar="PYTHON", help="the Python of the peers' environment")
    parser.add_argument("--case", choices=CASES, action="append", help="run only this; repeatable")
    parser.add_argument("--seconds", type=float, default=280, help="the whole run's time budget")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="config of our cases")
    arguments = parser.parse_args()
    if arguments.peers and not shutil.which(arguments.peers):
        parser.error(f"There is no Python at {arguments.peers}. Run `make .peers/installed`.")
    return arguments


def main() -> int:
    started, arguments = time.monotonic(), parse_arguments()
    size, names = SIZES[arguments.size], list(dict.fromkeys(arguments.case or CASES))
    if size.device == "cuda" and not torch.cuda.is_available():
        sys.exit("The full size needs a GPU, and PyTorch finds none. `--size tiny` runs on a CPU.")
    card = "none is used"
    if size.device == "cuda":
        properties = torch.cuda.get_device_properties(0)
        card = f"{properties.name}, {properties.total_memory / 1e9:.0f} GB"
    print(f"GPU: {card}\nHost: {hardware()}, Python {platform.python_version()}", flush=True)

    with contextlib.ExitStack() as stack:
        folder, env = Path(stack.enter_context(tempfile.TemporaryDirectory())), environment(size)
        ours = [our_worker(name, size, arguments.overrides, folder) for name in names]
        peers = [w for name in names if arguments.peers for w in peer_workers(name, size, folder)]
        for workers, python, script in (
            (ours, sys.executable, "gpu_ours.py"),
            (peers, arguments.peers, "gpu_peers.py"),
        ):
            for worker in workers:
                worker.start(python, script, env)
                stack.callback(worker.stop, "was interrupted")
        # The peers go first, so that they have left the GPU's memory before the large tables come.
        run([*peers, *ours], started, arguments.seconds)

        print_versions("xdeepfm runs on", ours)
        print_versions("The peers run on", peers)
        if not arguments.peers:
            print("The peers are not timed, because --peers was not given.")
        for worker in ours:
            print(f"\n{CASES[worker.case].title} ({worker.case})")
            print_ours(worker, size.device)
            if own_peers := [peer for peer in peers if peer.case == worker.case]:
                print_peers(own_peers, worker, size.device)
        print(f"\nThe benchmark took {time.monotonic() - started:.0f} s.")
        if any(worker.cut for worker in [*peers, *ours]):
            print(
                "A larger --seconds, or fewer cases with --case, gives more time to what was cut."
            )
        for worker in ours:
            if worker.problem() and not worker.cut:
                errors = (worker.folder / "errors").read_text(errors="replace")
                print(f"\nThe end of {worker.case}'s log:\n{errors[-3000:]}", file=sys.stderr)
        return int(any(worker.problem() for worker in ours))


if __name__ == "__main__":
    sys.exit(main())
