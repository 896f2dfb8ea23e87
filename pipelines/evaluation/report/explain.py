"""What a model has learned, found by shuffling fields between validation rows."""

import itertools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import torch

from xdeepfm.pipelines.evaluation.metrics import auc_of
from xdeepfm.pipelines.scoring.predictor import Predictor

PAIRED_FIELDS = 12  # the most important ones
PAIR_ROWS = 1024
CELLS = 2**23  # rows times fields, over all the passes that find importance


def sample_size(fields: int) -> int:
    return max(32, min(4096, CELLS // fields**2))


@dataclass
class Pairs:
    fields: list[str]
    strength: np.ndarray  # (fields, fields), in logits

    def strongest(self) -> list[tuple[str, str, float]]:
        pairs = itertools.combinations(range(len(self.fields)), 2)
        found = [(self.fields[i], self.fields[j], float(self.strength[i, j])) for i, j in pairs]
        return sorted(found, key=lambda pair: -pair[2])


@dataclass
class Explanation:
    rows: int
    shares: dict[str, float]  # of the logit's variance, by tower
    importance: dict[str, float]  # the rise in logloss when a field is shuffled, largest first
    pairs: dict[str, Pairs]  # "model", and "cin" if it is one of several towers
    # AUC and logloss, as the rows are and with all the features of aggregates shuffled.
    aggregates: dict[str, tuple[float, float]]


class _Shuffler:
    def __init__(self, model: Predictor, rows: pa.RecordBatch) -> None:
        self.model, self.rows = model, rows
        draw = np.random.default_rng(0)
        self.orders = {name: draw.permutation(len(rows)) for name in model.config.features}

    @torch.inference_mode()
    def towers(self, *fields: str) -> dict[str, np.ndarray]:
        """Each tower's main logits, and as "model" their sum, with these fields from other rows."""
        columns = [
            column.take(self.orders[field])
            if (field := name.partition(":")[2]) in fields
            else column
            for name, column in zip(self.rows.schema.names, self.rows.columns, strict=True)
        ]
        network = self.model.network
        batches = self.model.batches(pa.record_batch(columns, self.rows.schema))
        parts = list(map(network.tower_logits, batches))
        found = {
            name: torch.cat([part[name][:, 0] for part in parts]).double().numpy()
            for name in parts[0]
        }
        total = np.sum(list(found.values()), 0)
        return found | {"model": total + float(network.bias[0]) + self.model.shift}


def explain(model: Predictor, rows: pa.RecordBatch) -> Explanation:
    shuffler, labels = _Shuffler(model, rows), rows["label"].to_numpy()
    weights = rows["weight"].to_numpy() + 1e-30 if model.config.data.weight else np.ones(len(rows))

    def mean(values: np.ndarray) -> float:
        return float(np.average(values, weights=weights))

    def logloss(logits: np.ndarray) -> float:
        return mean(np.logaddexp(0, logits) - labels * logits)

    towers = shuffler.towers()
    total = towers.pop("model")
    centred = total - mean(total)
    shares = {name: mean(own * centred) / (mean(centred**2) or 1) for name, own in towers.items()}
    rises = {
        name: logloss(shuffler.towers(name)["model"]) - logloss(total)
        for name in model.config.features
    }
    importance = dict(sorted(rises.items(), key=lambda item: -item[1]))
    fields = list(importance)[:PAIRED_FIELDS]
    maps = ["cin", "model"] if "cin" in towers and len(towers) > 1 else ["model"]
    pairs = _pairs(_Shuffler(model, rows.slice(0, PAIR_ROWS)), fields, maps)
    effect = {}
    if aggregated := aggregated_features(model):
        for name, logits in (("with", total), ("without", shuffler.towers(*aggregated)["model"])):
            effect[name] = auc_of(logits, labels), logloss(logits)
    return Explanation(len(rows), shares, importance, pairs, effect)


def aggregated_features(model: Predictor) -> dict[str, str]:
    """Each feature that reads an aggregate, with that one's name."""
    columns = {name: kind.raw_column(name) for name, kind in model.encoder.kinds.items()}
    return {
        name: own for name, own in columns.items() if own and own in model.config.data.aggregates
    }


def _pairs(shuffler: _Shuffler, fields: list[str], towers: list[str]) -> dict[str, Pairs]:
    """How far shuffling two fields together differs from the sum of shuffling each.

    That is zero for fields whose effects add. A planted `s * a * b`, with a and b each 1 or -1,
    scores s, and so does each pair within a product of more fields.
    """
    plain, alone = shuffler.towers(), [shuffler.towers(name) for name in fields]
    found = {name: Pairs(fields, np.zeros((len(fields), len(fields)))) for name in towers}
    for i, j in itertools.combinations(range(len(fields)), 2):
        both = shuffler.towers(fields[i], fields[j])
        for name, pairs in found.items():
            joint = plain[name] - alone[i][name] - alone[j][name] + both[name]
            pairs.strength[i, j] = pairs.strength[j, i] = np.sqrt(np.mean(joint**2)) / 2
    return found
