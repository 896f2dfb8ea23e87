"""What pretrained vectors add on MovieLens, under each way of training them.

The films' vectors are an SVD of the ratings in three quarters of the training file, and the model
trains on the last quarter alone. DATA holds movielens/. Scores are means of three seeds.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from models import files_of, mean_and_spread, sweep

DIM = 10
WAYS = {
    "No vectors": {"features.movie_id.vectors": [None]},
    "The defaults": {},
    "Frozen": {"train.vectors.frozen": [True]},
    "Trained as any other table": {"train.vectors.l2": [None], "train.vectors.lr_factor": [1]},
}


def config_with_vectors(data: Path, output: Path) -> dict:
    files = files_of(data, "movielens")
    rows = pd.read_csv(files["train"], dtype={"zip": str})
    earlier, own = rows[: len(rows) * 3 // 4], rows[len(rows) * 3 // 4 :]
    liked = 2.0 * earlier.pivot_table("label", "movie_id", "user_id") - 1
    left, sizes, _ = np.linalg.svd(liked.fillna(0), full_matrices=False)
    vectors = left[:, :DIM] * sizes[:DIM]
    table = pd.DataFrame({"id": liked.index, "vector": list(vectors / vectors.std() / DIM**0.5)})
    table.to_parquet(output / "vectors.parquet")
    own.to_csv(output / "train.csv", index=False)
    return {
        "base": "movielens",
        "data": files | {"train": str(output / "train.csv")},
        "features": {"movie_id": {"vectors": str(output / "vectors.parquet")}},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--output", type=Path, default=Path("runs/pretrained"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    config = config_with_vectors(arguments.data, arguments.output)
    config["dataset"] = {"url": str(arguments.output / "datasets")}
    for number, (name, grid) in enumerate(WAYS.items()):
        (row,) = sweep(
            config | {"sweep": grid | {"seed": [0, 1, 2]}}, arguments.output / str(number)
        )
        scores = (mean_and_spread(row, f"{split}_auc") for split in ("valid", "test"))
        print("{}: validation {}, test {}".format(name, *scores), flush=True)


if __name__ == "__main__":
    main()
