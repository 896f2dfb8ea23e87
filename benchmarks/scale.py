"""What a large job and a small one spend outside the step's arithmetic."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import loading
import operations
import planning
import saving
from harness import SAME_FOR_ALL, Verdict, hardware

SMALL_RUNS = 3


def small_run(folder: Path) -> list[Verdict]:
    """`xdeepfm run` on 10,000 rows, with the default of one rank. No kernel is built beforehand."""
    seconds = []
    for turn in range(SMALL_RUNS):
        own = folder / f"small-{turn}"
        words = ["run", "demo", "data.generate=10000", "train.nproc=1", f"output={own}/run"]
        env = os.environ | {"XDG_CACHE_HOME": str(own / "cache")}
        del env["OMP_NUM_THREADS"]
        start = time.perf_counter()
        command = [sys.executable, "-m", "xdeepfm.jobs.cli", *words]
        subprocess.run(command, env=env, check=True, capture_output=True)
        seconds.append(time.perf_counter() - start)
    print(f"`run` on 10,000 rows: {statistics.median(seconds):.1f} s")
    return []


PARTS = {
    "operations": operations.in_a_step,
    "loader": loading.speeds,
    "planning": lambda folder: planning.growth(),
    "saving": saving.stall,
    "start": small_run,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS)
    arguments = parser.parse_args()
    os.environ.update(SAME_FOR_ALL, GLOO_SOCKET_IFNAME="lo")
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        found = [each for name in arguments.only for each in PARTS[name](Path(folder))]
    sys.exit(not all(found))


if __name__ == "__main__":
    main()
