"""Attention over a history, beside a mean-pooled bag of it, and beside no history.

In the generated log only the history's match with the item predicts the click. DATA holds
movielens_raw/ and ebnerd/. Scores are means of three seeds. It resumes if interrupted.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from harness import verdict
from models import mean_and_spread, sweep
from rigs.histories import LENGTH, matching_log

Tree = dict[str, Any]
SETS = ("generated", "movielens", "ebnerd")


def base_config(name: str, data: Path, output: Path) -> tuple[Tree, str]:
    """Returns a config with no history among its features, and the name of its item."""
    if name == "generated":
        pq.write_table(matching_log(100_000), path := output / "generated.parquet")
        source = {"format": "parquet", "train": str(path)}
        return {"data": source, "features": {"item": {}}}, "item"
    last = {"kind": "last", "by": "user_id", "length": LENGTH}
    if name == "movielens":
        raw = data / "movielens_raw"
        source = {"train": f"{raw}/u.data", "time": "timestamp", "split": {"by": "time"}}
        source["joins"] = {"users": {"url": f"{raw}/u.user"}, "movies": {"url": f"{raw}/u.item"}}
        last |= {"of": "movie_id", "where": "rating", "horizon": "365d"}
        source |= {"refresh": "1m", "aggregates": {"history": last}}
        return {"base": "movielens_raw", "data": source}, "movie_id"
    days = {"train": "[12]?", "valid": "30", "test": "31"}
    source = {split: f"{data}/ebnerd/2023-05-{day}.parquet" for split, day in days.items()}
    source["aggregates"] = {"history": last | {"of": "article", "where": "clicked"}}
    return {"base": "ebnerd_light", "data": source, "features": {"article": {}}}, "article"


def configs(name: str, data: Path, output: Path) -> dict[str, Tree]:
    base, item = base_config(name, data, output)
    features = {
        "none": {},
        "bag": {"history": {"kind": "multi", "share": item, "pooling": "mean"}},
        "attention": {"history": {"kind": "sequence", "target": item, "max_length": LENGTH}},
    }
    return {
        key: base | {"features": base.get("features", {}) | own} for key, own in features.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--output", type=Path, default=Path("runs/histories"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    verdicts = []
    for name in arguments.sets:
        metric, found = "gauc" if name == "ebnerd" else "auc", {}
        for key, config in configs(name, arguments.data, arguments.output).items():
            (found[key],) = sweep(config, arguments.output / name / key, "seed=0,1,2")
            scores = (mean_and_spread(found[key], f"{each}_{metric}") for each in ("valid", "test"))
            print("{}, {}: validation {}, test {}".format(name, key, *scores), flush=True)
        if name == "generated":  # the true probabilities score 0.9
            verdicts.append(verdict("Attention", float(found["attention"]["test_auc"]), least=0.88))
            verdicts.append(verdict("The bag", float(found["bag"]["test_auc"]), most=0.7))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
