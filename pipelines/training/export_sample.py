"""Scores a sample of validation rows at export, for the reference of drift and rounding's cost."""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from xdeepfm.model.network import Network
from xdeepfm.pipelines.artifacts.arrays import StoredTable
from xdeepfm.pipelines.artifacts.bundle import Distributions, Rounding
from xdeepfm.pipelines.artifacts.dataset import StoredDataset
from xdeepfm.pipelines.evaluation.drift import histogram_of, standard_scores
from xdeepfm.pipelines.evaluation.metrics import ScoreHistogram, sigmoid
from xdeepfm.pipelines.features.forest import Forest
from xdeepfm.pipelines.networks.pooling import Pooling, first_rows, table_places
from xdeepfm.pipelines.networks.positions import at_logged_positions
from xdeepfm.pipelines.training.data.loader import Loader

DRIFT_ROWS, ROUNDING_ROWS = 10_000, 100_000
MOST_VALUES = 2**26  # in the vectors that the rows look up
NOTABLE_AUC = 0.001


class ExportSample:
    """Holds validation rows, and only those table rows that they look up.

    It takes those as the tables pass through `watched`, so the checkpoint is not read again.
    """

    def __init__(
        self, network: Network, dataset: StoredDataset, forest: Forest | None, dtype: str
    ) -> None:
        self._network, self._dataset, self._dtype = network, dataset, dtype
        split, most = dataset.splits["valid"], DRIFT_ROWS if dtype == "float32" else ROUNDING_ROWS
        width = sum(group.width * len(group.bags()) for group in network.groups.values())
        count = max(1, min(split.rows, most, MOST_VALUES // max(1, width)))
        self._encoded = next(Loader(dataset.url, split, count).read()).table
        self._rows = forest.leaves(self._encoded) if forest else self._encoded
        self._places, self._values = {}, {}
        for name, group in network.groups.items():
            self._places[name] = places = np.unique(table_places(self._rows, group))
            self._values[name] = np.full((len(places), group.width), np.nan, np.float32)
        self._first_rows = {name: first_rows(group) for name, group in network.groups.items()}
        self._shift = math.log(dataset.data.keep_negatives)

    def watched(self, group: str, table: str, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yields one table's blocks of rows."""
        member, *_ = self._network.groups[group].tables()[table]
        places, start = self._places[group], self._first_rows[group][member.name]
        for block in blocks:
            first, last = places.searchsorted([start, start + len(block)])
            self._values[group][first:last] = block[places[first:last] - start]
            start += len(block)
            yield block

    def measure(self) -> tuple[Distributions, Rounding | None]:
        """Scores the rows, once every table has passed and the network is frozen."""
        outputs = self._outputs(self._dtype)
        distributions = Distributions(
            probability=histogram_of(sigmoid(outputs[:, 0].numpy() + self._shift)),
            features={
                member.name: histogram_of(standard_scores(self._encoded, member.name))
                for member in self._network.fields
                if member.numeric
            },
        )
        if self._dtype == "float32":
            return distributions, None
        (before, expected), (after, found) = map(self._metrics, (self._outputs("float32"), outputs))
        return distributions, {
            "tables": self._dtype,
            "rows": len(self._rows),
            "float32": before,
            "stored": after,
            "largest_change": float(np.abs(found - expected).max()),
        }

    def _outputs(self, dtype: str) -> Tensor:
        tables = {
            name: _among(self._places[name], StoredTable.of(values, dtype))
            for name, values in self._values.items()
        }
        with torch.inference_mode():
            batches = Pooling(self._network, tables).batches(self._rows)
            return torch.cat(list(map(self._network.outputs, batches)))

    def _metrics(self, outputs: Tensor) -> tuple[dict[str, float | None], np.ndarray]:
        """Returns the AUC and the logloss at the logged positions, and the probabilities."""
        rows, dataset = self._rows, self._dataset
        with torch.inference_mode():
            shown = at_logged_positions(self._network, dataset.positions, rows, outputs)
        logits, scores = shown[:, 0].numpy() + self._shift, ScoreHistogram()
        weights = rows["weight"].to_numpy() if dataset.data.weight else np.ones(len(rows))
        scores.add(logits, rows["label"].to_numpy(), weights)
        metrics = scores.metrics()
        return {"auc": metrics["auc"], "logloss": metrics["logloss"]}, sigmoid(logits)


def describe_rounding(cost: Rounding, size: int, float32_size: int) -> str:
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


def _among(places: np.ndarray, table: StoredTable) -> Callable[[np.ndarray], np.ndarray]:
    return lambda wanted: table.rows(places.searchsorted(wanted))
