"""The peers' test AUC and logloss on the real data sets. It runs in the peers' environment.

DATA is as for models.py, with census/ too. Each peer gets the best of a few settings by validation
AUC. FuxiCTR's are the ones in `FUXICTR`, which were chosen in that way, and it runs three seeds.
"""

import argparse
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np
import pandas as pd
import torch
from peers import FuxiXDeepFM
from scipy import sparse
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

SPLITS = ("train", "valid", "test")
SETS = ("criteo", "movielens", "frappe", "adult", "census_income", "census_never_married")
ADULT = (
    "age workclass fnlwgt education education_num marital_status occupation relationship race sex "
    "capital_gain capital_loss hours_per_week native_country income"
)
CENSUS_NUMBERS = ["V1", "V6", "V17", "V18", "V19", "V25", "V31", "V40"]
# The CIN, the DNN, whether it has batch norm, and the L2 of the tables.
FUXICTR = {
    "criteo": ([16], [200, 200], False, 0.001),
    "movielens": ([16, 16], [200, 200], False, 0.003),
    "frappe": ([32], [256, 256, 256], True, 0.2),
}
LIGHTGBM_KEYS = (
    "num_leaves min_data_in_leaf min_data_per_group feature_fraction cat_smooth cat_l2 "
    "max_cat_threshold max_cat_to_onehot"
)
LIGHTGBM = [
    (31, 100, 100, 0.6, 10, 10, 32, 4),
    (31, 100, 100, 0.3, 100, 300, 16, 4),
    (31, 50, 100, 0.3, 10, 10, 32, 100_000),
    (127, 20, 20, 0.6, 10, 10, 32, 4),
    (255, 20, 20, 0.6, 1, 10, 32, 4),
]
Predictions = dict[str, np.ndarray]  # of the validation and test rows


@dataclass
class DataSet:
    rows: pd.DataFrame  # as text, with the columns `split` and `label`
    min_count: int
    numbers: list[str] = field(default_factory=list)
    bags: list[str] = field(default_factory=list)

    def part(self, values: Any, split: str) -> Any:
        return values[(self.rows["split"] == split).to_numpy(copy=True)]

    def labels(self, split: str) -> np.ndarray:
        return self.part(self.rows["label"], split).to_numpy(int)

    def single_valued(self) -> list[str]:
        return [name for name in self.rows if name not in ("split", "label", *self.bags)]

    def ids(self, name: str) -> np.ndarray:
        """0 is a rare or new value. A number counts by its bucket, as in BARS."""
        values = self.rows[name]
        if name in self.numbers:
            x = pd.to_numeric(values, errors="coerce")
            values = x.where(x <= 2, np.floor(np.log(x.clip(lower=2)) ** 2)).astype(str)
        counts = self.part(values, "train").value_counts()
        return counts.index[counts >= self.min_count].get_indexer(values) + 1

    def members(self, name: str) -> np.ndarray:
        return self.rows[name].str.get_dummies("|").to_numpy()


