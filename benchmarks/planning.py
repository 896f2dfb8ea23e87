"""Measures `xdeepfm plan`: its time for many fields, and how well it predicts vocabularies."""

import argparse
import random
import time
from collections import Counter
from pathlib import Path

from harness import Verdict, verdict

KAGGLE_ROWS = 45_840_617


def seconds(fields: int) -> float:
    """Times the sharding plan of `xdeepfm plan`, for tables of 10 to 10 million rows."""
    import xdeepfm
    from xdeepfm.pipelines.training.distributed.sizing import Cluster, SizedModel

    features = {
        f"f{n}": {"hash_buckets": int(10 ** (1 + 6 * (n % 40) / 39))} for n in range(fields)
    }
    tree = {"features": features, "model": {"dim": 32}, "train": {"batch_size": 65_536}}
    config, times = xdeepfm.load_config(tree), []
    for _ in range(2):
        start = time.process_time()
        SizedModel.largest(config).place(Cluster(64, 8, 80e9, 2e12))
        times.append(time.process_time() - start)
    print(f"  {fields} fields: {min(times):.2f} s", flush=True)
    return min(times)


def growth() -> list[Verdict]:
    return [
        verdict("Planning 400 fields, as a multiple of 40", seconds(400) / seconds(40), most=12)
    ]


def vocabularies(folder: Path, parts: int) -> None:
    """Prints how well a random part of a Criteo sample predicts its id columns' vocabularies."""
    from rigs.criteo import CARDINALITIES

    from xdeepfm.pipelines.planning.growth import frequent_values

    rows = [line.split("\t")[14:] for path in sorted(folder.glob("*.tsv")) for line in path.open()]
    random.Random(0).shuffle(rows)
    part, whole = (
        [Counter(Counter(column).values()) for column in zip(*some, strict=True)]
        for some in (rows[: len(rows) // parts], rows)
    )
    for min_count in (1, 2, 10):
        predicted = sum(frequent_values(each, min_count, parts) for each in part)
        found = sum(frequent_values(each, min_count) for each in whole)
        print(f"1/{parts}, min_count {min_count}: {predicted:,.0f} predicted, {found:,} found")
    predicted = sum(frequent_values(each, 1, KAGGLE_ROWS / len(rows)) for each in whole)
    print(f"The Kaggle set: {predicted:,.0f} predicted, {sum(CARDINALITIES):,} published")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=vocabularies.__doc__)
    parser.add_argument("folder", type=Path, help="It holds the sample's .tsv files.")
    parser.add_argument("--parts", type=int, default=10)
    vocabularies(**vars(parser.parse_args()))
