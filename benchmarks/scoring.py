"""Scoring and ranking raw rows at the paper's size, beside the peers' forward pass alone."""

import json
import sys
import time

import numpy as np
import peers
from harness import BATCH, Verdict, measure, seconds_per_row, verdict
from training import Workspace, best_peer, raw_rows, shaped

from xdeepfm import Scorer

CANDIDATES, REQUESTS = 500, 500
CONTEXT = peers.NAMES[:19]
PEER_BATCHES = (16, 32, 64, 125, 250, CANDIDATES)


def one(bundle: str) -> dict[str, float]:
    scorer, rows, times = Scorer(bundle), raw_rows(BATCH), []
    speed = 1 / seconds_per_row(lambda: scorer.score(rows), BATCH)
    for request in range(REQUESTS):
        rows = raw_rows(CANDIDATES, request).drop_columns("label")
        (context,) = rows.select(CONTEXT).slice(0, 1).to_pylist()
        candidates = rows.drop_columns(CONTEXT).to_pylist()
        start = time.perf_counter()
        scorer.rank(context, candidates, 10)
        times.append(time.perf_counter() - start)
    return {"speed": speed, "median": np.median(times), "slow": np.percentile(times, 99)}


def beside_peers(space: Workspace, python: str) -> list[Verdict]:
    words = [space.config(), f"output={space.folder}/paper", *shaped("paper")]
    for stage in ("train", "export"):
        space.command(stage, *words)
    ours = measure(sys.executable, __file__, space.folder / "paper")
    speeds = best_peer(python, "score", "paper", PEER_BATCHES)
    forward = CANDIDATES / speeds["fuxictr"]
    print(
        f"  xdeepfm scores {ours['speed']:,.0f} raw rows/s. It ranks {CANDIDATES} candidates in "
        f"{ours['median'] * 1e3:.1f} ms (99th percentile {ours['slow'] * 1e3:.1f} ms); FuxiCTR's "
        f"forward pass takes {forward * 1e3:.0f} ms"
    )
    return [
        verdict("Scoring", ours["speed"] / max(speeds.values()), least=10, speed=True),
        verdict(f"Ranking {CANDIDATES} candidates", forward / ours["median"], least=5, speed=True),
    ]


if __name__ == "__main__":
    print(json.dumps(one(sys.argv[2])))
