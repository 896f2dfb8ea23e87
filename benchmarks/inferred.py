"""The config that `xdeepfm init` prints, beside one whose features are declared by hand.

Each set is written again with numbers for its ids, and with columns named c1, c2 and so on. Both
configs train the default model on the same splits. DATA is as for models.py, with census/ too.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from harness import verdict

import xdeepfm
from xdeepfm.configs.loader import non_default_values
from xdeepfm.configs.schema import Spark
from xdeepfm.jobs import cli
from xdeepfm.pipelines.engine.session import spark_session

SETS = ("criteo", "movielens", "frappe", "adult", "census")
SPLITS = ("train", "valid", "test")
TEXT = {"dtype": str, "keep_default_na": False}
CENSUS_NUMBERS = ("V1", "V6", "V17", "V18", "V19", "V25", "V31", "V40")
Frames = dict[str, pd.DataFrame]


def read(data: Path, name: str) -> Frames:
    """Returns each split as text, with the column `label` as 0 or 1."""
    if name == "adult":
        options = {"names": xdeepfm.load_config(name).data.columns, "skipinitialspace": True}
        whole = pd.read_csv(data / "adult/adult.data", **options, **TEXT)
        test = pd.read_csv(data / "adult/adult.test", skiprows=1, **options, **TEXT)
        cut = len(whole) * 9 // 10
        frames = {"train": whole[:cut].copy(), "valid": whole[cut:].copy(), "test": test}
        for frame in frames.values():
            frame["label"] = frame.pop("income").str.startswith(">").astype(int)
        return frames
    return {split: _read_split(next((data / name).glob(f"{split}.*")), name) for split in SPLITS}


def _read_split(path: Path, name: str) -> pd.DataFrame:
    if name == "criteo":
        return pd.read_csv(path, sep="\t", names=xdeepfm.load_config(name).data.columns, **TEXT)
    if name == "frappe":
        names = ["label", *xdeepfm.load_config(name).features]
        return pd.read_csv(path, sep=" ", names=names, **TEXT).replace(":1$", "", regex=True)
    frame = pd.read_csv(path, **TEXT)
    if name == "movielens":
        return frame.drop(columns="title")
    frame["label"] = frame.pop("V42").str.contains("+", regex=False).astype(int)
    return frame.drop(columns=["V5", "V8"])


def by_hand(name: str, columns: list[str]) -> dict:
    """The features, minimum count and batch size of the set's preset."""
    if name == "census":
        kinds = {
            column: "numeric" if column in CENSUS_NUMBERS else "categorical" for column in columns
        }
        return {"features": {column: {"kind": kind} for column, kind in kinds.items()}}
    preset = xdeepfm.load_config(name)
    return {
        "features": {
            key: non_default_values(each) | {"column": None}
            for key, each in preset.features.items()
        },
        "dataset": {"min_count": preset.dataset.min_count},
        "train": {"batch_size": preset.train.batch_size},
    }


def with_numbers_for_ids(frames: Frames, column: str) -> None:
    """Criteo's hashes become their numbers, and other text gets codes in a random order."""
    cells = pd.concat([frame[column] for frame in frames.values()]).astype(str)
    words = sorted({word for cell in cells.unique() for word in cell.split("|")} - {""})
    if all(word.lstrip("-").replace(".", "", 1).isdigit() for word in words):
        return
    if all(len(word) == 8 and set(word) <= set("0123456789abcdef") for word in words):
        codes = {word: str(int(word, 16)) for word in words}
    else:
        numbers = np.random.default_rng(0).permutation(len(words)).astype(str)
        codes = dict(zip(words, numbers, strict=True))
    coded = {
        cell: "|".join(codes.get(word, "") for word in cell.split("|")) for cell in cells.unique()
    }
    for frame in frames.values():
        frame[column] = frame[column].map(coded)


def aucs(data: Path, name: str, folder: Path, seeds: int) -> tuple[float, float]:
    """Scores the config that was written by hand, and the inferred one."""
    frames = read(data, name)
    columns = [column for column in frames["train"] if column != "label"]
    plain = {column: f"c{at}" for at, column in enumerate(columns, 1)}
    for column in columns:
        with_numbers_for_ids(frames, column)
    for split, frame in frames.items():
        frame.rename(columns=plain).to_csv(folder / f"{split}.csv", index=False)

    hand = by_hand(name, columns)
    hand["features"] = {plain[key]: feature for key, feature in hand["features"].items()}
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main(["init", str(folder / "train.csv"), "--label", "label"])
    (folder / "inferred.yaml").write_text(printed.getvalue())
    print(printed.getvalue(), file=sys.stderr)

    def mean_auc(source: object, run: str) -> float:
        words = [f"data.{split}={folder}/{split}.csv" for split in SPLITS]
        words.append(f"dataset.url={folder}/{run}/dataset")
        found = []
        for seed in range(seeds):
            own = [f"output={folder}/{run}/{seed}", f"seed={seed}"]
            config = xdeepfm.load_config(source, words + own)
            with contextlib.redirect_stdout(sys.stderr):
                xdeepfm.preprocess(config)
                found.append(xdeepfm.train(config).metrics["test"]["auc"])
        return float(np.mean(found))

    return mean_auc(hand, "hand"), mean_auc(folder / "inferred.yaml", "inferred")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    parser.add_argument("--seeds", type=int, default=1)
    arguments = parser.parse_args()
    results = {}
    with spark_session(Spark()):
        for name in arguments.sets:
            with tempfile.TemporaryDirectory() as folder:
                results[name] = aucs(arguments.data, name, Path(folder), arguments.seeds)
    print("| Set | By hand | Inferred | Difference |\n|---|---|---|---|")
    for name, (hand, inferred) in results.items():
        print(f"| {name} | {hand:.4f} | {inferred:.4f} | {inferred - hand:+.4f} |")
    met = [
        verdict(f"AUC lost on {name}", hand - inferred, most=0.005)
        for name, (hand, inferred) in results.items()
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
