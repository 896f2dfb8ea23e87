"""Kills ranks and nodes in four trainings, the last of which also changes its number of ranks."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from rigs.kills import drill


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    with tempfile.TemporaryDirectory() as name:
        words = [
            "demo",
            "data.generate=30000",
            f"dataset.url={name}/dataset",
            "train.epochs=3",
            "train.batch_size=256",
            "train.wide.optimizer=ftrl",
            "train.table_sharding.user=row_wise",
        ]
        subprocess.run(
            [sys.executable, "-m", "xdeepfm.jobs.preprocess", *words, f"output={name}"], check=True
        )
        passed = True
        for number, resize in enumerate([False, False, False, True]):
            difference, torn = drill(Path(name), words, 5, seed * 4 + number, resize)
            passed &= difference <= (1e-4 if resize else 0)
            print(
                f"run {number + 1}: 5 kills, {torn} during a save; largest difference "
                f"{difference:g}",
                flush=True,
            )
    sys.exit(not passed)


if __name__ == "__main__":
    main()
