"""Finds what a model relies on, by permuting its fields between validation rows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa
import torch

from xdeepfm.configs.schema import Config
from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.bundle import Bundle
from xdeepfm.pipelines.evaluation.metrics import auc_of
from xdeepfm.pipelines.features.encoder import Encoder

MAX_PAIRED_FIELDS = 12  # pairs are measured among the most important fields only
PAIR_ROWS = 1024
MAX_CELLS = 2**23  # rows times fields, over all the passes that measure importance
WHOLE_MODEL = "model"  # stands in for a tower's name


class LoadedModel(Protocol):
    """What the report needs of an exported model. Scoring's `Predictor` provides it."""

    bundle: Bundle
    config: Config
    encoder: Encoder
    network: Network
    shift: float  # is added to the logits, to undo the down-sampling of negatives

    def batches(self, rows: pa.RecordBatch) -> Iterator[dict[str, torch.Tensor]]: ...


@dataclass
class Interactions:
    fields: list[str]
    strength: np.ndarray  # (fields, fields), in logits

    def strongest(self) -> list[tuple[str, str, float]]:
        indices = itertools.combinations(range(len(self.fields)), 2)
        pairs = [(self.fields[i], self.fields[j], float(self.strength[i, j])) for i, j in indices]
        return sorted(pairs, key=lambda pair: -pair[2])


@dataclass
class Explanation:
    rows: int
    shares: dict[str, float]  # each tower's share of the logit's variance
    importance: dict[str, float]  # the rise in logloss when each field is shuffled, largest first
    pairs: dict[str, Interactions]  # for the whole model, and for the CIN if it has other towers
    # The AUC and logloss "with" the aggregates, and "without" them, which is with all shuffled.
    aggregates: dict[str, tuple[float, float]]


def sample_size(fields: int) -> int:
    return max(32, min(4096, MAX_CELLS // fields**2))


class _Shuffler:
    """Scores rows with chosen fields shuffled. A field is shuffled in the same way every time."""

    def __init__(self, model: LoadedModel, rows: pa.RecordBatch) -> None:
        self.model, self.rows = model, rows
        random = np.random.default_rng(0)
        self.orders = {name: random.permutation(len(rows)) for name in model.config.features}

    @torch.inference_mode()
    def logits(self, *shuffled: str) -> dict[str, np.ndarray]:
        """Returns the main task's logits from each tower, and from the whole model."""
        columns = []
        for name, column in zip(self.rows.schema.names, self.rows.columns, strict=True):
            field = name.partition(":")[2]
            columns.append(column.take(self.orders[field]) if field in shuffled else column)
        network = self.model.network
        batches = self.model.batches(pa.record_batch(columns, self.rows.schema))
        parts = list(map(network.tower_logits, batches))
        towers = {
            name: torch.cat([part[name][:, 0] for part in parts]).double().numpy()
            for name in parts[0]
        }
        total = np.sum(list(towers.values()), 0)
        return towers | {WHOLE_MODEL: total + float(network.bias[0]) + self.model.shift}


def explain(model: LoadedModel, rows: pa.RecordBatch) -> Explanation:
    shuffler, labels = _Shuffler(model, rows), rows["label"].to_numpy()
    weights = rows["weight"].to_numpy() + 1e-30 if model.config.data.weight else np.ones(len(rows))

    def mean(values: np.ndarray) -> float:
        return float(np.average(values, weights=weights))

    def logloss(logits: np.ndarray) -> float:
        return mean(np.logaddexp(0, logits) - labels * logits)

    towers = shuffler.logits()
    total = towers.pop(WHOLE_MODEL)
    centred = total - mean(total)
    variance = mean(centred**2) or 1
    shares = {name: mean(logits * centred) / variance for name, logits in towers.items()}

    rises = {
        name: logloss(shuffler.logits(name)[WHOLE_MODEL]) - logloss(total)
        for name in model.config.features
    }
    importance = dict(sorted(rises.items(), key=lambda item: -item[1]))

    pairs = _interactions(
        _Shuffler(model, rows.slice(0, PAIR_ROWS)),
        fields=list(importance)[:MAX_PAIRED_FIELDS],
        towers=["cin", WHOLE_MODEL] if "cin" in towers and len(towers) > 1 else [WHOLE_MODEL],
    )

    aggregates = {}
    if features := aggregated_features(model):
        without = shuffler.logits(*features)[WHOLE_MODEL]
        for name, logits in (("with", total), ("without", without)):
            aggregates[name] = auc_of(logits, labels), logloss(logits)
    return Explanation(len(rows), shares, importance, pairs, aggregates)


def aggregated_features(model: LoadedModel) -> dict[str, str]:
    """Maps each feature that reads an aggregate to the name of that aggregate."""
    columns = {name: kind.raw_column(name) for name, kind in model.encoder.kinds.items()}
    aggregates = model.config.data.aggregates
    return {name: column for name, column in columns.items() if column and column in aggregates}


def _interactions(
    shuffler: _Shuffler, fields: list[str], towers: list[str]
) -> dict[str, Interactions]:
    """Measures how far shuffling two fields together differs from the sum of shuffling each.

    That is zero for fields whose effects add. A term `s * a * b`, with a and b each 1 or -1,
    scores s, and so does each pair within a product of more fields.
    """
    plain, alone = shuffler.logits(), [shuffler.logits(name) for name in fields]
    result = {name: Interactions(fields, np.zeros((len(fields), len(fields)))) for name in towers}
    for i, j in itertools.combinations(range(len(fields)), 2):
        both = shuffler.logits(fields[i], fields[j])
        for name, pairs in result.items():
            joint = plain[name] - alone[i][name] - alone[j][name] + both[name]
            pairs.strength[i, j] = pairs.strength[j, i] = np.sqrt(np.mean(joint**2)) / 2
    return result
