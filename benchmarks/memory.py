"""Peak memory with one 4 GB table, sharded row-wise on two ranks and whole on one.

Each process's peak is taken above its peak in the same job with a tiny table. Where memory is free,
that includes the copy of its shard that a rank saves from.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import hardware, verdict
from rigs.processes import descendants

DIM = 64


def peaks(words: list[str], pause: float = 0.02) -> list[int]:
    """The peak resident bytes of each rank that a command starts, or else of the command."""
    child = subprocess.Popen(
        [sys.executable, "-m", "xdeepfm.jobs.cli", *words], stdout=subprocess.DEVNULL
    )
    found = {}
    while child.poll() is None:
        for pid in descendants(child.pid)[1:] if words[0] == "train" else [child.pid]:
            try:
                found[pid] = 1024 * int(
                    re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]
                )
            except (OSError, IndexError):
                continue
        time.sleep(pause)
    if child.returncode:
        sys.exit(f"{words} failed")
    return list(found.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    rows = int(parser.parse_args().gigabytes * 1e9 / (4 * DIM))
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        used: dict[tuple[int, int], list[int]] = {}
        for buckets in (100, rows):
            words = [
                "demo",
                "data.generate=20000",
                f"dataset.url={folder}/{buckets}",
                f"features.user.hash_buckets={buckets}",
                "model.name=dnn",
                f"model.dim={DIM}",
                "train.epochs=1",
                "train.average=0",
                "train.deep.optimizer=rowwise_adagrad",
                "train.table_sharding.user=row_wise",
            ]
            peaks(["preprocess", *words, f"output={folder}"])
            for ranks in (1, 2):
                with tempfile.TemporaryDirectory(dir=folder) as output:
                    settings = [*words, f"output={output}", f"train.nproc={ranks}"]
                    used[buckets, ranks] = [
                        max(peaks(["train", *settings])),
                        *peaks(["export", *settings]),
                    ]
    above = {
        ranks: [
            large - tiny for large, tiny in zip(used[rows, ranks], used[100, ranks], strict=True)
        ]
        for ranks in (1, 2)
    }
    for ranks, (training, export) in above.items():
        print(
            f"{ranks} rank(s): the fullest rank {training / 1e9:.2f} GB, export "
            f"{export / 1e9:.2f} GB above idle"
        )
    sys.exit(
        not verdict(
            "two ranks' peak, as a multiple of one's", max(above[2]) / max(above[1]), most=0.65
        )
    )


if __name__ == "__main__":
    main()
