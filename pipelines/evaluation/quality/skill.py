"""How well a day's columns predict its labels, by a model that is made from that day alone.

Each half of the rows is scored by how often each of its values is positive in the other half. Such
a model cannot grow stale, and on shuffled labels it is no better than chance.
"""

from collections.abc import Sequence

import numpy as np

from xdeepfm.pipelines.evaluation.comparison import Comparison
from xdeepfm.pipelines.evaluation.quality.label_signal import CodedColumn, held_out_effects
from xdeepfm.pipelines.features import hashing
from xdeepfm.pipelines.storage import Json

MOST_CELLS, MOST_ROWS = 2**23, 2**18  # that are held
BUCKETS = 2**18
PRIOR = 5.0  # the precision of a value's effect on the log odds


class LabelSkill:
    def __init__(self, is_grouped: bool) -> None:
        self.is_grouped = is_grouped
        self._parts: list[np.ndarray] = []
        self._share = 1.0  # of the rows, or of the groups, that are held

    def add(
        self,
        columns: Sequence[np.ndarray],
        labels: np.ndarray,
        groups: np.ndarray,
        hashes: np.ndarray,
    ) -> None:
        """`columns` and `hashes` are hashes of each cell and of each whole row."""
        if not (columns and len(labels)):
            return
        layout = [("label", "i1"), ("group", "i8"), ("draw", "f8"), ("half", "?")]
        rows = np.zeros(len(labels), [*layout, ("values", "i4", (len(columns),))])
        # A group stays in one half, and so do a row's repeats, or it would predict itself.
        units = np.where(groups != 0, groups.view(np.uint64), hashes)
        if len(np.unique(units)) < len(units) / 100:  # there are too few of those to split
            units = hashing.combine(units, np.arange(len(units)))
        rows["label"], rows["group"] = labels, groups
        rows["draw"], rows["half"] = hashing.uniform(hashing.mix(units)), hashing.mix(units) % 2
        rows["values"] = np.stack(columns, 1) % BUCKETS
        self._parts.append(rows[rows["draw"] < self._share])
        while sum(map(len, self._parts)) > min(MOST_ROWS, MOST_CELLS // len(columns)):
            self._share /= 2
            self._parts = [part[part["draw"] < self._share] for part in self._parts]

    def measures(self) -> Json:
        """`skill` is the AUC above 0.5, and `group_skill` the GAUC. Each comes with its margin."""
        if not any(map(len, self._parts)):
            return {}
        rows: np.ndarray = np.concatenate(self._parts)
        labels, rate = rows["label"].astype(np.float64), rows["label"].mean()
        variance = rate * (1 - rate) or 1.0
        logits = np.zeros(len(rows))
        for values in rows["values"].T:
            effects = held_out_effects(CodedColumn(values), labels, rows["half"], PRIOR / variance)
            logits += effects / variance

        comparison = Comparison(1, self.is_grouped)
        comparison.add(logits[None], labels, 1, rows["group"])
        (metrics,) = comparison.result()["metrics"]
        found: Json = {}
        for key, metric in (("skill", "auc"), ("group_skill", "gauc")):
            if interval := metrics.get(f"{metric}_interval"):
                margin = interval[1] - metrics[metric]
                found |= {key: metrics[metric] - 0.5, f"{key}_margin": margin}
        return found
