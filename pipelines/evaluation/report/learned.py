"""Finds what a model relies on: its towers, its fields, their pairs and its aggregates."""

import itertools
from dataclasses import dataclass

import numpy as np

from xdeepfm.configs.tasks import PROBABILITY
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.artifacts.results import TaskImportance
from xdeepfm.pipelines.evaluation import importance
from xdeepfm.pipelines.evaluation.importance import LoadedModel, RowLosses, Shuffler
from xdeepfm.pipelines.evaluation.metrics import auc_of

MAX_PAIRED_FIELDS = 12  # pairs are measured among the most important fields only
PAIR_ROWS = 1024
WHOLE_MODEL = "model"  # stands in for a tower's name


@dataclass
class Interactions:
    fields: list[str]
    strength: np.ndarray  # (fields, fields), in logits

    def strongest(self) -> list[tuple[str, str, float]]:
        indices = itertools.combinations(range(len(self.fields)), 2)
        pairs = [(self.fields[i], self.fields[j], float(self.strength[i, j])) for i, j in indices]
        return sorted(pairs, key=lambda pair: -pair[2])


@dataclass
class Reliance:
    """What a model relies on. All but `importance` is about the main task."""

    rows: int
    importance: dict[str, TaskImportance]
    shares: dict[str, float]  # each tower's share of the logit's variance
    pairs: dict[str, Interactions]  # for the whole model, and for the CIN if it has other towers
    # The AUC and logloss "with" the aggregates, and "without" them, which is with all shuffled.
    aggregates: dict[str, tuple[float, float]]


def measure_reliance(model: LoadedModel, dataset: StoredDataset) -> Reliance:
    rows = importance.validation_sample(dataset, importance.sample_size(dataset))
    shuffler, losses = Shuffler(model, rows), RowLosses(model, rows)
    by_task = importance.measure_importance([shuffler])

    def mean(values: np.ndarray) -> float:
        return float(np.average(values, weights=losses.weights[:, 0] + 1e-30))

    towers = _main_logits(shuffler)
    centred = towers[WHOLE_MODEL] - mean(towers.pop(WHOLE_MODEL))
    variance = mean(centred**2) or 1
    shares = {name: mean(logits * centred) / variance for name, logits in towers.items()}

    ranked = by_task[PROBABILITY]["features"] if PROBABILITY in by_task else model.config.features
    pairs = _interactions(
        Shuffler(model, rows.slice(0, PAIR_ROWS)),
        fields=list(ranked)[:MAX_PAIRED_FIELDS],
        towers=["cin", WHOLE_MODEL] if "cin" in towers and len(towers) > 1 else [WHOLE_MODEL],
    )

    aggregates: dict[str, tuple[float, float]] = {}
    if features := aggregated_features(model):
        for name, shuffled in (("with", ()), ("without", features)):
            outputs = shuffler.outputs(*shuffled)
            auc = auc_of(outputs[:, 0], rows["label"].to_numpy())
            aggregates[name] = auc, mean(losses.of(outputs)[:, 0])
    return Reliance(len(rows), by_task, shares, pairs, aggregates)


def aggregated_features(model: LoadedModel) -> dict[str, str]:
    """Maps each feature that reads an aggregate to the name of that aggregate."""
    columns = {name: kind.raw_column(name) for name, kind in model.encoder.kinds.items()}
    aggregates = model.config.data.aggregates
    return {name: column for name, column in columns.items() if column and column in aggregates}


def _main_logits(shuffler: Shuffler, *shuffled: str) -> dict[str, np.ndarray]:
    """Returns the main task's logits from each tower, and from the whole model."""
    towers = shuffler.towers(*shuffled)
    towers[WHOLE_MODEL] = shuffler.total(towers)
    return {name: outputs[:, 0] for name, outputs in towers.items()}


def _interactions(
    shuffler: Shuffler, fields: list[str], towers: list[str]
) -> dict[str, Interactions]:
    """Measures how far shuffling two fields together differs from the sum of shuffling each.

    That is zero for fields whose effects add. A term `s * a * b`, with a and b each 1 or -1,
    scores s, and so does each pair within a product of more fields.
    """
    plain, alone = _main_logits(shuffler), [_main_logits(shuffler, name) for name in fields]
    result = {name: Interactions(fields, np.zeros((len(fields), len(fields)))) for name in towers}
    for i, j in itertools.combinations(range(len(fields)), 2):
        both = _main_logits(shuffler, fields[i], fields[j])
        for name, pairs in result.items():
            joint = plain[name] - alone[i][name] - alone[j][name] + both[name]
            pairs.strength[i, j] = pairs.strength[j, i] = np.sqrt(np.mean(joint**2)) / 2
    return result
