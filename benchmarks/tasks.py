"""The time of a training step with three tasks, over that with one, through `xdeepfm train`."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from harness import hardware, verdict
from training import ROWS, Workspace, shaped

TASKS = ["tasks.like={label: liked, given: label}", "tasks.watch={kind: regression}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        space, draw = Workspace(Path(folder)), np.random.default_rng(0)
        for path in (space.folder / f"{name}.parquet" for name in ("valid", ROWS)):
            rows = pq.read_table(path)
            liked = rows["label"].to_numpy() & (draw.random(len(rows)) < 0.3)
            rows = rows.append_column("liked", [liked])
            pq.write_table(rows.append_column("watch", [draw.gamma(2, size=len(rows))]), path)
        config, three = space.config(), [*TASKS, f"dataset.url={folder}/with-tasks"]
        space.command("preprocess", config, *three)

        def slower(name: str, shape: list[str], sharings: list[str], repeats: int) -> list[float]:
            """Runs take turns, so that a slow spell of the machine falls on all of them."""
            ratios: dict[str, list[float]] = {sharing: [] for sharing in sharings}
            for turn in range(repeats):
                one = space.train(f"{name}, one task, {turn}", config, *shape)
                for sharing, found in ratios.items():
                    words = [*shape, *three, f"model.sharing={sharing}"]
                    run = space.train(f"{name}, {sharing}, {turn}", config, *words)
                    found.append(one.rows_per_second / run.rows_per_second)
            return [statistics.median(found) for found in ratios.values()]

        shared, mmoe, ple = slower("default", [], ["shared", "mmoe", "ple"], repeats)
        (paper,) = slower("paper", shaped("paper"), ["shared"], 1)
    print(f"With mmoe: {mmoe:.3g}. With ple: {ple:.3g}. Shared, at the paper's size: {paper:.3g}")
    sys.exit(not verdict("Three tasks, as a multiple of one, shared", shared, most=1.4))


if __name__ == "__main__":
    main()