def read(data: Path, name: str) -> DataSet:
    def joined(folder: str, suffix: str, **options: object) -> pd.DataFrame:
        paths = {split: data / folder / f"{split}.{suffix}" for split in SPLITS}
        frames = [text(path, **options).assign(split=split) for split, path in paths.items()]
        return pd.concat(frames, ignore_index=True)

    def text(path: Path, **options: object) -> pd.DataFrame:
        return pd.read_csv(path, dtype=str, keep_default_na=False, **options)

    if name == "criteo":
        counts, ids = [f"I{n}" for n in range(13)], [f"C{n}" for n in range(26)]
        return DataSet(joined(name, "tsv", sep="\t", names=["label", *counts, *ids]), 10, counts)
    if name == "movielens":
        return DataSet(joined(name, "csv").drop(columns=["timestamp", "title"]), 2, bags=["genres"])
    if name == "frappe":
        rows = joined(name, "libfm", sep=" ", names=["label", *map(str, range(10))])
        return DataSet(rows.assign(label=rows["label"].astype(float) > 0), 1)
    if name == "adult":
        options = {"names": ADULT.split(), "skipinitialspace": True}
        whole = text(data / "adult/adult.data", **options)
        whole["split"] = np.where(whole.index < len(whole) * 9 // 10, "train", "valid")
        test = text(data / "adult/adult.test", skiprows=1, **options).assign(split="test")
        rows = pd.concat([whole, test], ignore_index=True).drop(columns=["fnlwgt", "education_num"])
        rows["label"] = rows.pop("income").str.startswith(">")
        # Gains and losses take few values, and neighbours are unalike, so each is a category.
        return DataSet(rows, 1, ["age", "hours_per_week"])
    rows = joined("census", "csv")
    income, married = rows.pop("V42") == "50000+.", rows.pop("V8") == "Never married"
    rows["label"] = income if name == "census_income" else married
    return DataSet(rows.drop(columns="V5"), 2, CENSUS_NUMBERS)


def logistic_regression(data: DataSet, name: str) -> Iterator[Predictions]:
    places = np.arange(len(data.rows))
    ids = map(data.ids, data.single_valued())
    one_hot = [sparse.csr_matrix((np.ones(len(places)), (places, own))) for own in ids]
    x = sparse.hstack([*one_hot, *map(data.members, data.bags)], "csr")
    for c in (0.03, 0.1, 0.3, 1, 3, 10):
        model = LogisticRegression(C=c, max_iter=2000)
        model.fit(data.part(x, "train"), data.labels("train"))
        yield {split: model.predict_proba(data.part(x, split))[:, 1] for split in SPLITS[1:]}


def boosted_trees(data: DataSet, name: str) -> Iterator[Predictions]:
    numbers = [*data.numbers, "capital_gain", "capital_loss"]  # the last two are Adult's
    x = pd.DataFrame({
        column: pd.to_numeric(data.rows[column], errors="coerce") if column in numbers
        else pd.Categorical(data.ids(column))
        for column in data.single_valued()
    })  # fmt: skip
    for bag in data.bags:
        x = x.join(pd.DataFrame(data.members(bag)).add_prefix(bag))
    train, valid = (lightgbm.Dataset(data.part(x, s), data.labels(s)) for s in SPLITS[:2])
    for own in LIGHTGBM:
        settings = {"objective": "binary", "metric": "auc", "learning_rate": 0.05, "verbose": -1}
        settings |= {"feature_pre_filter": False, "deterministic": True, "force_row_wise": True}
        settings |= dict(zip(LIGHTGBM_KEYS.split(), own, strict=True))
        stop = lightgbm.early_stopping(50, verbose=False)
        model = lightgbm.train(settings, train, 2000, [valid], callbacks=[stop])
        yield {split: model.predict(data.part(x, split)) for split in SPLITS[1:]}


def fuxictr(data: DataSet, name: str, seed: int) -> Predictions:
    """Its layers, trained as it trains them: Adam, cut tenfold when validation does not gain."""
    torch.manual_seed(seed)
    maps, units, batch_norm, l2 = FUXICTR[name]
    columns = {column: torch.tensor(data.ids(column)) for column in data.single_valued()}
    fields = {key: {"type": "categorical"} for key in columns}
    for bag in data.bags:  # padded with 0
        members = torch.tensor(data.members(bag))
        columns[bag] = members * torch.arange(1, members.shape[1] + 1)
        pooling = "layers.MaskedSumPooling()"
        fields[bag] = {"type": "sequence", "padding_idx": 0, "feature_encoder": pooling}
    fields = {key: own | {"vocab_size": int(columns[key].max()) + 1} for key, own in fields.items()}
    model = FuxiXDeepFM(maps, units, fields, dropout_rates=0.2, batch_norm=batch_norm)
    for layer in (each for each in model.modules() if isinstance(each, torch.nn.Linear)):
        torch.nn.init.xavier_normal_(layer.weight)
    tables = [each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)]
    others = [each for each in model.parameters() if not any(each is table for table in tables)]
    optimizer = torch.optim.Adam([{"params": tables, "weight_decay": l2}, {"params": others}], 1e-3)
    places = {split: data.part(torch.arange(len(data.rows)), split) for split in SPLITS}
    labels = torch.tensor(data.rows["label"].to_numpy(int)).float()

    def probabilities(rows: torch.Tensor) -> torch.Tensor:
        return model.of_columns({key: own[rows] for key, own in columns.items()})[:, 0]

    @torch.no_grad()
    def predict(split: str) -> np.ndarray:
        model.eval()
        return torch.cat([probabilities(rows) for rows in places[split].split(1024)]).numpy()

    best, best_state, misses = 0.0, None, 0
    while misses < 2:
        model.train()
        for rows in places["train"][torch.randperm(len(places["train"]))].split(1024):
            optimizer.zero_grad()
            torch.nn.functional.binary_cross_entropy(probabilities(rows), labels[rows]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
            optimizer.step()
        if (auc := roc_auc_score(data.labels("valid"), predict("valid"))) > best + 1e-6:
            best, best_state, misses = auc, copy.deepcopy(model.state_dict()), 0
            continue
        misses += 1
        for group in optimizer.param_groups:
            group["lr"] /= 10
    model.load_state_dict(best_state)
    return {split: predict(split) for split in SPLITS[1:]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--sets", nargs="+", default=SETS, choices=SETS)
    known = ["lr", "lightgbm", "fuxictr"]
    parser.add_argument("--peers", nargs="+", default=known, choices=known)
    arguments = parser.parse_args()
    torch.set_flush_denormal(True)
    for name in arguments.sets:
        data = read(arguments.data, name)
        valid, test = data.labels("valid"), data.labels("test")
        for peer in arguments.peers:
            if peer == "fuxictr":
                runs = [fuxictr(data, name, seed) for seed in range(3) if name in FUXICTR]
            else:
                tries = (logistic_regression if peer == "lr" else boosted_trees)(data, name)
                runs = [max(tries, key=lambda run: roc_auc_score(valid, run["valid"]))]
            if runs:
                auc = np.mean([roc_auc_score(test, run["test"]) for run in runs])
                loss = np.mean([log_loss(test, run["test"]) for run in runs])
                chosen_by = np.mean([roc_auc_score(valid, run["valid"]) for run in runs])
                print(
                    f"{name}, {peer}: {auc:.4f} / {loss:.4f} (validation {chosen_by:.4f})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
