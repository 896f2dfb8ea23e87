"""How much of the ranking quality that position bias costs `data.position` recovers.

tests/rigs/slates.py generates the log. Each way trains the default model, and ranks fresh slates.
Quality is their NDCG with the true relevance as the gain, as a mean over the seeds. The cost of the
bias is the gap between a model that ignores the position, and one that learns it from a log whose
slates were shuffled.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from harness import verdict
from rigs.slates import Slates, ndcg

from xdeepfm import Scorer
from xdeepfm.configs.schema import Train
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.distributed.ranks import Ranks, join_ranks
from xdeepfm.pipelines.training.export import export

TEST_SLATES = 5000
ONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


@dataclass
class Way:
    name: str
    overrides: tuple[str, ...] = ()
    shuffled: bool = False


BIASED, POSITION = Way("No position"), Way("`data.position`", ("data.position=slot",))
UNBIASED = Way("`data.position`, on a shuffled log", POSITION.overrides, shuffled=True)
WAYS = [BIASED, Way("A feature, set to 1 in scoring", ("features.slot={}",)), POSITION, UNBIASED]


def measure(way: Way, world: Slates, slates: int, ranks: Ranks) -> tuple[float, float]:
    """Returns the NDCG, and the mean prediction over the mean relevance."""
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(world.log(slates, shuffled=way.shuffled), log := Path(folder, "log.parquet"))
        data = {"format": "parquet", "train": str(log), "label": "clicked", "group": "request"}
        tree = {
            "output": f"{folder}/run",
            "seed": world.seed,
            "data": data | {"split": {"test": 0}},
            "features": {name: {} for name in ("user", "segment", "item", "genre")},
            "train": {"device": "cpu"},
        }
        config = load_config(tree, way.overrides)
        preprocess(config)
        stages.train(config, ranks)
        export(config)
        rows = world.log(TEST_SLATES, part=1)
        at_top = rows.drop_columns("slot").append_column("slot", [np.ones(len(rows), int)])
        scores = Scorer(config.output).predict(at_top)["probability"]
    return ndcg(rows, scores), scores.mean() / rows["relevance"].to_numpy().mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slates", type=int, default=10_000, help="of 10 rows, in the log")
    parser.add_argument("--noise", type=float, default=Slates.noise, help="of the old ranker")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    arguments = parser.parse_args()
    os.environ.update(ONE_RANK, MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    results: dict[str, list[tuple[float, float]]] = {way.name: [] for way in WAYS}
    with join_ranks(Train(device="cpu")) as ranks:
        for seed in arguments.seeds:
            world = Slates(noise=arguments.noise, seed=seed)
            for way in WAYS:
                results[way.name].append(found := measure(way, world, arguments.slates, ranks))
                print(f"Seed {seed}. {way.name}: {found[0]:.4f}, {found[1]:.2f}", flush=True)
    means = {name: np.mean(own, 0) for name, own in results.items()}
    biased, unbiased = means[BIASED.name][0], means[UNBIASED.name][0]
    recovered = {name: (own[0] - biased) / (unbiased - biased) for name, own in means.items()}
    print("| Way | NDCG | Recovered | Prediction over relevance |\n|---|---|---|---|")
    for name, (quality, level) in means.items():
        print(f"| {name} | {quality:.4f} | {recovered[name]:.0%} | {level:.2f} |")
    sys.exit(not verdict("Recovered by data.position", recovered[POSITION.name], least=0.9))


if __name__ == "__main__":
    main()
