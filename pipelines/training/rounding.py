"""Measures what float16 or int8 tables cost, by scoring validation rows both ways."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch

from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.arrays import StoredTable
from xdeepfm.pipelines.artifacts.bundle import Rounding
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.evaluation.metrics import ScoreHistogram, sigmoid
from xdeepfm.pipelines.features.forest import Forest
from xdeepfm.pipelines.networks.pooling import Pooling, Tables, table_places
from xdeepfm.pipelines.networks.positions import at_logged_positions
from xdeepfm.pipelines.training.data.loader import Loader

MOST_ROWS = 100_000
MOST_VALUES = 2**26  # in the vectors that those rows look up
NOTABLE_AUC = 0.001
Blocks = Callable[[], Iterator[np.ndarray]]  # a group's float32 rows, in order


def measure(
    network: Network,
    blocks: Mapping[str, Blocks],
    dtype: str,
    dataset: StoredDataset,
    forest: Forest | None,
) -> Rounding:
    """Scores a sample both ways.

    Only the table rows that the sample looks up are held in memory.
    """
    split = dataset.splits["valid"]
    width = sum(group.width * len(group.bags()) for group in network.groups.values())
    count = max(1, min(split.rows, MOST_ROWS, MOST_VALUES // width))
    rows = next(Loader(dataset.url, split, count).read()).table
    rows = forest.leaves(rows) if forest else rows
    labels = rows["label"].to_numpy()
    weights = rows["weight"].to_numpy() if dataset.data.weight else np.ones(len(rows))

    exact, rounded = {}, {}
    for name, group in network.groups.items():
        places = np.unique(table_places(rows, group))
        values = _rows_at(places, blocks[name])
        exact[name] = _among(places, StoredTable(values))
        rounded[name] = _among(places, StoredTable.of(values, dtype))

    def score(tables: Tables) -> tuple[dict[str, float | None], np.ndarray]:
        with torch.inference_mode():
            outputs = torch.cat(list(map(network.outputs, Pooling(network, tables).batches(rows))))
            logits = at_logged_positions(network, dataset.positions, rows, outputs)[:, 0].numpy()
        logits, scores = logits + math.log(dataset.data.keep_negatives), ScoreHistogram()
        scores.add(logits, labels, weights)
        metrics = scores.metrics()
        return {"auc": metrics["auc"], "logloss": metrics["logloss"]}, sigmoid(logits)

    (before, expected), (after, found) = score(exact), score(rounded)
    return {
        "tables": dtype,
        "rows": count,
        "float32": before,
        "stored": after,
        "largest_change": float(np.abs(found - expected).max()),
    }


def describe(cost: Rounding, size: int, float32_size: int) -> str:
    before, after = cost["float32"], cost["stored"]
    changes = [
        f"{title} {before[key]:.5f} to {after[key]:.5f}"
        for key, title in (("auc", "AUC"), ("logloss", "logloss"))
        if before[key] is not None
    ]
    return (
        f"As {cost['tables']} the tables take {size / 1e6:,.2f} MB, {size / float32_size:.0%} of "
        f"float32's. On {cost['rows']:,} validation rows that takes {' and '.join(changes)}, and "
        f"moves no probability by more than {cost['largest_change']:.2g}."
    )


def is_notable(cost: Rounding) -> bool:
    return (cost["float32"]["auc"] or 0) - (cost["stored"]["auc"] or 0) > NOTABLE_AUC


def _rows_at(places: np.ndarray, blocks: Blocks) -> np.ndarray:
    parts, start = [], 0
    for block in blocks():
        first, last = places.searchsorted([start, start + len(block)])
        parts.append(block[places[first:last] - start])
        start += len(block)
    return np.concatenate(parts)


def _among(places: np.ndarray, table: StoredTable) -> Callable[[np.ndarray], np.ndarray]:
    return lambda wanted: table.rows(places.searchsorted(wanted))
