"""Every CPU speed, side by side with the peers in one run, on one thread a process."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import cin
import scoring
import training
from harness import SAME_FOR_ALL, Verdict, hardware
from matplotlib.figure import Figure

PARTS = ("cin", "training", "ranks", "scoring", "scaling")


def plot(found: list[Verdict], path: Path) -> None:
    figure = Figure(figsize=(7, 0.9 + 0.4 * len(found)), layout="constrained")
    axes, names = figure.subplots(), [each.name for each in found]
    bars = axes.barh(names, [each.value for each in found], 0.6, color="#2b6cb0")
    axes.bar_label(bars, fmt=" {:.3g}x")
    axes.set(xlabel="speed over the faster peer at its best batch size, one CPU thread")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of the peers' environment")
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS)
    parser.add_argument("--pairs", type=int, default=5, help="pairs of runs on one rank and on two")
    parser.add_argument("--plot", type=Path, default=Path("runs/speed.png"))
    arguments = parser.parse_args()
    os.environ.update(SAME_FOR_ALL)
    print(hardware(), flush=True)
    with tempfile.TemporaryDirectory() as folder:
        space = training.Workspace(Path(folder))
        parts = {
            "cin": lambda: cin.on_cpu(arguments.peers),
            "training": lambda: training.beside_peers(space, arguments.peers),
            "ranks": lambda: training.two_ranks(space, arguments.pairs),
            "scoring": lambda: scoring.beside_peers(space, arguments.peers),
            "scaling": lambda: training.scaling(space),
        }
        found = [each for name in arguments.only for each in parts[name]()]
    plot([each for each in found if each.speed], arguments.plot)
    sys.exit(not all(found))


if __name__ == "__main__":
    main()
