"""Every model on the real data sets, as one table of test AUC and logloss.

DATA holds criteo/, movielens/ and frappe/ with train, valid and test files, and adult/ as it is
published. Any other set has a folder of its name, but `criteo_sample` reads criteo/. Each model is
run for each seed. It resumes if interrupted.
"""

import argparse
import csv
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from xdeepfm.configs.models import MODELS

SETS = ("criteo", "movielens", "frappe", "adult")
# These are for the models that their presets name.
OTHER_SETS = ("criteo_sample", "movielens_1m", "frappe_full", "census")
Row = dict[str, str]


def files_of(data: Path, name: str) -> dict[str, str]:
    if name == "adult":
        return {"train": f"{data}/adult/adult.data", "test": f"{data}/adult/adult.test"}
    folder, splits = data / name.removesuffix("_sample"), ("train", "valid", "test")
    return {split: str(next(folder.glob(f"{split}.*"))) for split in splits}


def sweep(config: dict[str, Any], output: Path, *grid: str) -> list[Row]:
    """The rows of its results.csv."""
    output.parent.mkdir(parents=True, exist_ok=True)
    path = output.with_suffix(".yaml")
    path.write_text(json.dumps(config | {"output": str(output)}))
    command = [sys.executable, "-m", "xdeepfm.jobs.cli", "sweep", path, *grid]
    subprocess.run(command, stdout=sys.stderr, check=True)
    with (output / "results.csv").open() as file:
        return list(csv.DictReader(file))


def mean_and_spread(row: Row, column: str) -> str:
    spread = row[f"{column}_sd"]
    return f"{float(row[column]):.4f}" + (f" ± {float(spread):.4f}" if spread else "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS + OTHER_SETS)
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("runs/models"))
    arguments = parser.parse_args()
    grid = {"model.name": arguments.models, "seed": list(range(arguments.seeds))}
    cells: dict[str, list[str]] = {model: [] for model in arguments.models}
    for name in arguments.sets:
        config = {"base": name, "data": files_of(arguments.data, name), "sweep": grid}
        for row in sweep(config, arguments.output / name):
            tasks = [key for key in row if key.startswith("test_tasks.") and key[-3:] != "_sd"]
            aucs = " and ".join(mean_and_spread(row, key) for key in ["test_auc", *tasks])
            cells.get(row["model.name"], []).append(f"{aucs} / {float(row['test_logloss']):.4f}")
    print(f"| Model | {' | '.join(arguments.sets)} |\n|---{'|---' * len(arguments.sets)}|")
    for model, scores in cells.items():
        print(f"| `{model}` | {' | '.join(scores)} |")


if __name__ == "__main__":
    main()
