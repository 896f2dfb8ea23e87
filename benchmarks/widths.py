"""What a quarter of the tables' bytes costs in AUC, when each table has a width of its own.

DATA holds criteo/. The settings are the preset `criteo_sample`. The widths come from the rule that
`xdeepfm plan` uses, so none is chosen by a score. Both counts of bytes include the first-order
weights. Scores are means of three seeds. It resumes if interrupted.
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import verdict
from models import files_of

from xdeepfm.configs.schema import Config, Train
from xdeepfm.model.fields import TableGroup
from xdeepfm.model.network import Network
from xdeepfm.pipelines.config import load_config
from xdeepfm.pipelines.networks.build import network_for
from xdeepfm.pipelines.preprocess.build import preprocess
from xdeepfm.pipelines.training import stages
from xdeepfm.pipelines.training.distributed.ranks import Ranks, join_ranks
from xdeepfm.pipelines.training.memory import fitting_widths, row_bytes

SEEDS = 3
SHARE, MOST_LOSS = 0.25, 0.001
BYTES_PER_ROW: dict[str, Callable[[TableGroup], int]] = {
    "training": lambda group: row_bytes(group, Train()).total,  # with padding and optimiser state
    "exported": lambda group: 4 * group.width,
}
# The bytes that are cut, by `model.dim`. In training a row has at least 4 columns, and so has its
# first-order weight, so only a model of about 32 can lose three quarters of those bytes.
CASES = {32: "training", 10: "exported"}
UNIFORM_DIM = 4  # for comparison: a model that is narrow throughout


def total_bytes(network: Network, count: str) -> int:
    return sum(
        members[0].rows * BYTES_PER_ROW[count](group)
        for group in network.groups.values()
        for members in group.tables().values()
    )


class Runs:
    def __init__(self, data: Path, output: Path, model: str, ranks: Ranks) -> None:
        self.output, self.ranks = output / model, ranks
        self.base = {"base": "criteo_sample", "data": files_of(data, "criteo")}
        self.base |= {"dataset": {"url": str(output / "dataset")}, "model": {"name": model}}
        self.dataset = preprocess(self.config(UNIFORM_DIM, {}))

    def config(self, dim: int, widths: dict[str, int], seed: int = 0) -> Config:
        output = self.output / f"{dim}-{'own' if widths else 'same'}-{seed}"
        words = [f"features.{name}.dim={width}" for name, width in widths.items()]
        return load_config(
            self.base, [f"output={output}", f"model.dim={dim}", f"seed={seed}", *words]
        )

    def network(self, dim: int, widths: dict[str, int]) -> Network:
        return network_for(self.config(dim, widths), self.dataset)

    def test_auc(self, dim: int, widths: dict[str, int]) -> float:
        """Trains each seed, prints a row of the table, and returns the mean test AUC."""
        runs = [stages.train(self.config(dim, widths, seed), self.ranks) for seed in range(SEEDS)]
        valid, test = (np.array([run[split]["auc"] for run in runs]) for split in ("valid", "test"))
        cells = [
            str(dim),
            ", ".join(map(str, sorted(set(widths.values())))) or "none",
            *(f"{total_bytes(self.network(dim, widths), n) / 1e6:.2f}" for n in BYTES_PER_ROW),
            *(f"{aucs.mean():.4f} ± {aucs.std(ddof=1):.4f}" for aucs in (valid, test)),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        return float(test.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--model", default="xdeepfm")
    parser.add_argument("--dims", nargs="+", type=int, default=list(CASES), choices=CASES)
    parser.add_argument("--output", type=Path, default=Path("runs/widths"))
    arguments = parser.parse_args()
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    losses = {}
    with join_ranks(Train(device="cpu")) as ranks:
        runs = Runs(arguments.data, arguments.output, arguments.model, ranks)
        print("| `model.dim` | Own widths | Training, MB | Exported, MB | Valid AUC | Test AUC |")
        print("|---" * 6 + "|")
        for dim in arguments.dims:
            whole, count = runs.network(dim, {}), CASES[dim]
            widths = fitting_widths(whole, SHARE * total_bytes(whole, count), BYTES_PER_ROW[count])
            assert widths
            name = f"Test AUC lost with a quarter of the {count} bytes of model.dim={dim}"
            losses[name] = runs.test_auc(dim, {}) - runs.test_auc(dim, widths)
        runs.test_auc(UNIFORM_DIM, {})
    verdicts = [verdict(name, loss, most=MOST_LOSS) for name, loss in losses.items()]
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
